"""Input with two readings is refused, and input with one is read correctly."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from models import build_model, make_sine_dataset, solve_to_optimality
from pytest import approx
from sklearn.metrics.pairwise import rbf_kernel

import cvxkernel as ck
from cvxkernel.estimators import KernelClassifier

X, Y, LABELS = make_sine_dataset(30)
K = rbf_kernel(X)


@pytest.mark.parametrize("rank", [None, 5])
def test_changed_kernel_function_is_detected(rank):
    gamma = 0.1

    def kernel(A, B):
        return rbf_kernel(A, B, gamma=gamma)

    used, unused = (
        solve_to_optimality(build_model(ck.Gram(X, kernel, rank), LABELS).problem) for _ in range(2)
    )
    classifier = KernelClassifier(kernel=kernel, rank=rank).fit(X, np.arange(30) % 3)
    expected, gamma = used.predict(X), 0.11
    for model in used, unused, classifier:
        for points in X, X[:1]:
            with pytest.raises(ck.CvxKernelError, match="kernel function has changed"):
                model.predict(points)
    gamma = 0.1
    assert unused.predict(X) == approx(expected)


def test_integer_that_is_a_name_and_another_position_is_refused():
    frame, kernel = pd.DataFrame(X, columns=[1, 2, 3]), ck.RBF(columns=[1])
    with pytest.raises(ck.CvxKernelError, match="ambiguous"):
        ck.Gram(frame, kernel)
    with pytest.raises(ck.CvxKernelError, match="ambiguous"):
        KernelClassifier(kernel=kernel).fit(frame, LABELS)


@pytest.mark.parametrize(("names", "column"), [([0, 1, 2], 1), ([7, 8, 9], 1), ([7, 8, 9], 8)])
def test_integer_with_one_reading_selects_that_column(names, column):
    gram = ck.Gram(pd.DataFrame(X, columns=names), ck.RBF(columns=[column]))
    assert np.array(gram) == approx(rbf_kernel(X[:, [1]]))


def test_kernel_call_aligns_columns_by_name():
    frame = pd.DataFrame(X, columns=["u", "v", "w"])
    assert ck.RBF(1 / 3)(frame, frame[["w", "u", "v"]]) == approx(K)


@pytest.mark.parametrize("factor", [2.0, -0.5, np.linspace(1, 2, 30)[:, None]])
def test_scaled_copy_of_the_kernel_needs_an_expression(factor):
    c = cp.Variable(30)
    cost = cp.sum_squares((factor * K) @ c - Y) + cp.quad_form(c, K)
    solution = ck.solve(cp.Problem(cp.Minimize(cost)))
    with pytest.raises(ck.CvxKernelError, match="Pass expr="):
        solution.predict(K)
    assert solution.predict(K, expr=2 * (K @ c)) == approx(2 * K @ c.value)


def test_linear_model_with_a_quadratic_penalty_still_predicts():
    w = cp.Variable(3)
    cost = cp.sum_squares(X @ w - Y) + cp.quad_form(w, K[:3, :3])
    expected = X @ np.linalg.solve(X.T @ X + K[:3, :3], X.T @ Y)
    assert ck.solve(cp.Problem(cp.Minimize(cost))).predict(X) == approx(expected, abs=1e-5)
