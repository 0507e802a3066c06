"""Bot and Lorenz's results. Each test writes the paper's formula out and compares ours with it."""

import cvxpy as cp
import numpy as np
import pytest
from models import (
    build_model,
    compute_reference_optimum,
    factorize_psd,
    for_each_solver_form,
    load_cancer_sample,
    load_diabetes_sample,
    solve_to_optimality,
)
from pytest import approx
from sklearn.metrics.pairwise import rbf_kernel

import cvxkernel as ck

LAM, EPS, N = 0.7, 0.3, 40
X, LABELS = load_cancer_sample(N)
T, Y = load_diabetes_sample(N)
K_CLASSES, K_VALUES = rbf_kernel(X, gamma=0.1), rbf_kernel(T, gamma=0.1)


def pos(x):
    return np.maximum(x, 0)


def build_dual_quadratic(P, K):
    return cp.sum_squares(factorize_psd(K).T @ P) / (2 * LAM)


def assert_dual_is(model, P, objective, constraints):
    """The generated dual has the value and the maximiser of the one written by hand."""
    dual, expected = (
        ck.dual(model.problem),
        compute_reference_optimum(cp.Maximize(objective), constraints),
    )
    assert dual.solve(solver=cp.CLARABEL) == approx(expected, rel=1e-6)
    assert dual.P.value == approx(P.value, abs=2e-3)
    assert model.problem.solve(solver=cp.CLARABEL) == approx(expected, rel=1e-6)


def is_stationary(solution, K):
    return K @ (LAM * solution.c + solution.P) == approx(0, abs=2e-4)


@pytest.fixture
def general_problem():
    """min |Kc - y|_1 + |Kc|_2 + |c|_inf with a rectangular K, and its (D) as a formula."""
    rng = np.random.default_rng(1)
    K, y, c = rng.normal(size=(7, 4)), 3 * rng.normal(size=7), cp.Variable(4)
    problem = cp.Problem(cp.Minimize(cp.norm1(K @ c - y) + cp.norm2(K @ c) / 2 + cp.norm_inf(c)))
    return problem, K, y, c


def test_theorem_1_weak_duality(general_problem, rng):
    problem, K, y, c = general_problem
    dual = ck.dual(problem)
    for _ in range(20):
        c.value, p1, p2 = rng.normal(size=4), rng.normal(size=7), rng.normal(size=7)
        size = max(np.abs(p1).max(), 2 * np.linalg.norm(p2), np.abs(K.T @ (p1 + p2)).sum())
        for multiplier, value in zip(dual.multipliers, [p1, p2, -K.T @ (p1 + p2)], strict=True):
            multiplier.value = value / size
        assert max(np.max(k.violation()) for k in dual.constraints) < 1e-12
        assert dual.objective.value == approx(-y @ p1 / size)
        assert dual.objective.value <= problem.objective.value


def test_theorem_2_strong_duality(general_problem):
    problem, K, y, _ = general_problem
    p1, p2 = cp.Variable(7), cp.Variable(7)
    domain = [cp.abs(p1) <= 1, cp.norm2(p2) <= 0.5, cp.norm1(-K.T @ (p1 + p2)) <= 1]
    expected = compute_reference_optimum(cp.Maximize(-y @ p1), domain)
    assert ck.regularity(problem).verdict == "strict"
    assert ck.dual(problem).solve(solver=cp.CLARABEL) == approx(expected, rel=1e-6)
    assert problem.solve(solver=cp.CLARABEL) == approx(expected, rel=1e-6)


def test_theorem_3_optimality_conditions(general_problem):
    problem, K, y, c = general_problem
    dual = ck.dual(problem)
    dual.solve(solver=cp.CLARABEL)
    dual.recover()
    (p1, p2, _), z = (p.value for p in dual.multipliers), K @ c.value
    assert np.abs(z - y).sum() + p1 @ y == approx(p1 @ z, abs=1e-6)
    assert np.linalg.norm(z) / 2 == approx(p2 @ z, abs=1e-6)
    assert np.abs(c.value).max() + z @ (p1 + p2) == approx(0, abs=1e-6)
    assert ck.certify(problem).ok
    assert not ck.certify(problem, values={c: c.value + 0.01}).ok


