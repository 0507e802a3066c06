"""Solving a quadratic program in alpha through the standard form of which it is the dual."""

from dataclasses import replace
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import Array, compute_max_abs, find_nonzero_rows
from cvxkernel.duality.certificate import Assessment, Condition, Gap, Residual, build_certificate
from cvxkernel.duality.declared import compute_excess, evaluate_declared_problem
from cvxkernel.duality.standard_certificate import ROUNDING_REMEDY, certify_standard_point
from cvxkernel.errors import ModelError
from cvxkernel.functions.affine_composition import compose_affine
from cvxkernel.functions.evaluator import ExpressionEvaluator
from cvxkernel.kernels.gram import Gram
from cvxkernel.parsing.dual_program import DualRecovery
from cvxkernel.parsing.predictor import Predictor
from cvxkernel.parsing.statement import Constraint
from cvxkernel.problems.standard import Point, StandardForm
from cvxkernel.solvers.feasibility import Diagnosis
from cvxkernel.solvers.formulation import Values
from cvxkernel.solvers.indirect import IndirectSolver
from cvxkernel.solvers.monitor import Monitor
from cvxkernel.solvers.native import solve_native
from cvxkernel.solvers.standard import StandardFormulation

# Shares of tol. Where alpha is unbounded, z is kept inside its domain by the first, and the solve
# must be more accurate than that distance.
_INTERIOR_SHARE, _INTERIOR_TOL_SHARE = 0.1, 0.01
_TOL_SHARE = 0.9  # the rest is for the rounding of the declared objective
_PROPORTIONALITY_TOLERANCE = 1e-12  # relative rounding error of a column of Z


