"""An outer iteration on lam, for norm balls, unsquared norms and multiple kernel learning.

Each kernel m of a group gets the penalty r_m^2 / (2 theta_m). The standard form's solution solves
the declared problem if r_m / theta_m is a subgradient of the group at r. Broyden's method finds
such theta, under bounds that keep them positive.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import Array
from cvxkernel.duality.certificate import Assessment
from cvxkernel.duality.norm_certificate import NormCertifier, Norms
from cvxkernel.kernels.stacked import StackedGram
from cvxkernel.operators.cache_policy import get_active_policy
from cvxkernel.parsing.norms import NormRecovery
from cvxkernel.parsing.penalised import CoefficientLayout
from cvxkernel.parsing.statement import Constraint
from cvxkernel.problems.standard import Point, StandardForm
from cvxkernel.solvers.feasibility import Diagnosis
from cvxkernel.solvers.formulation import Values
from cvxkernel.solvers.indirect import IndirectSolver
from cvxkernel.solvers.monitor import Monitor
from cvxkernel.solvers.native import solve_native
from cvxkernel.solvers.standard import StandardFormulation, describe_standard_point
from cvxkernel.solvers.standard_completion import evaluate_declared_point

_MAX_STEPS, _MAX_STALLED_STEPS = 80, 10
_SUFFICIENT_DECREASE = 0.7  # a step that leaves more of the gap has stalled
_MAX_GROWTH, _MIN_REMAINDER = 10.0, 1e-3  # of the sum of theta, and of one theta, in a step
_MIN_SHARE = 1e-15  # of the sum of theta: a kernel with this share has no effect on the gap
_LOCAL_RESIDUAL = 0.3  # with a larger mean residual, the Jacobian is not worth computing
_DIFFERENCE_STEP = 0.02  # relative to the sum of theta; large enough to span many kinks
_MIN_DAMPING = 1e-6  # of the Jacobian, which equal kernels make singular
# An inner solve's tolerance is the square of the gap, but between a share of tol and this limit.
_MIN_TOL_SHARE, _MAX_INNER_TOL = 0.05, 1e-4


class _Iterate(NamedTuple):
    """The solution at theta. A positive residual asks for a larger theta."""

    theta: Array
    certifier: NormCertifier
    point: Point
    norms: Norms
    residuals: Array


class NormSolver(IndirectSolver):
    """theta has an entry for each part in `free`, in units of the part's mean diagonal of K."""

    reason = "The model is a kernel model whose lam an outer iteration finds."

    def __init__(self, problem: NormRecovery) -> None:
        problem = _store_matrices(problem)
        self.problem, self.form, self.sense = problem, problem.inner.form, problem.inner.form.sense
        self.free = np.concatenate([members for _, members in problem.groups])
        parts = problem.inner.layout.parts
        self.units = np.array([parts[m].gram.diagonal.mean() or 1.0 for m in self.free])
        self.initial_theta = np.full(self.free.size, 1 / self.free.size)
        self.best: tuple[_Iterate, Assessment[Point]] | None = None

    def presolve(self, monitor: Monitor) -> Diagnosis:
        diagnosis = StandardFormulation(self.form).presolve(monitor)
        # A ray proves nothing unless the hard constraints can be met inside the balls.
        is_proof = diagnosis.status == cp.INFEASIBLE or self.form.function.is_finite
        return diagnosis if is_proof else Diagnosis()

    def solve(
        self, tol: float, monitor: Monitor, start: tuple[StandardForm, Point] | None
    ) -> Assessment[Point]:
        theta = self.initial_theta if start is None else self._read_theta(start[0])
        iterate = self._solve_inner(theta, _MAX_INNER_TOL, monitor, start[1] if start else None)
        jacobian, stall_count, best_gap, reference_gap = None, 0, np.inf, np.inf
        for _ in range(_MAX_STEPS):
            gap = self._certify(iterate, tol).certificate.max_relative_residual
            monitor.record_progress("outer iteration", gap)
            if gap < _SUFFICIENT_DECREASE * reference_gap:
                stall_count, reference_gap = 0, gap
            elif gap < _LOCAL_RESIDUAL:
                stall_count += 1
            is_failed = stall_count > _MAX_STALLED_STEPS or not np.isfinite(iterate.residuals).all()
            if is_failed or (self.best and self.best[1].certificate.ok):
                break
            best_gap = min(best_gap, gap)
            inner_tol = min(max(best_gap**2, _MIN_TOL_SHARE * tol), _MAX_INNER_TOL)
            theta, residuals = iterate.theta, iterate.residuals
            if theta @ np.abs(residuals) > _LOCAL_RESIDUAL * theta.sum():
                jacobian, limit = None, np.log(_MAX_GROWTH)
                new_theta = theta * np.exp(np.clip(residuals, -limit, limit))
            else:
                if jacobian is None or stall_count % 3 == 2:
                    jacobian = self._estimate_jacobian(iterate, monitor)
                new_theta = _solve_linear_model(jacobian, theta, residuals)
            new_theta = np.maximum(new_theta, _MIN_SHARE * new_theta.sum())
            previous, iterate = (
                iterate,
                self._solve_inner(new_theta, inner_tol, monitor, iterate.point),
            )
            if theta.size == 1 and jacobian is None:  # then the secant is the whole Jacobian
                jacobian = (iterate.residuals - residuals)[None] / np.log(new_theta / theta)
            elif jacobian is not None:
                jacobian = _update_jacobian(jacobian, previous, iterate)
        return self.certify_latest(tol, monitor)

    def _read_theta(self, form: StandardForm) -> Array:
        """The theta of an earlier solution's form."""
        scales = (
            [b.scale for b in form.gram.blocks] if isinstance(form.gram, StackedGram) else [1.0]
        )
        if len(scales) != self.problem.fixed_lams.size:
            return self.initial_theta
        added = (form.lam / np.array(scales) - self.problem.fixed_lams)[self.free]
        return self.units / added if (added > 0).all() else self.initial_theta

    def _make_certifier(self, theta: Array) -> NormCertifier:
        added_lams = np.zeros(self.problem.fixed_lams.size)
        added_lams[self.free] = self.units / theta
        return NormCertifier(self.problem, added_lams)

    def _solve_inner(
        self, theta: Array, tol: float, monitor: Monitor, start: Point | None
    ) -> _Iterate:
        certifier = self._make_certifier(theta)
        point = solve_native(certifier.recovery.form, tol, monitor, start).point
        return self._make_iterate(theta, certifier, point)

    def _make_iterate(self, theta: Array, certifier: NormCertifier, point: Point) -> _Iterate:
        norms, residuals = certifier.compute_norms(point.c), []
        for group, members in self.problem.groups:
            r = norms.values[members]
            s, rho = certifier.added_lams[members] * r, np.float64(group.compute_norm(r))
            slopes = s / (group.factors * (group.factors * r / rho) ** (group.order - 1))
            target = s @ r / group.radius if group.constraint else group.compute_slope(rho)
            residuals.append(np.log(slopes / target))
        return _Iterate(theta, certifier, point, norms, np.concatenate(residuals))

    def _estimate_jacobian(self, iterate: _Iterate, monitor: Monitor) -> Array:
        """The residuals' derivatives by theta / sum(theta), from forward differences."""
        steps = _DIFFERENCE_STEP * iterate.theta.sum() * np.eye(iterate.theta.size)
        tol = _MAX_INNER_TOL * _DIFFERENCE_STEP
        moved = [self._solve_inner(iterate.theta + x, tol, monitor, iterate.point) for x in steps]
        return np.column_stack([x.residuals - iterate.residuals for x in moved]) / _DIFFERENCE_STEP

    def _certify(self, iterate: _Iterate, tol: float, is_final: bool = False) -> Assessment[Point]:
        """Certify the iterate and keep the best. A final certificate evaluates the declaration."""
        certify = partial(iterate.certifier.certify, iterate.point, iterate.norms, tol)
        assessment = None if is_final else certify()
        if assessment is None or assessment.certificate.ok:
            assessment = certify(partial(evaluate_declared_point, iterate.certifier.recovery, {}))
        if is_final or not self.best or assessment.certificate.rank < self.best[1].certificate.rank:
            self.best, self.form = (iterate, assessment), iterate.certifier.recovery.form
        return assessment

    def certify_latest(self, tol: float, monitor: Monitor) -> Assessment[Point]:
        if self.best is None:
            certifier = self._make_certifier(self.initial_theta)
            iterate = self._make_iterate(self.initial_theta, certifier, self.form.origin)
            return self._certify(iterate, tol, is_final=True)
        iterate, assessment = self.best
        return assessment if assessment.certificate.ok else self._certify(iterate, tol, True)

    @property
    def _best_iterate(self) -> _Iterate:
        assert self.best is not None
        return self.best[0]

    def recover_variables(self, assessment: Assessment[Point]) -> Values:
        recovery = self._best_iterate.certifier.recovery
        return recovery.recover_variables(assessment.point, assessment.z)

    def recover_constraint_duals(self, assessment: Assessment[Point]) -> dict[Constraint, Array]:
        _, certifier, _, norms, _ = self._best_iterate
        duals = certifier.recovery.recover_constraint_duals(assessment.z, assessment.point.p)
        for group, members in self.problem.groups:
            if group.constraint:
                slope = group.compute_dual_norm((certifier.added_lams * norms.values)[members])
                duals[group.constraint] = np.array([slope / group.compute_slope(group.radius)])
        return duals

    def describe_point(self, assessment: Assessment[Point]) -> dict[str, Any]:
        recovery = self._best_iterate.certifier.recovery
        return describe_standard_point(recovery.form, recovery, assessment)


