"""The attributes and arguments that scripts written for scikit-learn's SVMs use."""

from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from pytest import approx
from sklearn import svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_wine, make_blobs, make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.preprocessing import scale

import cvxkernel as ck
from cvxkernel._arrays import to_dense
from cvxkernel.estimators import KernelClassifier, KernelOneClass, KernelRegressor
from cvxkernel.functions.minimizers import find_minimizers
from cvxkernel.solvers.monitor import LimitReached, Monitor

X, CLASSES = scale(load_wine().data)[::2], load_wine().target[::2]
LINEAR = {"kernel": "linear", "tol": 1e-10}


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(
    ("estimator", "reference", "y"),
    [
        (KernelClassifier(**LINEAR), svm.SVC(**LINEAR), CLASSES),
        (KernelClassifier(nu=0.3, **LINEAR), svm.NuSVC(nu=0.3, **LINEAR), CLASSES == 1),
        (KernelRegressor(**LINEAR), svm.SVR(**LINEAR), CLASSES),
        (KernelRegressor(nu=0.5, **LINEAR), svm.NuSVR(**LINEAR), CLASSES),
        (KernelOneClass(**LINEAR), svm.OneClassSVM(**LINEAR), None),
    ],
)
def test_attributes_match_sklearn(estimator, reference, y, container):
    points = container(X + 1)
    estimator, reference = clone(estimator).fit(points, y), clone(reference).fit(points, y)
    for name in ("coef_", "support_vectors_", "n_support_", "dual_coef_", "shape_fit_"):
        actual, expected = getattr(estimator, name), getattr(reference, name)
        assert type(actual) is type(expected), name
        assert to_dense(actual) == approx(to_dense(expected), rel=1e-3, abs=2e-3), name
    assert np.shape(estimator.n_iter_) == np.shape(reference.n_iter_)


@pytest.mark.parametrize(
    "params",
    [
        {"kernel": ck.Linear(columns=[3, 0, 3]), "decision_function_shape": "ovo"},
        {"kernel": "linear", "rank": 4, "decision_function_shape": "ovo"},
        {"kernel": "linear", "loss": "logistic"},
        {"kernel": "linear", "loss": "multinomial"},
    ],
)
def test_coef_reproduces_the_decision_function(params):
    model = KernelClassifier(**params).fit(X, CLASSES)
    assert X @ model.coef_.T + model.intercept_ == approx(model.decision_function(X))
    assert model.n_support_.tolist() == np.bincount(CLASSES[model.support_]).tolist()
    with pytest.raises(ValueError, match="read-only"):
        model.coef_[0, 0] = 0


def test_coef_needs_a_fitted_linear_kernel():
    assert not hasattr(KernelClassifier(kernel="linear"), "coef_")
    with pytest.raises(AttributeError, match="needs the linear kernel"):
        _ = KernelClassifier().fit(X, CLASSES).coef_


@pytest.mark.parametrize("make_selector", [lambda model: RFE(model, step=3), SelectFromModel])
def test_feature_selection_matches_sklearn(make_selector):
    actual, expected = (
        make_selector(cls(**LINEAR)).fit(X, CLASSES).get_support()
        for cls in (KernelClassifier, svm.SVC)
    )
    assert actual.tolist() == expected.tolist()


def test_break_ties_matches_sklearn():
    points, y = make_blobs(random_state=27)
    grid = np.random.default_rng(0).uniform(points.min(0), points.max(0), (3000, 2))
    predictions = []
    for break_ties in (False, True):
        actual, expected = (
            cls(break_ties=break_ties, **LINEAR).fit(points, y).predict(grid)
            for cls in (KernelClassifier, svm.SVC)
        )
        assert np.array_equal(actual, expected)
        predictions.append(actual)
    assert not np.array_equal(*predictions)


@pytest.mark.parametrize("row_count", [60, pytest.param(900, marks=pytest.mark.compiled)])
def test_infinite_C_is_a_hard_margin(row_count):
    points, y = make_classification(row_count, 10, random_state=0)
    model = KernelClassifier(C=np.inf, gamma=0.3, tol=1e-8).fit(points, y)
    reference = svm.SVC(C=np.inf, gamma=0.3, tol=1e-8).fit(points, y)
    assert model.certificate_.ok
    assert ((2 * y - 1) * model.decision_function(points)).min() == approx(1, abs=1e-7)
    assert model.decision_function(-points) == approx(
        reference.decision_function(-points), abs=1e-3
    )
    assert ck.audit(reference, points, y).ok
    assert not ck.audit(reference.set_params(tol=0.5).fit(points, y), points, y).ok


def test_infinite_C_has_no_finite_substitute():
    """The multipliers are 2e16, beyond any large C."""
    model = KernelClassifier(kernel="linear", C=np.inf).fit([[0.0], [1e-8]], [0, 1])
    assert model.decision_function([[0.0], [1e-8]]) == approx([-1, 1], abs=1e-5)


@ck.loss
def shifted_tube(z, y):
    return 3 + cp.square(cp.pos(cp.abs(z - y) - 0.1))


