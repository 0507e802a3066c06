"""K c, c'Kc and its square root as cvxpy atoms, which form K only when a solver needs it."""

from collections.abc import Hashable
from typing import Protocol

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxkernel import _cvxpy
from cvxkernel._arrays import Array, Matrix, flatten_column_major, require_memory, to_dense
from cvxkernel.errors import InputError
from cvxkernel.functions.atoms import LinearOperatorAtom, expand_to_columns
from cvxkernel.operators.base import KernelOperator
from cvxkernel.operators.factors import Factor

# Measured: cvxpy's copies of a dense matrix and the solver's factorisation of it.
_CONIC_BYTES_PER_ENTRY = 150.0


class KernelMatrix(Protocol):
    """What the atoms need of a `Gram`."""

    @property
    def n(self) -> int: ...

    @property
    def operator(self) -> KernelOperator: ...

    @property
    def matrix(self) -> Array: ...

    @property
    def factor(self) -> Factor: ...


def require_row_count(shape: tuple[int, ...], row_count: int) -> None:
    if len(shape) not in (1, 2) or shape[0] != row_count:
        raise InputError(
            f"c must have one row per row of K, {row_count}, but its shape is {shape}."
        )


def require_conic_memory(entry_count: float) -> None:
    require_memory(
        _CONIC_BYTES_PER_ENTRY * entry_count,
        "A conic solve of this model",
        'Use ck.solve(problem, solver="NATIVE"), or a low-rank kernel: Gram(X, kernel, rank=500).',
    )


class _GramAtom[GramT: KernelMatrix](_cvxpy.RewrittenAtom):
    def __init__(self, c: Array | cp.Expression, gram: GramT) -> None:
        self.gram = gram
        require_row_count(np.shape(c) if not isinstance(c, cp.Expression) else c.shape, gram.n)
        super().__init__(c)

    def get_data(self) -> list[GramT]:
        return [self.gram]

    @property
    def key(self) -> Hashable:
        return type(self).__name__, id(self.gram), self.args[0].id


class KernelProduct(_GramAtom, LinearOperatorAtom):
    """K c."""

    def name(self) -> str:
        return f"K @ {self.args[0].name()}"

    def build_matrix(self) -> Array:
        require_conic_memory(self.gram.n**2)
        return self.gram.matrix

    def numeric(self, values: list[Array]) -> Array:
        return self.gram.operator.multiply_coefficients(np.asarray(values[0], dtype=float))


class FactorProduct(_GramAtom, LinearOperatorAtom):
    """F'c, where K = F F'."""

    def name(self) -> str:
        return f"F.T @ {self.args[0].name()}"

    def build_matrix(self) -> Matrix:
        return get_conic_factor(self.gram).T

    def shape_from_args(self) -> tuple[int, ...]:
        return self.build_matrix().shape[0], *self.args[0].shape[1:]

    def numeric(self, values: list[Array]) -> Array:
        return self.gram.factor.F.T @ values[0]


def get_conic_factor(gram: KernelMatrix) -> sp.csr_array:
    """F as a sparse matrix, so that solvers see that it is triangular."""
    features = gram.operator.features
    require_conic_memory(gram.n**2 if features is None else features.size)
    return sp.csr_array(gram.factor.F)


class _ScalarGramAtom(_GramAtom):
    needs_cone = True

    def shape_from_args(self) -> tuple[int, ...]:
        return ()


class KernelQuad(_ScalarGramAtom):
    """c'Kc, summed over the columns of c."""

    def name(self) -> str:
        return f"kernel_quad({self.args[0].name()}, K)"

    def is_quadratic(self) -> bool:
        return bool(self.args[0].is_affine())

    def is_qpwa(self) -> bool:
        return self.is_quadratic()

    def has_quadratic_term(self) -> bool:
        return True

    def numeric(self, values: list[Array]) -> float:
        c, operator = to_dense(values[0]).astype(float).reshape(self.gram.n, -1), self.gram.operator
        if c.shape[1] == 1:
            return max(operator.compute_quadratic_form(c[:, 0])[0], 0.0)
        pairs = zip(c.T, operator.multiply_coefficients(c).T, strict=True)
        return max(sum(operator.compute_quadratic_form(*pair)[0] for pair in pairs), 0.0)

    def compute_jacobian(self, x: Array) -> sp.csc_array:
        return sp.csc_array(
            2 * flatten_column_major(self.gram.operator.multiply_coefficients(x))[:, None]
        )

    def build_quadratic_matrix(self) -> Matrix:
        return expand_to_columns(
            KernelProduct(self.args[0], self.gram).build_matrix(), self.args[0]
        )

    def rewrite(
        self, x: cp.Expression, power_cones: bool
    ) -> tuple[cp.Expression, list[cp.Constraint]]:
        return cp.sum_squares(FactorProduct(x, self.gram)), []


class KernelNorm(_ScalarGramAtom):
    """sqrt(c'Kc), the norm of the function in the kernel's Hilbert space."""

    def name(self) -> str:
        return f"kernel_norm({self.args[0].name()}, K)"

    def numeric(self, values: list[Array]) -> float:
        return KernelQuad(self.args[0], self.gram).numeric(values) ** 0.5

    def compute_jacobian(self, x: Array) -> sp.csc_array:
        return KernelQuad(self.args[0], self.gram).compute_jacobian(x) / (
            2 * self.numeric([x]) or 1.0
        )

    def rewrite(
        self, x: cp.Expression, power_cones: bool
    ) -> tuple[cp.Expression, list[cp.Constraint]]:
        return cp.norm(cp.vec(FactorProduct(x, self.gram), order="F"), 2), []
