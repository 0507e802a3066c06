"""Entries of the RBF and Laplacian kernels, by one product per tile and a compiled exp."""

from __future__ import annotations

import copy
import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from cvxkernel._arrays import Array, Matrix, RowData, to_dense
from cvxkernel._threads import make_slices, map_in_threads
from cvxkernel.operators.base import Index, KernelOperator
from cvxkernel.operators.embedding import DenseEmbedding, SparseEmbedding
from cvxkernel.operators.pairwise import PairwiseKernel, PairwiseOperator

# Expanding |a - b|^2 loses digits in proportion to gamma |a|^2, which this bounds.
_MAX_ABS_BIAS = 2000.0
_MAX_LAPLACIAN_ERROR = 16.0  # an `entry_error` that costs no certificate
_MAX_SPARSE_DENSITY = 0.25  # below this fraction of nonzeros, skipping zeros beats a dense product
_SAMPLE_SIZE = 500  # enough points to estimate their density and mean
_EXP_COST = 16.0  # in multiplications of a dense product
_DENSE_TILE_BYTES = 1024  # per outer point, so that a batch of products stays in the CPU's cache
_MAX_SPARSE_TILE_SIZE = 1024  # a large tile amortises the look-ups in its inverted index
_MAX_DENSIFIED_ROWS = 8  # so few query points multiply faster as a dense array
_BLOCK_TASK_ROWS = 128  # fewer rows would not amortise transposing the column points
_MIN_SYMMETRIC_ROWS = 1500  # from here on, evaluating half the entries repays the bookkeeping
_SYMMETRIC_TASK_ROWS, _SYMMETRIC_BATCH_TASKS = 256, 32  # each task in a batch holds a vector
# A task's cost must amortise a thread, and stay short enough for Ctrl-C to be noticed.
_MIN_TASK_COST, _MAX_TASK_COST, _TARGET_TASK_COUNT = 4e6, 2e9, 4
_EMPTY, _NO_INDICES = np.zeros((0, 0)), np.zeros(0, np.intp)


class _Operands(NamedTuple):
    """The points `rows`, as the compiled loop takes them. Dense points have no CSR indices."""

    values: Array
    biases: Array
    indices: Array
    indptr: Array
    rows: Array

    def select_range(self, span: slice) -> _Operands:
        """The points `rows[span]`, of operands that were gathered."""
        values = self.values if self.indptr.size else self.values[span]
        return self._replace(values=values, rows=self.rows[span])


class _ScaledPoints:
    """Points scaled so that log2 k(a, b) = a . b + bias(a) + bias(b)."""

    def __init__(self, points: Matrix, biases: Array) -> None:
        self.points, self.biases = points, biases

    @cached_property
    def _float64_arrays(self) -> tuple[Array, Array, Array, Array]:
        if not sp.issparse(self.points):
            return np.ascontiguousarray(self.points), self.biases, _NO_INDICES, _NO_INDICES
        indices, indptr = self.points.indices.astype(np.intp), self.points.indptr.astype(np.intp)
        return self.points.data[None], self.biases, indices, indptr

    @cached_property
    def _float32_arrays(self) -> tuple[Array, Array, Array, Array]:
        values, biases, indices, indptr = self._float64_arrays
        return values.astype(np.float32), biases.astype(np.float32), indices, indptr

    def get_operands(self, rows: Array, dtype: DTypeLike, gather: bool = False) -> _Operands:
        """With `gather`, dense `values` hold only `rows`, so that BLAS can multiply them."""
        values, *others = self._float64_arrays if dtype == np.float64 else self._float32_arrays
        if gather and not sp.issparse(self.points):
            values = values.take(rows, axis=0)
        return _Operands._make([values, *others, np.ascontiguousarray(rows, np.intp)])


