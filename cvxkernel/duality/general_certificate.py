"""The certificate of a point in the general form.

The optimum is enclosed from below by multipliers, and from above by a point, that are both feasible
to rounding. The point under test must lie within `tol` of that enclosure.
"""

from typing import NamedTuple

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import EPS, Array, compute_max_abs, flatten_column_major
from cvxkernel._sparse import multiply_accurately
from cvxkernel.duality.certificate import (
    Assessment,
    Condition,
    Gap,
    Residual,
    build_certificate,
    measure_slackness,
)
from cvxkernel.duality.declared import evaluate_declared_problem
from cvxkernel.duality.general_scale import Enclosure, compute_gap_scale
from cvxkernel.duality.repair import list_feasible_multipliers, repair_point
from cvxkernel.functions.evaluator import ExpressionEvaluator
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.parsing.general_recovery import GeneralRecovery
from cvxkernel.parsing.statement import Constraint
from cvxkernel.problems.general import GeneralForm, GeneralPoint

_MAX_MULTIPLIER = 1e12  # relative to the objective's slope, in equilibrated units
# A variable above 1 is judged on this share of its length, which a loose bound may have inflated.
_LARGE_LENGTH_SHARE = 1e-3
_NO_BOUND = (
    "There is no dual bound: no multipliers near these satisfy the dual's constraints to rounding. "
    "The optimum may be far away or not attained. Center and rescale the data, or bound the "
    "variables."
)
_NO_WITNESS = (
    "No nearby point satisfies the constraints to rounding, so the optimum has no upper bound. "
    "The constraints may conflict or leave no interior; see ck.regularity."
)
_ZERO_OPTIMUM = "The optimum is near 0, so the scale is the objective's change over a step."
_ROUNDING_REMEDY = "Center the data, so that no large numbers cancel, or raise tol."


class DualBound(NamedTuple):
    """A lower bound on the optimum, -inf if there is none, and the multipliers that prove it."""

    value: float
    p: Array


@np.errstate(all="ignore")
def certify_general_point(
    recovery: GeneralRecovery,
    point: GeneralPoint,
    tol: float,
    values: dict[cp.Variable, Array] | None = None,
    tests_multipliers: bool = True,
) -> Assessment[GeneralPoint]:
    """Certify `values`, by default the point's own, with the help of the point.

    With `tests_multipliers`, the point's multipliers must themselves be optimal, and feasible with
    almost no repair.
    """
    form, statement, is_own_point = recovery.form, recovery.statement, values is None
    x = point.x if values is None else recovery.flatten_variables(values, point.x)
    values = recovery.recover_variables(x) if values is None else values
    large_lengths = _LARGE_LENGTH_SHARE * np.minimum(form.estimate_lengths(x), np.abs(x))
    lengths = np.maximum(form.base_lengths, large_lengths)
    primal, violation = _evaluate_point(recovery, values, lengths)

    # Enclose the optimum. A point that is only nearly feasible is no upper bound.
    upper = primal if violation == 0 else np.inf
    if violation <= tol and not (violation == 0 and is_own_point):
        upper = min(upper, find_primal_bound(recovery, point.x))
    bounds = [find_dual_bound(form, GeneralPoint(x, point.p))]
    dual, p = max(
        bounds if tests_multipliers else [*bounds, find_trivial_bound(form)],
        key=lambda bound: bound.value,
    )
    rounding = _estimate_total_rounding(
        recovery, values, GeneralPoint(x, p * (dual > -np.inf)), primal
    )
    optimum = Enclosure(dual, upper, rounding)
    scale, is_zero_optimum = compute_gap_scale(
        recovery, values, GeneralPoint(x, p), primal, optimum, tol
    )

    evaluate, pairs = (
        ExpressionEvaluator(values),
        zip(recovery.terms, recovery.split_multipliers(p), strict=True),
    )
    products = [_compute_complementarity(term.constraint, own, evaluate) for term, own in pairs]
    slackness = np.array([entries.sum() for entries in products])
    violation_cost = float(sum(np.maximum(entries, 0.0).sum() for entries in products))
    gap = max(primal + violation_cost, upper if upper < np.inf else primal) - dual

    unit = scale or np.finfo(float).tiny
    repair = _measure_repair(form, point.p, p, lengths / unit) if tests_multipliers else np.zeros(0)
    dual_violation = repair.max(initial=0.0) if dual > -np.inf else np.inf
    lagrangian_gap = abs(primal - dual + slackness.sum()) / unit
    slackness = np.abs(slackness) / unit
    residuals = [
        Residual.measure(Condition.PRIMAL_FEASIBILITY, "constraints hold", violation, tol),
        Residual.measure(
            Condition.DUAL_FEASIBILITY, "A'p + q = 0, f*(p) finite", dual_violation, tol, repair
        ),
        Residual.measure(Condition.LAGRANGIAN_OPTIMALITY, "x minimises L", lagrangian_gap, tol),
        measure_slackness(slackness, tol),
    ]
    notes = list(dict.fromkeys(note for gram in statement.grams for note in gram.notes))
    if dual == -np.inf:
        notes.append(_NO_BOUND)
    if violation <= tol and upper == np.inf > primal:
        residuals.append(
            Residual.measure(Condition.UPPER_BOUND, "a feasible point is near", np.inf, tol)
        )
        notes.append(_NO_WITNESS)
    if is_zero_optimum:
        notes.append(_ZERO_OPTIMUM)
    # An objective of exactly 0 may be the underflow of a term that has no minimiser.
    may_decay = any(
        isinstance(f, ScalarFunction) and f.has_open_conjugate_domain for f, _ in form.functions
    )
    error = np.inf if scale == 0 and may_decay else max(gap, abs(primal - dual))
    certificate = build_certificate(
        statement.sense,
        Gap(primal, dual, gap, error, rounding, scale),
        tol,
        residuals,
        notes,
        _ROUNDING_REMEDY,
    )
    return Assessment(GeneralPoint(x, p), form.compute_rows(x), certificate, is_zero_optimum)


