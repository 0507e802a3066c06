"""An operator that reads each request from a cache of rows or computes it, whichever is cheaper."""

import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from cvxkernel._arrays import Array
from cvxkernel.operators.base import ALL, Index, KernelOperator
from cvxkernel.operators.dense import COMPILED_SUM_ERROR, READ_COST, gather_block, sum_rows

# In the unit of `entry_cost`: reading an entry sequentially along its row, and at random.
_SEQUENTIAL_READ_COST, _RANDOM_READ_COST = 12.0, 100.0
_FLOAT64_COST_FACTOR = 2.5  # computing an entry in float64, relative to float32
_BATCH_SIZE = 8  # in whole batches, a row's rounding does not depend on which thread asked first


class RowCache:
    """The rows of a symmetric operator, which are computed and use memory when first read."""

    def __init__(self, source: KernelOperator) -> None:
        self.source, self.size = source, source.shape[0]
        self.matrix = np.empty((self.size + _BATCH_SIZE, self.size))
        self._slots, self._slot_count, self._lock = np.full(self.size, -1), 0, threading.Lock()

    def load_rows(self, rows: Array) -> Array:
        """Compute the missing `rows`, and return the index of each in `matrix`."""
        if (self._slots[rows] < 0).any():
            with self._lock:
                missing, start = np.unique(rows[self._slots[rows] < 0]), self._slot_count
                padded = np.resize(missing, missing.size + -missing.size % _BATCH_SIZE)
                self.source.compute_block(padded, ALL, out=self.matrix[start:])
                self._slot_count += missing.size
                self._slots[missing] = np.arange(start, self._slot_count)
        return self._slots[rows]


class CachedOperator(KernelOperator):
    """`source`, whose row i is also row `indices[i]` of `cache`."""

    def __init__(self, source: KernelOperator, cache: RowCache, indices: Array) -> None:
        self.source, self.cache, self.indices = source, cache, indices
        self.shape, self.diagonal = source.shape, source.diagonal
        self.cache_bytes = cache.matrix.nbytes
        self.entry_error = max(source.entry_error, COMPILED_SUM_ERROR)
        self.entry_cost = min(source.entry_cost, READ_COST)

    def compute_block(
        self, rows: Index, columns: Index, dtype: DTypeLike = np.float64, out: Array | None = None
    ) -> Array:
        rows, columns, block = self._allocate_block(rows, columns, dtype, out)
        read_cost = min(_SEQUENTIAL_READ_COST * self.cache.size, _RANDOM_READ_COST * columns.size)
        read_cost += _SEQUENTIAL_READ_COST * columns.size
        if self._estimate_compute_cost(columns.size, dtype) <= read_cost:
            return self.source.compute_block(rows, columns, dtype, block)
        slots = self.cache.load_rows(self.indices[rows])
        return gather_block(self.cache.matrix, slots, self.indices[columns], block)

    def multiply_block(
        self, rows: Index, columns: Index, weights: Array, dtype: DTypeLike = np.float64
    ) -> Array:
        rows, columns = self._resolve_indices(rows, columns)
        read_cost = _SEQUENTIAL_READ_COST * self.cache.size
        if weights.ndim > 1 or self._estimate_compute_cost(rows.size, dtype) <= read_cost:
            return self.source.multiply_block(rows, columns, weights, dtype)
        slots = self.cache.load_rows(self.indices[columns])
        return sum_rows(self.cache.matrix, slots, weights)[self.indices[rows]]

    def select_submatrix(self, rows: Array) -> KernelOperator:
        return CachedOperator(self.source.select_submatrix(rows), self.cache, self.indices[rows])

    def _estimate_compute_cost(self, entry_count: int, dtype: DTypeLike) -> float:
        factor = _FLOAT64_COST_FACTOR if dtype == np.float64 else 1.0
        return entry_count * self.source.entry_cost * factor

    def __reduce__(self) -> tuple[Callable[..., KernelOperator], tuple[KernelOperator]]:
        """Pickle `source` alone: another process computes entries faster than it receives them."""
        return _get_source, (self.source,)


def _get_source(source: KernelOperator) -> KernelOperator:
    return source
