"""Construction of a function's epigraph form: an expression, auxiliary variables, constraints."""

from collections import Counter
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy import Expression

from cvxkernel._arrays import EPS, RowData, Rows, collapse_constant_array, compute_max_abs

_ROUNDING_TOLERANCE = 4 * EPS  # relative error of a few additions

_ZERO = cp.Constant(0.0)


class EpigraphBuilder:
    """Collects the constraints under which an expression is minimised over auxiliary variables."""

    def __init__(self) -> None:
        self.constraints: list[cp.Constraint] = []
        self._name_counts: Counter[str] = Counter()

    def create_variable(self, name: str, shape: tuple[int, ...], **attributes: bool) -> Expression:
        """A new variable, numbered from the second use of its name on."""
        self._name_counts[name] += 1
        suffix = self._name_counts[name] if self._name_counts[name] > 1 else ""
        return cp.Variable(shape, name=f"{name}{suffix}", **attributes)

    def require(self, *constraints: cp.Constraint) -> None:
        self.constraints.extend(constraints)

    def require_bounds(
        self, x: Expression, lower: RowData, upper: RowData, q: Expression | None = None
    ) -> None:
        """Require q lower <= x <= q upper, in the rows where those ends are finite."""
        lower, upper = np.broadcast_arrays(lower, upper)
        is_fixed = lower == upper
        if (
            lower.size
            and (~is_fixed & np.isfinite(upper) & (lower == -upper)).all()
            and q is not None
        ):
            self.require(cp.abs(x) <= scale_expression(upper, q))
            return
        if np.isinf([lower, upper]).all() and (lower < upper).all():
            return
        if not is_fixed.all() and np.isfinite([lower, upper]).all():
            is_fixed = np.zeros_like(
                is_fixed
            )  # one pair of bounds reads better than three sets of rows
        for rows, end, relation in (
            (is_fixed, lower, lambda x, end: x == end),
            (~is_fixed & np.isfinite(lower), lower, lambda x, end: x >= end),
            (~is_fixed & np.isfinite(upper), upper, lambda x, end: x <= end),
        ):
            if rows.all():
                self.require(relation(x, scale_expression(end, q)))
            elif rows.any():
                index = np.flatnonzero(rows)
                self.require(
                    relation(x[index], scale_expression(end[index], index_optional(q, index)))
                )

    def build_square(self, x: Expression, q: Expression | None) -> Expression:
        """x^2 / q, elementwise."""
        if q is None:
            return cp.square(x)
        x, t = self.build_upper_bound(x), self.create_variable("t", x.shape)
        self.require(cp.SOC(t + q, cp.vstack([t - q, 2 * x]), axis=0))
        return t

    def build_upper_bound(self, x: Expression) -> Expression:
        """An affine upper bound on the convex x, for use in an increasing function."""
        if x.is_affine():
            return x
        t = self.create_variable("t", x.shape)
        self.require(x <= t)
        return t


def index_optional(x: Expression | None, rows: Rows) -> Expression | None:
    return None if x is None else x[rows]


def default_to_ones(q: Expression | None, template: Expression) -> Expression:
    return cp.Constant(np.ones(template.shape)) if q is None else q


def scale_expression(factor: RowData, x: Expression | None) -> Expression:
    """factor * x, elementwise, with constant factors merged. None stands for x = 1."""
    if isinstance(x, cp.multiply) and isinstance(x.args[0], cp.Constant):
        factor, x = factor * x.args[0].value, x.args[1]
    factor = collapse_constant_array(factor)
    if np.ndim(factor) == 0 and factor == 0:
        return _ZERO
    if x is None:
        return cp.Constant(factor)
    if np.ndim(factor) == 0 and factor == 1:
        return x
    return cp.multiply(np.broadcast_to(factor, np.broadcast_shapes(factor.shape, x.shape)), x)


def add_expressions(*addends: Expression) -> Expression:
    """The sum, without the addends that are zero."""
    nonzero = [x for x in addends if not is_zero(x)]
    return sum(nonzero[1:], nonzero[0]) if nonzero else _ZERO


def is_zero(x: Expression) -> bool:
    return x is _ZERO or (isinstance(x, cp.Constant) and not np.any(x.value))


def broadcast_scalar(x: Expression, shape: tuple[int, ...]) -> Expression:
    """x, repeated to `shape` if it is a scalar."""
    return x if x.shape == shape else cp.promote(x, shape)


def remove_rounding_error(values: RowData, magnitude: RowData, common: float = 0.0) -> Any:
    """`values` without the rounding left by cancelling numbers of the given `magnitude`.

    They become one number if they differ only by the rounding of themselves or of `common`.
    """
    values = np.where(np.abs(values) <= _ROUNDING_TOLERANCE * magnitude, 0.0, values)
    if np.ptp(values) <= _ROUNDING_TOLERANCE * max(compute_max_abs(values), common):
        return values.flat[0]
    return values
