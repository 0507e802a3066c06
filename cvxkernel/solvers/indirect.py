"""Problems that are solved through standard forms, and certified as they were declared."""

from abc import ABC, abstractmethod
from typing import Any

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import Array
from cvxkernel.duality.certificate import Assessment
from cvxkernel.errors import InputError
from cvxkernel.parsing.statement import Constraint
from cvxkernel.problems.standard import Point, StandardForm
from cvxkernel.solvers.attempt import NATIVE, Attempt
from cvxkernel.solvers.feasibility import Diagnosis
from cvxkernel.solvers.formulation import Values
from cvxkernel.solvers.monitor import LimitReached, Monitor
from cvxkernel.solvers.solution import Solution
from cvxkernel.solvers.status import Outcome


class IndirectSolver(ABC):
    """An assessment's point is that of `form`, and its certificate is the declared problem's."""

    form: StandardForm
    sense: float  # -1 if the user maximises
    reason: str  # how the problem is solved, for `Solution.reason`

    @abstractmethod
    def presolve(self, monitor: Monitor) -> Diagnosis:
        """What the standard form proves about the declared problem before a solve."""

    @abstractmethod
    def solve(
        self, tol: float, monitor: Monitor, start: tuple[StandardForm, Point] | None
    ) -> Assessment[Point]: ...

    @abstractmethod
    def certify_latest(self, tol: float, monitor: Monitor) -> Assessment[Point]:
        """The best point of a solve that was stopped."""

    @abstractmethod
    def recover_variables(self, assessment: Assessment[Point]) -> Values: ...

    @abstractmethod
    def recover_constraint_duals(
        self, assessment: Assessment[Point]
    ) -> dict[Constraint, Array]: ...

    @abstractmethod
    def describe_point(self, assessment: Assessment[Point]) -> dict[str, Any]:
        """The fields of a `Solution` that concern the kernels."""

    @np.errstate(all="ignore")
    def run(self, tol: float, monitor: Monitor, warm_start: Solution | bool | None) -> Outcome:
        start = warm_start.standard if isinstance(warm_start, Solution) else None
        if start and list(map(np.size, start[1])) != list(map(np.size, self.form.origin)):
            raise InputError("warm_start must be the solution of a model of the same shape.")
        try:
            if (diagnosis := self.presolve(monitor)).status:
                return Outcome(diagnosis.status, None, diagnosis.reason)
            assessment, is_interrupted = self.solve(tol, monitor, start), False
            status, reason = cp.OPTIMAL_INACCURATE, " ".join(assessment.certificate.notes)
        except (LimitReached, KeyboardInterrupt) as stop:
            is_interrupted = isinstance(stop, KeyboardInterrupt)
            assessment, status = self.certify_latest(tol, monitor), cp.USER_LIMIT
            reason = f"It stopped because {'it was interrupted' if is_interrupted else stop}."
        if assessment.certificate.ok:
            status, reason = cp.OPTIMAL, ""
        return Outcome(status, Attempt(NATIVE, "dual", status, assessment), reason, is_interrupted)
