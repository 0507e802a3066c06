"""A kernel matrix that is one array in memory."""

from enum import Enum, auto
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from cvxkernel._arrays import EPS, Array, compute_max_abs
from cvxkernel._threads import make_slices, map_in_threads
from cvxkernel.operators.base import (
    MAX_SUM_LENGTH,
    Index,
    KernelOperator,
    TileReader,
    resolve_indices,
    scatter_rows,
)
from cvxkernel.operators.error_free_transform import (
    has_cancellation,
    multiply_split,
    split_high_low,
)

READ_COST = 60.0  # the `entry_cost` of copying a stored entry into a block
COMPILED_SUM_ERROR = 3.0  # the `entry_error` that the partial sums of `sum_rows` add up to
_MAX_NARROW_COLUMNS = 8  # with more columns, BLAS repays its repacking of the matrix
_MAX_UNTILED_ROWS = 256  # for so few rows, tiling a block costs more than copying it
_GATHER_COST, _GATHER_ROWS = 3, 64  # copying rows, relative to a product; rows copied at once
_COMPENSATED_ERROR_FACTOR = 0.8  # only the entries' own rounding remains
_MERGE_RATIO = 0.01  # merging is worthwhile if it reduces |c|^2 to this fraction


class Summation(Enum):
    """How a `DenseOperator` computes products."""

    BLAS = auto()
    COMPENSATED = auto()  # adds no rounding to that of the entries; up to MAX_SUM_LENGTH rows
    COMPILED = auto()  # reads only the rows with nonzero weights, without copying them


class DenseOperator(KernelOperator):
    """A symmetric `matrix`. It is a cache unless `is_input`, that is, given by a user."""

    is_dense, entry_cost = True, READ_COST

    def __init__(
        self,
        matrix: Array,
        summation: Summation = Summation.BLAS,
        entry_error: float = 1.0,
        is_input: bool = False,
    ) -> None:
        self.matrix, self.summation, self.entry_error = matrix, summation, entry_error
        self.shape, self.cache_bytes = matrix.shape, 0 if is_input else matrix.nbytes

    @cached_property
    def diagonal(self) -> Array:
        return np.diagonal(self.matrix).copy()

    def to_array(self) -> Array:
        return self.matrix

    def make_tile_reader(self, columns: Array, dtype: DTypeLike) -> TileReader:
        return lambda rows: self.matrix[rows].take(columns, axis=1)

    def compute_block(
        self, rows: Index, columns: Index, dtype: DTypeLike = np.float64, out: Array | None = None
    ) -> Array:
        if self.summation is Summation.COMPILED:
            return gather_block(self.matrix, *self._allocate_block(rows, columns, dtype, out))
        rows, columns = self._resolve_indices(rows, columns)
        if out is None and rows.size <= _MAX_UNTILED_ROWS:
            return self.matrix[rows].take(columns, axis=1).astype(dtype, copy=False)
        return super().compute_block(rows, columns, dtype, out)

    def multiply_block(
        self, rows: Index, columns: Index, weights: Array, dtype: DTypeLike = np.float64
    ) -> Array:
        matrix, size = self.matrix, self.shape[1]
        if self.summation is Summation.COMPENSATED:
            c = scatter_rows(weights, columns, size)
            product = matrix @ c
            if has_cancellation(c, self._max_abs_entry, product):
                product = multiply_split(*self._split_matrix, c)
            return product[rows]
        columns = resolve_indices(columns, size)
        if self.summation is Summation.COMPILED and weights.ndim == 1:
            return sum_rows(matrix, columns, weights)[rows]
        is_narrow = weights.ndim == 2 and weights.shape[1] <= _MAX_NARROW_COLUMNS
        if is_narrow and size > MAX_SUM_LENGTH and matrix.flags.c_contiguous:
            return sum_rows_for_each(matrix, columns, weights)[rows]
        if _GATHER_COST * columns.size > size:
            c = scatter_rows(weights, columns, size).astype(matrix.dtype, copy=False)
            return (matrix @ c)[rows].astype(float)
        product = np.zeros((size, *weights.shape[1:]))
        for span in make_slices(columns.size, _GATHER_ROWS):
            product += matrix[columns[span]].T @ weights[span].astype(matrix.dtype, copy=False)
        return product[rows]

    def estimate_product_error(self, c: Array) -> Array:
        if self.summation is not Summation.COMPENSATED or not self.has_relative_error:
            return super().estimate_product_error(c)
        return _COMPENSATED_ERROR_FACTOR * EPS * self.entry_error * np.sqrt(self.matrix**2 @ c**2)

    def merge_duplicates(self, c: Array) -> Array:
        if self.summation is not Summation.COMPENSATED:
            return c
        merged = np.bincount(self._first_equal_rows, c, c.size)
        return merged if merged @ merged < _MERGE_RATIO * c @ c else c

    def select_submatrix(self, rows: Array) -> KernelOperator:
        if self.summation is not Summation.COMPENSATED:
            return super().select_submatrix(rows)
        return store_matrix(self, self.compute_block(rows, rows))

    @cached_property
    def _first_equal_rows(self) -> Array:
        indices: dict[bytes, int] = {}
        return np.array([indices.setdefault(row.tobytes(), i) for i, row in enumerate(self.matrix)])

    @cached_property
    def _max_abs_entry(self) -> float:
        return compute_max_abs(self.diagonal)

    @cached_property
    def _split_matrix(self) -> tuple[Array, Array]:
        high, low = split_high_low(self.matrix.T)
        return high.T, low.T


