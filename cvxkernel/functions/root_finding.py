"""Vectorised root finding for nondecreasing functions that may jump."""

from collections.abc import Callable

import numpy as np

from cvxkernel._arrays import EPS, Array

HUGE = 1e300  # stands for inf in a bracket, with a margin against overflow
_MAX_NEWTON_ITERATIONS = 120  # after these, every step is a bisection
_MAX_ITERATIONS = 2 * _MAX_NEWTON_ITERATIONS
_ARITHMETIC_BISECTIONS = 6  # after these, every second bisection halves the bit patterns
_DOUBLING_ITERATIONS = 10  # after these, an unbounded bracket grows superexponentially
# (x, rows) -> limit from the left, limit from the right, derivative, rounding error of the limits
Residual = Callable[[Array, Array], tuple[Array, Array, Array, Array]]


def find_root(residual: Residual, start: Array, lower: Array, upper: Array) -> Array:
    """The x in [lower, upper] at which each row's residual crosses zero, or the nearer end.

    Newton's method inside a shrinking bracket. Where it stalls, bisection of the floats' bit
    patterns takes over, which ends within 64 steps at any scale.
    """
    lower, upper = np.maximum(lower, -HUGE), np.minimum(upper, HUGE)
    root = np.clip(start, lower, upper)
    rows: Array = np.flatnonzero(lower < upper)
    x, lower, upper = root[rows], lower[rows], upper[rows]
    last_step = previous_step = np.full(rows.size, np.inf)
    for iteration in range(_MAX_ITERATIONS):
        if rows.size == 0:
            break
        left, right, derivative, rounding_error = residual(x, rows)
        root[rows] = x
        is_above_root = left > 0
        value = np.where(is_above_root, left, np.minimum(right, 0.0))
        lower, upper = np.where(is_above_root, lower, x), np.where(is_above_root, x, upper)
        step = value / derivative
        step_size, resolution = np.abs(step), 2 * EPS * np.abs(x)
        has_converged = (np.abs(value) <= rounding_error) & np.isfinite(value)
        has_converged |= (step_size <= resolution) & np.isfinite(derivative)
        has_converged |= upper - lower <= resolution + 1e-300
        proposal = x - step
        accept_newton_step = (
            (lower < proposal) & (proposal < upper) & (step_size <= 0.5 * previous_step)
        )
        stalled = np.flatnonzero(
            ~(accept_newton_step & (iteration < _MAX_NEWTON_ITERATIONS) | has_converged)
        )
        if stalled.size:
            proposal[stalled] = _bisect_bracket(lower[stalled], upper[stalled], iteration)
        x, last_step, previous_step = proposal, np.abs(proposal - x), last_step
        if has_converged.any():
            active = np.flatnonzero(~has_converged)
            rows, x, lower, upper, last_step, previous_step = (
                array[active] for array in (rows, x, lower, upper, last_step, previous_step)
            )
    return root


def _bisect_bracket(lower: Array, upper: Array, iteration: int) -> Array:
    """A point inside each bracket. It stays near the smaller end: distant points lose digits."""
    smaller_end = np.where(np.abs(lower) < np.abs(upper), lower, upper)
    max_distance = (1 + np.abs(smaller_end)) * 2.0 ** max(1, 2 * (iteration - _DOUBLING_ITERATIONS))
    middle = 0.5 * lower + 0.5 * upper
    if iteration > _ARITHMETIC_BISECTIONS and iteration % 2:
        middle = _convert_from_ordinal(
            (_convert_to_ordinal(lower) >> 1) + (_convert_to_ordinal(upper) >> 1)
        )
    is_unbounded = (lower <= -HUGE) | (upper >= HUGE)
    middle = np.where(is_unbounded, 0.5 * lower + 0.5 * upper, middle)
    return np.clip(middle, smaller_end - max_distance, smaller_end + max_distance)


def _convert_to_ordinal(x: Array) -> Array:
    return np.abs(x).view(np.int64) * np.where(x < 0, -1, 1)


def _convert_from_ordinal(ordinal: Array) -> Array:
    return np.abs(ordinal).view(np.float64) * np.sign(ordinal)
