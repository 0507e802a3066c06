"""Block coordinate ascent on the dual, over working sets of rows that violate the KKT conditions.

A stage iterates in float32 on a shrinking active set. Its result is certified in float64 on all
rows, and if that fails, the next stage starts from the certificate's exact values.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from cvxkernel._arrays import EPS, Array
from cvxkernel.duality.certificate import Assessment
from cvxkernel.duality.dual_projection import project_multipliers
from cvxkernel.functions.plq import PLQ, convert_to_plq
from cvxkernel.problems.standard import Point, StandardForm
from cvxkernel.solvers.dual_hessian import DualHessian
from cvxkernel.solvers.monitor import Monitor
from cvxkernel.solvers.settings import SolverSettings
from cvxkernel.solvers.smo import pair_updates, selection
from cvxkernel.solvers.smo.block import BlockSolver, Iterate, build_piece_table
from cvxkernel.solvers.smo.plq_approximation import approximate_by_plq
from cvxkernel.solvers.smo.termination import KktSummary, StageCriterion
from cvxkernel.solvers.termination import Status

# A working set has 7 sqrt(rows) slots, which balances its block against updating the other rows.
# It has at least 1.3 per flat free row and 384 more: those rows converge only if solved together.
_SLOTS_PER_SQRT_ROW, _SLOTS_PER_FLAT_ROW, _EXTRA_SLOTS = 7, 1.3, 384
_MAX_ALL_FLAT_COUNT = 2500  # up to this many free rows, all count as flat, since all fit
_FLAT_CURVATURE = 0.1  # of Q[i, i] / lam; with more, a row converges without the other free rows
_SHRINKING_FRACTION = 0.3  # see `selection.shrink_active_set`
# A block is solved to a fraction of the largest violation: loosely, since the other rows will move,
# and more loosely still if less is needed to reach tol.
_MIN_BLOCK_TOLERANCE, _MAX_BLOCK_TOLERANCE = 0.18, 0.7
_PAIR_COST_PER_ENTRY_COST = 0.03  # converts `KernelOperator.entry_cost` to `BlockSolver.total_cost`
_ROUNDING_FRACTION = 0.5  # of tol; with more rounding than this, more stages will not certify
# A stage on an approximated loss aims at the first of these reductions of the gap. Once the first
# stages have located the solution, one that misses the second ends the refinement.
_APPROXIMATE_STAGE_REDUCTION, _MIN_STAGE_REDUCTION, _INITIAL_STAGE_COUNT = 1e-3, 0.5, 3


class WorkingSetSolver:
    def __init__(
        self, form: StandardForm, hessian: DualHessian, settings: SolverSettings, monitor: Monitor
    ) -> None:
        self.form, self.hessian, self.settings, self.monitor = form, hessian, settings, monitor
        # The limit keeps the square of the scale finite.
        self.argument_scale = min(form.function.estimate_argument_scale(np.zeros(form.size)), 1e150)
        self.mean_curvature = float(hessian.diagonal.mean()) / form.lam
        max_size = min(settings.cache.max_working_set_size, pair_updates.MAX_WORKING_SET_SIZE - 1)
        self.max_size = int(min(max_size, form.size))
        self.block = BlockSolver(form, hessian, self.max_size)
        self._set_loss(approximate_by_plq(form.function, self.argument_scale))
        # Buffers for the compiled loops, which allocate nothing.
        self.Z, self.violations = np.require(form.Z, float, ["C", "W"]), np.empty((3, form.size))
        self.bins = np.empty((3, form.size), np.int16)
        self.histogram = np.zeros(selection.BIN_COUNT, np.int32)

    def solve(self, start: Point | None, certify: Callable[[Point], Assessment]) -> Point | None:
        """Run stages until `certify` accepts one. Returns the last point that did not diverge."""
        form, tol, p = self.form, self.settings.tol, self._make_initial_multipliers(start)
        if p is None:
            return start
        Kc = self.hessian.multiply_gram(form.apply_row_map_transpose(p) / -form.lam)
        iterate = Iterate(p, form.apply_row_map(Kc), (start or form.origin).beta)
        point, gap, is_plq = start, 1.0, convert_to_plq(form.function) is not None
        for stage in range(self.settings.max_stages):
            stage_tol = tol if is_plq else max(0.5 * tol, _APPROXIMATE_STAGE_REDUCTION * gap)
            iterate, status = self._run_stage(iterate, stage_tol, is_first=stage == 0)
            if status is Status.DIVERGED:
                break
            assessment = certify(point := iterate.to_point(form))
            certificate, p, z = assessment.certificate, assessment.point.p, assessment.z
            is_rounding = certificate.rounding > _ROUNDING_FRACTION * tol * certificate.scale
            if certificate.ok or status is Status.STALLED or is_rounding:
                break
            if not is_plq:  # approximate the loss more finely around this point, while that helps
                is_slow = certificate.max_relative_residual > _MIN_STAGE_REDUCTION * gap
                if is_slow and stage >= _INITIAL_STAGE_COUNT:
                    break
                gap = min(certificate.max_relative_residual, 1.0)
                centre = form.function.compute_prox(z, p, 1 / self.mean_curvature).x
                spacing = 0.1 * gap**0.5  # the approximation's error is quadratic in the spacing
                self._set_loss(
                    approximate_by_plq(form.function, self.argument_scale, centre, spacing)
                )
            iterate = Iterate(
                p.clip(*self.bounds), z - form.Z @ assessment.point.beta, iterate.beta
            )
        return point

    def _run_stage(self, iterate: Iterate, tol: float, is_first: bool) -> tuple[Iterate, Status]:
        """Improve one working set after another. The iterate's p and u are updated in place."""
        form, block, active = self.form, self.block, np.arange(self.form.size)
        criterion = StageCriterion(form, tol, self.settings.max_stalled_working_sets)
        scale = form.function.estimate_argument_scale(iterate.u)
        while True:
            imbalance = block.compute_imbalance(iterate.p)
            kkt = self._compute_kkt_violations(iterate, active, imbalance, scale)
            status = criterion.check(iterate, kkt, is_first and self._is_refresh_cheap(kkt))
            if status is not Status.DIVERGED:
                snapshot = partial(iterate._replace(p=iterate.p.copy()).to_point, form)
                self.monitor.record_progress("working sets", criterion.relative_gap, snapshot)
            if status is not Status.RUNNING:
                return iterate, status
            self.monitor.begin_iteration()

            active, violation = self._shrink(active, imbalance, scale, criterion.iteration)
            free_count = self._select_working_set(active, kkt)
            gap = criterion.relative_gap
            fraction = min(max(0.5 * tol / gap, _MIN_BLOCK_TOLERANCE), _MAX_BLOCK_TOLERANCE)
            allows_newton = gap < self.settings.subspace_newton_gap
            previous_p = iterate.p[block.working_set.rows]
            iterate = block.solve(
                iterate, imbalance, fraction * violation, free_count, allows_newton
            )
            self._update_other_rows(iterate, active, previous_p)

    def _set_loss(self, plq: PLQ) -> None:
        self.bounds = plq.transposed.domain
        self.block.table = build_piece_table(plq.transposed, self.form.size)

    def _make_initial_multipliers(self, start: Point | None) -> Array | None:
        """A p within the bounds, with the sum that a bias requires; None if none is found."""
        form, (lower, upper) = self.form, self.bounds
        p = np.clip((start or form.origin).p, lower, upper)
        if start is not None:
            for bound in (lower, upper):  # undo the rounding of a rescaled start
                p = np.where(np.abs(p - bound) <= 4 * EPS * np.abs(p), bound, p)
            feasible = project_multipliers(form, p) if form.has_bias_only else p
            return feasible if feasible is None else np.clip(feasible, lower, upper)
        excess = p.sum() + form.q[0] if form.has_bias_only else 0.0
        if excess:  # moving few rows all the way keeps the first product with the kernel sparse
            order = np.random.default_rng(0).permutation(form.size)
            slack = np.minimum(np.abs((lower if excess > 0 else upper) - p), abs(excess))[order]
            remainder = abs(excess) - (np.cumsum(slack) - slack)
            p[order] -= np.sign(excess) * np.clip(remainder, 0.0, slack)
        return p

    def _compute_kkt_violations(
        self, iterate: Iterate, active: Array, imbalance: Array, scale: float
    ) -> KktSummary:
        """Fill `self.violations` for the active rows, and summarise them."""
        (p, u, beta), max_curvature = iterate, _FLAT_CURVATURE * self.mean_curvature
        gap, infeasibility, free_count, flat_count = pair_updates.compute_kkt_violations(
            self.block.table, active, p, u, self.Z, beta, max_curvature, self.violations
        )
        if imbalance.size:
            gap += float(np.abs(imbalance) @ (np.abs(beta) + scale / self.block.column_scales))
        if free_count <= _MAX_ALL_FLAT_COUNT:
            flat_count, max_curvature = free_count, pair_updates.INFINITY
        return KktSummary(gap, infeasibility / scale, flat_count, max_curvature)

    def _is_refresh_cheap(self, kkt: KktSummary) -> bool:
        """Whether recomputing u in float64 costs less than the pair updates have so far."""
        entry_cost = _PAIR_COST_PER_ENTRY_COST * self.hessian.operator.entry_cost
        return self.block.total_cost > entry_cost * self.form.size * kkt.flat_count

    def _shrink(
        self, active: Array, imbalance: Array, scale: float, iteration: int
    ) -> tuple[Array, float]:
        """The rows that may still move, and the largest violation of a step among them."""
        # An imbalance will move beta, which changes every violation by up to this much.
        weights = self.block.penalties * self.block.column_scales / self.form.lam
        shift = float(np.abs(imbalance) @ weights) if imbalance.size else 0.0
        fraction = _SHRINKING_FRACTION if iteration > 0 and shift < scale else 0.0
        count, up, down = selection.shrink_active_set(
            active, self.violations, fraction, shift, self.histogram
        )
        return active[:count], up + down if self.form.has_bias_only else max(up, down, up + down)

    def _select_working_set(self, active: Array, kkt: KktSummary) -> int:
        """Choose the next working set, load its block of Q, and return its number of free rows."""
        working_set, new_rows = self.block.working_set, np.empty(active.size, np.intp)
        flat_size = _SLOTS_PER_FLAT_ROW * kkt.flat_count + _EXTRA_SLOTS
        size = min(int(max(_SLOTS_PER_SQRT_ROW * self.form.size**0.5, flat_size)), self.max_size)
        new_count, free_count = selection.select_working_set(
            active, self.violations, size, kkt.max_curvature, self.monitor.iterations,
            working_set.rows, working_set.is_member, new_rows, self.bins, self.histogram,
        )  # fmt: skip
        working_set.update(new_rows[:new_count])
        return free_count

    def _update_other_rows(self, iterate: Iterate, active: Array, previous_p: Array) -> None:
        """Add the effect of the working set's change in p to u on the other active rows."""
        rows, others = (
            self.block.working_set.rows,
            active[~self.block.working_set.is_member[active]],
        )
        if others.size:
            change = (previous_p - iterate.p[rows]) / self.form.lam
            changed = change.nonzero()[0]
            iterate.u[others] += self.hessian.operator.multiply_block(
                others, rows[changed], change[changed], dtype=np.float32
            )
