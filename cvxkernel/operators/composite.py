"""Operators for several outputs and several kernels, which evaluate each kernel entry once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from cvxkernel._arrays import Array, Matrix, find_nonzero_rows, make_consecutive_slices
from cvxkernel._threads import make_slices
from cvxkernel.operators.base import ALL, Index, KernelOperator, permute_summation_order
from cvxkernel.operators.congruence import CongruenceOperator, is_selection
from cvxkernel.operators.sparse_distances import find_used_columns

_TILE_ROWS = 512  # bounds the temporary blocks


class DiagonalBlock(NamedTuple):
    """scale * (I x K), with one copy of K = `operator` for each of `output_count` outputs."""

    operator: KernelOperator
    output_count: int
    scale: float

    @property
    def size(self) -> int:
        return self.output_count * self.operator.shape[0]


class SeparableOperator(KernelOperator):
    """Q[r, s] = K[points[r], points[s]] * (W[r] @ W[s]): each row reads one point."""

    def __init__(self, inner: KernelOperator, points: Array, W: Array) -> None:
        self.inner, self.points, self.W = inner, points, W
        self.shape = points.size, points.size
        self.entry_error, self.entry_cost = inner.entry_error, inner.entry_cost
        self.diagonal = inner.diagonal[points] * np.einsum("ij,ij->i", W, W)

    def compute_block(
        self, rows: Index, columns: Index, dtype: DTypeLike = np.float64, out: Array | None = None
    ) -> Array:
        rows, columns, block = self._allocate_block(rows, columns, dtype, out)
        self.inner.compute_block(self.points[rows], self.points[columns], dtype, block)
        right = self.W[columns].T.astype(block.dtype)
        for part in make_slices(rows.size, _TILE_ROWS):
            block[part, : columns.size] *= self.W[rows[part]].astype(block.dtype) @ right
        return block

    def multiply_block(
        self, rows: Index, columns: Index, weights: Array, dtype: DTypeLike = np.float64
    ) -> Array:
        if weights.ndim > 1:
            return np.column_stack(
                [self.multiply_block(rows, columns, w, dtype) for w in weights.T]
            )
        point_count, sources = self.inner.shape[0], self.points[columns]
        c = np.column_stack(
            [np.bincount(sources, weights * w, point_count) for w in self.W[columns].T]
        )
        support = permute_summation_order(find_nonzero_rows(c))
        targets, indices = find_used_columns(self.points[rows], point_count)
        c = c[support, 0] if c.shape[1] == 1 else c[support]
        product = self.inner.multiply_block(targets, support, c, dtype)
        product = product.reshape(targets.size, self.W.shape[1])
        return np.einsum("ij,ij->i", product[indices], self.W[rows])

    def make_product(self, rows: Array, dtype: DTypeLike) -> Callable[[Array], Array]:
        points, indices = find_used_columns(self.points[rows], self.inner.shape[0])
        output_count, shape = self.W.shape[1], (rows.size, points.size * self.W.shape[1])
        entries = (output_count * indices[:, None] + np.arange(output_count)).ravel()
        starts = output_count * np.arange(rows.size + 1)
        gather = sp.csr_array((self.W[rows].ravel(), entries, starts), shape)
        scatter, multiply = gather.T, self.inner.make_product(points, dtype)
        output_shape = (output_count,) if output_count > 1 else ()
        return lambda x: gather @ multiply((scatter @ x).reshape(-1, *output_shape)).ravel()


class SumOperator(KernelOperator):
    """The sum of `scales[m] * addends[m]`."""

    def __init__(self, addends: Sequence[KernelOperator], scales: Sequence[float]) -> None:
        self.addends, self.shape = list(zip(addends, scales, strict=True)), addends[0].shape
        self.entry_error = max(addend.entry_error for addend in addends)
        self.entry_cost = sum(addend.entry_cost for addend in addends)

    def compute_block(
        self, rows: Index, columns: Index, dtype: DTypeLike = np.float64, out: Array | None = None
    ) -> Array:
        rows, columns, block = self._allocate_block(rows, columns, dtype, out)
        for part in make_slices(rows.size, _TILE_ROWS):
            total = block[part, : columns.size]
            total[:] = 0.0
            for addend, scale in self.addends:
                tile = addend.compute_block(rows[part], columns, dtype)
                tile *= scale
                total += tile
        return block

    def multiply_block(
        self, rows: Index, columns: Index, weights: Array, dtype: DTypeLike = np.float64
    ) -> Array:
        first, *others = (
            addend.multiply_block(rows, columns, scale * weights, dtype)
            for addend, scale in self.addends
        )
        return sum(others, first)


class BlockDiagonalOperator(KernelOperator):
    """The `blocks` along a diagonal. Within a block, rows are ordered by output, then by point."""

    def __init__(self, blocks: Sequence[DiagonalBlock]) -> None:
        self.blocks = blocks
        self.spans = make_consecutive_slices(block.size for block in blocks)
        self.shape = (self.spans[-1].stop,) * 2
        operators = list(dict.fromkeys(block.operator for block in blocks))
        self.entry_error = max(operator.entry_error for operator in operators)
        self.entry_cost = max(operator.entry_cost for operator in operators)
        self.cache_bytes = sum(operator.cache_bytes for operator in operators)

    @cached_property
    def diagonal(self) -> Array:
        return np.concatenate(
            [np.tile(b.scale * b.operator.diagonal, b.output_count) for b in self.blocks]
        )

    @cached_property
    def features(self) -> Matrix | None:  # type: ignore[override]
        factors = [block.operator.features for block in self.blocks]
        return None if any(F is None for F in factors) else self.stack_factors(factors)

    def stack_factors(self, factors: Sequence[Matrix]) -> sp.csr_array:
        """A factor of the whole matrix, from one of each block's K."""
        parts = [
            sp.csr_array(F) * block.scale**0.5
            for F, block in zip(factors, self.blocks, strict=True)
            for _ in range(block.output_count)
        ]
        return sp.csr_array(sp.block_diag(parts, format="csr"))

    def compute_block(
        self, rows: Index, columns: Index, dtype: DTypeLike = np.float64, out: Array | None = None
    ) -> Array:
        rows, columns, result = self._allocate_block(rows, columns, dtype, out)
        result[:, : columns.size] = 0.0
        for block, span in zip(self.blocks, self.spans, strict=True):
            left, right = (
                np.flatnonzero((span.start <= k) & (k < span.stop)) for k in (rows, columns)
            )
            if left.size and right.size:
                point_count = block.operator.shape[0]
                left_outputs, left_points = np.divmod(rows[left] - span.start, point_count)
                right_outputs, right_points = np.divmod(columns[right] - span.start, point_count)
                tile = block.operator.compute_block(left_points, right_points, dtype)
                tile *= block.scale * (left_outputs[:, None] == right_outputs)
                result[np.ix_(left, right)] = tile
        return result

    def multiply_block(
        self, rows: Index, columns: Index, weights: Array, dtype: DTypeLike = np.float64
    ) -> Array:
        c, is_requested = (
            np.zeros((self.shape[1], *weights.shape[1:])),
            np.zeros(self.shape[0], bool),
        )
        c[columns], is_requested[rows] = weights, True
        product = np.zeros_like(c)
        for block, span, own in self._split_coefficients(c):
            targets = np.flatnonzero(is_requested[span].reshape(block.output_count, -1).any(axis=0))
            support, values = permute_summation_order(find_nonzero_rows(own)), np.zeros_like(own)
            if targets.size and support.size:
                values[targets] = block.operator.multiply_block(
                    targets, support, own[support], dtype
                )
            product[span] = values.reshape(c[span].shape, order="F")
        return product[rows]

    def estimate_product_error(self, c: Array) -> Array:
        return np.concatenate(
            [block.operator.estimate_product_error(x) for block, x in self._split_by_output(c)]
        )

    def compute_quadratic_form(self, c: Array, Kc: Array | None = None) -> tuple[float, float]:
        Kc = self.multiply_coefficients(c, ALL) if Kc is None else Kc
        total = np.zeros(2)
        for block, span in zip(self.blocks, self.spans, strict=True):
            outputs, products = (x[span].reshape(block.output_count, -1) for x in (c, Kc))
            for x, product in zip(outputs, products, strict=True):
                form = block.operator.compute_quadratic_form(block.scale * x, product)
                total += np.divide(form, block.scale)
        return float(total[0]), float(total[1])

    def merge_duplicates(self, c: Array) -> Array:
        return np.concatenate(
            [
                block.operator.merge_duplicates(x)
                for block, span in zip(self.blocks, self.spans, strict=True)
                for x in c[span].reshape(block.output_count, -1)
            ]
        )

    def _split_coefficients(self, c: Array) -> Iterator[tuple[DiagonalBlock, slice, Array]]:
        """Each block's part of c, times its scale, with one row per point."""
        for block, span in zip(self.blocks, self.spans, strict=True):
            own = block.scale * c[span].reshape(block.operator.shape[0], -1, order="F")
            yield block, span, own[:, 0] if own.shape[1] == 1 else own

    def _split_by_output(self, c: Array) -> Iterator[tuple[DiagonalBlock, Array]]:
        for block, _, own in self._split_coefficients(c):
            yield from ((block, x) for x in own.reshape(len(own), -1).T)


