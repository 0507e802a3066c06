"""Convex sets that a vector can be moved into: the domains of terms and of their conjugates."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import Array, Matrix

# An eigenvalue above this share of the largest is far from 0 compared with a solver's error.
SMALL_EIGENVALUE = 1e-3


class Linearization(NamedTuple):
    """A step d stays in the set, to first order, if |d| < radii and |normals @ d| < slacks."""

    radii: Array
    normals: Matrix
    slacks: Array


class ConvexSet(ABC):
    """A closed convex set of vectors with `size` entries."""

    size: int

    @abstractmethod
    def project(self, v: Array) -> Array:
        """v if it satisfies the set's inequalities; otherwise a nearby vector that does."""

    @abstractmethod
    def linearize(self, v: Array) -> Linearization:
        """The set's inequalities around a vector that satisfies them."""

    @property
    def equations(self) -> tuple[Matrix, Array]:
        """(E, e) such that the members also satisfy E v + e = 0."""
        return sp.csr_array((0, self.size)), np.zeros(0)


def stack_normals(indices: Array, values: Array, size: int) -> Matrix:
    """The matrix whose row k has values[k] at indices[k]."""
    starts = np.arange(len(indices) + 1) * indices.shape[1]
    return sp.csr_array((values.ravel(), indices.ravel(), starts), (len(indices), size))


@dataclass(frozen=True, eq=False)
class Box(ConvexSet):
    """lower <= v <= upper."""

    size: int
    lower: Array | float = -np.inf
    upper: Array | float = np.inf

    def project(self, v: Array) -> Array:
        return np.clip(v, self.lower, self.upper)

    def linearize(self, v: Array) -> Linearization:
        radii = np.maximum(np.minimum(v - self.lower, self.upper - v), 0.0)
        return Linearization(radii, sp.csr_array((0, self.size)), np.zeros(0))


@dataclass(frozen=True, eq=False, kw_only=True)
class Simplex(Box):
    """The part of a box in which v[indices[k]] sums to totals[k]."""

    indices: Array
    totals: Array

    @property
    def equations(self) -> tuple[Matrix, Array]:
        return stack_normals(self.indices, np.ones(self.indices.shape), self.size), -self.totals


def _compute_shrinkage(norms: Array, radii: Array) -> Array:
    return np.divide(radii, norms, out=np.ones(np.shape(norms)), where=norms > radii)


def compute_norms(rows: Array, order: float) -> Array:
    """The norm of each row, without overflow or underflow in the powers."""
    largest = np.abs(rows).max(axis=1, initial=0.0)
    return largest * np.linalg.norm(rows / np.where(largest > 0, largest, 1.0)[:, None], order, 1)


@dataclass(frozen=True, eq=False)
class NormBall(ConvexSet):
    """|v[indices[k]]| <= radii[k], in the vector norm of the given order."""

    size: int
    indices: Array
    radii: Array
    order: float

    def project(self, v: Array) -> Array:
        rows, result = v[self.indices], np.empty(self.size)
        factors = _compute_shrinkage(compute_norms(rows, self.order), self.radii)
        result[self.indices] = rows * factors[:, None]
        return result

    def linearize(self, v: Array) -> Linearization:
        rows, radii = v[self.indices], np.empty(self.size)
        norms = compute_norms(rows, self.order)
        slacks = np.maximum(self.radii - norms, 0.0)
        unit_rows = np.abs(rows) / np.where(norms > 0, norms, 1.0)[:, None]
        gradients = np.sign(rows) * unit_rows ** (self.order - 1)
        # Below order 2 the gradient changes abruptly where an entry crosses 0.
        extent = np.abs(rows) if self.order < 2 else norms[:, None]
        radii[self.indices] = extent + slacks[:, None]
        return Linearization(radii, stack_normals(self.indices, gradients, self.size), slacks)


