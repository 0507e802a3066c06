"""Rows of K that are derivatives of the function.

Such a row is a *tagged point*: its coordinates, and then two columns that each hold 1 plus a column
to differentiate along, or 0. With those as points, K is the Gram matrix of a `DerivativeKernel`.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from cvxkernel._arrays import Array, Matrix, convert_to_floats, convert_to_points, require_type
from cvxkernel._tables import align_columns
from cvxkernel.errors import InputError, InputTypeError
from cvxkernel.kernels.base import Kernel, resolve_column
from cvxkernel.kernels.differentiation import (
    MultiIndex,
    compute_derivative,
    compute_feature_derivative,
    compute_weighted_gradient,
    estimate_derivative_error,
    require_differentiable,
)
from cvxkernel.operators.derivative import TAG_COUNT, DerivativeOperator, find_value_rows
from cvxkernel.operators.pairwise import PairwiseOperator

_UNIT_SAMPLE_SIZE = 32  # a unit is needed only to within a small factor


@dataclass(frozen=True, eq=False, repr=False)
class Derivative:
    """A partial derivative of the function at some points, for `Gram(..., derivatives=[...])`.

    Args:
        points: One point per row, with the columns of X. It is copied.
        order: 1 or 2.
        column: The feature to differentiate along, by position or by a DataFrame's name. With
            `order=2`, a pair of features gives the mixed derivative.

    Examples:
        >>> from cvxkernel import Gram, Polynomial
        >>> K = Gram([1.0], Polynomial(degree=2, coef0=0), derivatives=[Derivative([3.0])])
        >>> K @ [1.0, 0.0]  # x^2 at 1, and its slope at 3
        array([1., 6.])
    """

    points: ArrayLike | Matrix
    order: int = 1
    column: int | str | tuple[int | str, int | str] = 0

    def __post_init__(self) -> None:
        convert_to_points(self.points, "points")
        is_integer = isinstance(self.order, Integral) and not isinstance(self.order, bool)
        if not is_integer or self.order not in (1, 2):
            raise InputError(f"order must be 1 or 2, but it is {self.order!r}.")
        if isinstance(self.column, list | tuple):
            if len(self.column) != self.order:
                raise InputError(
                    f"column must be one feature, or a pair with order=2, but it is "
                    f"{self.column!r} with order={self.order}. For a gradient, list one "
                    f"Derivative for each column."
                )
            object.__setattr__(self, "column", tuple(self.column))
        object.__setattr__(self, "points", copy.deepcopy(self.points))

    def __repr__(self) -> str:
        point_count = np.shape(self.points)[0]
        return f"Derivative({point_count} points, order={self.order}, column={self.column!r})"


@dataclass(frozen=True)
class DerivativeKernel(Kernel, is_builtin=True):
    """`base`, differentiated in each argument as that tagged point specifies."""

    base: Kernel
    accepts_objects = False

    def __post_init__(self) -> None:
        require_type("base", self.base, Kernel, "a Kernel")

    def __str__(self) -> str:
        return f"{self.base} with derivatives"

    @property
    def is_strictly_positive_definite(self) -> bool:
        """A derivative along a column that `base` ignores is a row of zeros."""
        return self.base.is_strictly_positive_definite and self.base.columns is None

    def pairwise(self, A: Matrix, B: Matrix) -> Array:
        values, column_groups = np.empty((len(A), len(B))), list(_iterate_groups(B))
        for left, rows, row_points in _iterate_groups(A):
            for right, columns, column_points in column_groups:
                block = compute_derivative(self.base, row_points, column_points, left, right)
                values[np.ix_(rows, columns)] = block
        return values

    def compute_features(self, A: Matrix) -> Matrix | None:
        if not self.base.is_builtin:
            return None
        first = self.base.compute_features(self.base.select_columns(A[:1, :-TAG_COUNT]))
        if first is None:
            return None
        features = np.empty((len(A), first.shape[1]))
        for index, rows, points in _iterate_groups(A):
            features[rows] = compute_feature_derivative(self.base, points, index)
        return features

    def make_operator(self, X: Matrix, may_compile: bool) -> PairwiseOperator:
        value_operator = self.base.make_operator(X[:, :-TAG_COUNT], may_compile)
        return DerivativeOperator(self, X, X, value_operator, estimate_derivative_error(self.base))

    @np.errstate(all="ignore")
    def compute_row_units(self, A: Array) -> Array:
        """For each row, the typical size of its derivative relative to that of the values."""
        sizes, is_value = np.empty(len(A)), find_value_rows(A)
        for _, rows, _ in _iterate_groups(A):
            sample = A[rows[:: 1 + rows.size // _UNIT_SAMPLE_SIZE]]
            sizes[rows] = np.sqrt(self.compute_diagonal(sample).mean())
        units = sizes / sizes[is_value.argmax()]
        return np.where(np.isfinite(units) & (units > 0), units, 1.0)

    def validate_tags(self, A: Array) -> None:
        """Raise unless each row of A specifies a derivative that exists."""
        if not np.isin(A[:, -TAG_COUNT:], np.arange(A.shape[1] - TAG_COUNT + 1)).all():
            raise InputError("A derivative is along a column that the points do not have.")
        for index, _, _ in _iterate_groups(A):
            require_differentiable(self.base, index)


def _iterate_groups(A: Array) -> Iterator[tuple[MultiIndex, Array, Array]]:
    """Each derivative that occurs in A, with its rows and their coordinates."""
    tags = A[:, -TAG_COUNT:].astype(np.intp)
    keys = tags[:, 0] * A.shape[1] + tags[:, 1]
    for key in np.unique(keys):
        rows = np.flatnonzero(keys == key)
        yield tuple(int(tag) - 1 for tag in tags[rows[0]] if tag), rows, A[rows, :-TAG_COUNT]


def tag_points(points: Matrix, index: MultiIndex = (), name: str = "X") -> Array:
    """The tagged points of that derivative."""
    tags = np.zeros((points.shape[0], TAG_COUNT))
    tags[:, : len(index)] = np.sort(index) + 1
    return np.hstack([convert_to_floats(points, name), tags])


def get_value_points(kernel: Kernel | None, X: Matrix) -> Matrix:
    """The points of a Gram matrix at which K c is the function's value."""
    return X[find_value_rows(X), :-TAG_COUNT] if isinstance(kernel, DerivativeKernel) else X


