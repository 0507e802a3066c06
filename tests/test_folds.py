"""A search fits each fold on its training rows alone, and follows scikit-learn's conventions."""

import numpy as np
import pytest
import sklearn
from models import make_sine_dataset
from pytest import approx
from sklearn.callback import FitCallback
from sklearn.exceptions import NotFittedError
from sklearn.metrics import make_scorer, mean_absolute_error
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC, SVR

from cvxkernel.errors import InputError
from cvxkernel.estimators import (
    KernelClassifier,
    KernelClassifierCV,
    KernelRegressor,
    KernelRegressorCV,
)

X, Y, LABELS = make_sine_dataset(120)
ROWS, CS = np.arange(120), [0.3, 3.0]
GROUPS, WEIGHTS = ROWS % 7, 1.0 + ROWS % 3
TIGHT = {"Cs": CS, "cv_tol": 1e-9, "tol": 1e-9}


def score_decisions(estimator, X, y):
    return np.mean(getattr(estimator, "decision_function", estimator.predict)(X) ** 2)


def compute_grid_scores(estimator, X, y, **options):
    grid = GridSearchCV(estimator, {"C": CS}, **options).fit(X, y)
    return grid.cv_results_["mean_test_score"]


@pytest.fixture
def enable_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


@pytest.mark.parametrize("kernel", ["rbf", "poly"])
def test_gamma_and_balanced_weights_come_from_the_training_rows(kernel):
    data, labels = X * np.where(ROWS < 90, 1, 5)[:, None], np.where(ROWS < 90, LABELS, 1)
    common_params = {"kernel": kernel, "class_weight": "balanced"}
    options = {"cv": KFold(4), "scoring": score_decisions}
    search = KernelClassifierCV(**TIGHT, **common_params, **options).fit(data, labels)
    expected = compute_grid_scores(SVC(tol=1e-8, **common_params), data, labels, **options)
    assert search.scores_.mean(axis=0) == approx(expected, rel=1e-3)


@pytest.mark.parametrize("options", [{}, {"rank": 8}, {"class_weight": "balanced"}])
def test_rows_outside_a_fold_do_not_change_its_score(options):
    folds = [(ROWS[:60], ROWS[60:90])]
    search = KernelClassifierCV(Cs=CS, cv=folds, scoring=score_decisions, **options)
    expected = search.fit(X, LABELS).scores_
    data, labels = np.vstack([X[:90], 9 * X[90:]]), np.where(ROWS < 90, LABELS, 1)
    assert np.array_equal(search.fit(data, labels).scores_, expected)


def test_class_weight_may_name_a_class_that_a_fold_lacks():
    labels, folds = np.where(ROWS < 100, LABELS, 2), [(ROWS[:60], ROWS[60:])]
    options = {"cv": folds, "scoring": score_decisions}
    search = KernelClassifierCV(class_weight={1: 3, 2: 5}, **TIGHT, **options).fit(X, labels)
    expected = compute_grid_scores(SVC(class_weight={1: 3}, tol=1e-8), X, labels, **options)
    assert search.scores_[0] == approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "fold",
    [
        (ROWS < 80, ROWS >= 80),
        ((ROWS < 80).tolist(), (ROWS >= 80).tolist()),
        (list(range(80)), range(80, 120)),
        (ROWS[:80] - 120, ROWS[80:].astype(np.uint8)),
    ],
)
def test_folds_as_masks_or_lists(fold):
    expected = compute_grid_scores(SVR(tol=1e-8), X, Y, cv=[(ROWS[:80], ROWS[80:])])
    assert KernelRegressorCV(cv=[fold], **TIGHT).fit(X, Y).scores_[0] == approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("folds", "message"),
    [
        ([], "no folds"),
        ([(ROWS[:50] < 9, ROWS)], "mask of length 120"),
        ([(ROWS + 1, ROWS)], "has 120 rows"),
        ([(ROWS, [])], "no test rows"),
        ([(ROWS / 2, ROWS)], "integer indices"),
    ],
)
def test_invalid_folds_are_refused(folds, message):
    with pytest.raises(InputError, match=message):
        KernelRegressorCV(cv=folds).fit(X, Y)


@pytest.mark.parametrize("params", [{"C": -1}, {"loss": "unknown"}, {"nu": 1.0}, {"tol": 5}])
def test_failed_refit_leaves_the_estimator_unfitted(params):
    model = KernelClassifier().fit(X, LABELS).set_params(**params)
    with pytest.raises(ValueError):
        model.fit(X[:, :2], np.where(Y > 1, "high", "low"))
    assert not [name for name in vars(model) if name.endswith("_")]
    with pytest.raises(NotFittedError):
        model.predict(X)


@pytest.mark.parametrize("max_iter", [-1, 1e6])
def test_max_iter_may_be_minus_one_or_a_float(max_iter):
    assert KernelRegressor(max_iter=max_iter).fit(X, Y).certificate_.ok


@pytest.mark.parametrize("scoring", [None, "neg_mean_absolute_error"])
def test_weights_and_groups_are_routed_through_a_pipeline(scoring):
    search = KernelRegressorCV(Cs=CS, cv=GroupKFold(3), scoring=scoring)
    expected = search.fit(X, Y, WEIGHTS, GROUPS).scores_
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(FunctionTransformer(), search.set_fit_request(sample_weight=True))
        pipeline.fit(X, Y, sample_weight=WEIGHTS, groups=GROUPS)
    assert pipeline[-1].scores_ == approx(expected)


@pytest.mark.parametrize("n_jobs", [None, 2])
def test_splitter_and_scorer_get_the_metadata_that_they_request(enable_routing, n_jobs):
    cv = GroupKFold(3).set_split_request(groups="sites")
    scorer = make_scorer(mean_absolute_error).set_score_request(sample_weight="costs")
    search = KernelRegressorCV(cv=cv, scoring=scorer, n_jobs=n_jobs, **TIGHT)
    search.fit(X, Y, sites=GROUPS, costs=WEIGHTS)
    grid = GridSearchCV(SVR(tol=1e-8), {"C": CS}, cv=cv, scoring=scorer)
    expected = grid.fit(X, Y, sites=GROUPS, costs=WEIGHTS).cv_results_["mean_test_score"]
    assert search.scores_.mean(axis=0) == approx(expected, rel=1e-4)
    with pytest.raises(InputError, match="unknown"):
        search.fit(X, Y, sites=GROUPS, unknown=WEIGHTS)


def test_weighted_fit_with_a_callback_under_routing(enable_routing):
    class TaskRecorder(FitCallback):
        def setup(self, estimator, context):
            self.task_names = []

        def on_fit_task_begin(self, estimator, context):
            self.task_names.append(context.task_name)

        def on_fit_task_end(self, estimator, context):
            pass

        def teardown(self, estimator, context):
            pass

    recorder, expected = TaskRecorder(), SVR(gamma=0.5, tol=1e-8).fit(X, Y, WEIGHTS).predict(X)
    for model in KernelRegressor(gamma=0.5), KernelRegressor(gamma=0.5).set_callbacks(recorder):
        assert model.fit(X, Y, WEIGHTS).predict(X) == approx(expected, abs=1e-3)
    assert recorder.task_names == ["fit", "solve"]
