"""Kernels that depend on the distance between two points."""

import math
from dataclasses import dataclass
from functools import partial
from numbers import Real

import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import Array, Matrix, RowData, convert_to_floats, require
from cvxkernel.errors import InputError, InputTypeError
from cvxkernel.kernels.base import Kernel, require_positive
from cvxkernel.kernels.matern_function import compute_matern, compute_matern_derivative
from cvxkernel.operators.features import compute_squared_norms
from cvxkernel.operators.pairwise import PairwiseOperator
from cvxkernel.operators.rbf import LaplacianOperator, RBFOperator
from cvxkernel.operators.sparse_distances import (
    compress_columns,
    compute_sparse_exponents,
    select_weights,
)

_MAX_DIRECT_DIMENSION = 16  # with more, expanding |a - b|^2 into a matrix product is faster
_MAX_EXPANDED_NORM = 8  # the expansion loses digits in proportion to gamma |a|^2
_MAX_SPARSE_DENSITY = 0.1  # with more nonzeros in the used columns, dense arrays are faster
_MAX_RADIUS = 1e30  # every profile is 0 here, and the fourth power is finite


def _compute_distances(A: Array, B: Array | None, metric: str, weights: RowData) -> Array:
    """A metric that is a sum over the columns, with those weights. Without B, for A's pairs."""
    from scipy.spatial import distance  # it would double the time that importing takes

    compute = partial(distance.pdist, A) if B is None else partial(distance.cdist, A, B)
    if isinstance(weights, np.ndarray):
        return compute(metric, w=weights)
    distances = compute(metric)
    distances *= weights
    return distances


def _expand_pairs(values: Array) -> Array:
    """The symmetric matrix with a unit diagonal, from its values for the pairs."""
    from scipy.spatial.distance import squareform

    matrix = squareform(values, checks=False)
    np.fill_diagonal(matrix, 1.0)
    return matrix


class _Stationary(Kernel):
    accepts_objects = False

    @property
    def is_strictly_positive_definite(self) -> bool:
        return self.is_builtin

    def compute_diagonal(self, A: Matrix) -> Array:
        return np.ones(A.shape[0])

    def _freeze_scales(self, name: str) -> None:
        """Check a parameter that is a number or one per column, and store the latter as a tuple."""
        value = getattr(self, name)
        if isinstance(value, str) or value is None:
            raise InputTypeError(f"{name} must be a number or a list, but it is {value!r}.")
        if isinstance(value, Real):
            return require_positive(name, value)
        scales = convert_to_floats(value, name)
        is_flat = scales.ndim <= 1 and scales.size > 0
        require(is_flat, repr(value), f"{name} must be a number or a list")
        require(scales > 0, scales, f"{name} must be positive")
        object.__setattr__(self, name, tuple(scales.tolist()) if scales.ndim else float(scales))

    def _get_scales(self, name: str, column_count: int) -> RowData:
        """That parameter as a number, or as an array with an entry for each column."""
        value = getattr(self, name)
        if not isinstance(value, tuple):
            return float(value)
        if len(value) not in (1, column_count):
            raise InputError(
                f"{name} has {len(value)} entries, but the kernel reads {column_count} columns."
            )
        return value[0] if len(value) == 1 else np.array(value)


class Radial(_Stationary):
    """A function of r = sqrt(sum_k w[k] (x[k] - x'[k])^2), which by default is exp(-r^2 / 2)."""

    @property
    def smoothness(self) -> float:
        """The kernel's functions have the derivatives of every order below this."""
        return math.inf

    def get_metric_weights(self, column_count: int) -> RowData:
        """w."""
        raise NotImplementedError

    def compute_radii(self, A: Array, B: Array) -> Array:
        """r for each pair of rows."""
        squares = _compute_distances(A, B, "sqeuclidean", self.get_metric_weights(A.shape[1]))
        return np.minimum(np.sqrt(squares), _MAX_RADIUS)

    def differentiate_profile(self, r: Array, order: int, power: int = 0) -> Array:
        """r^power (d / r dr)^order k."""
        return (-1) ** order * r**power * np.exp(-0.5 * r * r)


