"""Parsing of an elementwise cvxpy expression into scalar functions of one affine argument."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import cvxpy as cp
import numpy as np

from cvxkernel import _cvxpy
from cvxkernel._arrays import (
    RowData,
    collapse_constant_array,
    compute_max_abs,
    require,
    to_dense,
)
from cvxkernel.errors import ModelError, NotConvexError
from cvxkernel.functions import calculus, primitives
from cvxkernel.functions.affine_composition import compose_affine, make_line
from cvxkernel.functions.atoms import (
    ExactPower,
    LinearOperatorAtom,
    NonpositiveIndicator,
    PartialMinimizationAtom,
    is_even_power,
)
from cvxkernel.functions.compositions import Hypotenuse, LogSumExp
from cvxkernel.functions.epigraph import remove_rounding_error
from cvxkernel.functions.expression_utils import (
    WeightedNode,
    are_structurally_equal,
    expand_addends,
    format_expression,
    get_constant_entries,
    get_constant_value,
    is_affine,
)
from cvxkernel.functions.plq import convert_to_plq
from cvxkernel.functions.scalar import ScalarFunction

# The cost of a prox grows with the number of atom arguments and of nonlinear smooth atoms.
_MAX_ARGUMENT_COUNT, _MAX_CURVED_COUNT = 250, 16
_PROPORTIONALITY_TOLERANCE = 1e-14  # rounding error of the quotient of two weights


class NotElementwiseError(ModelError):
    """An expression is not a function of one number per row."""

    def __init__(self, node: cp.Expression) -> None:
        super().__init__(f"{format_expression(node)} does not act on each entry by itself")


class ExpressionTooLargeError(NotElementwiseError):
    """Beyond these sizes a prox takes too long, so a term goes to a conic solver."""

    def __init__(self) -> None:
        limits = f"{_MAX_ARGUMENT_COUNT} arguments of atoms, and {_MAX_CURVED_COUNT} atoms"
        ModelError.__init__(self, f"A loss may have at most {limits} that are curved.")


class ElementwiseForm(NamedTuple):
    """Expression k is functions[k](z) + constants[k], with z = sum(weight * node) over `base`."""

    functions: list[ScalarFunction]
    constants: list[RowData]
    base: list[WeightedNode]


@dataclass(eq=False)
class _SumNode:
    """A sum: a line in z, which `slope` and `constant` describe, and nonlinear atoms."""

    affine: list[WeightedNode]
    constant: RowData
    atoms: list[tuple[RowData, cp.Expression, list[_SumNode]]]
    slope: RowData = 0.0

    def iterate_descendants(self) -> Iterator[_SumNode]:
        for _, _, args in self.atoms:
            for sum_node in args:
                yield sum_node
                yield from sum_node.iterate_descendants()


@np.errstate(all="ignore")
def parse_elementwise(
    expressions: Sequence[cp.Expression], weight: RowData = 1.0
) -> ElementwiseForm:
    """Parse weight * expression, for expressions of one size that share their argument."""
    counts: Counter[str] = Counter()
    roots = [_parse_sum(expression, counts, weight) for expression in expressions]
    inner = [sum_node for root in roots for sum_node in root.iterate_descendants()]
    base = _extract_common_argument(
        [sum_node for sum_node in inner + roots if sum_node.affine], expressions[0]
    )
    sign, shift = _normalize_argument([sum_node for sum_node in inner if sum_node.affine])
    functions = []
    for root in roots:
        function: ScalarFunction = make_line(root.slope, 0.0)
        if root.atoms:
            nonlinear = compose_affine(
                _build_function(_SumNode([], 0.0, root.atoms), 1.0), 1.0, sign, shift
            )
            function = calculus.add_functions(nonlinear, function) if root.affine else nonlinear
        functions.append(function)
    return ElementwiseForm(functions, [root.constant for root in roots], base)


def try_parse_elementwise(
    expressions: Sequence[cp.Expression], weight: RowData = 1.0
) -> ElementwiseForm | None:
    """`parse_elementwise`, or None if the expressions are not elementwise."""
    try:
        return parse_elementwise(expressions, weight)
    except NotElementwiseError:
        return None


def _parse_sum(expression: cp.Expression, counts: Counter[str], weight: RowData = 1.0) -> _SumNode:
    parts, constant = expand_addends(expression, weight)
    require(np.isfinite(constant), constant, "The data in a term must be finite")
    sum_node = _SumNode([], constant, [])
    for factor, node in parts:
        if is_affine(node):
            sum_node.affine.append((factor, node))
        elif (rewritten := _rewrite_atom(node)) is not None:
            if rewritten.size != node.size:
                raise NotElementwiseError(node)
            parsed = _parse_sum(rewritten, counts, factor)
            sum_node.affine += parsed.affine
            sum_node.atoms += parsed.atoms
            sum_node.constant = sum_node.constant + parsed.constant
        else:
            args = _get_atom_arguments(node)
            if any(arg.size != expression.size and not arg.is_constant() for arg in args):
                raise NotElementwiseError(node)
            is_piecewise_linear = isinstance(
                node, cp.abs | cp.maximum | cp.minimum | NonpositiveIndicator
            )
            counts.update(arguments=len(args), curved=not is_piecewise_linear)
            if counts["arguments"] > _MAX_ARGUMENT_COUNT or counts["curved"] > _MAX_CURVED_COUNT:
                raise ExpressionTooLargeError
            args = [_broadcast_constant(arg, node.shape) for arg in args]
            sum_node.atoms.append((factor, node, [_parse_sum(arg, counts) for arg in args]))
    return sum_node


def _broadcast_constant(arg: cp.Expression, shape: tuple[int, ...]) -> cp.Expression:
    """cvxpy leaves the broadcasting of an elementwise atom's arguments to its back end."""
    if arg.size in (1, np.prod(shape)):
        return arg
    return cp.Constant(np.broadcast_to(to_dense(get_constant_value(arg)), shape))


