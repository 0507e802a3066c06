"""Kernels by scikit-learn's names."""

import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import Array, Matrix
from cvxkernel.errors import IndefiniteError, InputError
from cvxkernel.kernels.base import Kernel, KernelFunction, convert_to_kernel
from cvxkernel.kernels.dot import Linear, Polynomial
from cvxkernel.kernels.stationary import RBF, Laplacian
from cvxkernel.operators.features import compute_squared_norms

NAMES = ("rbf", "linear", "poly", "polynomial", "laplacian")
_MIN_RELATIVE_VARIANCE = 1.0  # with less, E[x^2] - mean^2 loses digits, so X is centred first


def make_named_kernel(
    kernel: str | Kernel | KernelFunction, gamma: float, degree: int, coef0: float
) -> Kernel:
    """The kernel of that name; a `Kernel` or a function is only converted."""
    if not isinstance(kernel, str):
        return convert_to_kernel(kernel)
    if kernel == "sigmoid":
        raise IndefiniteError("The sigmoid kernel is not positive semidefinite. Use 'rbf'.")
    if kernel not in NAMES:
        raise InputError(
            f"kernel must be a Kernel, 'precomputed' or one of {NAMES}, not {kernel!r}."
        )
    if kernel.startswith("poly"):
        return Polynomial(degree, gamma, coef0)
    return Linear() if kernel == "linear" else (RBF if kernel == "rbf" else Laplacian)(gamma)


def resolve_gamma(gamma: str | float, X: Matrix, weights: Array) -> float:
    """gamma as a number. "scale" uses the weighted variance, so weights act as repeated rows."""
    if not isinstance(gamma, str):
        return gamma
    if gamma not in ("scale", "auto"):
        raise InputError(f"gamma must be 'scale', 'auto' or a positive number, not {gamma!r}.")
    entry_weights = weights / (weights.sum() * X.shape[1])
    with np.errstate(over="ignore", invalid="ignore"):
        mean = np.sum(entry_weights @ X)
        variance = entry_weights @ compute_squared_norms(X) - mean**2
        if not (sp.issparse(X) or variance > _MIN_RELATIVE_VARIANCE * mean**2):
            variance = entry_weights @ compute_squared_norms(X - mean)
    if gamma == "scale" and not np.isfinite(variance):
        raise InputError("The variance of X overflows float64, so gamma='scale' is 0. Rescale X.")
    return 1 / (X.shape[1] * (variance if gamma == "scale" and variance > 0 else 1.0))
