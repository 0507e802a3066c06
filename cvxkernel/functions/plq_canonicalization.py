"""A piecewise linear-quadratic function in cvxpy: a line plus weighted basis functions.

Each kink and each quadratic piece contributes one basis function.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from cvxpy import Expression

from cvxkernel._arrays import Array, RowData, collapse_constant_array
from cvxkernel.functions.epigraph import (
    EpigraphBuilder,
    add_expressions,
    broadcast_scalar,
    remove_rounding_error,
    scale_expression,
)

_MERGE_TOLERANCE = 1e-13  # two half parabolas whose weights and centres agree this well are merged


class _Basis(NamedTuple):
    """A basis function: in cvxpy at (x, q, builder, width), and numerically at (r, side, width)."""

    build_expression: Callable[..., Expression]
    evaluate_derivatives: Callable[..., tuple[Array, Array]]


class _Term(NamedTuple):
    """weight * basis(x - centre). A row without this term has weight 0."""

    basis: _Basis
    weight: Array
    centre: Array
    half_width: Array


def _build_huber(
    x: Expression, q: Expression | None, builder: EpigraphBuilder, half_width: Array
) -> Expression:
    half_width = collapse_constant_array(half_width)
    if q is None and np.ndim(half_width) == 0:
        return cp.huber(x, half_width)
    inner = builder.create_variable("r", x.shape)
    return builder.build_square(inner, q) + scale_expression(
        2 * half_width, cp.abs(broadcast_scalar(x, inner.shape) - inner)
    )


def _evaluate_huber(r: Array, side: Array, half_width: Array) -> tuple[Array, Array]:
    clipped = np.clip(r, -half_width, half_width)
    return clipped * (2 * r - clipped), 2 * clipped


def _make_squared_basis(
    build_argument: Callable[[Expression], Expression], evaluate_argument: Callable[[Array], Array]
) -> _Basis:
    return _Basis(
        lambda x, q, builder, _: builder.build_square(build_argument(x), q),
        lambda r, *_: (evaluate_argument(r) ** 2, 2 * evaluate_argument(r)),
    )


def _evaluate_abs(r: Array, side: Array, half_width: Array) -> tuple[Array, Array]:
    return np.abs(r), np.where(r == 0, side, np.sign(r))


_ABS = _Basis(lambda x, *_: cp.abs(x), _evaluate_abs)
_SQUARE = _make_squared_basis(lambda x: x, np.positive)
_POSITIVE_SQUARE = _make_squared_basis(cp.pos, lambda r: np.maximum(r, 0))
_NEGATIVE_SQUARE = _make_squared_basis(lambda x: cp.pos(-x), lambda r: np.minimum(r, 0))
_HUBER = _Basis(_build_huber, _evaluate_huber)


def canonicalize_plq(
    plq: Any, x: Expression, q: Expression | None, builder: EpigraphBuilder
) -> Expression:
    """q f(x / q), for a `PLQ` f. It is untyped because plq.py imports this module."""
    if plq.x.shape[1] == 1:
        parts = (tuple(part.ravel().tolist()) for part in (plq.x, plq.s, plq.f, plq.ends))
        domain, slope, offset, terms = _decompose_cached(plq.from_vertices, *parts)
    else:
        domain, slope, offset, terms = _decompose_plq(plq)
    builder.require_bounds(x, domain[0], domain[1], q)
    expressions = [
        scale_expression(
            weight,
            basis.build_expression(
                add_expressions(x, scale_expression(-centre, q)), q, builder, half_width
            ),
        )
        for basis, weight, centre, half_width in terms
    ]
    return add_expressions(scale_expression(slope, x), *expressions, scale_expression(offset, q))


@lru_cache(256)
def _decompose_cached(from_vertices: Any, *parts: tuple[float, ...]) -> Any:
    """Cached, because most terms use the same few functions, such as abs and a bound."""
    return _decompose_plq(from_vertices(*parts))


@np.errstate(all="ignore")
def _decompose_plq(plq: Any) -> Any:
    """The domain, the line's slope and offset, and the basis terms."""
    lower, upper = plq.domain
    infinity, zero = np.full_like(plq.x[:1], np.inf), 0 * plq.s[:1]
    breakpoints = np.concatenate([-infinity, plq.x, infinity])
    jumps = np.concatenate([zero, np.diff(plq.s, axis=0), zero])
    terms = _list_basis_terms(
        breakpoints[:-1], breakpoints[1:], plq.curvatures, jumps, lower, upper
    )
    # The line is f minus the terms, evaluated at one point with the slope from inside the domain.
    nearest = np.take_along_axis(plq.x, np.abs(plq.x).argmin(axis=0)[None], axis=0)[0]
    anchor = plq.project_onto_domain(nearest)
    derivatives, side = plq.evaluate_derivatives(anchor), np.where(anchor < upper, 1.0, -1.0)
    slope = np.where(side > 0, derivatives.right, derivatives.left)
    slope, value = np.where(np.isfinite(slope), slope, 0.0), derivatives.value
    slope_magnitude, value_magnitude = np.abs(slope), np.abs(value)
    for basis, weight, centre, half_width in terms:
        basis_value, basis_slope = basis.evaluate_derivatives(anchor - centre, side, half_width)
        value, slope = value - weight * basis_value, slope - weight * basis_slope
        slope_magnitude = slope_magnitude + np.abs(weight * basis_slope)
    offset = remove_rounding_error(
        value - slope * anchor, value_magnitude + slope_magnitude * np.abs(anchor)
    )
    terms = [term._replace(weight=remove_rounding_error(term.weight, 0.0)) for term in terms]
    return plq.domain, remove_rounding_error(slope, slope_magnitude), offset, terms


