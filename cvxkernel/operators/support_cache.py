"""A cache of the rows of K that one solve has multiplied by, for kernels with costly entries."""

import numpy as np
from numpy.typing import DTypeLike

from cvxkernel._arrays import Array
from cvxkernel._threads import make_slices, map_in_threads
from cvxkernel.operators.base import Index, KernelOperator
from cvxkernel.operators.dense import COMPILED_SUM_ERROR, gather_block, sum_rows

_BATCH_SIZE = 256  # amortises a pass over the points; larger batches lose more of K's symmetry
_STRIP_ROWS = 32  # a cache line of each of so many rows stays in the first-level cache


class SupportCache(KernelOperator):
    """`source`, with up to `capacity` rows in float64. It is not for concurrent use.

    The certificate needs the row of each support vector in float64 anyway. So a row is computed in
    that precision when its multiplier first changes, and no entry of it a second time.
    """

    def __init__(self, source: KernelOperator, capacity: int) -> None:
        self.source, self.shape, self.diagonal = source, source.shape, source.diagonal
        self.entry_error = max(source.entry_error, COMPILED_SUM_ERROR)
        self.entry_cost = source.entry_cost
        self._matrix = np.empty((capacity, self.shape[0]))  # a page takes memory once it is written
        self._slots, self._rows = np.full(self.shape[0], -1), np.zeros(0, np.intp)
        self.cache_bytes = self._matrix.nbytes

    def compute_block(
        self, rows: Index, columns: Index, dtype: DTypeLike = np.float64, out: Array | None = None
    ) -> Array:
        rows, columns, block = self._allocate_block(rows, columns, dtype, out)
        slots = self._slots[rows]
        missing = np.flatnonzero(slots < 0)
        if missing.size == rows.size:
            return self.source.compute_block(rows, columns, dtype, block)
        gather_block(self._matrix, np.maximum(slots, 0), columns, block)
        if missing.size:
            block[missing, : columns.size] = self.source.compute_block(
                rows[missing], columns, dtype
            )
        return block

    def multiply_block(
        self, rows: Index, columns: Index, weights: Array, dtype: DTypeLike = np.float64
    ) -> Array:
        if weights.ndim > 1:
            return self.source.multiply_block(rows, columns, weights, dtype)
        rows, columns = self._resolve_indices(rows, columns)
        missing = columns[self._slots[columns] < 0][: len(self._matrix) - self._rows.size]
        for batch in make_slices(missing.size, _BATCH_SIZE):
            self._append_rows(missing[batch])
        slots = self._slots[columns]
        is_cached = slots >= 0
        product = sum_rows(self._matrix, slots[is_cached], weights[is_cached])[rows]
        if not is_cached.all():
            product += self.source.multiply_block(
                rows, columns[~is_cached], weights[~is_cached], dtype
            )
        return product

    def _append_rows(self, rows: Array) -> None:
        """Compute their entries, except those that the cached rows hold by symmetry."""
        from cvxkernel.operators.dense_loops import complete_rows

        start, others = self._rows.size, np.flatnonzero(self._slots < 0)
        target = self._matrix[start : start + rows.size]
        computed = self.source.compute_block(rows, others)
        indices = others.astype(np.uintp), self._rows.astype(np.uintp)

        def complete_strip(part: slice) -> None:
            complete_rows(self._matrix, rows[part], computed[part], *indices, target[part])

        map_in_threads(complete_strip, make_slices(rows.size, _STRIP_ROWS))
        self._slots[rows], self._rows = start + np.arange(rows.size), np.append(self._rows, rows)
