"""A convex function as smooth pieces, and the pieces of its conjugate."""

from collections.abc import Iterator
from itertools import pairwise

import sympy as sp

from cvxkernel.symbolic.equations import compute_limit, generate_root_candidates
from cvxkernel.symbolic.legendre import Piece, transform_piece
from cvxkernel.symbolic.nodes import MP, Huber, Maximum, Minimum, P, Supremum
from cvxkernel.symbolic.region import NoClosedFormError, Region
from cvxkernel.symbolic.simplification import shorten_constant
from cvxkernel.symbolic.translation import SymbolicFunction

_NONSMOOTH_NODES = sp.Abs, Maximum, Minimum, Huber, Supremum


def conjugate_function(function: SymbolicFunction, region: Region) -> list[Piece]:
    """The pieces of the conjugate in `P`, in order. That of a line is one point."""
    expression, x, constraints = function
    if isinstance(expression, Supremum) and not constraints:
        scale, shift = expression.args[0].diff(x), expression.args[0].xreplace({x: 0})
        if not scale.has(x):  # a biconjugate is the function itself
            inner = SymbolicFunction(*expression.args[1:])
            scaled = (part.xreplace({inner.variable: P / scale}) for part in inner)
            value, _, scaled_constraints = scaled
            tilted = SymbolicFunction(value - shift * P / scale, P, scaled_constraints)
            return _split_function(tilted, region)
    pieces = _split_function(function, region)
    conjugate: list[Piece] = []
    slope = -sp.oo  # the largest slope so far

    def add_kink(point: sp.Expr, side: int, piece: Piece, next_slope: sp.Expr) -> None:
        if point not in (sp.oo, -sp.oo) and region.compare(slope, next_slope) < 0:
            value = compute_limit(piece.expression, x, point, side, region)
            conjugate.append(Piece(slope, next_slope, P * point - value))

    for piece in pieces:
        if piece.expression.has(Supremum):
            raise NoClosedFormError
        curved, first_slope, last_slope = _transform_smooth_piece(piece, x, region)
        add_kink(piece.lower, 1, piece, first_slope)
        conjugate += curved
        slope = last_slope
    add_kink(pieces[-1].upper, -1, pieces[-1], sp.oo)
    return conjugate or [Piece(slope, slope, -pieces[0].expression.xreplace({x: 0}))]


def _transform_smooth_piece(
    piece: Piece, x: sp.Symbol, region: Region
) -> tuple[list[Piece], sp.Expr, sp.Expr]:
    """The conjugate on the piece's slopes, and the first and the last of those."""
    if piece.expression.is_polynomial(x):
        polynomial = sp.Poly(piece.expression, x)
        if polynomial.degree() <= 2:
            c, b, a = (shorten_constant(polynomial.nth(power)) for power in range(3))
            if region.decide_sign(a) == 0:
                return [], b, b
            lower, upper = (
                end if end in (sp.oo, -sp.oo) else shorten_constant(2 * a * end + b)
                for end in piece[:2]
            )
            return [Piece(lower, upper, (P - b) ** 2 / (4 * a) - c)], lower, upper
    curved = transform_piece(piece, x, region)
    return curved, curved[0].lower, curved[-1].upper


def _split_function(function: SymbolicFunction, region: Region) -> list[Piece]:
    splitter = _Splitter(function.variable, region)
    lower, upper = -sp.oo, sp.oo
    for constraint in function.constraints:
        feasible = [
            part
            for piece in splitter.split(constraint, lower, upper)
            for part, sign in splitter.split_by_sign(piece)
            if sign >= 0
        ]
        if not feasible:
            raise NoClosedFormError
        lower, upper = feasible[0].lower, feasible[-1].upper
    if not (pieces := splitter.split(function.expression, lower, upper)):
        raise NoClosedFormError
    return pieces


def merge_pieces(pieces: list[Piece]) -> list[Piece]:
    """Join neighbours that have the same expression."""
    merged = pieces[:1]
    for piece in pieces[1:]:
        if piece.expression == merged[-1].expression:
            merged[-1] = merged[-1]._replace(upper=piece.upper)
        else:
            merged.append(piece)
    return merged


