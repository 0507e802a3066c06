"""Estimators with a row-wise loss, or with several columns in y."""

import cvxpy as cp
import numpy as np
import pytest
from pytest import approx
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputRegressor
from sklearn.preprocessing import scale
from sklearn.svm import SVR, LinearSVC, NuSVR

import cvxkernel as ck
from cvxkernel.estimators import (
    KernelClassifier,
    KernelClassifierCV,
    KernelRegressor,
    KernelRegressorCV,
)

X, LABELS = scale(load_iris().data[::3]), load_iris().target_names[load_iris().target[::3]]
Y = np.column_stack([np.sin(X[:, 0]), X[:, 1] * X[:, 2], X[:, 3] + 5])
WEIGHTS = np.arange(len(X)) % 3 * 0.8


@pytest.mark.parametrize("class_count", [2, 3])
def test_multinomial_matches_logistic_regression(class_count, tmp_path):
    labels = LABELS if class_count == 3 else LABELS == "versicolor"
    model = KernelClassifier("multinomial", "linear", C=2.0, tol=1e-12).fit(X, labels, WEIGHTS)
    # For two classes scikit-learn penalises the difference of the scores, which doubles C.
    expected = LogisticRegression(C=2.0 * (4 - class_count), solver="newton-cg", tol=1e-12)
    expected.fit(X, labels, WEIGHTS)
    ck.save(model, tmp_path / "model.cvxk")
    for fitted in (model, ck.load(tmp_path / "model.cvxk")):
        assert fitted.decision_function(X) == approx(expected.decision_function(X), abs=1e-5)
        assert fitted.predict_proba(X) == approx(expected.predict_proba(X), abs=1e-6)
        assert np.array_equal(fitted.predict(X), expected.predict(X))


def test_crammer_singer_matches_liblinear():
    options = {"C": 0.5, "fit_intercept": False, "tol": 1e-10}
    model = KernelClassifier("crammer_singer", "linear", **options).fit(X, LABELS)
    expected = LinearSVC(multi_class="crammer_singer", random_state=0, **options).fit(X, LABELS)
    assert model.coef_ == approx(expected.coef_, abs=1e-5)
    assert model.dual_coef_ @ X[model.support_] == approx(expected.coef_, abs=1e-5)
    assert len(model.support_) < len(X) and not hasattr(model, "predict_proba")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, SVR(tol=1e-9)),
        ({"nu": 0.4}, NuSVR(nu=0.4, tol=1e-9)),
        ({"loss": ck.loss(lambda z, y: cp.abs(z - y))}, SVR(epsilon=0, tol=1e-9)),
    ],
)
def test_each_column_is_fitted_as_by_itself(options, expected):
    model = KernelRegressor(tol=1e-10, **options).fit(X, Y)
    assert model.predict(X) == approx(MultiOutputRegressor(expected).fit(X, Y).predict(X), abs=1e-4)


def test_rowwise_regression_matches_the_declared_model(tmp_path):
    tube = ck.loss(lambda Z, Y: cp.pos(cp.norm(Z - Y, axis=1) - 0.2), rowwise=True)
    model = KernelRegressor(tube, gamma=0.3, C=2.0, tol=1e-10).fit(X, Y)
    K, c, b = ck.Gram(X, ck.RBF(0.3)), cp.Variable(Y.shape), cp.Variable((1, 3))
    objective = 2 * cp.sum(tube(K @ c + b, Y)) + ck.kernel_quad(c, K) / 2
    cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL)
    ck.save(model, tmp_path / "model.cvxk")
    for fitted in (model, ck.load(tmp_path / "model.cvxk")):
        assert fitted.predict(X) == approx((K @ c + b).value, abs=1e-3)


@pytest.mark.parametrize(
    ("search", "estimator", "y"),
    [
        (KernelClassifierCV, KernelClassifier("multinomial", gamma=0.3), LABELS),
        (KernelRegressorCV, KernelRegressor(gamma=0.3), Y),
    ],
)
def test_search_matches_grid_search(search, estimator, y):
    scoring = "neg_log_loss" if y is LABELS else "r2"
    options = {"cv": 2, "scoring": scoring}
    model = search(estimator.loss, gamma=0.3, Cs=[0.5, 20], cv_tol=1e-8, **options).fit(X, y)
    expected = GridSearchCV(estimator, {"C": [0.5, 20]}, **options).fit(X, y)
    assert model.scores_.mean(axis=0) == approx(expected.cv_results_["mean_test_score"], rel=2e-3)
    assert expected.best_params_["C"] == model.C_


@pytest.mark.parametrize("options", [{"multiclass": "ovo"}, {"nu": 0.5}, {"C": np.inf}])
def test_options_for_elementwise_losses_are_rejected(options):
    with pytest.raises(ck.InputError, match=next(iter(options))):
        KernelClassifier("multinomial", **options).fit(X, LABELS)
