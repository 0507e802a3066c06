"""The matrices of an affine cvxpy expression."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import pairwise

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxkernel import _cvxpy
from cvxkernel._arrays import (
    Array,
    Matrix,
    RowData,
    collapse_constant_array,
    flatten_column_major,
    to_dense,
)
from cvxkernel.functions.atoms import LinearOperatorAtom, expand_to_columns
from cvxkernel.functions.expression_utils import expand_addends, get_constant_value

_MAX_SEQUENTIAL_ARGUMENTS = 8  # adding maps one by one takes quadratic time, so more are stacked

_REARRANGEMENTS = (
    _cvxpy.Index, _cvxpy.FancyIndex, _cvxpy.Promote, _cvxpy.Broadcast, _cvxpy.Hstack,
    _cvxpy.Vstack, _cvxpy.Concatenate, cp.reshape, cp.transpose,
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class AffineMap:
    """sum(matrix @ leaf) + offset, on entries in cvxpy's order.

    A leaf is a variable, or a `LinearOperatorAtom` applied to one. A matrix may be a number, which
    stands for that multiple of the identity.
    """

    blocks: dict[Hashable, tuple[cp.Expression, Matrix]]
    offset: Array

    @property
    def size(self) -> int:
        return self.offset.size

    def left_multiply(self, matrix: Matrix) -> AffineMap:
        """matrix @ self."""
        blocks = {
            key: (leaf, _multiply_block(matrix, block))
            for key, (leaf, block) in self.blocks.items()
        }
        offset = matrix @ self.offset if self.offset.any() else np.zeros(matrix.shape[0])
        return AffineMap(blocks, offset)

    def scale_rows(self, weight: RowData) -> AffineMap:
        """weight * self, row by row."""
        weight = collapse_constant_array(weight)
        if np.ndim(weight):
            return self.left_multiply(sp.diags_array(weight, format="csr"))
        if weight == 1:
            return self
        blocks = {key: (leaf, weight * block) for key, (leaf, block) in self.blocks.items()}
        return AffineMap(blocks, weight * self.offset)


def _multiply_block(matrix: Matrix, block: Matrix) -> Matrix:
    if np.isscalar(block):
        return matrix if block == 1 else block * matrix
    return matrix @ block


def materialize_block(block: Matrix, size: int) -> Matrix:
    """The block as a matrix."""
    return block * sp.eye_array(size, format="csr") if np.isscalar(block) else block


def get_leaf_key(leaf: cp.Expression) -> Hashable:
    return leaf.key if isinstance(leaf, LinearOperatorAtom) else leaf.id


def add_maps(maps: Iterable[AffineMap], offset: Array) -> AffineMap:
    """The sum of `offset` and the maps."""
    blocks: dict[Hashable, tuple[cp.Expression, Matrix]] = {}
    for affine_map in maps:
        offset = offset + affine_map.offset
        for key, (leaf, block) in affine_map.blocks.items():
            if key in blocks:
                previous_block = blocks[key][1]
                if np.isscalar(previous_block) != np.isscalar(block):
                    previous_block, block = (
                        materialize_block(previous_block, affine_map.size),
                        materialize_block(block, affine_map.size),
                    )
                block = previous_block + block
            blocks[key] = leaf, block
    return AffineMap(blocks, offset)


def linearize(expression: cp.Expression) -> AffineMap:
    """The matrices of an affine expression, at its Parameters' current values."""
    parts, constant = expand_addends(expression)
    return linearize_combination(parts, np.full(expression.size, constant))


def linearize_combination(
    parts: Iterable[tuple[RowData, cp.Expression]], offset: Array
) -> AffineMap:
    """The matrices of sum(weight * node) + offset."""
    return add_maps((_linearize_atom(node).scale_rows(weight) for weight, node in parts), offset)


def _linearize_atom(node: cp.Expression) -> AffineMap:
    leaf = node.args[0] if isinstance(node, LinearOperatorAtom) else node
    if isinstance(leaf, cp.Variable):
        return AffineMap({get_leaf_key(node): (node, 1.0)}, np.zeros(node.size))
    if isinstance(node, _cvxpy.Promote):
        return linearize(node.args[0]).left_multiply(np.ones((node.size, 1)))
    if len(node.args) > _MAX_SEQUENTIAL_ARGUMENTS and isinstance(node, _REARRANGEMENTS):
        return stack_maps([linearize(arg) for arg in node.args]).left_multiply(
            _build_selection_matrix(node)
        )
    pairs = zip(node.args, compute_jacobians(node), strict=True)
    maps = (linearize(arg).left_multiply(matrix) for arg, matrix in pairs if matrix is not None)
    return add_maps(maps, np.zeros(node.size))