def test_infinite_C_constrains_any_loss_to_its_minimisers():
    y = X[:, 0] * X[:, 1]
    reference = svm.SVR(C=np.inf, tol=1e-8).fit(X, y)
    for loss in ("epsilon_insensitive", shifted_tube):
        model = KernelRegressor(loss, C=np.inf, tol=1e-9).fit(X, y)
        assert model.predict(-X) == approx(reference.predict(-X), abs=1e-4)
    assert ck.audit(reference, X, y).ok
    assert KernelRegressor("squared", C=np.inf).fit(X, y).predict(X) == approx(y, abs=1e-5)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (ck.generalized_hinge.with_params(u=1.5), (1, np.inf)),
        (ck.epsilon_insensitive, (0.9, 1.1)),
        (ck.extended_loss, (0.9, 1.1)),
        (ck.loss(lambda z, y: 3 + cp.pos(cp.abs(z - y) - 0.1) ** 3), (0.9, 1.1)),
        (ck.huber, (1, 1)),
        (ck.poisson, (0, 0)),
    ],
)
def test_minimisers_are_found_to_rounding(loss, expected):
    ends = find_minimizers(loss.build_function((1,), [1.0]))
    assert np.ravel(ends) == approx(expected, abs=1e-15)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (KernelClassifier(kernel="linear", C=np.inf), "infeasible.*finite C"),
        (KernelClassifier("logistic", C=np.inf), "attains its minimum"),
        (KernelClassifier("multinomial", C=np.inf), "elementwise loss"),
        (KernelClassifier("dwd", C=np.inf), "attains its minimum"),
        (KernelRegressor(nu=0.5, C=np.inf), "needs a finite C"),
        (KernelClassifier(time_limit=-1), "time_limit"),
        (KernelClassifier(verbose="yes"), "verbose"),
        (KernelClassifier(break_ties="no"), "break_ties"),
    ],
)
def test_invalid_arguments_are_refused(estimator, message):
    with pytest.raises(ck.CvxKernelError, match=message):
        estimator.fit([[0.0], [1.0], [2.0]], [0, 1, 0])


def test_overflowing_variance_is_named():
    with pytest.raises(ck.InputError, match="variance of X overflows"):
        KernelClassifier().fit([[1e308, 1e308], [0.0, 1.0]], [0, 1])


def test_time_limit_stops_every_problem_of_a_fit():
    with pytest.warns(ConvergenceWarning, match="time limit of 0 s"):
        model = KernelClassifier(time_limit=0).fit(X, CLASSES)
    assert model.fit_status_ == 1 and model.n_iter_.tolist() == [1, 1, 1]
    assert KernelClassifier(time_limit=600).fit(X, CLASSES).fit_status_ == 0


@pytest.mark.parametrize(
    ("costs", "expected_work"), [([9, 9, 9], [4, 4, 4]), ([9, 1, 2], [9, 1, 2])]
)
def test_problems_share_the_time_limit(costs, expected_work, monkeypatch):
    """The clock advances by one for each unit of work."""
    work = [0, 0, 0]
    monkeypatch.setattr(
        "cvxkernel.solvers.monitor.time", SimpleNamespace(perf_counter=lambda: sum(work))
    )
    for index, monitor in Monitor(time_limit=12, _start_time=0).schedule_problems(3):
        with suppress(LimitReached):
            while work[index] < costs[index]:
                monitor.begin_iteration()
                work[index] += 1
    assert work == expected_work


def test_a_problem_that_exceeds_its_share_is_resumed(monkeypatch):
    check_time, calls = Monitor.check_time, count()

    def expire_first_share(monitor):
        if next(calls) == 1:
            monitor._turn_deadline = 0.0
        check_time(monitor)

    expected = KernelClassifier(tol=1e-10).fit(X, CLASSES).decision_function(X)
    monkeypatch.setattr(Monitor, "check_time", expire_first_share)
    model = KernelClassifier(tol=1e-10, time_limit=600).fit(X, CLASSES)
    assert model.certificate_.ok and model.decision_function(X) == approx(expected, abs=1e-5)


def test_predict_proba_error_names_a_remedy_that_works():
    with pytest.raises(AttributeError, match="CalibratedClassifierCV"):
        KernelClassifier().fit(X, CLASSES).predict_proba(X)
    actual, expected = (
        CalibratedClassifierCV(cls(tol=1e-9), cv=2, ensemble=False).fit(X, CLASSES).predict_proba(X)
        for cls in (KernelClassifier, svm.SVC)
    )
    assert actual == approx(expected, abs=1e-4)


def test_one_zero_margin_does_not_abort_a_multiclass_nu_fit():
    points = np.r_[np.linspace(-1, 1, 10), np.linspace(-1, 1, 15), np.linspace(9, 11, 10)][:, None]
    y = np.repeat(["a", "b", "c"], [10, 15, 10])
    with pytest.warns(UserWarning, match=r"margin is 0 for \[\('a', 'b'\)\]"):
        model = KernelClassifier(kernel="linear", nu=0.3).fit(points, y)
    assert model.certificate_.ok
    assert model.predict([[0.0], [10.0]]).tolist() == ["b", "c"]
