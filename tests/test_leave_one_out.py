"""Leave-one-out against n refits."""

import cvxpy as cp
import numpy as np
import pytest
from models import make_sine_dataset
from pytest import approx
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.svm import SVC, SVR, NuSVR

import cvxkernel as ck
from cvxkernel.estimators import KernelClassifier, KernelClassifierCV, KernelRegressorCV
from cvxkernel.estimators.base import KernelEstimator
from cvxkernel.solvers.batch.solver import COMPILATION_POLICY

X, Y, LABELS = make_sine_dataset(40)
CLASSES = np.digitize(Y, np.quantile(Y, [0.3, 0.6]))


def get_decision_value(estimator, X, y):
    values = np.ravel(getattr(estimator, "decision_function", estimator.predict)(X))
    return values @ (1 + np.arange(values.size))


def search_left_out(search, X, y, **fit_params):
    search = clone(search).set_params(cv=LeaveOneOut(), scoring=get_decision_value)
    return search.fit(X, y, **fit_params).scores_


def refit_left_out(estimator, X, y, **options):
    return cross_val_score(estimator, X, y, cv=LeaveOneOut(), scoring=get_decision_value, **options)


@pytest.fixture
def forbid_refits(monkeypatch):
    """Compiled loops are on, and the general solver may solve only problems with all rows."""
    COMPILATION_POLICY.problem_count = 10**6

    def make_fallback(self, tol):
        return lambda form, start: pytest.fail("A refit needed the general solver.")

    monkeypatch.setattr(KernelEstimator, "_make_fallback", make_fallback)


@pytest.mark.compiled
@pytest.mark.usefixtures("forbid_refits")
@pytest.mark.parametrize("kernel", ["rbf", "linear", "precomputed"])
@pytest.mark.parametrize("y", [LABELS, CLASSES], ids=["binary", "multiclass"])
def test_hinge_values_are_those_of_svc(kernel, y):
    """At C = 0.01 no row is free, so the bias is the centre of an interval."""
    data, Cs = np.array(ck.Gram(X, ck.RBF(0.5))) if kernel == "precomputed" else X, [0.01, 10.0]
    params = {"kernel": kernel, "gamma": 0.5, "decision_function_shape": "ovo"}
    scores = search_left_out(KernelClassifierCV(Cs=Cs, **params), data, y)
    for C, column in zip(Cs, scores.T, strict=True):
        expected = refit_left_out(SVC(C=C, tol=1e-9, **params), data, y)
        assert column == approx(expected, abs=1e-3)


@pytest.mark.compiled
@pytest.mark.usefixtures("forbid_refits")
@pytest.mark.parametrize("min_weight", [1.0, 0.0])
def test_weighted_regression_values_are_those_of_svr(min_weight):
    weights = min_weight + np.arange(len(Y)) % 3
    with pytest.warns(UserWarning, match="sample_weight"):
        scores = search_left_out(KernelRegressorCV(Cs=[3], gamma=0.5), X, Y, sample_weight=weights)
    reference = SVR(C=3, gamma=0.5, tol=1e-9)
    expected = refit_left_out(reference, X, Y, params={"sample_weight": weights})
    assert scores[:, 0] == approx(expected, abs=1e-4)


@pytest.mark.usefixtures("forbid_refits")
def test_squared_loss_scores_are_those_of_kernel_ridge():
    search = KernelRegressorCV("squared", gamma=0.5, Cs=[8], cv=LeaveOneOut(), fit_intercept=False)
    reference = KernelRidge(alpha=1 / 8, kernel="rbf", gamma=0.5)
    expected = cross_val_score(reference, X, Y, cv=LeaveOneOut(), scoring="neg_mean_squared_error")
    assert search.fit(X, Y).scores_[:, 0] == approx(expected, rel=1e-7)


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("loss", "is_fast"),
    [
        (ck.logistic, True),
        (ck.generalized_hinge.with_params(u=2), True),
        (ck.loss(lambda z, y: cp.pos(1 - cp.multiply(y, z)) + cp.exp(-cp.multiply(y, z))), False),
    ],
)
def test_values_of_other_losses_are_those_of_refits(loss, is_fast, request):
    data, y = X[:16], LABELS[:16]
    expected = refit_left_out(KernelClassifier(loss, gamma=0.5, C=2, tol=1e-10), data, y)
    if is_fast:
        request.getfixturevalue("forbid_refits")
    scores = search_left_out(KernelClassifierCV(loss, gamma=0.5, Cs=[2]), data, y)
    assert scores[:, 0] == approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("search", "reference", "y"),
    [
        (KernelClassifierCV(), SVC(), LABELS),
        (
            KernelClassifierCV(gamma=1, class_weight="balanced"),
            SVC(gamma=1, class_weight="balanced"),
            LABELS,
        ),
        (KernelRegressorCV(gamma=1, nu=0.5), NuSVR(gamma=1), Y),
        (KernelRegressorCV(gamma=1), SVR(gamma=1), Y),
    ],
    ids=["scale", "balanced", "nu", "uncompiled"],
)
def test_settings_that_depend_on_the_rows_are_recomputed(search, reference, y):
    expected = refit_left_out(reference.set_params(tol=1e-9), X[:14], y[:14])
    assert search_left_out(search.set_params(Cs=[1]), X[:14], y[:14])[:, 0] == approx(
        expected, abs=1e-4
    )


@pytest.mark.compiled
@pytest.mark.parametrize("scoring", [None, lambda estimator, X, y: estimator.support_.size])
def test_accuracy_and_fitted_attributes_are_those_of_refits(scoring, forbid_refits):
    options = {"cv": LeaveOneOut(), "scoring": scoring}
    search = KernelClassifierCV(Cs=[3], gamma=0.5, **options).fit(X, CLASSES)
    expected = cross_val_score(SVC(C=3, gamma=0.5, tol=1e-9), X, CLASSES, **options)
    assert np.array_equal(search.scores_[:, 0], expected)
