"""Checking that a given matrix or function is a kernel, and repairing what rounding broke.

Every test is of K scaled to a unit diagonal, so a row with large entries cannot hide the others.
"""

from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse as sp
from scipy.linalg import eigh, eigvalsh, qr
from scipy.linalg.lapack import dpotrf
from scipy.sparse.linalg import splu

from cvxkernel._arrays import EPS, Array, Matrix, require_memory
from cvxkernel._threads import make_slices
from cvxkernel.errors import IndefiniteError, KernelError
from cvxkernel.kernels.base import require_finite
from cvxkernel.operators.base import ALL, KernelOperator

MAX_FACTORIZED_ROWS = 8192  # a Cholesky factorisation of this size takes 512 MiB and seconds
MAX_CLIPPED_ROWS = 3000  # an eigendecomposition costs about ten factorisations
SAMPLE_SIZE = 1000  # rows of the submatrix that is factorised where K is not
# Each Lanczos step evaluates all of K once, so the steps are few and the blocks wide.
LANCZOS_STEPS, LANCZOS_BLOCK_SIZE = 8, 48
ASSUMED = "K is assumed positive semidefinite, as assume_psd=True declares; it was not checked."
LANCZOS_NOTE = (
    f"K has more than {MAX_FACTORIZED_ROWS} rows or does not fit in memory=, so its definiteness "
    f"was tested by the Lanczos method, which can miss a negative eigenvalue that is small "
    f"relative to the largest."
)
_FLOAT32_ROUNDING = float(np.finfo(np.float32).eps)
# A matrix is usually the end of a computation, so it holds more than one rounding.
_FLOAT64_ROUNDING = 1e-12
_TILE_SIZE = 512  # a tile and its transpose fit in the processor's cache


def check_and_repair(K: Array, assume_psd: bool = False) -> list[str]:
    """Make K exactly symmetric and semidefinite in place, and return the certificate's notes."""
    n, rounding, scale = len(K), _estimate_rounding(K), _compute_scale(np.diagonal(K))
    for rows, columns in _iterate_upper_tiles(n):
        upper, lower = K[rows, columns], K[columns, rows].T
        _check_pairs(upper, lower, rows, columns, scale, rounding)
        upper[:] = lower[:] = 0.5 * upper + 0.5 * lower
    if assume_psd:
        return [ASSUMED]
    if n > MAX_FACTORIZED_ROWS:
        indices, notes = sample_rows(n), [LANCZOS_NOTE]
        shift = _estimate_shift(K.__matmul__, K[np.ix_(indices, indices)], scale, rounding)
    else:
        shift, notes = _find_shift(K, scale, rounding), []
    if shift == 0:
        return notes
    if n <= MAX_CLIPPED_ROWS:
        values, vectors = eigh(K / scale / scale[:, None], subset_by_value=[-np.inf, 0.0])
        correction, shift = scale[:, None] * vectors * np.sqrt(-values), -values.min(initial=0.0)
        K += correction @ correction.T
    else:
        K[np.diag_indices(n)] += shift * scale**2
    repair = f"K was indefinite within rounding ({-shift:.1e} of its diagonal) and was repaired."
    return [repair, *notes]


def check_operator(operator: KernelOperator) -> list[str]:
    """Check all of a matrix that is too large to store, and return the certificate's notes."""
    diagonal = require_finite(operator.diagonal)
    sample_indices, scale = sample_rows(len(diagonal)), _compute_scale(diagonal)
    sample = operator.compute_block(sample_indices, sample_indices)
    rounding = _estimate_rounding(sample)
    for rows, columns in _iterate_upper_tiles(len(diagonal)):
        upper, lower = (
            operator.compute_block(rows, columns),
            operator.compute_block(columns, rows).T,
        )
        _check_pairs(upper, lower, rows, columns, scale, rounding)
    shift = _estimate_shift(lambda V: operator.multiply_block(ALL, ALL, V), sample, scale, rounding)
    note = f"K is indefinite within rounding ({-shift:.1e} of its diagonal)."
    return [note, LANCZOS_NOTE] if shift else [LANCZOS_NOTE]


