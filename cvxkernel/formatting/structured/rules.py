"""The conjugates of atoms: w f(x) = max over p of p'x - w f*(p / w), for a weight w >= 0.

The weight is data at the top of an expression, and a multiplier below it. A rule adds its
multipliers and their constraints to the system.
"""

from typing import NamedTuple

import cvxpy as cp
import sympy

from cvxkernel import _cvxpy
from cvxkernel._arrays import RowData
from cvxkernel.formatting.dual import list_implied_bounds
from cvxkernel.formatting.structured import algebra
from cvxkernel.formatting.structured.algebra import (
    Formula,
    RelativeEntropy,
    Shape,
    UnsupportedError,
    convert_number,
)
from cvxkernel.formatting.structured.conversion import Converter, get_exponent, get_norm_order
from cvxkernel.formatting.structured.evaluation import get_constant_sign
from cvxkernel.formatting.structured.system import Entries, System
from cvxkernel.functions.atoms import (
    ExactPower,
    NonpositiveIndicator,
    PartialMinimizationAtom,
    is_even_power,
)
from cvxkernel.functions.elementwise import NotElementwiseError, parse_elementwise
from cvxkernel.functions.epigraph import EpigraphBuilder


class Conjugate(NamedTuple):
    """The sum of slope * argument - cost, over an array of the shape `dims`."""

    slopes: list[tuple[Formula, cp.Expression]]
    cost: Formula
    dims: Shape


def derive_conjugate(
    system: System, convert: Converter, node: cp.Expression, weight: Formula, sign: int
) -> Conjugate:
    """The conjugate of weight * sign * node, where the sign makes the atom convex."""
    if isinstance(node, cp.maximum | cp.minimum):
        return _derive_maximum(system, convert, node, weight, sign)
    arguments = node.args[1:2] if isinstance(node, PartialMinimizationAtom) else node.args
    x, *others = arguments
    if x.is_constant() or not all(arg.is_constant() for arg in others):
        raise UnsupportedError
    p = system.add_multiplier("q", x.shape, convert(node))
    if not x.is_affine():  # the DCP rules have found the atom monotone on the range of x
        system.require_nonnegative(x.shape, p if x.is_convex() else -p)
    is_elementwise = isinstance(
        node, _cvxpy.Elementwise | ExactPower | NonpositiveIndicator | PartialMinimizationAtom
    )
    if not is_elementwise:
        cost = _derive_reduction(system, convert, node, weight, sign * p)
    elif (cost := _derive_elementwise(system, convert, node, weight, p)) is None:
        cost = _convert_numerical_conjugate(system, convert, node, weight, sign, p)
    return Conjugate([(p, x)], cost, x.shape)


def _derive_maximum(
    system: System, convert: Converter, node: cp.Expression, weight: Formula, sign: int
) -> Conjugate:
    args = sorted(node.args, key=lambda arg: arg.is_constant())
    shares = [system.add_multiplier("q", node.shape, convert(node)) for _ in args[1:]]
    shares.append(weight - sympy.Add(*shares))
    system.require_nonnegative(node.shape, *shares)
    slopes = [(sign * share, arg) for share, arg in zip(shares, args, strict=True)]
    return Conjugate(slopes, sympy.S.Zero, node.shape)


def _derive_elementwise(
    system: System, convert: Converter, node: cp.Expression, w: Formula, p: Formula
) -> Formula:
    """The cost; None for an atom without a rule."""
    bounds, cost = [], sympy.S.Zero
    if isinstance(node, cp.abs):
        bounds = [w + p, w - p]
    elif isinstance(node, NonpositiveIndicator):
        bounds = [p]
    elif isinstance(node, _cvxpy.Huber):
        radius = 2 * convert(node.M) * w
        bounds, cost = [radius + p, radius - p], p**2 / (4 * w)
    elif isinstance(node, cp.exp):
        bounds, cost = [p], RelativeEntropy(p, w) - p
    elif isinstance(node, cp.logistic):
        bounds, cost = [p, w - p], RelativeEntropy(p, w) + RelativeEntropy(w - p, w)
    elif type(node) is cp.log:
        bounds, cost = [-p], RelativeEntropy(w, -p) - w
    elif isinstance(node, ExactPower | _cvxpy.Power) and get_exponent(node) > 1:
        u, magnitude = convert.convert_exponent(node), p
        if is_even_power(node) and u.is_Number:
            magnitude = sympy.Abs(p)
        elif node.args[0].is_affine() or (u / (u - 1)).is_odd:  # SymPy moves signs out of p^3
            magnitude = algebra.Maximum(p, sympy.S.Zero)
        cost = p**2 / (4 * w) if is_even_power(node) and u == 2 else _scale_power(magnitude, w, u)
    else:
        return None
    system.require_nonnegative(node.shape, *bounds)
    return cost


