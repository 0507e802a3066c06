"""Newton's outer loop: advance until the termination criterion stops it, then certify."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from cvxkernel._arrays import Array, compute_max_abs
from cvxkernel.duality.certificate import Assessment
from cvxkernel.duality.standard_certificate import estimate_row_errors
from cvxkernel.functions.affine_composition import compose_affine
from cvxkernel.problems.standard import Point, StandardForm
from cvxkernel.solvers.monitor import Monitor
from cvxkernel.solvers.newton.proximal_point import (
    Iterate,
    ProximalPointMethod,
    Subproblem,
    estimate_gap,
)
from cvxkernel.solvers.newton.systems import FeatureSpace
from cvxkernel.solvers.settings import SolverSettings
from cvxkernel.solvers.termination import Status, TerminationCriterion, is_final

_GAP_MARGIN = 0.7  # the rest of tol is for the difference between the estimate and the certificate
_PROGRESS_RATIO = 0.7  # a converging iteration reduces the gap by much more
_ZERO_SCALE, _UNDERFLOW_SCALE = 1e-13, 1e-290  # relative to p'diag(Q)p / lam, and absolute
_ROUNDING_FRACTION = 0.2  # of tol; with more rounding than this, more iterations will not certify
_PERTURBATIONS = 1.5, 4.0, 6.0, 9.5, 13.0  # for each restart, in units of the rounding error of z
# A row is at a kink if the slope changes within this many rounding errors of z. It is perturbed if
# the slope on one side is this many times further from its multiplier than on the other.
_KINK_DISTANCE, _KINK_ASYMMETRY = 100.0, 4.0
# A sample pays off only for many rows, and predicts the solution only with many per feature.
_MIN_SAMPLED_ROWS, _MIN_ROWS_PER_FEATURE, _SAMPLE_DIVISOR = 20_000, 40, 8
_SAMPLE_GAP, _MAX_SAMPLE_ITERATIONS = 1e-3, 32  # a sample's optimum is no more accurate than that


def solve_by_newton(
    form: StandardForm,
    method: ProximalPointMethod,
    recover_coefficients: Callable[[Array], Array],
    certify: Callable[[Point], Assessment],
) -> None:
    """Pass points to `certify` until it accepts one, or until no further progress is possible."""
    settings, space, best = method.settings, method.problem.space, method.iterate
    criterion = TerminationCriterion(settings.max_stalled_outer_iterations, _PROGRESS_RATIO)
    restart_count = 0

    def make_point(iterate: Iterate) -> Point:
        return Point(recover_coefficients(iterate.x), iterate.beta, iterate.p)

    for _ in range(settings.max_outer_iterations):
        iterate = method.advance()
        gap, scale = estimate_gap(method.problem, iterate)
        method.monitor.record_progress("Newton", gap / scale, partial(make_point, iterate))
        is_zero = _is_zero_optimum(method.problem, iterate, scale)
        if is_zero and is_final(certify(make_point(iterate)).certificate):
            return

        target_gap = _GAP_MARGIN * settings.tol if scale >= _UNDERFLOW_SCALE else np.inf
        status = criterion.check(gap / scale, target_gap, may_stall=method.is_saturated)
        if gap / scale <= criterion.reference_gap:  # progress is measured from the best iterate
            criterion.reference_gap, best = gap / scale, iterate
        if status is Status.RUNNING:
            continue
        if status is Status.STALLED:
            iterate = best
        elif form.gram.is_small and restart_count == 0:
            iterate = method.polish(iterate, gap)
        assessment = certify(make_point(iterate))
        if is_final(assessment.certificate) or restart_count == len(_PERTURBATIONS):
            return

        # The estimate was wrong. Continue from the certificate's float64 rows, and if rounding is
        # the likely cause, restart with the rows moved off their kinks.
        method.iterate = iterate._replace(u=assessment.z - form.Z @ assessment.point.beta)
        is_rounding = assessment.certificate.rounding > _ROUNDING_FRACTION * settings.tol * scale
        if is_rounding or status is Status.STALLED or method.is_saturated or not space.is_exact:
            if restart_count > 0:
                space.switch_to_float64()
            shift = _compute_kink_perturbation(form, assessment, _PERTURBATIONS[restart_count])
            method.problem = replace(method.problem, perturbation=shift)
            criterion = replace(criterion, reference_gap=np.inf, stall_count=0)
            restart_count += 1
    certify(make_point(best))


def _is_zero_optimum(problem: Subproblem, iterate: Iterate, scale: float) -> bool:
    """Whether the scale is down to rounding error, so that the relative gap cannot decrease."""
    return bool(scale < _ZERO_SCALE * (problem.diagonal @ iterate.p**2) / problem.space.lam)


def _compute_kink_perturbation(form: StandardForm, assessment: Assessment, size: float) -> Array:
    """A shift of `size` rounding errors that puts each row at a kink on its less costly side."""
    function, z, p = form.function, assessment.z, assessment.point.p
    errors = estimate_row_errors(form, assessment.point, z)
    below, above = (
        function.compute_subdifferential(function.project_onto_domain(z + distance * errors))
        for distance in (-_KINK_DISTANCE, _KINK_DISTANCE)
    )
    left_cost, right_cost = p - below.left, above.right - p
    is_costlier = [
        right_cost > _KINK_ASYMMETRY * left_cost,
        left_cost > _KINK_ASYMMETRY * right_cost,
    ]
    sides = np.subtract(*is_costlier, dtype=float)
    return size * errors * np.where(function.is_coupled, 0.0, sides)


def compute_start_from_sample(
    problem: Subproblem, space: FeatureSpace, settings: SolverSettings, monitor: Monitor
) -> Iterate | None:
    """With far more rows than features, the solution for a random sample of the rows."""
    (row_count, feature_count), function = space.F.shape, problem.function
    min_row_count = max(_MIN_SAMPLED_ROWS, _MIN_ROWS_PER_FEATURE * feature_count)
    if row_count < min_row_count or not (function.is_finite and function.is_separable):
        return None
    rng = np.random.default_rng(0)
    rows = np.sort(rng.choice(row_count, row_count // _SAMPLE_DIVISOR, replace=False))
    loss = compose_affine(function.select_rows(rows), row_count / rows.size)
    sample_space = FeatureSpace(space.F[rows], space.lam)
    sample = Subproblem(loss, problem.Z[rows], problem.q, sample_space, problem.diagonal[rows])
    start = compute_start_from_sample(sample, sample_space, settings, monitor)
    method = ProximalPointMethod(sample, start, settings, monitor)
    for _ in range(_MAX_SAMPLE_ITERATIONS):
        gap, scale = estimate_gap(sample, method.advance())
        if gap <= _SAMPLE_GAP * scale:
            break
    x, beta, sample_p = method.iterate[:3]
    u = space.compute_rows(x)
    z = u + problem.Z @ beta
    # A penalty above max |p| / (the sampling error in z) would be slow to correct that error.
    z_error = function.estimate_argument_scale(z) * min(0.3, (feature_count / rows.size) ** 0.5)
    penalty = compute_max_abs(sample_p) * rows.size / row_count / z_error
    if method.smoother.is_smooth:
        return Iterate(x, beta, function.compute_subdifferential(z).right, u, penalty)
    return Iterate(x, beta, function.compute_prox(z, 0.0, penalty or 1.0).slope, u, penalty)
