"""The kernel matrix of values and derivatives, whose block of values keeps its fast operator."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from cvxkernel._arrays import Array
from cvxkernel.operators.base import Index
from cvxkernel.operators.pairwise import PairwiseKernel, PairwiseOperator

TAG_COUNT = 2  # the last columns of a point, which specify its derivative
_DERIVATIVE_COST = 800.0  # the `entry_cost` of a derivative's elementwise NumPy calls


def find_value_rows(points: Array) -> Array:
    """A mask of the tagged points that specify no derivative."""
    return points[:, -TAG_COUNT] == 0


class DerivativeOperator(PairwiseOperator):
    """k(A, B) for tagged points, where `value_operator` is the kernel of their coordinates."""

    has_relative_error = False  # a derivative is a sum whose terms cancel near its zeros

    def __init__(
        self,
        kernel: PairwiseKernel,
        A: Array,
        B: Array,
        value_operator: PairwiseOperator,
        derivative_error: float,
    ) -> None:
        super().__init__(kernel, A, B)
        self.value_operator = value_operator
        self._is_value_row, self._is_value_column = find_value_rows(A), find_value_rows(B)
        self.entry_error = max(value_operator.entry_error, derivative_error)
        share = np.mean(self._is_value_row) * np.mean(self._is_value_column)
        self.entry_cost = float(share * value_operator.entry_cost + (1 - share) * _DERIVATIVE_COST)

    def compute_block(
        self, rows: Index, columns: Index, dtype: DTypeLike = np.float64, out: Array | None = None
    ) -> Array:
        rows, columns, block = self._allocate_block(rows, columns, dtype, out)
        is_value_row, is_value_column = self._is_value_row[rows], self._is_value_column[columns]
        for compute, row_mask, column_mask in (
            (self.value_operator.compute_block, is_value_row, is_value_column),
            (super().compute_block, is_value_row, ~is_value_column),
            (super().compute_block, ~is_value_row, np.ones(columns.size, bool)),
        ):
            i, j = np.flatnonzero(row_mask), np.flatnonzero(column_mask)
            if i.size and j.size:
                block[np.ix_(i, j)] = compute(rows[i], columns[j], dtype)
        return block

    def multiply_block(
        self, rows: Index, columns: Index, weights: Array, dtype: DTypeLike = np.float64
    ) -> Array:
        rows, columns = self._resolve_indices(rows, columns)
        is_value_row, is_value_column = self._is_value_row[rows], self._is_value_column[columns]
        product = np.zeros((rows.size, *weights.shape[1:]))
        for multiply, i, j in (
            (self.value_operator.multiply_block, is_value_row, is_value_column),
            (super().multiply_block, is_value_row, ~is_value_column),
            (super().multiply_block, ~is_value_row, np.ones(columns.size, bool)),
        ):
            if i.any() and j.any():
                product[i] += multiply(rows[i], columns[j], weights[j], dtype)
        return product

    def with_query_points(self, points: Array) -> PairwiseOperator:
        value_operator = self.value_operator.with_query_points(points[:, :-TAG_COUNT])
        return DerivativeOperator(self.kernel, points, self.B, value_operator, self.entry_error)
