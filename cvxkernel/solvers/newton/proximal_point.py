"""The proximal point method on the dual, which is the augmented Lagrangian method on the primal.

An outer iteration replaces each loss v by its Moreau envelope around the current multipliers,
minimises the resulting smooth function by semismooth Newton steps, takes the envelopes' slopes as
the new multipliers, and raises the penalty parameter. A smooth loss is minimised as it is.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cvxkernel._arrays import EPS, Array, compute_max_abs
from cvxkernel.duality.standard_certificate import compute_gap_scale, find_outlier_slopes
from cvxkernel.functions.block_diagonal import BlockDiagonal
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.solvers.monitor import Monitor
from cvxkernel.solvers.newton.smoothing import Smoother, SmoothLoss
from cvxkernel.solvers.newton.systems import Direction, QuadraticModel, Space
from cvxkernel.solvers.settings import MIN_GAP_SCALE, SolverSettings

# The penalty parameter's range, in units of lam / Q[i, i]. Times Q[i, i] / lam it is the Newton
# system's condition number, which starts small and stays within float64's precision.
_INITIAL_PENALTY, _MAX_PENALTY = 30.0, 1e13
_SATURATED_PENALTY = 1e-3  # from this fraction of the maximum on, raising it gains little
_MIN_RELATIVE_DIAGONAL = 1e-3  # keeps Q's largest rows within that precision too
_MAX_WARM_START_GAP = 2.0  # a start with a larger relative gap is worse than the origin
# Subproblems that took at most this many steps were easy, so the penalty may grow faster.
_TRIVIAL_STEP_COUNT, _EASY_STEP_COUNT = 1, 8
_INNER_TOLERANCE = 0.1  # the multipliers' error relative to their change: Rockafellar's criterion
# Steps below these fractions of the argument scale make no progress, for smooth and other losses.
_MIN_SMOOTH_STEP, _MIN_NONSMOOTH_STEP = 1e-6, 1e-9
# With the right support, a few steps at a much larger penalty make the point exact.
_POLISH_ITERATIONS, _POLISH_STEPS, _POLISH_PENALTY_GROWTH = 2, 4, 300.0
_EXACT_GAP = 1e-14  # a relative gap that rounding alone explains
_MAX_BETA_STEP = 10.0  # the trust region of beta, relative to beta or the argument scale
# The strong Wolfe curvature condition: the slope at the end of a step, relative to its descent rate
# at the start. The line search bisects if interpolation has not met it within three trials.
_MIN_FINAL_SLOPE, _MAX_FINAL_SLOPE, _BISECTION_PERIOD = -0.3, 0.1, 3
_MAX_LINE_SEARCH_TRIALS = 60  # enough to bisect to float64's precision


@dataclass(frozen=True, eq=False)
class Subproblem:
    """min sum v(u + Z beta + perturbation) + q'beta + the regulariser of `space`."""

    function: ScalarFunction
    Z: Array
    q: Array
    space: Space
    diagonal: Array  # of Q
    cancellation: float = 1.0  # Q's true diagonal divided by `diagonal`
    perturbation: Array | float = 0.0


class Iterate(NamedTuple):
    """The coordinates x, the unpenalised variables, the multipliers, and u = the rows at x."""

    x: Array
    beta: Array
    p: Array
    u: Array
    penalty_parameter: float = 0.0  # the one that produced this iterate, or 0 if unknown
    stationarity_gap: float = 0.0  # an estimate of that term of the duality gap


def estimate_gap(problem: Subproblem, iterate: Iterate) -> tuple[float, float]:
    """The duality gap, including the effect of any violated constraint, and its scale."""
    function, p = problem.function, iterate.p
    z = iterate.u + problem.Z @ iterate.beta + problem.perturbation
    feasible_z = function.project_onto_domain(z)
    values = function.evaluate(feasible_z)
    row_gaps = function.compute_fenchel_young_gap(feasible_z, p)[:, 0]
    row_gaps[find_outlier_slopes(function, values, feasible_z, p)[0]] = 0.0
    gap = row_gaps.sum() + np.abs(p * (feasible_z - z)).sum() + iterate.stationarity_gap
    regulariser = problem.space.evaluate_regulariser(iterate.x, iterate.u)
    linear_cost = float(problem.q @ iterate.beta)
    scale = compute_gap_scale(function, values, feasible_z, p, regulariser, linear_cost)
    return float(gap), max(scale, MIN_GAP_SCALE)


