"""Large numbers in one part of a problem neither loosen nor prevent the verdict on the rest."""

import cvxpy as cp
import numpy as np
import pytest
from pytest import approx

import cvxkernel as ck
from cvxkernel import _cvxpy_solvers


def build_problem(cost, *constraints):
    return cp.Problem(cp.Minimize(cost), list(constraints))


def test_forbidden_assignments_do_not_certify_twice_the_optimum():
    identity, shift = np.eye(6), np.roll(np.eye(6), 1, axis=1)
    cost, X = (
        np.where(identity + shift > 0, identity + 2 * shift, 1e9),
        cp.Variable((6, 6), nonneg=True),
    )
    problem = build_problem(cp.sum(cp.multiply(cost, X)), X.sum(axis=0) == 1, X.sum(axis=1) == 1)
    assert not ck.certify(problem, values={X: shift}).ok


@pytest.mark.parametrize("offset", [0.0, 1e7])
def test_translation_does_not_excuse_a_violation(offset):
    start, end = cp.Variable(), cp.Variable()
    problem = build_problem(cp.abs(start - offset), end >= start + 1, end >= offset - 1e7)
    assert not ck.certify(problem, values={start: offset, end: offset}).ok
    assert ck.certify(problem, values={start: offset, end: offset + 1}).ok


def test_large_entry_does_not_excuse_a_violation_in_another_entry():
    x, S = cp.Variable(2), cp.Variable((2, 2), symmetric=True)
    problem = build_problem(cp.square(x[0] - 1e12), x[1] >= 1, x[0] >= 0)
    assert not ck.certify(problem, values={x: [1e12, 0]}).ok
    problem = build_problem(cp.abs(S[0, 0] - 1e7), S >> 0)
    assert not ck.certify(problem, values={S: np.diag([1e7, -1])}).ok


def test_outliers_do_not_certify_a_wrong_fit(rng):
    A, x = rng.normal(size=(40, 3)), cp.Variable(3)
    b = A @ [1, 2, 3] + 0.1 * rng.normal(size=40)
    b[:2] = 1e9, -1e9
    assert not ck.certify(build_problem(cp.norm1(A @ x - b)), values={x: np.zeros(3)}).ok
    A[0] = 1e9
    median = build_problem(cp.sum(cp.norm(A - x[None, :], axis=1)))
    assert not ck.certify(median, values={x: np.full(3, 3.0)}).ok


def test_inactive_bounds_do_not_certify_a_wrong_fit_of_small_targets(rng):
    A, x = rng.normal(size=(30, 3)), cp.Variable(3)
    cost = cp.sum_squares(A @ x - 1e-6 * (A.sum(axis=1) + rng.normal(size=30)))
    assert not ck.certify(build_problem(cost, x <= 1, x >= -1), values={x: np.zeros(3)}).ok


@pytest.mark.parametrize("offset", [0.0, 1e7])
def test_translation_does_not_raise_the_scale_of_an_underdetermined_problem(offset):
    x = cp.Variable(2)
    t = 1e7 * x - offset
    problem = build_problem(cp.square(t[0]) + 2e7 * x[0], t[0] + t[1] >= 0)
    assert ck.certify(problem, values={x: (offset + np.array([-1, 1e7])) / 1e7}).ok
    assert not ck.certify(problem, values={x: (offset + np.array([0, 1e7])) / 1e7}).ok


def test_partial_values_with_rounding_error_are_completed():
    x, y = cp.Variable(3), cp.Variable()
    problem = build_problem(cp.abs(y - x[0]), cp.sum(x) == 1, x[0] >= 0.25, y <= 0)
    assert ck.certify(problem, values={x: [0.25, 0.65, 0.1]}).ok


def test_decaying_trajectory_matches_the_riccati_equation():
    x, u = cp.Variable(401), cp.Variable(400)
    cost = cp.sum_squares(x) + cp.sum_squares(u)
    solution = ck.solve(build_problem(cost, x[1:] == 0.9 * x[:-1] + u, x[0] == 1))
    assert solution.status == "optimal"
    assert solution.value == approx((0.81 + np.sqrt(0.81**2 + 4)) / 2, rel=1e-8)


def test_loose_bounds_and_large_costs_leave_a_linear_program_optimal():
    x = cp.Variable(2)
    for problem in (
        build_problem(x[0] + 2 * x[1], cp.sum(x) >= 1, x >= 0, x <= 1e9),
        build_problem(np.array([1e8, 1]) @ x, x >= [0, 1]),
    ):
        solution = ck.solve(problem)
        assert (solution.status, solution.value) == ("optimal", approx(1, rel=1e-8))


def test_a_panic_in_clarabel_is_a_solver_error(monkeypatch):
    def raise_panic(work):
        raise type("PanicException", (BaseException,), {})("Eigval error")

    monkeypatch.setattr(_cvxpy_solvers, "_run_interruptibly", raise_panic)
    with pytest.raises(ck.SolverError, match="CLARABEL reported solver_error"):
        ck.solve(build_problem(cp.norm(cp.Variable(2) - 1)))
