"""The distances between points, shared by RBF or Laplacian kernels that differ only in gamma."""

import threading
from numbers import Real

import numpy as np
import scipy.sparse as sp
from scipy.spatial.distance import cdist

from cvxkernel._arrays import Array, to_dense
from cvxkernel._threads import make_slices, map_in_threads, use_threaded_blas
from cvxkernel.kernels.gram import Gram
from cvxkernel.kernels.stationary import RBF, Laplacian
from cvxkernel.operators.cache_policy import get_active_policy
from cvxkernel.operators.dense import READ_COST, store_matrix
from cvxkernel.operators.rbf import RBFOperator

_TASK_ROWS = 256  # of one thread's task


class DistanceCache:
    """Keeps log2 K for the latest kind of kernel. Every `Gram` given to it must have the same X."""

    def __init__(self) -> None:
        self._key: object = None
        self._exponents, self._gamma, self._lock = np.zeros((0, 0)), 1.0, threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Another process computes the distances faster than it receives them."""
        return DistanceCache, ()

    def attach_matrix(self, gram: Gram) -> Gram:
        """`gram` with a stored matrix from the shared distances, if `is_shareable`."""
        if not is_shareable(gram):
            return gram
        from cvxkernel.operators.exponent_loops import exponentiate  # imports numba, which is slow

        kernel = gram.kernel
        assert isinstance(kernel, RBF | Laplacian) and not isinstance(kernel.gamma, tuple)
        with self._lock:
            if self._key != (key := (type(kernel), kernel.columns)):
                self._key, self._exponents = None, np.zeros((0, 0))  # frees the memory first
                self._exponents, self._gamma = _compute_exponents(gram), float(kernel.gamma)
                self._key = key
            exponents, factor = self._exponents, float(kernel.gamma) / self._gamma
        matrix = np.empty(gram.shape)
        map_in_threads(
            lambda rows: exponentiate(exponents[rows].ravel(), factor, matrix[rows].ravel()),
            make_slices(gram.n, _TASK_ROWS),
        )
        return gram.with_operator(store_matrix(gram.operator, matrix))


def is_shareable(gram: Gram) -> bool:
    """Whether distances cost more to compute than to read, and fit in memory beside K."""
    kernel = gram.kernel
    if type(kernel) not in (RBF, Laplacian) or gram.rank is not None or gram.is_small:
        return False
    is_supported = (
        isinstance(gram.operator, RBFOperator) if type(kernel) is RBF else not sp.issparse(gram.X)
    )
    return (
        is_supported
        and isinstance(getattr(kernel, "gamma", None), Real)
        and gram.operator.entry_cost > READ_COST
        and get_active_policy().limit_to_available(16 * gram.n**2).can_store(gram.n, itemsize=16)
    )


def _compute_exponents(gram: Gram) -> Array:
    operator, kernel, parts = gram.operator, gram.kernel, make_slices(gram.n, _TASK_ROWS)
    if type(operator) is RBFOperator:
        points, biases = operator.right.points, operator.right.biases
        points = to_dense(points) if points.shape[1] <= gram.n else points
        with use_threaded_blas():
            exponents = np.ascontiguousarray(to_dense(points @ points.T))

        def fill_rows(rows: slice) -> None:
            exponents[rows] = np.minimum(exponents[rows] + (biases[rows, None] + biases), 0.0)
    else:
        assert isinstance(kernel, Laplacian) and not isinstance(kernel.gamma, tuple)
        points, exponents = kernel.select_columns(gram.X), np.empty(gram.shape)
        factor = -kernel.gamma / np.log(2)

        def fill_rows(rows: slice) -> None:
            exponents[rows] = factor * cdist(points[rows], points, "cityblock")

    map_in_threads(fill_rows, parts)
    np.fill_diagonal(exponents, 0.0)
    return exponents
