"""The native solve: which method runs when, until a point is certified."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.linalg import solve_triangular

from cvxkernel._arrays import Array, compute_max_abs, find_nonzero_rows
from cvxkernel._threads import use_serial_blas
from cvxkernel.duality.certificate import Assessment
from cvxkernel.duality.conditioning import get_coordinates
from cvxkernel.duality.dual_projection import project_multipliers
from cvxkernel.duality.standard_certificate import certify_standard_point
from cvxkernel.functions.plq import convert_to_plq
from cvxkernel.functions.scalar import select_rows
from cvxkernel.operators.cache_policy import get_active_policy
from cvxkernel.operators.factors import Factor, compute_randomly_pivoted_cholesky
from cvxkernel.problems.standard import Point, StandardForm
from cvxkernel.solvers.dual_hessian import DualHessian
from cvxkernel.solvers.monitor import Monitor
from cvxkernel.solvers.newton.proximal_point import Iterate, ProximalPointMethod, Subproblem
from cvxkernel.solvers.newton.smoothing import is_smooth
from cvxkernel.solvers.newton.solver import compute_start_from_sample, solve_by_newton
from cvxkernel.solvers.newton.systems import FeatureSpace, KernelSpace, Space
from cvxkernel.solvers.quadratic_rows import find_quadratic_rows, solve_by_quadratic_rows
from cvxkernel.solvers.settings import SolverSettings
from cvxkernel.solvers.termination import is_final

_MAX_CENTRED_SIZE = 5000  # bounds the test's cost; with more rows, the bias is rarely ambiguous
# Relative sizes that only rounding explains: of a multiplier's distance from its bound, and of an
# interval of optimal biases.
_BOUND_TOLERANCE, _MIN_BIAS_INTERVAL = 1e-11, 1e-6
_MIN_BOUND_SCALING = 1e-2  # a start whose p exceeds its bounds by more is not from a nearby model


@np.errstate(all="ignore")
@use_serial_blas()
def solve_native(
    form: StandardForm, tol: float, monitor: Monitor, start: Point | None = None
) -> Assessment:
    """The best point that the native methods find, with its certificate."""
    needed_bytes = 0 if form.gram.has_few_features else 8 * form.size**2
    cache = get_active_policy().subtract_cache(form.gram.operator).limit_to_available(needed_bytes)
    coordinates = get_coordinates(form)
    if not coordinates.is_orthogonalised:
        return NativeSolver(form, SolverSettings(tol, cache), monitor, start).solve()

    def restore_point(point: Point) -> Point:
        return point._replace(beta=coordinates.transform @ point.beta)

    start, previous = start and start._replace(beta=coordinates.inverse @ start.beta), monitor.best
    orthogonal_form = replace(form, Z=coordinates.Z, q=coordinates.q)
    # The rest of tol is for the rounding of Z beta in the original coordinates.
    settings = SolverSettings(0.1 * tol, cache)
    try:
        assessment = NativeSolver(orthogonal_form, settings, monitor, start).solve()
    finally:
        if (best := monitor.best) is not None and best is not previous:
            monitor.best = lambda: restore_point(best())
    return certify_standard_point(form, restore_point(assessment.point), tol)


class NativeSolver:
    """Each method passes its points to `certify`, and leaves in `start` the next method's start."""

    best: Assessment

    def __init__(
        self, form: StandardForm, settings: SolverSettings, monitor: Monitor, start: Point | None
    ) -> None:
        self.form, self.settings, self.monitor = form, settings, monitor
        self.hessian = DualHessian(form, start is not None)
        self.start = start and _rescale_start(form, self.hessian, start)
        self.has_point = self.is_done = False

    def solve(self) -> Assessment:
        for run_method in self._choose_methods():
            run_method()
            if self.is_done:
                break
        return self.best

    def _choose_methods(self) -> Iterator[Callable[[], None]]:
        """The methods in the order in which to try them. Most solves need only the first."""
        form, gram = self.form, self.form.gram
        is_factorizable = gram.n <= self.settings.max_factorized_size
        if not gram.has_few_features and (mask := find_quadratic_rows(form)) is not None:
            yield lambda: solve_by_quadratic_rows(
                form, mask, self.settings.tol, self.monitor, self.start, solve_native, self.certify
            )
        if gram.has_few_features:
            yield lambda: self.run_newton_in_features(Factor(gram.features))
        elif gram.is_small:
            yield self.run_newton_in_kernel
            if self.hessian.has_cancellation:
                yield self.run_newton_if_low_rank
        else:
            if self.hessian.has_cancellation or not form.function.is_finite:
                yield self.run_newton_if_low_rank
            # Rows that cancel lose their digits in the working-set method's float32.
            if not (self.hessian.has_cancellation and is_factorizable) and _has_sparse_dual(form):
                yield self.run_working_sets
            yield self.run_newton_in_kernel
        # Each choice of coordinates has its own rounding, so the other one may reach a smaller gap.
        if is_factorizable and gram.has_few_features:
            yield self.run_newton_in_kernel
        elif is_factorizable and self.settings.cache.can_store_factor(gram.n):
            yield lambda: self.run_newton_in_features(gram.factor)

    def certify(self, point: Point) -> Assessment:
        """The point's certificate in float64. The best point so far is kept in `best`."""
        form = self.form
        point = point._replace(c=form.gram.operator.merge_duplicates(point.c))
        if not form.function.is_separable:
            # On a curved boundary, Newton's multipliers keep their balance only to first order.
            balanced = project_multipliers(form, point.p)
            point = point if balanced is None else point._replace(p=balanced)
        Kc = self.hessian.multiply_gram(point.c)
        assessment = certify_standard_point(
            form, _centre_bias(form, point, Kc), self.settings.tol, Kc
        )
        certificate = assessment.certificate
        if (
            not self.has_point
            or is_final(certificate)
            or certificate.max_relative_residual < self.best.certificate.max_relative_residual
        ):
            self.best, self.has_point, self.is_done = assessment, True, is_final(certificate)
            self.start = assessment.point
        return assessment

    def run_working_sets(self) -> None:
        from cvxkernel.solvers.smo.solver import WorkingSetSolver  # imports numba, which is slow

        with self.hessian.cache_support(self.settings.cache) as cache:
            settings = replace(self.settings, cache=cache)
            solver = WorkingSetSolver(self.form, self.hessian, settings, self.monitor)
            self.start = solver.solve(self.start, self.certify)

    def run_newton_in_kernel(self) -> None:
        form, hessian, start, iterate = self.form, self.hessian, self.start, None
        space = KernelSpace(
            hessian.operator,
            hessian.diagonal,
            form.lam,
            self.settings.cache,
            self.monitor.check_time,
        )
        if start is not None:
            x, p = -start.p / form.lam, form.function.project_onto_conjugate_domain(start.p)
            if self.has_point or space.is_exact:  # the float64 product is then cheap
                u = form.apply_row_map(hessian.multiply_gram(form.apply_row_map_transpose(x)))
            else:
                u = space.compute_rows(x)
            iterate = Iterate(x, start.beta, p, u)
        method = ProximalPointMethod(
            self._make_subproblem(space), iterate, self.settings, self.monitor
        )
        solve_by_newton(form, method, form.apply_row_map_transpose, self.certify)

    def run_newton_in_features(self, factor: Factor) -> None:
        form, start = self.form, self.start
        space = FeatureSpace(form.apply_row_map(factor.F), form.lam)
        problem = self._make_subproblem(space)
        if start is None:
            iterate = compute_start_from_sample(problem, space, self.settings, self.monitor)
        else:
            x, p = factor.F.T @ start.c, form.function.project_onto_conjugate_domain(start.p)
            iterate = Iterate(x, start.beta, p, space.compute_rows(x))
        method = ProximalPointMethod(problem, iterate, self.settings, self.monitor)
        solve_by_newton(form, method, factor.compute_coefficients, self.certify)

    def run_newton_if_low_rank(self) -> None:
        """Newton in a factor of K, if K has low numerical rank.

        Many constraints are then active on few degrees of freedom, so the dual is degenerate.
        """
        form, gram, settings = self.form, self.form.gram, self.settings
        max_rank = int(
            min(settings.max_low_rank, gram.n / 3, settings.cache.get_max_rank(form.size))
        )
        factor = compute_randomly_pivoted_cholesky(
            gram.operator, gram.diagonal, max(max_rank, 1), 0
        )
        if factor.pivots is None or factor.pivots.size >= max_rank:
            return
        self.run_newton_in_features(_TruncatedFactor(factor.F))
        # The other methods have c = -P / lam, whose rounding alone may rule out a certificate.
        certificate, P = self.best.certificate, form.apply_row_map_transpose(self.best.point.p)
        rounding = gram.operator.compute_quadratic_form(P)[1] / (2 * form.lam)
        self.is_done |= certificate.feasible and rounding > settings.tol * certificate.scale

    def _make_subproblem(self, space: Space) -> Subproblem:
        form, hessian = self.form, self.hessian
        return Subproblem(
            form.function, form.Z, form.q, space, hessian.diagonal, hessian.cancellation
        )