def _evaluate_point(
    recovery: GeneralRecovery, values: dict[cp.Variable, Array], lengths: Array
) -> tuple[float, float]:
    scales = map(recovery.split_by_variable, (lengths, recovery.form.extents))
    return evaluate_declared_problem(recovery.statement, values, *scales)


def find_primal_bound(recovery: GeneralRecovery, x: Array) -> float:
    """The objective at a point near x that is feasible to rounding; inf if none is found."""
    witness = recovery.recover_variables(repair_point(recovery.form, x).vector)
    objective, violation = _evaluate_point(recovery, witness, recovery.form.base_lengths)
    return objective if violation == 0 and np.isfinite(objective) else np.inf


def find_dual_bound(form: GeneralForm, point: GeneralPoint) -> DualBound:
    """The bound from the feasible multipliers that are nearest to the point's."""
    row_units, column_units = form.units
    for p in list_feasible_multipliers(form, point.p):
        # With huge multipliers, the objective itself would pass for their rounding error.
        slope = compute_max_abs(form.compute_objective_slopes(p) * column_units)
        is_resolved = slope == 0 or compute_max_abs(p * row_units) < _MAX_MULTIPLIER * slope
        if is_resolved and (value := compute_dual_value(form, point.x, p)) > -np.inf:
            return DualBound(value, p)
    return DualBound(-np.inf, point.p)


def find_trivial_bound(form: GeneralForm) -> DualBound:
    """The sum of the terms' infima, which is exact where a solver's multipliers are only noise."""
    zeros, domain = np.zeros(form.offset.size), form.conjugate_domain
    if form.cost.any() or domain.project(zeros).any() or domain.equations[1].any():
        return DualBound(-np.inf, zeros)
    return DualBound(compute_dual_value(form, 0 * form.cost, zeros), zeros)


@np.errstate(all="ignore")
def compute_dual_value(form: GeneralForm, x: Array, p: Array) -> float:
    """The dual objective at feasible p, less the effect near x of the residual that is left."""
    residual = multiply_accurately(form.matrix.T.tocsr(), p, form.cost)
    value = form.constant + p @ form.offset - form.evaluate_conjugates(p).sum()
    value += min(residual @ x, 0.0) - np.abs(residual) @ form.base_lengths
    return float(value) if np.isfinite(value) else -np.inf


def estimate_rounding_error(form: GeneralForm, x: Array, p: Array) -> float:
    """The effect on the optimum of one rounding in each datum."""
    rows = form.magnitudes @ np.abs(x) + np.abs(form.offset)
    conjugates = np.abs(form.evaluate_conjugates(p)).sum()
    total = np.abs(p) @ rows + np.abs(form.cost) @ np.abs(x) + conjugates + abs(form.constant)
    return EPS * float(total)


def _estimate_total_rounding(
    recovery: GeneralRecovery, values: dict[cp.Variable, Array], point: GeneralPoint, primal: float
) -> float:
    """With the rounding in K c, which a large c makes far greater than that in F w."""
    total = EPS * abs(primal) + estimate_rounding_error(recovery.form, *point)
    multipliers = recovery.compute_kernel_multipliers(point.p)
    for c in multipliers.keys() & recovery.kernels.keys():
        columns = (np.reshape(array, (c.shape[0], -1)).T for array in (values[c], multipliers[c]))
        for coefficients, P in zip(*columns, strict=True):
            total += float(
                np.linalg.norm(
                    P * recovery.kernels[c].operator.estimate_product_error(coefficients)
                )
            )
    return total if np.isfinite(total) else 0.0


def _measure_repair(form: GeneralForm, given: Array, p: Array, lengths: Array) -> Array:
    """For each term, the repair relative to the multipliers, or its effect over the lengths."""
    change, (row_units, column_units) = np.abs(p - given), form.units
    size = max(compute_max_abs(given * row_units), compute_max_abs(form.cost * column_units)) or 1.0
    relative = np.fmin(change * row_units / size, change * (form.magnitudes @ lengths))
    return np.array([relative[rows].max(initial=0.0) for _, rows in form.functions])


def _compute_complementarity(
    constraint: Constraint | None, p: Array, evaluate: ExpressionEvaluator
) -> Array:
    """multiplier * g(x) for each row of a user's constraint, or in total for a cone."""
    if constraint is None:
        return np.zeros(0)
    is_cone = constraint.kind == "cone"
    parts = constraint.expression.args if is_cone else [constraint.expression]
    sides = np.concatenate([flatten_column_major(evaluate(part)) for part in parts])
    products = p[p != 0] * sides[p != 0]
    return products.sum(keepdims=True) if is_cone else products
