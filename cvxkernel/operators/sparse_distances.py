"""Distances between sparse points, in time and memory that do not depend on their width."""

import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import EPS, Array, Matrix, RowData
from cvxkernel._threads import make_slices

_MAX_TABLE_RATIO = 8  # up to this width per nonzero, a table of the columns beats sorting
_MAX_BATCH_ENTRIES = 2**20  # bounds the temporary arrays
_MAX_EXPANSION_ERROR = 2.0  # of exp(-distance), in units of EPS
_NORM_ERROR = 64 * EPS  # a generous bound on the relative error of a norm


def convert_to_csr(points: Matrix) -> sp.csr_array:
    """SciPy's own conversion takes several times as long."""
    if sp.issparse(points):
        return points
    nonzeros, dimension = np.flatnonzero(points != 0), points.shape[1]
    indptr = np.searchsorted(nonzeros, dimension * np.arange(len(points) + 1))
    return sp.csr_array((points.ravel()[nonzeros], nonzeros % dimension, indptr), points.shape)


def find_used_columns(indices: Array, width: int) -> tuple[Array, Array]:
    """The distinct `indices` in increasing order, and the position of each index among them."""
    if width > _MAX_TABLE_RATIO * indices.size:
        return np.unique(indices, return_inverse=True)
    is_used = np.zeros(width, bool)
    is_used[indices] = True
    return np.flatnonzero(is_used), (np.cumsum(is_used) - 1)[indices]


def compress_columns(A: Matrix, B: Matrix) -> tuple[sp.csr_array, sp.csr_array, Array]:
    """A and B without the columns that are zero in both, and the indices of the other columns."""
    A, B = convert_to_csr(A), convert_to_csr(B)
    columns, indices = find_used_columns(np.concatenate([A.indices, B.indices, [0]]), A.shape[1])
    return (
        sp.csr_array((A.data, indices[: A.nnz], A.indptr), (A.shape[0], columns.size)),
        sp.csr_array((B.data, indices[A.nnz : -1], B.indptr), (B.shape[0], columns.size)),
        columns,
    )


def select_weights(weights: RowData, columns: Array) -> RowData:
    """The weights of `columns`, where `weights` has one per column or one for all."""
    return weights[columns] if isinstance(weights, np.ndarray) else weights


def sum_row_entries(points: sp.csr_array, values: Array) -> Array:
    """For each row, the sum of `values`, which has an entry for each of `points.data`."""
    sums, is_occupied = np.zeros(points.shape[0], values.dtype), np.diff(points.indptr) > 0
    sums[is_occupied] = np.add.reduceat(values, points.indptr[:-1][is_occupied])
    return sums


def compute_sparse_exponents(A: sp.csr_array, B: sp.csr_array, gamma: RowData, power: int) -> Array:
    """sum_k gamma[k] |a[k] - b[k]|^power, for power 1 or 2, as accurately as exp(-sum) needs.

    It is the two norms less twice an overlap, to which only common nonzeros contribute. The pairs
    for which that difference cancels are subtracted directly.
    """

    def compute_norms(points: sp.csr_array) -> Array:
        weights = select_weights(gamma, points.indices)
        return sum_row_entries(points, weights * np.abs(points.data) ** power)

    norms = compute_norms(A)[:, None] + compute_norms(B)
    overlaps = _sum_minima(A, B, gamma) if power == 1 else _sum_products(A, B, gamma)
    exponents = norms - 2 * overlaps
    errors = norms * np.exp(_NORM_ERROR * norms - exponents)
    rows, columns = np.nonzero(~(errors <= _MAX_EXPANSION_ERROR))
    pair_size = 1 + np.diff(A.indptr).max() + np.diff(B.indptr).max()
    for part in make_slices(rows.size, 1 + _MAX_BATCH_ENTRIES // pair_size):
        exponents[rows[part], columns[part]] = compute_norms(A[rows[part]] - B[columns[part]])
    return np.maximum(exponents, 0.0, out=exponents)


def _sum_products(A: sp.csr_array, B: sp.csr_array, gamma: RowData) -> Array:
    scaled_a, scaled_b = (
        sp.csr_array(
            (M.data * np.sqrt(select_weights(gamma, M.indices)), M.indices, M.indptr), M.shape
        )
        for M in (A, B)
    )
    return (scaled_a @ scaled_b.T).toarray()


def _sum_minima(A: sp.csr_array, B: sp.csr_array, gamma: RowData) -> Array:
    """sum_k gamma[k] min(|a[k]|, |b[k]|), over the k in which a and b have the same sign."""
    by_column, sums = B.tocsc(), np.zeros((A.shape[0], B.shape[0]))
    rows = np.repeat(np.arange(A.shape[0]), np.diff(A.indptr))
    counts = np.diff(by_column.indptr)[A.indices]
    limits = np.arange(_MAX_BATCH_ENTRIES, counts.sum(), _MAX_BATCH_ENTRIES)
    for entries in np.split(np.arange(A.nnz), np.searchsorted(np.cumsum(counts), limits)):
        columns, repeats = A.indices[entries], counts[entries]
        starts = by_column.indptr[columns] - (np.cumsum(repeats) - repeats)
        matches = np.repeat(starts, repeats) + np.arange(repeats.sum())
        a, b = np.repeat(A.data[entries], repeats), by_column.data[matches]
        minima = np.clip(np.sign(a) * b, 0.0, np.abs(a))
        minima *= select_weights(gamma, np.repeat(columns, repeats))
        offsets = np.repeat(rows[entries] * B.shape[0], repeats) + by_column.indices[matches]
        np.add.at(sums.ravel(), offsets, minima)
    return sums
