"""Improving the dual over one working set, with the other rows held fixed."""

from typing import NamedTuple

import numpy as np

from cvxkernel._arrays import Array
from cvxkernel.functions.plq import PLQ
from cvxkernel.operators.dense import DenseOperator
from cvxkernel.problems.standard import Point, StandardForm
from cvxkernel.solvers.dual_hessian import DualHessian
from cvxkernel.solvers.smo import pair_updates
from cvxkernel.solvers.smo.pair_updates import CURVATURE, INFINITY, LOWER, UPPER, P, Z
from cvxkernel.solvers.smo.subspace_newton import compute_subspace_step, estimate_step_cost
from cvxkernel.solvers.smo.working_set_hessian import WorkingSetHessian

_MAX_STEPS_PER_SLOT = 10  # after that many pair updates, a new working set gains more
# Any step below twice the optimal length raises the dual, so a step that reaches the bounds is
# preferred if the optimum is at least this fraction of it.
_MIN_OPTIMUM_FRACTION = 0.55
_STEP_OVERHEAD = 300.0  # the scalar part of a pair update costs as much as this many slots
# The relative ridge of the subspace step, which covers float32's rounding. It decreases after a
# full step and increases after any other, as in the Levenberg-Marquardt method.
_INITIAL_RIDGE, _MIN_RIDGE, _MAX_RIDGE, _RIDGE_DECREASE, _RIDGE_INCREASE = 1e-5, 1e-6, 0.1, 3, 5


class Iterate(NamedTuple):
    """The multipliers, the kernel's part u = -Q p / lam of each row, and the unpenalised part."""

    p: Array
    u: Array
    beta: Array

    def to_point(self, form: StandardForm) -> Point:
        return Point(form.apply_row_map_transpose(self.p) / -form.lam, self.beta, self.p.copy())


def build_piece_table(conjugate: PLQ, size: int) -> Array:
    """The table that `pair_updates` reads. Its extra last row is the unbounded, costless dummy."""
    vertex_count = len(conjugate.x)
    table = np.zeros((size + 1, vertex_count + 1, 5))
    table[:, 0, LOWER], table[:, -1, UPPER] = -INFINITY, INFINITY
    table[:size, 1:, LOWER] = table[:size, :-1, UPPER] = conjugate.x.T
    vertices = np.maximum(np.arange(vertex_count + 1) - 1, 0)
    table[:size, :, P], table[:size, :, Z] = conjugate.x[vertices].T, conjugate.s[vertices].T
    table[:size, :, CURVATURE] = np.minimum(conjugate.curvatures, INFINITY).T
    table[size, :, LOWER], table[size, :, UPPER] = -INFINITY, INFINITY
    return table


