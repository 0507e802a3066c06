"""The conjugate on one region of y and the parameters."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import sympy as sp

from cvxkernel.symbolic.equations import (
    compute_limit,
    is_defined,
    substitute_point,
    substitute_with_zero_log_zero,
)
from cvxkernel.symbolic.legendre import Piece
from cvxkernel.symbolic.nodes import MP, P, Supremum, Z
from cvxkernel.symbolic.piecewise import conjugate_function, merge_pieces
from cvxkernel.symbolic.region import Region
from cvxkernel.symbolic.simplification import Simplifier, shorten_constant
from cvxkernel.symbolic.translation import SymbolicFunction

Y = sp.Symbol("y", real=True)
PLAIN_SYMBOLS = {symbol: sp.Symbol(symbol.name) for symbol in (P, Y, Z)}
_MAGNITUDE = sp.Dummy("magnitude")  # SymPy would write |p|^3 as p^2 |p| for a real p
_SEARCH_TOLERANCE = 1e-11  # the accuracy of a `Supremum`


class Row(NamedTuple):
    """The value while the argument is between two ends.

    `is_implied` marks a point at which the neighbouring row holds with 0 log 0 = 0.
    """

    value: sp.Expr
    lower: sp.Expr = -sp.oo
    upper: sp.Expr = sp.oo
    includes_lower: bool = False
    includes_upper: bool = False
    is_implied: bool = False

    def build_condition(self, argument: sp.Expr) -> sp.Basic:
        if self.lower == self.upper:
            return sp.Eq(argument, self.lower, evaluate=False)
        bounds = []
        if self.lower != -sp.oo:
            bounds.append(
                (sp.Ge if self.includes_lower else sp.Gt)(argument, self.lower, evaluate=False)
            )
        if self.upper != sp.oo:
            bounds.append(
                (sp.Le if self.includes_upper else sp.Lt)(argument, self.upper, evaluate=False)
            )
        return sp.And(*bounds)


@dataclass(frozen=True)
class Case:
    """Where all conditions hold, v*(p) is the value of the first row that contains `argument`.

    A supremum in a row runs over `variable`, which is z, z - y or y z. It is written as z.
    """

    argument: sp.Expr
    rows: tuple[Row, ...]
    conditions: tuple[sp.Basic, ...]
    variable: sp.Expr = Z

    @cached_property
    def expression(self) -> sp.Expr:
        branches = [(row.value, row.build_condition(self.argument)) for row in self.rows]
        if branches[0][1] is sp.true:
            return branches[0][0]
        if self.rows[0].lower != -sp.oo or self.rows[-1].upper != sp.oo:
            branches.append((sp.oo, sp.true))
        return sp.Piecewise(*branches, evaluate=False)

    def substitute(self, replacements: dict[sp.Symbol, sp.Expr]) -> "Case":
        rows = (
            Row._make([*sp.Tuple(*row[:3]).xreplace(replacements), *row[3:]]) for row in self.rows
        )
        conditions = (condition.xreplace(replacements) for condition in self.conditions)
        return Case(
            self.argument.xreplace(replacements),
            tuple(rows),
            tuple(condition for condition in conditions if condition is not sp.true),
            self.variable.xreplace(replacements),
        )


def derive_case(
    function: SymbolicFunction, opposite: SymbolicFunction | None, values: dict[sp.Symbol, float]
) -> Case:
    """The conjugate near `values`. For labels, `function` is at values[Y] and `opposite` at -y."""
    region = Region(values)
    if opposite is None:
        pieces, argument, offset, conditions = _conjugate_with_target(function, region)
    else:
        pieces, argument, offset, conditions = _conjugate_with_label(function, opposite, region)
    pieces = merge_pieces([_simplify_piece(piece, region) for piece in pieces])
    row_argument = argument
    if not any(x.expression.has(Supremum) for x in pieces) and _are_mirrored(
        pieces, pieces, region
    ):
        rows = _build_even_rows(pieces, region)
        row_argument = sp.Abs((P if argument == Y * P else argument).xreplace(PLAIN_SYMBOLS))
    else:
        rows = _build_rows(pieces, region)
    replacements = {P: argument, _MAGNITUDE: row_argument}
    rows = [row._replace(value=row.value.xreplace(replacements) + offset) for row in rows]
    if opposite is not None:
        rows = [row._replace(value=_replace_even_powers(row.value, Y, sp.S.One)) for row in rows]
    conditions += [sp.Gt(x, 0, evaluate=False) for x in region.positive_expressions]
    variable = Z - Y if offset else Z if argument == P else Y * Z
    return Case(row_argument, tuple(rows), tuple(conditions), variable)


class _Reduction(NamedTuple):
    """v*(p) is `offset` plus the pieces at `argument`, under the conditions."""

    pieces: list[Piece]
    argument: sp.Expr
    offset: sp.Expr
    conditions: list[sp.Basic]


def _conjugate_with_label(
    function: SymbolicFunction, opposite: SymbolicFunction, region: Region
) -> _Reduction:
    """A function of the margin y z has a conjugate in y p."""
    label = int(region.values[Y])
    pieces, opposite_pieces = (conjugate_function(f, region) for f in (function, opposite))
    if _are_mirrored(pieces, opposite_pieces, region):
        return _Reduction(pieces if label == 1 else opposite_pieces, Y * P, sp.S.Zero, [])
    return _Reduction(pieces, P, sp.S.Zero, [sp.Eq(Y, label)])


def _conjugate_with_target(function: SymbolicFunction, region: Region) -> _Reduction:
    """Eliminate y if the loss is a function of z - y or of y z."""
    if sp.Tuple(*function).has(Y):
        if not sp.Tuple(*(residual := _substitute_variable(function, Z + Y))).has(Y):
            return _Reduction(conjugate_function(residual, region), P, Y * P, [])
        if not sp.Tuple(*(margin := _substitute_variable(function, Z / Y))).has(Y):
            return _Reduction(conjugate_function(margin, region), P / Y, sp.S.Zero, [sp.Ne(Y, 0)])
    pieces = conjugate_function(function, region)
    shifted = [x._replace(expression=sp.expand_mul(x.expression - Y * P)) for x in pieces]
    if any(sp.Tuple(*piece).has(Y) for piece in shifted):
        return _Reduction(pieces, P, sp.S.Zero, [])
    return _Reduction(shifted, P, Y * P, [])  # as in the envelope of a function of z - y


def _are_mirrored(pieces: list[Piece], others: list[Piece], region: Region) -> bool:
    """Whether f(p) = g(-p). Equality at random values of the symbols is an identity."""
    if len(pieces) != len(others):
        return False
    for piece, other in zip(pieces, others[::-1], strict=True):
        for end, other_end in (piece.lower, other.upper), (piece.upper, other.lower):
            if end != -other_end and region.evaluate(end + other_end) != 0:
                return False
        for p in region.list_interior_points(piece.lower, piece.upper):
            value = region.evaluate(piece.expression, {P: p})
            mirrored_value = region.evaluate(other.expression, {P: -p})
            if not MP.almosteq(value, mirrored_value, _SEARCH_TOLERANCE):
                return False
    return True


def _substitute_variable(function: SymbolicFunction, argument: sp.Expr) -> SymbolicFunction:
    """function(argument), with sums that are affine in z multiplied out if that cancels y."""

    def cancel_target(node: sp.Basic) -> sp.Basic:
        if node.is_Add and node.has(Y) and not (expanded := sp.expand_mul(node, deep=False)).has(Y):
            return expanded
        return node

    expression, _, constraints = (
        sp.bottom_up(part.xreplace({Z: argument}), cancel_target) for part in function
    )
    return SymbolicFunction(expression, Z, constraints)


def _replace_even_powers(expression: sp.Expr, old: sp.Expr, new: sp.Expr) -> sp.Expr:
    return expression.replace(
        lambda node: node.is_Pow and node.base == old and node.exp.is_even,
        lambda node: new**node.exp,
    )


def _simplify_piece(piece: Piece, region: Region) -> Piece:
    if piece.expression.has(Supremum):
        return piece
    if piece.lower == piece.upper:
        return piece._replace(expression=shorten_constant(piece.expression))
    simplifier = Simplifier(P, piece.lower, piece.upper, region)
    lower, upper = map(simplifier.shorten_rational, piece[:2])
    return Piece(lower, upper, simplifier.simplify(piece.expression))


def _build_rows(pieces: list[Piece], region: Region) -> list[Row]:
    """Rows that include each end with a finite value. Where the formula is undefined, a point."""
    rows: list[Row] = []
    for index, (lower, upper, value) in enumerate(pieces):
        includes_end, points = {}, {}
        for side, end in ((1, lower), (-1, upper)):
            includes_end[side] = end not in (sp.oo, -sp.oo) and (side < 0 or index == 0)
            if not includes_end[side] or value.has(Supremum):
                continue
            end_value = substitute_point(value, P, end).replace(
                lambda node: node.is_Pow and node.base.is_zero,
                lambda node: sp.S.Zero ** region.decide_sign(node.exp),
            )
            if not is_defined(end_value):
                includes_end[side] = False
                if (limit := compute_limit(value, P, end, side, region)) != sp.oo:
                    is_implied = is_defined(substitute_with_zero_log_zero(value, P, end))
                    points[side] = Row(shorten_constant(limit), end, end, True, True, is_implied)
        row = Row(value, lower, upper, includes_end[1], includes_end[-1])
        rows += filter(None, [points.get(1), row, points.get(-1)])
    return rows


def _build_even_rows(pieces: list[Piece], region: Region) -> list[Row]:
    """The rows of an even function, in |p|."""
    half = pieces[len(pieces) // 2 :]
    is_centered = len(pieces) % 2 == 1  # the middle piece is then even as it is written
    if is_centered:
        half[0] = half[0]._replace(lower=-sp.oo)
    rows = _build_rows(half, region)
    if not rows[0].is_implied:
        rows[0] = rows[0]._replace(lower=-sp.oo)
    for index in range(is_centered, len(rows)):
        value = rows[index].value.xreplace({P: _MAGNITUDE})
        rows[index] = rows[index]._replace(value=_replace_even_powers(value, _MAGNITUDE, P))
    return rows
