"""Published optima, and scikit-learn's where the data comes with it."""

import cvxpy as cp
import numpy as np
import pytest
from models import build_model, for_each_solver_form, load_cancer_sample, solve_to_optimality
from pytest import approx
from sklearn.svm import SVC

import cvxkernel as ck

HEART = "heart_scale", ck.RBF(1 / 13), 1.0
MCYCLE = "mcycle", ck.RBF(0.02), 0.01
make_power_hinge = ck.generalized_hinge.with_params


@for_each_solver_form
@pytest.mark.parametrize(
    ("name", "kernel", "lam", "loss", "bias", "value"),
    [
        (*HEART, ck.hinge, 0, 101.1335996),
        (*HEART, ck.hinge, 0.3, 101.6214664),
        (*HEART, ck.hinge, "free", 100.8772916),
        (*HEART, make_power_hinge(u=1.5), 0, 104.8303997),
        (*HEART, make_power_hinge(u=2), "free", 104.5092548),
        (*HEART, make_power_hinge(u=3), "free", 99.0935018),
        ("heart_scale", ck.Linear(), 1.0, ck.hinge, "free", 92.4733746),
        (*MCYCLE, ck.epsilon_insensitive.with_params(eps=10), 0, 1207.491172),
        (*MCYCLE, ck.generalized_insensitive.with_params(kappa=cp.square, eps=10), 0, 29970.79451),
        (*MCYCLE, ck.svr_loss.with_params(beta=lambda t: cp.exp(t / 20), eps=10), 0, 344.5941547),
        ("mcycle", ck.RBF(0.5), 1.0, ck.extended_loss.with_params(eps=60), 0, 22224.583),
    ],
)
def test_optimum_matches_the_published_value(
    load_published_dataset, solver_form, name, kernel, lam, loss, bias, value
):
    problem = build_model(*load_published_dataset(name), loss, kernel, lam, bias).problem
    assert solve_to_optimality(problem, solver_form).value == approx(value, rel=1e-6)


def test_svmguide1_matches_the_published_accuracy(load_published_dataset):
    solution = solve_to_optimality(
        build_model(*load_published_dataset("svmguide1"), kernel=ck.RBF(0.25)).problem
    )
    X, y = load_published_dataset("svmguide1-test")
    assert solution.value == approx(1061.5289674, rel=1e-6)
    assert np.sum(np.sign(solution.predict(X)) == y) == 2677


@for_each_solver_form
def test_breast_cancer_solution_matches_libsvm(solver_form):
    X, y = load_cancer_sample(200)
    reference, solution = (
        SVC(gamma=0.1, tol=1e-9).fit(X, y),
        solve_to_optimality(build_model(X, y).problem, solver_form),
    )
    assert solution.support.tolist() == sorted(reference.support_)
    assert -solution.P[reference.support_] == approx(reference.dual_coef_[0], abs=1e-3)
    assert solution.predict(X + 0.1) == approx(reference.decision_function(X + 0.1), abs=1e-4)
