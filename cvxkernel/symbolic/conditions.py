"""Conditions on y and the parameters. An inequality has the form `expression > 0` or `>= 0`."""

from collections.abc import Iterable

import sympy as sp

from cvxkernel.symbolic.nodes import MP, evaluate
from cvxkernel.symbolic.sampling import Point

_REFLECTION_FACTOR = 0.5  # of the distance from a boundary, for a point beyond it


def build_sign_condition(expression: sp.Expr, point: Point) -> sp.Basic:
    """The condition that the expression has the sign that it has at the point."""
    sign = int(MP.sign(evaluate(expression, point)))
    return sp.Gt(sign * expression, 0, evaluate=False) if sign else sp.Eq(expression, 0)


def check_conditions(conditions: Iterable[sp.Basic], point: Point) -> bool:
    return all(evaluate(condition, point) for condition in conditions)


def find_bound(condition: sp.Basic) -> tuple[sp.Symbol, int, sp.Expr] | None:
    """(symbol, side, bound) if the inequality says side * (symbol - bound) > 0 or >= 0."""
    if isinstance(condition, sp.Gt | sp.Ge):
        for symbol in sorted(condition.free_symbols, key=str):
            if (slope := condition.lhs.diff(symbol)).is_number:
                return symbol, 1 if slope > 0 else -1, -condition.lhs.xreplace({symbol: 0}) / slope
    return None


def remove_redundant_conditions(conditions: Iterable[sp.Basic]) -> tuple[sp.Basic, ...]:
    """Of the constant bounds on one side of a symbol, keep the tightest."""
    tightest: dict[object, tuple[sp.Expr, sp.Basic]] = {}
    for condition in conditions:
        bound = find_bound(condition)
        key, level = condition, sp.S.Zero
        if bound and bound[2].is_number:
            key, level = bound[:2], bound[1] * bound[2]
        if condition.free_symbols and (key not in tightest or level > tightest[key][0]):
            tightest[key] = level, condition
    kept = [condition for _, condition in tightest.values()]
    nonzero = {sign * x.lhs for x in kept if isinstance(x, sp.Gt) for sign in (1, -1)}
    return tuple(x for x in kept if not (isinstance(x, sp.Ne) and x.lhs in nonzero))


def move_to_boundary(condition: sp.Basic, point: Point, is_beyond: bool = False) -> Point | None:
    """The point with one symbol moved onto the boundary, or past it; None if none is linear."""
    if (bound := find_bound(condition)) is None:
        return None
    symbol, value = bound[0], float(evaluate(bound[2], point))
    return point | {symbol: value + is_beyond * _REFLECTION_FACTOR * (value - point[symbol])}


def balance_condition(condition: sp.Basic) -> sp.Basic:
    """The condition as a person writes it: `a < 1` for `1 - a > 0`."""
    if not isinstance(condition, sp.Gt | sp.Ge):
        return condition
    if bound := find_bound(condition):
        symbol, side, value = bound
        relation = condition.func if side > 0 else {sp.Gt: sp.Lt, sp.Ge: sp.Le}[condition.func]
        return relation(symbol, value, evaluate=False)
    addends = sp.Add.make_args(condition.lhs)
    right = -sp.Add(*(addend for addend in addends if addend.could_extract_minus_sign()))
    return condition.func(condition.lhs + right, right, evaluate=False)
