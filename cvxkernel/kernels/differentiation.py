"""Partial derivatives of the built-in kernels, and of their sums and products.

A `MultiIndex` lists the columns to differentiate along: () is the value, and (0, 0) is d^2/dx0^2.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from cvxkernel._arrays import Array, to_dense
from cvxkernel.errors import KernelError
from cvxkernel.kernels.base import Constant, Kernel, Product, Sum
from cvxkernel.kernels.dot import Linear, Polynomial
from cvxkernel.kernels.stationary import Matern, Radial

MultiIndex = tuple[int, ...]
# Bounds on the error of an entry in the unit of `KernelOperator.entry_error`, from comparisons with
# 40-digit arithmetic. SciPy's Bessel function is the least accurate part where it is needed.
_ELEMENTARY_ERROR, _BESSEL_ERROR = 4.0, 16.0


def require_differentiable(kernel: Kernel, index: MultiIndex) -> None:
    """Raise unless all the kernel's functions have that derivative."""
    for size in range(len(index), 0, -1):  # the product rule needs the lower orders too
        for part in itertools.combinations(index, size):
            for local in _map_to_selected_columns(kernel, part):
                _require_locally_differentiable(kernel, local)


def require_gradient(kernel: Kernel) -> None:
    """Raise unless all the kernel's functions have first derivatives along every column."""
    if isinstance(kernel, Sum | Product):
        require_gradient(kernel.left)
        require_gradient(kernel.right)
    else:
        _require_locally_differentiable(kernel, (0,))


def _require_locally_differentiable(kernel: Kernel, index: MultiIndex) -> None:
    order = "first" if len(index) == 1 else "second"
    if isinstance(kernel, Sum | Product):
        require_differentiable(kernel.left, index)
        require_differentiable(kernel.right, index)
    elif not kernel.is_builtin:
        raise KernelError(
            f"Derivatives are known only for the built-in kernels and their sums and products, "
            f"not for {kernel!r}."
        )
    elif not isinstance(kernel, Constant | Linear | Polynomial) and not (
        isinstance(kernel, Radial) and kernel.smoothness > len(index)
    ):
        raise KernelError(
            f"{kernel!r} is not smooth enough: its functions have no {order} derivative. Use RBF, "
            f"or Matern with nu > {len(index)}."
        )


def estimate_derivative_error(kernel: Kernel) -> float:
    """The `entry_error` of the kernel's derivatives."""
    match kernel:
        case Sum():
            return max(map(estimate_derivative_error, (kernel.left, kernel.right))) + 1
        case Product():
            return sum(map(estimate_derivative_error, (kernel.left, kernel.right)))
        case Constant():
            return 1.0
        case Polynomial():
            return _ELEMENTARY_ERROR + kernel.degree
        case Matern() if kernel.nu < math.inf:
            return 2 * _ELEMENTARY_ERROR if kernel.nu % 1 == 0.5 else _BESSEL_ERROR
    return _ELEMENTARY_ERROR


def _map_to_selected_columns(kernel: Kernel, index: MultiIndex) -> list[MultiIndex]:
    """The chain rule's terms: none if the kernel ignores a column, several if it repeats one."""
    if kernel.columns is None:
        return [index]
    matches = ([k for k, read in enumerate(kernel.columns) if read == column] for column in index)
    return list(itertools.product(*matches))


def _split_index(index: MultiIndex) -> Iterator[tuple[MultiIndex, MultiIndex]]:
    """The product rule's terms: each way to divide the columns between two factors."""
    for mask in itertools.product((False, True), repeat=len(index)):
        complement = [not is_first for is_first in mask]
        yield tuple(itertools.compress(index, mask)), tuple(itertools.compress(index, complement))


def compute_derivative(
    kernel: Kernel, A: Array, B: Array, left: MultiIndex, right: MultiIndex
) -> Array:
    """The matrix of k(a, b), differentiated along `left` in a and along `right` in b."""
    if not (left or right):
        return kernel.compute_matrix(A, B)
    values = np.zeros((len(A), len(B)))
    for indices in itertools.product(*(_map_to_selected_columns(kernel, i) for i in (left, right))):
        values += _differentiate(
            kernel, kernel.select_columns(A), kernel.select_columns(B), *indices
        )
    return values


def _differentiate(
    kernel: Kernel, A: Array, B: Array, left: MultiIndex, right: MultiIndex
) -> Array | float:
    match kernel:
        case Sum():
            return sum(
                compute_derivative(k, A, B, left, right) for k in (kernel.left, kernel.right)
            )
        case Product():
            total: Array | float = 0.0
            terms = Counter(itertools.product(_split_index(left), _split_index(right)))
            for ((left_1, left_2), (right_1, right_2)), count in terms.items():
                if _is_zero(kernel.left, left_1 + right_1) or _is_zero(
                    kernel.right, left_2 + right_2
                ):
                    continue
                factor = count * compute_derivative(kernel.left, A, B, left_1, right_1)
                total = total + factor * compute_derivative(kernel.right, A, B, left_2, right_2)
            return total
        case Radial():
            return (-1) ** len(right) * _differentiate_radial(kernel, A, B, left + right)
        case Linear() | Polynomial():
            return _differentiate_dot(kernel, A, B, left, right)
    assert isinstance(kernel, Constant)
    return 0.0


