"""The Gram matrix: immutable, and evaluated on first use."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NoReturn

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike, DTypeLike
from scipy.linalg import solve_triangular

from cvxkernel._arrays import (
    Array,
    Matrix,
    convert_to_floats,
    find_nonzero_rows,
    require_flag,
    require_memory,
    to_dense,
)
from cvxkernel._tables import get_column_names
from cvxkernel.errors import InputError, InputTypeError
from cvxkernel.functions.expression_utils import are_structurally_equal
from cvxkernel.kernels.atoms import KernelNorm, KernelProduct, KernelQuad, require_row_count
from cvxkernel.kernels.backends import make_backend
from cvxkernel.kernels.base import Kernel, KernelFunction, convert_to_kernel, require_finite
from cvxkernel.kernels.derivative import Derivative, DerivativeKernel, append_derivatives
from cvxkernel.kernels.dot import Linear
from cvxkernel.kernels.expansion import Expansion, make_linear_expansion
from cvxkernel.kernels.fingerprint import compute_fingerprint
from cvxkernel.kernels.objects import is_object_array
from cvxkernel.kernels.source import GramSource, make_kernel_source, make_matrix_source
from cvxkernel.operators.base import KernelOperator, scatter_rows
from cvxkernel.operators.cache_policy import MAX_SMALL_ROWS, get_active_policy
from cvxkernel.operators.derivative import TAG_COUNT
from cvxkernel.operators.factors import Factor, compute_pivoted_cholesky
from cvxkernel.operators.features import FeatureOperator
from cvxkernel.operators.offloaded import Backend

if TYPE_CHECKING:
    from distributed import Client

_MAX_FEATURE_COUNT = 1500  # with more, a Newton step in the features costs more than in the kernel
_SUM_ADVICE = (
    "K1 + K2 needs two Gram matrices of the same points, without factors or options. Add the "
    "kernels instead, as in ck.Gram(X, 2 * k1 + k2), or the functions: K1 @ c1 + K2 @ c2."
)


@dataclass(frozen=True, eq=False)
class _ScaledGram:
    """The left operand of `-K @ c` or `2 * K @ c`."""

    factor: float | cp.Expression
    gram: Gram

    def __matmul__(self, c: ArrayLike | cp.Expression) -> cp.Expression:
        return self.factor * (self.gram @ c)

    def __add__(self, other: object) -> NoReturn:
        raise InputTypeError(_SUM_ADVICE)

    __radd__ = __add__


@dataclass(frozen=True, eq=False)
class _GramRows:
    """The left operand of `K[rows] @ c`."""

    gram: Gram
    rows: Any

    def __matmul__(self, c: ArrayLike | cp.Expression) -> cp.Expression:
        return (self.gram @ c)[self.rows]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        rows = np.arange(self.gram.n)[self.rows]
        block = self.gram.operator.compute_block(np.ravel(rows), slice(None))
        return np.asarray(block.reshape(*np.shape(rows), -1), dtype=dtype)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Gram:
    """K[i, j] = kernel(X[i], X[j]), formed only when something needs it. `K @ c` is affine in c.

    Args:
        X: One point per row: an array, a sparse matrix or a DataFrame. It is copied.
            For a kernel of your own, also a list of strings, graphs or other objects.
        kernel: A `Kernel`, or a function k(A, B).
        rank: Use a kernel of at most this rank instead, found by randomly pivoted Cholesky.
            Predictions and certificates are then that kernel's.
        seed: Seeds the choice of pivots.
        derivatives: After the values at X, `K @ c` lists each `Derivative` of the function at its
            points, in order. c has one entry for each of all those rows.
        assume_psd: Skip the check that a kernel of your own is positive semidefinite. Solutions
            and certificates then state the assumption.
        device: "cuda" computes large kernel products on a GPU, for fits and predictions.
        client: A `dask.distributed.Client`, whose workers compute those products.

    Examples:
        >>> from cvxkernel import Linear
        >>> Gram([1.0, 2.0], Linear()) @ [1.0, 1.0]
        array([3., 6.])
    """

    X: Matrix | None  # X and kernel are None for a precomputed matrix
    kernel: Kernel | None
    rank: int | None
    seed: int
    assume_psd: bool
    _column_names: list[Hashable] | None
    _known_source: GramSource | None
    _backend: Backend | None
    __array_ufunc__ = None

    def __init__(
        self,
        X: ArrayLike | Matrix,
        kernel: Kernel | KernelFunction | None,
        rank: int | None = None,
        seed: int = 0,
        *,
        derivatives: Sequence[Derivative] = (),
        assume_psd: bool = False,
        device: str = "cpu",
        client: Client | None = None,
        _backend: Backend | None = None,
        _column_names: list[Hashable] | None = None,
        _known_source: GramSource | None = None,
    ) -> None:
        if _known_source is None:  # otherwise the arguments come from a checked Gram or matrix
            _validate_options(rank, seed, assume_psd)
            _column_names = get_column_names(X)
            kernel = convert_to_kernel(kernel)
            points = kernel.convert_points(X)
            kernel = kernel.resolve_columns(_column_names, points.shape[1])
            kernel, X = append_derivatives(kernel, points, _column_names, derivatives)
            _backend = make_backend(device, client, kernel, X)
        values = X, kernel, rank, seed, assume_psd, _column_names, _known_source, _backend
        for field, value in zip(fields(self), values, strict=True):
            object.__setattr__(self, field.name, value)

    @classmethod
    def from_matrix(cls, K: ArrayLike | Matrix, *, assume_psd: bool = False) -> Gram:
        """A precomputed matrix, which must be symmetric and positive semidefinite.

        `assume_psd=True` skips the factorisation or Lanczos test that checks the latter.
        """
        require_flag("assume_psd", assume_psd)
        source = make_matrix_source(K, assume_psd)
        return cls(None, None, assume_psd=assume_psd, _known_source=source)

    def __repr__(self) -> str:
        rank = f", rank={self.rank}" if self.rank else ""
        return f"Gram({self.n} rows, {self.kernel or 'precomputed'}{rank})"

    def __matmul__(self, c: ArrayLike | cp.Expression) -> Any:
        if isinstance(c, cp.Expression):
            return KernelProduct(c, self)
        c = convert_to_floats(c, "c")
        require_row_count(c.shape, self.n)
        return self.multiply(c)

    def __rmatmul__(self, c: ArrayLike | cp.Expression) -> Any:
        return (self @ (c if isinstance(c, cp.Expression) else convert_to_floats(c, "c")).T).T

    def __mul__(self, factor: float | cp.Expression) -> _ScaledGram:
        if not isinstance(factor, Real) and getattr(factor, "shape", None) != ():
            raise InputTypeError("K * needs one number. Write K @ c, or cp.multiply(y, K @ c).")
        return _ScaledGram(factor, self)

    __rmul__ = __mul__

    def __neg__(self) -> _ScaledGram:
        return self * -1

    def __add__(self, other: object) -> Gram:
        """The Gram matrix of the sum of two kernels on the same points."""
        if not (isinstance(other, Gram) and self.shape == other.shape):
            raise InputTypeError(_SUM_ADVICE)
        assume_psd = self.assume_psd or other.assume_psd
        if self.kernel is None or other.kernel is None:
            return Gram.from_matrix(self.matrix + other.matrix, assume_psd=assume_psd)
        pair = self, other
        is_plain = all(
            not (g.rank or g._backend or isinstance(g.kernel, DerivativeKernel)) for g in pair
        )
        is_same_table = self._column_names == other._column_names
        if not (is_plain and is_same_table and are_structurally_equal(self.X, other.X)):
            raise InputTypeError(_SUM_ADVICE)
        total = Gram(self.X, self.kernel + other.kernel, assume_psd=assume_psd)
        return replace(total, _column_names=self._column_names, _known_source=total._source)

    def __radd__(self, other: object) -> Gram:
        """Lets `sum` start from 0."""
        return self if isinstance(other, int) and other == 0 else self + other

    def __getitem__(self, rows: Any) -> _GramRows:
        """Some rows of K, for `K[rows] @ c`."""
        if isinstance(rows, tuple):
            if len(rows) != 2 or not (isinstance(rows[1], slice) and rows[1] == slice(None)):
                raise InputTypeError(
                    "Only rows of K can be selected, as in K[rows] @ c. For a submatrix, write "
                    "ck.Gram(X[rows], kernel); for entries, np.asarray(K)."
                )
            rows = rows[0]
        try:
            np.arange(self.n)[rows]
        except IndexError as error:
            raise InputError(f"K has {self.n} rows, so K[rows] fails: {error}.") from error
        return _GramRows(self, rows)

    __iter__ = None  # `__getitem__` does not make K a sequence

    @property
    def T(self) -> Gram:
        """K itself, which is symmetric."""
        return self

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.matrix, dtype=dtype)

    @cached_property
    def n(self) -> int:
        return (self.operator if self.X is None else self.X).shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.n, self.n

    @cached_property
    def _source(self) -> GramSource:
        if self._known_source is not None:
            return self._known_source
        assert self.kernel is not None
        return make_kernel_source(
            self.kernel, self.X, self.rank, self.seed, self.assume_psd, self._backend
        )

    @property
    def operator(self) -> KernelOperator:
        return self._source.operator

    @cached_property
    def diagonal(self) -> Array:
        return require_finite(self.operator.diagonal)

    @property
    def notes(self) -> list[str]:
        """What a certificate must state about K."""
        return self._source.notes

    @property
    def features(self) -> Matrix | None:
        """F with K = F F' by definition, not just to rounding."""
        return self.operator.features

    @property
    def has_few_features(self) -> bool:
        """Whether problems are best solved for the weights of the features."""
        max_count = np.inf if self.rank else min(self.n, _MAX_FEATURE_COUNT)
        return self.features is not None and self.features.shape[1] <= max_count

    @property
    def is_strictly_positive_definite(self) -> bool:
        """Whether the kernel's functions can take any values on rows with different labels."""
        return self.kernel is not None and self.kernel.is_strictly_positive_definite

    @property
    def is_small(self) -> bool:
        """Whether K, or the matrix that it was selected from, is too small to repay compilation."""
        return self._known_source.is_small if self._known_source else self.n <= MAX_SMALL_ROWS

    @cached_property
    def matrix(self) -> Array:
        """K as an array, which the caller must not modify."""
        job = f"The {self.n} x {self.n} kernel matrix"
        require_memory(8.0 * self.n**2, job, "ck.solve needs no such array.")
        return require_finite(self.operator.to_array())

    @property
    def unrepaired_matrix(self) -> Array:
        """`matrix`, or a precomputed matrix as it was before a repair of its rounding errors."""
        given = self._source.unrepaired_matrix
        return self.matrix if given is None else given

    @cached_property
    def factor(self) -> Factor:
        """F with K = F F' to rounding, and with as few columns as that allows."""
        if self.features is not None and self.features.shape[1] <= self.n:
            return Factor(self.features)
        return compute_pivoted_cholesky(self.matrix)

    @cached_property
    def row_labels(self) -> Array:
        """A label for each row, shared only by rows on which all the kernel's functions agree."""
        if self.kernel is None or self.X is None:
            return _label_equal_rows(self.matrix)
        columns = self.kernel.columns
        return _label_equal_rows(self.X if columns is None else self.X[:, list(columns)])

    def select_submatrix(self, rows: Array) -> Gram:
        """The Gram matrix of some of the points, which reuses this one's cache and checks."""
        if np.array_equal(rows, np.arange(self.n)):
            return self
        operator = self.operator.select_submatrix(rows)
        source = replace(self._source, operator=operator, unrepaired_matrix=None)
        return replace(self, X=None if self.X is None else self.X[rows], _known_source=source)

    def with_cache(self, problem_count: int = 1) -> Gram:
        """The same matrix, cached if it fits and is worth it for `problem_count` problems."""
        if self.X is None or self.has_few_features:
            return self
        policy = get_active_policy()
        return self.with_operator(
            policy.cache_for_reuse(self.operator, problem_count, self.X.shape[1])
        )

    def with_matrix(self) -> Gram:
        """The same matrix, as one array if that fits."""
        return self.with_operator(get_active_policy().cache_as_matrix(self.operator))

    def with_operator(self, operator: KernelOperator) -> Gram:
        """The same matrix, read through an `operator` that has the same entries."""
        if operator is self.operator:
            return self
        return replace(self, _known_source=replace(self._source, operator=operator))

    def multiply(self, c: Array) -> Array:
        """K c, in float64."""
        return self.operator.multiply_coefficients(c)

    def make_expansion(self, c: Array, rows: Array | None = None) -> Expansion:
        """The function sum_j c[j] k(., X[j]), to evaluate at new points; X[rows[j]] with `rows`."""
        support, source, names = find_nonzero_rows(c), self._source, self._column_names
        rows = np.arange(self.n) if rows is None else rows
        if self.X is None or self.kernel is None:
            return Expansion(None, rows[support], c[support], self.n)
        if source.fingerprint is not None:
            source.fingerprint.require_unchanged()
        if source.basis is not None:
            w = FeatureOperator(self.features).project_coefficients(scatter_rows(c, rows, self.n))
            centres = source.basis.centres
            weights = solve_triangular(source.basis.lower, w, lower=True, trans="T")
        elif type(self.kernel) is Linear:
            operator = self.operator
            if self.kernel.columns or not isinstance(operator, FeatureOperator):
                operator = FeatureOperator(self.X)
            w = operator.project_coefficients(scatter_rows(c, rows, self.n))
            return make_linear_expansion(w, self.kernel, names)
        else:
            centres, weights = self.X[rows[support]], c[support]
        fingerprint = compute_fingerprint(self.kernel, centres)
        width = self.X.shape[1] - TAG_COUNT * isinstance(self.kernel, DerivativeKernel)
        return Expansion(self.kernel, centres, weights, width, names, fingerprint, self._backend)


