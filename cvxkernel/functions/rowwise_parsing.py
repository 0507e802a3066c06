"""Reading a cvxpy expression as a scalar function of one reduction along an axis."""

from typing import NamedTuple

import cvxpy as cp
import numpy as np

from cvxkernel import _cvxpy
from cvxkernel._arrays import RowData, collapse_constant_array, require
from cvxkernel.functions import calculus
from cvxkernel.functions.affine_composition import make_line
from cvxkernel.functions.atoms import PartialMinimizationAtom
from cvxkernel.functions.elementwise import try_parse_elementwise
from cvxkernel.functions.expression_utils import (
    WeightedNode,
    are_structurally_equal,
    expand_addends,
    get_constant_entries,
    is_affine,
)
from cvxkernel.functions.plq import convert_to_plq
from cvxkernel.functions.reductions import EuclideanNorm, Inner, LogSumExp, Reduction, SumLargest
from cvxkernel.functions.rowwise import RowwiseFunction

MAX_WIDTH = 256  # Newton's method diagonalises a matrix of this order for each row


class RowwiseForm(NamedTuple):
    """The expression is function(z), with z = sum(weight * node) over `base`."""

    function: RowwiseFunction
    base: list[WeightedNode]


class _Match(NamedTuple):
    """A node is factor * reduction(argument)^exponent, where `argument` is an affine matrix."""

    reduction: Reduction
    argument: cp.Expression
    exponent: int = 1
    factor: float = 1.0


@np.errstate(all="ignore")
def try_parse_rowwise(expression: cp.Expression, weight: RowData = 1.0) -> RowwiseForm | None:
    """weight * expression, or None if it is not a finite function of one reduction per entry."""
    placeholder = cp.Variable(expression.size)
    found: list[tuple[Reduction, cp.Expression]] = []

    def make_placeholder(match: _Match, shape: tuple[int, ...]) -> cp.Expression:
        found.append((match.reduction, match.argument))
        # Where h is nonnegative, DCP asks g to increase only from 0 on.
        value = cp.pos(placeholder) if match.reduction.slope_sum is None else placeholder
        value = match.factor * (cp.square(value) if match.exponent == 2 else value)
        return cp.reshape(value, shape, "F")

    def replace_reduction(node: cp.Expression) -> cp.Expression | None:
        if (
            not isinstance(node, cp.Expression)
            or node.size != expression.size
            or node.is_constant()
        ):
            return None
        if (match := _match_reduction(node)) is not None:
            return make_placeholder(match, node.shape)
        if (shifted := _absorb_affine_addends(node)) is not None:
            return _cvxpy.substitute_nodes(shifted, replace_reduction)
        return None

    scalar = _cvxpy.substitute_nodes(expression, replace_reduction)
    if not found or any(
        reduction != found[0][0] or not are_structurally_equal(argument, found[0][1])
        for reduction, argument in found
    ):
        return None
    if any(x is not placeholder for x in scalar.variables()):
        return None
    form = try_parse_elementwise([scalar], weight)
    if form is None or len(form.base) > 1 or form.base[0][1] is not placeholder:
        return None
    outer = calculus.add_functions(form.functions[0], make_line(0.0, form.constants[0]))
    if np.any(form.base[0][0] != 1) or not outer.is_finite:
        return None
    if np.any(outer.conjugate_domain.lower < 0):
        return None
    reduction, argument = found[0]
    base, offset = expand_addends(argument)
    require(np.isfinite(offset), offset, "The data in a term must be finite")
    return RowwiseForm(RowwiseFunction(outer, reduction, argument.shape, b=offset), base)


