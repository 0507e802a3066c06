"""Preconditioners for Q + diag(ridge), from a low-rank factor of the kernel."""

from collections.abc import Callable
from itertools import combinations_with_replacement

import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import Array
from cvxkernel._threads import map_in_threads
from cvxkernel.operators.base import KernelOperator
from cvxkernel.operators.composite import SeparableOperator, make_row_operator
from cvxkernel.operators.factors import compute_randomly_pivoted_cholesky
from cvxkernel.operators.weighted_gram import compute_weighted_gram
from cvxkernel.solvers.newton.linear_algebra import factorize_cholesky

Preconditioner = Callable[[Array], Array]
_MIN_RESIDUAL_DIAGONAL = 1e-5  # relative; covers the rounding of the float32 sketch
_MAX_FLOAT32_CONDITION = 1e5  # beyond it, Woodbury's identity cancels in float32


def get_output_count(operator: KernelOperator) -> int:
    """The number of outputs that share each entry of the kernel."""
    return operator.W.shape[1] if isinstance(operator, SeparableOperator) else 1


class Sketch:
    """Q as F F' plus a diagonal. With several outputs, F is the factor of their common K."""

    def __init__(self, operator: KernelOperator, diagonal: Array, rank: int) -> None:
        self.operator, self.output_count = operator, get_output_count(operator)
        if self.output_count > 1 and isinstance(operator, SeparableOperator):
            operator = operator.inner
            diagonal = operator.diagonal
        rank = max(rank // self.output_count, 1)
        self.F = F = compute_randomly_pivoted_cholesky(operator, diagonal, rank, 0, np.float32).F
        self.diagonal = diagonal
        self.residual_diagonal = np.maximum(
            diagonal - np.einsum("ij,ij->i", F, F), _MIN_RESIDUAL_DIAGONAL * diagonal
        )

    def build_preconditioner(
        self, rows: Array, ridge: Array, rotation: sp.csr_array | None
    ) -> Preconditioner:
        """The inverse of the sketch plus diag(ridge) on `rows`, by Woodbury's identity."""
        if self.output_count > 1:
            rotated = make_row_operator(self.operator, rotation)
            if isinstance(rotated, SeparableOperator):
                return self._invert_separable(rotated.points[rows], rotated.W[rows], ridge)
        F, diagonals = self.F, np.column_stack([self.diagonal, self.residual_diagonal])
        if self.output_count > 1 and isinstance(self.operator, SeparableOperator):
            points, W = self.operator.points, self.operator.W
            F = (W[:, :, None].astype(F.dtype) * F[points, None, :]).reshape(len(W), -1)
            diagonals = diagonals[points] * (W**2).sum(axis=1, keepdims=True)
        if rotation is not None:
            directions = rotation[rows]
            F, diagonals = directions.astype(F.dtype) @ F, directions.power(2) @ diagonals
        elif rows.size < len(F):
            F, diagonals = F[rows], diagonals[rows]
        weights = 1 / (ridge + diagonals[:, 1])
        F = F if weights @ diagonals[:, 0] < _MAX_FLOAT32_CONDITION else F.astype(float)
        inner = compute_weighted_gram([F], weights.astype(F.dtype))
        return _apply_woodbury(
            weights, inner, lambda x: x.astype(F.dtype) @ F, lambda y: F @ y.astype(F.dtype)
        )

    def _invert_separable(self, points: Array, W: Array, ridge: Array) -> Preconditioner:
        """Row r of the factor is kron(W[r], F[points[r]]), which is never formed."""
        squared_norms, count = (W**2).sum(axis=1), self.output_count
        weights = 1 / (ridge + squared_norms * self.residual_diagonal[points])
        condition = weights @ (squared_norms * self.diagonal[points])
        used, indices = np.unique(points, return_inverse=True)
        F = self.F[used].astype(np.float32 if condition < _MAX_FLOAT32_CONDITION else float)
        gather = sp.csr_array((np.ones(points.size), (indices, np.arange(points.size))))
        inner = np.empty((count, F.shape[1], count, F.shape[1]))

        def fill_block(pair: tuple[int, int]) -> None:
            j, k = pair
            couplings = (gather @ (weights * W[:, j] * W[:, k])).astype(F.dtype)
            # The difference of two symmetric products takes half the time of a general one.
            positive, negative = (
                F[mask] * np.sqrt(np.abs(couplings[mask]))[:, None]
                for mask in (couplings > 0, couplings < 0)
            )
            inner[j, :, k] = inner[k, :, j] = positive.T @ positive - negative.T @ negative

        map_in_threads(fill_block, list(combinations_with_replacement(range(count), 2)))

        def project(x: Array) -> Array:
            return ((gather @ (W * x[:, None])).astype(F.dtype).T @ F).ravel()

        def expand(y: Array) -> Array:
            return np.einsum("ij,ij->i", (F @ y.reshape(count, -1).T.astype(F.dtype))[indices], W)

        return _apply_woodbury(weights, inner.reshape(count * F.shape[1], -1), project, expand)


def _apply_woodbury(
    weights: Array, inner: Array, project: Preconditioner, expand: Preconditioner
) -> Preconditioner:
    """The inverse of diag(1 / weights) + F F', from F' diag(weights) F and products with F', F."""
    solve = factorize_cholesky(lambda: inner + np.eye(len(inner)))

    def precondition(residual: Array) -> Array:
        scale = np.abs(weights * residual).max() or 1.0  # keeps it within float32's range
        correction = expand(solve(project(weights * residual / scale))).astype(float)
        return weights * (residual - scale * correction)

    return precondition
