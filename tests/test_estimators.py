"""The estimators against scikit-learn's checks and its own kernel machines."""

import pickle

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from models import load_cancer_sample, load_diabetes_sample, make_sine_dataset
from pytest import approx
from sklearn import svm
from sklearn.base import clone
from sklearn.callback import FitCallback
from sklearn.datasets import load_wine, make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.preprocessing import scale
from sklearn.utils.estimator_checks import parametrize_with_checks

import cvxkernel as ck
from cvxkernel.estimators import (
    KernelClassifier,
    KernelClassifierCV,
    KernelOneClass,
    KernelRegressor,
    KernelRegressorCV,
)

WINE = scale(load_wine().data), np.array(["red", "white", "rose"])[load_wine().target]
CANCER, DIABETES = load_cancer_sample(569), load_diabetes_sample(442)


@parametrize_with_checks(
    [
        KernelClassifier(),
        KernelClassifier("logistic"),
        KernelRegressor(),
        KernelOneClass(),
        KernelClassifierCV(Cs=[1, 10], cv=2),
        KernelRegressorCV(Cs=[1, 10], cv=2),
    ]
)
def test_sklearn_estimator_checks_pass(estimator, check):
    check(estimator)


def compute_decision_values(estimator, X):
    return getattr(estimator, "decision_function", estimator.predict)(X)


@pytest.mark.parametrize(
    ("estimator", "reference", "data"),
    [
        (KernelClassifier(), svm.SVC(), CANCER),
        (KernelClassifier(), svm.SVC(), WINE),
        (
            KernelClassifier(decision_function_shape="ovo"),
            svm.SVC(decision_function_shape="ovo"),
            WINE,
        ),
        (
            KernelClassifier(kernel="poly", C=5, class_weight="balanced"),
            svm.SVC(kernel="poly", C=5, class_weight="balanced"),
            WINE,
        ),
        (KernelClassifier(kernel="linear"), svm.SVC(kernel="linear"), CANCER),
        (KernelClassifier(nu=0.3), svm.NuSVC(nu=0.3), CANCER),
        (KernelClassifier(nu=0.3), svm.NuSVC(nu=0.3), WINE),
        (KernelRegressor(), svm.SVR(), DIABETES),
        (KernelRegressor(nu=0.4, C=2), svm.NuSVR(nu=0.4, C=2), DIABETES),
        (KernelRegressor(nu=0.4), svm.NuSVR(nu=0.4), make_sine_dataset(900)[:2]),
        (KernelOneClass(nu=0.2), svm.OneClassSVM(nu=0.2), CANCER),
        (
            KernelRegressor("squared", C=2, gamma=0.1, fit_intercept=False),
            KernelRidge(0.5, kernel="rbf", gamma=0.1),
            DIABETES,
        ),
    ],
)
def test_fit_matches_sklearn(estimator, reference, data):
    X, y = data
    estimator = clone(estimator).set_params(tol=1e-10).fit(X, y)
    reference = (
        clone(reference).set_params(**{"tol": 1e-9} if hasattr(reference, "tol") else {}).fit(X, y)
    )
    assert estimator.certificate_.ok
    assert compute_decision_values(estimator, X + 0.1) == approx(
        compute_decision_values(reference, X + 0.1), abs=1e-4
    )
    if hasattr(reference, "support_"):
        assert estimator.support_.tolist() == reference.support_.tolist()
        assert estimator.dual_coef_ == approx(reference.dual_coef_, abs=1e-3)
        assert estimator.intercept_ == approx(reference.intercept_, abs=1e-4)


def test_probabilities_match_logistic_regression():
    estimator = KernelClassifier("logistic", "linear", tol=1e-10).fit(*CANCER)
    reference = LogisticRegression(tol=1e-10, solver="newton-cholesky").fit(*CANCER)
    assert estimator.predict_proba(CANCER[0]) == approx(
        reference.predict_proba(CANCER[0]), abs=1e-5
    )
    assert not hasattr(KernelClassifier(), "predict_proba")


def test_weights_act_as_repeated_rows():
    X, _, labels = make_sine_dataset(60)
    weights = np.arange(60) % 4
    X[weights == 0] += 100
    weighted = KernelClassifier().fit(X, labels, weights)
    repeated = KernelClassifier().fit(X.repeat(weights, axis=0), labels.repeat(weights))
    assert weighted.decision_function(X) == approx(repeated.decision_function(X), abs=1e-8)
    assert KernelClassifier(kernel="linear").fit(
        [[9], [-1], [1]], [1, -1, 1], [0, 1, 1]
    ).support_.tolist() == [1, 2]


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "linear"])
def test_single_row_prediction_matches_batch_prediction(kernel, container):
    model = KernelClassifier(kernel=kernel, decision_function_shape="ovo").fit(
        container(WINE[0]), WINE[1]
    )
    batch_values = model.decision_function(container(WINE[0]))
    assert model.decision_function(container(WINE[0][7:8])) == approx(batch_values[7:8], abs=1e-12)