def _scale_power(p: Formula, w: Formula, u: Formula) -> Formula:
    """The conjugate of w x^u at p >= 0."""
    if not u.is_Number:
        return (u - 1) * w * (p / (u * w)) ** (u / (u - 1))
    factor = convert_number(float((u - 1) * u ** (-u / (u - 1))))
    return factor * p ** (u / (u - 1)) * w ** (-1 / (u - 1))


def _derive_reduction(
    system: System, convert: Converter, node: cp.Expression, weight: Formula, p: Formula
) -> Formula:
    shape = node.args[0].shape
    axis = algebra.normalize_axis(getattr(node, "axis", None), shape)
    w = weight if node.ndim == 2 else algebra.restore_axis(weight, axis)
    total = algebra.Total(p, shape, axis)

    def align_result(formula: Formula) -> Formula:
        return algebra.restore_axis(formula, axis) if node.ndim == 2 else formula

    if isinstance(node, cp.quad_over_lin):
        return convert(node.args[1]) * p**2 / (4 * w)
    if isinstance(node, _cvxpy.Pnorm | cp.norm1 | cp.norm_inf) and get_norm_order(node) >= 1:
        if (order := get_norm_order(node)) == 1:
            system.require_nonnegative(shape, w + p, w - p)
        else:
            dual_norm = algebra.Norm(p, shape, axis, 1 / (1 - 1 / order))
            system.require_nonnegative(node.shape, weight - align_result(dual_norm))
        return sympy.S.Zero
    if not isinstance(node, cp.max | cp.min | cp.sum_largest | cp.log_sum_exp):
        raise UnsupportedError
    count = convert_number(min(getattr(node, "k", 1), node.args[0].size // node.size))
    system.require_nonnegative(shape, p, *([w - p] if count > 1 else []))
    system.require_zero(node.shape, align_result(total) - count * weight)
    return RelativeEntropy(p, w) if isinstance(node, cp.log_sum_exp) else sympy.S.Zero


def _convert_numerical_conjugate(
    system: System, convert: Converter, node: cp.Expression, w: Formula, sign: int, p: Formula
) -> Formula:
    """The cost from the atom's scalar function, in which its own parameters are numbers."""
    constant: RowData = 0.0
    slope, scale = cp.Variable(node.size), cp.Variable(node.size)
    if isinstance(node, PartialMinimizationAtom):
        if node.definition.function is None:
            raise UnsupportedError
        function = node.definition.function()
    else:
        if node.ndim == 2 and len(node.args) > 1:
            raise UnsupportedError
        try:
            form = parse_elementwise([sign * node.copy([slope, *node.args[1:]])])
        except NotElementwiseError:
            raise UnsupportedError from None
        (function,), (constant,), _ = form
    is_scalable, builder = get_constant_sign(w) > 0, EpigraphBuilder()
    convert.bind(slope, p / w if is_scalable else p)
    convert.bind(scale, w)
    cost = function.build_conjugate_epigraph(slope, None if is_scalable else scale, builder)
    constraints = [*builder.constraints, *list_implied_bounds(cost, builder.constraints)]
    for leaf in _cvxpy.iterate_nodes(cost, *constraints):
        if isinstance(leaf, cp.Variable) and leaf is not slope and leaf is not scale:
            if leaf.size != node.size:
                raise UnsupportedError
            convert.bind(leaf, system.add_multiplier("q", node.shape, convert(node)))
    domain_size = len(convert.domain)
    bounds = [bound for k in constraints for bound in convert.convert_constraint(k)]
    cost = convert(cost) * (w if is_scalable else 1) - w * convert(cp.Constant(constant))
    del convert.domain[domain_size:]  # these bound the multipliers, and are among the constraints
    for formula in [cost, *(bound for bound, _ in bounds)]:
        if any(x.dims not in ((), node.shape) for x in formula.free_symbols):
            raise UnsupportedError
    system.inequalities += [Entries(bound, node.shape) for bound, _ in bounds]
    return cost
