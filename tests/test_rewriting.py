"""Formulations that reach the native solver by a rewrite, against hand-written cvxpy."""

from dataclasses import replace

import cvxpy as cp
import model_families as families
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.csgraph import laplacian
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neighbors import kneighbors_graph
from sklearn.svm import SVC

import cvxkernel as ck
from cvxkernel.parsing import term_rewriting
from cvxkernel.parsing.parser import parse_problem
from cvxkernel.parsing.sparse_quadratic import compute_edge_factor
from cvxkernel.solvers import native, norms

VARIANT_COUNTS = {
    "multiple_kernel_learning": 7, "top_k": 6, "least_squares_svm": 4, "norm_ball": 6,
    "laplacian_svm": 3, "svm_dual": 6, "kernel_mean_matching": 3,
}  # fmt: skip
CASE = families.make_random_case(np.random.default_rng(0), 30, 0)._replace(lam=1.0)
X, Y, X_NEW = CASE.X, CASE.labels, CASE.X[:5] + 0.3


def build_problem(name, variant=0, toolkit=families.LibraryToolkit):
    return families.NATIVE_FAMILIES[name](toolkit(), CASE._replace(variant=variant))


@pytest.mark.parametrize(
    ("name", "seed"),
    [(name, k) for name in families.NATIVE_FAMILIES for k in range(VARIANT_COUNTS.get(name, 1))],
)
def test_family_is_certified_natively_and_matches_cvxpy(name, seed):
    _, solution, false_claim = families.run_random_model(seed, (20, 35), name)
    assert (solution.status, false_claim) == ("optimal", None)


@pytest.mark.parametrize(
    ("name", "variant"),
    [("least_squares_svm", k) for k in range(3)]
    + [("svm_dual", k) for k in range(6)]
    + [("norm_ball", k) for k in (0, 1, 3, 4)]
    + [("kernel_mean_matching", 1), ("multiple_kernel_learning", 4)],
)
def test_multipliers_are_those_of_the_declared_constraints(name, variant):
    problem, expected = (
        build_problem(name, variant),
        build_problem(name, variant, families.FactorToolkit),
    )
    ck.solve(problem, solver="NATIVE")
    expected.solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10)
    for own, other in zip(problem.constraints, expected.constraints, strict=True):
        np.testing.assert_allclose(
            own.dual_value, np.squeeze(other.dual_value), rtol=2e-3, atol=2e-4
        )


@pytest.mark.parametrize("name", VARIANT_COUNTS)
def test_rewritten_model_predicts_saves_and_cross_checks(name, tmp_path):
    problem = build_problem(name)
    solution = ck.solve(problem, solver="NATIVE")
    gammas = CASE.gamma * np.array([0.1, 1.0, 10.0] if isinstance(solution.c, dict) else [1.0])
    weights = solution.support_coefficients
    weights = weights.values() if isinstance(weights, dict) else [weights]
    expected = solution.b + sum(
        rbf_kernel(X_NEW, X[solution.support], gamma=gamma) @ c
        for gamma, c in zip(gammas, weights, strict=True)
    )
    ck.save(solution, tmp_path / "model.cvxk")
    np.testing.assert_allclose(ck.load(tmp_path / "model.cvxk").predict(X_NEW), expected, atol=1e-4)
    assert ck.certify(problem)
    assert not ck.certify(problem, values={x: 0.9 * v for x, v in solution.values.items()})
    assert ck.cross_check(problem, ["CLARABEL", "NATIVE"]).ok
    assert ck.dual(problem).solve(cp.CLARABEL) == pytest.approx(solution.value, rel=1e-5)
    assert ck.solve(problem, warm_start=solution).status == "optimal"
    assert ck.solve(problem, max_iter=0).status == "user_limit"


@pytest.mark.parametrize("name", ["crammer_singer", "noncrossing_quantiles"])
def test_model_with_several_outputs_predicts_all_of_them(name):
    solution = ck.solve(build_problem(name, 1))
    (bias,) = (value for value in solution.values.values() if len(value) == 1)
    expected = rbf_kernel(X_NEW, X, gamma=CASE.gamma) @ solution.c + bias
    np.testing.assert_allclose(solution.predict(X_NEW), expected, atol=1e-9)


@pytest.mark.parametrize("upper", [2.0, None])
def test_dual_program_predicts_like_libsvm(upper):
    alpha = cp.Variable(30)
    quad = cp.quad_form(cp.multiply(Y, alpha), cp.psd_wrap(rbf_kernel(X, gamma=1.0)))
    constraints = [alpha >= 0, Y @ alpha == 0] + ([alpha <= upper] if upper else [])
    solution = ck.solve(cp.Problem(cp.Maximize(cp.sum(alpha) - quad / 2), constraints), "NATIVE")
    expected = SVC(C=upper or 1e6, gamma=1.0, tol=1e-9).fit(X, Y)
    assert solution.status == "optimal" and set(solution.support) == set(expected.support_)
    predictions = solution.predict(rbf_kernel(X_NEW, X, gamma=1.0))
    np.testing.assert_allclose(predictions, expected.decision_function(X_NEW), atol=1e-4)


