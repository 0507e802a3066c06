"""Symmetric block-diagonal matrices: the curvature of a sum of elementwise and row-wise terms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import EPS, Array

_EIGENVALUE_ERROR = 8 * EPS  # relative to a block's norm, per entry of the block


class RankTwoBlocks(NamedTuple):
    """added added' - subtracted subtracted' for each column, on the entries from `start` on."""

    start: int
    added: Array
    subtracted: Array

    @property
    def entries(self) -> slice:
        return slice(self.start, self.start + self.added.size)


class Eigenbasis(NamedTuple):
    """The eigenvalues, and the eigenvectors as the rows of a matrix; None for the identity."""

    values: Array
    vectors: sp.csr_array | None

    def rotate(self, x: Array) -> Array:
        return x if self.vectors is None else self.vectors @ x

    def rotate_back(self, x: Array) -> Array:
        return x if self.vectors is None else self.vectors.T @ x


class BlockDiagonal(NamedTuple):
    """The positive semidefinite sum of diag(diagonal) and `blocks`."""

    diagonal: Array
    blocks: tuple[RankTwoBlocks, ...] = ()

    @staticmethod
    def concatenate(parts: Sequence[BlockDiagonal]) -> BlockDiagonal:
        starts = np.cumsum([0, *(part.diagonal.size for part in parts)])
        blocks = tuple(
            block._replace(start=int(start) + block.start)
            for part, start in zip(parts, starts, strict=False)
            for block in part.blocks
        )
        return BlockDiagonal(np.concatenate([part.diagonal for part in parts]), blocks)

    def multiply(self, x: Array) -> Array:
        """The product with a vector or a matrix."""
        product = (x.T * self.diagonal).T
        for block in self.blocks:
            groups = x[block.entries].reshape(*block.added.shape, *x.shape[1:])
            for sign, vectors in ((1.0, block.added), (-1.0, block.subtracted)):
                if vectors.any():
                    sums = sign * np.einsum("ij,ij...->j...", vectors, groups)
                    update = np.einsum("ij,j...->ij...", vectors, sums)
                    product[block.entries] += update.reshape(block.added.size, *x.shape[1:])
        return product

    def bound_diagonal(self) -> Array:
        """An upper bound on the diagonal entries, which is 0 only where they are."""
        bound = self.diagonal.copy() if self.blocks else self.diagonal
        for block in self.blocks:
            bound[block.entries] += block.added.ravel() ** 2
        return bound

    def compute_eigenbasis(self) -> Eigenbasis:
        if not self.blocks:
            return Eigenbasis(self.diagonal, None)
        values, bound, size = self.diagonal.copy(), self.bound_diagonal(), self.diagonal.size
        is_diagonal, rows, columns, entries = np.ones(size, dtype=bool), [], [], []
        for start, added, subtracted in self.blocks:
            width, group_count = added.shape
            groups = np.flatnonzero(added.any(axis=0) | subtracted.any(axis=0))
            indices = start + groups[:, None] + group_count * np.arange(width)
            u, v = added.T[groups, :, None], subtracted.T[groups, :, None]
            matrices = u * u.mT - v * v.mT
            # A negative entry separates each uncurved coordinate from the block's null space, so
            # that the eigenvectors stay sparse.
            is_curved, norms = bound[indices] > 0, bound[indices].max(axis=1, keepdims=True)
            diagonals = np.where(is_curved, values[indices], -norms * np.arange(1, width + 1))
            matrices[:, np.arange(width), np.arange(width)] += diagonals
            eigenvalues, vectors = np.linalg.eigh(np.nan_to_num(matrices))
            vectors[np.abs(vectors) < _EIGENVALUE_ERROR] = 0.0
            is_positive = eigenvalues > width * _EIGENVALUE_ERROR * norms
            values[indices], is_diagonal[indices] = np.where(is_positive, eigenvalues, 0.0), False
            group, entry, vector = np.nonzero(vectors)
            rows.append(indices[group, vector])
            columns.append(indices[group, entry])
            entries.append(vectors[group, entry, vector])
        rest = np.flatnonzero(is_diagonal)
        coordinates = np.concatenate([rest, *rows]), np.concatenate([rest, *columns])
        data = np.concatenate([np.ones(rest.size), *entries])
        return Eigenbasis(values, sp.csr_array((data, coordinates), shape=(size, size)))
