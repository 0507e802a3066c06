"""Wang's lecture on Lagrangian duality and the SVM."""

import cvxpy as cp
import numpy as np
import pytest
from models import (
    compute_reference_optimum,
    for_each_solver_form,
    load_cancer_sample,
    solve_to_optimality,
)
from pytest import approx

import cvxkernel as ck

X, y = load_cancer_sample(50)[0][:, :3], load_cancer_sample(50)[1]
C, n = 2.0, 50


def build_primal_svm(in_a_loop):
    w, b, xi = cp.Variable(3), cp.Variable(), cp.Variable(n)
    if in_a_loop:
        constraints = [y[i] * (w @ X[i] + b) >= 1 - xi[i] for i in range(n)]
        constraints += [xi[i] >= 0 for i in range(n)]
    else:
        constraints = [cp.multiply(y, X @ w + b) >= 1 - xi, xi >= 0]
    return cp.Problem(cp.Minimize(cp.norm(w) ** 2 / 2 + C * cp.sum(xi)), constraints), w, b, xi


@pytest.fixture(scope="module")
def reference_dual():
    alpha = cp.Variable(n)
    objective = cp.sum_squares(X.T @ cp.multiply(alpha, y)) / 2 - cp.sum(alpha)
    return compute_reference_optimum(
        cp.Minimize(objective), [alpha @ y == 0, alpha >= 0, alpha <= C]
    ), alpha.value


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_17_dualises_to_20_and_proposition_6_recovers_it(in_a_loop, reference_dual):
    (problem, w, b, _), (value, alpha) = build_primal_svm(in_a_loop), reference_dual
    dual = ck.dual(problem)
    assert "-2 <= y_i P_i <= 0" in str(dual)
    assert dual.solve(solver=cp.CLARABEL) == approx(-value, rel=1e-7)
    assert -y * dual.P.value == approx(alpha, abs=1e-4)
    dual.recover()
    free = np.flatnonzero((alpha > 1e-3) & (alpha < C - 1e-3))[0]
    assert w.value == approx(X.T @ (alpha * y), abs=1e-4)
    assert b.value == approx(y[free] - w.value @ X[free], abs=1e-4)


@for_each_solver_form
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_the_constraints_get_alpha_and_mu(solver_form, in_a_loop, reference_dual):
    (problem, w, b, xi), alpha = build_primal_svm(in_a_loop), reference_dual[1]
    solution = solve_to_optimality(problem, solver_form)
    duals = np.hstack([constraint.dual_value for constraint in problem.constraints])
    assert duals == approx(np.concatenate([alpha, C - alpha]), abs=1e-4)
    margins = y * (X @ w.value + b.value)
    assert xi.value == approx(np.maximum(1 - margins, 0), abs=1e-9)
    assert solution.margin.tolist() == np.sign((margins - 1).round(5)).tolist()
    assert solution.predict(X) == approx(y * margins)


def test_theorem_2_names_the_condition_that_fails():
    x = cp.Variable(2)
    active, inactive = cp.sum(x) >= 2, x[0] <= 5
    problem = cp.Problem(cp.Minimize(cp.norm(x, 2) + cp.sum_squares(x)), [active, inactive])
    multiplier = 2 + 0.5**0.5

    def list_failed_conditions(point, first, second):
        certificate = ck.certify(problem, values={x: point, active: first, inactive: second})
        return {condition.name for condition in certificate.conditions if not condition.ok}

    assert list_failed_conditions([1, 1], multiplier, 0) == set()
    assert "primal feasibility" in list_failed_conditions([0.9, 0.9], multiplier, 0)
    assert "dual feasibility" in list_failed_conditions([1, 1], multiplier, -1)
    assert list_failed_conditions([1.5, 0.5], multiplier, 0) == {"Lagrangian optimality"}
    assert "complementary slackness" in list_failed_conditions([1, 1], multiplier, 1)


def test_the_svm_certificate_has_the_four_conditions():
    problem, w, b, xi = build_primal_svm(False)
    solution = solve_to_optimality(problem)
    names = {condition.name for condition in solution.certificate.conditions}
    assert names >= {
        "primal feasibility",
        "dual feasibility",
        "Lagrangian optimality",
        "complementary slackness",
    }
    assert ck.certify(problem).ok
    for slack in (xi.value + 0.01, 0.9 * xi.value):
        assert not ck.certify(problem, values={w: w.value, b: b.value, xi: slack}).ok


def test_example_1_has_no_multiplier():
    x = cp.Variable()
    report = ck.regularity(cp.Problem(cp.Minimize(x), [x**2 <= 0]))
    assert report.verdict == "boundary"
    assert "need not exist" in report.reason
    assert ck.regularity(cp.Problem(cp.Minimize(x), [x**2 <= 1])).verdict == "strict"
    assert ck.regularity(cp.Problem(cp.Minimize(x), [x**2 <= -1])).verdict == "infeasible"


def test_proposition_2_recovery_is_feasible_where_every_point_minimises_the_lagrangian():
    x = cp.Variable(2)
    problem = cp.Problem(cp.Minimize(cp.sum(x)), [cp.sum(x) >= 1, x >= 0, x[0] <= 0.25])
    dual = ck.dual(problem)
    dual.solve(solver=cp.CLARABEL)
    dual.recover()
    assert x.value.sum() == approx(1, abs=1e-7)
    assert max(np.max(k.violation()) for k in problem.constraints) < 1e-7
