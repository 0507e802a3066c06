"""The interval on which a convex function is smallest."""

import numpy as np

from cvxkernel._arrays import Array, Interval
from cvxkernel.functions.scalar import ScalarFunction

_MAX_MAGNITUDE = 1e100  # a function that is still constant here is constant to infinity


@np.errstate(all="ignore")
def find_minimizers(function: ScalarFunction) -> Interval | None:
    """The ends of argmin f in each row, to one rounding; None if some row has no minimiser.

    It bisects on the sign of the slope. The values near a minimum resolve only half the digits.
    """
    lower, upper, lower_open, upper_open = function.conjugate_domain
    is_unattained = (
        (lower > 0) | (upper < 0) | (lower == 0) & lower_open | (upper == 0) & upper_open
    )
    if np.any(is_unattained):
        return None
    first, last = _find_end(function, -1.0), _find_end(function, 1.0)
    return np.minimum(first, last), np.maximum(first, last)  # a single minimiser may cross by 1 ulp


def _find_end(function: ScalarFunction, side: float) -> Array:
    """The farthest point towards `side` at which the function has not begun to increase."""

    def is_increasing(distance: Array) -> Array:
        slopes = function.compute_subdifferential(function.project_onto_domain(side * distance))
        return slopes.left > 0 if side > 0 else slopes.right < 0

    def convert_to_float(ordinal: Array) -> Array:
        return np.sign(ordinal) * np.abs(ordinal).view(np.float64)

    # Positive floats are ordered as their bit patterns, so 64 steps reach adjacent floats.
    high = np.full(function.row_count, _MAX_MAGNITUDE).view(np.int64)
    low, is_bounded = -high, is_increasing(convert_to_float(high))
    while np.any(low + 1 < high):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        is_beyond = is_increasing(convert_to_float(middle))
        low, high = np.where(is_beyond, low, middle), np.where(is_beyond, middle, high)
    return function.project_onto_domain(side * np.where(is_bounded, convert_to_float(low), np.inf))