def test_remark_1_multipliers_are_subgradients(general_problem, rng):
    problem, K, y, c = general_problem
    dual = ck.dual(problem)
    dual.solve(solver=cp.CLARABEL)
    dual.recover()
    (p1, p2, _), z = (p.value for p in dual.multipliers), K @ c.value
    for f, point, slope in [
        (lambda x: np.abs(x - y).sum(), z, p1),
        (lambda x: np.linalg.norm(x) / 2, z, p2),
        (lambda x: np.abs(x).max(), c.value, -K.T @ (p1 + p2)),
    ]:
        for step in 0.1 * rng.normal(size=(100, point.size)):
            assert f(point + step) - f(point) >= slope @ step - 1e-6


@for_each_solver_form
def test_remark_2_a_singular_kernel_needs_no_inverse(solver_form):
    K = X[:, :3] @ X[:, :3].T
    solution = solve_to_optimality(
        build_model(X[:, :3], LABELS, ck.logistic, ck.Linear(), LAM, 0).problem, solver_form
    )
    assert approx(-LABELS / (1 + np.exp(LABELS * (K @ solution.c))), abs=1e-4) == solution.P
    assert K @ (LAM * solution.c + solution.P) == approx(0, abs=2e-3)


@pytest.mark.parametrize("b", [0.0, 0.3])
def test_hinge_dual_with_a_fixed_bias(b):
    P = cp.Variable(N)
    box = [cp.multiply(LABELS, P) >= -1, cp.multiply(LABELS, P) <= 0]
    model = build_model(X, LABELS, lam=LAM, bias=b)
    assert_dual_is(model, P, -P @ (LABELS - b) - build_dual_quadratic(P, K_CLASSES), box)


@for_each_solver_form
def test_theorem_4_hinge(solver_form):
    solution = solve_to_optimality(build_model(X, LABELS, lam=LAM, bias=0.3).problem, solver_form)
    Kc, P = K_CLASSES @ solution.c, solution.P
    assert pos(1 - (Kc + 0.3) * LABELS) + P * (LABELS - 0.3) == approx(P * Kc, abs=1e-6)
    assert np.all((P * LABELS >= -1) & (P * LABELS <= 0))
    assert is_stationary(solution, K_CLASSES)


def build_slack_form(b):
    c, xi = cp.Variable(N), cp.Variable(N)
    margins = cp.multiply(K_CLASSES @ c + b, LABELS) >= 1 - xi
    cost = cp.sum(xi) + LAM / 2 * cp.quad_form(c, K_CLASSES)
    return cp.Problem(cp.Minimize(cost), [margins, xi >= 0])


def test_remark_3_slack_form_5_has_the_same_dual():
    problems = build_slack_form(0.3), build_model(X, LABELS, lam=LAM, bias=0.3).problem
    # The last line says whether K is a given matrix or a Gram.
    slack_dual, hinge_dual = (str(ck.dual(problem)).split("K is ")[0] for problem in problems)
    assert slack_dual == hinge_dual and "-1 <= y_i P_i <= 0" in slack_dual
    problem = build_slack_form(0.3)
    problem.solve(solver=cp.CLARABEL)
    alpha = problem.constraints[0].dual_value.copy()
    assert alpha == approx(-LABELS * solve_to_optimality(problem).P, abs=1e-4)


@for_each_solver_form
def test_remark_4_free_bias(solver_form):
    P, model = cp.Variable(N), build_model(X, LABELS, lam=LAM)
    box = [cp.multiply(LABELS, P) >= -1, cp.multiply(LABELS, P) <= 0, cp.sum(P) == 0]
    assert_dual_is(model, P, -P @ LABELS - build_dual_quadratic(P, K_CLASSES), box)
    solution = solve_to_optimality(build_slack_form(cp.Variable()), solver_form)
    Kc, b = K_CLASSES @ solution.c, solution.b
    assert approx(P.value, abs=1e-3) == solution.P
    assert pos(1 - (Kc + b) * LABELS) + solution.P * (LABELS - b) == approx(
        solution.P * Kc, abs=1e-6
    )
    assert solution.P.sum() == approx(0, abs=1e-12)
    assert is_stationary(solution, K_CLASSES)


