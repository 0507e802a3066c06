"""K = F F' for an explicit feature matrix F, at a cost that is linear in the number of rows."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from cvxkernel._arrays import EPS, Array, Matrix, find_nonzero_rows, to_dense
from cvxkernel._threads import make_slices, map_in_threads
from cvxkernel.operators.base import (
    MAX_SUM_LENGTH,
    Index,
    KernelOperator,
    TileReader,
    permute_summation_order,
    resolve_indices,
    scatter_rows,
)
from cvxkernel.operators.error_free_transform import (
    has_cancellation,
    multiply_split,
    split_high_low,
)
from cvxkernel.operators.sparse_distances import sum_row_entries

_BLOCK_COST = 60.0  # writing an entry to a block, besides one multiplication per nonzero feature
_GATHER_COST = 8  # copying a row out of F, relative to multiplying it in place
_SUMS_PER_TASK = 16  # amortises the start of a thread's task


def compute_squared_norms(A: Matrix) -> Array:
    """The squared Euclidean norm of each row."""
    if not sp.issparse(A):
        return np.einsum("ij,ij->i", A, A)
    A = A.tocsr()
    return sum_row_entries(A, A.data**2)


class FeatureOperator(KernelOperator):
    """F F', where F is `features`."""

    features: Matrix
    entry_error = 2.0

    def __init__(self, features: Matrix) -> None:
        self.features, self.shape = features, (features.shape[0], features.shape[0])
        self.entry_cost = _BLOCK_COST + features.size / features.shape[0]

    @cached_property
    @np.errstate(all="ignore")
    def diagonal(self) -> Array:
        return compute_squared_norms(self.features)

    @cached_property
    def _max_abs_feature(self) -> float:
        return float(max(self.features.max(), -self.features.min()))

    @cached_property
    def _split_features(self) -> tuple[Matrix, Matrix]:
        return split_high_low(sp.csr_array(self.features))

    def make_tile_reader(self, columns: Array, dtype: DTypeLike) -> TileReader:
        right = self.features[columns].T
        right = right.tocsr() if sp.issparse(right) else right
        return lambda rows: to_dense(self.features[rows] @ right)

    def multiply_block(
        self, rows: Index, columns: Index, weights: Array, dtype: DTypeLike = np.float64
    ) -> Array:
        F, row_count = self.features, self.shape[0]
        columns = resolve_indices(columns, row_count)
        if dtype == np.float64:
            w = self._project_columns(columns, weights)
        elif _GATHER_COST * columns.size < row_count:
            w = F[columns].T @ weights
        else:
            w = F.T @ scatter_rows(weights, columns, row_count)
        has_few_rows = not isinstance(rows, slice) and _GATHER_COST * rows.size < row_count
        return F[rows] @ w if has_few_rows else (F @ w)[rows]

    def compute_quadratic_form(self, c: Array, Kc: Array | None = None) -> tuple[float, float]:
        norm = float(np.linalg.norm(self.project_coefficients(c, may_split=False)))
        norm_error = 2 * EPS * self.entry_error * float(np.sqrt(self.diagonal @ c**2))
        return norm**2, norm_error * (2 * norm + norm_error)

    def select_submatrix(self, rows: Array) -> KernelOperator:
        return FeatureOperator(self.features[rows])

    def project_coefficients(self, c: Array, may_split: bool = True) -> Array:
        """F'c. With `may_split`, a sum that cancels is repeated as an error-free transform."""
        columns = permute_summation_order(find_nonzero_rows(c))
        return self._project_columns(columns, c[columns], may_split)

    def _project_columns(self, columns: Array, weights: Array, may_split: bool = True) -> Array:
        """F[columns]' weights: error-free if F is sparse, else in short sums in that order."""
        F = self.features
        if sp.issparse(F):  # three whole products take less time than slicing it
            high, low = self._split_features
            return multiply_split(high.T, low.T, scatter_rows(weights, columns, F.shape[0]))
        parts = make_slices(columns.size, MAX_SUM_LENGTH)
        zero = np.zeros((F.shape[1], *weights.shape[1:]))

        def project_split(part: slice) -> Array:
            high, low = split_high_low(F[columns[part]])
            return multiply_split(high.T, low.T, weights[part])

        def sum_parts(project: Callable[[slice], Array]) -> Array:
            tasks = make_slices(len(parts), _SUMS_PER_TASK)
            return sum(
                map_in_threads(lambda task: sum(map(project, parts[task]), zero), tasks), zero
            )

        w = sum_parts(lambda part: F[columns[part]].T @ weights[part])
        if may_split and has_cancellation(weights, self._max_abs_feature, w):
            return sum_parts(project_split)
        return w
