"""Each native method alone, with no other method after it, against hand-written cvxpy."""

from functools import cache

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from models import make_sine_dataset
from pytest import approx
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

import cvxkernel as ck
from cvxkernel.estimators import KernelClassifier, KernelRegressor
from cvxkernel.operators.cache_policy import CachePolicy
from cvxkernel.operators.support_cache import SupportCache
from cvxkernel.solvers.native import NativeSolver
from cvxkernel.solvers.newton import systems
from cvxkernel.solvers.newton.krylov import KrylovSolver
from cvxkernel.solvers.newton.proximal_point import ProximalPointMethod
from cvxkernel.solvers.smo.block import BlockSolver

pytestmark = pytest.mark.compiled
ROW_COUNT, GAMMA, LAM = 1500, 0.3, 0.5
X, Y, LABELS = make_sine_dataset(ROW_COUNT, 1)
COLUMNS = {
    "bias": np.ones((ROW_COUNT, 1)),
    "no bias": np.zeros((ROW_COUNT, 0)),
    "covariates": np.column_stack([np.ones(ROW_COUNT), np.cos(np.arange(ROW_COUNT))]),
}
LOSSES = {  # cvxkernel's loss, and the same in cvxpy's atoms
    "hinge": (lambda z: ck.hinge(z, LABELS), lambda z: cp.pos(1 - cp.multiply(LABELS, z))),
    "tube": (
        lambda z: ck.epsilon_insensitive(z, Y, eps=0.2),
        lambda z: cp.pos(cp.abs(z - Y) - 0.2),
    ),
    "squared": (lambda z: ck.squared(z, Y), lambda z: cp.square(z - Y) / 2),
    "logistic": (lambda z: ck.logistic(z, LABELS), lambda z: cp.logistic(-cp.multiply(LABELS, z))),
}
METHODS = {
    "working sets": NativeSolver.run_working_sets,
    "kernel Newton": NativeSolver.run_newton_in_kernel,
    "Krylov Newton": NativeSolver.run_newton_in_kernel,
    "feature Newton": lambda solver: solver.run_newton_in_features(solver.form.gram.factor),
    "low-rank Newton": NativeSolver.run_newton_if_low_rank,
}
MODELS = [
    ("hinge", "bias"),
    ("hinge", "no bias"),
    ("tube", "covariates"),
    ("squared", "bias"),
    ("logistic", "bias"),
]


def add_unpenalised_part(z, columns):
    Z = COLUMNS[columns]
    return z + Z @ cp.Variable(Z.shape[1]) if Z.size else z


@cache
def compute_features():
    eigenvalues, eigenvectors = np.linalg.eigh(rbf_kernel(X, gamma=GAMMA))
    is_kept = eigenvalues > 1e-13 * eigenvalues.max()
    return eigenvectors[:, is_kept] * np.sqrt(eigenvalues[is_kept])


@cache
def solve_reference(loss, columns):
    """The optimal value and the kernel's part of the rows, by Clarabel."""
    F = compute_features()
    w = cp.Variable(F.shape[1])
    cost = cp.sum(LOSSES[loss][1](add_unpenalised_part(F @ w, columns)))
    value = cp.Problem(cp.Minimize(cost + LAM / 2 * cp.sum_squares(w))).solve(solver=cp.CLARABEL)
    return value, F @ w.value


def solve_natively(loss, columns):
    gram, c = ck.Gram(X, ck.RBF(GAMMA)), cp.Variable(ROW_COUNT)
    cost = cp.sum(LOSSES[loss][0](add_unpenalised_part(gram @ c, columns)))
    problem = cp.Problem(cp.Minimize(cost + LAM / 2 * ck.kernel_quad(c, gram)))
    return ck.solve(problem, "NATIVE", tol=1e-7)


def use_only_method(monkeypatch, method):
    monkeypatch.setattr(
        NativeSolver, "_choose_methods", lambda solver: [lambda: METHODS[method](solver)]
    )
    if method == "kernel Newton":
        monkeypatch.setattr(systems, "_MAX_ALWAYS_DIRECT_SIZE", ROW_COUNT)
        monkeypatch.delattr(KrylovSolver, "solve")
    if method == "Krylov Newton":
        monkeypatch.setattr(CachePolicy, "max_factorized_rows", 0)


