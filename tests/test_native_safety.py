"""The native solver ends safely: on diverged iterates, at its limits, and in a container."""

import _thread
import os
import subprocess
import sys
import time

import cvxpy as cp
import highspy
import numpy as np
import pytest
import threadpoolctl
from large_models import find_false_claim, make_large_case
from models import build_model, make_sine_dataset
from pytest import approx
from sklearn.svm import SVC

import cvxkernel as ck
from cvxkernel import _memory, _threads
from cvxkernel._arrays import require_memory
from cvxkernel.functions.plq import PLQ
from cvxkernel.solvers.dual_hessian import DualHessian
from cvxkernel.solvers.native import NativeSolver
from cvxkernel.solvers.smo import pair_updates, selection
from cvxkernel.solvers.smo.block import BlockSolver, build_piece_table

X, Y, LABELS = make_sine_dataset(600, 2)


@pytest.mark.compiled
@pytest.mark.parametrize("seed", range(24))
def test_large_random_models_get_no_false_claim(seed):
    case = make_large_case(seed, (501, 700))
    solution = ck.solve(case.problem)
    assert find_false_claim(case, solution) is None
    assert solution.status == ("optimal" if case.is_feasible else "infeasible")


@pytest.mark.compiled
@pytest.mark.parametrize("seed", [0, 3, 5])
def test_the_oracle_rejects_a_loose_solution(seed):
    case = make_large_case(seed, (501, 700))
    assert find_false_claim(case, ck.solve(case.problem, tol=1e-1)) is not None


@pytest.mark.compiled
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e35, -1e300])
@pytest.mark.parametrize("name", ["p", "z", "Q"])
def test_compiled_loops_end_on_diverged_iterates(rng, name, value):
    size, rows = 40, np.arange(40)
    table = build_piece_table(PLQ.from_interval(0.0, np.full(size, np.inf)).transposed, size)
    arrays = {"p": -rng.random(size), "z": rng.normal(size=size), "Q": np.eye(size)}
    arrays[name][::3] = value
    with np.errstate(over="ignore"):
        p, z, Q = arrays["p"], arrays["z"], arrays["Q"].astype(np.float32)
    kkt_violations, counts = np.zeros((3, size)), np.zeros(selection.BIN_COUNT, np.int32)
    gap = pair_updates.compute_kkt_violations(
        table, rows, p, z, np.zeros((size, 0)), np.zeros(0), 1.0, kkt_violations
    )[0]
    assert np.isfinite(gap) == (name == "Q")
    assert (
        0
        < selection.shrink_active_set(rows.copy(), kkt_violations.copy(), 0.3, 0.0, counts)[0]
        <= size
    )
    new_member_count = selection.select_working_set(
        rows, kkt_violations, 10, 1.0, 0, rows[:0], np.zeros(size, bool), np.zeros(size, np.intp),
        np.zeros((3, size), np.int16), counts,
    )[0]  # fmt: skip
    assert new_member_count <= 10
    capacity = pair_updates.MAX_DIRECTION_SIZE + 1
    step_count = pair_updates.run_pair_updates(
        Q, table, rows, p, z, 1.0, 0.0, 500,
        np.zeros((5, size), np.float32), np.zeros(capacity, np.intp), np.zeros((3, capacity)),
    )[0]  # fmt: skip
    assert step_count <= 500


@pytest.mark.compiled
def test_newton_takes_over_from_diverged_working_sets(monkeypatch):
    monkeypatch.setattr(
        BlockSolver, "solve", lambda _, state, *rest: state._replace(u=state.u * np.nan)
    )
    solution = ck.solve(build_model(X, LABELS, kernel=ck.RBF(0.5)).problem, "NATIVE")
    expected = SVC(gamma=0.5, tol=1e-8).fit(X, LABELS).decision_function(X)
    assert (solution.status, solution.predict(X)) == ("optimal", approx(expected, abs=1e-3))


@pytest.mark.compiled
@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="long double is float64 here")
@pytest.mark.parametrize("method", ["low rank alone", "working sets first"])
def test_a_monotone_fit_matches_clarabel(rng, monkeypatch, method):
    if method == "low rank alone":
        monkeypatch.delattr(NativeSolver, "run_newton_in_kernel")
    else:  # float32 then diverges on the differences of neighbouring rows
        monkeypatch.setattr(DualHessian, "has_cancellation", False)
    t = np.sort(rng.uniform(-2, 2, 600))
    y = np.sin(2 * t) + rng.uniform(-0.1, 0.1, 600)
    gram, c = ck.Gram(t, ck.RBF(1)), cp.Variable(600)
    f = gram @ c + cp.Variable()
    objective = cp.sum(ck.squared(f, y)) + ck.kernel_quad(c, gram) / 2
    solution = ck.solve(cp.Problem(cp.Minimize(objective), [cp.diff(f) >= 0]), "NATIVE")
    eigenvalues, eigenvectors = np.linalg.eigh(np.exp(-((t[:, None] - t) ** 2)))
    F, w = eigenvectors[:, -22:] * np.sqrt(eigenvalues[-22:]), cp.Variable(22)
    cost = (cp.sum_squares(F @ w + cp.Variable() - y) + cp.sum_squares(w)) / 2
    slopes = np.diff(F, axis=0) / np.diff(t)[:, None]
    expected = cp.Problem(cp.Minimize(cost), [slopes @ w >= 0]).solve(solver=cp.CLARABEL)
    assert (solution.status, solution.value) == ("optimal", approx(expected, rel=1e-5))