def append_derivatives(
    kernel: Kernel, X: Matrix, names: list[Hashable] | None, derivatives: Sequence[Derivative]
) -> tuple[Kernel, Matrix]:
    """The kernel and the points of K, with the rows of `derivatives` after those of X."""
    if not isinstance(derivatives, list | tuple) or not all(
        isinstance(derivative, Derivative) for derivative in derivatives
    ):
        raise InputTypeError(
            f"derivatives must be a list of ck.Derivative, but it is {derivatives!r}."
        )
    if not derivatives:
        return kernel, X
    parts, width = [], X.shape[1]
    for position, derivative in enumerate(derivatives):
        name, column = f"derivatives[{position}]", derivative.column
        columns = column if isinstance(column, tuple) else (column,) * derivative.order
        index = tuple(resolve_column(c, names, width, name) for c in columns)
        require_differentiable(kernel, index)
        points = convert_to_points(align_columns(derivative.points, names), "points")
        if points.shape[1] != width:
            raise InputError(
                f"The points of {name} must have {width} columns, as X does, but their shape is "
                f"{np.shape(derivative.points)}."
            )
        parts.append(tag_points(points, index, "points"))
    return DerivativeKernel(kernel), np.vstack([tag_points(X), *parts])


def compute_expansion_gradient(kernel: Kernel, points: Array, centres: Array, c: Array) -> Array:
    """G[o, i] = the gradient at points[i] of sum_j c[j, o] kernel(., centres[j])."""
    if not isinstance(kernel, DerivativeKernel):
        return compute_weighted_gradient(kernel, points, centres, c.T[:, None])
    gradient = np.zeros((c.shape[1], *points.shape))
    for index, rows, group in _iterate_groups(centres):
        if not index:
            gradient += compute_expansion_gradient(kernel.base, points, group, c[rows])
            continue
        for column in range(points.shape[1]):
            block = compute_derivative(kernel.base, points, group, (column,), index)
            gradient[..., column] += (block @ c[rows]).T
    return gradient
