"""Products that add no rounding to that of their factors.

With a tiny lam, K c is a small difference of large numbers. The leading 22 bits of each factor
multiply and add up without error, over as many as 512 addends, and the remainder is too
small for its error to matter.
"""

import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import Array, Matrix, compute_max_abs

_MAX_CANCELLATION = 100  # splitting triples the cost, so a loss of two digits is tolerated


def has_cancellation(weights: Array, max_abs_entry: float, result: Array) -> bool:
    """Whether the product `result` has lost enough digits to be worth splitting."""
    return compute_max_abs(weights) * max_abs_entry > _MAX_CANCELLATION * compute_max_abs(result)


def split_high_low(values: Matrix) -> tuple[Matrix, Matrix]:
    """Each column, rounded to a grid of 2^-22 of its largest entry, and the remainder.

    In a CSR matrix the grid is 2^-30 of the column's absolute sum, which serves any length.
    """
    if sp.issparse(values):
        sums = np.bincount(values.indices, np.abs(values.data), values.shape[1])
        rounder = _make_rounder(sums, 30)[values.indices]
        high, low = values.copy(), values.copy()
        high.data = values.data + rounder - rounder
        low.data -= high.data
        return high, low
    rounder = _make_rounder(np.abs(values).max(axis=0, initial=0.0), 22)
    high = values + rounder - rounder
    return high, values - high


def _make_rounder(magnitudes: Array, bit_count: int) -> Array:
    """Numbers whose last bit is `bit_count` bits below the `magnitudes`."""
    return np.ldexp(1.5, np.minimum(np.frexp(magnitudes)[1] + 52 - bit_count, 1022))


def multiply_split(high: Matrix, low: Matrix, c: Array) -> Array:
    """(high + low) @ c, where each row of the matrix has been split by `split_high_low`."""
    leading, trailing = split_high_low(c)
    return high @ leading + (high @ trailing + low @ c)
