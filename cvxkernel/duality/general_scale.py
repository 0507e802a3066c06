"""The scale on which the gap of a general form is judged.

It may not grow when a variable is translated, a constant is added, or an outlier moves further out.
So it is the objective's variation over the problem's own lengths, and at most the objective's
magnitude. Only an optimum that cannot be told from 0 gets a larger scale.
"""

from typing import NamedTuple

import cvxpy as cp
import numpy as np

from cvxkernel import _cvxpy
from cvxkernel._arrays import Array, compute_max_abs, flatten_column_major
from cvxkernel.functions.evaluator import ExpressionEvaluator
from cvxkernel.functions.expression_utils import is_affine
from cvxkernel.parsing.general_recovery import GeneralRecovery
from cvxkernel.problems.general import GeneralForm, GeneralPoint, compute_lower_median

_ZERO_OPTIMUM_SHARE = 1e-2  # of the objective's change over a step: the scale of an optimum of 0
_MAX_SCALE_RATIO = 1e2  # of the scale to the magnitude of an optimum that is proved not to be 0
_ROUNDING_MULTIPLE = 4.0  # the gap is not required to be less than this many rounding errors
_NONZERO_MULTIPLE = 1e2  # a bound proves that the optimum is not 0 by this many rounding errors
_NEGLIGIBLE_SHARE = 1e-13  # of a step's change: the effect of rounding in the step itself


class Enclosure(NamedTuple):
    """Bounds on the optimum, and the rounding error in them."""

    lower: float
    upper: float
    rounding: float


class GapScale(NamedTuple):
    value: float
    is_zero_optimum: bool


def compute_gap_scale(
    recovery: GeneralRecovery,
    values: dict[cp.Variable, Array],
    point: GeneralPoint,
    primal: float,
    optimum: Enclosure,
    tol: float,
) -> GapScale:
    """The scale at the user's values, where the objective is `primal`."""
    form = recovery.form
    addends = np.concatenate([[], *_evaluate_addends(recovery, ExpressionEvaluator(values))])
    magnitude = min(float(np.abs(addends).sum()), abs(primal))
    variation = float(_estimate_slopes(form, point.p) @ form.measure_lengths(point.x))
    # An addend may be flat along one of these directions, as a function of x[0] - x[1] is.
    step = form.base_lengths * np.random.default_rng(0).uniform(0.5, 1.0, point.x.size)
    steps = step, step * (-1.0) ** np.arange(step.size)
    step_change = max(_estimate_step_change(recovery, values, step) for step in steps)

    # The magnitude vanishes where the objective is 0, and where its addends are.
    upper = optimum.upper + _NEGLIGIBLE_SHARE * step_change
    distance = min(max(optimum.lower - zero, zero - upper) for zero in (0, primal - addends.sum()))
    floor = _ZERO_OPTIMUM_SHARE * step_change
    if distance > _NONZERO_MULTIPLE * optimum.rounding:
        floor = min(floor, _MAX_SCALE_RATIO * distance)
    scale = max(min(magnitude, max(variation, step_change)), floor)
    rounding_scale = min(_ROUNDING_MULTIPLE * optimum.rounding / tol, max(abs(primal), step_change))
    return GapScale(max(scale, rounding_scale), floor > magnitude)


def _estimate_slopes(form: GeneralForm, p: Array) -> Array:
    """How strongly each variable acts on the objective, directly or through constraints."""
    direct, (row_units, column_units) = form.compute_objective_slopes(p), form.units
    # Nearly parallel constraints have huge multipliers that cancel, and move the objective no more.
    transmitted = np.minimum(np.abs(p), compute_max_abs(direct * column_units) / row_units)
    return np.maximum(direct, np.where(form.is_constraint_row, transmitted, 0.0) @ form.magnitudes)


def _evaluate_addends(recovery: GeneralRecovery, evaluate: ExpressionEvaluator) -> list[Array]:
    """The entries of each of the objective's addends, above their infima where those are known."""
    addends, statement = [], recovery.statement
    for term in statement.terms:
        entries = term.weight * flatten_column_major(evaluate(term.expression))
        if (parsed := term.elementwise_form) is not None:
            infimum = parsed.functions[0].infimum
            entries = entries - parsed.constants[0] - np.where(np.isfinite(infimum), infimum, 0)
        addends.append(entries)
    return addends + [w * flatten_column_major(evaluate(x)) for w, x in statement.linear_terms]


def _estimate_step_change(
    recovery: GeneralRecovery, values: dict[cp.Variable, Array], step: Array
) -> float:
    """The least change of an addend over a short step, so that a large addend hides no other."""
    statement, changes = recovery.statement, recovery.recover_variables(step)

    def move_point(length: float) -> ExpressionEvaluator:
        return ExpressionEvaluator({x: value + length * changes[x] for x, value in values.items()})

    # A large column must not make the step large: no argument of an atom may move by more than 1.
    start, end = move_point(0.0), move_point(1.0)
    argument_changes = [
        compute_max_abs(flatten_column_major(end(arg)) - flatten_column_major(start(arg)))
        for node in _cvxpy.iterate_nodes(*(term.expression for term in statement.terms))
        if isinstance(node, cp.Expression) and not is_affine(node)
        for arg in node.args
        if isinstance(arg, cp.Expression)
        and is_affine(arg)
        and set(arg.variables()) <= values.keys()
    ]
    length = 1 / max([1.0, *argument_changes])
    points = start, move_point(-length), move_point(length)
    addends = list(zip(*(_evaluate_addends(recovery, point) for point in points), strict=True))
    totals, is_attained = [], statement.objective.is_qpwa()
    for entries, *sides in addends[: len(statement.terms)]:
        lowest, distances = np.fmin(*sides), np.nan_to_num(np.abs(sides - entries), posinf=0.0)
        # An entry that still falls, however slowly, may have an infimum that it never attains.
        is_falling = (lowest < entries) & (lowest != 0) & (not is_attained)
        moves = np.where(is_falling, entries - lowest, distances.max(axis=0))
        totals.append(compute_lower_median(moves) * np.count_nonzero(moves))
    costs = np.abs(recovery.form.cost * step)
    costs = np.concatenate(
        [[], *(costs[span] for x, span in recovery.columns.items() if x in values)]
    )
    costs = costs[costs > _NEGLIGIBLE_SHARE * compute_max_abs(costs)]
    totals.append(costs.min(initial=np.inf) * max(costs.size, 1))
    return min((total for total in totals if 0 < total < np.inf), default=0.0)
