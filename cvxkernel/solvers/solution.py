"""The result of `ck.solve`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import Array, InputData
from cvxkernel.duality.certificate import Assessment, Certificate
from cvxkernel.errors import ModelError, SolverError
from cvxkernel.kernels.gram import Gram
from cvxkernel.losses.atom import LossCall
from cvxkernel.parsing.general_recovery import GeneralRecovery
from cvxkernel.parsing.predictor import Predictor
from cvxkernel.parsing.statement import Constraint
from cvxkernel.problems.general import GeneralPoint
from cvxkernel.problems.standard import Point, StandardForm
from cvxkernel.solvers.feasibility import UNATTAINED
from cvxkernel.solvers.formulation import Values
from cvxkernel.solvers.monitor import Monitor
from cvxkernel.solvers.status import Outcome


@dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """A solved model. Later changes to the problem or its data do not affect it.

    Attributes:
        status: One of cvxpy's words; "optimal" only if the certificate holds.
        value: The objective at the point.
        values: The value of each variable.
        certificate: The point's certificate; None without a point.
        solver: "NATIVE", or the name of a cvxpy solver.
        form: "primal" or "dual".
        reason: Why that route was taken, and why it ended as it did.
        c: The coefficients of the kernel functions; with several kernels, a dict by variable.
        P: The multiplier of K c, in the shape of `c`.
        z: The argument of each row's loss, one term after the other.
        history: Rows of (seconds, estimated relative gap), from the native solver.
        iterations: The solver's count of its iterations.
    """

    status: str
    value: float | None
    values: dict[cp.Variable, Array]
    certificate: Certificate | None
    solver: str
    form: str
    reason: str
    c: Any = None
    P: Any = None
    z: Array | None = None
    # Gives `support` and `margin`, which a search's many solutions are never asked for.
    find_support: Callable[[], Any] | None = None
    history: Array = field(default_factory=lambda: np.zeros((0, 2)))
    iterations: int | None = None
    # The function for an expression; None stands for the model's own.
    make_predictor: Callable[[cp.Expression | None], Predictor] | None = None
    # The standard form that was solved and its point, from which another solve can start.
    standard: tuple[StandardForm, Point] | None = None
    bias: Any = None
    loss_calls: Sequence[LossCall] = ()
    # For the plots: the kernel matrices, the general form's point, and a path's (name, value).
    grams: Sequence[Gram] = ()
    general: tuple[GeneralRecovery, GeneralPoint] | None = None
    path_parameter: tuple[str, Any] | None = None
    # A field, so that a copy keeps the function that was built before the Parameters changed.
    _own_function: list[Predictor] = field(default_factory=list)

    @cached_property
    def _support_fields(self) -> Any:
        return (None, None, None) if self.find_support is None else self.find_support()

    @property
    def support(self) -> Any:
        """The rows of K that the fitted function needs: those whose P is not zero.

        With kernels of different sizes, it is a dict by variable.
        """
        return self._support_fields[0]

    @property
    def support_coefficients(self) -> Any:
        """The weights with which the columns `support` of K sum to K c.

        They are -P / lam, corrected if the point is inexact. A loaded solution has None.
        """
        return self._support_fields[2]

    @property
    def margin(self) -> Array | None:
        """For each of z: 1 outside the margin or tube, 0 on it, and -1 inside it."""
        return self._support_fields[1]

    def function(self, expr: cp.Expression | None = None) -> Predictor:
        """What `predict` evaluates."""
        if expr is None and not self._own_function:
            self._own_function.append(self._build_function(None))
        return self._own_function[0] if expr is None else self._build_function(expr)

    def _build_function(self, expr: cp.Expression | None) -> Predictor:
        if self.make_predictor is None:
            raise ModelError(f"There is no fitted function: the status is {self.status}.")
        return self.make_predictor(expr)

    @property
    def b(self) -> Any:
        """The bias, fixed or free: 0 if there is none, and None if the model has no single one."""
        try:
            intercept = self.function().intercept
        except ModelError:
            return self.bias
        return intercept.item() if intercept.size == 1 else intercept

    def predict(self, X: InputData, expr: cp.Expression | None = None) -> Array:
        """The fitted function K c + b at the rows of X, or another affine expression in K @ c.

        With a precomputed kernel, X is k(new points, training points). Where kernels read
        different data, X is a tuple with one entry for each, in the order of their first use.
        """
        return self.function(expr)(X)

    def predict_gradient(self, X: InputData, expr: cp.Expression | None = None) -> Array:
        """The gradient of `predict`: its shape, with a last axis for the columns of X.

        For a tuple X, it is a tuple of the gradients with respect to each entry.
        """
        return self.function(expr).compute_gradient(X)

    def __repr__(self) -> str:
        parts = [self.status, f"value {self.value:.10g}" if self.value is not None else "no value"]
        parts += (
            [f"relative gap {self.certificate.relative_gap:.1e}"]
            if self.certificate is not None
            else []
        )
        if (support := self.support) is not None:
            count = sum(map(len, support.values())) if isinstance(support, dict) else len(support)
            parts.append(f"{count} support vectors")
        return f"Solution: {', '.join(parts)}\n{self.solver} on the {self.form}. {self.reason}"


class Route(NamedTuple):
    """The solver, the side that it is given, and the reason for them."""

    solver: str
    form: str
    reason: str


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the best point so far as its `solution`."""

    def __init__(self, solution: Solution) -> None:
        super().__init__()
        self.solution = solution


class PointReader(Protocol):
    """Reads a solver's point in the user's terms, as a `Formulation` does."""

    sense: float

    def recover_variables(self, assessment: Assessment[Any]) -> Values: ...

    def recover_constraint_duals(self, assessment: Assessment[Any]) -> dict[Constraint, Array]: ...

    def describe_point(self, assessment: Assessment[Any]) -> dict[str, Any]: ...


def build_solution(
    formulation: PointReader, outcome: Outcome, route: Route, monitor: Monitor
) -> Solution:
    """The outcome in the user's terms. An error where no status of cvxpy's describes it."""
    status, attempt = outcome.status, outcome.attempt
    if status in (UNATTAINED, cp.SOLVER_ERROR):
        raise (ModelError if status == UNATTAINED else SolverError)(outcome.reason)
    if attempt is None or attempt.assessment is None:
        sides = {cp.INFEASIBLE: np.inf, cp.UNBOUNDED: -np.inf}
        value = sides.get(status.removesuffix("_inaccurate"))
        return Solution(
            status,
            value and formulation.sense * value,
            {},
            None,
            *route[:2],
            outcome.reason,
            iterations=monitor.iterations,
        )
    assessment, certificate = attempt.assessment, attempt.assessment.certificate
    monitor.record_progress("done", certificate.relative_gap)
    return Solution(
        status,
        certificate.primal,
        formulation.recover_variables(assessment),
        certificate,
        attempt.solver or route.solver,
        attempt.form or route.form,
        " ".join(filter(None, [route.reason, attempt.note, outcome.reason])),
        history=np.array(monitor.history),
        iterations=monitor.iterations,
        **formulation.describe_point(assessment),
    )