def _match_reduction(node: cp.Expression) -> _Match | None:
    if isinstance(node, cp.min):
        match = _match_reduction(cp.max(-node.args[0], axis=node.axis))
        return match and match._replace(factor=-1.0)
    axis = getattr(node, "axis", None)
    if axis not in (0, 1, -1, -2) or not node.args or node.args[0].ndim != 2 or is_affine(node):
        return None
    matrix, width = node.args[0], node.args[0].shape[axis]
    if not 1 < width <= MAX_WIDTH:
        return None
    exponent, factor = 1, 1.0
    if isinstance(node, cp.quad_over_lin) and node.args[1].is_constant():
        exponent, factor = 2, 1 / float(get_constant_entries(node.args[1]))
    elif isinstance(node, _cvxpy.Sum) and isinstance(matrix, _cvxpy.Power) and matrix.p.value == 2:
        exponent, matrix = 2, matrix.args[0]
    if (operand := _match_inner(matrix)) is None:
        return None
    inner, argument = operand
    magnitude = Inner.ABS if inner is Inner.IDENTITY else inner
    reduction: Reduction
    if exponent == 2 or (isinstance(node, _cvxpy.Pnorm) and node.p == 2):
        reduction = EuclideanNorm(magnitude)
    elif isinstance(node, cp.norm1 | cp.norm_inf):
        reduction = SumLargest(width if isinstance(node, cp.norm1) else 1, magnitude)
    elif isinstance(node, cp.max | cp.sum_largest | _cvxpy.Sum):
        count = width if isinstance(node, _cvxpy.Sum) else float(getattr(node, "k", 1))
        if count < 1:
            count, factor = 1, count
        reduction = SumLargest(min(count, width), inner)
    elif isinstance(node, cp.log_sum_exp) and inner is Inner.IDENTITY:
        reduction = LogSumExp()
    else:
        return None
    return _Match(reduction, argument if axis % 2 else argument.T, exponent, factor)


def _match_inner(matrix: cp.Expression) -> tuple[Inner, cp.Expression] | None:
    """The matrix as the identity, the positive part or the absolute value of an affine one."""
    if is_affine(matrix):
        return Inner.IDENTITY, matrix
    node = matrix
    while (isinstance(node, cp.reshape) and node.order == "F") or (
        isinstance(node, _cvxpy.TransparentAtom) and not isinstance(node, PartialMinimizationAtom)
    ):
        node = node.args[0]
    form = try_parse_elementwise([node]) if node.is_convex() else None
    plq = form and convert_to_plq(form.functions[0])
    if not (form and plq) or plq.ends.any() or np.ptp(plq.x, axis=0).any():
        return None
    left, right = plq.s[0], plq.s[-1]
    if np.any(plq.f[0] + form.constants[0]) or any(x.size != node.size for _, x in form.base):
        return None
    if np.all(left == -right):
        inner, slope = Inner.ABS, right
    elif np.all((left == 0) | (right == 0)):
        inner, slope = Inner.POS, left + right
    else:
        return None
    argument = _combine([(slope * w, x) for w, x in form.base]) - collapse_constant_array(
        slope * plq.x[0]
    )
    return inner, cp.reshape(argument, matrix.shape, "F")


def _combine(parts: list[WeightedNode]) -> cp.Expression:
    """The weighted sum, as a vector."""
    vectors = [cp.multiply(collapse_constant_array(w), cp.vec(x, order="F")) for w, x in parts]
    return sum(vectors[1:], vectors[0])


def _absorb_affine_addends(node: cp.Expression) -> cp.Expression | None:
    """h(X) + u as h(X + u / slope_sum), as for the margin max(X, axis=1) - sum(Y * X, axis=1)."""
    if not isinstance(node, _cvxpy.Add):
        return None
    parts, constant = expand_addends(node)
    affine = [part for part in parts if is_affine(part[1])]
    if not affine or len(parts) != len(affine) + 1 or any(x.size != node.size for _, x in parts):
        return None
    weight, atom = next(part for part in parts if not is_affine(part[1]))
    match = _match_reduction(atom)
    if match is None or match.reduction.slope_sum is None or np.any(weight == 0):
        return None
    weight = weight * match.factor
    shift = _combine([(w / (weight * match.reduction.slope_sum), x) for w, x in affine])
    shifts = cp.reshape(cp.hstack([shift] * match.argument.shape[1]), match.argument.shape, "F")
    value = match.reduction.build_expression(match.argument + shifts)
    return cp.reshape(_combine([(weight, value)]) + constant, node.shape, "F")
