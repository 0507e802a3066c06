"""`ck.dual`: the Fenchel dual as a cvxpy problem."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import cvxpy as cp
import numpy as np

from cvxkernel import _cvxpy
from cvxkernel._arrays import Array, require_type
from cvxkernel.duality.programs import DualProgram
from cvxkernel.errors import ModelError, ParameterError, SolverError
from cvxkernel.formatting.problem import OptimalityConditions, ProblemFormatter
from cvxkernel.functions.expression_utils import are_structurally_equal
from cvxkernel.parsing.parser import Model, parse_problem
from cvxkernel.solvers.solve import make_formulation


class Multipliers(Sequence[Any]):
    """One multiplier for each term, then one for each constraint.

    Index it by position, or by the constraint itself. A constraint's multiplier has the shape and
    sign of its `dual_value`; that of a cone with several arguments is a list.
    """

    def __init__(
        self, terms: list[Any], constraints: list[Any], get_parts: Callable[[Any], Any]
    ) -> None:
        self._terms, self._constraints, self._get_parts = terms, constraints, get_parts

    def __len__(self) -> int:
        return len(self._terms) + len(self._constraints)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, cp.Constraint):
            parts = self._get_parts(key)
            return parts[0] if len(parts) == 1 else parts
        if isinstance(key, slice):
            return list(self)[key]
        key = range(len(self))[key]
        return (
            self._terms[key]
            if key < len(self._terms)
            else self[self._constraints[key - len(self._terms)]]
        )

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))


class Dual(cp.Problem):
    """The dual (D) of a problem. It is made anew whenever the primal's Parameters have changed.

    Attributes:
        primal: The problem (P).
    """

    def __init__(self, primal: cp.Problem) -> None:
        require_type("problem", primal, cp.Problem, "a cp.Problem")
        self.primal = primal
        self._variables: dict[tuple[str, int], Any] = {}
        self._built: tuple[Model, DualProgram] | None = None
        self._formatter: ProblemFormatter | None = None
        if all(parameter.value is not None for parameter in primal.parameters()):
            self._update_program()
        else:
            super().__init__(cp.Minimize(0))

    def _update_program(self) -> tuple[Model, DualProgram]:
        model = parse_problem(self.primal)
        if self._built is None or self._built[0] is not model:
            program = make_formulation(model).build_dual(self._get_variable)
            cost = (
                program.cost + _make_staleness_check(self.primal, model)
                if model.settings
                else program.cost
            )
            self._built = model, program
            sense = model.statement.sense
            _cvxpy.reinitialize_problem(
                self, cp.Maximize(-cost) if sense > 0 else cp.Minimize(cost), program.constraints
            )
        return self._built

    def _get_variable(self, name: str, size: int) -> cp.Variable:
        return self._variables.setdefault((name, size), cp.Variable(size, name=name))

    @property
    def objective(self) -> Any:
        self._update_program()
        return super().objective

    @property
    def constraints(self) -> list[Any]:
        self._update_program()
        return super().constraints

    def parameters(self) -> list[Any]:
        return [*self.primal.parameters(), *self.objective.parameters()]

    def solve(self, *args: Any, **kwargs: Any) -> Any:
        self._update_program()
        try:
            return super().solve(*args, **kwargs)
        except cp.SolverError as error:
            raise SolverError(str(error)) from error

    def unpack(self, solution: Any) -> None:
        with np.errstate(all="ignore"):
            super().unpack(solution)
        if solution.status in cp.settings.SOLUTION_PRESENT:
            for multiplier in self._update_program()[1].multipliers:
                if multiplier.id not in solution.primal_vars:  # nothing depends on it
                    _cvxpy.set_value(multiplier, np.zeros(multiplier.shape))
            if not np.isfinite(self.value):  # the solver's point is just outside an atom's domain
                _cvxpy.set_problem_value(self, solution.opt_val)
        elif self.value is None:  # cvxpy gives no value to an infeasible problem without variables
            _cvxpy.set_problem_value(self, -np.inf * self._update_program()[0].statement.sense)

    def get_problem_data(self, *args: Any, **kwargs: Any) -> Any:
        self._update_program()
        return super().get_problem_data(*args, **kwargs)

    @property
    def P(self) -> Any:
        """The multiplier of K c, the paper's P. With several kernels, a dict by variable c."""
        by_variable = self._update_program()[1].P
        if not by_variable:
            raise ModelError("The problem has no K @ c, so its dual has no P; see `multipliers`.")
        return next(iter(by_variable.values())) if len(by_variable) == 1 else by_variable

    @property
    def multipliers(self) -> Multipliers:
        """One expression for each term and each constraint."""
        model, program = self._update_program()
        by_constraint = make_formulation(model).build_constraint_multipliers(program)
        terms = []
        for term in model.statement.terms:
            own = [
                p
                for owner, p in zip(model.recovery.terms, program.multipliers, strict=True)
                if owner.objective_term and owner.objective_term.source is term.source
            ]
            if own:
                p = own[0] if len(own) == 1 else cp.hstack(own)
                step = p.size // term.count
                terms += (
                    [p]
                    if term.count == 1 or len(own) > 1
                    else [p[k * step : (k + 1) * step] for k in range(term.count)]
                )
        merged = {
            source: constraint for constraint in by_constraint for source in constraint.sources
        }
        split_multiplier = cache(
            lambda constraint: constraint.split_by_source(by_constraint[constraint])
        )
        return Multipliers(
            terms, self.primal.constraints, lambda source: split_multiplier(merged[source])[source]
        )

    def recover(self) -> dict[cp.Variable, Array]:
        """Write the primal solution into the user's variables, and return it by variable.

        For a kernel model c = -P / lam, and b is the middle of the best values for that c.
        """
        model, program = self._update_program()
        if self.status not in (None, *cp.settings.SOLUTION_PRESENT) or any(
            p.value is None for p in program.multipliers
        ):
            raise ModelError(
                f"There is nothing to recover: the dual's status is {self.status}. Solve it first."
            )
        values = make_formulation(model).recover_from_dual(program)
        for variable, value in values.items():
            _cvxpy.set_value(variable, value)
        return values

    def _get_formatter(self) -> ProblemFormatter:
        model, program = self._update_program()
        if self._formatter is None or self._formatter.model is not model:
            self._formatter = ProblemFormatter(self.primal, model, program)
        return self._formatter

    def __str__(self) -> str:
        return self._get_formatter().format_dual(is_latex=False)

    __repr__ = __str__

    def latex(self) -> str:
        """The dual as LaTeX, without delimiters. It needs the package amsmath."""
        return self._get_formatter().format_dual(is_latex=True)

    def _repr_latex_(self) -> str:
        return f"$${self.latex()}$$"

    @property
    def optimality_conditions(self) -> OptimalityConditions:
        """The conditions under which a primal and a dual point are optimal with equal values."""
        formatter = self._get_formatter()
        return OptimalityConditions(*map(formatter.format_conditions, (False, True)))


