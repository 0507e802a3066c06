"""cvxpy's cones as numerical sets, each with its polar cone."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import cvxpy as cp
import numpy as np
from scipy.special import rel_entr

from cvxkernel._arrays import EPS, Array, Matrix, flatten_column_major
from cvxkernel.errors import ModelError
from cvxkernel.functions.sets import (
    SMALL_EIGENVALUE,
    ConvexSet,
    Linearization,
    compute_eigenspace_normals,
    compute_norms,
    stack_normals,
)


@dataclass(frozen=True, eq=False)
class ConeSet(ConvexSet):
    """One cone for each row k of `indices`, on the entries signs * v[indices[k]]."""

    size: int
    indices: Array
    signs: Array | float

    @abstractmethod
    def project_blocks(self, blocks: Array) -> Array: ...

    @abstractmethod
    def linearize_blocks(self, blocks: Array) -> tuple[Array, Array, Array, Array]:
        """The radii, and for each inequality its cone's number, its normal and its slack."""

    @property
    @abstractmethod
    def polar(self) -> ConeSet:
        """{p : p'v <= 0 for all v in the cone}, the domain of the indicator's conjugate."""

    @property
    @abstractmethod
    def interior_block(self) -> Array: ...

    def _scatter(self, blocks: Array) -> Array:
        result = np.empty(self.size, np.asarray(blocks).dtype)
        result[self.indices] = blocks
        return result

    @property
    def groups(self) -> Array:
        """The number of the cone that each entry belongs to."""
        return self._scatter(np.arange(len(self.indices))[:, None])

    @property
    def interior_direction(self) -> Array:
        """A vector in the interior, with entries of at most 1."""
        return self._scatter(self.signs * self.interior_block)

    def compute_entry_scales(self, magnitudes: Array) -> Array:
        """The scale on which a move of each entry is judged, given the entries' magnitudes."""
        return magnitudes

    @np.errstate(all="ignore")
    def project(self, v: Array) -> Array:
        return self._scatter(self.signs * self.project_blocks(self.signs * v[self.indices]))

    @np.errstate(all="ignore")
    def linearize(self, v: Array) -> Linearization:
        radii, cones, normals, slacks = self.linearize_blocks(self.signs * v[self.indices])
        normals = self.signs * np.where(np.isfinite(normals), normals, 0.0)
        return Linearization(
            self._scatter(radii),
            stack_normals(self.indices[cones], normals, self.size),
            np.maximum(slacks, 0.0),
        )


def _select_nearest(blocks: Array, candidates: list[Array]) -> Array:
    distances = np.nan_to_num(np.abs(np.array(candidates) - blocks).max(axis=2), nan=np.inf)
    return np.array(candidates)[distances.argmin(axis=0), np.arange(len(blocks))]


@dataclass(frozen=True, eq=False)
class PowerCone(ConeSet):
    """factor * prod(bases^exponents) >= |tail|, where a block is its bases and then its tail.

    The second-order cone has one base, and the rotated one two with the exponent 1/2.
    """

    exponents: Array
    factor: Array | float = 1.0

    def _measure(self, blocks: Array) -> tuple[Array, Array, Array, Array]:
        """The bases, the tail, the bound on the tail's norm, and that norm."""
        bases, tail = np.hsplit(blocks, [self.exponents.shape[1]])
        bases = np.maximum(bases, 0.0)
        bound = self.factor * np.prod(bases**self.exponents, axis=1)
        return bases, tail, bound, compute_norms(tail, 2)

    def project_blocks(self, blocks: Array) -> Array:
        bases, tail, bound, norm = self._measure(blocks)
        candidates = [np.hstack([bases, tail * np.where(norm > bound, bound / norm, 1.0)[:, None]])]
        for k in range(bases.shape[1]):
            others = np.prod(np.delete(bases**self.exponents, k, axis=1), axis=1)
            raised = np.hstack([bases, tail])
            needed = (norm / (self.factor * others)) ** (1 / self.exponents[:, k])
            # A base of exactly 0 marks a face of the cone, which the projection stays on.
            raised[:, k] = np.where(
                (norm > bound) & (blocks[:, k] != 0) & (needed > 0), needed, np.nan
            )
            candidates.append(raised)
        return _select_nearest(blocks, candidates)

    def linearize_blocks(self, blocks: Array) -> tuple[Array, Array, Array, Array]:
        bases, tail, bound, norm = self._measure(blocks)
        radii = np.hstack([bases, np.broadcast_to(bound[:, None], tail.shape)])
        normals = np.hstack([self.exponents * bound[:, None] / bases, -tail / norm[:, None]])
        return radii, np.arange(len(blocks)), normals, bound - norm

    @property
    def polar(self) -> ConeSet:
        factor = 1 / (self.factor * np.prod(self.exponents**self.exponents, axis=1))
        return replace(self, signs=-self.signs, factor=factor)

    @property
    def interior_block(self) -> Array:
        return 1.0 * (np.arange(self.indices.shape[1]) < self.exponents.shape[1])