def compute_bilinear_normals(left: Array, right: Array, pairs: tuple[Array, Array]) -> Array:
    """The gradient of left[:, i]' M right[:, j] in the entries of M, for each pair (i, j)."""
    products = np.einsum("ak,bk->kba", left[:, pairs[0]], right[:, pairs[1]])
    return products.reshape(len(products), len(left) * len(right))


def compute_eigenspace_normals(left: Array, right: Array, slacks: Array) -> tuple[Array, Array]:
    """Normals and slacks that keep diag(slacks) + sym(left' M right) positive semidefinite."""
    i, j = np.triu_indices(slacks.size)
    normals = sum(compute_bilinear_normals(left, right, pair) for pair in ((i, j), (j, i)))
    return 0.5 * np.asarray(normals), np.sqrt(slacks[i]) * np.sqrt(slacks[j])


@dataclass(frozen=True, eq=False)
class MatrixNormBall(ConvexSet):
    """The singular values of v as a matrix have at most `radius` as their maximum, or their sum."""

    size: int
    shape: tuple[int, ...]
    radius: float
    is_nuclear: bool

    def project(self, v: Array) -> Array:
        norm = np.linalg.norm(v.reshape(self.shape, order="F"), "nuc" if self.is_nuclear else 2)
        return v * _compute_shrinkage(np.asarray(norm), np.asarray(self.radius))

    def linearize(self, v: Array) -> Linearization:
        left, values, right = np.linalg.svd(v.reshape(self.shape, order="F"))
        right, radii = right.T, np.full(self.size, self.radius)
        if not self.is_nuclear:
            slacks = np.maximum(self.radius - values, 0.0)
            slacks = slacks[slacks <= SMALL_EIGENVALUE * self.radius]
            normals, slacks = compute_eigenspace_normals(left, right, slacks)
            return Linearization(radii, sp.csr_array(normals), slacks)
        rank = int(np.sum(values > SMALL_EIGENVALUE * self.radius))
        slack = max(self.radius - values.sum(), 0.0)
        gradient = (left[:, :rank] @ right[:, :rank].T).ravel(order="F")
        i, j = np.mgrid[rank : self.shape[0], rank : self.shape[1]].reshape(2, -1)
        normals = np.vstack([gradient, compute_bilinear_normals(left, right, (i, j))])
        return Linearization(radii, sp.csr_array(normals), np.full(len(normals), slack))


@dataclass(frozen=True, eq=False)
class ProductSet(ConvexSet):
    """Consecutive parts of v lie in the given sets."""

    parts: Sequence[ConvexSet]

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        return sum(part.size for part in self.parts)

    @staticmethod
    def join(parts: Sequence[ConvexSet]) -> ProductSet:
        """The product, with each run of boxes as one box: a model may have thousands of them."""
        joined: list[ConvexSet] = []
        for is_box, run in groupby(parts, lambda part: type(part) is Box):
            boxes: list[Any] = list(run)
            if is_box:
                ends = [
                    [np.broadcast_to(end, box.size) for end in (box.lower, box.upper)]
                    for box in boxes
                ]
                boxes = [Box(sum(box.size for box in boxes), *np.hstack(ends))]
            joined += boxes
        return ProductSet(joined)

    def split(self, v: Array) -> list[tuple[ConvexSet, Array]]:
        ends = np.cumsum([part.size for part in self.parts], dtype=int)
        return list(zip(self.parts, np.split(v, ends), strict=False))

    def project(self, v: Array) -> Array:
        return np.concatenate([[], *(part.project(own) for part, own in self.split(v))])

    def linearize(self, v: Array) -> Linearization:
        radii, normals, slacks = zip(*(s.linearize(own) for s, own in self.split(v)), strict=True)
        return Linearization(
            np.concatenate(radii), sp.block_diag(normals, "csr"), np.concatenate(slacks)
        )

    @cached_property
    def equations(self) -> tuple[Matrix, Array]:
        if not self.parts:
            return super().equations
        matrices, offsets = zip(*(part.equations for part in self.parts), strict=True)
        return sp.block_diag(matrices, "csr"), np.concatenate(offsets)