@pytest.mark.parametrize(("loss", "columns"), MODELS)
@pytest.mark.parametrize("method", METHODS)
def test_each_method_alone_matches_the_reference(monkeypatch, method, loss, columns):
    use_only_method(monkeypatch, method)
    solution = solve_natively(loss, columns)
    expected_value, expected_rows = solve_reference(loss, columns)
    assert (solution.status, solution.value) == ("optimal", approx(expected_value, rel=1e-6))
    assert rbf_kernel(X, gamma=GAMMA) @ solution.c == approx(expected_rows, abs=2e-2)


def test_an_svm_is_solved_without_newton(monkeypatch):
    monkeypatch.delattr(ProximalPointMethod, "advance")
    assert solve_natively("hinge", "bias").status == "optimal"


@pytest.mark.parametrize("method", ["working sets", "kernel Newton", "feature Newton"])
def test_no_fallback_hides_a_method_that_does_nothing(monkeypatch, method):
    use_only_method(monkeypatch, method)
    if method == "working sets":
        monkeypatch.setattr(BlockSolver, "solve", lambda _, iterate, *rest: iterate)
    else:
        monkeypatch.setattr(ProximalPointMethod, "advance", lambda newton: newton.iterate)
    assert solve_natively("hinge", "bias").status == "optimal_inaccurate"


@pytest.mark.parametrize("feature_count", [134, 135])
@pytest.mark.parametrize("memory", [2**21, 2**30])
def test_working_sets_match_libsvm_with_and_without_cached_rows(
    feature_count, memory, rng, monkeypatch
):
    monkeypatch.setattr(NativeSolver, "_choose_methods", lambda solver: [solver.run_working_sets])
    append_rows, counts = SupportCache._append_rows, []
    monkeypatch.setattr(
        SupportCache,
        "_append_rows",
        lambda *args: [counts.append(args[1].size), append_rows(*args)],
    )
    points, c = rng.normal(size=(700, feature_count)), cp.Variable(700)
    y, K = np.sign(points[:, 0]), ck.Gram(points, ck.RBF(0.01))
    cost = cp.sum(ck.hinge(K @ c + cp.Variable(), y)) + ck.kernel_quad(c, K) / 2
    solution = ck.solve(cp.Problem(cp.Minimize(cost)), solver="NATIVE", memory=memory)
    expected = SVC(gamma=0.01, tol=1e-8).fit(points, y).decision_function(points)
    assert solution.status == "optimal" and solution.z == approx(expected, abs=1e-3)
    assert bool(counts) == (feature_count == 135) and 8 * 700 * sum(counts) <= memory / 2


def test_an_ill_conditioned_quadratic_loss_is_factorized_once(rng, monkeypatch):
    factorize, sizes = systems.factorize_cholesky, []
    monkeypatch.setattr(
        systems, "factorize_cholesky", lambda build: [sizes.append(1), factorize(build)][1]
    )
    points, y = rng.normal(size=(2501, 6)), rng.normal(size=2501)
    model = KernelRegressor("squared", C=1e5, gamma=0.1, fit_intercept=False).fit(points, y)
    expected = KernelRidge(1e-5, kernel="rbf", gamma=0.1).fit(points, y).predict(points[:50])
    assert model.certificate_.ok and len(sizes) == 1
    assert model.predict(points[:50]) == approx(expected, abs=1e-4)


@pytest.mark.parametrize("row_count", [3999, 4000])
def test_a_mostly_zero_linear_model_matches_sklearn(row_count, rng):
    points = 1.0 * (rng.random((row_count, 100)) < 0.1)
    y = points @ rng.normal(size=100) + rng.normal(size=row_count) > 0
    model = KernelClassifier("logistic", "linear", tol=1e-10).fit(points, y)
    expected = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(points, y)
    assert sp.issparse(ck.Gram(points, ck.Linear()).features) == (row_count == 4000)
    assert model.certificate_.ok and model.coef_ == approx(expected.coef_, abs=1e-5)
    assert model.dual_coef_ @ points[model.support_] == approx(expected.coef_, abs=1e-4)
