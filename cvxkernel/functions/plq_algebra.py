"""Sums, maxima and compositions of piecewise linear-quadratic functions."""

from collections.abc import Callable

import numpy as np

from cvxkernel._arrays import Array, Interval, RowData, collapse_constant_array
from cvxkernel.functions.plq import PLQ
from cvxkernel.functions.scalar import multiply_extended

# Relative tolerances, a few units of rounding error, below which two values count as equal.
_KNOT_TOLERANCE = 1e-15
_SLOPE_TOLERANCE = 4e-15
_CURVATURE_TOLERANCE = 1e-14

# (z, probe) -> value, slope and f'' at z of the piece that contains the probe
PieceEvaluator = Callable[[Array, Array], tuple[Array, Array, Array]]


def _evaluate_piece(plq: PLQ, z: Array, probe: Array) -> tuple[Array, Array, Array]:
    return plq.evaluate_piece(z, [x < probe for x in plq.x])


@np.errstate(all="ignore")
def add_functions(f: PLQ, g: PLQ) -> PLQ:
    def evaluate_piece(z: Array, probe: Array) -> tuple[Array, Array, Array]:
        a, b = _evaluate_piece(f, z, probe), _evaluate_piece(g, z, probe)
        return a[0] + b[0], a[1] + b[1], a[2] + b[2]

    return _assemble_plq([*f.x, *g.x], *_intersect_domains(f, g), evaluate_piece)


@np.errstate(all="ignore")
def take_maximum(f: PLQ, g: PLQ) -> PLQ:
    def evaluate_piece(z: Array, probe: Array) -> tuple[Array, Array, Array]:
        is_f_larger = _evaluate_piece(f, probe, probe)[0] >= _evaluate_piece(g, probe, probe)[0]
        a, b = _evaluate_piece(f, z, probe), _evaluate_piece(g, z, probe)
        return (
            np.where(is_f_larger, a[0], b[0]),
            np.where(is_f_larger, a[1], b[1]),
            np.where(is_f_larger, a[2], b[2]),
        )

    return _assemble_plq(
        [*f.x, *g.x, *_find_crossings(f, g)], *_intersect_domains(f, g), evaluate_piece
    )


@np.errstate(all="ignore")
def compose_functions(outer: PLQ, inner: PLQ) -> PLQ:
    """outer(inner(z)) for an increasing outer function, when one of the two has linear pieces."""

    def evaluate_piece(z: Array, probe: Array) -> tuple[Array, Array, Array]:
        value, slope, curvature = _evaluate_piece(inner, z, probe)
        probe_value = outer.project_onto_domain(_evaluate_piece(inner, probe, probe)[0])
        result, outer_slope, outer_curvature = _evaluate_piece(
            outer, outer.project_onto_domain(value), probe_value
        )
        return (
            result,
            outer_slope * slope,
            multiply_extended(outer_curvature, slope**2)
            + multiply_extended(outer_slope, curvature),
        )

    knots = list(inner.x)
    for level in outer.x:
        knots += _find_crossings(inner, PLQ.from_interval(-np.inf, np.inf, level))
    return _assemble_plq(knots, *find_sublevel_interval(inner, outer.domain[1]), evaluate_piece)


@np.errstate(all="ignore")
def find_sublevel_interval(f: PLQ, level: RowData) -> Interval:
    """The ends of {f <= level}, exactly. They cross where it is empty."""
    if np.all(np.isinf(level)):
        return f.domain
    finite_level = np.where(np.isinf(level), 0.0, level)
    roots = _stack_rows(
        _find_crossings(f, PLQ.from_interval(-np.inf, np.inf, finite_level)) + list(f.x)
    )
    is_in_sublevel_set = np.isfinite(roots) & (roots == f.project_onto_domain(roots))
    is_in_sublevel_set[-len(f.x) :] &= f.f <= finite_level
    lower = np.where(is_in_sublevel_set, roots, np.inf).min(axis=0)
    upper = np.where(is_in_sublevel_set, roots, -np.inf).max(axis=0)
    slope_range = f.conjugate_domain
    is_unbounded_below = (slope_range.lower > 0) | (slope_range.lower == 0) & (
        f.f[0] <= finite_level
    )
    is_unbounded_above = (slope_range.upper < 0) | (slope_range.upper == 0) & (
        f.f[-1] <= finite_level
    )
    lower, upper = (
        np.where(is_unbounded_below, -np.inf, lower),
        np.where(is_unbounded_above, np.inf, upper),
    )
    is_level_infinite = np.isinf(level)
    return (
        collapse_constant_array(np.where(is_level_infinite, f.domain[0], lower)),
        collapse_constant_array(np.where(is_level_infinite, f.domain[1], upper)),
    )


def _intersect_domains(f: PLQ, g: PLQ) -> Interval:
    return np.maximum(f.domain[0], g.domain[0]), np.minimum(f.domain[1], g.domain[1])


def _stack_rows(rows: list[RowData]) -> Array:
    return np.array(np.broadcast_arrays(*map(np.atleast_1d, rows)))


def _make_probes(knots: Array) -> Array:
    """A point in each of the intervals into which the sorted knots cut the line."""
    margin = 1 + np.abs(knots[:1]) + np.abs(knots[-1:])
    return np.concatenate([knots[:1] - margin, 0.5 * (knots[1:] + knots[:-1]), knots[-1:] + margin])