class ProximalPointMethod:
    """Call `advance` for each outer iteration. `iterate` and `problem` may be replaced between."""

    def __init__(
        self, problem: Subproblem, start: Iterate | None, settings: SolverSettings, monitor: Monitor
    ) -> None:
        self.problem, self.settings, self.monitor = problem, settings, monitor
        function, lam, zeros = problem.function, problem.space.lam, np.zeros(len(problem.Z))
        p = function.project_onto_conjugate_domain(zeros)
        self.iterate = Iterate(np.zeros(problem.space.size), np.zeros(problem.q.size), p, zeros)
        self.smoother = Smoother(function, zeros.size)
        self.argument_scale = function.estimate_argument_scale(zeros)
        self.column_scales = np.abs(problem.Z).max(axis=0, initial=0.0)
        self.column_scales[self.column_scales == 0] = 1.0

        mean_diagonal = float(problem.diagonal.mean()) or lam
        large_diagonal = max(mean_diagonal, _MIN_RELATIVE_DIAGONAL * problem.diagonal.max())
        loss_curvature = function.estimate_typical_slope(zeros) / self.argument_scale
        self.min_penalty = min(loss_curvature or np.inf, _INITIAL_PENALTY * lam / mean_diagonal)
        self.max_penalty = (
            max(_MAX_PENALTY * lam / large_diagonal, loss_curvature) / problem.cancellation
        )
        self.penalty_parameter, self._penalty_factor = self.min_penalty, 1.0
        self._was_step_negligible = False
        if start is not None:
            gap, scale = estimate_gap(problem, start)
            if gap < _MAX_WARM_START_GAP * scale:
                # The distance to the optimum is about the square root of the relative gap.
                curvature = max(self.min_penalty, compute_max_abs(start.p) / self.argument_scale)
                estimate = curvature * (scale / max(gap, 1e-12 * scale)) ** 0.5
                self.iterate = start
                self.penalty_parameter = min(start.penalty_parameter or estimate, self.max_penalty)

    @property
    def is_saturated(self) -> bool:
        """Whether an iteration without progress means that later ones will make none either."""
        is_penalty_large = self.penalty_parameter >= _SATURATED_PENALTY * self.max_penalty
        return self._was_step_negligible or (is_penalty_large and not self.smoother.is_smooth)

    def advance(self) -> Iterate:
        """One outer iteration: update the penalty parameter, and solve the subproblem."""
        penalty = self.penalty_parameter * self._penalty_factor
        if self._penalty_factor < 1:
            penalty = max(penalty, self.min_penalty)
        self.penalty_parameter = min(penalty, self.max_penalty)
        step_count, was_inexact = self._solve_subproblem(self.settings.max_newton_steps)
        self._penalty_factor = self._choose_penalty_factor(step_count, was_inexact)
        return self.iterate

    def polish(self, iterate: Iterate, gap: float) -> Iterate:
        """The best of `iterate`, whose gap is `gap`, and its successors at a far larger penalty."""
        for _ in range(_POLISH_ITERATIONS):
            if gap > 0 or self.smoother.is_smooth:
                penalty = min(_POLISH_PENALTY_GROWTH * self.penalty_parameter, self.max_penalty)
                self.iterate, self.penalty_parameter = iterate, penalty
                self._solve_subproblem(_POLISH_STEPS)
                new_gap, scale = estimate_gap(self.problem, self.iterate)
                if new_gap <= max(gap, _EXACT_GAP * scale):
                    iterate, gap = self.iterate, new_gap if new_gap > _EXACT_GAP * scale else 0.0
        return iterate

    def _choose_penalty_factor(self, step_count: int, was_inexact: bool) -> float:
        growth = self.settings.penalty_growth
        if step_count >= self.settings.max_newton_steps:
            return 1 / growth
        # The penalty amplifies the residual of an inexact step, so it then grows no faster.
        if step_count <= _TRIVIAL_STEP_COUNT and not was_inexact:
            return growth**2
        return growth if step_count <= _EASY_STEP_COUNT else growth**0.5

    def _solve_subproblem(self, max_steps: int) -> tuple[int, bool]:
        """Update `iterate`. Returns the Newton step count, and whether the last was inexact."""
        problem, space, is_smooth = self.problem, self.problem.space, self.smoother.is_smooth
        x, beta, previous_p, u = self.iterate[:4]
        z = u + problem.Z @ beta + problem.perturbation
        loss = self.smoother.build_envelope(previous_p, self.penalty_parameter)
        p, D = loss(z)
        for step_count in range(1, max_steps + 1):  # noqa: B007
            self.monitor.begin_iteration()
            beta_gradient = problem.Z.T @ p + problem.q
            damping = self._compute_damping(beta_gradient, D, beta)
            step = space.compute_direction(
                x, QuadraticModel(p, D, problem.Z, beta_gradient, damping)
            )
            dz = step.u + problem.Z @ step.beta
            predicted_p = p + D.multiply(dz)
            length, p, D = self._search_line(loss, z, dz, p, D, step)
            x, beta = x + length * step.x, beta + length * step.beta
            u, z = u + length * step.u, z + length * dz
            step_size = compute_max_abs(length * dz) / self.argument_scale
            is_solved = length == 1 and self._is_accurate(p, predicted_p, previous_p, z)
            if is_solved or is_smooth or step_size <= 8 * EPS:
                break
        self._was_step_negligible = (is_smooth and step_size <= _MIN_SMOOTH_STEP) or (
            not is_solved and step_size <= _MIN_NONSMOOTH_STEP
        )

        # The linear system's multipliers avoid the rounding of z, which the penalty amplifies.
        system_p = space.recover_multipliers(x, predicted_p)
        if length == 1:
            p = np.where(D.bound_diagonal() > 0, system_p, p)
        elif step_count == max_steps and not is_smooth:  # the subproblem is unsolved
            p = previous_p
        p = problem.function.project_onto_conjugate_domain(p)
        stationarity_gap = problem.diagonal @ (p - system_p) ** 2 / (2 * space.lam)
        stationarity_gap += abs(step.slope) if length < 1 else 0.0
        # After many steps, float32's accumulated error matters, and one exact product costs little.
        if space.is_exact or step_count > _EASY_STEP_COUNT // 2:
            u = space.compute_exact_rows(x)
        self.iterate = Iterate(x, beta, p, u, self.penalty_parameter, stationarity_gap)
        return step_count, step.slope_error > 0

    def _is_accurate(self, p: Array, predicted_p: Array, previous_p: Array, z: Array) -> bool:
        """Whether the quadratic model predicted p well, apart from the rounding of z."""
        error = p - predicted_p
        rounding = 4 * EPS * self.penalty_parameter * np.linalg.norm(z[error != 0])
        tolerance = _INNER_TOLERANCE * np.linalg.norm(p - previous_p)
        return bool(np.linalg.norm(error) - rounding <= tolerance)

    def _compute_damping(self, beta_gradient: Array, D: BlockDiagonal, beta: Array) -> Array:
        """Levenberg-Marquardt damping, for where the losses give beta too little curvature."""
        scales, Z = self.column_scales, self.problem.Z
        hessian = D.multiply(Z).T @ Z / np.outer(scales, scales)
        min_curvature = (
            hessian.sum() if scales.size <= 1 else np.linalg.eigvalsh(np.nan_to_num(hessian))[0]
        )
        radius = _MAX_BETA_STEP * max(self.argument_scale, compute_max_abs(beta * scales))
        deficit = compute_max_abs(beta_gradient / scales) / radius - max(min_curvature, 0.0)
        return scales**2 * (max(deficit, 0.0) + 1e-14 * self.min_penalty)  # never singular

    def _search_line(
        self, loss: SmoothLoss, z: Array, dz: Array, p: Array, D: BlockDiagonal, step: Direction
    ) -> tuple[float, Array, BlockDiagonal]:
        """A step length at which the slope is nearly 0, with the loss's p and D there.

        It finds a root of the slope by safeguarded Newton and secant steps. Near the optimum,
        slopes are still accurate when differences of objective values are not.
        """
        if not np.isfinite(dz).all():
            return 0.0, p, D
        rounding = 8 * EPS * float(np.abs(dz) @ (np.abs(p) + D.bound_diagonal() * np.abs(z)))
        descent, slope_error = max(-step.slope, 0.0), step.slope_error
        # A large overshoot would move rows off their kinks, or saturate a row-wise softmax.
        if D.blocks or not self.smoother.is_smooth:
            slope_error = min(slope_error, -_MIN_FINAL_SLOPE * descent)
        max_slope = _MAX_FINAL_SLOPE * descent + (rounding + slope_error)
        low, high, low_slope, high_slope = 0.0, 1.0, -descent, np.inf
        length, best = 1.0, (0.0, p, D)
        for trial in range(1, _MAX_LINE_SEARCH_TRIALS + 1):
            new_p, new_D = loss(z + length * dz)
            slope = float(step.slope + length * step.curvature + (new_p - p) @ dz)
            if slope <= max_slope and (length == 1 or slope >= _MIN_FINAL_SLOPE * descent):
                return length, new_p, new_D
            if descent <= rounding:
                break
            if slope < 0:
                low, low_slope, best = length, slope, (length, new_p, new_D)
            else:
                high, high_slope = length, slope if np.isfinite(slope) else np.inf
            newton = length - slope / (step.curvature + new_D.multiply(dz) @ dz)
            secant = low - low_slope * (high - low) / (high_slope - low_slope)
            length = newton if low < newton < high else secant
            if not low < length < high or trial % _BISECTION_PERIOD == 0:
                length = 0.5 * (low + high) if low else 0.1 * high
        return best
