"""Equivalent formulations of a model have the same dual and use the native solver."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from models import (
    build_model,
    compute_reference_optimum,
    factorize_psd,
    for_each_solver_form,
    make_sine_dataset,
    solve_to_optimality,
)
from pytest import approx
from sklearn.metrics.pairwise import rbf_kernel

import cvxkernel as ck

X, Y, y = make_sine_dataset(24)
K, G, ones = rbf_kernel(X, gamma=0.1), ck.Gram(X, ck.RBF(0.1)), np.ones(24)
c, b, xi = cp.Variable(24), cp.Variable(), cp.Variable(24, nonneg=True)
column = cp.Variable((24, 1))
hinge, quad, quad_form = ck.hinge(G @ c + b, y), ck.kernel_quad(c, G), cp.quad_form(c, K)
margins = cp.multiply(y, K @ c + b)
FORMULATIONS = {
    "mean": lambda: (24 * cp.mean(hinge) + quad / 2,),
    "weights": lambda: (ones @ hinge + 0.5 * quad,),
    "multiply": lambda: (cp.sum(cp.multiply(2 * ones, hinge)) / 2 + quad * 0.5,),
    "outer factor": lambda: ((2 * cp.sum(hinge) + quad) / 2,),
    "split regulariser": lambda: (quad / 4 + cp.sum(hinge) + quad / 4,),
    "two halves": lambda: (cp.sum(hinge[:10]) + cp.sum(hinge[10:]) + quad / 2,),
    "two terms": lambda: (cp.sum(hinge) / 4 + 0.75 * cp.sum(ck.hinge(b + G @ c, y)) + quad / 2,),
    "squared norm": lambda: (cp.norm1(hinge) + ck.kernel_norm(c, G) ** 2 / 2,),
    "array in our atoms": lambda: (cp.sum(ck.hinge(K @ c + b, y)) + ck.kernel_quad(c, K) / 2,),
    "cvxpy atoms": lambda: (cp.sum(cp.pos(1 - margins)) + quad_form / 2,),
    "psd_wrap": lambda: (cp.sum(cp.maximum(0, 1 - margins)) + cp.quad_form(c, cp.psd_wrap(K)) / 2,),
    "neg": lambda: (cp.sum(cp.neg(margins - 1)) + quad_form / 2,),
    "abs": lambda: (cp.sum(cp.abs(1 - margins) + 1 - margins) / 2 + quad_form / 2,),
    "labels in the matrix": lambda: (
        cp.sum(cp.pos(1 - (y[:, None] * K) @ c - y * b)) + quad_form / 2,
    ),
    "labels multiplied out": lambda: (
        cp.sum(cp.pos(1 - cp.multiply(y, K @ c) - y * b)) + quad_form / 2,
    ),
    "loop": lambda: (sum(cp.pos(1 - y[i] * (K[i] @ c + b)) for i in range(24)) + quad_form / 2,),
    "slack": lambda: (cp.sum(xi) + quad_form / 2, [margins >= 1 - xi]),
    "columns": lambda: (
        cp.sum(cp.pos(1 - cp.multiply(y[:, None], K @ column + b))) + cp.quad_form(column, K) / 2,
    ),
}


@pytest.fixture(scope="module")
def reference():
    return solve_to_optimality(build_model(X, y).problem)


@pytest.mark.parametrize("name", FORMULATIONS)
def test_svm_formulations_have_the_same_solution_and_dual(name, reference):
    cost, *constraints = FORMULATIONS[name]()
    problem = cp.Problem(cp.Minimize(cost), *constraints)
    solution, dual = solve_to_optimality(problem), ck.dual(problem)
    assert [solution.value, dual.solve(solver=cp.CLARABEL)] == approx(
        [reference.value] * 2, rel=1e-7
    )
    assert np.ravel([solution.P, dual.P.value]) == approx(np.tile(reference.P, 2), abs=1e-4)
    new_points = X + 0.1 if solution.standard[0].gram.kernel else rbf_kernel(X + 0.1, X, gamma=0.1)
    assert np.ravel(solution.predict(new_points)) == approx(reference.predict(X + 0.1), abs=1e-5)
    assert ck.certify(problem).ok and problem.objective.value == approx(reference.value)


def test_maximizing_the_negated_objective_is_equivalent(reference):
    problem = cp.Problem(cp.Maximize(3 - cp.sum(hinge) - quad / 2))
    values = [ck.dual(problem).solve(solver=cp.CLARABEL), problem.solve(method="cvxkernel")]
    assert values == approx([3 - reference.value] * 2, rel=1e-7)
    assert (problem.status, problem.solver_stats.solver_name) == ("optimal", "NATIVE")


@pytest.mark.parametrize("features", [X, sp.csr_array(X)])
def test_linear_model_matches_clarabel(features):
    w = cp.Variable(3)
    problem = cp.Problem(cp.Minimize(cp.sum(cp.abs(features @ w + b - Y)) + cp.sum_squares(w)))
    value, expected = problem.solve(solver=cp.CLARABEL), w.value
    assert ck.certify(problem).ok
    solution = solve_to_optimality(problem)
    assert [solution.value, *w.value] == approx([value, *expected], abs=1e-5)
    assert solution.predict(2 * X) == approx(2 * X @ w.value + b.value)


def build_constrained_models(z, penalty):
    """Models with constraints and further variables, for a given function and regulariser."""
    upper_slack, lower_slack, rho = cp.Variable(24), cp.Variable(24), cp.Variable()
    fit = cp.sum_squares(z - Y) + penalty
    return {
        "two slacks": (
            cp.sum(upper_slack + lower_slack) + penalty,
            [
                z - Y <= 0.1 + upper_slack,
                Y - z <= 0.1 + lower_slack,
                upper_slack >= 0,
                lower_slack >= 0,
            ],
        ),
        "squared slack": (
            cp.sum_squares(upper_slack) + penalty,
            [cp.multiply(y, z) >= 1 - upper_slack],
        ),
        "kinked slack": (
            cp.norm1(upper_slack) + penalty,
            [z - Y <= 0.1 + upper_slack, Y - z <= 0.1 + upper_slack],
        ),
        "positive part": (
            cp.sum(cp.pos(upper_slack)) + penalty,
            [cp.multiply(y, z) >= 1 - upper_slack],
        ),
        "hard margin": (penalty, [cp.multiply(y, z) >= 1]),
        "bounds": (fit, [z >= -0.5, z <= 0.7]),
        "pinned": (fit, [z[3] == 2, cp.sum(z) == 1]),
        "convex constraint": (fit, [cp.exp(z[:5]) <= 1.2]),
        "nu": (
            cp.sum(upper_slack) - 8 * rho + penalty,
            [cp.multiply(y, z) >= rho - upper_slack, upper_slack >= 0, rho >= 0],
        ),
        "linear cost": (cp.sum(cp.exp(z)) - np.exp(Y) @ z + penalty, []),
    }


@for_each_solver_form
@pytest.mark.parametrize("name", build_constrained_models(c, 0))
def test_constraint_multipliers_match_clarabel(name, solver_form):
    gram, w = ck.Gram(X, ck.RBF(1.0)), cp.Variable(24)
    cost, constraints = build_constrained_models(
        factorize_psd(rbf_kernel(X, gamma=1.0)) @ w + b, cp.sum_squares(w)
    )[name]
    value = compute_reference_optimum(cp.Minimize(cost), constraints)
    cost, kernel_constraints = build_constrained_models(gram @ c + b, ck.kernel_quad(c, gram))[name]
    problem = cp.Problem(cp.Minimize(cost), kernel_constraints)
    assert solve_to_optimality(problem, solver_form).value == approx(value, rel=1e-7)
    assert problem.objective.value == approx(value, rel=1e-7)
    for actual, expected in zip(kernel_constraints, constraints, strict=True):
        assert actual.dual_value == approx(expected.dual_value, abs=1e-3)
        assert np.max(actual.violation()) < 1e-7


@pytest.mark.parametrize(
    "entries",
    [
        lambda Z: Z.flatten(order="C"),
        lambda Z: Z.flatten(order="F")[::-1],
        lambda Z: cp.vec(Z.T, order="F"),
        lambda Z: cp.vec(cp.cumsum(Z, axis=1), order="C"),
        lambda Z: cp.hstack([Z[::-1, 0], Z[1]]),
    ],
)
def test_terms_written_in_a_loop_keep_their_order(entries):
    Z = cp.Variable((2, 2))
    cost = cp.sum_squares(Z - X[:2, :2]) + sum(
        cp.norm1(entries(Z) - X[k:, 0][:4]) for k in range(5)
    )
    problem = cp.Problem(cp.Minimize(cost), [entries(Z) >= np.arange(4) - k for k in range(4)])
    value = problem.solve(solver=cp.CLARABEL)
    values = ck.dual(problem).solve(solver=cp.CLARABEL), solve_to_optimality(problem, [None]).value
    assert values == approx((value, value), rel=1e-6)
