"""Factors K = F F', and the recovery of c from w = F'c."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike
from scipy.linalg import pinvh, solve_triangular
from scipy.linalg.lapack import dpstrf
from scipy.sparse.linalg import lsmr

from cvxkernel._arrays import EPS, Array, Matrix
from cvxkernel._threads import make_slices, map_in_threads
from cvxkernel.operators.base import KernelOperator
from cvxkernel.operators.weighted_gram import compute_weighted_gram

_PROPOSAL_COUNT = 160  # pivots proposed at once, so that their columns are a BLAS-3 product
_MAX_INVERTED_COLUMNS = 3000  # inverting F'F of this order takes seconds; beyond it, LSMR iterates
_TASK_ROWS = 2048  # amortises the start of a thread's task
_FLOAT64_RESIDUAL, _FLOAT32_RESIDUAL = 1e-12, 1e-5  # a smaller relative residual is rounding error


@dataclass(frozen=True, eq=False)
class Factor:
    """F, with the rows on which it is lower triangular if it came from a Cholesky factorisation."""

    F: Matrix
    pivots: Array | None = None

    def compute_coefficients(self, w: Array) -> Array:
        """A c with F'c = w, or else the least-squares solution."""
        if self.pivots is not None:
            c = np.zeros((self.F.shape[0], *w.shape[1:]))
            c[self.pivots] = solve_triangular(self.F[self.pivots], w, "T", True, check_finite=False)
            return c
        if sp.issparse(self.F) and self.F.shape[1] > _MAX_INVERTED_COLUMNS:
            columns = w.reshape(len(w), -1).T
            solutions = [lsmr(self.F.T, x, atol=EPS, btol=EPS, conlim=0)[0] for x in columns]
            return np.column_stack(solutions).reshape(-1, *w.shape[1:])
        c = self.F @ (self._inverse @ w)
        for _ in range(2):  # the normal equations square the condition number
            c += self.F @ (self._inverse @ (w - self.F.T @ c))
        return c

    @cached_property
    def _inverse(self) -> Array:
        inner = compute_weighted_gram([self.F], np.ones(self.F.shape[0]))
        scale = np.sqrt(np.diagonal(inner))
        scale = np.outer(scale, scale)
        scale[scale == 0] = 1.0
        return pinvh(inner / scale) / scale


def compute_pivoted_cholesky(K: Array) -> Factor:
    """The rank-revealing factor, without the pivots that are below rounding error."""
    scale = np.sqrt(np.maximum(np.diagonal(K), 0.0))
    scale[scale == 0] = 1.0
    correlations = (K / scale[:, None] / scale).T
    lower, order, rank, _ = dpstrf(correlations, tol=EPS * (8 + len(K) ** 0.5), lower=True)
    F = np.empty((len(K), max(rank, 1)))
    F[order - 1] = np.tril(lower[:, : F.shape[1]])
    return Factor(F * scale[:, None], order[:rank] - 1 if rank else None)


def compute_randomly_pivoted_cholesky(
    operator: KernelOperator, diagonal: Array, rank: int, seed: int, dtype: DTypeLike = np.float64
) -> Factor:
    """A low-rank factor whose pivots are drawn in proportion to the residual diagonal.

    Pivots are proposed in blocks and thinned by rejection, which gives the distribution of
    drawing them one at a time (Epperly, Tropp and Webber's accelerated variant).
    """
    rng, row_count = np.random.default_rng(seed), len(diagonal)
    F = np.empty((row_count, min(rank, row_count)), dtype)
    residual_diagonal, pivots = diagonal.copy(), np.zeros(0, dtype=np.intp)
    rounding_error = (_FLOAT64_RESIDUAL if dtype == np.float64 else _FLOAT32_RESIDUAL) * diagonal
    while (column_count := len(pivots)) < F.shape[1] and residual_diagonal.sum() > 0:
        proposed = rng.choice(
            row_count, _PROPOSAL_COUNT, p=residual_diagonal / residual_diagonal.sum()
        )
        pivot_rows = F[proposed, :column_count].astype(float)
        block = operator.compute_block(proposed, proposed) - pivot_rows @ pivot_rows.T
        thresholds = np.maximum(
            rng.random(len(block)) * residual_diagonal[proposed], rounding_error[proposed]
        )
        residual_diagonal[proposed] = np.diagonal(block)
        accepted, lower = _accept_pivots(block, thresholds, F.shape[1] - column_count)
        new_pivots = proposed[accepted]
        inverse = solve_triangular(lower, np.eye(len(new_pivots)), lower=True).T.astype(F.dtype)
        _append_columns(F, column_count, operator, new_pivots, inverse, residual_diagonal)
        residual_diagonal[residual_diagonal <= rounding_error] = 0.0
        pivots = np.concatenate([pivots, new_pivots])
    if len(pivots) == 0:
        return Factor(np.zeros((row_count, 1)))
    return Factor(F if len(pivots) == F.shape[1] else F[:, : len(pivots)].copy(), pivots)


def _accept_pivots(block: Array, thresholds: Array, max_count: int) -> tuple[list[int], Array]:
    """The proposals whose residual diagonal exceeds their threshold, and their Cholesky factor."""
    accepted: list[int] = []
    columns = np.zeros((len(block), min(max_count, len(block))))
    for i in range(len(block)):
        column = block[i] - columns[:, : len(accepted)] @ columns[i, : len(accepted)]
        if len(accepted) < max_count and column[i] > thresholds[i]:
            columns[:, len(accepted)] = column / np.sqrt(column[i])
            accepted.append(i)
    return accepted, np.tril(columns[accepted, : len(accepted)])


def _append_columns(
    F: Array,
    column_count: int,
    operator: KernelOperator,
    new_pivots: Array,
    inverse: Array,
    residual_diagonal: Array,
) -> None:
    """Fill the columns of F for `new_pivots`, and update `residual_diagonal`."""
    pivot_rows = F[new_pivots, :column_count].T

    def fill_rows(rows: slice) -> None:
        # By symmetry: the pivots' rows of a stored K are contiguous, and their columns are not.
        columns = operator.compute_block(new_pivots, rows, F.dtype).T
        columns = columns - F[rows, :column_count] @ pivot_rows
        columns = F[rows, column_count : column_count + len(new_pivots)] = columns @ inverse
        residual_diagonal[rows] -= np.einsum("ij,ij->i", columns, columns)

    map_in_threads(fill_rows, make_slices(len(F), _TASK_ROWS) if len(new_pivots) else [])
    residual_diagonal[new_pivots] = 0.0