def check_sparse(K: Matrix) -> None:
    """Check a symmetric sparse matrix by LDL', which costs a conic solver's single iteration."""
    n, inverse_scale = K.shape[0], sp.diags_array(1 / _compute_scale(K.diagonal()))
    shift = max(_get_factorization_error(n), _FLOAT64_ROUNDING)
    shifted = sp.csc_array(inverse_scale @ K @ inverse_scale + shift * sp.eye_array(n))
    try:
        factor = splu(shifted, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
    except RuntimeError as error:
        raise _make_indefinite_error("its factorisation has a zero pivot") from error
    if not np.array_equal(factor.perm_r, factor.perm_c) or factor.U.diagonal().min() <= 0:
        raise _make_indefinite_error("its factorisation has a negative pivot")


def sample_rows(n: int) -> Array:
    return np.sort(np.random.default_rng(0).choice(n, min(n, SAMPLE_SIZE), replace=False))


def _make_indefinite_error(evidence: str) -> IndefiniteError:
    return IndefiniteError(
        f"The kernel matrix is not positive semidefinite: {evidence}. Use a positive semidefinite "
        f"kernel, or clip the matrix's eigenvalues."
    )


def _estimate_rounding(K: Array) -> float:
    """The relative error of an entry: that of float32 if all the entries are float32 values."""
    with np.errstate(over="ignore"):
        blocks = (K[rows] for rows in make_slices(len(K), _TILE_SIZE))
        is_float32 = all(np.array_equal(block, block.astype(np.float32)) for block in blocks)
    return _FLOAT32_ROUNDING if is_float32 else _FLOAT64_ROUNDING


def _get_factorization_error(n: int) -> float:
    """The negative eigenvalue that float64 cannot distinguish from 0."""
    return 8 * n * EPS


def _get_max_shift(n: int, rounding: float) -> float:
    """The negative eigenvalue that rounding the entries can cause."""
    return 4 * n * rounding


def _compute_scale(diagonal: Array) -> Array:
    """The square root of the diagonal, bounded away from 0."""
    floor = EPS * np.abs(diagonal).max() or np.finfo(float).tiny ** 0.5
    if diagonal.min() < -8 * floor:
        row = diagonal.argmin()
        raise _make_indefinite_error(f"K[{row}, {row}] is {diagonal[row]:g}")
    return np.sqrt(np.maximum(diagonal, floor))


def _iterate_upper_tiles(n: int) -> Iterator[tuple[slice, slice]]:
    tiles = make_slices(n, _TILE_SIZE)
    return ((rows, columns) for index, rows in enumerate(tiles) for columns in tiles[index:])


def _check_pairs(
    upper: Array, lower: Array, rows: slice, columns: slice, scale: Array, rounding: float
) -> None:
    """Check the symmetry and the 2 x 2 minors of K[rows, columns] and K[columns, rows]'."""
    bound, tolerance = np.outer(scale[rows], scale[columns]), 64 * rounding
    if (is_asymmetric := np.abs(upper - lower) > tolerance * bound).any():
        index = tuple(np.argwhere(is_asymmetric)[0])
        i, j = rows.start + index[0], columns.start + index[1]
        raise KernelError(
            f"The kernel matrix is not symmetric: K[{i}, {j}] is {upper[index]} and "
            f"K[{j}, {i}] is {lower[index]}."
        )
    if (is_too_large := np.abs(upper) > (1 + tolerance) * bound).any():
        index = tuple(np.argwhere(is_too_large)[0])
        i, j = rows.start + index[0], columns.start + index[1]
        raise _make_indefinite_error(
            f"K[{i}, {j}] is {upper[index]:g}, but sqrt(K[{i}, {i}] K[{j}, {j}]) is only "
            f"{bound[index]:g}"
        )


def _find_shift(K: Array, scale: Array, rounding: float) -> float:
    """A multiple of the diagonal whose addition makes K semidefinite, by Cholesky factorisation."""
    require_memory(K.nbytes, "Checking the definiteness of K", "If it holds, pass assume_psd=True.")
    n, shifted = len(K), np.empty(K.shape)
    # Independent roundings spread the eigenvalues in proportion to sqrt(n).
    for shift in (0.0, np.sqrt(n) * rounding, _get_max_shift(n, rounding)):
        np.divide(K, scale, out=shifted)
        shifted /= scale[:, None]
        shifted[np.diag_indices(n)] += shift + _get_factorization_error(n)
        failed_order = dpotrf(shifted.T, lower=True, overwrite_a=True, clean=False)[1]
        if failed_order == 0:
            return shift
    raise _make_indefinite_error(
        f"a {failed_order} x {failed_order} principal submatrix has a negative eigenvalue"
    )


def _estimate_shift(
    multiply: Callable[[Array], Array], sample: Array, scale: Array, rounding: float
) -> float:
    """As `_find_shift`, by a Lanczos test of all of K and a factorisation of its sampled rows.

    Lanczos finds a defect in any rows. The sample finds a much smaller one that affects most rows.
    """
    n, column_scale = len(scale), scale[:, None]
    sample_shift = _find_shift(sample, scale[sample_rows(n)], rounding)
    lowest = _compute_lowest_ritz_value(lambda V: multiply(V / column_scale) / column_scale, n)
    if lowest < -_get_max_shift(n, rounding):
        raise _make_indefinite_error(
            f"scaled to a unit diagonal, it has an eigenvalue of at most {lowest:.3g}"
        )
    lanczos_shift = -2 * lowest if lowest < -_get_factorization_error(n) else 0.0
    return max(sample_shift * np.sqrt(n / len(sample)), lanczos_shift)


def _compute_lowest_ritz_value(multiply: Callable[[Array], Array], n: int) -> float:
    """An upper bound on the lowest eigenvalue, by block Lanczos with full reorthogonalisation."""
    size = LANCZOS_STEPS * LANCZOS_BLOCK_SIZE
    basis, projection = np.empty((n, size), order="F"), np.zeros((size, size))
    block = np.random.default_rng(0).standard_normal((n, LANCZOS_BLOCK_SIZE))
    for columns in make_slices(size, LANCZOS_BLOCK_SIZE):
        basis[:, columns] = block
        # Householder QR gives new orthonormal columns even where the block has lost rank.
        basis[:, columns] = qr(basis[:, : columns.stop], mode="economic")[0][:, columns]
        block = multiply(basis[:, columns])
        projection[columns, : columns.stop] = block.T @ basis[:, : columns.stop]
    return float(eigvalsh(projection, lower=True)[0])
