"""The interface of a kernel matrix that is never formed whole: its blocks and their products."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
from numpy.typing import DTypeLike

from cvxkernel._arrays import EPS, Array, Matrix, compute_max_abs, find_nonzero_rows
from cvxkernel._threads import make_slices, map_in_threads
from cvxkernel.operators.product_memo import find_known_product, record_product

Index = Array | slice
TileReader = Callable[[Array], Array]
ALL = slice(None)
MAX_SUM_LENGTH = 512  # longer sums are split, since rounding error grows with their length
_TILE_ENTRY_COUNT = 2**17  # a float64 tile of 1 MiB stays in the processor's cache
_MIN_TILE_ROWS, _MAX_TILE_COLUMNS = 64, 8192  # fewer rows would not amortise a call
_GOLDEN_SECTION = (5**0.5 - 1) / 2


class KernelOperator:
    """A kernel matrix K.

    A subclass sets `shape` and defines either `make_tile_reader`, or both `compute_block` and
    `multiply_block`. The other methods have defaults in terms of those, and need a symmetric K.
    `dtype=np.float32` permits single precision, which an operator uses if that is faster.

    Attributes:
        entry_error: The rounding error of an entry, in units of EPS sqrt(K[i, i] K[j, j]).
        has_relative_error: Whether that error is also at most `entry_error` EPS |K[i, j]|, roughly.
        entry_cost: The time to get an entry, in units of one multiplication.
        features: F with K = F F' by definition, if there is one.
        is_dense: Whether all of K is one array in memory.
        can_cache_rows: Whether a product costs as much as computing its block in this process.
        cache_bytes: The memory that holds entries which could be computed again.
    """

    shape: tuple[int, int]
    entry_error = 1.0
    has_relative_error = True
    entry_cost = 1.0
    features: Matrix | None = None
    is_dense = False
    can_cache_rows = False
    cache_bytes = 0

    def make_tile_reader(self, columns: Array, dtype: DTypeLike) -> TileReader:
        """The function rows -> K[rows][:, columns]."""
        raise NotImplementedError

    def compute_block(
        self, rows: Index, columns: Index, dtype: DTypeLike = np.float64, out: Array | None = None
    ) -> Array:
        """K[rows][:, columns], in a new array or in the first columns of `out`."""
        rows, columns, block = self._allocate_block(rows, columns, dtype, out)

        def fill_tile(read_tile: TileReader, span: slice, part: slice) -> None:
            block[part, span] = read_tile(rows[part])

        for span in make_slices(columns.size, _MAX_TILE_COLUMNS):
            tile_rows = max(_MIN_TILE_ROWS, _TILE_ENTRY_COUNT // (span.stop - span.start))
            read_tile = self.make_tile_reader(columns[span], dtype)
            map_in_threads(partial(fill_tile, read_tile, span), make_slices(rows.size, tile_rows))
        return block

    def multiply_block(
        self, rows: Index, columns: Index, weights: Array, dtype: DTypeLike = np.float64
    ) -> Array:
        """K[rows][:, columns] @ weights, as a float64 array. `columns` has no duplicates."""
        rows, columns = self._resolve_indices(rows, columns)
        product = np.zeros((rows.size, *weights.shape[1:]))
        scale = compute_max_abs(weights) or 1.0  # keeps the weights within float32's range
        terms = [
            (self.make_tile_reader(columns[span], dtype), weights[span] / scale)
            for span in make_slices(columns.size, MAX_SUM_LENGTH)
        ]

        def fill_rows(part: slice) -> None:
            for read_tile, tile_weights in terms:
                tile = read_tile(rows[part])
                product[part] += tile @ tile_weights.astype(tile.dtype)

        tile_rows = _TILE_ENTRY_COUNT // min(max(columns.size, 1), MAX_SUM_LENGTH)
        map_in_threads(fill_rows, make_slices(rows.size, tile_rows))
        return scale * product

    def make_product(self, rows: Array, dtype: DTypeLike) -> Callable[[Array], Array]:
        """The function x -> K[rows][:, rows] @ x, for many vectors x."""
        return partial(self.multiply_block, rows, rows, dtype=dtype)

    @cached_property
    def diagonal(self) -> Array:
        """K[i, i] for each i."""
        parts = make_slices(self.shape[0], _MIN_TILE_ROWS)
        return np.concatenate([np.diagonal(self.compute_block(part, part)) for part in parts])

    def multiply_coefficients(self, c: Array, rows: Index = ALL) -> Array:
        """K[rows] @ c in float64, from the columns where c is nonzero."""
        if (known := find_known_product(self, c)) is not None:
            return known[rows].copy()
        columns = permute_summation_order(find_nonzero_rows(c))
        product = self.multiply_block(rows, columns, c[columns])
        if rows is ALL:
            record_product(self, c, product)
        return product

    def estimate_product_error(self, c: Array) -> Array:
        """The rounding error in each entry of K c, if its addends err independently."""
        return EPS * self.entry_error * np.sqrt(self.diagonal * (self.diagonal @ c**2))

    def compute_quadratic_form(self, c: Array, Kc: Array | None = None) -> tuple[float, float]:
        """c'Kc and an estimate of its rounding error."""
        support = find_nonzero_rows(c)
        product = self.multiply_coefficients(c, support) if Kc is None else Kc[support]
        error = 2 * EPS * self.entry_error * float(self.diagonal @ c**2)
        return float(c[support] @ product), error

    def merge_duplicates(self, c: Array) -> Array:
        """Coefficients with the same K c, if possible without cancellation on equal columns."""
        return c

    def to_array(self) -> Array:
        """K as an exactly symmetric array, which the caller must not modify."""
        matrix = self.compute_block(ALL, ALL)
        return 0.5 * (matrix + matrix.T)

    def select_submatrix(self, rows: Array) -> KernelOperator:
        """K[rows][:, rows], for distinct `rows`."""
        return SubmatrixOperator(self, rows)

    def _allocate_block(
        self, rows: Index, columns: Index, dtype: DTypeLike, out: Array | None
    ) -> tuple[Array, Array, Array]:
        """The indices as arrays, and `out` or a new array for their block."""
        rows, columns = self._resolve_indices(rows, columns)
        return rows, columns, np.empty((rows.size, columns.size), dtype) if out is None else out

    def _resolve_indices(self, rows: Index, columns: Index) -> tuple[Array, Array]:
        return resolve_indices(rows, self.shape[0]), resolve_indices(columns, self.shape[1])


