"""Newton's linear system, in the kernel's coefficients or in a few features."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from cvxkernel._arrays import Array, Matrix
from cvxkernel._threads import make_slices, map_in_threads
from cvxkernel.duality.linear_programs import ROUNDING_TOLERANCE
from cvxkernel.functions.block_diagonal import BlockDiagonal
from cvxkernel.operators.base import ALL, KernelOperator
from cvxkernel.operators.cache_policy import CachePolicy
from cvxkernel.operators.composite import SeparableOperator, make_row_operator
from cvxkernel.operators.features import FeatureOperator
from cvxkernel.operators.weighted_gram import TASK_COUNT, compute_weighted_gram
from cvxkernel.solvers.newton.krylov import KrylovSolver, SaddleSolution, SaddleSystem
from cvxkernel.solvers.newton.linear_algebra import factorize_cholesky
from cvxkernel.solvers.newton.preconditioner import get_output_count

_MIN_TASK_ENTRIES = 10**6  # a smaller product does not repay its dispatch to a thread
_MAX_ALWAYS_DIRECT_SIZE = 600  # up to this many rows, a factorisation is faster than a sketch
_KRYLOV_TOLERANCES = 0.15, 1e-2, 1e-3, 1e-4  # tried in order, until the step is a descent direction
_ROTATED_KRYLOV_TOLERANCES = 0.03, *_KRYLOV_TOLERANCES[1:]  # no later step reuses such a basis
_MAX_KRYLOV_PRODUCTS = 300  # for systems too large to factorise; the next step reuses the basis
_MIN_DESCENT = 0.25  # an inexact step must have this fraction of an exact step's descent rate
_DENSE_ROWS_PER_PRODUCT = 30  # factorising costs one product with a stored Q per this many rows
# Once rows^3 of a factorisation exceeds this multiple of a pass over Q, products are in float64,
# since float32's error would cause further factorisations.
_FLOAT64_PRODUCT_COST = 10.0
_MIN_RELATIVE_CURVATURE = 1e-10  # of lam / Q[i, i]; a row with less is treated as linear


class QuadraticModel(NamedTuple):
    """The losses' slopes p and curvatures D, with the gradient and the damping of beta."""

    p: Array
    D: BlockDiagonal
    Z: Array
    beta_gradient: Array
    damping: Array


class Direction(NamedTuple):
    """A Newton step in x and beta, and the change of u."""

    x: Array
    beta: Array
    u: Array
    curvature: float  # the regulariser's second derivative along the step
    slope: float  # the objective's derivative along the step
    slope_error: float = 0.0  # bounds the slope that an inexact solve leaves at the step's end


class Space(ABC):
    """The `size` coordinates x of the kernel's function, whose values on the rows are u."""

    lam: float
    size: int
    is_exact = True  # whether `compute_rows` is cheap, and steps have only float64's error

    @abstractmethod
    def switch_to_float64(self) -> None:
        """Take all further steps as precisely as float64 allows."""

    @abstractmethod
    def compute_rows(self, x: Array) -> Array: ...

    def compute_exact_rows(self, x: Array) -> Array:
        """`compute_rows` in float64."""
        return self.compute_rows(x)

    @abstractmethod
    def evaluate_regulariser(self, x: Array, u: Array) -> float: ...

    @abstractmethod
    def compute_direction(self, x: Array, model: QuadraticModel) -> Direction: ...

    def recover_multipliers(self, x: Array, predicted_p: Array) -> Array:
        """The p that is stationary with x, after a full step whose model gave `predicted_p`."""
        return predicted_p


