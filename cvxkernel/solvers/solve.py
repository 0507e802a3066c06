"""`ck.solve`: choose a route, run it, certify the result and record it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import cvxpy as cp
import numpy as np

from cvxkernel import _cvxpy
from cvxkernel._arrays import (
    Array,
    require,
    require_choice,
    require_flag,
    require_type,
)
from cvxkernel.errors import CvxKernelError, InputError, InputTypeError, ModelError, SolverError
from cvxkernel.kernels.base import require_positive
from cvxkernel.operators.cache_policy import DEFAULT_MEMORY, CachePolicy
from cvxkernel.operators.product_memo import reuse_products
from cvxkernel.parsing.decision_function import find_decision_expression
from cvxkernel.parsing.norms import NormRecovery
from cvxkernel.parsing.parser import Model, parse_problem
from cvxkernel.parsing.predictor import Predictor, build_predictor
from cvxkernel.parsing.statement import Constraint
from cvxkernel.solvers.attempt import NATIVE
from cvxkernel.solvers.conic.interface import ConicSolver
from cvxkernel.solvers.dual_program import DualProgramSolver
from cvxkernel.solvers.explanation import FailureExplainer
from cvxkernel.solvers.formulation import Formulation, Values
from cvxkernel.solvers.general import GeneralFormulation
from cvxkernel.solvers.indirect import IndirectSolver
from cvxkernel.solvers.monitor import Monitor
from cvxkernel.solvers.norms import NormSolver
from cvxkernel.solvers.solution import Interrupted, PointReader, Route, Solution, build_solution
from cvxkernel.solvers.standard import MAX_RETRY_ROWS, StandardFormulation
from cvxkernel.solvers.status import Outcome, make_conic_methods, run_methods

_MAX_STALLED_GAP = 1e-4  # with a larger gap, a conic solver is worth its time at any size
_UNSUPPORTED_KEYWORDS = "gp", "qcp", "nlp", "requires_grad", "solver_path"
# These concern cvxpy's compilation and output. We substitute Parameters and build our own problem.
_COMPILATION_KEYWORDS = "ignore_dpp", "enforce_dpp", "canon_backend", "bibtex", "solver_verbose"


def solve(
    problem: cp.Problem,
    solver: str | None = None,
    form: str | None = None,
    tol: float = 1e-8,
    *,
    warm_start: Solution | bool | None = None,
    time_limit: float | None = None,
    max_iter: int | None = None,
    memory: float = DEFAULT_MEMORY,
    verbose: bool = False,
    **options: Any,
) -> Solution:
    """Solve a convex problem by the fastest route, and certify the answer.

    It fills in the problem's status and value, its variables and its constraints' duals, as
    `problem.solve()` does. On Ctrl-C it does so with the best point so far and then lets the
    KeyboardInterrupt pass, with that point as its `solution` attribute.

    Args:
        problem: cp.Problem DCP problem.
        solver: "NATIVE", or the name of a cvxpy solver. None picks one.
        form: "primal" or "dual": which of the two a conic solver is given. None picks one.
        tol: The relative gap that "optimal" stands for.
        warm_start: An earlier `Solution` for the native solver to start from, or True for the
            variables' present values.
        time_limit: Seconds after which to stop, with the status "user_limit".
        max_iter: Iterations after which to stop, likewise. All runs of a solver count.
        memory: The bytes that the native solver may spend on kernel entries.
        verbose: Show a progress bar with the falling gap.
        **options: Passed to a conic solver, which then runs once and is not improved on.

    Examples:
        >>> import cvxkernel as ck
        >>> K, c, b = ck.Gram([1.0, 3.0], ck.Linear()), cp.Variable(2), cp.Variable()
        >>> fit = cp.sum(ck.hinge(K @ c + b, [-1, 1])) + 0.1 / 2 * ck.kernel_quad(c, K)
        >>> solution = ck.solve(cp.Problem(cp.Minimize(fit)))
        >>> solution.status, solution.predict([0.0, 4.0]).round(6)
        ('optimal', array([-2.,  2.]))
    """
    require_tolerance(tol)
    require_choice("form", form, ("primal", "dual", None))
    require_flag("verbose", verbose)
    require_type("warm_start", warm_start, Solution | int | np.bool_ | None, "a Solution or a bool")
    require_positive("memory", memory, or_zero=True)
    for name, limit in {"time_limit": time_limit, "max_iter": max_iter}.items():
        require(
            limit is None or (isinstance(limit, Real) and limit >= 0),
            limit,
            f"{name} must be nonnegative",
        )
    verbose, options = options.get("solver_verbose") or verbose, _select_solver_options(options)
    monitor = Monitor(time_limit, max_iter, bool(verbose))
    with CachePolicy(memory).activate(), reuse_products(), monitor.show_progress(tol):
        model = parse_problem(problem)
        route = _choose_route(model, solver, form, options)
        if model.indirect and route.solver == NATIVE:
            reader, outcome, route = _solve_indirectly(
                model, solver is None, tol, monitor, warm_start
            )
        else:
            reader = formulation = make_formulation(model)
            if isinstance(formulation, StandardFormulation) and route.solver == NATIVE:
                start = formulation.make_start(warm_start)
                methods = [formulation.make_native_method(tol, monitor, start)]
                methods += formulation.make_retry_methods(tol, monitor) if solver is None else []
            else:
                conic_solver = ConicSolver(route.solver, options, monitor)
                methods = make_conic_methods(formulation, conic_solver, form, tol)
            outcome = run_methods(formulation, methods, tol, monitor)
        outcome = FailureExplainer(problem, model).explain_outcome(reader, outcome)
        assessment = outcome.attempt and outcome.attempt.assessment
        duals = reader.recover_constraint_duals(assessment) if assessment else {}
        solution = _record_result(
            problem, model, build_solution(reader, outcome, route, monitor), duals, monitor
        )
    if outcome.is_interrupted:
        raise Interrupted(solution)
    return solution


def make_formulation(model: Model) -> Formulation[Any]:
    """The standard form if the model has one, and otherwise the general form."""
    if model.standard is None:
        return GeneralFormulation(model.general)
    return StandardFormulation(model.standard.form, model)


def make_indirect_solver(model: Model) -> IndirectSolver:
    """Requires `model.indirect`."""
    if isinstance(model.indirect, NormRecovery):
        return NormSolver(model.indirect)
    assert model.indirect is not None
    return DualProgramSolver(model.indirect)


def _solve_indirectly(
    model: Model, may_retry: bool, tol: float, monitor: Monitor, warm_start: Solution | bool | None
) -> tuple[PointReader, Outcome, Route]:
    """Solve by standard forms. With `may_retry`, Clarabel runs if no certificate results."""
    native = make_indirect_solver(model)
    outcome, route = native.run(tol, monitor, warm_start), Route(NATIVE, "dual", native.reason)
    if not (may_retry and outcome.attempt and outcome.status == cp.OPTIMAL_INACCURATE):
        return native, outcome, route
    residual = outcome.attempt.max_relative_residual
    if residual > _MAX_STALLED_GAP or all(g.n <= MAX_RETRY_ROWS for g in model.statement.grams):
        with suppress(CvxKernelError):  # such as too little memory
            general = make_formulation(model)
            methods = make_conic_methods(general, ConicSolver(monitor=monitor), None, tol)
            retry = run_methods(general, methods, tol, monitor)
            is_better = retry.attempt and retry.attempt.max_relative_residual < residual
            # A solver's claim of infeasibility says nothing against a nearly optimal point.
            is_decided = retry.attempt is None and residual > _MAX_STALLED_GAP
            if is_better or is_decided or retry.is_interrupted:
                return general, retry, Route(cp.CLARABEL, "primal", "The native solver stalled.")
    return native, outcome, route


def _select_solver_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords that are not `cp.Problem.solve`'s own."""
    for name in _UNSUPPORTED_KEYWORDS:
        if keywords.get(name):
            raise InputError(
                f"{name}= is not supported: cvxkernel solves and certifies DCP problems."
            )
    ignored = {*_UNSUPPORTED_KEYWORDS, *_COMPILATION_KEYWORDS}
    return {name: value for name, value in keywords.items() if name not in ignored}


