"""Each built-in kernel's entries, written against the array API standard."""

from functools import singledispatch
from operator import add, mul
from types import ModuleType

import numpy as np

from cvxkernel._arrays import Array, RowData
from cvxkernel.errors import KernelError
from cvxkernel.kernels.base import Constant, Kernel, Product, Sum
from cvxkernel.kernels.dot import Linear, Polynomial
from cvxkernel.kernels.stationary import RBF, Laplacian, Matern
from cvxkernel.operators.device import DeviceArray, Tile
from cvxkernel.operators.features import compute_squared_norms

_BASE_ERROR = 3.0  # a device's exp errs by up to one unit, and the exponent by about two
_MAX_EXPANDED_NORM = 1000.0  # expanding |a - b|^2 loses digits in proportion to gamma |a|^2
_MAX_RADIUS = 1e4  # every profile is 0 here, and its polynomial is finite
_MATERN_POLYNOMIALS = {
    0.5: (1.0,),
    1.5: (1.0, 1.0),
    2.5: (1.0, 1.0, 1 / 3),
    3.5: (1.0, 1.0, 2 / 5, 1 / 15),
}


def make_tile(kernel: Kernel, A: Array, B: Array) -> Tile:
    """The tile of k(A, B), for dense points."""
    make = _make_selected_tile if kernel.is_builtin else _make_selected_tile.dispatch(object)
    return make(kernel, kernel.select_columns(A), kernel.select_columns(B))


@singledispatch
def _make_selected_tile(kernel: Kernel, A: Array, B: Array) -> Tile:
    raise KernelError(
        f"device= supports the built-in kernels without derivatives, with a Matern kernel's nu in "
        f"{[*_MATERN_POLYNOMIALS, np.inf]}, but not {kernel!r}. Use client= or the CPU."
    )


def _sum_differences(
    weights: RowData, power: int, xp: ModuleType, A: DeviceArray, B: DeviceArray
) -> DeviceArray:
    """sum_k weights[k] |a[k] - b[k]|^power, without cancellation."""
    total = xp.zeros((A.shape[0], B.shape[0]), dtype=A.dtype)
    for column, weight in enumerate(np.broadcast_to(weights, A.shape[1]).tolist()):
        difference = A[:, column, None] - B[:, column]
        total += weight * (difference * difference if power == 2 else xp.abs(difference))
    return total


def _make_exponential_tile(A: Array, B: Array, gamma: RowData, power: int) -> Tile:
    return Tile(
        A, B, lambda xp, a, b: xp.exp(-_sum_differences(gamma, power, xp, a, b)), _BASE_ERROR, False
    )


def evaluate_exponential_of_products(
    xp: ModuleType, left: DeviceArray, right: DeviceArray
) -> DeviceArray:
    return xp.exp(left @ right.T)


def _make_gaussian_tile(A: Array, B: Array, gamma: RowData) -> Tile:
    """With two more columns for the squared norms, the exponents are one matrix product."""
    U, V = ((X - B.mean(axis=0)) * np.sqrt(2 * gamma) for X in (A, B))
    u, v = 0.5 * compute_squared_norms(U), 0.5 * compute_squared_norms(V)
    if not max(u.max(), v.max()) <= _MAX_EXPANDED_NORM:
        return _make_exponential_tile(A, B, gamma, 2)
    left, right = (
        np.column_stack([U, -u, np.ones(len(U))]),
        np.column_stack([V, np.ones(len(V)), -v]),
    )
    return Tile(
        left, right, evaluate_exponential_of_products, _BASE_ERROR * (1 + float(v.mean())), True
    )


@_make_selected_tile.register
def _make_rbf_tile(kernel: RBF, A: Array, B: Array) -> Tile:
    return _make_gaussian_tile(A, B, kernel.get_gamma(A.shape[1]))


@_make_selected_tile.register
def _make_laplacian_tile(kernel: Laplacian, A: Array, B: Array) -> Tile:
    return _make_exponential_tile(A, B, kernel.get_gamma(A.shape[1]), 1)


@_make_selected_tile.register
def _make_matern_tile(kernel: Matern, A: Array, B: Array) -> Tile:
    weights = kernel.get_metric_weights(A.shape[1])
    if kernel.nu == np.inf:
        return _make_gaussian_tile(A, B, 0.5 * weights)
    if kernel.nu not in _MATERN_POLYNOMIALS:
        return _make_selected_tile.dispatch(object)(kernel, A, B)

    def evaluate(xp: ModuleType, a: DeviceArray, b: DeviceArray) -> DeviceArray:
        r = xp.clip(xp.sqrt(_sum_differences(weights, 2, xp, a, b)), 0.0, _MAX_RADIUS)
        return sum(
            factor * r**k for k, factor in enumerate(_MATERN_POLYNOMIALS[kernel.nu])
        ) * xp.exp(-r)

    return Tile(A, B, evaluate, _BASE_ERROR, False)


@_make_selected_tile.register
def _make_dot_tile(kernel: Linear | Polynomial, A: Array, B: Array) -> Tile:
    own = kernel if isinstance(kernel, Polynomial) else Polynomial(1, 1.0, 0.0)
    gamma, coef0, degree = float(own.gamma), float(own.coef0), int(own.degree)
    return Tile(
        A, B, lambda xp, a, b: (gamma * (a @ b.T) + coef0) ** degree, _BASE_ERROR * degree, False
    )


@_make_selected_tile.register
def _make_constant_tile(kernel: Constant, A: Array, B: Array) -> Tile:
    def evaluate(xp: ModuleType, a: DeviceArray, b: DeviceArray) -> DeviceArray:
        return xp.full((a.shape[0], b.shape[0]), float(kernel.value), dtype=a.dtype)

    return Tile(A[:, :0], B[:, :0], evaluate, 0.0, False)


@_make_selected_tile.register
def _make_binary_tile(kernel: Sum | Product, A: Array, B: Array) -> Tile:
    first, second = make_tile(kernel.left, A, B), make_tile(kernel.right, A, B)
    combine, width = add if isinstance(kernel, Sum) else mul, first.left.shape[1]

    def evaluate(xp: ModuleType, a: DeviceArray, b: DeviceArray) -> DeviceArray:
        return combine(
            first.evaluate(xp, a[:, :width], b[:, :width]),
            second.evaluate(xp, a[:, width:], b[:, width:]),
        )

    left, right = np.hstack([first.left, second.left]), np.hstack([first.right, second.right])
    return Tile(left, right, evaluate, first.entry_error + second.entry_error + 1, False)