def test_infeasible_dual_program_is_proved_so():
    alpha = cp.Variable(30, bounds=[0, 0.01])
    quad = ck.kernel_quad(alpha, ck.Gram(X, ck.RBF(1.0)))
    assert ck.solve(cp.Problem(cp.Minimize(quad), [cp.sum(alpha) == 1])).status == "infeasible"


def test_wrong_rewrite_is_not_certified(monkeypatch):
    rewrite = term_rewriting._rewrite_largest
    monkeypatch.setattr(term_rewriting, "_rewrite_largest", lambda w, g, k: rewrite(w, g, k + 1))
    assert ck.solve(build_problem("top_k")).status == "optimal_inaccurate"


def test_wrong_radius_is_not_certified():
    problem = build_problem("norm_ball")
    groups = parse_problem(problem).indirect.groups
    groups[0] = replace(groups[0][0], radius=1.01 * groups[0][0].radius), groups[0][1]
    assert ck.solve(problem, solver="NATIVE").status == "optimal_inaccurate"


def test_stalled_outer_iteration_has_a_valid_bound_and_falls_back(monkeypatch):
    monkeypatch.setattr(norms, "_MAX_STEPS", 2)
    problem = build_problem("multiple_kernel_learning")
    stalled, retried = ck.solve(problem, solver="NATIVE"), ck.solve(problem)
    assert (stalled.status, retried.status) == ("optimal_inaccurate", "optimal")
    assert stalled.certificate.dual < retried.value < stalled.value


def test_path_over_a_radius_and_an_inactive_ball():
    K, c, radius = ck.Gram(X, ck.RBF(1.0)), cp.Variable(30), cp.Parameter(pos=True)
    objective = cp.Minimize(cp.sum(ck.hinge(K @ c, Y)) + ck.kernel_quad(c, K))
    problem = cp.Problem(objective, [ck.kernel_norm(c, K) <= radius])
    solutions = ck.path(problem, radius, [0.5, 1.0, 100.0], solver="NATIVE")
    assert [solution.status for solution in solutions] == ["optimal"] * 3
    assert solutions[-1].value == pytest.approx(ck.solve(cp.Problem(objective)).value, rel=1e-7)


@pytest.mark.parametrize("size", [200, 201])
def test_ridge_variables_beyond_the_limit_become_a_linear_kernel(size):
    features, w = np.random.default_rng(0).normal(size=(30, size)), cp.Variable(size)
    K, c = ck.Gram(X, ck.RBF(1.0)), cp.Variable(30)
    loss = cp.sum(ck.hinge(K @ c + features @ w, Y))
    problem = cp.Problem(cp.Minimize(loss + ck.kernel_quad(c, K) + 50 * cp.sum_squares(w)))
    expected = problem.solve(cp.CLARABEL)
    solution = ck.solve(problem, solver="NATIVE")
    assert solution.status == "optimal" and solution.c.shape == (30,) and ck.certify(problem)
    assert problem.objective.value == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("normed", [False, True])
def test_edge_factor_reproduces_a_laplacian(normed):
    graph = kneighbors_graph(X, 3, mode="distance")
    L = laplacian(sp.block_diag([graph + graph.T] * 2), normed=normed)
    B = compute_edge_factor(L)
    np.testing.assert_allclose((B.T @ B).toarray(), L.toarray(), atol=1e-11)
    assert compute_edge_factor(L - 1e-8 * sp.eye_array(60)) is None


def test_graph_penalty_needs_no_other_method(monkeypatch):
    choose = native.NativeSolver._choose_methods
    monkeypatch.setattr(native.NativeSolver, "_choose_methods", lambda self: [next(choose(self))])
    assert ck.solve(build_problem("laplacian_svm"), solver="NATIVE").status == "optimal"


@pytest.mark.parametrize(
    ("builder", "toolkit", "term"),
    [
        (families.declare_cox_model, families.FactorToolkit(), "log_sum_exp"),
        (families.declare_sparse_model, families.ArrayToolkit(), "its penalty is abs("),
    ],
)
def test_conic_model_names_its_term_and_has_one_copy_of_the_kernel(builder, toolkit, term):
    problem = builder(families.LibraryToolkit(), CASE)
    solution = ck.solve(problem)
    assert solution.status == "optimal" and term in solution.reason
    assert solution.value == pytest.approx(builder(toolkit, CASE).solve(cp.CLARABEL), rel=1e-6)
    assert parse_problem(problem).general.form.matrix.nnz < 1.5 * 30**2


def test_rows_transpose_and_sums_of_gram_matrices():
    first, second, c = ck.Gram(X, ck.RBF(1.0)), ck.Gram(X, ck.Linear()), cp.Variable(30)
    expected, K, c.value = rbf_kernel(X, gamma=1.0) + X @ X.T, sum([first, second]), Y
    np.testing.assert_allclose((K[3:9] @ c).value, expected[3:9] @ Y)
    np.testing.assert_allclose(K[Y > 0, :], expected[Y > 0])
    np.testing.assert_allclose(K.T @ Y, expected @ Y)
    for operation in (
        lambda: K[:3, :3],
        lambda: 2 * first + second,
        lambda: K + ck.Gram(-X, ck.RBF(1)),
    ):
        with pytest.raises(ck.InputError, match=r"ck\.Gram\("):
            operation()
