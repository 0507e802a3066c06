"""`time_limit`, `max_iter` and Ctrl-C, on every solver that cvxpy installs."""

import subprocess
import sys

import cvxpy as cp
import numpy as np
import pytest
from models import CONIC_SOLVERS, build_model, make_sine_dataset
from pytest import approx

import cvxkernel as ck

SOLVERS = [*CONIC_SOLVERS, "SCS", "OSQP", "HIGHS", "SCIPY"]


def build_linear_program():
    rng, x = np.random.default_rng(0), cp.Variable(30)
    return cp.Problem(cp.Minimize(rng.normal(size=30) @ x), [rng.normal(size=(90, 30)) @ x <= 1])


def build_svm():
    X, _, labels = make_sine_dataset(60)
    return build_model(X, labels).problem


CASES = [(s, build_linear_program) for s in SOLVERS] + [(s, build_svm) for s in SOLVERS[:-1]]


@pytest.mark.parametrize(("solver", "build"), CASES)
@pytest.mark.parametrize("limit", [{"max_iter": 2}, {"max_iter": 0}, {"time_limit": 0}])
def test_limit_stops_the_solver(solver, build, limit):
    solution = ck.solve(build(), solver, **limit)
    assert solution.status == "user_limit" and "was reached" in solution.reason


@pytest.mark.parametrize(("solver", "build"), CASES)
def test_unreached_limit_does_not_change_the_solution(solver, build):
    unlimited = ck.solve(build(), solver)
    limited = ck.solve(build(), solver, max_iter=1e6, time_limit=1e3)
    assert unlimited.status == "optimal"
    assert (limited.status, limited.value, limited.iterations) == (
        unlimited.status,
        unlimited.value,
        unlimited.iterations,
    )


INTERRUPTED_SOLVE = """
import signal, sys, threading
import cvxpy as cp, numpy as np, cvxkernel as ck
from cvxpy.reductions.solvers.solving_chain import SolvingChain
from cvxkernel import _cvxpy_solvers

def interrupt_during(run):
    def run_and_interrupt(*args, **kwargs):
        print("run")
        target = threading.main_thread().ident
        threading.Timer(0.3, signal.pthread_kill, [target, signal.SIGINT]).start()
        return run(*args, **kwargs)
    return run_and_interrupt

signal.signal(signal.SIGINT, signal.default_int_handler)
SolvingChain.solve_via_data = interrupt_during(SolvingChain.solve_via_data)
_cvxpy_solvers._run_clarabel = interrupt_during(_cvxpy_solvers._run_clarabel)
rng, x = np.random.default_rng(0), cp.Variable(350)
problem = cp.Problem(cp.Minimize(rng.normal(size=350) @ x), [rng.normal(size=(1400, 350)) @ x <= 1])
try:
    ck.solve(problem, sys.argv[1], tol=1e-14)
except KeyboardInterrupt as interrupt:
    print(interrupt.solution.status, flush=True)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no pthread_kill")
@pytest.mark.parametrize("solver", SOLVERS)
def test_keyboard_interrupt_is_not_retried(solver):
    command = [sys.executable, "-c", INTERRUPTED_SOLVE, solver]
    lines = subprocess.check_output(command, text=True, timeout=120).splitlines()
    assert (lines.count("run"), lines[-1]) == (1, "user_limit")


def test_cvxpy_solve_keywords_are_handled():
    problem = build_linear_program()
    expected = problem.solve(solver="CLARABEL")
    keywords = {"ignore_dpp": True, "canon_backend": "SCIPY", "gp": False, "warm_start": True}
    assert problem.solve(method="cvxkernel", **keywords) == approx(expected)
    with pytest.raises(ck.CvxKernelError, match="gp= is not supported"):
        problem.solve(method="cvxkernel", gp=True)