def make_dense_operator(
    matrix: Array, entry_error: float = 1.0, is_input: bool = False
) -> DenseOperator:
    """The operator of a float64 matrix whose products must be accurate enough to certify."""
    if len(matrix) <= MAX_SUM_LENGTH:
        return DenseOperator(matrix, Summation.COMPENSATED, entry_error, is_input)
    matrix = np.ascontiguousarray(matrix.T if matrix.flags.f_contiguous else matrix)
    return DenseOperator(matrix, Summation.COMPILED, max(entry_error, COMPILED_SUM_ERROR), is_input)


def store_matrix(source: KernelOperator, matrix: Array) -> DenseOperator:
    """The operator of `matrix`, whose entries come from `source` and have its rounding errors."""
    operator = make_dense_operator(matrix, source.entry_error)
    operator.has_relative_error = source.has_relative_error
    return operator


def gather_block(matrix: Array, rows: Array, columns: Array, out: Array) -> Array:
    """`out`, with matrix[rows][:, columns] in its first columns."""
    from cvxkernel.operators.dense_loops import gather_entries

    rows, columns = rows.astype(np.intp), columns.astype(np.uintp)
    parts = make_slices(rows.size, MAX_SUM_LENGTH)
    map_in_threads(lambda part: gather_entries(matrix, rows[part], columns, out[part]), parts)
    return out


def sum_rows(matrix: Array, rows: Array, weights: Array) -> Array:
    """weights @ matrix[rows], in short sums."""
    from cvxkernel.operators.dense_loops import add_rows

    rows, weights = rows.astype(np.intp), weights.astype(float)

    def sum_part(part: slice) -> Array:
        total = np.zeros(matrix.shape[1])
        add_rows(matrix, rows[part], weights[part], total)
        return total

    parts = make_slices(rows.size, MAX_SUM_LENGTH)
    return sum(map_in_threads(sum_part, parts), np.zeros(matrix.shape[1]))


def sum_rows_for_each(matrix: Array, rows: Array, weights: Array) -> Array:
    """matrix[rows].T @ weights, in short sums in the matrix's precision."""
    from cvxkernel.operators.dense_loops import add_rows_to_each

    # A power of two keeps the weights within float32's range without rounding them.
    scale, shape = 2.0 ** np.frexp(compute_max_abs(weights))[1], (weights.shape[1], matrix.shape[1])
    rows, weights = rows.astype(np.intp), np.ascontiguousarray(weights / scale, matrix.dtype)

    def sum_part(part: slice) -> Array:
        totals = np.zeros(shape, matrix.dtype)
        add_rows_to_each(matrix, rows[part], weights[part], totals)
        return totals

    parts = make_slices(rows.size, MAX_SUM_LENGTH)
    return scale * sum(map_in_threads(sum_part, parts), np.zeros(shape)).T