class _TruncatedFactor(Factor):
    """A factor that omits a small part of K, with minimum-norm coefficients on all rows.

    Coefficients on the pivots alone are far larger, and so are their rounding and that part.
    """

    @cached_property
    def _qr(self) -> tuple[Array, Array]:
        return np.linalg.qr(self.F)

    def compute_coefficients(self, w: Array) -> Array:
        orthogonal, upper = self._qr
        return orthogonal @ solve_triangular(upper, w, trans="T", check_finite=False)


def _has_sparse_dual(form: StandardForm) -> bool:
    """Whether the loss has kinks or linear pieces, which fix many multipliers at a breakpoint."""
    if not form.function.is_separable:  # the working-set method updates single rows
        return False
    plq = convert_to_plq(form.function)
    return not is_smooth(form.function, form.size) or (
        plq is not None and bool((plq.ends == 0).any() or (plq.curvatures == 0).any())
    )


def _rescale_start(form: StandardForm, hessian: DualHessian, start: Point) -> Point:
    """After a change of C or lam, scale p either to its new bounds or so that c is unchanged."""
    function, domain, (c, _, p) = form.function, form.function.conjugate_domain, start
    P, rows = form.apply_row_map_transpose(p), find_nonzero_rows(p)
    bounds = np.where(p[rows] > 0, select_rows(domain.upper, rows), select_rows(domain.lower, rows))
    c_factor, bound_factor = -form.lam * (c @ P) / (P @ P), np.min(bounds / p[rows], initial=np.inf)
    if form.q.any() or not (c_factor > 0 and _MIN_BOUND_SCALING < bound_factor < np.inf):
        return start
    quadratic = P @ hessian.multiply_gram(c) / c_factor

    def evaluate_dual(factor: float) -> float:
        conjugates = function.evaluate_conjugate(function.project_onto_conjugate_domain(factor * p))
        return float(0.5 * factor * factor * quadratic - conjugates.sum())

    keeps_c = c_factor < bound_factor and evaluate_dual(bound_factor) < evaluate_dual(c_factor)
    factor = c_factor if keeps_c else bound_factor
    return start._replace(p=function.project_onto_conjugate_domain(factor * p))


def _centre_bias(form: StandardForm, point: Point, Kc: Array) -> Point:
    """The point with the bias at the centre of its optimal interval, if the bias is not unique."""
    is_applicable = form.has_bias_only and form.size <= _MAX_CENTRED_SIZE
    plq = convert_to_plq(form.function) if is_applicable else None
    tolerance = _BOUND_TOLERANCE * compute_max_abs(point.p)
    # A multiplier that is not the slope of a linear piece determines its z, and so the bias.
    if plq is None or (np.abs(plq.s - point.p) > tolerance).all(axis=0).any():
        return point
    conjugate, u = plq.transposed, form.apply_row_map(Kc)
    below, above = (
        conjugate.compute_subdifferential(conjugate.project_onto_domain(point.p + shift))
        for shift in (-tolerance, tolerance)
    )
    lower, upper = np.max(below.left - u), np.min(above.right - u)
    is_interval = (
        _MIN_BIAS_INTERVAL * form.function.estimate_argument_scale(u) < upper - lower < np.inf
    )
    return point._replace(beta=np.array([0.5 * (lower + upper)])) if is_interval else point
