"""Kernels that depend on the inner product of two points."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from cvxkernel._arrays import Array, Matrix, require, to_dense
from cvxkernel.kernels.base import Kernel, require_positive
from cvxkernel.operators.features import compute_squared_norms

_MAX_MONOMIAL_COUNT = 128  # with more, the kernel function is cheaper than its features
_MAX_UNROLLED_DEGREE = 8  # up to this degree, repeated multiplication beats np.power


@dataclass(frozen=True)
class Linear(Kernel, is_builtin=True):
    """k(x, x') = x . x'."""

    accepts_sparse, accepts_objects = True, False

    def pairwise(self, A: Matrix, B: Matrix) -> Array:
        return A @ B.T

    def differentiate_profile(self, products: Array, order: int) -> Array:
        """That derivative of k with respect to the inner products."""
        return products if order == 0 else np.full(products.shape, float(order == 1))

    def compute_diagonal(self, A: Matrix) -> Array:
        return compute_squared_norms(A)

    def compute_features(self, A: Matrix) -> Matrix:
        return A


@dataclass(frozen=True)
class Polynomial(Kernel, is_builtin=True):
    """k(x, x') = (gamma x . x' + coef0)^degree.

    Examples:
        >>> Polynomial(degree=2, gamma=0.5, coef0=1.0)([[2.0]], [[3.0]])
        array([[16.]])
    """

    degree: int = 3
    gamma: float = 1.0
    coef0: float = 1.0
    accepts_sparse = prefers_float32 = True
    accepts_objects = False

    def __post_init__(self) -> None:
        require_positive("gamma", self.gamma)
        require_positive("degree", self.degree, or_zero=True)
        require(self.degree == int(self.degree), self.degree, "degree must be a whole number")
        require_positive("For a positive semidefinite kernel, coef0", self.coef0, or_zero=True)

    def pairwise(self, A: Matrix, B: Matrix) -> Array:
        return self._apply_in_place(to_dense(A @ B.T))

    def compute_diagonal(self, A: Matrix) -> Array:
        return self._apply_in_place(compute_squared_norms(A))

    def differentiate_profile(self, products: Array, order: int) -> Array:
        """That derivative of k with respect to the inner products."""
        degree, gamma = int(self.degree), float(self.gamma)
        factor = math.perm(degree, order) * gamma**order
        return factor * (gamma * products + float(self.coef0)) ** max(degree - order, 0)

    def compute_features(self, A: Matrix) -> Matrix | None:
        """The monomials, if they are few."""
        degree, dimension = int(self.degree), A.shape[1] + bool(self.coef0)
        if (
            not 0 < degree <= _MAX_UNROLLED_DEGREE
            or math.comb(dimension + degree - 1, degree) > _MAX_MONOMIAL_COUNT
        ):
            return None
        return self.compute_monomials(A)

    @np.errstate(all="ignore")
    def compute_monomials(self, A: Matrix, index: tuple[int, ...] = ()) -> Array:
        """The scaled monomials, differentiated along each column in `index`."""
        degree, dimension = int(self.degree), A.shape[1] + bool(self.coef0)
        constant = np.full((A.shape[0], dimension - A.shape[1]), self.coef0**0.5)
        base = np.hstack([self.gamma**0.5 * to_dense(A), constant])
        F = np.empty((A.shape[0], math.comb(dimension + degree - 1, degree)))
        for k, factors in enumerate(
            itertools.combinations_with_replacement(range(dimension), degree)
        ):
            multinomial = math.factorial(degree) / math.prod(
                map(math.factorial, np.bincount(factors))
            )
            coefficient, remaining = multinomial**0.5, list(factors)
            for column in index:
                coefficient *= remaining.count(column) * self.gamma**0.5
                if column in remaining:
                    remaining.remove(column)
            F[:, k] = coefficient * base[:, remaining].prod(axis=1)
        return F

    def _apply_in_place(self, base: Array) -> Array:
        """The kernel's values, from the inner products `base`, which are overwritten."""
        base *= float(self.gamma)
        base += float(self.coef0)
        if not 2 < self.degree <= _MAX_UNROLLED_DEGREE:
            return base ** int(self.degree)
        result = base * base
        for _ in range(int(self.degree) - 2):
            result *= base
        return result