@dataclass(frozen=True, eq=False)
class ExponentialCone(ConeSet):
    """y exp(x / y - shift) <= z for a block (x, y, z). The shift is 1 in the polar cone."""

    shift: float = 0.0

    def _compute_largest_x(self, y: Array, z: Array) -> Array:
        return self.shift * y - rel_entr(y, z)

    def project_blocks(self, blocks: Array) -> Array:
        x, (y, z) = blocks[:, 0], np.maximum(blocks[:, 1:].T, 0.0)
        lowered = np.minimum(x, self._compute_largest_x(y, z))
        raised = np.where((y > 0) & (blocks[:, 2] != 0), y * np.exp(x / y - self.shift), np.nan)
        candidates = [
            (np.minimum(x, 0.0), 0 * y, z),
            (lowered, y, z),
            (x, y, np.maximum(raised, np.maximum(z, np.finfo(float).tiny))),
        ]
        return _select_nearest(blocks, [np.column_stack(parts) for parts in candidates])

    def linearize_blocks(self, blocks: Array) -> tuple[Array, Array, Array, Array]:
        x, y, z = blocks.T
        radii = np.column_stack([np.full(x.size, np.inf), y, z])
        normals = np.column_stack([-np.ones(x.size), np.log(z / y) + self.shift - 1, y / z])
        return radii, np.arange(x.size), normals, self._compute_largest_x(y, z) - x

    @property
    def polar(self) -> ConeSet:
        order = [1, 0, 2]
        signs = np.broadcast_to(self.signs, 3)[order] * np.array([1.0, 1.0, -1.0])
        return ExponentialCone(self.size, self.indices[:, order], signs, 1 - self.shift)

    @property
    def interior_block(self) -> Array:
        return np.array([-1.0, 1.0, 1.0])