def _list_basis_terms(
    starts: Array, stops: Array, curvatures: Array, jumps: Array, lower: RowData, upper: RowData
) -> list[_Term]:
    """The terms for the pieces [start, stop] of a function on [lower, upper]."""
    curvatures, starts = curvatures.copy(), starts.copy()
    previous_piece = np.zeros(starts.shape[1], dtype=np.intp)
    columns = np.arange(starts.shape[1])
    for piece in range(1, len(starts)):  # join neighbours of equal curvature
        is_continuation = (curvatures[piece] == curvatures[previous_piece, columns]) & (
            curvatures[piece] < np.inf
        )
        starts[piece] = np.where(is_continuation, starts[previous_piece, columns], starts[piece])
        curvatures[previous_piece[is_continuation], columns[is_continuation]] = 0.0
        previous_piece[is_continuation | (starts[piece] < stops[piece]) | (jumps[piece] > 0)] = (
            piece
        )
    terms = []
    for start, stop, curvature, jump in zip(starts, stops, curvatures, jumps, strict=True):
        if not (
            curvature.any() and (np.isfinite(curvature) | (lower < start) & (stop < upper)).any()
        ):
            continue
        curved = (curvature > 0) & (curvature < np.inf)
        from_lower, to_upper = start <= lower, stop >= upper
        middle = np.where(from_lower, np.where(to_upper, 0.0, stop), start)
        interior = ~from_lower & ~to_upper
        middle = np.where(interior, 0.5 * (start + stop), middle)
        for basis, rows, weight in (
            (_ABS, np.isinf(curvature) & interior, jump / 2),
            (_SQUARE, curved & from_lower & to_upper, curvature / 2),
            (_NEGATIVE_SQUARE, curved & from_lower & ~to_upper, curvature / 2),
            (_POSITIVE_SQUARE, curved & ~from_lower & to_upper, curvature / 2),
            (_HUBER, curved & interior, curvature / 2),
        ):
            if rows.any():
                half_width = np.where(rows & interior, 0.5 * (stop - start), 1.0)
                terms.append(
                    _Term(basis, np.where(rows, weight, 0), np.where(rows, middle, 0), half_width)
                )
    one_sided = [term for term in terms if term.basis in (_NEGATIVE_SQUARE, _POSITIVE_SQUARE)]
    if [term.basis for term in one_sided] == [_NEGATIVE_SQUARE, _POSITIVE_SQUARE] and np.allclose(
        one_sided[0][1:3], one_sided[1][1:3], rtol=_MERGE_TOLERANCE, atol=0
    ):
        others = [term for term in terms if term.basis not in (_NEGATIVE_SQUARE, _POSITIVE_SQUARE)]
        return [*others, one_sided[0]._replace(basis=_SQUARE)]
    return terms
