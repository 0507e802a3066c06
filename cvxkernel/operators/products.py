"""Float64 products K c along a sequence of nearby c, each updated from the one before."""

from typing import NamedTuple

import numpy as np

from cvxkernel._arrays import EPS, Array, find_nonzero_rows
from cvxkernel.operators.base import KernelOperator

_MAX_CHANGED_FRACTION = 0.6  # with more changed entries, an update saves too little time
_MAX_ERROR_GROWTH = 2.0  # relative to the rounding error of a new product
_SCALING_ERROR = 0.5  # multiplying K c by a number rounds it by half a unit


class CachedProduct(NamedTuple):
    """K c. Its rounding error is that of a single product with a vector of norm `error_norm`."""

    c: Array
    Kc: Array
    error_norm: float


def update_product(
    operator: KernelOperator, c: Array, previous: CachedProduct | None
) -> CachedProduct:
    """K c. If most of c is a multiple of `previous.c`, only the difference is multiplied by K."""
    if previous is not None and np.array_equal(c, previous.c):
        return previous
    support, norm = find_nonzero_rows(c), float(np.linalg.norm(c))
    if previous is not None and (common := support[previous.c[support] != 0]).size:
        ratio = np.sort(c[common] / previous.c[common])[common.size // 2]
        change = c - ratio * previous.c
        is_changed = np.abs(change) > EPS * np.abs(c)
        error_norm = float(np.hypot(ratio * previous.error_norm, np.linalg.norm(change)))
        if ratio != 1:
            error_norm = float(np.hypot(error_norm, _SCALING_ERROR * norm))
        is_cheaper = np.count_nonzero(is_changed) < _MAX_CHANGED_FRACTION * support.size
        if is_cheaper and error_norm <= _MAX_ERROR_GROWTH * norm:
            update = operator.multiply_coefficients(np.where(is_changed, change, 0.0))
            return CachedProduct(c.copy(), ratio * previous.Kc + update, error_norm)
    return CachedProduct(c.copy(), operator.multiply_coefficients(c), norm)
