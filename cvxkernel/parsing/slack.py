"""Eliminating slack variables: min k(s) over s >= g_j(z) is a loss of z."""

import itertools
from dataclasses import dataclass
from functools import partial, reduce
from typing import cast

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import Array, RowData, collapse_constant_array
from cvxkernel._cvxpy import FancyIndex, Index
from cvxkernel.functions import calculus
from cvxkernel.functions.affine_composition import compose_affine, get_line_coefficients, make_line
from cvxkernel.functions.affine_map import compute_source_indices
from cvxkernel.functions.elementwise import try_parse_elementwise
from cvxkernel.functions.epigraph import add_expressions, broadcast_scalar, scale_expression
from cvxkernel.functions.expression_utils import WeightedNode, expand_addends
from cvxkernel.functions.plq import PLQ, convert_to_plq
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.parsing.standard_recovery import ParsedBlock
from cvxkernel.parsing.statement import Constraint, ObjectiveTerm

_KINK_TOLERANCE = 1e-6  # relative distance at which a solver leaves a slack from a kink of its cost


@dataclass(frozen=True, eq=False)
class Elimination:
    """The block that replaces a slack variable, and its argument."""

    block: ParsedBlock
    base: list[WeightedNode]


def eliminate_slack(
    slack: cp.Variable,
    linear_cost: RowData,
    terms: list[ObjectiveTerm],
    constraints: list[Constraint],
) -> Elimination | None:
    """The loss that is equivalent to `slack`; None if it is not a slack variable.

    `terms` and `constraints` are those in which it appears.
    """
    cost: ScalarFunction = make_line(linear_cost, 0.0)
    for term in terms:
        if term.elementwise_form is None or [
            id(node) for _, node in term.elementwise_form.base
        ] != [id(slack)]:
            return None
        cost = calculus.add_functions(cost, term.elementwise_form.functions[0])
    candidates = [_extract_lower_bound(slack, constraint) for constraint in constraints]
    bounds = [candidate for candidate in candidates if candidate is not None]
    if len(bounds) < len(candidates) or all(bound.is_constant() for _, bound in bounds):
        return None
    elementwise_form = try_parse_elementwise([bound for _, bound in bounds])
    if elementwise_form is None:
        return None
    bound_functions = [
        convert_to_plq(calculus.add_functions(f, make_line(0.0, k)))
        for f, k in zip(elementwise_form.functions, elementwise_form.constants, strict=True)
    ]
    linear_bounds, cost_plq = (
        [bound for bound in bound_functions if bound and bound.is_linear],
        convert_to_plq(cost),
    )
    if (
        len(linear_bounds) < len(bound_functions)
        or cost_plq is None
        or np.any(cost.conjugate_domain.upper <= 0)
    ):
        return None
    # The optimal slack is the largest lower bound, or the cost's minimiser if that is larger.
    optimal_slack = reduce(calculus.take_maximum, list[ScalarFunction](linear_bounds))
    if np.all(cost.conjugate_domain.lower < 0):
        optimal_slack = calculus.take_maximum(
            optimal_slack, make_line(0.0, cost.compute_prox(np.zeros(slack.size), 0.0, 0.0).x)
        )
    elif np.any(cost.conjugate_domain.lower < 0):
        return None
    duals = {
        constraint: partial(
            _compute_multiplier, linear_bounds, optimal_slack, cost_plq, index, bounds[index][0]
        )
        for index, constraint in enumerate(constraints)
    }
    is_line = get_line_coefficients(cost_plq) is not None
    loss = (
        _apply_linear_cost(cost_plq, optimal_slack)
        if is_line
        else calculus.compose_functions(calculus.extend_by_tangent(cost_plq, 0.0), optimal_slack)
    )
    for bound in linear_bounds:  # factor out the labels, so that the dual prints y * P
        if np.ndim(sign := collapse_constant_array(np.sign(bound.s.sum(axis=0)))) and sign.all():
            loss = compose_affine(cast(PLQ, convert_to_plq(loss)).compose_affine(a=sign), a=sign)
            break
    block = ParsedBlock(
        f"the cost of {slack.name()}", loss, slack.size, duals, (slack, optimal_slack)
    )
    return Elimination(block, elementwise_form.base)