@for_each_solver_form
@pytest.mark.parametrize("u", [1.5, 2, 3, np.e])
def test_theorem_5_generalized_hinge(solver_form, u):
    model = build_model(X, LABELS, ck.generalized_hinge, lam=LAM, bias=0.3, u=u)
    solution = solve_to_optimality(model.problem, solver_form)
    Kc, P, q = K_CLASSES @ solution.c, solution.P, -solution.P * LABELS
    left = pos(1 - (Kc + 0.3) * LABELS) ** u + (u - 1) * (q / u) ** (u / (u - 1))
    assert left + P * (LABELS - 0.3) == approx(P * Kc, abs=1e-6)
    assert q.min() >= 0
    assert is_stationary(solution, K_CLASSES)


@pytest.mark.parametrize("bias", [0.3, "free"], ids=["fixed bias", "remark 5"])
@pytest.mark.parametrize("u", [1.5, 2, 3])
def test_generalized_hinge_dual(u, bias):
    P, q, b = cp.Variable(N), cp.Variable(N, nonneg=True), 0 if bias == "free" else bias
    objective = (1 - u) * cp.sum(cp.power(q / u, u / (u - 1))) - P @ (LABELS - b)
    box = [cp.multiply(LABELS, P) >= -q, cp.multiply(LABELS, P) <= 0]
    box += [cp.sum(P) == 0] * (bias == "free")
    model = build_model(X, LABELS, ck.generalized_hinge, lam=LAM, bias=bias, u=u)
    assert_dual_is(model, P, objective - build_dual_quadratic(P, K_CLASSES), box)


@for_each_solver_form
def test_theorem_6_general_beta(solver_form):
    """beta = exp, whose conjugate is q log q - q."""
    model, P, q = (
        build_model(T, Y, ck.svr_loss, lam=LAM, bias=0, beta=cp.exp, eps=EPS),
        *(cp.Variable(N) for _ in range(2)),
    )
    objective = -cp.sum(-cp.entr(q) - q + cp.multiply(Y, P) + EPS * q) - build_dual_quadratic(
        P, K_VALUES
    )
    assert_dual_is(model, P, objective, [cp.abs(P) <= q])
    solution = solve_to_optimality(model.problem, solver_form)
    Kc, P = K_VALUES @ solution.c, solution.P
    q = np.maximum(np.abs(P), np.exp(-EPS))
    left = np.exp(np.abs(Y - Kc) - EPS) + q * np.log(q) - q + P * Y + EPS * q
    assert left == approx(P * Kc, abs=1e-6)
    assert is_stationary(solution, K_VALUES)


@for_each_solver_form
def test_theorem_7_extended_loss(solver_form):
    model, P = build_model(T, Y, ck.extended_loss, lam=LAM, bias=0, eps=EPS), cp.Variable(N)
    assert_dual_is(model, P, -P @ Y - EPS * cp.norm1(P) - build_dual_quadratic(P, K_VALUES), [])
    report = ck.regularity(model.problem)
    assert report.verdict == "strict"
    assert np.abs(K_VALUES @ report.witness[model.c] - Y).max() < EPS
    solution = solve_to_optimality(model.problem, solver_form)
    Kc, P = K_VALUES @ solution.c, solution.P
    assert P * Y + EPS * np.abs(P) == approx(P * Kc, abs=1e-6)
    assert np.abs(Y - Kc).max() <= EPS + 1e-7
    assert is_stationary(solution, K_VALUES)


