"""The native solver at sizes that use working sets and iterative steps, and its termination."""

import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from models import build_model, make_sine_dataset, solve_to_optimality
from pytest import approx
from random_models import LOSSES, is_wrongly_optimal, make_random_case, solve_with_clarabel
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC, SVR
from threadpoolctl import threadpool_info, threadpool_limits

import cvxkernel as ck
from cvxkernel._threads import use_serial_blas
from cvxkernel.solvers.monitor import Monitor

pytestmark = pytest.mark.compiled
X, Y, LABELS = make_sine_dataset(1500, 4)
K = rbf_kernel(X, gamma=0.5)
GRAM = ck.Gram(X, ck.RBF(0.5))


@pytest.mark.parametrize("seed", range(60))
def test_random_models_match_clarabel(seed):
    case = make_random_case(seed)
    solution = ck.solve(case.problem)
    with warnings.catch_warnings(action="ignore"):
        assert not is_wrongly_optimal(case, solution, solve_with_clarabel(case))
    assert solution.status == "optimal" or "float64 cannot decide" in solution.reason


@pytest.mark.parametrize("bias", ["free", 0])
@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_meets_its_optimality_conditions(name, bias):
    targets, loss, reference_loss = LOSSES[name]
    y = {"labels": LABELS, "real": Y, "counts": np.ceil(np.exp(Y))}[targets]
    solution = solve_to_optimality(build_model(GRAM, y, loss, bias=bias, s=1.0).problem)
    z, P = K @ solution.c + solution.b, solution.P
    assert K @ (solution.c + P) == approx(0, abs=2e-3)
    values = reference_loss(cp.Constant(z), y, 1.0).value
    for step in (-1, -1e-2, 1e-2, 1):
        assert np.all(
            reference_loss(cp.Constant(z + step), y, 1.0).value >= values + step * P - 1e-5
        )


@pytest.mark.parametrize("memory", [2**30, 2**19])
@pytest.mark.parametrize("kind", ["dense", "sparse", "precomputed", "callable"])
def test_each_kernel_input_matches_sklearn_at_each_cache_size(kind, memory):
    points = sp.hstack([X, sp.csr_array((1500, 30))], format="csr") if kind == "sparse" else X
    kernel = (lambda A, B: rbf_kernel(A, B, gamma=0.5)) if kind == "callable" else ck.RBF(0.5)
    gram = ck.Gram.from_matrix(K) if kind == "precomputed" else ck.Gram(points, kernel)
    weights = np.arange(1500) % 3 + 0.5
    solution = solve_to_optimality(
        build_model(gram, LABELS, weights=weights).problem, memory=memory
    )
    expected = SVC(gamma=0.5, tol=1e-8).fit(X, LABELS, weights).decision_function(X)
    assert solution.predict(K if kind == "precomputed" else points) == approx(expected, abs=1e-3)


def test_regression_matches_sklearn():
    tube = solve_to_optimality(build_model(GRAM, Y, ck.epsilon_insensitive, lam=0.1).problem)
    assert tube.predict(X) == approx(SVR(gamma=0.5, C=10, tol=1e-8).fit(X, Y).predict(X), abs=1e-3)
    ridge = solve_to_optimality(build_model(GRAM, Y, ck.squared, bias=0).problem, memory=2**21)
    assert ridge.predict(X) == approx(
        KernelRidge(kernel="rbf", gamma=0.5).fit(X, Y).predict(X), abs=1e-3
    )


def test_pairwise_ranking_reports_its_true_objective(rng):
    c, (first, second) = cp.Variable(1500), rng.integers(0, 1500, (2, 4000))
    signs, z = np.where(Y[first] > Y[second], 1, -1), GRAM @ c
    cost = cp.sum(ck.hinge(z[first] - z[second], signs)) + ck.kernel_quad(c, GRAM) / 2
    solution = solve_to_optimality(cp.Problem(cp.Minimize(cost)))
    f = K @ solution.c
    assert solution.value == approx(
        np.maximum(1 - signs * (f[first] - f[second]), 0).sum() + solution.c @ f / 2
    )


def test_monotone_fit_recovers_unpenalised_coefficients(rng):
    t, c, beta = np.sort(rng.random(900)), cp.Variable(900), cp.Variable(3)
    gram = ck.Gram(t, ck.Matern(0.2, 1.5))
    fit = cp.sum(
        ck.absolute(gram @ c + X[:900, :3] @ beta, np.sin(3 * t) + X[:900, 0] + Y[::-1][:900] / 9)
    )
    solution = solve_to_optimality(
        cp.Problem(cp.Minimize(fit + ck.kernel_quad(c, gram)), [cp.diff((gram @ c)[::10]) >= 0])
    )
    assert np.diff(solution.predict(t[::10], gram @ c)).min() > -1e-7
    assert beta.value == approx([1, 0, 0], abs=0.05)


