"""What a kernel is, and the sums and products of kernels."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from cvxkernel._arrays import (
    Array,
    Matrix,
    convert_to_floats,
    convert_to_points,
    require,
    require_signature,
    require_type,
    to_dense,
)
from cvxkernel._tables import align_columns, get_column_names
from cvxkernel._threads import make_slices
from cvxkernel.errors import InputError, InputTypeError, KernelError
from cvxkernel.kernels.objects import contains_objects, convert_to_objects, is_object_array
from cvxkernel.operators.pairwise import PairwiseOperator

KernelFunction = Callable[[Matrix, Matrix], Any]
Columns = Sequence[int] | Sequence[str] | None
_DIAGONAL_BLOCK_ROWS = 64  # amortises a call of `pairwise` without many off-diagonal entries


@dataclass(frozen=True)
class Kernel:
    """k(x, x'). A new kernel subclasses this and defines `pairwise`.

    Kernels are closed under `+`, `*` and positive scaling. `columns` restricts one to some
    features, by position or by a DataFrame's names.

    Examples:
        >>> from cvxkernel import RBF, Linear
        >>> (2 * RBF(gamma=1.0) + Linear(columns=[1]))([[0, 3]], [[0, 3]])
        array([[11.]])
    """

    columns: Columns = field(default=None, kw_only=True)
    accepts_sparse: ClassVar[bool] = False
    accepts_objects: ClassVar[bool] = True  # whether `pairwise` may get strings or other objects
    prefers_float32: ClassVar[bool] = False  # whether `pairwise` is faster on float32 points
    _is_builtin_class: ClassVar[bool] = False

    def __init_subclass__(cls, is_builtin: bool = False) -> None:
        """`is_builtin` is not inherited, since a subclass may change `pairwise`."""
        super().__init_subclass__()
        cls._is_builtin_class = is_builtin

    def pairwise(self, A: Matrix, B: Matrix) -> Array:
        """The matrix of k(a, b) over the rows a of A and b of B."""
        raise InputTypeError(f"{type(self).__name__} must define pairwise(A, B).")

    def compute_diagonal(self, A: Matrix) -> Array:
        """k(a, a) for each row."""
        blocks = (
            self.pairwise(A[rows], A[rows])
            for rows in make_slices(A.shape[0], _DIAGONAL_BLOCK_ROWS)
        )
        return np.concatenate([np.diagonal(to_dense(block)) for block in blocks])

    def compute_features(self, A: Matrix) -> Matrix | None:
        """F with k(a, b) = F(a) . F(b), if there are few enough features to list."""
        return None

    def make_operator(self, X: Matrix, may_compile: bool) -> PairwiseOperator:
        """The fastest operator of k(X, X). It loads numba only if `may_compile`."""
        return PairwiseOperator(self, X, X)

    @property
    def is_builtin(self) -> bool:
        """Whether it is positive semidefinite by construction, and so needs no checking."""
        return self._is_builtin_class and all(
            operand.is_builtin for operand in self._get_operands().values()
        )

    @property
    def is_strictly_positive_definite(self) -> bool:
        """Whether K is positive definite on any points that differ in the columns it reads."""
        return False

    def __call__(self, A: ArrayLike | Matrix, B: ArrayLike | Matrix | None = None) -> Array:
        points, names = self.convert_points(A, "A"), get_column_names(A)
        convert = convert_to_objects if is_object_array(points) else convert_to_points
        others = points if B is None else convert(align_columns(B, names), "B")
        if others.shape[1] != points.shape[1]:
            raise InputError(
                f"A and B must have the same number of columns, but their shapes are "
                f"{points.shape} and {others.shape}."
            )
        return self.resolve_columns(names, points.shape[1]).compute_matrix(points, others)

    def reads_objects(self, data: ArrayLike | Matrix) -> bool:
        """Whether `data` holds points other than rows of numbers, and this kernel may take them."""
        return self.accepts_objects and not self.is_builtin and contains_objects(data)

    def convert_points(self, data: ArrayLike | Matrix, name: str = "X") -> Matrix:
        """A checked copy of `data`, with one point per row."""
        return (convert_to_objects if self.reads_objects(data) else convert_to_points)(data, name)

    def select_columns(self, A: Matrix) -> Matrix:
        """The columns that this kernel reads, in a format that it accepts."""
        A = A if self.columns is None else A[:, list(self.columns)]
        if is_object_array(A) and not self.accepts_objects:
            return convert_to_floats(A, f"The input of {self!r}")
        if is_object_array(A):  # a sum or product passes the table on to its operands
            return A[:, 0] if A.shape[1] == 1 and not self._get_operands() else A
        return A if self.accepts_sparse else to_dense(A)

    @np.errstate(all="ignore")
    def compute_matrix(self, A: Matrix, B: Matrix) -> Array:
        """`pairwise` on the selected columns of A and B, with its result checked."""
        values = to_dense(self.pairwise(self.select_columns(A), self.select_columns(B)))
        if values.dtype.kind not in "biuf":
            values = convert_to_floats(values, "The result of a kernel k(A, B)")
        if values.shape != (A.shape[0], B.shape[0]):
            raise KernelError(
                f"A kernel k(A, B) must return one row per row of A and one column per row of B, "
                f"here {(A.shape[0], B.shape[0])}, but it returned the shape {values.shape}."
            )
        return require_finite(values.astype(float if is_object_array(A) else A.dtype, copy=False))

    def resolve_columns(self, names: Iterable[Hashable] | None, column_count: int) -> Self:
        """This kernel with its columns as checked indices."""
        changes: dict[str, Any] = {
            name: operand.resolve_columns(names, column_count)
            for name, operand in self._get_operands().items()
        }
        if self.columns is not None:
            is_sequence = isinstance(self.columns, Collection) and np.iterable(self.columns)
            if not is_sequence or isinstance(self.columns, str) or len(self.columns) == 0:
                raise InputTypeError(
                    f"columns must be a non-empty list of positions or names, not {self.columns!r}."
                )
            changes["columns"] = tuple(
                resolve_column(c, names, column_count, "The kernel") for c in self.columns
            )
        return dataclasses.replace(self, **changes) if changes else self

    def _get_operands(self) -> dict[str, Kernel]:
        return {
            name: operand for name, operand in vars(self).items() if isinstance(operand, Kernel)
        }

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters, named as scikit-learn's searches expect."""
        params = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        for name, operand in self._get_operands().items() if deep else ():
            params |= {f"{name}__{key}": value for key, value in operand.get_params().items()}
        return params

    def with_params(self, **params: Any) -> Self:
        """A copy with other parameters; `left__gamma` names a parameter of an operand."""
        unknown = set(params) - set(self.get_params())
        if unknown:
            raise InputError(f"{type(self).__name__} has no parameter {min(unknown)!r}.")
        changes = {name: value for name, value in params.items() if "__" not in name}
        for name, operand in self._get_operands().items():
            prefix = f"{name}__"
            operand_params = {
                k.removeprefix(prefix): v for k, v in params.items() if k.startswith(prefix)
            }
            if operand_params:
                changes[name] = convert_to_kernel(changes.get(name, operand)).with_params(
                    **operand_params
                )
        return dataclasses.replace(self, **changes)

    def __sklearn_clone__(self) -> Self:
        return self

    def __add__(self, other: Kernel | KernelFunction | float) -> Kernel:
        return Sum(self, convert_to_kernel(Constant(other) if isinstance(other, Real) else other))

    def __mul__(self, other: Kernel | KernelFunction | float) -> Kernel:
        return Product(
            self, convert_to_kernel(Constant(other) if isinstance(other, Real) else other)
        )

    __radd__ = __add__
    __rmul__ = __mul__
    __array_ufunc__ = None


def resolve_column(
    column: object, names: Iterable[Hashable] | None, column_count: int, reader: str
) -> int:
    """The index of a column, given by position or name. `reader` is the subject of any error."""
    labels = [] if names is None else list(names)
    if isinstance(column, str):
        if column not in labels:
            raise InputError(f"{reader} reads the column {column!r}, which X does not have.")
        return labels.index(column)
    if isinstance(column, bool) or not isinstance(column, int | np.integer):
        raise InputTypeError(f"columns must hold integer positions or names, not {column!r}.")
    if not -column_count <= column < column_count:
        if column in labels:
            return labels.index(column)
        raise InputError(f"{reader} reads column {column}, but X has {column_count} columns.")
    if column in labels and labels[column] != column:
        raise InputError(
            f"columns={[int(column)]} is ambiguous: X has a column named {column}, and the column "
            f"at that position is named {labels[column]!r}. Pass X.rename(columns=str) to select "
            f"by name, or X.to_numpy() to select by position."
        )
    return int(column) % column_count


def require_finite(values: Array) -> Array:
    if not np.isfinite(values).all():
        raise KernelError("The kernel's values are NaN or overflow float64. Rescale X.")
    return values


def require_positive(name: str, value: object, *, or_zero: bool = False) -> None:
    if not isinstance(value, Real):
        raise InputTypeError(f"{name} must be a number, but it is {value!r}.")
    number = float(convert_to_floats(value, name)) if isinstance(value, int) else float(value)
    is_valid = np.isfinite(number) and (number >= 0 if or_zero else number > 0)
    require(
        is_valid, value, f"{name} must be {'nonnegative' if or_zero else 'positive'} and finite"
    )


def convert_to_kernel(kernel: object) -> Kernel:
    if isinstance(kernel, Kernel):
        return kernel
    if isinstance(kernel, type) or not callable(kernel):
        raise InputTypeError(
            f"kernel must be a Kernel, such as ck.RBF(gamma=0.5), or a function k(A, B), "
            f"but it is {kernel!r}."
        )
    require_signature("A kernel function k(A, B)", kernel, 2)
    if hasattr(kernel, "requires_vector_input"):
        cls = GaussianProcessKernel if kernel.requires_vector_input else Custom
        return cls(copy.deepcopy(kernel))  # `set_params` changes it in place
    return Custom(kernel)


@dataclass(frozen=True)
class Custom(Kernel):
    """A user's function k(A, B)."""

    function: KernelFunction
    accepts_sparse = True

    def pairwise(self, A: Matrix, B: Matrix) -> Array:
        return self.function(A, B)


class GaussianProcessKernel(Custom):
    """A kernel of `sklearn.gaussian_process.kernels` on vectors, called as k(A, B)."""

    accepts_sparse = accepts_objects = False


@dataclass(frozen=True)
class Constant(Kernel, is_builtin=True):
    """k(x, x') = value."""

    value: float
    accepts_sparse = True

    def __post_init__(self) -> None:
        require_positive("A number that scales or is added to a kernel", self.value)

    def pairwise(self, A: Matrix, B: Matrix) -> Array:
        return np.full((A.shape[0], B.shape[0]), float(self.value))

    def compute_diagonal(self, A: Matrix) -> Array:
        return np.full(A.shape[0], float(self.value))

    def compute_features(self, A: Matrix) -> Matrix:
        return np.sqrt(self.compute_diagonal(A))[:, None]


@dataclass(frozen=True)
class _BinaryKernel(Kernel):
    left: Kernel
    right: Kernel
    accepts_sparse = True
    combine: ClassVar[np.ufunc]

    def __post_init__(self) -> None:
        for name in ("left", "right"):
            require_type(name, getattr(self, name), Kernel, "a Kernel")

    def pairwise(self, A: Matrix, B: Matrix) -> Array:
        return self.combine(self.left.compute_matrix(A, B), self.right.compute_matrix(A, B))

    def compute_diagonal(self, A: Matrix) -> Array:
        return self.combine(
            *(k.compute_diagonal(k.select_columns(A)) for k in (self.left, self.right))
        )

    def _compute_operand_features(self, A: Matrix) -> list[Array] | None:
        features = [k.compute_features(k.select_columns(A)) for k in (self.left, self.right)]
        return features if all(isinstance(operand, np.ndarray) for operand in features) else None  # type: ignore[return-value]


class Sum(_BinaryKernel, is_builtin=True):
    """left + right."""

    combine = np.add

    def compute_features(self, A: Matrix) -> Matrix | None:
        features = self._compute_operand_features(A)
        return None if features is None else np.hstack(features)


class Product(_BinaryKernel, is_builtin=True):
    """left * right."""

    combine = np.multiply

    def compute_features(self, A: Matrix) -> Matrix | None:
        features = self._compute_operand_features(A)
        return (
            features[0] * features[1]
            if features and min(p.shape[1] for p in features) == 1
            else None
        )