@pytest.mark.parametrize(
    ("eps", "verdict", "margin"),
    [(1.5, "strict", 0.5), (1, "boundary", 0), (0.5, "infeasible", -0.5)],
)
def test_remark_6_regularity_can_fail(eps, verdict, margin):
    """Equal points with the targets 0 and 2 need |Kc - y| = 1 at best."""
    model = build_model([0.0, 0.0, 3.0], [0.0, 2.0, 1.0], ck.extended_loss, bias=0, eps=eps)
    report = ck.regularity(model.problem)
    assert (report.verdict, report.margin) == (verdict, approx(margin))
    if verdict == "infeasible":
        (p,) = report.witness.values()
        assert np.asarray(model.K) @ p == approx(0)
        assert p @ [0, 2, 1] + eps * np.abs(p).sum() < 0
    else:
        assert np.abs(model.K @ report.witness[model.c] - [0, 2, 1]).max() <= eps - margin + 1e-9


@for_each_solver_form
def test_theorem_8_generalized_insensitive(solver_form):
    """kappa = t^3, whose conjugate on t >= 0 is 2 (q / 3)^1.5."""
    model = build_model(
        T, Y, ck.generalized_insensitive, lam=LAM, bias=0, kappa=lambda t: t**3, eps=EPS
    )
    P, q = cp.Variable(N), cp.Variable(N)
    objective = -cp.sum(2 * cp.power(q / 3, 1.5) + cp.multiply(Y, P) + EPS * q)
    assert_dual_is(model, P, objective - build_dual_quadratic(P, K_VALUES), [cp.abs(P) <= q])
    solution = solve_to_optimality(model.problem, solver_form)
    Kc, P, q = K_VALUES @ solution.c, solution.P, np.abs(solution.P)
    left = pos(np.abs(Y - Kc) - EPS) ** 3 + 2 * (q / 3) ** 1.5 + P * Y + EPS * q
    assert left == approx(P * Kc, abs=1e-6)
    assert is_stationary(solution, K_VALUES)


@for_each_solver_form
def test_theorem_9_vapnik(solver_form):
    model, P = build_model(T, Y, ck.epsilon_insensitive, lam=LAM, bias=0, eps=EPS), cp.Variable(N)
    objective = -P @ Y - EPS * cp.norm1(P) - build_dual_quadratic(P, K_VALUES)
    assert_dual_is(model, P, objective, [cp.abs(P) <= 1])
    solution = solve_to_optimality(model.problem, solver_form)
    Kc, P = K_VALUES @ solution.c, solution.P
    assert pos(np.abs(Y - Kc) - EPS) + P * Y + EPS * np.abs(P) == approx(P * Kc, abs=1e-6)
    assert np.abs(P).max() <= 1
    assert is_stationary(solution, K_VALUES)


def test_the_certificate_splits_the_gap_as_the_theorems_do(rng):
    c, P = 0.3 * rng.normal(size=N), -LABELS * rng.random(N)
    certificate = ck.certify(build_model(X, LABELS, lam=LAM, bias=0.3).problem, c=c, P=P)
    Kc = K_CLASSES @ c
    fenchel_young_gaps = pos(1 - (Kc + 0.3) * LABELS) + P * (LABELS - 0.3) - P * Kc
    assert certificate.primal == approx(pos(1 - (Kc + 0.3) * LABELS).sum() + LAM / 2 * c @ Kc)
    assert certificate.dual == approx(-P @ (LABELS - 0.3) - P @ K_CLASSES @ P / (2 * LAM))
    assert certificate.relative_gap == approx(1 - certificate.dual / certificate.primal)
    assert certificate.conditions["Fenchel-Young"].samples * certificate.primal == approx(
        fenchel_young_gaps
    )
    assert certificate.conditions["Fenchel-Young"].worst == tuple(
        np.argsort(-fenchel_young_gaps)[:3]
    )
    stationarity_gap = (LAM * c + P) @ K_CLASSES @ (LAM * c + P) / (2 * LAM)
    assert certificate.conditions["stationarity"].residual * certificate.primal == approx(
        stationarity_gap
    )