def _store_matrices(problem: NormRecovery) -> NormRecovery:
    """The problem with each K in memory, if reading them is faster for its many inner solves."""
    inner, parts = problem.inner, problem.inner.layout.parts
    if not get_active_policy().should_store_together([part.gram.operator for part in parts]):
        return problem
    layout = CoefficientLayout([replace(part, gram=part.gram.with_matrix()) for part in parts])
    form = replace(inner.form, gram=layout.gram)
    return replace(problem, inner=replace(inner, form=form, layout=layout))


def _update_jacobian(jacobian: Array, old: _Iterate, new: _Iterate) -> Array:
    """Broyden's update, for theta in units of the new sum."""
    step = (new.theta - old.theta) / old.theta.sum()
    if step.any():
        misfit = new.residuals - old.residuals - jacobian @ step
        jacobian = jacobian + np.outer(misfit, step) / (step @ step)
    return jacobian


def _solve_linear_model(jacobian: Array, theta: Array, residuals: Array) -> Array:
    """The theta at which each predicted residual is 0, or else points beyond a step's limit."""
    jacobian, size = np.nan_to_num(jacobian, posinf=0.0, neginf=0.0), theta.size
    damping = 2 * max(np.linalg.eigvals(jacobian).real.max(), 0.0) + _MIN_DAMPING
    matrix, shares = jacobian - damping * np.eye(size), theta / theta.sum()
    # The sum of theta falls by less than one theta may, since the model holds only nearby.
    lower = -shares * np.minimum(1 - _MIN_REMAINDER, 1 - shares / _MAX_GROWTH)
    upper, sides = np.full(size, _MAX_GROWTH), np.zeros(size)
    for _ in range(10 * size):  # Murty's rule: change the first entry that is on the wrong side
        step, free = np.where(sides < 0, lower, np.where(sides > 0, upper, 0.0)), sides == 0
        right_side = -(residuals + matrix @ step)[free]
        step[free] = np.linalg.lstsq(matrix[np.ix_(free, free)], right_side)[0]
        exceeded = 1.0 * (step > upper) - (step < lower)
        is_wrong = (exceeded != 0) | (sides * (residuals + matrix @ step) < 0)
        if not is_wrong.any():
            break
        sides[is_wrong.argmax()] = exceeded[is_wrong.argmax()]
    return theta + theta.sum() * np.clip(step, lower, upper)
