"""What `solve`, `certify`, `cross_check`, `regularity` and `dual` need from either form."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import cvxpy as cp
from numpy.typing import ArrayLike

from cvxkernel._arrays import Array
from cvxkernel.duality.certificate import Assessment
from cvxkernel.duality.programs import DualProgram, VariableFactory
from cvxkernel.parsing.general_recovery import GeneralRecovery
from cvxkernel.parsing.standard_recovery import StandardRecovery
from cvxkernel.parsing.statement import Constraint
from cvxkernel.solvers.attempt import Attempt
from cvxkernel.solvers.conic.interface import ConicSolver
from cvxkernel.solvers.feasibility import Diagnosis
from cvxkernel.solvers.monitor import Monitor

Values = dict[cp.Variable, Array]


class Candidate(NamedTuple):
    """Somebody's answer, whole or in part. `duals` are by the user's constraints."""

    values: Values
    duals: dict[cp.Constraint, Array]
    c: ArrayLike | None = None
    b: ArrayLike | None = None
    P: ArrayLike | None = None


class Formulation[PointType](ABC):
    """A numerical problem, with the way back to the user's variables and constraints."""

    recovery: StandardRecovery | GeneralRecovery
    sense: float  # -1 if the user maximises
    conic_sides: ClassVar[tuple[str, str]]  # "primal" and "dual", the better for a solver first
    handover_gap: ClassVar[float] = 0.0  # from this gap on, `finish` is better than another run

    # Solving

    @abstractmethod
    def list_conic_attempts(self, solver: ConicSolver, side: str, tol: float) -> Iterator[Attempt]:
        """Ever other runs of the solver on the "primal" or the "dual"."""

    def finish(self, attempt: Attempt, tol: float, monitor: Monitor) -> Attempt:
        """A conic solver's uncertified point, improved by our own methods."""
        return attempt

    def find_fallback(
        self, diagnosis: Diagnosis, tol: float, monitor: Monitor
    ) -> Assessment[PointType] | None:
        """A point to return where no solver has given a usable one."""
        return None

    # Proving

    def presolve(self, monitor: Monitor) -> Diagnosis:
        """What can be proved at a cost far below that of a solve."""
        return Diagnosis()

    @abstractmethod
    def diagnose(self, best: Assessment[PointType] | None, monitor: Monitor) -> Diagnosis:
        """Whether the problem is infeasible or unbounded, given the best uncertified point."""

    @abstractmethod
    def maximize_margin(self) -> Diagnosis:
        """The margin that the terms' domains and the constraints that are not affine can keep."""

    @abstractmethod
    def make_witness(self, diagnosis: Diagnosis) -> dict[Any, Array]:
        """The user's variables at the diagnosis's feasible point."""

    @abstractmethod
    def certify_candidate(self, candidate: Candidate, tol: float) -> Assessment[PointType]:
        """The certificate, with what the candidate lacks derived in the most favourable way."""

    # Recovering

    @abstractmethod
    def recover_variables(self, assessment: Assessment[PointType]) -> Values: ...

    @abstractmethod
    def recover_constraint_duals(
        self, assessment: Assessment[PointType]
    ) -> dict[Constraint, Array]: ...

    @abstractmethod
    def describe_point(self, assessment: Assessment[PointType]) -> dict[str, Any]:
        """The fields of a `Solution` that concern the kernels, among them `c` and `P`."""

    # Dualising

    @abstractmethod
    def build_dual(self, make_variable: VariableFactory) -> DualProgram: ...

    @abstractmethod
    def build_constraint_multipliers(self, program: DualProgram) -> dict[Constraint, cp.Expression]:
        """Expressions whose values, once the dual is solved, are the constraints' `dual_value`."""

    @abstractmethod
    def recover_from_dual(self, program: DualProgram) -> Values:
        """The user's variables, from the values and multipliers of the solved dual."""


def list_conic_attempts(
    formulation: Formulation[Any],
    solver: ConicSolver,
    side: str,
    tol: float,
    sufficient_gap: float = 0.0,
) -> Iterator[Attempt]:
    """Attempts until one is certified or within `sufficient_gap`; one for a customized solver."""
    for attempt in formulation.list_conic_attempts(solver, side, tol):
        solver.monitor.record_progress(solver.name, attempt.max_relative_residual)
        yield attempt
        if attempt.ok:
            return
        solver.monitor.check_limits()
        if solver.is_customized or attempt.max_relative_residual <= sufficient_gap:
            return
