"""The parameter values for which a derivation is valid."""

import sympy as sp

from cvxkernel.symbolic.nodes import MP, Number, evaluate

# Positions of test points: fractions of a bounded interval, and distances from a ray's origin.
_FRACTIONS = (0.013, 0.21, 0.46, 0.73, 0.97)
_DISTANCES = (0.017, 0.31, 1.13, 2.9, 11.3)


class NoClosedFormError(Exception):
    """A step of the derivation has no result in closed form."""


class Region:
    """Decides signs at one random value of the symbols, and records each decision as a condition.

    A formula holds wherever all of `positive_expressions` are positive.
    """

    def __init__(self, values: dict[sp.Symbol, float]) -> None:
        self.values = values
        self.positive_expressions: dict[sp.Expr, None] = {}  # an ordered set

    def evaluate(self, expression: sp.Expr, point: dict[sp.Symbol, Number] | None = None) -> Number:
        return evaluate(expression, self.values | (point or {}))

    def decide_sign(self, expression: sp.Expr) -> int:
        """-1, 0 or 1. At a random value, 0 means that the expression vanishes identically."""
        value = self.evaluate(expression)
        if MP.isnan(value):
            raise NoClosedFormError
        if value and MP.isfinite(value) and not _has_known_sign(expression):
            for factor in sp.Mul.make_args(sp.factor(expression)):
                base = factor.base if factor.is_Pow else factor
                if not _has_known_sign(base):
                    self.positive_expressions[base if self.evaluate(base) > 0 else -base] = None
        return int(MP.sign(value))

    def compare(self, first: sp.Expr, second: sp.Expr) -> int:
        """The sign of first - second, either of which may be infinite."""
        if first == second:
            return 0
        if first in (sp.oo, -sp.oo) or second in (sp.oo, -sp.oo):
            return 1 if first == sp.oo or second == -sp.oo else -1
        return self.decide_sign(first - second)

    def list_interior_points(self, lower: sp.Expr, upper: sp.Expr) -> list[Number]:
        return list_interior_points(self.evaluate(lower), self.evaluate(upper))


def list_interior_points(lower: Number, upper: Number) -> list[Number]:
    """Test points of an open interval. They include 0, where removable singularities are common."""
    if MP.isfinite(lower) and MP.isfinite(upper):
        points = [lower + fraction * (upper - lower) for fraction in _FRACTIONS]
    elif MP.isfinite(lower):
        points = [lower + distance for distance in _DISTANCES]
    elif MP.isfinite(upper):
        points = [upper - distance for distance in _DISTANCES]
    else:
        points = [MP.mpf(sign * distance) for distance in _DISTANCES for sign in (-1, 1)]
    return [*points, MP.zero] if lower < 0 < upper else points


def _has_known_sign(expression: sp.Expr) -> bool:
    return bool(expression.is_number or expression.is_positive or expression.is_negative)
