"""Kernels against scikit-learn's, and each fast path against a slow reference."""

import math
import tracemalloc
from fractions import Fraction

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from models import build_model, make_sine_dataset, solve_to_optimality
from pytest import approx
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics import pairwise

import cvxkernel as ck

X, Y, _ = make_sine_dataset(30, 4)


@pytest.mark.parametrize("points", [X, sp.csr_array(X)], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (ck.RBF(0.3), pairwise.rbf_kernel(X, gamma=0.3)),
        (ck.Laplacian(0.3), pairwise.laplacian_kernel(X, gamma=0.3)),
        (ck.Linear(), X @ X.T),
        (ck.Polynomial(4, 0.2, 1.5), pairwise.polynomial_kernel(X, degree=4, gamma=0.2, coef0=1.5)),
        (ck.Polynomial(3, 0.2, 0), pairwise.polynomial_kernel(X, degree=3, gamma=0.2, coef0=0)),
        (ck.Polynomial(7, 0.1, 1), pairwise.polynomial_kernel(X, degree=7, gamma=0.1, coef0=1)),
        *((ck.Matern(1.3, nu), Matern(1.3, nu=nu)(X)) for nu in (0.5, 1.5, 2.5, 0.8, np.inf)),
        (
            2 * ck.RBF(0.3, columns=[0]) * ck.Linear() + 1,
            2 * pairwise.rbf_kernel(X[:, :1], gamma=0.3) * (X @ X.T) + 1,
        ),
    ],
)
def test_gram_matrix_matches_sklearn(kernel, expected, points):
    gram = ck.Gram(points, kernel)
    assert np.asarray(gram) == approx(expected, abs=1e-10)
    assert approx(expected @ Y, abs=1e-8) == gram.factor.F @ (gram.factor.F.T @ Y)


@pytest.mark.parametrize("density", [1.0, 0.1])
@pytest.mark.parametrize("outputs", [(), (3,)])
@pytest.mark.compiled
def test_compiled_rbf_product_matches_sklearn(density, outputs, rng):
    points = rng.normal(size=(1900, 30)) * (rng.random((1900, 30)) < density)
    c = rng.normal(size=(1900, *outputs))
    c[:100] = 0
    expected = pairwise.rbf_kernel(points, gamma=0.05) @ c
    assert ck.Gram(points, ck.RBF(0.05)) @ c == approx(expected, abs=1e-11)


def test_small_product_is_accurate_under_cancellation(rng):
    K = pairwise.rbf_kernel(X, gamma=1e-3)
    K = (K + K.T) / 2
    c = np.linalg.solve(K, Y)
    exact = [
        float(sum(Fraction(k) * Fraction(x) for k, x in zip(row, c, strict=True))) for row in K
    ]
    assert np.abs(ck.Gram.from_matrix(K) @ c - exact).max() < 1e-4 * np.abs(K @ c - exact).max()


def test_a_low_rank_kernel_approaches_the_true_one():
    points = make_sine_dataset(600, 2)[0]
    exact = pairwise.rbf_kernel(points, gamma=0.5)
    errors = [
        np.abs(np.asarray(ck.Gram(points, ck.RBF(0.5), rank=r)) - exact).max() for r in (20, 150)
    ]
    assert errors[1] < 1e-5 < errors[0]


def test_declaring_a_model_allocates_no_kernel_matrix():
    points, y, _ = make_sine_dataset(50_000)
    tracemalloc.start()
    assert build_model(points, y, ck.absolute).problem.is_dcp()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * points.nbytes


def test_dataframe_columns_are_matched_by_name():
    frame = pd.DataFrame(X, columns=list("abcd"))
    solution = solve_to_optimality(
        build_model(frame, Y, ck.squared, ck.RBF(columns=["b", "d"])).problem
    )
    expected = solve_to_optimality(
        build_model(X[:, [1, 3]], Y, ck.squared, ck.RBF()).problem
    ).predict(X[:, [1, 3]])
    assert solution.predict(frame[list("dcba")]) == approx(expected)
    with pytest.raises(ValueError, match="must have the columns"):
        solution.predict(frame[["a", "b"]])


@pytest.mark.parametrize(
    "make_invalid",
    [
        lambda: ck.RBF(0),
        lambda: -1 * ck.RBF(),
        lambda: ck.Polynomial(2.5),
        lambda: ck.Gram(X, "rbf"),
    ],
)
def test_invalid_kernel_parameters_are_refused(make_invalid):
    with pytest.raises(ck.CvxKernelError, match="must"):
        make_invalid()


def test_scalar_may_multiply_the_gram_matrix():
    K, c = ck.Gram([1.0, 2.0], ck.Linear()), cp.Variable(2, value=[1.0, 1.0])
    assert (-K @ c).value == approx([-3, -6])
    assert (np.float64(2) * K @ c).value == approx([6, 12]) == K * 2 @ c.value
    with pytest.raises(ck.CvxKernelError, match="K @ c"):
        K * c


@pytest.mark.parametrize("name", ["precomputed", "linear", "polynomial", "rbf"])
@pytest.mark.compiled
def test_the_rounding_estimate_holds_for_sorted_classes(rng, name):
    """The certificate uses the estimate, which at a large C determines the status."""
    X, c = rng.normal(size=(2000, 3)) + 3, np.repeat([0.3, -0.7], [1400, 600])
    kernel = {"linear": ck.Linear(), "polynomial": ck.Polynomial(3, 1e-3)}.get(name, ck.RBF(1e-3))
    gram = ck.Gram.from_matrix(kernel(X)) if name == "precomputed" else ck.Gram(X, kernel)
    exact = [math.fsum(row * c) for row in kernel(X[:50], X)]
    errors = (gram @ c)[:50] - exact
    assert np.sqrt(np.mean((errors / gram.operator.estimate_product_error(c)[:50]) ** 2)) < 5


@pytest.mark.parametrize("container", [np.array, sp.csr_array])
def test_feature_product_is_accurate_under_cancellation(rng, container):
    X, c = rng.normal(size=(200, 3)), 1e9 * rng.normal(size=200)
    c -= X @ np.linalg.lstsq(X, c)[0] + 1e-3 * X[:, 0]
    exact = np.vectorize(Fraction)
    expected = X @ (exact(X).T @ exact(c)).astype(float)
    assert np.abs(ck.Gram(container(X), ck.Linear()) @ c - expected).max() < 1e-10