def _is_zero(kernel: Kernel, index: MultiIndex) -> bool:
    is_constant = isinstance(kernel, Constant) or not _map_to_selected_columns(kernel, index)
    return bool(index) and is_constant


def _iterate_unpaired(index: MultiIndex) -> Iterator[MultiIndex]:
    """What remains of `index`, for each way to remove disjoint pairs of equal columns."""
    if not index:
        yield ()
        return
    first, rest = index[0], index[1:]
    yield from ((first, *unpaired) for unpaired in _iterate_unpaired(rest))
    for k, column in enumerate(rest):
        if column == first:
            yield from _iterate_unpaired(rest[:k] + rest[k + 1 :])


def _differentiate_radial(kernel: Radial, A: Array, B: Array, index: MultiIndex) -> Array:
    """The derivative in a, by Faa di Bruno's formula for a function of r^2 / 2.

    Each difference is divided by r, and the profile multiplied by it, so no factor is singular.
    """
    r, index = kernel.compute_radii(A, B), tuple(sorted(index))
    scales = np.broadcast_to(np.sqrt(kernel.get_metric_weights(A.shape[1])), A.shape[1])
    divisors = np.where(r > 0, r, np.inf)
    directions = {k: scales[k] * (A[:, k, None] - B[:, k]) / divisors for k in set(index)}
    total = np.zeros(r.shape)
    for unpaired, count in Counter(_iterate_unpaired(index)).items():
        term = kernel.differentiate_profile(r, (len(index) + len(unpaired)) // 2, len(unpaired))
        total += math.prod((directions[k] for k in unpaired), start=count * term)
    return scales[list(index)].prod() * total


def _differentiate_dot(
    kernel: Linear | Polynomial, A: Array, B: Array, left: MultiIndex, right: MultiIndex
) -> Array:
    """The derivative of a function of a . b. A column of `left` may pair with one of `right`."""
    products, total = A @ B.T, np.zeros((len(A), len(B)))
    for (left_paired, left_rest), (right_paired, right_rest) in itertools.product(
        _split_index(left), _split_index(right)
    ):
        if count := list(itertools.permutations(left_paired)).count(right_paired):
            term = kernel.differentiate_profile(products, len(left) + len(right_rest))
            factors = np.outer(A[:, right_rest].prod(axis=1), B[:, left_rest].prod(axis=1))
            total += count * term * factors
    return total


def compute_feature_derivative(kernel: Kernel, A: Array, index: MultiIndex) -> Array:
    """That derivative of `kernel.compute_features`, which must not be None."""
    A = kernel.select_columns(A)
    features = to_dense(kernel.compute_features(A))
    if not index:
        return features
    total = np.zeros(features.shape)
    for local in _map_to_selected_columns(kernel, index):
        match kernel:
            case Sum():
                operands = kernel.left, kernel.right
                total += np.hstack([compute_feature_derivative(k, A, local) for k in operands])
            case Product():
                for first, second in _split_index(local):
                    factor = compute_feature_derivative(kernel.left, A, first)
                    total += factor * compute_feature_derivative(kernel.right, A, second)
            case Polynomial():
                total += kernel.compute_monomials(A, local)
            case Linear() if len(local) == 1:
                total[:, local[0]] += 1.0
    return total


def compute_weighted_gradient(kernel: Kernel, A: Array, B: Array, weights: Array) -> Array:
    """G[o, i] = sum_j weights[o, i, j] times the gradient in a of k(A[i], B[j]).

    All the columns together cost a few evaluations of the kernel.
    """
    shape = len(weights), *A.shape
    A, B = kernel.select_columns(A), kernel.select_columns(B)
    match kernel:
        case Sum():
            local = compute_weighted_gradient(kernel.left, A, B, weights)
            local += compute_weighted_gradient(kernel.right, A, B, weights)
        case Product():
            local = np.zeros((len(weights), *A.shape))
            for first, second in (kernel.left, kernel.right), (kernel.right, kernel.left):
                if not isinstance(first, Constant):
                    scaled = weights * second.compute_matrix(A, B)
                    local += compute_weighted_gradient(first, A, B, scaled)
        case Radial():
            slopes = weights * kernel.differentiate_profile(kernel.compute_radii(A, B), 1)
            origin = np.median(B, axis=0)  # so that an offset in the data does not cancel
            local = slopes.sum(axis=2)[..., None] * (A - origin) - slopes @ (B - origin)
            local *= kernel.get_metric_weights(A.shape[1])
        case Linear() | Polynomial():
            local = (weights * kernel.differentiate_profile(A @ B.T, 1)) @ B
        case _:
            assert isinstance(kernel, Constant)
            return np.zeros(shape)
    if kernel.columns is None:
        return local
    gradient = np.zeros(shape)
    np.add.at(gradient, (..., list(kernel.columns)), local)  # type: ignore[arg-type]
    return gradient