@pytest.mark.parametrize("loss", [ck.hinge, ck.logistic])
def test_low_rank_kernel_with_many_rows_is_certified(loss):
    points, _, labels = make_sine_dataset(30_000, 4)
    for gram in (ck.Gram(points, ck.Linear()), ck.Gram(points, ck.RBF(0.2), rank=40)):
        solution = solve_to_optimality(build_model(gram, labels, loss).problem)
        assert solution.predict(points) == approx(solution.z, abs=1e-6)


def test_wide_sparse_linear_kernel_matches_sklearn(rng):
    points = sp.random_array((700, 3000), density=0.01, random_state=rng, format="csr")
    solution = solve_to_optimality(build_model(points, LABELS[:700], kernel=ck.Linear()).problem)
    expected = SVC(kernel="linear", tol=1e-8).fit(points.toarray(), LABELS[:700])
    assert solution.predict(points) == approx(
        expected.decision_function(points.toarray()), abs=1e-3
    )


def test_warm_started_path_matches_cold_solves():
    lam = cp.Parameter(pos=True)
    problem, values = build_model(X[:300], LABELS[:300], lam=lam).problem, [1.0, 0.9, 0.8]
    path = ck.path(problem, lam, values)
    cold = [
        solve_to_optimality(build_model(X[:300], LABELS[:300], lam=value).problem)
        for value in values
    ]
    assert [s.value for s in path] == approx([s.value for s in cold], rel=1e-8)
    assert path[0].predict(X) == approx(cold[0].predict(X), abs=1e-4)
    assert solve_to_optimality(problem, warm_start=path[-1]).iterations < cold[-1].iterations / 2


@pytest.mark.parametrize("loss", [ck.hinge, ck.generalized_hinge])
def test_incremental_products_stay_accurate_along_a_path(loss):
    C, c, b = cp.Parameter(pos=True), cp.Variable(1500), cp.Variable()
    cost = C * cp.sum(loss(GRAM @ c + b, LABELS)) + ck.kernel_quad(c, GRAM)
    values = np.geomspace(1e-3, 10, 12)
    for solution in ck.path(cp.Problem(cp.Minimize(cost)), C, [*values, *values[::-3]]):
        assert solution.status == "optimal"
        assert solution.z == approx(K @ solution.c + solution.b, abs=1e-11)


@pytest.mark.parametrize("limit", [{"max_iter": 2}, {"time_limit": 0}])
@pytest.mark.parametrize("loss", [ck.hinge, ck.logistic])
def test_limit_returns_a_point_with_valid_bounds(loss, limit):
    problem = build_model(GRAM, LABELS, loss).problem
    optimal, solution = solve_to_optimality(problem), ck.solve(problem, **limit)
    assert (solution.status, problem.status) == ("user_limit", "user_limit")
    assert (
        solution.certificate.dual
        < optimal.value
        < solution.value
        == approx(problem.objective.value)
    )


def test_keyboard_interrupt_propagates_with_the_best_point(monkeypatch):
    def step(monitor):
        monitor.iterations += 1
        if monitor.iterations == 4:
            raise KeyboardInterrupt

    problem = build_model(GRAM, LABELS).problem
    monkeypatch.setattr(Monitor, "begin_iteration", step)
    with pytest.raises(KeyboardInterrupt) as raised:
        ck.solve(problem)
    assert problem.status == "user_limit"
    assert raised.value.solution.value == approx(problem.objective.value)
    assert raised.value.solution.certificate.dual > 0


def test_unbounded_model_is_detected():
    c, rho = cp.Variable(1500), cp.Variable()
    cost = cp.sum(cp.pos(rho - GRAM @ c)) - 2000 * rho + ck.kernel_quad(c, GRAM)
    assert ck.solve(cp.Problem(cp.Minimize(cost))).status == "unbounded"


def test_progress_is_printed_only_on_request(capsys):
    problem = build_model(GRAM, LABELS).problem
    solve_to_optimality(problem)
    assert capsys.readouterr().out == ""
    solve_to_optimality(problem, verbose=True)
    assert "gap" in capsys.readouterr().out