class FeatureSpace(Space):
    """u = F x, with the regulariser lam/2 |x|^2."""

    def __init__(self, F: Matrix, lam: float) -> None:
        self.F, self.lam, self.size, self._is_precise = F, lam, F.shape[1], False
        step = max(F.shape[0] // TASK_COUNT + 1, _MIN_TASK_ENTRIES // self.size)
        self._tasks = make_slices(F.shape[0], step)
        self._is_threaded = isinstance(F, np.ndarray) and len(self._tasks) > 1

    def switch_to_float64(self) -> None:
        self._is_precise = True

    def compute_rows(self, x: Array) -> Array:
        if not self._is_threaded:
            return self.F @ x
        return np.concatenate(map_in_threads(lambda rows: self.F[rows] @ x, self._tasks))

    def _multiply_transpose(self, p: Array) -> Array:
        if self._is_precise:
            return FeatureOperator(self.F).project_coefficients(p)
        if not self._is_threaded:
            return self.F.T @ p
        return np.sum(map_in_threads(lambda rows: p[rows] @ self.F[rows], self._tasks), axis=0)

    def evaluate_regulariser(self, x: Array, u: Array) -> float:
        return 0.5 * self.lam * float(x @ x)

    def compute_direction(self, x: Array, model: QuadraticModel) -> Direction:
        basis = model.D.compute_eigenbasis()
        curved, blocks = np.flatnonzero(basis.values > 0), [self.F, model.Z]
        gradient = np.append(self.lam * x + self._multiply_transpose(model.p), model.beta_gradient)
        hessian = compute_weighted_gram([*map(basis.rotate, blocks)], basis.values[curved], curved)
        hessian.flat[:: gradient.size + 1] += np.append(np.full(x.size, self.lam), model.damping)
        step = -factorize_cholesky(hessian.copy)(gradient)
        dx, dbeta = step[: x.size], step[x.size :]
        return Direction(
            dx, dbeta, self.compute_rows(dx), float(self.lam * dx @ dx), float(gradient @ step)
        )


class KernelSpace(Space):
    """u = Q x, with the regulariser lam/2 x'Qx. Only rows with curvature enter the system."""

    def __init__(
        self,
        operator: KernelOperator,
        diagonal: Array,
        lam: float,
        cache: CachePolicy,
        check_time: Callable[[], None],
    ) -> None:
        self.diagonal, self.size, self.lam, self.check_time = (
            diagonal,
            diagonal.size,
            lam,
            check_time,
        )
        # With several outputs, only the one K that they share is stored.
        kernel = operator.inner if isinstance(operator, SeparableOperator) else operator
        exact, fast = cache.cache_for_newton(kernel, get_output_count(operator))
        if fast is not kernel:
            cache = cache.subtract_cache(fast)
        self.is_exact = self._uses_float64 = exact.is_dense
        if isinstance(operator, SeparableOperator):
            exact, fast = (SeparableOperator(K, operator.points, operator.W) for K in (exact, fast))
        self.exact_operator, self.fast_operator = exact, fast
        self._max_direct_size, self._prefers_krylov = cache.max_factorized_rows, True
        self._krylov = KrylovSolver(self.fast_operator, diagonal, cache)
        self._factor: tuple[Array, Callable[[Array], Array]] | None = None

    def switch_to_float64(self) -> None:
        self._uses_float64 = True
        self._krylov.clear_basis()

    @property
    def _dtype(self) -> DTypeLike:
        return np.float64 if self._uses_float64 else np.float32

    def _rotate_operator(self, rotation: sp.csr_array | None = None) -> KernelOperator:
        """rotation Q rotation', for products in `_dtype`."""
        operator = self.exact_operator if self._uses_float64 else self.fast_operator
        return make_row_operator(operator, rotation)

    def compute_rows(self, x: Array) -> Array:
        """Q x, in the precision of the steps."""
        support = np.flatnonzero(x)
        if support.size == 0:
            return np.zeros(x.size)
        return self._rotate_operator().multiply_block(ALL, support, x[support], self._dtype)

    def compute_exact_rows(self, x: Array) -> Array:
        support = np.flatnonzero(x)
        return self.exact_operator.multiply_block(ALL, support, x[support])

    def evaluate_regulariser(self, x: Array, u: Array) -> float:
        return 0.5 * self.lam * float(x @ u)

    def recover_multipliers(self, x: Array, predicted_p: Array) -> Array:
        return -self.lam * x

    def compute_direction(self, x: Array, model: QuadraticModel) -> Direction:
        # In the curvature's eigenbasis, row-wise losses are elementwise to second order.
        basis = model.D.compute_eigenbasis()
        (D, rotation), operator = basis, self._rotate_operator(basis.vectors)
        lam, Z, residual = self.lam, basis.rotate(model.Z), basis.rotate(self.lam * x + model.p)
        diagonal = self.diagonal if rotation is None else rotation.power(2) @ self.diagonal
        diagonal = np.maximum(diagonal, 1e-3 * diagonal.max())  # a row of Q may be 0
        is_curved = D * diagonal > _MIN_RELATIVE_CURVATURE * lam
        curved = np.flatnonzero(is_curved)
        # A linear row's multiplier is fixed, so its x moves directly to -p / lam.
        dx = np.where(is_curved, 0.0, basis.rotate(-model.p / lam - x))
        if rotation is not None:  # the rotation's rounding alone must not cost a product
            magnitudes = abs(rotation) @ (np.abs(model.p) / lam + np.abs(x))
            dx[np.abs(dx) <= ROUNDING_TOLERANCE * magnitudes] = 0.0
        linear_du = basis.rotate(self.compute_rows(basis.rotate_back(dx)))
        system = SaddleSystem(
            rows=curved,
            ridge=lam / D[curved],
            x_rhs=-residual[curved] / D[curved] - linear_du[curved],
            Z=Z[curved],
            y_rhs=(model.beta_gradient - Z.T @ (residual + lam * dx)) / lam,
            damping=model.damping / lam,
            rotation=rotation,
        )
        was_exact = self.is_exact
        for tol in _KRYLOV_TOLERANCES if rotation is None else _ROTATED_KRYLOV_TOLERANCES:
            dx[curved], dbeta, Q_dx, squared_residual = self._solve_system(system, operator, tol)
            operator = operator if self.is_exact == was_exact else self._rotate_operator(rotation)
            du, remaining = linear_du.copy(), ALL if Q_dx is None else np.flatnonzero(~is_curved)
            if curved.size:
                du[remaining] += operator.multiply_block(remaining, curved, dx[curved], self._dtype)
            if Q_dx is not None:
                du[curved] += Q_dx
            curvature = max(float(lam * dx @ du), 0.0)
            slope = residual @ du + model.beta_gradient @ dbeta
            total_curvature = curvature + D @ (du + Z @ dbeta) ** 2
            # An exact step has slope = -total_curvature.
            if Q_dx is None or slope <= -_MIN_DESCENT * total_curvature:
                break
        slope_error = (lam * squared_residual * total_curvature) ** 0.5
        return Direction(
            basis.rotate_back(dx), dbeta, basis.rotate_back(du), curvature, slope, slope_error
        )

    def _solve_system(
        self, system: SaddleSystem, operator: KernelOperator, tol: float
    ) -> SaddleSolution:
        """Iterate until that has cost as much as a factorisation, and from then on factorise."""
        rows, _, x_rhs, Z, y_rhs, damping, _ = system
        must_iterate = rows.size > self._max_direct_size
        if must_iterate or (rows.size > _MAX_ALWAYS_DIRECT_SIZE and self._prefers_krylov):
            rows_per_product = (
                _DENSE_ROWS_PER_PRODUCT if self.is_exact else 2 * self.fast_operator.entry_cost
            )
            max_products = _MAX_KRYLOV_PRODUCTS if must_iterate else rows.size / rows_per_product
            multiply_rows = operator.make_product(rows, self._dtype)

            def multiply(vector: Array) -> Array:
                self.check_time()
                return multiply_rows(vector)

            solution, is_accurate = self._krylov.solve(
                system, multiply, tol, int(max_products), may_stop_early=not must_iterate
            )
            if is_accurate or must_iterate:
                return solution
            self._prefers_krylov = False

        rhs = np.column_stack([x_rhs, Z])
        solutions = self._factorize(system)(rhs) if rows.size else rhs
        x, solved_Z = solutions[:, 0], solutions[:, 1:]
        y = np.linalg.solve(Z.T @ solved_Z + np.diag(damping), Z.T @ x - y_rhs)
        return SaddleSolution(x - solved_Z @ y, y)

    def _factorize(self, system: SaddleSystem) -> Callable[[Array], Array]:
        """A solver for Q + diag(ridge). A quadratic loss has the same matrix in each step."""
        rows, ridge, rotation = system.rows, system.ridge, system.rotation
        key = np.append(rows, ridge)
        if rotation is None and self._factor and np.array_equal(key, self._factor[0]):
            return self._factor[1]

        def build_matrix() -> Array:
            matrix = make_row_operator(self.exact_operator, rotation).compute_block(rows, rows)
            matrix.flat[:: rows.size + 1] += ridge
            return matrix

        self._factor = None  # frees its memory first
        self._factor = key, factorize_cholesky(build_matrix)
        if rows.size**3 > _FLOAT64_PRODUCT_COST * self.size**2 * self.exact_operator.entry_cost:
            self.is_exact = self._uses_float64 = True
            self._krylov.clear_basis()
        return self._factor[1]