class DualProgramSolver(IndirectSolver):
    """The form's dual value is the declared objective, and its primal value is the bound."""

    reason = "The problem is the dual of a kernel model with elementwise terms."

    def __init__(self, recovery: DualRecovery) -> None:
        self.recovery, self.form, self.sense = recovery, recovery.form, recovery.statement.sense

    def presolve(self, monitor: Monitor) -> Diagnosis:
        if StandardFormulation(self.form).presolve(monitor).status != cp.UNBOUNDED:
            return Diagnosis()
        names = " and ".join(term.block.name for term in self.recovery.couplings)
        return Diagnosis(cp.INFEASIBLE, f"No point within the bounds satisfies {names}.")

    def solve(
        self, tol: float, monitor: Monitor, start: tuple[StandardForm, Point] | None
    ) -> Assessment[Point]:
        form, inner_tol, point = self.form, _TOL_SHARE * tol, start[1] if start else None
        if not form.function.is_finite:
            form, inner_tol = (
                _shrink_domains(form, _INTERIOR_SHARE * tol),
                _INTERIOR_TOL_SHARE * tol,
            )
        for _ in range(2):  # the first solve tells how the declared scale compares with the form's
            inner = solve_native(form, inner_tol, monitor, point)
            is_solved, point = inner.certificate.ok, inner.point
            if form is not self.form:
                inner = certify_standard_point(self.form, point, tol)
            assessment = self._certify(inner, tol)
            ratio = assessment.certificate.scale / (inner.certificate.scale or np.inf)
            if assessment.certificate.ok or not (is_solved and 0 < ratio < 1):
                break
            inner_tol *= ratio
        return assessment

    def certify_latest(self, tol: float, monitor: Monitor) -> Assessment[Point]:
        point = monitor.best() if monitor.best else self.form.origin
        return self._certify(certify_standard_point(self.form, point, tol), tol)

    def _certify(self, inner: Assessment[Point], tol: float) -> Assessment[Point]:
        recovery, own, values = self.recovery, inner.certificate, self.recover_variables(inner)
        length = max(map(compute_max_abs, values.values())) or 1.0
        lengths = {x: np.full(x.shape, length) for x in values}
        declared = evaluate_declared_problem(recovery.statement, values, lengths)
        # The form's primal value is a bound only if z is inside the domain, and not merely near it.
        is_bound = np.array_equal(self.form.function.project_onto_domain(inner.z), inner.z)
        bound = -own.primal if is_bound else -np.inf
        magnitude = own.scale + abs(own.dual) + abs(self.form.constant)
        excess = compute_excess(declared, -own.dual, magnitude)
        scale = (
            own.scale
            if inner.is_zero_optimum
            else self._limit_scale(own.scale, values, declared.objective)
        )
        ratio = own.scale / (scale or 1.0)
        residuals = [
            Residual.measure(
                Condition.PRIMAL_FEASIBILITY, "the constraints hold", declared.violation, tol
            ),
            Residual.measure(
                Condition.DUAL_FEASIBILITY, "g*(z) finite", 0.0 if is_bound else np.inf, tol
            ),
            Residual.measure(
                Condition.FENCHEL_YOUNG,
                "g(alpha) + g*(z) = alpha z",
                ratio * own.get_residual(Condition.FENCHEL_YOUNG),
                tol,
            ),
        ]
        parts = sum(map(own.get_residual, (Condition.FENCHEL_YOUNG, Condition.STATIONARITY)))
        gap, error = declared.objective - bound, max(abs(own.gap), parts * own.scale) + abs(excess)
        numbers = Gap(declared.objective, bound, gap, error, own.rounding, scale)
        notes = list(self.form.gram.notes)
        certificate = build_certificate(self.sense, numbers, tol, residuals, notes, ROUNDING_REMEDY)
        return replace(inner, certificate=certificate)

    def _limit_scale(self, scale: float, values: Values, objective: float) -> float:
        """At most the magnitudes of the declared terms, which an offset in c'Kc does not raise."""
        quadratic = float(ExpressionEvaluator(values)(self.recovery.quad)) / (2 * self.form.lam)
        return min(scale, quadratic + abs(objective - self.recovery.statement.constant - quadratic))

    def recover_variables(self, assessment: Assessment[Point]) -> Values:
        return self.recovery.recover_variables(assessment.point)

    def recover_constraint_duals(self, assessment: Assessment[Point]) -> dict[Constraint, Array]:
        return self.recovery.recover_constraint_duals(assessment.point, assessment.z)

    def describe_point(self, assessment: Assessment[Point]) -> dict[str, Any]:
        if self.recovery.is_primal_model:
            return {"standard": (self.form, assessment.point)}
        quad, evaluate = self.recovery.quad, ExpressionEvaluator(self.recover_variables(assessment))
        P = -np.array(evaluate(quad.args[0]), dtype=float)
        c, bias = -P / self.form.lam, self._find_bias(assessment.point.beta)
        support = find_nonzero_rows(c)
        fields: dict[str, Any] = {
            "standard": (self.form, assessment.point),
            "make_predictor": partial(_make_predictor, quad.gram, c.copy(), bias),
        }
        if bias is None and quad.gram.kernel is None:  # nothing says that it is a kernel model
            return fields
        return fields | {
            "c": c,
            "P": P,
            "bias": bias,
            "find_support": partial(tuple, (support, None, c[support])),
        }

    def _find_bias(self, beta: Array) -> Array | None:
        """For each output, the multiplier of the equation that sums its coefficients.

        It is 0 without any equation, and None if there are only others.
        """
        form, quad, size = self.form, self.recovery.quad, self.recovery.factors.size
        output_count = form.gram.n // quad.gram.n
        sums = form.apply_row_map(np.repeat(np.eye(output_count), quad.gram.n, axis=0))[:size]
        bias, is_found, Z = np.zeros(output_count), False, form.Z[:size]
        for output, ones in enumerate(sums.T):
            ratios = ones @ Z / (ones @ ones or 1.0)
            errors = np.abs(Z - np.outer(ones, ratios)).max(axis=0)
            is_sum = errors < _PROPORTIONALITY_TOLERANCE * np.abs(Z).max(axis=0)
            bias[output], is_found = -(ratios * beta)[is_sum].sum(), is_found or is_sum.any()
        has_equation = not form.Z[size:].any(axis=0).all()
        return None if has_equation and not is_found else bias.reshape(quad.args[0].shape[1:])


def _make_predictor(
    gram: Gram, c: Array, bias: Array | None, expression: cp.Expression | None
) -> Predictor:
    if bias is None:
        raise ModelError(
            "No equality of this dual problem sums the argument of its kernel term, so the bias "
            "is unknown. Keep the labels out of K: ck.kernel_quad(cp.multiply(y, alpha), K)."
        )
    return Predictor([gram.make_expansion(c)], bias)


def _shrink_domains(form: StandardForm, share: float) -> StandardForm:
    """The form with each half-line domain moved inwards by `share` of the largest finite end."""
    ends = np.array([np.broadcast_to(end, form.size) for end in form.function.domain])
    is_finite = np.isfinite(ends)
    shifts = (
        share
        * compute_max_abs(np.where(is_finite, ends, 0.0))
        * (1.0 * is_finite[1] - is_finite[0])
    )
    blocks = [
        block._replace(function=compose_affine(block.function, b=shifts[rows]))
        for block, rows in zip(form.blocks, form.rows, strict=True)
    ]
    return replace(form, blocks=blocks)