def _apply_linear_cost(cost: PLQ, optimal_slack: ScalarFunction) -> ScalarFunction:
    return calculus.add_functions(
        calculus.scale_function(cost.s[0], optimal_slack),
        make_line(0.0, cost.f[0] - cost.s[0] * cost.x[0]),
    )


def _extract_lower_bound(slack: cp.Variable, constraint: Constraint) -> WeightedNode | None:
    """(d, g) if the constraint is d (g - slack) <= 0, with d > 0 and no slack in g."""
    if constraint.kind != "<=" or constraint.expression.size != slack.size:
        return None
    parts, constant = expand_addends(constraint.expression)
    coefficient = -sum(weight for weight, node in parts if _is_whole_variable(node, slack))
    others = [(weight, node) for weight, node in parts if not _is_whole_variable(node, slack)]
    if np.any(coefficient <= 0) or any(
        slack.id == x.id for _, node in others for x in node.variables()
    ):
        return None
    addends = [
        scale_expression(weight / coefficient, cp.vec(node, order="F")) for weight, node in others
    ]
    return coefficient, broadcast_scalar(
        add_expressions(*addends, scale_expression(constant / coefficient, None)), (slack.size,)
    )


def _is_whole_variable(node: cp.Expression, slack: cp.Variable) -> bool:
    """Whether the node is the variable, or all of its entries selected in order."""
    if node is slack:
        return True
    if not isinstance(node, FancyIndex | Index) or node.size != slack.size:
        return False
    (weight, source), *others = expand_addends(node.args[0]).parts
    is_unscaled = source is slack and not others and bool(np.all(weight == 1))
    return is_unscaled and np.array_equal(compute_source_indices(node), np.arange(slack.size))


@np.errstate(all="ignore")
def _compute_multiplier(
    bound_functions: list[PLQ],
    optimal_slack: ScalarFunction,
    cost: PLQ,
    index: int,
    coefficient: RowData,
    z: Array,
    p: Array,
) -> Array:
    """The multiplier of the constraint for lower bound `index`.

    The slope of the cost is distributed over the lines of the lower bounds so that the weighted
    sum of their slopes is p. At most two lines are needed; the pair with the smallest violation
    of that equation and of complementary slackness is chosen.
    """
    slack = optimal_slack.evaluate(z)
    tolerance = _KINK_TOLERANCE * (optimal_slack.estimate_argument_scale(z) + np.abs(slack))
    min_cost_slope = np.maximum(
        cost.compute_subdifferential(cost.project_onto_domain(slack - tolerance)).left, 0.0
    )
    max_cost_slope = np.maximum(
        cost.compute_subdifferential(cost.project_onto_domain(slack + tolerance)).right, 0.0
    )
    lines = [
        (bound_index, slope, slack - (slope * z - offset))
        for bound_index, bound in enumerate(bound_functions)
        for slope, offset in zip(bound.s, bound.transposed.f, strict=True)
    ]
    result, min_violation = np.zeros(z.size), np.full(z.size, np.inf)
    for (first, a, gap_a), (second, b, gap_b) in itertools.product(lines, repeat=2):
        for cost_slope in (
            min_cost_slope,
            np.clip(np.nan_to_num(p / a), min_cost_slope, max_cost_slope),
        ):
            weight_a = np.clip(np.nan_to_num((p - b * cost_slope) / (a - b)), 0.0, cost_slope)
            residual = np.abs(a * weight_a + b * (cost_slope - weight_a) - p) * (1 + np.abs(z))
            violation = residual + weight_a * gap_a + (cost_slope - weight_a) * gap_b
            candidate = (first == index) * weight_a + (second == index) * (cost_slope - weight_a)
            result, min_violation = (
                np.where(violation < min_violation, candidate, result),
                np.fmin(violation, min_violation),
            )
    return result / coefficient