class SubmatrixOperator(KernelOperator):
    """A view of a principal submatrix of `parent`."""

    def __init__(self, parent: KernelOperator, rows: Array) -> None:
        self.parent, self.rows, self.shape = parent, rows, (rows.size, rows.size)
        self.entry_error, self.entry_cost = parent.entry_error, parent.entry_cost
        self.has_relative_error = parent.has_relative_error
        self.can_cache_rows = parent.can_cache_rows
        self.cache_bytes, self.diagonal = parent.cache_bytes, parent.diagonal[rows]

    def compute_block(
        self, rows: Index, columns: Index, dtype: DTypeLike = np.float64, out: Array | None = None
    ) -> Array:
        return self.parent.compute_block(self.rows[rows], self.rows[columns], dtype, out)

    def multiply_block(
        self, rows: Index, columns: Index, weights: Array, dtype: DTypeLike = np.float64
    ) -> Array:
        return self.parent.multiply_block(self.rows[rows], self.rows[columns], weights, dtype)


def resolve_indices(index: Index, size: int) -> Array:
    return np.arange(*index.indices(size)) if isinstance(index, slice) else index


def scatter_rows(values: Array, rows: Index, row_count: int) -> Array:
    """An array of `row_count` rows that holds `values` in `rows`, and zeros elsewhere."""
    result = np.zeros((row_count, *values.shape[1:]))
    result[rows] = values
    return result


def permute_summation_order(indices: Array) -> Array:
    """The indices in an order in which each contiguous range is an even sample of them all.

    Over sorted data, the partial sums of K c would grow far beyond the result, and their rounding
    error with them.
    """
    stride = round(_GOLDEN_SECTION * indices.size)
    while math.gcd(stride, indices.size) > 1:
        stride += 1
    return indices[np.arange(indices.size) * stride % max(indices.size, 1)]
