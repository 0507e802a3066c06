"""Sparse linear algebra for badly scaled data: accurate residuals, scaling and saddle points."""

from collections.abc import Callable

import numpy as np
import qdldl
import scipy.sparse as sp
from scipy.linalg import lu_factor, lu_solve

from cvxkernel._arrays import Array, Matrix

_SPLITTER = 2.0**27 + 1  # Dekker's constant, which splits a float64 into two 26-bit halves
_GEOMETRIC_PASSES, _MAXIMUM_PASSES = 30, 4
_MAX_DENSE_ORDER = 800  # a dense LU of this order takes about 10 ms
# LU with pivoting tolerates a shift near rounding; LDL' without pivoting needs its square root.
_DENSE_SHIFT, _SPARSE_SHIFT = 1e-14, 1e-7
_REFINEMENT_STEPS = 3


def _split_significand(values: Array) -> tuple[Array, Array]:
    scaled = _SPLITTER * values
    high = scaled - (scaled - values)
    return high, values - high


@np.errstate(all="ignore")
def multiply_accurately(matrix: Matrix, x: Array, offset: Array) -> Array:
    """matrix @ x + offset for a CSR matrix, as if computed in twice the working precision.

    Each product is split into its rounded value and its error. The values are then rounded to a
    grid per row on which their sum is exact (Rump, Ogita and Oishi's extraction).
    """
    row_count = matrix.shape[0]
    rows = np.repeat(np.arange(row_count), np.diff(matrix.indptr))
    factors = x[matrix.indices]
    products = matrix.data * factors
    (a_high, a_low), (b_high, b_low) = map(_split_significand, (matrix.data, factors))
    errors = a_high * b_high - products + a_high * b_low + a_low * b_high + a_low * b_low
    magnitudes = np.bincount(rows, np.abs(products), row_count) + np.abs(offset)
    grid = np.ldexp(4.0, np.frexp(magnitudes)[1])
    leading, leading_offset = products + grid[rows] - grid[rows], offset + grid - grid
    exact = np.bincount(rows, leading, row_count) + leading_offset
    rest = np.bincount(rows, products - leading + errors, row_count) + (offset - leading_offset)
    return np.where(np.isfinite(exact + rest), exact + rest, matrix @ x + offset)


def compute_row_maxima(matrix: Matrix) -> Array:
    """The largest magnitude in each row."""
    if 0 in matrix.shape:
        return np.zeros(matrix.shape[0])
    return abs(matrix).max(axis=1).toarray().ravel()


def compute_group_maxima(values: Array, groups: Array) -> Array:
    """For each entry, the largest of the nonnegative `values` that have its label in `groups`."""
    maxima = np.zeros(groups.max(initial=0) + 1)
    np.maximum.at(maxima, groups, values)
    return maxima[groups]


def scale_matrix(matrix: Matrix, row_factors: Array, column_factors: Array) -> Matrix:
    """diag(row_factors) @ matrix @ diag(column_factors), in CSR format."""
    scaled = sp.csr_array(matrix, copy=True)
    scaled.data *= np.repeat(row_factors, np.diff(scaled.indptr)) * column_factors[scaled.indices]
    return scaled


def round_to_power_of_two(values: Array) -> Array:
    """Scaling by a power of two is exact. Zero becomes 1."""
    return np.exp2(np.round(np.log2(np.where(values > 0, values, 1.0))))


def equilibrate(matrix: Matrix, groups: Array) -> tuple[Array, Array]:
    """Units (r, c) for the rows and columns, such that matrix[i, j] c[j] / r[i] is near 1.

    Rows with one label in `groups` share a unit. Geometric means come first, because they do not
    depend on how the matrix was scaled. Then the largest entry of each row and column is set to 1.
    """
    magnitudes = abs(sp.csr_array(matrix))
    magnitudes.eliminate_zeros()
    pattern, logs = magnitudes.sign(), magnitudes.copy()
    logs.data = np.log(logs.data)
    row_sums, column_sums = logs.sum(axis=1), logs.sum(axis=0)
    group_counts = np.maximum(np.bincount(groups, pattern.sum(axis=1)), 1)
    column_counts, log_c = np.maximum(pattern.sum(axis=0), 1), np.zeros(matrix.shape[1])
    for _ in range(_GEOMETRIC_PASSES):
        log_r = (np.bincount(groups, row_sums + pattern @ log_c) / group_counts)[groups]
        log_c = (log_r @ pattern - column_sums) / column_counts
    r, c = np.exp(log_r), np.exp(log_c)
    for _ in range(_MAXIMUM_PASSES):
        scaled = scale_matrix(magnitudes, 1 / r, c)
        row_maxima = compute_group_maxima(compute_row_maxima(scaled), groups)
        r = r * round_to_power_of_two(np.sqrt(row_maxima))
        c = c / round_to_power_of_two(np.sqrt(compute_row_maxima(scaled.T)))
    return round_to_power_of_two(r), round_to_power_of_two(c)


def solve_saddle_point(
    matrix: Matrix, top: Array, bottom: Array, f: Array, g: Array
) -> tuple[Array, Array]:
    """(u, y) with diag(top) u + matrix' y = f and matrix u - diag(bottom) y = g.

    The matrix has entries of at most about 1, and both diagonals are nonnegative. Directions in
    which the system is singular are damped by a shift of the diagonal.
    """
    order = top.size + bottom.size
    system = sp.block_array(
        [[sp.diags_array(top), matrix.T], [matrix, sp.diags_array(-bottom)]], format="csc"
    )
    signs = sp.diags_array(np.repeat([1.0, -1.0], [top.size, bottom.size]))
    solve: Callable[[Array], Array]
    if order <= _MAX_DENSE_ORDER or 10 * system.nnz > order**2:
        factors = lu_factor((system + _DENSE_SHIFT * signs).toarray(), check_finite=False)
        solve = lambda side: lu_solve(factors, side, check_finite=False)  # noqa: E731
    else:
        solve = qdldl.Solver(sp.csc_matrix(system + _SPARSE_SHIFT * signs)).solve
    side, solution = np.concatenate([f, g]), np.zeros(order)
    for _ in range(_REFINEMENT_STEPS):
        solution += solve(side - system @ solution)
    return solution[: top.size], solution[top.size :]


def solve_least_squares(matrix: Matrix, target: Array, damping: float = 0.0) -> Array:
    """The u of least norm among those that minimise |matrix u - target|^2 + damping^2 |u|^2."""
    row_count, column_count = matrix.shape
    if not (matrix.nnz and target.any()):
        return np.zeros(column_count)
    top, bottom = np.full(column_count, damping), np.full(row_count, damping)
    return solve_saddle_point(matrix, top, bottom, np.zeros(column_count), target)[0]