def test_dataframe_and_sparse_input_match_dense_input():
    X, y = WINE
    expected = KernelClassifier().fit(X, y).decision_function(X)
    for points in (pd.DataFrame(X).add_prefix("x"), sp.csc_matrix(X)):
        model = KernelClassifier().fit(points, pd.Series(y, index=np.arange(len(y))[::-1]))
        assert model.decision_function(points) == approx(expected, abs=1e-8)


def test_a_precomputed_kernel_is_sliced_on_both_axes():
    X, y = WINE
    K, model = rbf_kernel(X, gamma=0.3), KernelClassifier(kernel="precomputed")
    assert cross_val_score(model, K, y) == approx(
        cross_val_score(KernelClassifier(gamma=0.3), X, y)
    )
    searches = (
        KernelClassifierCV(kernel="precomputed", Cs=3).fit(K, y),
        KernelClassifierCV(gamma=0.3, Cs=3).fit(X, y),
    )
    assert searches[0].scores_ == approx(searches[1].scores_)
    with pytest.raises(ValueError, match=r"\(n_new, 178\)"):
        model.fit(K, y).predict(K[:, :5])


@ck.loss
def asymmetric_loss(z, y, *, ratio=2.0):
    return cp.huber(cp.pos(z - y)) + ratio * cp.pos(y - z)


def test_the_parameters_of_a_loss_and_a_kernel_can_be_searched():
    X, y = load_diabetes_sample(100)
    grid = {"loss__ratio": [0.01, 1.0], "kernel__gamma": [0.05, 50.0]}
    search = GridSearchCV(KernelRegressor(asymmetric_loss, ck.RBF()), grid, cv=3).fit(X, y)
    assert search.best_params_ == {"loss__ratio": 1.0, "kernel__gamma": 0.05}
    assert asymmetric_loss.params == {"ratio": 2.0}
    assert np.array_equal(pickle.loads(pickle.dumps(search)).predict(X), search.predict(X))


def test_interval_targets_match_the_epsilon_insensitive_loss():
    X, y = load_diabetes_sample(80)
    bounds = np.column_stack([y - 0.1, y + 0.1])
    assert KernelRegressor("interval").fit(X, bounds).predict(X) == approx(
        KernelRegressor().fit(X, y).predict(X)
    )


def test_an_uncertified_fit_warns():
    with pytest.warns(ConvergenceWarning, match="not certified"):
        assert not KernelClassifier(max_iter=1).fit(*CANCER).certificate_.ok


def test_callback_receives_each_task():
    class TaskRecorder(FitCallback):
        def setup(self, estimator, context):
            self.ended = []

        def on_fit_task_begin(self, estimator, context):
            pass

        def on_fit_task_end(self, estimator, context):
            self.ended.append(context.task_name)

        def teardown(self, estimator, context):
            pass

    recorder = TaskRecorder()
    KernelClassifier().set_callbacks(recorder).fit(*WINE)
    assert recorder.ended == ["solve"] * 3 + ["fit"]


@pytest.mark.parametrize(
    ("estimator", "weights", "message"),
    [
        (KernelClassifier(C=0), None, "C must be positive"),
        (KernelClassifier(kernel="sigmoid"), None, "not positive semidefinite"),
        (KernelClassifier("hing"), None, "no built-in loss"),
        (KernelClassifier(kernel=ck.RBF(), gamma=3.0), None, "kernel__gamma"),
        (KernelRegressor(ck.epsilon_insensitive, epsilon=3.0), None, "loss__eps"),
        (KernelClassifier(nu=0.99), None, "infeasible"),
        (KernelOneClass(kernel="linear"), None, "origin among the points"),
        (KernelClassifier(nu=0.01, rank=2), None, "margin is 0"),
        (KernelClassifier(), -np.ones(569), "negative"),
        (KernelClassifier(), np.zeros(569), "zero"),
        (KernelRegressor(epsilon=-1), None, "eps must be nonnegative"),
    ],
)
def test_invalid_parameters_are_refused(estimator, weights, message):
    with pytest.raises(ck.CvxKernelError, match=message):
        estimator.fit(*CANCER, weights)


@pytest.mark.parametrize(("size", "C"), [(400, 100), (1100, 100), (1100, 3)])
def test_nu_regression_with_near_zero_tube_width_matches_sklearn(size, C):
    """At zero width both constraints are active in every row, so Newton's system is singular."""
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(size, 70)), rng.uniform(0.5, 2, size)
    y, settings = X[:, 0] + X[:, 1] + 0.3 * rng.normal(size=size), {"C": C, "gamma": 1 / 70}
    estimator = KernelRegressor(nu=0.15, max_iter=100, tol=1e-8, **settings).fit(X, y, weights)
    reference = svm.NuSVR(nu=0.15, tol=1e-7, **settings).fit(X, y, weights)
    assert estimator.certificate_.ok
    assert estimator.predict(X + 0.1) == approx(reference.predict(X + 0.1), abs=1e-3)


def test_large_nu_converges_despite_active_set_shrinking():
    """The sum nu * n exceeds the capacity of the first working sets, so the margin overshoots."""
    X, y = make_classification(3000, 20, weights=[0.8], random_state=0)
    assert KernelClassifier(nu=0.35, max_iter=150).fit(X, y).certificate_.ok
