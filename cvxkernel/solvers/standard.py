"""The standard form as a formulation, with the methods that only it has."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np
from scipy.linalg import lstsq

from cvxkernel._arrays import Array, flatten_column_major, to_dense
from cvxkernel.duality.certificate import Assessment
from cvxkernel.duality.programs import (
    DualProgram,
    VariableFactory,
    build_standard_dual,
    recover_standard_point,
)
from cvxkernel.duality.recession import find_recession_direction
from cvxkernel.duality.standard_certificate import certify_standard_point
from cvxkernel.errors import InputError, SolverError
from cvxkernel.functions.expression_utils import is_affine
from cvxkernel.parsing.parser import Model
from cvxkernel.parsing.standard_recovery import StandardRecovery
from cvxkernel.parsing.statement import Constraint
from cvxkernel.problems.standard import Point, StandardForm
from cvxkernel.solvers.attempt import NATIVE, Attempt, select_best
from cvxkernel.solvers.conic.interface import ConicSolver
from cvxkernel.solvers.conic.retry import list_standard_attempts
from cvxkernel.solvers.feasibility import UNATTAINED, Diagnosis, check_standard_feasibility
from cvxkernel.solvers.formulation import Candidate, Formulation, Values
from cvxkernel.solvers.monitor import Monitor
from cvxkernel.solvers.native import solve_native
from cvxkernel.solvers.solution import Interrupted, Route, Solution, build_solution
from cvxkernel.solvers.standard_completion import (
    certify_standard_candidate,
    evaluate_declared_point,
)
from cvxkernel.solvers.status import Method, make_conic_methods, run_methods
from cvxkernel.solvers.support import find_declared_support, find_support
from cvxkernel.solvers.termination import is_beyond_precision

MAX_RETRY_ROWS = 1000  # up to this size, Clarabel is cheap enough to try after a stall
_MAX_PRESOLVE_ROWS = 5000  # up to this size, the search for a missing minimiser comes first
_MAX_WITNESS_ROWS = 5000  # up to this size, a witness's c is computed from a factor of K
_WITNESS_ACCURACY = 1e-7  # of the margin
# The declared value may differ from the form's by up to the gap, and that difference counts too.
_REWRITTEN_TOL_SHARE = 0.45


class StandardFormulation(Formulation[Point]):
    """`model` is None for the estimators' forms, which have no cvxpy problem to recover."""

    recovery: StandardRecovery
    conic_sides = "dual", "primal"
    handover_gap = 1e-3

    def __init__(self, form: StandardForm, model: Model | None = None) -> None:
        self.form, self.model, self.sense = form, model, form.sense
        if model is not None and model.standard is not None:
            self.recovery = model.standard
        self._is_rewritten = bool(model and model.standard and model.standard.is_rewritten)
        self._is_recession_cheap = form.q.size == 1 or form.size <= _MAX_PRESOLVE_ROWS

    def make_native_method(
        self, tol: float, monitor: Monitor, start: Point | None = None
    ) -> Method:
        def solve(earlier: Sequence[Attempt]) -> list[Attempt]:
            assessment = self._solve_native(tol, monitor, start)
            if not np.isfinite(assessment.z).all():
                return [Attempt(NATIVE, "dual", "an overflow")]
            return [
                Attempt(
                    NATIVE,
                    "dual",
                    cp.OPTIMAL if assessment.certificate else cp.OPTIMAL_INACCURATE,
                    assessment,
                )
            ]

        return solve

    def _solve_native(self, tol: float, monitor: Monitor, start: Point | None) -> Assessment[Point]:
        share = _REWRITTEN_TOL_SHARE if self._is_rewritten else 1.0
        return self.certify_declared(solve_native(self.form, share * tol, monitor, start), tol)

    def certify_declared(self, assessment: Assessment[Point], tol: float) -> Assessment[Point]:
        """The form's certificate, repeated with the declared problem's value if that differs."""
        if not self._is_rewritten or not np.isfinite(assessment.z).all():
            return assessment
        declared = evaluate_declared_point(self.recovery, {}, assessment.point, assessment.z)
        return certify_standard_point(self.form, assessment.point, tol, declared=declared)

    def make_retry_methods(self, tol: float, monitor: Monitor) -> list[Method]:
        """Clarabel, if the native solver has stalled above rounding on a small problem."""

        def retry(method: Method, earlier: Sequence[Attempt]) -> Iterator[Attempt]:
            stalled = select_best(earlier).certificate
            if stalled is None or is_beyond_precision(stalled) or self.form.gram.n > MAX_RETRY_ROWS:
                return
            if (
                stalled.feasible
                and stalled.rounding > 0.1 * stalled.max_relative_residual * stalled.scale
            ):
                return
            with suppress(SolverError):
                for attempt in method(earlier):
                    yield attempt._replace(
                        note=f"The native solver stalled. {attempt.note}".strip()
                    )

        return [
            partial(retry, method)
            for method in make_conic_methods(self, ConicSolver(monitor=monitor), None, tol)
        ]

    def make_start(self, warm_start: Solution | bool | None) -> Point | None:
        """The point of an earlier solution, or with True that of the variables' present values."""
        if isinstance(warm_start, Solution):
            point = warm_start.standard[1] if warm_start.standard else None
            if point is not None and list(map(np.size, point)) != list(
                map(np.size, self.form.origin)
            ):
                raise InputError("warm_start must be the solution of a model of the same shape.")
            return point
        layout, unpenalised = self.recovery.layout, self.recovery.unpenalised
        values = {x: x.value for x in (*(part.variable for part in layout.parts), *unpenalised)}
        if not warm_start or any(value is None for value in values.values()):
            return None
        c = layout.extract_coefficients(values)
        beta = np.concatenate([[], *(flatten_column_major(values[x]) for x in unpenalised)])
        z = self.form.compute_rows(self.form.gram.multiply(c), beta)
        return Point(c, beta, self.form.estimate_multipliers(c, z))

    def list_conic_attempts(self, solver: ConicSolver, side: str, tol: float) -> Iterator[Attempt]:
        for attempt in list_standard_attempts(self.form, solver, side, tol):
            assessment = attempt.assessment and self.certify_declared(attempt.assessment, tol)
            yield attempt._replace(assessment=assessment)

    def finish(self, attempt: Attempt, tol: float, monitor: Monitor) -> Attempt:
        if attempt.assessment is None:
            return attempt
        note = f"Its gap of {attempt.max_relative_residual:.0e} was closed further by Newton steps."
        assessment = self._solve_native(tol, monitor, attempt.assessment.point)
        return attempt._replace(assessment=assessment, note=note)

    def find_fallback(
        self, diagnosis: Diagnosis, tol: float, monitor: Monitor
    ) -> Assessment[Point]:
        point = monitor.best() if monitor.best else self.form.origin
        return self.certify_declared(certify_standard_point(self.form, point, tol), tol)

    def presolve(self, monitor: Monitor) -> Diagnosis:
        diagnosis = check_standard_feasibility(self.form, is_quick=True, deadline=monitor.deadline)
        if diagnosis.status == cp.INFEASIBLE:
            return diagnosis
        return self._check_recession(monitor) if self._is_recession_cheap else Diagnosis()

    def diagnose(self, best: Assessment[Point] | None, monitor: Monitor) -> Diagnosis:
        reason = ""
        if best is None or not best.certificate.feasible:
            diagnosis = check_standard_feasibility(self.form, deadline=monitor.deadline)
            if diagnosis.status == cp.INFEASIBLE_INACCURATE:
                monitor.check_time()
            if not diagnosis.is_feasible:
                return diagnosis
            if best is not None and is_beyond_precision(best.certificate):
                reason = (
                    "This point violates the constraints. A function that meets them has an "
                    f"objective beyond {best.certificate.dual:.0e}, with coefficients that float64 "
                    "cannot hold. Loosen the constraints, or use a soft loss or a narrower kernel."
                )
            elif np.isfinite(diagnosis.margin):
                reason = (
                    "The model is feasible, but no feasible point was reached. Try another solver."
                )
        diagnosis = Diagnosis() if self._is_recession_cheap else self._check_recession(monitor)
        return (
            diagnosis
            if diagnosis.status
            else Diagnosis("", reason, is_feasible=True, is_bounded=True)
        )

    def _check_recession(self, monitor: Monitor) -> Diagnosis:
        """Whether the objective falls for ever along a direction of the unpenalised variables."""
        direction = find_recession_direction(self.form, deadline=monitor.deadline)
        if direction is None:
            return Diagnosis()
        diagnosis = check_standard_feasibility(
            self.form, deadline=monitor.deadline, to_rounding=direction.is_unbounded
        )
        if diagnosis.status == cp.INFEASIBLE:
            return diagnosis
        unbounded = cp.UNBOUNDED if diagnosis.is_feasible else cp.UNBOUNDED_INACCURATE
        reason = f"{direction.explain(self.form)} {diagnosis.reason}".strip()
        return replace(
            diagnosis, status=unbounded if direction.is_unbounded else UNATTAINED, reason=reason
        )

    def maximize_margin(self) -> Diagnosis:
        terms = self.recovery.terms
        is_strict = [
            not (term.duals and all(is_affine(k.expression) for k in term.duals)) for term in terms
        ]
        return check_standard_feasibility(
            self.form, np.repeat(is_strict, [term.size for term in terms])
        )

    def make_witness(self, diagnosis: Diagnosis) -> dict[Any, Array]:
        """Where float64 cannot hold the c that gives the values K c, those are under "Kc"."""
        form, gram = self.form, self.form.gram
        (Kc, beta), c = np.split(np.asarray(diagnosis.point), [gram.n]), np.zeros(gram.n)
        if Kc.any() and (gram.features is not None or gram.n <= _MAX_WITNESS_ROWS):
            c = gram.factor.compute_coefficients(lstsq(to_dense(gram.factor.F), Kc)[0])
        z, target = form.compute_rows(gram.multiply(c), beta), form.compute_rows(Kc, beta)
        scale = min(diagnosis.margin or np.inf, form.function.estimate_argument_scale(target))
        if np.abs(z - target).max() <= _WITNESS_ACCURACY * scale:
            return self.recovery.recover_variables(Point(c, beta, z), z)
        values: dict[Any, Any] = self.recovery.recover_variables(Point(c, beta, target), target)
        for part in self.recovery.layout.parts:
            del values[part.variable]
        for definition in self.recovery.substitution.definitions:
            del values[definition.variable]
        values["Kc"] = self.recovery.layout.split_by_kernel(Kc)
        return values

    def certify_candidate(self, candidate: Candidate, tol: float) -> Assessment[Point]:
        assert self.model is not None
        return certify_standard_candidate(self.model, self.recovery, candidate, tol)

    def recover_variables(self, assessment: Assessment[Point]) -> Values:
        return self.recovery.recover_variables(assessment.point, assessment.z) if self.model else {}

    def recover_constraint_duals(self, assessment: Assessment[Point]) -> dict[Constraint, Array]:
        return self.recovery.recover_constraint_duals(assessment.z, assessment.point.p)

    def describe_point(self, assessment: Assessment[Point]) -> dict[str, Any]:
        return describe_standard_point(self.form, self.recovery if self.model else None, assessment)

    def build_dual(self, make_variable: VariableFactory) -> DualProgram:
        program = build_standard_dual(self.form, make_variable)
        P = self.recovery.layout.split_by_kernel(program.P[None])
        return replace(program, P=P if isinstance(P, dict) else {None: P})

    def build_constraint_multipliers(self, program: DualProgram) -> dict[Constraint, cp.Expression]:
        def compute_multiplier(constraint: Constraint) -> Array | None:
            if program.multipliers[0].value is None:
                return None
            point, z = recover_standard_point(self.form, program)
            return self.recovery.recover_constraint_duals(z, point.p)[constraint]

        constraints = [k for term in self.recovery.terms for k in term.duals]
        constraints += [d.constraint for d in self.recovery.substitution.definitions]
        return {
            k: cp.CallbackParam(partial(compute_multiplier, k), (k.expression.size,))
            for k in constraints
        }

    def recover_from_dual(self, program: DualProgram) -> Values:
        return self.recovery.recover_variables(*recover_standard_point(self.form, program))