def test_conic_solve_exceeding_memory_is_refused():
    problem = build_model(np.arange(200_000.0), np.ones(200_000), ck.absolute).problem
    for solve_problem in (
        lambda: ck.solve(problem, "CLARABEL"),
        lambda: problem.solve(solver="CLARABEL"),
    ):
        with pytest.raises(MemoryError, match=r"NATIVE.*rank="):
            solve_problem()


def test_concurrent_solves_match_serial_solves():
    def compute_optimal_value(k):
        rows = slice(1500 if k % 2 else 80)
        problem = build_model(X[rows], LABELS[rows], lam=1 + k).problem
        return solve_to_optimality(problem, ["CLARABEL" if k % 4 == 0 else "NATIVE"]).value

    expected, before = (
        [compute_optimal_value(k) for k in range(8)],
        [pool["num_threads"] for pool in threadpool_info()],
    )
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(compute_optimal_value, range(8))) == approx(expected, rel=1e-8)
    assert [pool["num_threads"] for pool in threadpool_info()] == before


def get_blas_thread_counts():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def test_blas_thread_count_is_restored_by_the_last_thread():
    before = get_blas_thread_counts()
    with use_serial_blas():  # this thread must not remain the owner of the limit
        pass
    with ThreadPoolExecutor(1) as pool, ExitStack() as worker_stack:

        def call_in_worker(call, *arguments):
            return pool.submit(call, *arguments).result()

        call_in_worker(worker_stack.enter_context, use_serial_blas())
        assert set(call_in_worker(get_blas_thread_counts)) <= {1}
        with use_serial_blas():
            call_in_worker(worker_stack.close)
            assert set(get_blas_thread_counts()) <= {1}
        assert get_blas_thread_counts() == call_in_worker(get_blas_thread_counts) == before


def test_a_thread_limit_is_respected():
    thread_ids = set()

    def kernel(A, B):
        thread_ids.add(threading.get_ident())
        return rbf_kernel(A, B)

    with threadpool_limits(1):
        solve_to_optimality(build_model(X, LABELS, kernel=kernel).problem)
    assert thread_ids == {threading.get_ident()}


def test_small_model_imports_no_numba_or_optional_dependency():
    script = """
import sys, cvxpy as cp, numpy as np
x = cp.Variable(2)
def compiled():
    problem = cp.Problem(cp.Minimize(cp.norm(x) + cp.sum_squares(x - 1)))
    return problem.get_problem_data("CLARABEL")[0]["A"]
before = compiled()
import cvxkernel as ck
assert (compiled() != before).nnz == 0
K, c = ck.Gram(np.arange(300.0), ck.RBF()), cp.Variable(300)
cost = cp.sum(ck.absolute(K @ c, np.ones(300))) + ck.kernel_quad(c, K)
ck.solve(cp.Problem(cp.Minimize(cost))).predict([1.0])
assert not {"numba", "sklearn", "matplotlib", "sympy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_loops_compile_where_no_cache_can_be_written():
    script = (
        "from cvxkernel._compiled import compile_loop; assert compile_loop(lambda x: x + 1)(1) == 2"
    )
    subprocess.run([sys.executable, "-c", script], check=True)  # code from -c has nowhere to cache


def test_oversized_loss_is_refused_and_its_cvxpy_expression_is_solved():
    def build_nested_loss(z, y):
        value = cp.abs(z - y)
        for _ in range(20):
            value = cp.logistic(value) / 2
        return value

    with pytest.raises(ck.CvxKernelError, match="16 atoms"):
        build_model(X[:9], Y[:9], ck.loss(build_nested_loss))
    assert ck.solve(build_model(X[:9], Y[:9], build_nested_loss).problem).solver == "CLARABEL"


def test_deep_nesting_is_refused():
    deep = cp.Variable()
    for _ in range(400):
        deep = cp.maximum(deep, 0)
    with pytest.raises(ck.CvxKernelError, match="nested too deeply"):
        ck.solve(cp.Problem(cp.Minimize(deep)))


@pytest.mark.parametrize("rows", [40, 700])
@pytest.mark.parametrize("loss", [ck.absolute, ck.epsilon_insensitive, ck.squared, ck.huber])
def test_target_offset_only_shifts_the_bias(loss, rows):
    unshifted, shifted = (
        solve_to_optimality(build_model(X[:rows], Y[:rows] + k, loss).problem, tol=1e-7)
        for k in (0, 1e5)
    )
    assert shifted.predict(X) - 1e5 == approx(unshifted.predict(X), abs=2e-3)
