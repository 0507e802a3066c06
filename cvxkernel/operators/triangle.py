"""The lower triangle of a kernel matrix, in half the time and memory of the whole."""

from typing import NamedTuple, Self

import numpy as np

from cvxkernel._arrays import Array
from cvxkernel._threads import make_slices, map_in_threads
from cvxkernel.operators.base import KernelOperator

_STRIP_ROWS = 128  # enough for one efficient block, with few entries above the diagonal


class LowerTriangle(NamedTuple):
    """K[i, j] = values[starts[i] + j] for j <= i."""

    values: Array
    starts: Array

    @classmethod
    def from_operator(cls, operator: KernelOperator) -> Self:
        size = operator.shape[0]
        widths = np.minimum((np.arange(size) // _STRIP_ROWS + 1) * _STRIP_ROWS, size)
        values, starts = np.empty(widths.sum()), np.cumsum(widths) - widths

        def fill_strip(rows: slice) -> None:
            strip = values[starts[rows.start] : starts[rows.stop - 1] + rows.stop]
            operator.compute_block(rows, slice(rows.stop), out=strip.reshape(-1, rows.stop))

        map_in_threads(fill_strip, make_slices(size, _STRIP_ROWS)[::-1])  # longest first
        return cls(values, starts)

    @classmethod
    def from_matrix(cls, matrix: Array) -> Self:
        """A view of a symmetric matrix."""
        matrix = np.require(matrix, float, ["C", "W"])
        return cls(matrix.ravel(), len(matrix) * np.arange(len(matrix)))
