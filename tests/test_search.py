"""The searches over C against grid searches over scikit-learn's kernel machines."""

import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import cvxpy as cp
import joblib
import numpy as np
import pytest
import scipy.sparse as sp
from models import load_cancer_sample, load_diabetes_sample
from pytest import approx
from sklearn.base import clone
from sklearn.datasets import load_wine, make_classification
from sklearn.metrics.pairwise import laplacian_kernel
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.preprocessing import scale
from sklearn.svm import SVC, SVR, NuSVR
from threadpoolctl import threadpool_limits

import cvxkernel as ck
from cvxkernel.errors import InputError
from cvxkernel.estimators import (
    KernelClassifier,
    KernelClassifierCV,
    KernelRegressor,
    KernelRegressorCV,
)
from cvxkernel.operators.cached import RowCache

CS, FOLDS = [3.0, 0.1, 0.3, 1.0, 10.0, 0.03, 0.5], KFold(3)
KERNELS = {
    "rbf": (ck.RBF(0.1), None),
    "laplacian": (lambda A, B: laplacian_kernel(A, B, 0.1), None),
    "linear": (ck.Linear(), None),
    "low rank": (ck.RBF(0.1), 30),
}


def make_dataset(classes, size=840, feature_count=6):
    """Enough rows that each fold reaches the compiled solver."""
    X, y = make_classification(
        size, feature_count, n_informative=4, n_classes=classes, random_state=0
    )
    return scale(X), y


def compute_sensitive_score(estimator, X, y):
    """A score that depends on every decision value and coefficient, as accuracy would not."""
    values = getattr(estimator, "decision_function", estimator.predict)(X)
    return np.mean(values**2) + np.abs(estimator.dual_coef_).sum() / len(y)


def compute_fold_scores(estimator, K, y):
    grid = GridSearchCV(estimator, {"C": CS}, cv=FOLDS, scoring=compute_sensitive_score).fit(K, y)
    return np.array([grid.cv_results_[f"split{k}_test_score"] for k in range(3)])


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", [*KERNELS, "precomputed", "sparse"])
def test_each_fold_is_fitted_as_svc_fits_it(name, classes):
    (X, y), (kernel, rank) = make_dataset(classes), KERNELS.get(name, KERNELS["rbf"])
    K = np.array(ck.Gram(X, kernel, rank))
    shape = {"decision_function_shape": "ovo"}
    search = KernelClassifierCV(
        Cs=CS, cv=FOLDS, cv_tol=1e-9, tol=1e-9, scoring=compute_sensitive_score, rank=rank, **shape
    )
    search.set_params(kernel="precomputed" if name == "precomputed" else kernel)
    search.fit({"precomputed": K, "sparse": sp.csr_array(X)}.get(name, X), y)
    expected = compute_fold_scores(SVC(kernel="precomputed", tol=1e-6, **shape), K, y)
    if rank:  # each fold has its own approximation
        expected = compute_fold_scores(
            KernelClassifier(kernel=kernel, rank=rank, tol=1e-9, **shape), X, y
        )
    assert search.scores_ == approx(expected, rel=1e-3)


@pytest.mark.parametrize("name, nu", [("rbf", None), ("rbf", 0.4), ("low rank", None)])
def test_each_fold_is_fitted_as_svr_fits_it(name, nu):
    (X, labels), (kernel, rank) = make_dataset(2), KERNELS[name]
    y = labels + np.sin(X[:, 0])
    search = KernelRegressorCV(
        kernel=kernel,
        rank=rank,
        nu=nu,
        Cs=CS,
        cv=FOLDS,
        cv_tol=1e-8,
        tol=1e-8,
        scoring=compute_sensitive_score,
    )
    reference = (NuSVR(nu=nu) if nu else SVR()).set_params(kernel="precomputed", tol=1e-6)
    expected = compute_fold_scores(reference, np.array(ck.Gram(X, kernel, rank)), y)
    if rank:  # each fold has its own approximation
        expected = compute_fold_scores(KernelRegressor(kernel=kernel, rank=rank, tol=1e-8), X, y)
    assert search.fit(X, y).scores_ == approx(expected, rel=1e-3)


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_multiclass_low_rank_fit_matches_its_precomputed_matrix(multiclass):
    X, y = make_dataset(4, 300)
    K = np.array(ck.Gram(X, ck.RBF(0.1), 30))
    low_rank = KernelClassifier(gamma=0.1, rank=30, multiclass=multiclass, tol=1e-10).fit(X, y)
    precomputed = KernelClassifier(kernel="precomputed", multiclass=multiclass, tol=1e-10).fit(K, y)
    assert low_rank.decision_function(X) == approx(precomputed.decision_function(K), abs=1e-4)


@pytest.mark.parametrize(
    "data", [load_cancer_sample(569), (scale(load_wine().data), load_wine().target)]
)
def test_selected_C_matches_grid_search(data):
    Cs = [0.01, 0.3, 10.0]
    search = KernelClassifierCV(Cs=Cs, gamma=0.05, cv_tol=1e-8).fit(*data)
    grid_search = GridSearchCV(SVC(gamma=0.05), {"C": Cs}).fit(*data)
    assert search.scores_.mean(axis=0) == approx(grid_search.cv_results_["mean_test_score"])
    assert grid_search.best_params_["C"] == search.C_