def _rewrite_atom(node: cp.Expression) -> cp.Expression | None:
    """The same function in terms of supported atoms; None if no rewriting applies."""
    if isinstance(node, _cvxpy.Promote) and isinstance(node.args[0], _cvxpy.Indicator):
        node = node.args[0]
    if isinstance(node, _cvxpy.Indicator):
        if not all(isinstance(c, _cvxpy.Inequality | _cvxpy.Equality) for c in node.args):
            raise NotElementwiseError(node)
        sides = [c.expr if isinstance(c, _cvxpy.Inequality) else cp.abs(c.expr) for c in node.args]
        return reduce(lambda a, b: a + b, map(NonpositiveIndicator, sides))
    if isinstance(node, cp.log1p):
        return cp.log(1 + node.args[0])
    if isinstance(node, cp.kl_div):
        return cp.rel_entr(*node.args) - node.args[0] + node.args[1]
    if isinstance(node, cp.rel_entr):
        x, y = node.args
        if y.is_constant():
            return -cp.entr(x) - cp.multiply(np.log(get_constant_value(y)), x)
        if x.is_constant():
            return -cp.entr(x) - cp.multiply(get_constant_value(x), cp.log(y))
    if isinstance(node, _cvxpy.Sum | cp.norm1 | cp.norm_inf) and (
        vectors := _get_stacked_vectors(node)
    ):
        vectors = vectors if isinstance(node, _cvxpy.Sum) else list(map(cp.abs, vectors))
        return reduce(
            cp.maximum if isinstance(node, cp.norm_inf) else cp.Expression.__add__, vectors
        )
    return None


def _get_stacked_vectors(node: cp.Expression) -> list[cp.Expression] | None:
    """The vectors that were stacked for a reduction across them, as in max(vstack(...), axis=0)."""
    stack, axis = node.args[0], getattr(node, "axis", None)
    if isinstance(stack, cp.transpose) and axis is not None:
        stack, axis = stack.args[0], 1 - axis
    stack_axis = {_cvxpy.Vstack: 0, _cvxpy.Hstack: 1}.get(type(stack), getattr(stack, "axis", -1))
    if stack_axis != axis or axis is None or any(arg.size != node.size for arg in stack.args):
        return None
    return [cp.vec(arg, order="F") for arg in stack.args]