class BlockSolver:
    """Pair updates preserve sum(p), which is the dual's constraint if beta is only a bias.

    In any other model, a dummy row in slot 0 is the partner that lets one p move alone, and an
    augmented Lagrangian, whose multiplier is beta, enforces Z'p + q = 0.
    """

    table: Array

    def __init__(self, form: StandardForm, hessian: DualHessian, max_size: int) -> None:
        self.form, scales = form, np.abs(form.Z).max(axis=0, initial=0.0)
        self.column_scales = np.where(scales > 0, scales, 1.0)
        self.penalties = hessian.diagonal.mean() / self.column_scales**2
        G = form.Z[:, :0] if form.has_bias_only else form.Z * np.sqrt(self.penalties)
        self.working_set = WorkingSetHessian(hessian.operator, G, not form.has_bias_only, max_size)
        # The costs of pair updates are in units of one slot of one update.
        self.total_cost, self._cost_since_newton, self._ridge = 0.0, 0.0, _INITIAL_RIDGE

    def compute_imbalance(self, p: Array) -> Array:
        """Z'p + q; empty if pair updates keep it at 0."""
        return np.zeros(0) if self.form.has_bias_only else self.form.Z.T @ p + self.form.q

    def solve(
        self,
        iterate: Iterate,
        imbalance: Array,
        tolerance: float,
        free_count: int,
        allows_newton: bool,
    ) -> Iterate:
        """Reduce the working set's violations to `tolerance`, updating its p and u in place."""
        form, working_set, rows, beta = (
            self.form,
            self.working_set,
            self.working_set.rows,
            iterate.beta,
        )
        columns, dummy = form.Z[rows], np.zeros(working_set.first_slot)
        if not form.has_bias_only:
            beta = beta - self.penalties * imbalance / form.lam
        p, z = np.append(dummy, iterate.p[rows]), np.append(dummy, iterate.u[rows] + columns @ beta)

        # Alternating at equal cost is at most twice as slow as the better method.
        newton_cost = estimate_step_cost(free_count)
        if allows_newton and self._cost_since_newton > newton_cost:
            self._take_subspace_step(p, z)
            self._cost_since_newton = 0.0
        max_steps = int(min(max(newton_cost / p.size, p.size), _MAX_STEPS_PER_SLOT * p.size))
        work, capacity = np.zeros((5, p.size), np.float32), pair_updates.MAX_DIRECTION_SIZE + 1
        step_count, max_up, min_down = pair_updates.run_pair_updates(
            working_set.Q, self.table, working_set.slot_rows, p, z, form.lam, tolerance,
            max_steps, work, np.zeros(capacity, np.intp), np.zeros((3, capacity)),
        )  # fmt: skip
        cost = step_count * (p.size + _STEP_OVERHEAD)
        self.total_cost += cost
        self._cost_since_newton = self._cost_since_newton + cost if allows_newton else cost

        p, z = p[working_set.first_slot :], (z + work[0])[working_set.first_slot :]
        if form.has_bias_only:  # centre the gradients, whose common level is the bias's error
            levels = [level for level in (max_up, min_down) if abs(level) < 0.1 * INFINITY]
            u, beta = z - beta, beta - sum(levels) / max(len(levels), 1)
        else:
            beta = beta - self.penalties * (columns.T @ (p - iterate.p[rows])) / form.lam
            u = z - columns @ beta
        iterate.p[rows], iterate.u[rows] = p, u
        return iterate._replace(beta=beta)

    def _take_subspace_step(self, p: Array, z: Array) -> None:
        """Update the slots' p and z in place by a Newton step on the free rows."""
        working_set, lam, preserves_sum = self.working_set, self.form.lam, self.form.has_bias_only
        pieces, row_p = self.table[working_set.rows], p[working_set.first_slot :, None]
        is_inside = (pieces[:, :, LOWER] < row_p) & (row_p < pieces[:, :, UPPER])
        free, pieces = (
            working_set.first_slot + np.flatnonzero(is_inside.any(axis=1)),
            pieces[is_inside],
        )
        if free.size <= 2:  # a pair update is exact
            return
        curvature, lower, upper = pieces[:, CURVATURE], pieces[:, LOWER], pieces[:, UPPER]
        min_step, max_step = lower - p[free], upper - p[free]
        gradient = z[free] - pieces[:, Z] - curvature * (p[free] - pieces[:, P])
        gradient -= gradient.mean() if preserves_sum else 0.0
        H = DenseOperator(working_set.Q[:, : p.size]).compute_block(free, free, dtype=np.float32)
        H.flat[:: free.size + 1] += lam * curvature
        step, max_length = compute_subspace_step(
            H, lam * gradient, min_step, max_step, preserves_sum, self._ridge
        )

        padded_step = np.zeros(p.size, np.float32)
        padded_step[free] = step
        Q_step = (working_set.Q[: p.size, : p.size] @ padded_step).astype(float) / lam
        optimum = (
            gradient @ step / (step @ (Q_step[free] + curvature * step)) if step.any() else 0.0
        )
        length = max_length if optimum > _MIN_OPTIMUM_FRACTION * max_length else optimum
        self._ridge = (
            self._ridge / _RIDGE_DECREASE if length == 1 else self._ridge * _RIDGE_INCREASE
        )
        self._ridge = min(max(self._ridge, _MIN_RIDGE), _MAX_RIDGE)
        if length > 0:
            step *= length
            p[free] = np.select(
                [step <= min_step, step >= max_step], [lower, upper], p[free] + step
            )
            z -= length * Q_step