@dataclass(frozen=True, eq=False)
class SemidefiniteCone(ConeSet):
    """The symmetric part of each block is positive semidefinite. In the polar cone it is all.

    Eigenvalues are those of the block scaled to a unit diagonal, so that a small diagonal entry is
    judged on its own scale.
    """

    order: int
    is_symmetric: bool = False

    def _decompose(self, blocks: Array) -> tuple[Array, Array, Array, Array]:
        """The symmetric parts, their row scales, and the scaled eigenvalues and eigenvectors."""
        matrices = blocks.reshape(-1, self.order, self.order)
        symmetric = 0.5 * (matrices + matrices.mT)
        diagonal, magnitudes = np.linalg.diagonal(symmetric), np.abs(symmetric)
        # A diagonal entry of exactly 0 marks a face of the cone, on which its row is 0.
        is_used = diagonal != 0
        needed = np.nan_to_num(magnitudes**2 / np.maximum(diagonal[:, None], magnitudes))
        scales = np.sqrt((needed * is_used[:, None]).max(axis=2)) * is_used
        scaled = symmetric / scales[:, None] / scales[:, :, None]
        return symmetric, scales, *np.linalg.eigh(np.where(np.isfinite(scaled), scaled, 0.0))

    def project_blocks(self, blocks: Array) -> Array:
        # A long move leaves a rounding error that is large on the scale of its result.
        moved = self._lift_eigenvalues(blocks)
        return moved if np.array_equal(moved, blocks) else self._lift_eigenvalues(moved)

    def compute_entry_scales(self, magnitudes: Array) -> Array:
        roots = np.sqrt(magnitudes[self.indices[:, :: self.order + 1]])
        products = (roots[:, None] * roots[:, :, None]).reshape(self.indices.shape)
        return np.maximum(magnitudes, self._scatter(products))

    def _lift_eigenvalues(self, blocks: Array) -> Array:
        symmetric, scales, values, vectors = self._decompose(blocks)
        is_outside = values[:, :1] < -4 * EPS * values[:, -1:]
        lift = scales[:, :, None] * vectors * np.sqrt(is_outside * np.maximum(-values, 0))[:, None]
        is_kept = (scales > 0)[:, None] & (scales > 0)[:, :, None]
        change = np.where(is_kept, lift @ lift.mT, -symmetric).reshape(blocks.shape)
        return (symmetric.reshape(blocks.shape) if self.is_symmetric else blocks) + change

    def linearize_blocks(self, blocks: Array) -> tuple[Array, Array, Array, Array]:
        _, scales, values, vectors = self._decompose(blocks)
        vectors = np.where(scales[:, :, None] > 0, vectors / scales[:, :, None], 0.0)
        parts = [
            compute_eigenspace_normals(basis, basis, np.maximum(own[own < SMALL_EIGENVALUE], 0.0))
            for basis, own in zip(vectors, values, strict=True)
        ]
        normals, slacks = zip(*parts, strict=True)
        cones = np.repeat(np.arange(len(blocks)), list(map(len, slacks)))
        radii = (scales[:, None] * scales[:, :, None]).reshape(blocks.shape)
        return radii, cones, np.vstack(normals), np.concatenate(slacks)

    @property
    def equations(self) -> tuple[Matrix, Array]:
        if not self.is_symmetric:
            return super().equations
        matrices = self.indices.reshape(-1, self.order, self.order)
        i, j = np.triu_indices(self.order, 1)
        pairs = np.column_stack([matrices[:, i, j].ravel(), matrices[:, j, i].ravel()])
        signs = np.broadcast_to([1.0, -1.0], pairs.shape)
        return stack_normals(pairs, signs, self.size), np.zeros(len(pairs))

    @property
    def polar(self) -> ConeSet:
        return replace(self, signs=-self.signs, is_symmetric=not self.is_symmetric)

    @property
    def interior_block(self) -> Array:
        return np.eye(self.order).ravel()


def _arrange_by_cone(array: Array, constraint: Any) -> Array:
    """A vector or matrix argument with one row for each cone."""
    if np.ndim(array) < 2:
        return np.reshape(array, (1, -1))
    moved = np.moveaxis(array, constraint.axis, -1)
    return moved.reshape(-1, moved.shape[-1], order="F")


def make_cone_set(constraint: Any) -> ConeSet:
    """The set of a cone constraint's arguments, each flattened, one after the other."""
    ends = np.cumsum([arg.size for arg in constraint.args])
    size, indices = (
        int(ends[-1]),
        [
            np.arange(end - arg.size, end).reshape(arg.shape, order="F")
            for arg, end in zip(constraint.args, ends, strict=True)
        ],
    )
    columns = [index.ravel(order="F") for index in indices]
    if isinstance(constraint, cp.PSD):
        order = indices[0].shape[-1]
        return SemidefiniteCone(size, indices[0].reshape(-1, order**2), 1.0, order)
    if isinstance(constraint, cp.ExpCone):
        return ExponentialCone(size, np.column_stack(columns), 1.0)
    if isinstance(constraint, cp.PowCone3D):
        alpha = np.broadcast_to(flatten_column_major(constraint.alpha.value), columns[0].size)
        return PowerCone(size, np.column_stack(columns), 1.0, np.column_stack([alpha, 1 - alpha]))
    if isinstance(constraint, cp.PowConeND):
        bases, alpha = (
            _arrange_by_cone(x, constraint) for x in (indices[0], constraint.alpha.value)
        )
        return PowerCone(size, np.column_stack([bases, columns[1]]), 1.0, alpha)
    if isinstance(constraint, cp.SOC | cp.RSOC):
        base_count = len(columns) - 1
        blocks = np.column_stack([*columns[:-1], _arrange_by_cone(indices[-1], constraint)])
        exponents = np.full((len(blocks), base_count), 1 / base_count)
        return PowerCone(size, blocks, 1.0, exponents, np.sqrt(base_count))
    raise ModelError(f"Constraints of the kind {type(constraint).__name__} are not supported.")
