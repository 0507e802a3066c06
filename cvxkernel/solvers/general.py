"""The general form as a formulation."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import Array
from cvxkernel.duality.certificate import Assessment
from cvxkernel.duality.general_certificate import certify_general_point, find_trivial_bound
from cvxkernel.duality.programs import (
    DualProgram,
    VariableFactory,
    build_general_dual,
    get_solved_multiplier,
)
from cvxkernel.functions.epigraph import scale_expression
from cvxkernel.parsing.general_recovery import GeneralRecovery
from cvxkernel.parsing.statement import Constraint
from cvxkernel.problems.general import GeneralPoint
from cvxkernel.solvers.attempt import Attempt
from cvxkernel.solvers.conic.interface import ConicSolver
from cvxkernel.solvers.conic.retry import list_general_attempts
from cvxkernel.solvers.feasibility import (
    Diagnosis,
    check_general_feasibility,
    has_descent_ray,
    maximize_general_margin,
)
from cvxkernel.solvers.formulation import Candidate, Formulation, Values
from cvxkernel.solvers.general_completion import certify_general_candidate
from cvxkernel.solvers.monitor import Monitor

_NEAR_OPTIMAL = 1e-5  # with a smaller gap, the problem is neither infeasible nor unbounded
_DESCENT_RAY = "The constraints can be met, and the objective improves along a ray for ever."


class GeneralFormulation(Formulation[GeneralPoint]):
    recovery: GeneralRecovery
    conic_sides = "primal", "dual"

    def __init__(self, recovery: GeneralRecovery) -> None:
        self.recovery, self.sense = recovery, recovery.statement.sense
        self._diagnosis: Diagnosis | None = None

    def list_conic_attempts(self, solver: ConicSolver, side: str, tol: float) -> Iterator[Attempt]:
        return list_general_attempts(self.recovery, solver, side, tol)

    def find_fallback(
        self, diagnosis: Diagnosis, tol: float, monitor: Monitor
    ) -> Assessment[GeneralPoint] | None:
        if diagnosis.point is None:
            return None
        point = GeneralPoint(diagnosis.point, 0 * self.recovery.form.offset)
        return certify_general_point(self.recovery, point, tol, tests_multipliers=False)

    def diagnose(self, best: Assessment[GeneralPoint] | None, monitor: Monitor) -> Diagnosis:
        form, is_bounded = self.recovery.form, False
        if best is not None:
            certificate = best.certificate
            if certificate.max_relative_residual <= _NEAR_OPTIMAL:
                return Diagnosis(is_feasible=True, is_bounded=True)
            # A bound with a large rounding error leaves room for a ray that holds to rounding.
            is_bounded = (
                bool(np.isfinite(certificate.dual))
                and certificate.rounding <= _NEAR_OPTIMAL * certificate.scale
            )
        is_bounded = is_bounded or find_trivial_bound(form).value > -np.inf
        if self._diagnosis is None:
            self._diagnosis = check_general_feasibility(self.recovery, monitor)
            if self._diagnosis.is_feasible and not is_bounded and has_descent_ray(form, monitor):
                self._diagnosis = replace(self._diagnosis, status=cp.UNBOUNDED, reason=_DESCENT_RAY)
        is_feasible = self._diagnosis.is_feasible or not self.recovery.has_constraints
        return replace(self._diagnosis, is_feasible=is_feasible, is_bounded=is_bounded)

    def maximize_margin(self) -> Diagnosis:
        terms = self.recovery.terms
        is_strict = np.repeat([term.needs_margin for term in terms], [term.size for term in terms])
        return maximize_general_margin(self.recovery, is_strict, Monitor())

    def make_witness(self, diagnosis: Diagnosis) -> dict[Any, Array]:
        return self.recovery.recover_variables(np.asarray(diagnosis.point))

    def certify_candidate(self, candidate: Candidate, tol: float) -> Assessment[GeneralPoint]:
        return certify_general_candidate(self, self.recovery, candidate, tol)

    def recover_variables(self, assessment: Assessment[GeneralPoint]) -> Values:
        return self.recovery.recover_variables(assessment.point.x)

    def recover_constraint_duals(
        self, assessment: Assessment[GeneralPoint]
    ) -> dict[Constraint, Array]:
        pairs = zip(
            self.recovery.terms, self.recovery.split_multipliers(assessment.point.p), strict=True
        )
        return {term.constraint: term.constraint.sign * p for term, p in pairs if term.constraint}

    def describe_point(self, assessment: Assessment[GeneralPoint]) -> dict[str, Any]:
        values, P = (
            self.recover_variables(assessment),
            self.recovery.compute_kernel_multipliers(assessment.point.p),
        )
        fields = {"general": (self.recovery, assessment.point)}
        if len(P) == 1:
            ((c, only),) = P.items()
            return fields | {"c": values[c], "P": only}
        return fields | {"c": {c: values[c] for c in P} or None, "P": P or None}

    def build_dual(self, make_variable: VariableFactory) -> DualProgram:
        return build_general_dual(self.recovery, make_variable)

    def build_constraint_multipliers(self, program: DualProgram) -> dict[Constraint, cp.Expression]:
        pairs = zip(self.recovery.terms, program.multipliers, strict=True)
        return {
            t.constraint: scale_expression(t.constraint.sign, p) for t, p in pairs if t.constraint
        }

    def recover_from_dual(self, program: DualProgram) -> Values:
        # The primal variables are the multipliers of the dual's equations, and so are feasible.
        x = [
            -get_solved_multiplier(program.balances[variable]) for variable in self.recovery.columns
        ]
        return self.recovery.recover_variables(np.concatenate([[], *x]))
