"""Piecewise linear-quadratic approximations, so that one compiled loop serves every loss."""

import numpy as np

from cvxkernel._arrays import Array
from cvxkernel.functions.affine_composition import AffineComposition
from cvxkernel.functions.plq import PLQ, convert_to_plq
from cvxkernel.functions.scalar import ScalarFunction

# Sample distances from a breakpoint in argument scales, denser where the curvature varies most.
_BREAKPOINT_DISTANCES = np.array([4e-3, 0.02, 0.06, 0.15, 0.3, 0.6, 1, 2, 4])
_CENTRE_DISTANCES = np.array([1.0, 4, 16, 64, 256])  # in units of `spacing`
_MAX_BREAKPOINTS = 3  # bounds the table's size
_MAX_SLOPE_RATIO = 1e6  # to the median slope; steeper ones would exhaust float32's precision


def approximate_by_plq(
    function: ScalarFunction, scale: float, centre: Array | None = None, spacing: float = 0.0
) -> PLQ:
    """`function` itself if it is a PLQ, and otherwise an interpolation of its subdifferential.

    The samples lie around the breakpoints, or around each row's `centre` from `spacing * scale`
    outwards. An interpolation has only the right slopes: its values are 0.
    """
    if (plq := convert_to_plq(function)) is not None:
        return plq
    if isinstance(function, AffineComposition):  # the inner breakpoints have no rounding error
        a, b = function.a, function.b
        centre = None if centre is None else a * centre + b
        inner = approximate_by_plq(function.f, scale * float(np.median(np.abs(a))), centre, spacing)
        return inner.compose_affine(function.weight, a, b).add_line(function.tilt, 0.0)
    zeros = np.zeros(function.row_count if centre is None else centre.size)
    breakpoints = [x for x, _, _ in function.breakpoint_slopes][:_MAX_BREAKPOINTS] or [zeros]
    # Each breakpoint is sampled twice, for its left and its right slope.
    if centre is None:
        offsets = [*-_BREAKPOINT_DISTANCES, 0, 0, *_BREAKPOINT_DISTANCES]
        points = [x + scale * offset for x in breakpoints for offset in offsets]
    else:
        distances = np.append(np.minimum(spacing * _CENTRE_DISTANCES, 0.5), 1.0)
        points = 2 * breakpoints + [centre + scale * d for d in [*-distances, 0, *distances]]
    x = np.sort([function.project_onto_domain(zeros + point) for point in points], axis=0)
    derivatives = [function.compute_subdifferential(row) for row in x]
    is_repeated = np.concatenate([[zeros > 0], np.diff(x, axis=0) == 0])
    s = np.where(is_repeated, [d.right for d in derivatives], [d.left for d in derivatives])
    median_slope = np.median(np.abs(s[np.isfinite(s) & (s != 0)]))
    max_slope = _MAX_SLOPE_RATIO * median_slope
    s = np.maximum.accumulate(np.clip(s, -max_slope, max_slope), axis=0)
    # Beyond the samples it is linear if the slopes are bounded, and quadratic otherwise.
    end_curvatures = [
        np.where(np.isfinite(end), np.inf, np.where(np.isfinite(slope), 0.0, median_slope / scale))
        + zeros
        for end, slope in zip(function.domain, function.conjugate_domain[:2], strict=True)
    ]
    return PLQ(x, s, 0 * x, np.array(end_curvatures))