def make_row_operator(operator: KernelOperator, A: sp.csr_array | None) -> KernelOperator:
    """A K A' for K = `operator`, as a sum over K's diagonal blocks. None stands for A = I."""
    if isinstance(operator, SeparableOperator) and A is not None and np.diff(A.indptr).all():
        entry_points = operator.points[A.indices]
        points = entry_points[A.indptr[:-1]]
        if np.array_equal(np.repeat(points, np.diff(A.indptr)), entry_points):
            return SeparableOperator(operator.inner, points, A @ operator.W)
    if not isinstance(operator, BlockDiagonalOperator):
        if A is None or is_selection(A):
            return operator if A is None else CongruenceOperator(operator, A)
        return _map_block(DiagonalBlock(operator, 1, 1.0), A)
    A = sp.eye_array(operator.shape[0], format="csr") if A is None else A
    addends = [
        _map_block(block, A[:, span])
        for block, span in zip(operator.blocks, operator.spans, strict=True)
    ]
    scales = [block.scale for block in operator.blocks]
    return addends[0] if scales == [1.0] else SumOperator(addends, scales)


def _map_block(block: DiagonalBlock, A: sp.csr_array) -> KernelOperator:
    """A (I x K) A', without the block's scale."""
    inner, row_count = block.operator, A.shape[0]
    if (
        is_selection(A)
        and block.output_count == 1
        and np.array_equal(A.indices, np.arange(block.size))
    ):
        return inner
    rows = np.repeat(np.arange(row_count), np.diff(A.indptr))
    outputs, entry_points = np.divmod(A.indices.astype(np.intp), inner.shape[0])
    points, W = np.zeros(row_count, np.intp), np.zeros((row_count, block.output_count))
    points[rows] = entry_points
    if np.array_equal(points[rows], entry_points):
        np.add.at(W, (rows, outputs), A.data)
        return SeparableOperator(inner, points, W)
    if block.output_count > 1:
        inner = BlockDiagonalOperator([block._replace(scale=1.0)])
    return CongruenceOperator(inner, A)
