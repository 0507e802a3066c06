"""Either form of a model, or its dual, as a problem for one of cvxpy's solvers."""

from collections.abc import Callable
from typing import Any

import cvxpy as cp
import numpy as np

from cvxkernel import _cvxpy
from cvxkernel._cvxpy_solvers import takes_quadratic_objective
from cvxkernel.duality.programs import (
    build_conjugate_cost,
    build_standard_dual,
    recover_standard_point,
    sum_rows,
)
from cvxkernel.functions.epigraph import EpigraphBuilder
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.functions.vector import VectorFunction
from cvxkernel.kernels.atoms import (
    FactorProduct,
    KernelQuad,
    get_conic_factor,
    require_conic_memory,
)
from cvxkernel.problems.general import GeneralForm, GeneralPoint
from cvxkernel.problems.standard import Point, StandardForm
from cvxkernel.solvers.conic.interface import ConicSolver, RawSolution
from cvxkernel.solvers.conic.scaling import Scales, scale_standard_form

type Answer[PointType] = tuple[str, PointType | None]  # a solver's unchecked status, and its point

_MIN_FACTORED_ROWS = 200  # with fewer, K itself is as cheap for the solver as a narrow factor


def _make_answer[PointType](
    solution: RawSolution, is_dual: bool, make_point: Callable[[], PointType]
) -> Answer[PointType]:
    point: Any = make_point() if solution.has_point else None
    status = solution.get_primal_status(is_dual)
    if point is not None and not np.isfinite(np.concatenate(point)).all():
        return status if status == cp.USER_LIMIT else cp.SOLVER_ERROR, None
    return status, point


def _build_linked_cost(
    terms: list[tuple[ScalarFunction | VectorFunction, cp.Expression]],
) -> tuple[cp.Expression, list[cp.Constraint], list[cp.Constraint]]:
    """sum f(argument) through links `argument == z`, whose multipliers are the paper's."""
    builder, costs, links = EpigraphBuilder(), [], []
    for function, argument in terms:
        z = cp.Variable(argument.size)
        cost = function.build_epigraph(z, builder)
        costs.append(
            sum_rows(cost, z.size) if isinstance(function, ScalarFunction) else cp.sum(cost)
        )
        links.append(argument == z)
    return _cvxpy.Add([cp.Constant(0.0), *costs]), [*links, *builder.constraints], links


def solve_standard_form(
    form: StandardForm, solver: ConicSolver, is_dual: bool, scales: Scales, accuracy: float
) -> Answer[Point]:
    """Solve the form in the units of `scales`, and give the point in the original ones."""
    gram = form.gram
    require_conic_memory(gram.n**2 if gram.features is None else gram.features.size)
    method = _solve_standard_dual if is_dual else _solve_standard_primal
    status, point = method(scale_standard_form(form, scales), solver, accuracy)
    if point is None:
        return status, None
    c, beta, p = point
    return status, Point(c * scales.z, beta * scales.z, p * scales.p)


def _build_sum_squares(weight: float, x: cp.Expression, solver: ConicSolver) -> cp.Expression:
    """weight |x|^2. In a cone the weight goes inside, where it keeps the cone's height near 1."""
    if takes_quadratic_objective(solver.name):
        return weight * cp.sum_squares(x)
    return cp.sum_squares(np.sqrt(weight) * x)


def _solve_standard_primal(
    form: StandardForm, solver: ConicSolver, accuracy: float
) -> Answer[Point]:
    """(P) in w = F'c: in c, with a factor of K, the solvers fail on real data."""
    size = float(np.sqrt(form.gram.diagonal.mean())) or 1.0
    F = form.apply_row_map(get_conic_factor(form.gram)) / size
    w, beta = cp.Variable(F.shape[1]), cp.Variable(max(form.q.size, 1))
    terms: list[tuple[ScalarFunction | VectorFunction, cp.Expression]] = [
        (block.function, F[rows] @ w + (form.Z[rows] @ beta if form.q.size else 0))
        for block, rows in zip(form.blocks, form.rows, strict=True)
    ]
    cost, constraints, links = _build_linked_cost(terms)
    cost += _build_sum_squares(form.lam / (2 * size**2), w, solver)
    result = solver.solve(cost + (form.q @ beta if form.q.any() else 0), constraints, accuracy)

    def make_point() -> Point:
        c = form.gram.factor.compute_coefficients(result.get_value(w) / size)
        p = np.concatenate([*map(result.get_multiplier, links)])
        return Point(c, result.get_value(beta)[: form.q.size], p)

    return _make_answer(result, False, make_point)


def _solve_standard_dual(form: StandardForm, solver: ConicSolver, accuracy: float) -> Answer[Point]:
    def build_quadratic(form: StandardForm, P: cp.Expression) -> cp.Expression:
        gram, weight = form.gram, 0.5 / form.lam
        is_narrow = gram.n > _MIN_FACTORED_ROWS and 3 * gram.factor.F.shape[1] < gram.n
        if is_narrow or not takes_quadratic_objective(solver.name):
            return _build_sum_squares(weight, FactorProduct(P, gram), solver)
        return weight * KernelQuad(P, gram)

    program = build_standard_dual(form, build_quadratic=build_quadratic)
    result = solver.solve(program.cost, program.constraints, accuracy)
    return _make_answer(
        result,
        True,
        lambda: recover_standard_point(form, program, result.get_multiplier, result.get_value)[0],
    )


def solve_general_form(
    problem: GeneralForm, solver: ConicSolver, is_dual: bool, accuracy: float
) -> Answer[GeneralPoint]:
    """Solve the problem, or its dual, as it is scaled."""
    if not (problem.offset.size and problem.cost.size):  # nothing links x to a term
        status = cp.UNBOUNDED if problem.cost.any() else cp.OPTIMAL
        return status, GeneralPoint(0 * problem.cost, 0 * problem.offset)
    functions = [(f, rows) for f, rows in problem.functions if rows.stop > rows.start]
    if is_dual:
        builder, multipliers = (
            EpigraphBuilder(),
            [cp.Variable(rows.stop - rows.start) for _, rows in functions],
        )
        costs = [
            cost
            for (f, rows), p in zip(functions, multipliers, strict=True)
            for cost in build_conjugate_cost(f, problem.offset[rows], p, builder)
        ]
        balance = problem.matrix.T @ cp.hstack(multipliers) + problem.cost == 0
        dual = solver.solve(_cvxpy.Add(costs), [balance, *builder.constraints], accuracy)
        p = np.concatenate([*map(dual.get_value, multipliers)])
        return _make_answer(dual, True, lambda: GeneralPoint(-dual.get_multiplier(balance), p))
    x = cp.Variable(problem.cost.size)
    cost, constraints, links = _build_linked_cost(
        [(f, problem.matrix[rows] @ x + problem.offset[rows]) for f, rows in functions]
    )
    primal = solver.solve(cost + problem.cost @ x, constraints, accuracy)
    p = np.concatenate([*map(primal.get_multiplier, links)])
    return _make_answer(primal, False, lambda: GeneralPoint(primal.get_value(x), p))
