"""The scale of a standard form whose optimum is the terms' infimum, where primal - L is 0."""

from typing import NamedTuple

import numpy as np

from cvxkernel._arrays import Array
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.problems.standard import Point, StandardForm

ZERO_TOLERANCE = 1e-8  # the distance from a term's minimiser that counts as 0, in the row's scale
_MULTIPLIER_EFFECT_SHARE = 1e-4  # the rows' scale in the nu forms, whose data have none


class ZeroOptimumScale(NamedTuple):
    """A typical slope, and the objective's change when each row moves by its own scale."""

    slope: float
    objective: float


def estimate_zero_optimum_scale(
    form: StandardForm,
    point: Point,
    z: Array,
    squared_norm: float,
    min_row_scales: Array,
    tol: float,
) -> ZeroOptimumScale | None:
    """None unless the kernel part and the linear cost vanish, and each term is at its minimum."""
    function, max_diagonal, costs = form.function, form.gram.diagonal.max(), np.abs(form.q)
    row_scales, accuracy = (
        _compute_row_scales(form, z, point.p, min_row_scales),
        min(tol, ZERO_TOLERANCE),
    )
    usual_scale, total_scale = float(np.median(row_scales)), float(row_scales.sum())
    is_kernel_part_zero = np.sqrt(max(squared_norm, 0.0) * max_diagonal) <= tol * usual_scale
    if not (
        is_kernel_part_zero and costs @ np.abs(point.beta) <= accuracy * costs.sum() * usual_scale
    ):
        return None
    left, right = _compute_outer_slopes(function, z, accuracy * row_scales)
    if np.any(left > 0) or np.any(right < 0):
        return None
    if costs.any():
        slope = float(costs[costs > 0].min()) * usual_scale / total_scale
    else:
        extent = 2 * max(np.max(function.inlier_range), row_scales.max())
        distance = 2 * min(function.estimate_argument_scale(z), extent)
        slopes = np.abs(np.concatenate(_compute_outer_slopes(function, z, distance)))
        slope = float(np.where(np.isfinite(slopes), slopes, 0.0).mean())
        slope = slope or float(form.lam * usual_scale / (max_diagonal or 1.0))
    return ZeroOptimumScale(slope, slope * total_scale) if slope else None


def _compute_outer_slopes(
    function: ScalarFunction, z: Array, distance: Array | float
) -> tuple[Array, Array]:
    """The least slope at z - distance, and the largest at z + distance."""
    below, above = (
        function.compute_subdifferential(function.project_onto_domain(z + step))
        for step in (-distance, distance)
    )
    return below.left, above.right


def _compute_row_scales(form: StandardForm, z: Array, p: Array, min_row_scales: Array) -> Array:
    """Where all breakpoints are at 0, a share of a usual multiplier's effect on its own row."""
    effects = np.abs(form.apply_row_map_transpose(p)) * form.gram.diagonal / form.lam
    if form.function.has_scale or not form.q.any() or not effects.any():
        return form.function.compute_row_scales(z, 0.0, min_row_scales)
    return np.full(
        z.size, min(_MULTIPLIER_EFFECT_SHARE * float(np.median(effects[effects > 0])), 1.0)
    )
