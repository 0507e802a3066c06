"""The conjugate of one smooth, strictly convex piece: its Legendre transform."""

from collections.abc import Iterator
from typing import NamedTuple

import sympy as sp

from cvxkernel.symbolic.equations import compute_limit, generate_root_candidates
from cvxkernel.symbolic.nodes import P, Supremum
from cvxkernel.symbolic.region import NoClosedFormError, Region
from cvxkernel.symbolic.simplification import Simplifier, is_close, shorten_constant

_T, _S = sp.symbols("inner_argument inner_slope", real=True, cls=sp.Dummy)


class Piece(NamedTuple):
    """A smooth expression on an open interval."""

    lower: sp.Expr
    upper: sp.Expr
    expression: sp.Expr


def transform_piece(piece: Piece, x: sp.Symbol, region: Region) -> list[Piece]:
    """The conjugate in `P` on the range of the piece's slopes.

    The piece is first written as weight * core(scale * x + shift) + tilt * x + constant, so that
    the equation to solve has as few parameters as possible.
    """
    terms = _collect_coefficients(piece.expression, x)
    tilt, constant = terms.pop(x, sp.S.Zero), terms.pop(sp.S.One, sp.S.Zero)
    first_weight = next(iter(terms.values()))
    weight = first_weight * region.decide_sign(first_weight)
    curved = sp.Add(*(sp.cancel(value / weight) * term for term, value in terms.items()))
    arguments = set(_generate_affine_arguments(curved, x))
    argument = min(arguments, key=sp.default_sort_key)
    if arguments - {argument, -argument}:
        argument = x
    scale, shift = argument.diff(x), argument.xreplace({x: 0})
    core = curved.xreplace({argument: _T, -argument: -_T})
    direction = region.decide_sign(scale)
    lower, upper = (_map_end(end, scale, shift, direction) for end in piece[:2][::direction])
    slope = (P - tilt) / (weight * scale)
    pieces = []
    for part in _transform_core(Piece(lower, upper, core), region)[::direction]:
        lower, upper = (
            _map_end(end, weight * scale, tilt, direction) for end in part[:2][::direction]
        )
        if part.expression.has(Supremum):
            expression = _build_supremum(piece, x, P)
        else:
            expression = weight * (part.expression - shift * _S).xreplace({_S: slope}) - constant
        pieces.append(Piece(lower, upper, expression))
    return pieces


def _map_end(end: sp.Expr, scale: sp.Expr, shift: sp.Expr, direction: int) -> sp.Expr:
    return direction * end if end in (sp.oo, -sp.oo) else shorten_constant(scale * end + shift)


def _collect_coefficients(expression: sp.Expr, x: sp.Symbol) -> dict[sp.Expr, sp.Expr]:
    """The expression as a linear combination, with constant factors distributed over sums."""
    coefficients: dict[sp.Expr, sp.Expr] = {}
    for addend in sp.Add.make_args(expression):
        factor, term = addend.as_independent(x, as_Add=False)
        inner_terms = _collect_coefficients(term, x) if term.is_Add else {term: sp.S.One}
        for inner_term, coefficient in inner_terms.items():
            coefficients[inner_term] = coefficients.get(inner_term, 0) + factor * coefficient
    return {term: value for term, value in coefficients.items() if value != 0}


def _generate_affine_arguments(node: sp.Expr, x: sp.Symbol) -> Iterator[sp.Expr]:
    if node.has(x) and not node.diff(x).has(x):
        yield node
    elif node.has(x):
        for arg in node.args:
            yield from _generate_affine_arguments(arg, x)


def _build_supremum(piece: Piece, x: sp.Symbol, slope: sp.Expr) -> Supremum:
    slacks = [x - piece.lower] * (piece.lower != -sp.oo) + [piece.upper - x] * (
        piece.upper != sp.oo
    )
    return Supremum(slope, piece.expression, x, sp.Tuple(*slacks))


def _transform_core(piece: Piece, region: Region) -> list[Piece]:
    """The conjugate in `_S` of a piece in `_T`."""
    derivative = sp.powsimp(piece.expression.diff(_T))
    lower = compute_limit(derivative, _T, piece.lower, 1, region)
    upper = compute_limit(derivative, _T, piece.upper, -1, region)
    if region.compare(lower, upper) >= 0:
        raise NoClosedFormError
    simplifier = Simplifier(_S, lower, upper, region)
    roots = list(generate_root_candidates(derivative, _S, _T))
    for root in _generate_root_forms(roots):
        if _is_inverse(root, derivative, piece, simplifier):
            # The second form is the intercept of the tangent, in which powers of t combine.
            intercept = sp.factor(sp.powsimp(sp.expand_mul(_T * derivative - piece.expression)))
            forms = (form.xreplace({_T: root}) for form in (_S * _T - piece.expression, intercept))
            return [Piece(lower, upper, simplifier.simplify(*forms))]
    if roots and region.evaluate(piece.lower) < 0 < region.evaluate(piece.upper):
        # The branch can change with the sign, as that of the cube root does.
        halves = piece._replace(upper=sp.S.Zero), piece._replace(lower=sp.S.Zero)
        parts = [part for half in halves for part in _transform_core(half, region)]
        if not any(part.expression.has(Supremum) for part in parts):
            region.compare(piece.lower, sp.S.Zero)
            region.compare(piece.upper, sp.S.Zero)
            return parts
    return [Piece(lower, upper, _build_supremum(piece, _T, _S))]


def _generate_root_forms(roots: list[sp.Expr]) -> Iterator[sp.Expr]:
    """The roots, then the same with rational numerators, which removes a quadratic's 0 / 0."""
    yield from roots
    for root in roots:
        argument = root.args[0] if isinstance(root, sp.log) else root
        yield root.xreplace({argument: 1 / sp.factor(sp.radsimp(1 / sp.together(argument)))})


def _is_inverse(root: sp.Expr, derivative: sp.Expr, piece: Piece, simplifier: Simplifier) -> bool:
    region = simplifier.region
    lower, upper = region.evaluate(piece.lower), region.evaluate(piece.upper)
    return all(
        lower < t < upper and is_close(region.evaluate(derivative, {_T: t}), slope)
        for t, slope in zip(simplifier.evaluate(root), simplifier.points, strict=True)
    ) and not simplifier.has_pole(root)