def stack_maps(maps: list[AffineMap]) -> AffineMap:
    """The vertical concatenation of the maps, in time that is linear in their number."""
    offset = np.concatenate([affine_map.offset for affine_map in maps])
    triples_by_leaf: dict[Hashable, tuple[cp.Expression, list[tuple[Array, Array, Array]]]] = {}
    start = 0
    for affine_map in maps:
        for key, (leaf, block) in affine_map.blocks.items():
            if np.isscalar(block):
                rows = columns = np.arange(affine_map.size)
                data = np.full(affine_map.size, block)
            else:
                rows, columns, data = sp.find(block)
            triples_by_leaf.setdefault(key, (leaf, []))[1].append((data, rows + start, columns))
        start += affine_map.size
    blocks = {}
    for key, (leaf, triples) in triples_by_leaf.items():
        data, rows, columns = map(np.concatenate, zip(*triples, strict=True))
        blocks[key] = leaf, sp.coo_array((data, (rows, columns)), shape=(offset.size, leaf.size))
    return AffineMap(blocks, offset)


def compute_jacobians(node: cp.Expression) -> list[Matrix | None]:
    """The matrix by which each argument enters an affine atom; None for a constant factor."""
    if isinstance(node, LinearOperatorAtom):
        return [expand_to_columns(node.build_matrix(), node.args[0])]
    if isinstance(node, _REARRANGEMENTS):
        selection, ends = (
            _build_selection_matrix(node),
            np.cumsum([0] + [arg.size for arg in node.args]),
        )
        if len(node.args) == 1:
            return [selection]
        selection = selection.tocsc()
        return [selection[:, start:stop] for start, stop in pairwise(ends)]
    if isinstance(node, _cvxpy.Sum) and node.size == 1:
        return [np.ones((1, node.args[0].size))]
    if isinstance(node, _cvxpy.Sum) and node.args[0].ndim == 2 and node.axis in (0, 1):
        # cvxpy's own Jacobian takes quadratic time.
        entries = np.arange(node.args[0].size)
        targets = np.divmod(entries, node.args[0].shape[0])[node.axis]
        return [sp.csr_array((np.ones(entries.size), (targets, entries)))]
    if type(node) is _cvxpy.MatMul and max(arg.ndim for arg in node.args) <= 2:
        left, right = node.args
        if left.is_constant():
            return [None, expand_to_columns(_convert_to_matrix(left, (1, -1)), right)]
        matrix, rows = _convert_to_matrix(right, (-1, 1)).T, left.shape[0] if left.ndim == 2 else 1
        return [matrix if rows == 1 else sp.kron(matrix, sp.eye_array(rows), format="csr"), None]
    pairs = zip(node.args, _cvxpy.compute_local_jacobians(node), strict=True)
    return [None if arg.is_constant() else matrix for arg, matrix in pairs]


def _convert_to_matrix(constant: cp.Expression, vector_shape: tuple[int, int]) -> Matrix:
    value = get_constant_value(constant)
    if constant.ndim < 2:
        return np.reshape(to_dense(value), vector_shape).astype(float)
    return sp.csr_array(value, dtype=float) if sp.issparse(value) else np.asarray(value, float)


def compute_source_indices(node: cp.Expression) -> Array:
    """For each entry of a rearrangement, its index in the concatenated arguments."""
    ends = np.cumsum([arg.size for arg in node.args])
    indices = [
        np.arange(end - arg.size, end, dtype=float).reshape(arg.shape, order="F")
        for arg, end in zip(node.args, ends, strict=True)
    ]
    return flatten_column_major(node.numeric(indices)).astype(np.intp)


def _build_selection_matrix(node: cp.Expression) -> Matrix:
    shape = node.size, sum(arg.size for arg in node.args)
    return sp.csr_array(
        (np.ones(node.size), compute_source_indices(node), np.arange(node.size + 1)), shape
    )