def describe_standard_point(
    form: StandardForm, recovery: StandardRecovery | None, assessment: Assessment[Point]
) -> dict[str, Any]:
    """The fields of a `Solution`; with `recovery`, in the shapes of the user's variables."""
    layout, bias_columns = recovery and recovery.layout, (recovery or form).bias_columns
    c, beta, p = assessment.point
    private_copy = replace(assessment, point=Point(c.copy(), beta, p.copy()), z=assessment.z.copy())
    P = form.apply_row_map_transpose(p)
    return {
        "c": layout.split_by_kernel(layout.scales * c) if layout else c,
        "P": layout.split_by_kernel(P) if layout else P,
        "z": assessment.z,
        "find_support": partial(
            partial(find_declared_support, layout) if layout else find_support, form, private_copy
        ),
        "standard": (form, assessment.point),
        "bias": float(beta[bias_columns[0]]) if bias_columns.size else None,
    }


def solve_standard(
    form: StandardForm, tol: float, monitor: Monitor, start: Point | None
) -> Solution:
    """The native solver's solution of a form that was built without cvxpy."""
    formulation = StandardFormulation(form)
    outcome = run_methods(
        formulation, [formulation.make_native_method(tol, monitor, start)], tol, monitor
    )
    solution = build_solution(formulation, outcome, Route(NATIVE, "dual", ""), monitor)
    if outcome.is_interrupted:
        raise Interrupted(solution)
    return solution