def _make_staleness_check(primal: cp.Problem, model: Model) -> Any:
    """0, but an error if another problem has kept this objective past a change of Parameters."""
    parameters = primal.parameters()

    def check_parameters() -> float:
        if not are_structurally_equal(
            model.settings, [parameter.value for parameter in parameters]
        ):
            raise ParameterError(
                "A Parameter has changed since this objective was taken from the dual. "
                "Take dual.objective and dual.constraints again."
            )
        return 0.0

    return cp.CallbackParam(check_parameters, name="0")


def dual(problem: cp.Problem) -> Dual:
    """The Fenchel dual: a `cp.Problem` with the primal's optimal value, built without solving.

    Examples:
        >>> import cvxkernel as ck
        >>> K, c, b = ck.Gram([1.0, 3.0], ck.Linear()), cp.Variable(2), cp.Variable()
        >>> fit = cp.sum(ck.hinge(K @ c + b, [-1, 1])) + 0.1 / 2 * ck.kernel_quad(c, K)
        >>> print(ck.dual(cp.Problem(cp.Minimize(fit))))
        maximize    -sum_i y_i P_i - 1/(2 lam) P'KP
        subject to  -1 <= y_i P_i <= 0
                    sum_i P_i = 0
        where       lam = 0.1
                    y = [-1, 1]
                    K is the 2 x 2 matrix of Linear()
    """
    return Dual(problem)