def _find_crossings(f: PLQ, g: PLQ) -> list[Array]:
    """The points at which f = g, with NaN in the rows that have fewer of them."""
    knots = np.sort(_stack_rows([*f.x, *g.x]), axis=0)
    starts, probes = np.concatenate([knots[:1], knots]), _make_probes(knots)
    value, slope, curvature = (
        a - b
        for a, b in zip(
            _evaluate_piece(f, starts, probes), _evaluate_piece(g, starts, probes), strict=True
        )
    )
    pivot = -0.5 * (slope + np.copysign(np.sqrt(slope**2 - 2 * curvature * value), slope))
    infinity = np.full_like(knots[:1], np.inf)
    lower, upper = np.concatenate([-infinity, knots]), np.concatenate([knots, infinity])
    crossings = []
    for root in (starts + value / pivot, starts + 2 * pivot / curvature):
        valid = np.isfinite(root) & (lower <= root) & (root <= upper)
        crossings += list(np.where(valid, root, np.nan)[valid.any(axis=1)])
    return crossings


def _assemble_plq(
    points: list[RowData], lower: RowData, upper: RowData, evaluate_piece: PieceEvaluator
) -> PLQ:
    """The function on [lower, upper] that is one quadratic between adjacent `points`."""
    knots = _stack_rows([*points, lower, upper])
    is_empty = lower > upper
    lower, upper = np.where(is_empty, 0.0, lower), np.where(is_empty, 0.0, upper)
    knots = np.where(np.isfinite(knots), knots, knots[0])
    knots = np.sort(np.clip(knots, lower, upper), axis=0)
    row_count = evaluate_piece(knots[:1], knots[:1])[0].shape[1]
    knots = np.broadcast_to(knots, (len(knots), row_count))
    # Repeated knots share the intervals on either side of their run. Knots that only rounding
    # separates count as repeated, since no probe between them can tell which piece holds there.
    probes = _make_probes(knots)
    is_distinct = np.diff(knots, axis=0) > _KNOT_TOLERANCE * np.abs(knots[1:])
    order = np.arange(len(probes))[:, None]
    is_proper_interval = np.concatenate(
        [np.ones_like(is_distinct[:1]), is_distinct, np.ones_like(is_distinct[:1])]
    )
    before = np.maximum.accumulate(np.where(is_proper_interval, order, 0), axis=0)[:-1]
    after = np.minimum.accumulate(np.where(is_proper_interval, order, len(knots))[::-1], axis=0)[
        ::-1
    ][1:]
    left_probe, right_probe = (np.take_along_axis(probes, i, axis=0) for i in (before, after))
    left, right = evaluate_piece(knots, left_probe), evaluate_piece(knots, right_probe)
    is_left_end, is_right_end = left_probe < lower, right_probe > upper
    is_single_point = is_left_end & is_right_end
    left_slope = np.where(is_single_point, 0.0, np.where(is_left_end, right[1], left[1]))
    right_slope = np.where(is_single_point, 0.0, np.where(is_right_end, left[1], right[1]))
    value = np.where(is_left_end, right[0], left[0])
    value = np.where(is_single_point, evaluate_piece(knots, knots)[0], value)
    is_smooth = np.abs(right_slope - left_slope) <= _SLOPE_TOLERANCE * (
        np.abs(left_slope) + np.abs(knots * left[2])
    )
    is_smooth &= (left[2] > 0) & ~is_left_end
    left_slope = np.where(is_smooth, right_slope, left_slope)  # a flat piece keeps its exact slope
    is_smooth = np.abs(right_slope - left_slope) <= _SLOPE_TOLERANCE * (
        np.abs(right_slope) + np.abs(knots * right[2])
    )
    right_slope = np.where(is_smooth & (right[2] > 0) & ~is_right_end, left_slope, right_slope)
    slopes = np.stack([left_slope, right_slope], axis=1).reshape(-1, row_count)
    ends = [
        np.where(is_left_end[0], np.inf, left[2][0]),
        np.where(is_right_end[-1], np.inf, right[2][-1]),
    ]
    return _remove_redundant_vertices(
        PLQ(
            np.repeat(knots, 2, axis=0),
            np.maximum.accumulate(slopes, axis=0),
            np.repeat(np.where(is_empty, np.inf, value), 2, axis=0),
            np.array(ends),
        )
    )


def _remove_redundant_vertices(plq: PLQ) -> PLQ:
    """The same function without repeated vertices and those in the middle of a straight piece."""
    is_new_vertex = (np.diff(plq.x, axis=0) != 0) | (np.diff(plq.s, axis=0) != 0)
    plq = _select_vertices(plq, np.concatenate([np.ones_like(is_new_vertex[:1]), is_new_vertex]))
    curvatures = plq.curvatures.copy()
    padding = (np.diff(plq.x, axis=0) == 0) & (np.diff(plq.s, axis=0) == 0)
    curvatures[1:-1] = np.where(padding, plq.ends[1], curvatures[1:-1])
    is_breakpoint = ~np.isclose(curvatures[:-1], curvatures[1:], rtol=_CURVATURE_TOLERANCE, atol=0)
    # A single line or parabola keeps the vertex nearest to its minimiser.
    is_minimizer = np.arange(len(is_breakpoint))[:, None] == np.abs(plq.s).argmin(axis=0)
    return _select_vertices(plq, np.where(is_breakpoint.any(axis=0), is_breakpoint, is_minimizer))


def _select_vertices(plq: PLQ, keep: Array) -> PLQ:
    """The vertices marked in `keep`; a row with fewer than the others repeats its last."""
    counts = keep.sum(axis=0)
    ranks = np.minimum(np.arange(counts.max())[:, None], counts - 1)
    index = np.take_along_axis(np.argsort(~keep, axis=0, kind="stable"), ranks, axis=0)
    x, s, f = (np.take_along_axis(part, index, axis=0) for part in (plq.x, plq.s, plq.f))
    return PLQ(x, s, f, plq.ends)