@dataclass(frozen=True)
class _Exponential(_Stationary):
    """exp(-sum_k gamma[k] |x[k] - x'[k]|^power)."""

    gamma: float | tuple[float, ...] = 1.0
    accepts_sparse = True

    def __post_init__(self) -> None:
        self._freeze_scales("gamma")

    def get_gamma(self, column_count: int) -> RowData:
        """gamma as a number, or as an array with an entry for each column."""
        return self._get_scales("gamma", column_count)

    def _compute_values(self, A: Matrix, B: Matrix, power: int) -> Array:
        gamma = self.get_gamma(A.shape[1])
        if sp.issparse(A) or sp.issparse(B):
            A, B, columns = compress_columns(A, B)
            gamma = select_weights(gamma, columns)
            if A.nnz + B.nnz < _MAX_SPARSE_DENSITY * (A.shape[0] + B.shape[0]) * columns.size:
                return np.exp(-compute_sparse_exponents(A, B, gamma, power))
            A, B = A.toarray(), B.toarray()
        if power == 2 and A.shape[1] > _MAX_DIRECT_DIMENSION:
            U, V = A * np.sqrt(gamma), B * np.sqrt(gamma)
            u, v = compute_squared_norms(U), compute_squared_norms(V)
            if max(u.max(), v.max()) <= _MAX_EXPANDED_NORM:
                return np.exp(np.minimum(2 * (U @ V.T) - u[:, None] - v, 0.0))
        metric = "sqeuclidean" if power == 2 else "cityblock"
        exponents = _compute_distances(A, None if A is B else B, metric, gamma)
        values = np.exp(np.negative(exponents, out=exponents), out=exponents)
        return _expand_pairs(values) if A is B else values

    def _try_operator(
        self, cls: type[RBFOperator], X: Matrix, may_compile: bool
    ) -> PairwiseOperator:
        """The compiled operator of that class, if it is accurate on X."""
        if may_compile and self.is_builtin:
            column_count = X.shape[1] if self.columns is None else len(self.columns)
            operator = cls(self, X, self.get_gamma(column_count))
            if operator.is_accurate:
                return operator
        return PairwiseOperator(self, X, X)


@dataclass(frozen=True)
class RBF(_Exponential, Radial, is_builtin=True):
    """k(x, x') = exp(-gamma |x - x'|^2).

    With one gamma per feature, it is exp(-sum_k gamma[k] (x[k] - x'[k])^2).

    Examples:
        >>> RBF(gamma=0.5)([[0.0]], [[2.0]]).round(4)
        array([[0.1353]])
    """

    def pairwise(self, A: Matrix, B: Matrix) -> Array:
        return self._compute_values(A, B, power=2)

    def get_metric_weights(self, column_count: int) -> RowData:
        return 2 * self.get_gamma(column_count)

    def make_operator(self, X: Matrix, may_compile: bool) -> PairwiseOperator:
        return self._try_operator(RBFOperator, X, may_compile)


@dataclass(frozen=True)
class Laplacian(_Exponential, is_builtin=True):
    """k(x, x') = exp(-gamma |x - x'|_1).

    With one gamma per feature, it is exp(-sum_k gamma[k] |x[k] - x'[k]|).
    """

    def pairwise(self, A: Matrix, B: Matrix) -> Array:
        return self._compute_values(A, B, power=1)

    def make_operator(self, X: Matrix, may_compile: bool) -> PairwiseOperator:
        return self._try_operator(LaplacianOperator, X, may_compile)


@dataclass(frozen=True)
class Matern(Radial, is_builtin=True):
    """k = 2^(1 - nu) / Gamma(nu) r^nu K_nu(r), with r = sqrt(2 nu) |x - x'| / length_scale.

    `length_scale` is a number or one per feature. `nu = inf` is the Gaussian limit.
    """

    length_scale: float | tuple[float, ...] = 1.0
    nu: float = 1.5

    def __post_init__(self) -> None:
        self._freeze_scales("length_scale")
        require_positive("nu", 1.0 if isinstance(self.nu, float) and self.nu == np.inf else self.nu)

    @property
    def smoothness(self) -> float:
        return float(self.nu)

    def get_metric_weights(self, column_count: int) -> RowData:
        scales = self._get_scales("length_scale", column_count)
        return (1.0 if self.nu == np.inf else 2 * float(self.nu)) / scales / scales

    def pairwise(self, A: Matrix, B: Matrix) -> Array:
        r = self.compute_radii(A, B)
        return np.exp(-0.5 * r * r) if self.nu == np.inf else compute_matern(float(self.nu), r)

    def differentiate_profile(self, r: Array, order: int, power: int = 0) -> Array:
        if self.nu == np.inf:
            return super().differentiate_profile(r, order, power)
        return compute_matern_derivative(float(self.nu), r, order, power)
