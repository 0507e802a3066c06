"""A K A' for a sparse matrix A."""

from functools import cached_property

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from cvxkernel._arrays import Array, find_nonzero_rows
from cvxkernel._threads import make_slices
from cvxkernel.operators.base import Index, KernelOperator, resolve_indices, scatter_rows

_TILE_ROWS = 512  # bounds the temporary block of K


class CongruenceOperator(KernelOperator):
    """A K A', where K is `inner`. Each entry of K that a request needs is evaluated once."""

    def __init__(self, inner: KernelOperator, A: sp.csr_array) -> None:
        self.inner, self.A, self.shape = inner, A, (A.shape[0], A.shape[0])
        self.entry_error, self.entry_cost = inner.entry_error, inner.entry_cost
        self._is_selection = is_selection(A)

    def compute_block(
        self, rows: Index, columns: Index, dtype: DTypeLike = np.float64, out: Array | None = None
    ) -> Array:
        rows, columns, block = self._allocate_block(rows, columns, dtype, out)
        if self._is_selection:  # the block is one of K
            selected = self.A.indices.astype(np.intp, copy=False)
            return self.inner.compute_block(selected[rows], selected[columns], dtype, block)
        right, right_indices = self._compress_rows(columns)
        for part in make_slices(rows.size, _TILE_ROWS):
            left, left_indices = self._compress_rows(rows[part])
            tile = self.inner.compute_block(right_indices, left_indices, dtype)
            block[part, : columns.size] = left @ (right @ tile).T
        return block

    def multiply_block(
        self, rows: Index, columns: Index, weights: Array, dtype: DTypeLike = np.float64
    ) -> Array:
        # Products with all of A cost less than selecting its rows.
        rows, columns = self._resolve_indices(rows, columns)
        c = self._transpose @ scatter_rows(weights, columns, self.shape[1])
        is_read = self._pattern @ np.bincount(rows, minlength=self.shape[0]) > 0
        targets, support = np.flatnonzero(is_read), find_nonzero_rows(c)
        product = self.inner.multiply_block(targets, support, c[support], dtype)
        return (self.A @ scatter_rows(product, targets, self.A.shape[1]))[rows]

    @cached_property
    def _transpose(self) -> sp.csc_array:
        return self.A.T

    @cached_property
    def _pattern(self) -> sp.csc_array:
        return abs(self._transpose)

    def _compress_rows(self, rows: Index) -> tuple[sp.csr_array, Array]:
        """A[rows] without its zero columns, and the indices of the remaining columns."""
        part = self.A[resolve_indices(rows, self.shape[0])]
        columns, indices = np.unique(part.indices, return_inverse=True)
        shape = part.shape[0], columns.size
        return sp.csr_array((part.data, indices, part.indptr), shape), columns


def is_selection(A: sp.csr_array) -> bool:
    """Whether each row of A is a row of the identity."""
    return bool((np.diff(A.indptr) == 1).all() and (A.data == 1).all())