class RBFOperator(PairwiseOperator):
    """exp(-gamma |a - b|^2), where `kernel` is that function. Use it only if `is_accurate`."""

    power = 2  # of each coordinate's difference

    def __init__(self, kernel: PairwiseKernel, X: Matrix, gamma: RowData) -> None:
        super().__init__(kernel, X, X)
        points = kernel.select_columns(X)
        sample = points[:: 1 + X.shape[0] // _SAMPLE_SIZE]
        nonzero_count = sample.nnz if sp.issparse(sample) else np.count_nonzero(sample)
        has_few_nonzeros = nonzero_count < _MAX_SPARSE_DENSITY * math.prod(sample.shape)
        self.is_sparse = has_few_nonzeros or self.power == 1
        is_centred = self.is_sparse and not (has_few_nonzeros or sp.issparse(sample))
        median = np.median(sample, axis=0) if is_centred else None
        self.embedding: DenseEmbedding | SparseEmbedding
        self.embedding, *scaled = (
            SparseEmbedding.fit(points, gamma, self.power, median)
            if self.is_sparse
            else DenseEmbedding.fit(points, gamma, to_dense(sample).mean(axis=0))
        )
        self.left = self.right = _ScaledPoints(*scaled)
        self.entry_cost = _EXP_COST + self.embedding.product_cost
        self.entry_error = 2.0 - 2 * float(self.right.biases.mean())

    @property
    def is_accurate(self) -> bool:
        """Whether the points are near enough to their centre for the matrix product's rounding."""
        return bool(-min(self.left.biases.min(), self.right.biases.min()) <= _MAX_ABS_BIAS)

    def with_query_points(self, points: Matrix) -> PairwiseOperator:
        operator = copy.copy(self)
        operator.left = _ScaledPoints(*self.embedding(self.kernel.select_columns(points)))
        operator.A, operator.shape = points, (points.shape[0], self.shape[1])
        return operator if operator.is_accurate else super().with_query_points(points)

    def select_submatrix(self, rows: Array) -> KernelOperator:
        operator = copy.copy(self)
        operator.left = operator.right = _ScaledPoints(
            self.right.points[rows], self.right.biases[rows]
        )
        operator.A = operator.B = self.B[rows]
        operator.shape, operator.diagonal = (rows.size, rows.size), np.ones(rows.size)
        return operator

    def compute_untiled(self) -> Array:
        A, B = self.left.points, self.right.points
        has_few_rows = self.shape[0] <= _MAX_DENSIFIED_ROWS
        products = (B @ to_dense(A).T).T if has_few_rows else to_dense(A @ B.T)
        return np.exp2(products + self.left.biases[:, None] + self.right.biases)

    def compute_block(
        self, rows: Index, columns: Index, dtype: DTypeLike = np.float64, out: Array | None = None
    ) -> Array:
        rows, columns, block = self._allocate_block(rows, columns, dtype, out)
        inner, no_weights = self.right.get_operands(columns, dtype), _EMPTY.astype(dtype)

        def fill_rows(part: slice) -> None:
            outer = self.left.get_operands(rows[part], dtype, gather=True)
            self._evaluate_tiles(inner, outer, no_weights, block=block[part])

        map_in_threads(fill_rows, self._split_rows(rows.size, columns.size, _BLOCK_TASK_ROWS))
        return block

    def multiply_block(
        self, rows: Index, columns: Index, weights: Array, dtype: DTypeLike = np.float64
    ) -> Array:
        rows, columns = self._resolve_indices(rows, columns)
        shape = rows.size, *weights.shape[1:]
        scale = np.abs(weights).max(initial=0.0)  # keeps the weights within float32's range
        if scale == 0:
            return np.zeros(shape)
        weights = (weights / scale).reshape(columns.size, -1).astype(dtype, "C")
        outer = self.right.get_operands(columns, dtype, gather=True)
        shared = self._find_symmetric_rows(rows, columns) if weights.shape[1] == 1 else None
        if shared is None:
            return scale * self._multiply_rectangular(rows, outer, weights).reshape(shape)
        product, others = np.empty((rows.size, 1)), np.delete(np.arange(rows.size), shared)
        product[shared] = self._multiply_symmetric(outer, weights)
        product[others] = self._multiply_rectangular(rows[others], outer, weights)
        return scale * product.reshape(shape)

    def _find_symmetric_rows(self, rows: Array, columns: Array) -> Array | None:
        """The index in `rows` of each column, if they form a large symmetric block."""
        if self.left is not self.right or not _MIN_SYMMETRIC_ROWS <= columns.size <= rows.size:
            return None
        index_in_rows = np.full(self.shape[0], -1)
        index_in_rows[rows] = np.arange(rows.size)
        shared = index_in_rows[columns]
        return shared if (shared >= 0).all() and np.unique(shared).size == shared.size else None

    def _multiply_rectangular(self, rows: Array, outer: _Operands, weights: Array) -> Array:
        """K[rows][:, outer.rows] @ weights."""
        product, tile_size = np.zeros((rows.size, weights.shape[1])), self._get_tile_size(weights)

        def fill_rows(part: slice) -> None:
            inner = self.left.get_operands(rows[part], weights.dtype)
            self._evaluate_tiles(inner, outer, weights, product[part])

        map_in_threads(fill_rows, self._split_rows(rows.size, len(weights), tile_size))
        return product

    def _multiply_symmetric(self, outer: _Operands, weights: Array) -> Array:
        """K[outer.rows][:, outer.rows] @ weights, from the blocks on and below the diagonal."""
        lower_product, upper_product = np.zeros((len(weights), 1)), np.zeros(len(weights))

        def fill_rows(part: slice) -> Array:
            inner, sums = (
                self.left.get_operands(outer.rows[part], weights.dtype),
                lower_product[part],
            )
            preceding, transposed = slice(part.start), np.zeros((2, max(part.start, len(sums))))
            transposed[1, : len(sums)] = weights[part, 0]
            self._evaluate_tiles(inner, outer.select_range(part), weights[part], sums)
            self._evaluate_tiles(
                inner, outer.select_range(preceding), weights[preceding], sums, transposed
            )
            return transposed[0, preceding]

        # Adding in a fixed order makes the result reproducible.
        task_rows = max(_SYMMETRIC_TASK_ROWS, self._get_tile_size(weights) // 2)
        parts = make_slices(len(weights), task_rows)[::-1]
        for batch in make_slices(len(parts), _SYMMETRIC_BATCH_TASKS):
            for addend in map_in_threads(fill_rows, parts[batch]):
                upper_product[: addend.size] += addend
        return lower_product + upper_product[:, None]

    def _evaluate_tiles(
        self,
        inner: _Operands,
        outer: _Operands,
        weights: Array,
        sums: Array = _EMPTY,
        transposed: Array = _EMPTY,
        block: Array | None = None,
    ) -> None:
        """Allocate the buffers of `rbf_loops.evaluate_tiles`, and call it."""
        from cvxkernel.operators.rbf_loops import OUTER_BATCH_SIZE, evaluate_tiles

        point_count, dtype = max(inner.rows.size, 1), weights.dtype
        tile_count = math.ceil(point_count / self._get_tile_size(weights))
        tile_size = 8 * math.ceil(point_count / (8 * tile_count))  # equal tiles of whole vectors
        evaluate_tiles(
            _EMPTY.astype(dtype) if block is None else block, sums, weights, transposed,
            np.zeros((3 + sums.shape[1], tile_size), dtype),
            np.zeros((self.embedding.dense_count, tile_size), dtype),
            np.empty((1 if self.is_sparse else OUTER_BATCH_SIZE, tile_size), dtype),
            np.zeros((self.right.points.shape[1] if self.is_sparse else 0, 2), np.uint32),
            self.power == 1,
            *inner, *outer,
        )  # fmt: skip

    def _get_tile_size(self, weights: Array) -> int:
        """Points per tile, so that the products or the densified points stay in the CPU's cache."""
        if not self.is_sparse:
            return _DENSE_TILE_BYTES // weights.itemsize
        size = 2**18 // (weights.itemsize * max(self.embedding.dense_count, 1))
        return min(max(size // 32 * 32, 64), _MAX_SPARSE_TILE_SIZE)

    def _split_rows(self, row_count: int, column_count: int, multiple: int) -> list[slice]:
        """The rows of each thread's task, in counts that are a multiple of `multiple`."""
        row_cost = self.entry_cost * max(column_count, 1)
        task_cost = min(
            _MAX_TASK_COST, max(_MIN_TASK_COST, row_count * row_cost / _TARGET_TASK_COUNT)
        )
        return make_slices(row_count, multiple * math.ceil(task_cost / (row_cost * multiple)))


class LaplacianOperator(RBFOperator):
    """exp(-gamma |a - b|_1), with the minimum of two coordinates in place of their product."""

    power = 1

    @property
    def is_accurate(self) -> bool:
        """Dense points have an exact alternative that is only a few times slower."""
        has_alternative = not sp.issparse(self.B) and self.entry_error > _MAX_LAPLACIAN_ERROR
        return super().is_accurate and not has_alternative

    def compute_untiled(self) -> Array:
        return PairwiseOperator.compute_untiled(self)