class _Splitter:
    """Splits an expression in `x` at its kinks. Intervals on which it is infinite are left out."""

    def __init__(self, x: sp.Symbol, region: Region) -> None:
        self.x, self.region = x, region

    def split(self, node: sp.Expr, lower: sp.Expr, upper: sp.Expr) -> list[Piece]:
        if not node.has(*_NONSMOOTH_NODES):
            return [Piece(lower, upper, node)]
        if isinstance(node, Maximum | Minimum) and len(node.args) > 2:
            middle = len(node.args) // 2
            halves = node.args[:middle], node.args[middle:]
            node = node.func(*(node.func(*half) if len(half) > 1 else half[0] for half in halves))
        segments = [Piece(lower, upper, sp.Tuple())]
        for arg in node.args[:1] if isinstance(node, Supremum) else node.args:
            segments = [
                piece._replace(expression=sp.Tuple(*segment.expression, piece.expression))
                for segment in segments
                for piece in self.split(arg, segment.lower, segment.upper)
            ]
        return merge_pieces([part for s in segments for part in self._apply_node(node, s)])

    def _apply_node(self, node: sp.Expr, segment: Piece) -> Iterator[Piece]:
        """The pieces of `node` on a segment whose expression holds the smooth arguments."""
        first, last = segment.expression[0], segment.expression[-1]
        if isinstance(node, Supremum):
            pieces = conjugate_function(SymbolicFunction(*node.args[1:]), self.region)
            branches = [piece.expression.xreplace({P: first}) for piece in pieces]
            ends = [piece.lower for piece in pieces] + [pieces[-1].upper]
            yield from self._select_branches(segment, first, ends, [None, *branches, None])
        elif isinstance(node, Huber):
            branches = [-2 * last * first - last**2, first**2, 2 * last * first - last**2]
            yield from self._select_branches(segment, first, [-last, last], branches)
        elif isinstance(node, sp.Abs):
            yield from self._select_branches(segment, first, [sp.S.Zero], [-first, first])
        elif isinstance(node, Maximum | Minimum):
            branches = [last, first] if isinstance(node, Maximum) else [first, last]
            yield from self._select_branches(segment, first - last, [sp.S.Zero], branches)
        else:
            result = segment._replace(expression=node.func(*segment.expression))
            has_new_kink = result.expression.has(sp.Abs)  # SymPy writes sqrt(x^2) as |x|
            yield from self.split(result.expression, *result[:2]) if has_new_kink else [result]

    def _select_branches(
        self, segment: Piece, value: sp.Expr, ends: list[sp.Expr], branches: list[sp.Expr | None]
    ) -> Iterator[Piece]:
        """branches[k] where `value` is between ends[k - 1] and ends[k]; None is infinite."""
        if not ends or ends[0] == sp.oo:
            if branches[0] is not None:
                yield segment._replace(expression=branches[0])
            return
        excess = segment._replace(expression=value - ends[0])
        for part, sign in [(segment, 1)] if ends[0] == -sp.oo else self.split_by_sign(excess):
            remaining = ([], branches[:1]) if sign < 0 else (ends[1:], branches[1:])
            yield from self._select_branches(part, value, *remaining)

    def split_by_sign(self, piece: Piece) -> list[tuple[Piece, int]]:
        """The parts of the piece between its roots, each with its sign."""
        region, x = self.region, self.x
        if piece.expression.has(Supremum):
            raise NoClosedFormError
        slope = sp.expand(piece.expression.diff(x))
        if not slope.has(x):
            constant = piece.expression.xreplace({x: 0})
            if not (sign := region.decide_sign(slope)):
                return [(piece, region.decide_sign(constant))]
            root = shorten_constant(-constant / slope)
            if region.compare(root, piece.lower) <= 0:
                return [(piece, sign)]
            if region.compare(root, piece.upper) >= 0:
                return [(piece, -sign)]
            return [(piece._replace(upper=root), -sign), (piece._replace(lower=root), sign)]
        parts = []
        for lower, upper in pairwise([piece.lower, *self._find_roots(piece), piece.upper]):
            points = region.list_interior_points(lower, upper)
            signs = {MP.sign(region.evaluate(piece.expression, {x: t})) for t in points}
            if signs - {0} not in ({1}, {-1}):
                raise NoClosedFormError
            parts.append((Piece(lower, upper, piece.expression), int(sum(signs))))
        return parts

    def _find_roots(self, piece: Piece) -> list[sp.Expr]:
        region, roots = self.region, {}
        if piece.expression.is_positive or piece.expression.is_negative:
            return []
        for root in generate_root_candidates(piece.expression, sp.S.Zero, self.x):
            # A root exists only while the arguments of its radicals and logarithms are positive.
            for node in root.atoms(sp.Pow, sp.log):
                is_partial = not node.is_Pow or not node.exp.is_Integer
                if is_partial and MP.isfinite(region.evaluate(node.args[0])):
                    region.decide_sign(node.args[0])
            value = region.evaluate(root)
            if (
                MP.isfinite(value)
                and region.evaluate(piece.expression, {self.x: value}) == 0
                and region.compare(root, piece.lower) > 0
                and region.compare(root, piece.upper) < 0
            ):
                roots[float(value)] = shorten_constant(root)
        return [roots[value] for value in sorted(roots)]
