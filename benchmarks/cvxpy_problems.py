"""Statuses and dual values on the real continuous DCP problems that cvxpy's own tests solve."""

import contextlib
import inspect
import io
import sys
import warnings
from collections import Counter
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest
from cvxpy.tests import solver_test_helpers

import cvxkernel as ck

TEST_FILES = ["test_atoms.py", "test_constant_atoms.py"]
HELPER_ARGUMENTS = {"socp_3": [(0,), (1,)], "sdp_1": [("min",), ("max",)]}
TOLERANCE = 1e-4  # relative to 1 + |value|: the reference is an unverified solve
solve_with_cvxpy = cp.Problem.solve
counts, seen = Counter(), set()


def is_in_scope(problem):
    leaves = [*problem.variables(), *problem.parameters(), *problem.constants()]
    is_real = not any(leaf.is_complex() for leaf in leaves)
    return is_real and not problem.is_mixed_integer() and problem.is_dcp()


def compare(problem, name):
    """Compare with the status and value that cvxpy has just left in the problem."""
    status = problem.status.removesuffix("_inaccurate")
    value = problem.value if np.isfinite(problem.value) else problem.solution.opt_val
    key = str(problem), status, f"{value:.2g}"
    if key in seen or status not in ("optimal", "infeasible", "unbounded"):
        return
    seen.add(key)
    copy = cp.Problem(problem.objective, problem.constraints)

    def is_close(other):
        return other == value or abs(other - value) <= TOLERANCE * (1 + abs(value))

    def check_status():
        solution = ck.solve(copy)
        is_right = solution.status == status and is_close(solution.value)
        return "" if is_right else f"{solution.status} at {solution.value}: {solution.reason}"

    def check_dual():
        dual = ck.dual(copy)
        solve_with_cvxpy(dual, solver=cp.CLARABEL)
        return "" if is_close(dual.value) else f"its dual is {dual.status} at {dual.value}"

    counts["problems"] += 1
    for label, check in [("right plain status", check_status), ("right dual value", check_dual)]:
        try:
            failure = check()
        except Exception as error:
            failure = repr(error)
        counts[label] += not failure
        if failure:
            summary = " ".join(str(problem).split())[:150]
            print(f"{name}: {summary}\n    {status} at {value}, but {failure}", file=sys.__stdout__)


def solve_and_compare(problem, *args, **kwargs):
    value = solve_with_cvxpy(problem, *args, **kwargs)
    if not (kwargs.get("gp") or kwargs.get("qcp")) and is_in_scope(problem):
        cp.Problem.solve = solve_with_cvxpy  # some atoms solve problems of their own
        try:
            compare(problem, inspect.stack(0)[1].function)
        finally:
            cp.Problem.solve = solve_and_compare
            problem.unpack(problem.solution)
    return value


def main():
    warnings.simplefilter("ignore")
    for name, build in inspect.getmembers(solver_test_helpers, inspect.isfunction):
        if build.__module__ == solver_test_helpers.__name__:
            for arguments in HELPER_ARGUMENTS.get(name, [()]):
                problem = build(*arguments).prob
                if is_in_scope(problem):
                    problem.solve(solver=cp.CLARABEL)
                    compare(problem, name)
    cp.Problem.solve = solve_and_compare
    directory = Path(solver_test_helpers.__file__).parent
    with contextlib.redirect_stdout(io.StringIO()):
        pytest.main(["-qs", "-p", "no:cacheprovider", *(str(directory / f) for f in TEST_FILES)])
    for name, count in counts.items():
        print(f"{count:5d} {name}")


if __name__ == "__main__":
    main()
