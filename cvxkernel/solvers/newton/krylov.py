"""Newton's system for many rows, solved in a Krylov basis that is recycled between steps.

A product with Q is by far the costliest operation here. Conjugate gradients would discard its
products after each Newton step, though the next system differs only on the diagonal.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import Array
from cvxkernel.operators.base import KernelOperator
from cvxkernel.operators.cache_policy import CachePolicy
from cvxkernel.solvers.newton.preconditioner import Sketch, get_output_count

_MAX_BASIS_SIZE = 120  # the least-squares problem grows with its square; restart beyond this
_MIN_RATE_COUNT = 15  # fewer products do not show the rate of convergence
# Of a sketch and its preconditioners, per row and squared rank, in the unit of `entry_cost`.
_SKETCH_COST = 6.0
# The first sketch has rank 4 sqrt(size), so it costs a few products. Its rank is at most size / 12,
# and a later one's at most size / 4, since factorising Q itself would otherwise cost little more.
_RANK_PER_SQRT_SIZE, _FIRST_RANK_DIVISOR, _MAX_RANK_DIVISOR = 4, 12, 4


class SaddleSystem(NamedTuple):
    """(Q + diag(ridge)) x + Z y = x_rhs and Z'x - damping y = y_rhs, on the given rows of Q.

    With an orthogonal `rotation`, they are the rows of rotation Q rotation'.
    """

    rows: Array
    ridge: Array
    x_rhs: Array
    Z: Array
    y_rhs: Array
    damping: Array
    rotation: sp.csr_array | None = None


class SaddleSolution(NamedTuple):
    """An iterative solve also gives Q x, and sum(residual^2 / ridge), the gap that it leaves."""

    x: Array
    y: Array
    Qx: Array | None = None
    squared_residual: float = 0.0


class KrylovSolver:
    """Minimum-residual iteration, preconditioned by a low-rank sketch of Q."""

    def __init__(self, operator: KernelOperator, diagonal: Array, cache: CachePolicy) -> None:
        self.operator, self.diagonal, self.cache = operator, diagonal, cache
        self.rows, self._rank, self._cost_since_sketch = np.zeros(0, dtype=np.intp), 0, 0.0
        self._system: SaddleSystem | None = None
        self.clear_basis()

    def clear_basis(self) -> None:
        self.basis = self.Q_basis = np.zeros((0, self.rows.size))
        self._system = None

    def _clear_design(self, system: SaddleSystem) -> None:
        """Leave only the rows of y in the least-squares problem of `_minimize_residual`."""
        self._design = system.Z.T / np.sqrt(system.ridge)
        self._normal = self._design @ self._design.T

    def solve(
        self,
        system: SaddleSystem,
        multiply: Callable[[Array], Array],
        tol: float,
        max_products: int,
        may_stop_early: bool,
    ) -> tuple[SaddleSolution, bool]:
        """The best solution within `max_products`, and whether its relative residual meets tol.

        With `may_stop_early`, it also stops once its rate shows that it will not meet tol.
        """
        rows, ridge, x_rhs, Z, y_rhs, damping, _ = system
        if system is not self._system:  # otherwise only the tolerance has changed
            self._prepare_system(system)
        precondition, preconditioned_Z = self._precondition, self._preconditioned_Z
        schur = Z.T @ preconditioned_Z + np.diag(damping)
        x, y, Qx, residual = 0 * x_rhs, 0 * y_rhs, 0 * x_rhs, x_rhs
        target = tol**2 * (x_rhs @ (x_rhs / ridge) + y_rhs @ np.linalg.solve(schur, y_rhs))
        point_count = min(rows.size, self.diagonal.size / get_output_count(self.operator))
        for count in range(1, max(max_products, 1) + 1):
            vector = precondition(residual)  # then corrected, so as to satisfy the second equation
            y_residual = Z.T @ (x + vector) - y_rhs - damping * y
            vector -= preconditioned_Z @ np.linalg.solve(schur, y_residual)
            if len(self.basis) >= _MAX_BASIS_SIZE:
                norm = np.linalg.norm(x) or 1.0
                self.basis, self.Q_basis = x[None] / norm, Qx[None] / norm
                self._clear_design(system)
            vector -= (self.basis @ vector) @ self.basis
            vector /= np.linalg.norm(vector) or 1.0
            self.basis = np.vstack([self.basis, vector])
            self.Q_basis = np.vstack([self.Q_basis, multiply(vector)])
            self._cost_since_sketch += 0.5 * point_count**2 * self.operator.entry_cost
            x, y, Qx = self._minimize_residual(system)
            residual = x_rhs - Qx - ridge * x - Z @ y
            squared_residual = float(residual @ (residual / ridge))
            if not squared_residual > target:  # NaN stops too
                break
            progress = np.log(squared_residual * tol**2 / target) / np.log(tol**2)
            if may_stop_early and count >= _MIN_RATE_COUNT and progress < count / max_products:
                break
        return SaddleSolution(x, y, Qx, squared_residual), bool(squared_residual <= target)

    def _prepare_system(self, system: SaddleSystem) -> None:
        rows, rotation = system.rows, system.rotation
        if rotation is not None or not np.array_equal(rows, self.rows):
            self.rows = rows
            self.clear_basis()
        self._system = system
        self._clear_design(system)
        self._update_sketch()
        if rotation is not None:  # such steps are many, and each must repay its own preconditioner
            self._cost_since_sketch = 0.0
        self._precondition = self._sketch.build_preconditioner(rows, system.ridge, rotation)
        columns = map(self._precondition, system.Z.T)
        self._preconditioned_Z = np.column_stack([np.zeros((rows.size, 0)), *columns])

    def _update_sketch(self) -> None:
        """Factor Q at low rank, and double the rank once the products have cost as much as that."""
        size = self.diagonal.size
        first_rank = min(_RANK_PER_SQRT_SIZE * size**0.5, size / _FIRST_RANK_DIVISOR)
        rank = min(2 * self._rank, size / _MAX_RANK_DIVISOR) or first_rank
        rank = max(int(min(rank, self.cache.get_max_rank(size))), 1)
        is_amortised = self._cost_since_sketch > _SKETCH_COST * size * rank**2 / get_output_count(
            self.operator
        )
        if self._rank == 0 or (rank > self._rank and is_amortised):
            self._sketch = Sketch(self.operator, self.diagonal, rank)
            self._rank, self._cost_since_sketch = rank, 0.0

    def _minimize_residual(self, system: SaddleSystem) -> tuple[Array, Array, Array]:
        """The x in the basis, y and Q x with the least residual that meet the second equation."""
        basis, ridge, Z = self.basis, system.ridge, system.Z
        # The rows of the design matrix and their products are kept, since only the last is new.
        done = len(self._design) - Z.shape[1]
        new_rows = (self.Q_basis[done:] + ridge * basis[done:]) / np.sqrt(ridge)
        design = self._design = np.vstack([self._design, new_rows])
        known_count, normal = len(self._normal), np.empty((len(design), len(design)))
        normal[:known_count, :known_count], normal[known_count:] = self._normal, new_rows @ design.T
        normal[:, known_count:], self._normal = normal[known_count:].T, normal
        # Solve the KKT system of this constrained least-squares problem, equilibrated.
        scales = np.where(np.diagonal(normal) > 0, np.diagonal(normal), 1.0) ** -0.5
        constraints = np.hstack([-np.diag(system.damping), (basis @ Z).T]) * scales
        norms = np.maximum(np.linalg.norm(constraints, axis=1), 1e-300)
        constraints /= norms[:, None]
        size, matrix = scales.size, np.zeros((scales.size + norms.size,) * 2)
        matrix[:size, :size] = normal * scales * scales[:, None]
        matrix[size:, :size], matrix[:size, size:] = constraints, constraints.T
        rhs = np.append(scales * (design @ (system.x_rhs / np.sqrt(ridge))), system.y_rhs / norms)
        solution = np.linalg.lstsq(np.nan_to_num(matrix), np.nan_to_num(rhs), rcond=1e-15)[0]
        y, weights = np.split(scales * solution[: scales.size], [Z.shape[1]])
        return weights @ basis, y, weights @ self.Q_basis