def make_infeasible_problem():
    points, w = np.random.default_rng(0).normal(size=(900, 100)), cp.Variable(100)
    return cp.Problem(cp.Minimize(cp.sum_squares(w)), [points @ w >= 1])


def test_the_time_limit_covers_the_feasibility_program():
    assert ck.solve(make_infeasible_problem(), "NATIVE", time_limit=0).status == "user_limit"
    assert ck.solve(make_infeasible_problem(), "NATIVE", time_limit=1e4).status == "infeasible"


def test_keyboard_interrupt_cancels_the_feasibility_program(monkeypatch):
    run, statuses = highspy.Highs.run, []

    def interrupt_and_run(solver):
        time.sleep(0.1)  # until the main thread has started to wait
        _thread.interrupt_main()
        time.sleep(0.5)  # the main thread polls for the signal
        run(solver)
        statuses.append(solver.getModelStatus())

    monkeypatch.setattr(highspy.Highs, "run", interrupt_and_run)
    with pytest.raises(KeyboardInterrupt) as raised:
        ck.solve(make_infeasible_problem(), "NATIVE")
    assert raised.value.solution.status == "user_limit"
    assert statuses == [highspy.HighsModelStatus.kInterrupt]


CACHE_SCRIPT = """
import pathlib, shutil, sys
from cvxkernel._compiled import compile_loop

def increment(x):
    return x + 1

def count_cache_hits(function):
    assert function(1) == 2
    return len(function.stats.cache_hits)

directory = pathlib.Path(sys.argv[1])
assert [count_cache_hits(compile_loop(increment)) for _ in range(2)] == [0, 1]
for pattern in ("*.nbi", "*.nbc"):
    for corrupt in (lambda b: b"", lambda b: b[:40], lambda b: b[:99] + bytes(900) + b[999:]):
        for path in directory.rglob(pattern):
            path.write_bytes(corrupt(path.read_bytes()))
        assert [count_cache_hits(compile_loop(increment)) for _ in range(2)] == [0, 1]
function = compile_loop(increment)
shutil.rmtree(directory)
directory.write_text("a file, in which no cache can be written")
assert count_cache_hits(function) == 0
"""


def test_a_corrupt_or_unwritable_cache_is_a_cache_miss(tmp_path):
    (script := tmp_path / "script.py").write_text(CACHE_SCRIPT)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, script, tmp_path / "cache"], env=environment, check=True)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/job",
            {
                "pod/job/memory.max": "max",
                "pod/job/memory.current": "1",
                "pod/memory.max": "9000",
                "pod/memory.current": "5000",
                "pod/memory.stat": "anon 4000\ninactive_file 1000\n",
            },
        ),
        (
            "4:memory:/docker/not_mounted\n1:cpu:/",
            {"memory/memory.limit_in_bytes": "7000", "memory/memory.usage_in_bytes": "2000"},
        ),
    ],
)
def test_a_container_limits_the_available_memory(tmp_path, monkeypatch, membership, files):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(_memory, "_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(_memory, "_CGROUP_ROOT", tmp_path)
    assert _memory.get_available_memory() == 5000
    assert _memory.limit_cache_size(2**30, 2**29) == 2500
    with pytest.raises(ck.CvxKernelError, match="available"):
        require_memory(2**28, "The job", "")


@pytest.mark.parametrize(("cpu_count", "variable", "expected"), [(3, "", 3), (8, "2", 2)])
def test_thread_limits_hold_without_a_visible_blas(monkeypatch, cpu_count, variable, expected):
    controller = threadpoolctl.ThreadpoolController().select(user_api="none")
    monkeypatch.setattr(threadpoolctl.ThreadpoolController, "select", lambda *_, **__: controller)
    monkeypatch.setattr(_threads, "_get_cpu_count", lambda process: cpu_count)
    for name in _threads._THREAD_VARIABLES:
        monkeypatch.setenv(name, variable)
    budget = _threads._ThreadBudget()
    budget.acquire()
    assert budget.max_thread_count == expected
    budget.release()


@pytest.mark.compiled
@pytest.mark.parametrize("dimension", [1, 2])
def test_tube_that_float64_cannot_meet_stops_early_and_says_so(dimension, rng):
    X = rng.uniform(0, 2, (520, dimension))
    y = np.sin(3 * X.sum(axis=1)) + 0.2 * rng.normal(size=len(X))
    K, c = ck.Gram(X, ck.RBF(5.0)), cp.Variable(len(X))
    tube = cp.sum(ck.extended_loss(K @ c + cp.Variable(), y, eps=0.1))
    solution = ck.solve(cp.Problem(cp.Minimize(tube + ck.kernel_quad(c, K) / 2)))
    assert (solution.solver, solution.status) == ("NATIVE", "optimal_inaccurate")
    assert "violates the constraints" in solution.reason and solution.iterations < 300