@pytest.mark.parametrize("feature_count", [6, 80, 200])
@pytest.mark.parametrize("count", [5, 603])
def test_cached_kernel_has_the_same_entries(feature_count, count):
    X, rng = make_dataset(2, feature_count=feature_count)[0], np.random.default_rng(0)
    gram, fold = ck.Gram(X, ck.RBF(0.5 / feature_count)), rng.permutation(len(X))[:700]
    K = np.exp(-0.5 / feature_count * ((X[fold, None] - X[fold]) ** 2).sum(axis=2))
    gram = gram.with_cache(problem_count=100)
    entries = gram.select_submatrix(fold).operator
    rows, columns = rng.permutation(700)[:count], rng.permutation(700)[:count]
    weights, block = rng.normal(size=count), K[rows][:, columns]
    for dtype, error in (np.float64, 1e-12), (np.float32, 1e-4):
        assert np.abs(entries.compute_block(rows, columns, dtype) - block).max() < error
        assert entries.multiply_block(rows, columns, weights, dtype) == approx(
            block @ weights, abs=error
        )


def test_cached_rows_do_not_depend_on_access_order():
    """Threads read them in any order, and a search must give the same scores each time."""
    X, rng = make_dataset(2, feature_count=22)[0], np.random.default_rng(0)
    computed = ck.Gram(X, ck.RBF(0.05)).operator
    at_once, in_pieces = RowCache(computed), RowCache(computed)
    pieces = np.split(rng.permutation(len(X)), np.cumsum([1, 2, 3, 5, 9, 17, 130]))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(in_pieces.load_rows, pieces * 2))
    first, second = (
        cache.matrix[cache.load_rows(np.arange(len(X)))] for cache in (in_pieces, at_once)
    )
    assert np.array_equal(first, second)


def test_scorer_may_run_a_nested_search_in_another_thread():
    data = make_dataset(2, 60)

    def compute_inner_score():
        return KernelClassifierCV(Cs=[1.0], cv=2).fit(*data).best_score_

    def scorer(estimator, X, y):
        return pool.submit(compute_inner_score).result(timeout=60)

    with ThreadPoolExecutor(2) as pool:
        search = KernelClassifierCV(Cs=2, cv=2, scoring=scorer).fit(*data)
    assert search.scores_ == approx(np.full((2, 2), compute_inner_score()))


def test_a_cheap_kernel_is_sent_to_other_processes_without_its_matrix():
    X = make_dataset(2)[0]
    gram = ck.Gram(X, ck.RBF(0.1))
    gram = gram.with_cache(problem_count=100)
    pickled = pickle.dumps(gram)
    assert len(pickled) < len(X) ** 2
    assert pickle.loads(pickled) @ X[:, 0] == approx(gram @ X[:, 0])


def test_a_search_runs_on_a_dask_cluster():
    distributed = pytest.importorskip("distributed")
    custom_loss = ck.loss(lambda z, y: cp.abs(z - y) + cp.square(z - y))
    search = KernelRegressorCV(custom_loss, Cs=3, cv=3, n_jobs=2)
    expected = clone(search).fit(*load_diabetes_sample(100)).scores_
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1"
    )
    with (
        cluster,
        distributed.Client(cluster),
        distributed.get_task_stream() as tasks,
        joblib.parallel_config("dask"),
    ):
        search.fit(*load_diabetes_sample(100))
    assert search.scores_ == approx(expected) and tasks.data


def test_weighted_folds_are_scored_by_weighted_accuracy():
    (X, y), weights = make_dataset(2, 200), np.random.default_rng(0).integers(0, 4, 200)
    default, named = (
        KernelClassifierCV(Cs=3, scoring=scoring).fit(X, y, weights).scores_
        for scoring in (None, "accuracy")
    )
    assert default == approx(named)
    with pytest.raises(InputError, match="test fold has no row with weight"):
        KernelClassifierCV(cv=FOLDS).fit(X, y, np.arange(200) > 70)


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_scores_do_not_depend_on_n_jobs(n_jobs):
    search, data = KernelClassifierCV(Cs=CS, scoring=compute_sensitive_score), make_dataset(2)
    expected = search.fit(*data).scores_
    assert np.array_equal(search.set_params(n_jobs=n_jobs).fit(*data).scores_, expected)


def test_an_error_in_one_fold_ends_the_search():
    calls = []

    def failing_scorer(estimator, X, y):
        calls.append(None)
        raise KeyError("no score")

    with threadpool_limits(2), pytest.raises(KeyError, match="no score"):
        KernelClassifierCV(Cs=2, cv=20, scoring=failing_scorer).fit(*make_dataset(2, 200))
    assert len(calls) <= 2


def test_an_interrupt_stops_the_other_folds_and_is_the_error_reported(monkeypatch):
    solve_task, counter = KernelClassifierCV._solve_task, itertools.count()

    def interrupt_third_solve(*arguments):
        if next(counter) == 2:
            raise KeyboardInterrupt
        return solve_task(*arguments)

    monkeypatch.setattr(KernelClassifierCV, "_solve_task", interrupt_third_solve)
    with pytest.raises(KeyboardInterrupt):
        KernelClassifierCV("logistic", Cs=40).fit(*make_dataset(2))
    assert next(counter) < 20
