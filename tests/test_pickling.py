"""A problem can be pickled whatever its loss is, and wherever that was defined."""

import pickle

import cvxpy as cp
import numpy as np
import pytest
from models import build_model, make_sine_dataset, solve_to_optimality
from pytest import approx

import cvxkernel as ck
from cvxkernel.losses.builtin import LOSSES

X, Y, LABELS = make_sine_dataset(12)
TARGETS = {"real": Y, "labels": LABELS, "counts": np.abs(Y), "bounds": np.c_[Y, Y + 1]}
FUNCTION_PARAMS = {"kappa": lambda t: t**2, "beta": lambda t: cp.square(t + 1)}
CASES = {
    name: loss.with_params(
        **{k: f for k, f in FUNCTION_PARAMS.items() if k in loss.parameter_names}
    )
    for name, loss in LOSSES.items()
} | {
    "lambda": ck.loss(lambda z, y: cp.abs(z - y) + cp.square(z)),
    "nested": ck.loss(targets="labels")(lambda z, y: 2 * ck.dwd(z, y)),
    "smoothed": ck.hinge.smooth(0.5),
    "huber parameter": ck.huber.with_params(delta=cp.Parameter(12, value=np.full(12, 0.3))),
    "expectile parameter": ck.expectile.with_params(tau=cp.Parameter(value=0.3)),
}


def copy_by_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("name", CASES)
def test_problem_is_pickled_before_and_after_a_solve(name):
    problem = build_model(X, TARGETS[CASES[name].targets], CASES[name], ck.RBF(3.0)).problem
    unsolved = copy_by_pickle(problem)
    expected = solve_to_optimality(problem).value
    assert [
        solve_to_optimality(copy).value for copy in (unsolved, copy_by_pickle(problem))
    ] == approx([expected] * 2)


def test_copy_follows_its_own_parameter():
    tau = cp.Parameter(value=0.3)
    problem, copied_tau = copy_by_pickle((build_model(X, Y, ck.expectile, tau=tau).problem, tau))
    copied_tau.value = 0.8
    assert solve_to_optimality(problem).value == approx(
        solve_to_optimality(build_model(X, Y, ck.expectile, tau=0.8).problem).value
    )


def test_conjugates_are_pickled():
    x, p = cp.Variable(2), cp.Variable(2)
    cost = ck.conjugate(cp.sum_squares(x) / 2, x, p) + cp.sum(ck.squared.conjugate(p, [2.0, 4.0]))
    problem = copy_by_pickle(cp.Problem(cp.Minimize(cost)))
    assert problem.solve(solver=cp.CLARABEL) == approx(-5)  # the minimum of |p|^2 + y'p