def _get_atom_arguments(node: cp.Expression) -> list[cp.Expression]:
    if isinstance(node, PartialMinimizationAtom) and node.definition.function is not None:
        return [node.args[1]]
    if type(node) in _UNARY_ATOMS or isinstance(node, cp.maximum | cp.minimum):
        return list(node.args)
    is_norm = isinstance(node, _cvxpy.Pnorm) and node.p == 2
    if (is_norm or isinstance(node, cp.max | cp.min | cp.log_sum_exp)) and (
        args := _get_stacked_vectors(node)
    ):
        return list(map(cp.abs, args)) if is_norm else args
    raise NotElementwiseError(node)


def _extract_common_argument(
    sum_nodes: list[_SumNode], expression: cp.Expression
) -> list[WeightedNode]:
    """The z of which every sum's affine part is a multiple; sets each sum's slope."""
    nodes: list[cp.Expression] = []
    weights: list[dict[int, RowData]] = []
    for sum_node in sum_nodes:
        weights.append({})
        for weight, node in sum_node.affine:
            index = next(
                (k for k, candidate in enumerate(nodes) if are_structurally_equal(candidate, node)),
                len(nodes),
            )
            if index == len(nodes):
                nodes.append(node)
            weights[-1][index] = weights[-1].get(index, 0.0) + weight
    if not nodes:
        raise NotElementwiseError(expression)
    # The kernel term gets the factor 1, so that z = Kc + b and its multiplier is the dual's P.
    order = sorted(range(len(nodes)), key=lambda k: _get_precedence(nodes[k]))
    cells = np.broadcast_arrays(*(np.atleast_1d(w.get(k, 0.0)) for w in weights for k in order))
    table = np.array(cells).reshape(len(sum_nodes), len(nodes), -1)
    leading = np.abs(table).sum(axis=0).astype(bool).argmax(axis=0)
    slopes = np.take_along_axis(table, leading[None, None], axis=1)[:, 0]
    pivot_index = np.abs(slopes).argmax(axis=0)
    pivot = np.take_along_axis(slopes, pivot_index[None], axis=0)
    base = np.where(
        pivot == 0, 1.0, np.take_along_axis(table, pivot_index[None, None], 0)[0] / pivot
    )
    if len(sum_nodes) > 1 and not np.allclose(
        table, slopes[:, None] * base, rtol=_PROPORTIONALITY_TOLERANCE, atol=0
    ):
        raise NotElementwiseError(expression)
    for sum_node, slope in zip(sum_nodes, slopes, strict=True):
        sum_node.slope = collapse_constant_array(slope)
    return [
        (collapse_constant_array(weight), nodes[k]) for weight, k in zip(base, order, strict=True)
    ]


def _get_precedence(node: cp.Expression) -> int:
    """The order of the addends of z: kernel products, other products, the rest, then scalars."""
    if any(isinstance(part, LinearOperatorAtom) for part in _cvxpy.iterate_nodes(node)):
        return 0
    return 1 if type(node) is _cvxpy.MatMul else 3 if isinstance(node, _cvxpy.Promote) else 2


def _normalize_argument(sum_nodes: list[_SumNode]) -> tuple[RowData, RowData]:
    """Rewrite the sums in t = sign * z + shift, if one function of t then serves all rows."""
    if not sum_nodes or any(np.any(sum_node.slope == 0) for sum_node in sum_nodes):
        return 1.0, 0.0
    nearest = min(
        sum_nodes, key=lambda sum_node: compute_max_abs(sum_node.constant / sum_node.slope)
    )
    sign = collapse_constant_array(np.sign(nearest.slope))
    sign = sign if np.ndim(sign) else 1.0
    shift = nearest.constant / (nearest.slope * sign)
    slopes = [collapse_constant_array(sum_node.slope * sign) for sum_node in sum_nodes]
    constants = [
        remove_rounding_error(
            sum_node.constant - slope * shift,
            np.abs(sum_node.constant),
            compute_max_abs(sum_node.constant),
        )
        for sum_node, slope in zip(sum_nodes, slopes, strict=True)
    ]
    if any(map(np.ndim, constants)):
        return 1.0, 0.0
    for sum_node, slope, constant in zip(sum_nodes, slopes, constants, strict=True):
        sum_node.slope, sum_node.constant = slope, constant
    return sign, shift


