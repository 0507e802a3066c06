"""The matrix of any kernel function, evaluated in tiles."""

from __future__ import annotations

from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from cvxkernel._arrays import Array, Matrix
from cvxkernel.operators.base import KernelOperator, TileReader

# An entry's elementwise NumPy calls, besides one multiplication per nonzero.
_FUNCTION_COST, _FLOAT32_FUNCTION_COST = 200.0, 80.0
_MAX_FLOAT32_DIAGONAL = 1e12  # within this factor of 1, products of entries fit in float32


class PairwiseKernel(Protocol):
    """What an operator needs of a `Kernel`."""

    @property
    def prefers_float32(self) -> bool: ...

    def select_columns(self, A: Matrix) -> Matrix: ...

    def compute_matrix(self, A: Matrix, B: Matrix) -> Array: ...

    def compute_diagonal(self, A: Matrix) -> Array: ...


class PairwiseOperator(KernelOperator):
    """k(A, B)."""

    entry_error, can_cache_rows = 2.0, True

    def __init__(self, kernel: PairwiseKernel, A: Matrix, B: Matrix) -> None:
        self.kernel, self.A, self.B = kernel, A, B
        self.shape = A.shape[0], B.shape[0]
        function_cost = _FLOAT32_FUNCTION_COST if kernel.prefers_float32 else _FUNCTION_COST
        self.entry_cost = function_cost + A.size / max(A.shape[0], 1)

    @cached_property
    @np.errstate(all="ignore")
    def diagonal(self) -> Array:
        return np.asarray(self.kernel.compute_diagonal(self.kernel.select_columns(self.A)), float)

    @cached_property
    def _float32_points(self) -> tuple[Matrix, Matrix]:
        """A and B, in float32 if the kernel is faster in it and its values stay in range."""
        may_convert = self.A is self.B and self.kernel.prefers_float32
        if may_convert and 1 / _MAX_FLOAT32_DIAGONAL < self.diagonal.max() < _MAX_FLOAT32_DIAGONAL:
            points = self.A.astype(np.float32)
            return points, points
        return self.A, self.B

    def make_tile_reader(self, columns: Array, dtype: DTypeLike) -> TileReader:
        A, B = self._float32_points if dtype == np.float32 else (self.A, self.B)
        column_points = B[columns]
        return lambda rows: self.kernel.compute_matrix(A[rows], column_points)

    def with_query_points(self, points: Matrix) -> PairwiseOperator:
        """k(points, B)."""
        return PairwiseOperator(self.kernel, points, self.B)

    def compute_untiled(self) -> Array:
        """All the entries in one call, without threads or compiled code."""
        return self.kernel.compute_matrix(self.A, self.B)