def _validate_options(rank: int | None, seed: int, assume_psd: bool) -> None:
    require_flag("assume_psd", assume_psd)
    try:
        np.random.default_rng(seed)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The seed must be a nonnegative integer or a random generator, not {seed!r}."
        ) from error
    if rank is not None and (isinstance(rank, bool) or not isinstance(rank, Integral) or rank < 1):
        raise InputError(f"rank must be a positive whole number, but it is {rank!r}.")


def _label_equal_rows(rows: Matrix) -> Array:
    if sp.issparse(rows):
        rows = sp.csr_array(rows, copy=True)
        rows.eliminate_zeros()
        rows.sort_indices()
        spans = map(slice, rows.indptr[:-1], rows.indptr[1:])
        keys = [rows.indices[span].tobytes() + rows.data[span].tobytes() for span in spans]
    elif is_object_array(rows):  # any other object is known to equal only itself
        keys = [
            repr([x if type(x) in (str, bytes, int, float) else [id(x)] for x in row]).encode()
            for row in rows
        ]
    else:
        keys = [row.tobytes() for row in to_dense(rows) + 0.0]  # adding 0.0 turns -0.0 into 0.0
    labels: dict[bytes, int] = {}
    return np.array([labels.setdefault(key, len(labels)) for key in keys])


def kernel_quad(c: ArrayLike | cp.Expression, K: Gram | ArrayLike) -> cp.Expression:
    """The convex atom c'Kc; for a matrix c, the trace of c'Kc. K is a `Gram` or an array.

    Examples:
        >>> float(kernel_quad([1.0, 1.0], [[2.0, 1.0], [1.0, 2.0]]).value)
        6.0
    """
    return KernelQuad(*_convert_arguments(c, K))


def kernel_norm(c: ArrayLike | cp.Expression, K: Gram | ArrayLike) -> cp.Expression:
    """The convex atom sqrt(c'Kc). K is a `Gram` or an array."""
    return KernelNorm(*_convert_arguments(c, K))


def _convert_arguments(
    c: ArrayLike | cp.Expression, K: Gram | ArrayLike
) -> tuple[Array | cp.Expression, Gram]:
    if isinstance(c, list | tuple) and any(isinstance(entry, cp.Expression) for entry in c):
        raise InputTypeError("c must be one cvxpy expression, not a list of them. Use cp.hstack.")
    c = c if isinstance(c, cp.Expression) else convert_to_floats(c, "c")
    return c, K if isinstance(K, Gram) else Gram.from_matrix(K)