def _build_function(sum_node: _SumNode, sign: float) -> ScalarFunction:
    """sign * sum_node, which must be convex."""
    functions = []
    for weight, node, args in sum_node.atoms:
        orientation = 1.0 if node.is_convex() else -1.0
        if not node.is_dcp():
            raise NotConvexError(
                f"{format_expression(find_non_dcp_subexpression(node))} is not convex "
                "by the DCP rules."
            )
        require_convex(orientation * sign * weight, node)
        functions.append(
            calculus.scale_function(orientation * sign * weight, _build_atom_function(node, args))
        )
    if not functions or np.any(sum_node.slope) or np.any(sum_node.constant):
        functions.append(make_line(sign * sum_node.slope, sign * sum_node.constant))
    return reduce(calculus.add_functions, functions)


def find_non_dcp_subexpression(node: cp.Expression) -> cp.Expression:
    """The smallest part of the expression that breaks the DCP rules."""
    return next((find_non_dcp_subexpression(arg) for arg in node.args if not arg.is_dcp()), node)


def require_convex(weight: RowData, node: cp.Expression) -> None:
    """Raise for a weight that turns a convex term into a concave one."""
    negative_rows = np.flatnonzero(np.asarray(weight) < 0)
    if negative_rows.size:
        row = f" in row {negative_rows[0]}" if np.ndim(weight) else ""
        kind = "negative" if node.is_convex() else "positive"
        raise NotConvexError(
            f"{format_expression(node)} has a {kind} weight{row}, so the term is not convex."
        )


def _build_atom_function(node: cp.Expression, args: list[_SumNode]) -> ScalarFunction:
    """The atom if it is convex, and its negative if it is concave."""
    if isinstance(node, cp.maximum | cp.max | cp.minimum | cp.min):
        sign = 1.0 if isinstance(node, cp.maximum | cp.max) else -1.0
        return reduce(calculus.take_maximum, [_build_function(arg, sign) for arg in args])
    if isinstance(node, cp.log_sum_exp | _cvxpy.Pnorm):
        composition_type: Callable[[ScalarFunction, ScalarFunction], ScalarFunction] = (
            LogSumExp if isinstance(node, cp.log_sum_exp) else Hypotenuse
        )
        return reduce(composition_type, [_build_function(arg, 1.0) for arg in args])
    definition = getattr(node, "definition", None)
    outer = definition.function() if definition else _UNARY_ATOMS[type(node)](node)
    (arg,) = args
    if not arg.atoms:
        return calculus.compose_functions(outer, _build_function(arg, 1.0))
    sign = 1.0 if node.args[0].is_convex() and node.is_incr(0) == node.is_convex() else -1.0
    inner = _build_function(arg, sign)
    if isinstance(outer, primitives.Power) and outer.u > 1:
        inner = calculus.take_maximum(inner, calculus.ZERO)  # solvers see pos(x)^u
    elif not convert_to_plq(outer) and is_even_power(node):
        outer = primitives.Power(float(node.p.value))
    elif sign < 0:
        outer = compose_affine(outer, a=-1.0)
    return calculus.compose_functions(outer, inner)


def _build_power_function(node: cp.Expression) -> ScalarFunction:
    u = node.exponent if isinstance(node, ExactPower) else float(get_constant_value(node.p))
    if u == 2:
        return calculus.SQUARE
    one_sided = primitives.Power(u)
    return calculus.compose_functions(one_sided, calculus.ABS) if is_even_power(node) else one_sided


_UNARY_ATOMS: dict[type, Callable[[cp.Expression], ScalarFunction]] = {
    cp.abs: lambda node: calculus.ABS,
    cp.exp: lambda node: primitives.Exp(),
    cp.log: lambda node: primitives.NegativeLog(),
    cp.entr: lambda node: primitives.NegativeEntropy(),
    cp.logistic: lambda node: primitives.Softplus(),
    cp.xexp: lambda node: primitives.XExp(),
    _cvxpy.Huber: lambda node: calculus.make_huber(get_constant_entries(node.M)),
    _cvxpy.Power: _build_power_function,
    _cvxpy.PowerApprox: _build_power_function,
    ExactPower: _build_power_function,
    NonpositiveIndicator: lambda node: calculus.NONPOSITIVE,
}