def require_tolerance(tol: float) -> None:
    require(isinstance(tol, Real) and 0 < float(tol) < 1, tol, "tol must be between 0 and 1")


def normalize_solver_name(solver: object) -> str:
    if not isinstance(solver, str):
        raise InputTypeError(
            f'solver must be a name, such as "CLARABEL" or "NATIVE", not {solver!r}.'
        )
    return solver.upper()


def _choose_route(
    model: Model, solver: str | None, form: str | None, options: dict[str, Any]
) -> Route:
    if solver is not None:
        solver, reason = normalize_solver_name(solver), "It was asked for."
    elif not model.is_native:
        solver, reason = (
            cp.CLARABEL,
            f"The native solver cannot take the problem: {model.unsupported_reason}.",
        )
    elif form is None:
        solver, reason = NATIVE, "The model is a kernel model with elementwise terms."
    else:
        solver, reason = cp.CLARABEL, "A form was asked for."
    if solver == NATIVE and not model.is_native:
        raise SolverError(f"The native solver cannot take the problem: {model.unsupported_reason}.")
    if solver == NATIVE and options:
        raise InputTypeError(f"The native solver has no option {next(iter(options))!r}.")
    return Route(
        solver,
        "dual" if solver == NATIVE else form or ("dual" if model.standard else "primal"),
        reason,
    )


def _make_predictor(
    model: Model,
    values: Values,
    make_default: Callable[[None], Predictor] | None,
    expression: cp.Expression | None,
) -> Predictor:
    if expression is None and make_default is not None:
        return make_default(None)
    return build_predictor(
        model, find_decision_expression(model) if expression is None else expression, values
    )


def _record_result(
    problem: cp.Problem,
    model: Model,
    solution: Solution,
    duals: dict[Constraint, Array],
    monitor: Monitor,
) -> Solution:
    """Fill in the problem as cvxpy would, and give the solution its fitted function."""
    assumptions = [note for note in model.statement.assumptions if note not in solution.reason]
    solution = replace(
        solution,
        reason=" ".join([solution.reason, *assumptions]),
        loss_calls=model.statement.loss_calls,
        grams=model.statement.grams,
    )
    by_constraint = {
        k: v for constraint, p in duals.items() for k, v in constraint.split_by_source(p).items()
    }
    statistics = {
        "solver_name": solution.solver,
        "solve_time": monitor.elapsed,
        "num_iters": solution.iterations,
        "extra_stats": solution.certificate,
    }
    values = {variable: np.copy(value) for variable, value in solution.values.items()}
    _cvxpy.record_result(
        problem, solution.status, solution.value, values, by_constraint, statistics
    )
    if not values:  # no point, or no variables
        return solution
    frozen = copy.deepcopy(list(values.values())) + model.settings
    known = dict(zip([*values, *model.parameters], frozen, strict=True))
    solution = replace(
        solution, make_predictor=partial(_make_predictor, model, known, solution.make_predictor)
    )
    if model.parameters:  # the function is read now, before they can change
        with suppress(ModelError):
            solution.function()
    return solution


def solve_method(problem: cp.Problem, *args: Any, **kwargs: Any) -> float | None:
    """`problem.solve(method="cvxkernel")`, which returns the value as cvxpy's methods do."""
    return solve(problem, *args, **kwargs).value
