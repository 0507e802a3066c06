"""`param_grid` and the scorers against `GridSearchCV`."""

import numpy as np
import pytest
from models import make_sine_dataset
from pytest import approx
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.svm import SVC, SVR

import cvxkernel as ck
from cvxkernel.errors import InputError
from cvxkernel.estimators import KernelClassifier, KernelClassifierCV, KernelRegressorCV
from cvxkernel.kernels import distance_cache

X, Y, LABELS = make_sine_dataset(90)
ROWS, TIGHT = np.arange(90), {"cv_tol": 1e-9, "tol": 1e-9}


def score_decisions(estimator, X, y):
    return -np.mean((getattr(estimator, "decision_function", estimator.predict)(X) - y) ** 2)


def assert_same_results(search, grid):
    ours, expected = search.cv_results_, grid.cv_results_
    order = [ours["params"].index(params) for params in expected["params"]]
    assert len(order) == len(ours["params"])
    for name in ("mean_test_score", "split1_test_score"):
        assert ours[name][order] == approx(expected[name], rel=1e-3)
    assert search.best_params_ == grid.best_params_
    assert search.best_score_ == approx(grid.best_score_, rel=1e-3)
    assert ours["params"][np.argmin(ours["rank_test_score"])] == grid.best_params_


def test_regression_grid_matches_grid_search_and_leaves_the_parameters_unchanged():
    grid = [
        {"C": [3.0, 0.3], "epsilon": [0.05, 0.4], "gamma": ["scale", 0.1]},
        {"C": [0.5], "kernel": ["linear"]},
    ]
    search = KernelRegressorCV(param_grid=grid, cv=2, **TIGHT)
    given, reference = search.get_params(), GridSearchCV(SVR(tol=1e-8), grid, cv=2).fit(X, Y)
    assert_same_results(search.fit(X, Y), reference)
    assert search.predict(X) == approx(reference.predict(X), abs=1e-4)
    assert search.get_params() == given


def test_class_weights_and_gamma_match_grid_search():
    grid = {"C": [1.0], "class_weight": [None, "balanced", {1: 4}], "gamma": [0.2, 1.0]}
    options = {"cv": KFold(2), "scoring": score_decisions}
    search = KernelClassifierCV(param_grid=grid, **options, **TIGHT).fit(X, LABELS)
    reference = GridSearchCV(SVC(tol=1e-6), grid, **options).fit(X, LABELS)
    assert_same_results(search, reference)
    assert search.decision_function(X) == approx(reference.decision_function(X), abs=1e-4)


def test_best_loss_gives_the_probabilities_also_after_saving(tmp_path):
    grid = {"C": [1.0, 10.0], "loss__u": [1.5, 2.0], "kernel__gamma": np.array([0.1, 1.0])}
    model, options = (ck.generalized_hinge, ck.RBF()), {"cv": 2, "scoring": "neg_brier_score"}
    search = KernelClassifierCV(*model, param_grid=grid, **options, **TIGHT).fit(X, LABELS)
    reference = GridSearchCV(KernelClassifier(*model, tol=1e-9), grid, **options).fit(X, LABELS)
    assert_same_results(search, reference)
    ck.save(search, tmp_path / "search.cvxk")
    loaded = ck.load(tmp_path / "search.cvxk")
    assert loaded.predict_proba(X) == approx(reference.predict_proba(X), abs=1e-4)
    assert loaded.best_params_ == search.best_params_
    assert np.array_equal(*(each.cv_results_["mean_test_score"] for each in (loaded, search)))


def test_rows_outside_a_fold_do_not_change_any_score():
    grid, folds = {"gamma": ["scale", 0.2, 1.0]}, [(ROWS[:40], ROWS[40:60])]
    search = KernelClassifierCV(Cs=2, param_grid=grid, cv=folds, scoring=score_decisions)
    expected = search.fit(X, LABELS).cv_results_["mean_test_score"]
    search.fit(np.vstack([X[:60], 9 * X[60:]]), np.where(ROWS < 60, LABELS, 1))
    assert np.array_equal(search.cv_results_["mean_test_score"], expected)


@pytest.mark.compiled
@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
def test_distances_are_computed_once_for_all_folds_and_gammas(kernel, monkeypatch):
    data, labels = make_classification(520, 70, random_state=0)
    calls, compute = [], distance_cache._compute_exponents
    monkeypatch.setattr(
        distance_cache, "_compute_exponents", lambda gram: calls.append(gram) or compute(gram)
    )
    grid = {"C": [0.5, 5.0], "gamma": [0.003, "scale", 0.02]}
    options = {"cv": KFold(2), "scoring": score_decisions}
    search = KernelClassifierCV(kernel=kernel, param_grid=grid, **options, **TIGHT)
    reference = SVC(tol=1e-8) if kernel == "rbf" else KernelClassifier(kernel=kernel, tol=1e-9)
    reference = GridSearchCV(reference, grid, **options).fit(data, labels)
    assert_same_results(search.fit(data, labels), reference)
    assert search.decision_function(data) == approx(reference.decision_function(data), abs=1e-4)
    assert len(calls) == 1


@pytest.mark.parametrize("scoring", ["neg_max_error", score_decisions])
def test_scorer_without_weights_warns_and_scores_unweighted(scoring):
    weights, options = 1.0 + ROWS % 3, {"cv": 2, "scoring": scoring}
    search = KernelRegressorCV(gamma=0.5, param_grid={"C": [0.3, 3.0]}, **options, **TIGHT)
    reference = GridSearchCV(SVR(gamma=0.5, tol=1e-8), search.param_grid, **options)
    for estimator in (search, reference):
        with pytest.warns(UserWarning, match="does not support sample_weight"):
            estimator.fit(X, Y, sample_weight=weights)
    assert_same_results(search, reference)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"tol": [0.1]}, "cannot search 'tol'"),
        ({"gamma": 0.1}, "needs to be a list"),
        ({"gamma": []}, "non-empty"),
        ({"gamma": [1.0, -1.0]}, "gamma must be"),
        ({"C": [0.0]}, "must be positive"),
        ({"nu": [0.5, 2.0]}, "nu must be"),
        ({"kernel": ["rbf", "precomputed"]}, "cannot hold 'precomputed'"),
        ({"loss__unknown": [1]}, "no parameter"),
        ([], "at least one"),
    ],
)
def test_invalid_grid_is_refused(grid, message):
    search = KernelRegressorCV(Cs=1, cv=2, param_grid=grid)
    expected = clone(search).get_params()
    with pytest.raises(ck.CvxKernelError, match=message):
        search.fit(X, Y)
    assert search.get_params() == expected


def test_kernel_parameters_of_a_precomputed_matrix_are_refused():
    with pytest.raises(InputError, match="cannot search the kernel"):
        KernelRegressorCV(kernel="precomputed", param_grid={"gamma": [1]}).fit(X @ X.T, Y)
