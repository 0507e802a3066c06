"""The factorisation of Newton's linear systems."""

from collections.abc import Callable
from contextlib import nullcontext

from scipy.linalg.lapack import dpotrf, dpotrs

from cvxkernel._arrays import Array
from cvxkernel._threads import use_threaded_blas

_MIN_THREADED_SIZE = 2000  # for smaller matrices, waking BLAS's threads costs more than it saves
_DIAGONAL_SHIFTS = 0.0, 1e-14, 1e-12, 1e-9, 1e-6, 1e-3, 1.0  # relative; tried in this order


def factorize_cholesky(build_matrix: Callable[[], Array]) -> Callable[[Array], Array]:
    """A solver for a positive definite matrix, with the least shift that its rounding requires."""
    for shift in _DIAGONAL_SHIFTS:
        matrix = build_matrix()
        matrix.flat[:: len(matrix) + 1] *= 1 + shift
        with use_threaded_blas() if len(matrix) >= _MIN_THREADED_SIZE else nullcontext():
            factor, error_code = dpotrf(matrix.T, lower=True, overwrite_a=True, clean=False)
        if not error_code:
            break
    return lambda rhs: dpotrs(factor, rhs, lower=True)[0]
