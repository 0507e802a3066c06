"""One of cvxpy's solvers, with our accuracy and limits translated into its own options."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import Array, flatten_column_major
from cvxkernel._cvxpy_solvers import is_installed, solve_unchecked
from cvxkernel.errors import CvxKernelError, InputError, SolverError
from cvxkernel.solvers.monitor import Monitor


class _OptionNames(NamedTuple):
    """A solver's names for our settings. `group` is the option that holds them, if one does."""

    tolerances: tuple[str, ...] = ()
    iteration_limits: tuple[str, ...] = ()
    default_iterations: int = 2**31 - 1
    time_limit: str | None = None
    group: str | None = None
    defaults: Mapping[str, Any] = {}


_HIGHS_LIMITS = "simplex_iteration_limit", "ipm_iteration_limit", "qp_iteration_limit"
_OPTION_NAMES = {
    cp.CLARABEL: _OptionNames(
        ("tol_gap_abs", "tol_gap_rel", "tol_feas"),
        ("max_iter",),
        200,
        "time_limit",
        defaults={"accept_unknown": True},  # the point at which it stalls may be good enough
    ),
    cp.ECOS: _OptionNames(("abstol", "reltol", "feastol"), ("max_iters",), 300),
    cp.SCS: _OptionNames(("eps_abs", "eps_rel"), ("max_iters",), 50_000, "time_limit_secs"),
    cp.OSQP: _OptionNames(("eps_abs", "eps_rel"), ("max_iter",), 50_000, "time_limit"),
    cp.HIGHS: _OptionNames((), _HIGHS_LIMITS, time_limit="time_limit"),
    cp.SCIPY: _OptionNames((), ("maxiter",), time_limit="time_limit", group="scipy_options"),
}
COMPLETION_ACCURACY = 1e-11  # of the auxiliary solves that derive what a candidate lacks
_PROBE_ITERATIONS = 2  # of a solver without a time limit, to measure its speed
_DUAL_STATUSES = {cp.INFEASIBLE: cp.UNBOUNDED, cp.UNBOUNDED: cp.INFEASIBLE}


class RawSolution:
    """cvxpy's solution of a problem that we built."""

    def __init__(self, solution: Any) -> None:
        self._solution, self.status = solution, solution.status
        self.has_point = solution.status in cp.settings.SOLUTION_PRESENT and all(
            np.isfinite(flatten_column_major(x)).all() for x in solution.primal_vars.values()
        )

    def get_value(self, variable: cp.Variable) -> Array:
        return flatten_column_major(
            self._solution.primal_vars.get(variable.id, np.zeros(variable.size))
        )

    def get_multiplier(self, constraint: cp.Constraint) -> Array:
        return flatten_column_major(
            self._solution.dual_vars.get(constraint.id, np.zeros(constraint.size))
        )

    def get_primal_status(self, is_dual: bool) -> str:
        """The status of the primal, where the problem that was solved may be its dual."""
        if self.status in cp.settings.SOLUTION_PRESENT and not self.has_point:
            return self.status if self.status == cp.USER_LIMIT else cp.SOLVER_ERROR
        claim = self.status.removesuffix("_inaccurate")
        return (
            self.status.replace(claim, _DUAL_STATUSES.get(claim, claim)) if is_dual else self.status
        )


@dataclass(frozen=True, eq=False)
class ConicSolver:
    """`options` are the user's own. All runs count against the monitor's limits."""

    name: str = cp.CLARABEL
    options: Mapping[str, Any] = field(default_factory=dict)
    monitor: Monitor = field(default_factory=Monitor)

    @property
    def is_customized(self) -> bool:
        """Whether the user has chosen its settings, so that it runs once and is not improved on."""
        return bool(set(self.options) - {"verbose"})

    def solve(
        self, cost: cp.Expression, constraints: list[cp.Constraint], accuracy: float
    ) -> RawSolution:
        if not is_installed(self.name):
            hint = ' In a clone of cvxkernel, run: pip install ".[ecos]"' * (self.name == cp.ECOS)
            raise SolverError(f"The solver {self.name} is not installed.{hint}")
        names, monitor = _OPTION_NAMES.get(self.name, _OptionNames()), self.monitor
        if not names.iteration_limits and (monitor.max_iter, monitor.time_limit) != (None, None):
            raise InputError(
                f"time_limit and max_iter work with {', '.join(_OPTION_NAMES)} and the native "
                f"solver. For {self.name}, pass its own options instead."
            )
        monitor.check_limits()
        problem = cp.Problem(cp.Minimize(cost), constraints)
        iteration_limit = int(min(names.default_iterations, monitor.remaining_iterations))
        is_timed_by_us = names.time_limit is None and monitor.deadline < np.inf
        allowed = min(_PROBE_ITERATIONS, iteration_limit) if is_timed_by_us else iteration_limit
        while True:
            started = time.perf_counter()
            solution = self._run(problem, self._make_options(names, accuracy, allowed))
            count, now = solution.attr.get("num_iters") or 0, time.perf_counter()
            if allowed == iteration_limit or count < allowed or now >= monitor.deadline:
                break
            # The solver cannot resume, so it starts again with the iterations that the time allows.
            affordable = allowed * (monitor.deadline - now) / (now - started)
            allowed = int(min(max(affordable, 2 * allowed), iteration_limit))
        is_stopped = solution.status == cp.USER_LIMIT and now < monitor.deadline
        monitor.iterations += int(count or is_stopped * allowed)
        return RawSolution(solution)

    def _make_options(
        self, names: _OptionNames, accuracy: float, iterations: int
    ) -> dict[str, Any]:
        options: dict[str, Any] = dict.fromkeys(names.tolerances, accuracy)
        options |= dict.fromkeys(names.iteration_limits, iterations) | dict(names.defaults)
        if names.time_limit and self.monitor.deadline < np.inf:
            # SCS and OSQP read 0 as no limit.
            options[names.time_limit] = max(self.monitor.deadline - time.perf_counter(), 1e-9)
        own = {"verbose": self.monitor.verbose, **self.options}
        if names.group:
            return own | {names.group: options | own.get(names.group, {})}
        return options | own

    def _run(self, problem: cp.Problem, options: dict[str, Any]) -> Any:
        try:
            return solve_unchecked(problem, self.name, options)
        except CvxKernelError:
            raise
        except cp.SolverError as error:
            lacks_cone = "cannot solve" in str(error)
            reason = "it lacks a cone that the model needs" if lacks_cone else error
            raise SolverError(
                f"The solver {self.name} cannot solve this problem: {reason}."
            ) from error
        except (ValueError, TypeError) as error:
            raise SolverError(
                f"The solver {self.name} refused the problem or its options: {error}"
            ) from error
