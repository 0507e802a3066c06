"""Kernels on objects and on wide sparse points, and with one gamma per feature."""

import io
import tracemalloc
from collections import Counter

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from pytest import approx
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels as gp
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.svm import SVC, SVR

import cvxkernel as ck
from cvxkernel.estimators import (
    KernelClassifier,
    KernelClassifierCV,
    KernelOneClass,
    KernelRegressor,
)
from cvxkernel.operators.base import ALL

METRICS = {ck.RBF: "sqeuclidean", ck.Laplacian: "cityblock"}
WORDS = ["".join(w) for w in np.random.default_rng(0).choice(list("0123"), size=(36, 7))]
LABELS = np.array([min(word.count("0"), 2) for word in WORDS])


def compute_spectrum(A, B):
    left, right = ([Counter(item) for item in items] for items in (A, B))
    return np.array([[sum(a[k] * b[k] for k in a) for b in right] for a in left], float)


class Container:
    """Like a graph, it has a length and items, which NumPy would unpack."""

    def __init__(self, word):
        self.items = [int(letter) for letter in word]

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


CONVERTERS = {
    "strings of digits": list,
    "tuple": tuple,
    "string array": np.array,
    "series": lambda words: pd.Series(words, index=np.arange(len(words))[::-1]),
    "tokens": lambda words: [list(word) for word in words],
    "ragged numbers": lambda words: [[int(k) for k in word if k != "3"] for word in words],
    "containers": lambda words: [Container(word) for word in words],
    "dicts": lambda words: [Counter(word) for word in words],
}


@pytest.mark.parametrize("name", CONVERTERS)
def test_classifier_on_objects_matches_svc_on_their_matrix(name):
    X, new = CONVERTERS[name](WORDS[:30]), CONVERTERS[name](WORDS[30:])
    options = {"C": 0.1, "tol": 1e-9, "decision_function_shape": "ovo"}
    model = KernelClassifier(kernel=compute_spectrum, **options).fit(X, LABELS[:30])
    reference = SVC(kernel="precomputed", **options).fit(compute_spectrum(X, X), LABELS[:30])
    expected = reference.decision_function(compute_spectrum(new, X))
    assert model.decision_function(new) == approx(expected, abs=1e-4)
    assert model.decision_function(new[:1]) == approx(expected[:1], abs=1e-4)


@pytest.mark.compiled
@pytest.mark.parametrize(("size", "rank"), [(30, None), (30, 4), (520, None)])
def test_gram_on_strings_matches_its_matrix(size, rank, rng):
    def compute_counts(words):
        return np.array([[word.count(k) for k in "0123"] for word in words], float)

    def solve(K):
        c, b = cp.Variable(size), cp.Variable()
        return ck.solve(
            cp.Problem(cp.Minimize(cp.sum(ck.huber(K @ c + b, y)) + ck.kernel_quad(c, K)))
        )

    words, y = [WORDS[k] for k in rng.integers(36, size=size)], rng.normal(size=size)
    actual = solve(ck.Gram(words, lambda A, B: compute_counts(A) @ compute_counts(B).T, rank))
    expected = solve(ck.Gram(compute_counts(words), ck.Linear()))
    assert actual.status == "optimal" and actual.value == approx(expected.value)
    assert actual.predict(WORDS) == approx(expected.predict(compute_counts(WORDS)), abs=1e-3)
    with pytest.raises(ck.StorageError, match="kernel of your own"):
        ck.save(actual, io.BytesIO())
    with pytest.raises(ck.InputTypeError, match="single point in a list"):
        actual.predict("0123")


def test_equal_strings_with_conflicting_constraints_are_infeasible():
    K, c = ck.Gram(["ab", "b", "".join("ab")], compute_spectrum), cp.Variable(3)
    problem = cp.Problem(cp.Minimize(ck.kernel_quad(c, K)), [K @ c == [1, 0, 2]])
    assert ck.solve(problem).status == "infeasible"


def test_searches_and_other_estimators_take_objects():
    K, options = compute_spectrum(WORDS, WORDS), {"Cs": [0.01, 1.0], "cv": 3}
    for make_model in (
        KernelRegressor,
        KernelOneClass,
        lambda **k: KernelClassifierCV(**k, **options),
    ):
        actual = make_model(kernel=compute_spectrum).fit(WORDS, LABELS).predict(WORDS)
        assert actual == approx(make_model(kernel="precomputed").fit(K, LABELS).predict(K))
    scores = cross_val_score(KernelClassifier(kernel=compute_spectrum), WORDS, LABELS, cv=3)
    assert scores == approx(
        cross_val_score(KernelClassifier(kernel="precomputed"), K, LABELS, cv=3)
    )


def test_table_mixes_numbers_and_strings(rng):
    class Spectrum(ck.Kernel):
        def pairwise(self, A, B):
            return compute_spectrum(A, B)

    table = pd.DataFrame({"word": WORDS, "age": rng.normal(size=36)})
    kernel = ck.RBF(columns=["age"]) * Spectrum(columns=["word"]) + 1
    K = ck.RBF()(table[["age"]]) * compute_spectrum(WORDS, WORDS) + 1
    assert np.array(ck.Gram(table, kernel)) == approx(K)
    model = KernelRegressor(kernel=kernel).fit(table, LABELS)
    assert model.predict(table) == approx(
        KernelRegressor(kernel="precomputed").fit(K, LABELS).predict(K)
    )
    with pytest.raises(ck.InputTypeError, match="real numbers"):
        np.array(ck.Gram(["a", "b"], ck.RBF() + compute_spectrum))
    with pytest.raises(ck.InputError, match="inconsistent"):
        KernelRegressor(kernel=compute_spectrum).fit(WORDS, LABELS[:5])


@pytest.mark.parametrize(
    "kernel",
    [
        2.0 * gp.RBF([1.0, 2.0]) + gp.WhiteKernel(0.1),
        gp.Matern(nu=0.8) * gp.RationalQuadratic(),
        gp.DotProduct() ** 2,
        gp.PairwiseKernel(metric="laplacian"),
    ],
    ids=str,
)
def test_gaussian_process_kernel_matches_svr(kernel, rng):
    X, y = rng.normal(size=(40, 2)), rng.normal(size=40)
    expected = SVR(kernel=kernel, tol=1e-9).fit(X, y).predict(X + 0.1)
    for points in X, sp.csr_array(X):
        model = KernelRegressor(kernel=kernel, tol=1e-10).fit(points, y)
        assert model.predict(X + 0.1) == approx(expected, abs=1e-4)


def test_gaussian_process_kernel_takes_strings_only_if_it_declares_so():
    class Spectrum(gp.GenericKernelMixin, gp.DotProduct):
        def __call__(self, X, Y=None, eval_gradient=False):
            return compute_spectrum(X, Y)

    K = ck.Gram(WORDS, gp.ConstantKernel(2.0) * Spectrum())
    assert np.array(K) == approx(2 * compute_spectrum(WORDS, WORDS))
    with pytest.raises(ck.InputTypeError, match="real numbers"):
        ck.Gram(["a", "b"], gp.RBF())


def test_gaussian_process_kernel_is_tuned_by_its_own_parameters(rng):
    X, grid = rng.normal(size=(40, 2)), {"kernel__length_scale": [0.01, 1.0]}
    search = GridSearchCV(KernelRegressor(kernel=gp.RBF()), grid, cv=2).fit(X, X[:, 0])
    model = search.best_estimator_
    assert model.kernel.length_scale == 1.0
    expected = model.predict(X)
    assert np.array_equal(model.set_params(kernel__length_scale=5.0).predict(X), expected)


def make_sparse_points(rng, row_count):
    """Signed points with frequent and rare columns, equal rows and an empty row."""
    frequencies = np.r_[np.full(6, 0.5), np.full(300, 0.01)]
    X = rng.normal(size=(row_count, 306)) * (rng.random((row_count, 306)) < frequencies)
    X[1], X[2] = X[0], 0.0
    return X


@pytest.mark.compiled
@pytest.mark.parametrize("cls", METRICS)
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("row_count", [60, 1600])
def test_operator_with_one_gamma_per_feature_matches_scipy(cls, is_sparse, row_count, rng):
    X, new = make_sparse_points(rng, row_count), make_sparse_points(rng, 70)
    X, new = (X, new) if is_sparse else (X[:, :6], new[:, :6])
    X[:, -1], new[5, -1] = 0.0, 1.0  # a column that only the new points use
    gamma, convert = rng.uniform(0.05, 0.5, X.shape[1]), sp.csr_array if is_sparse else np.array
    gram, c = ck.Gram(convert(X), cls(gamma)), rng.normal(size=row_count)
    rows = rng.permutation(row_count)[:40]
    K = np.exp(-cdist(X[rows], X, METRICS[cls], w=gamma))
    for dtype, tolerance in (np.float64, 1e-12), (np.float32, 1e-4):
        assert np.abs(gram.operator.compute_block(rows, ALL, dtype) - K).max() < tolerance
        product = gram.operator.multiply_block(ALL, ALL, c, dtype)
        assert product[rows] == approx(K @ c, abs=tolerance)
    expansion, expected = gram.make_expansion(c), np.exp(-cdist(new, X, METRICS[cls], w=gamma)) @ c
    for count in 1, 20, 70:
        for points in new[:count], sp.csr_array(new[:count]):
            assert expansion(points) == approx(expected[:count], abs=1e-12)


@pytest.mark.compiled
@pytest.mark.parametrize("cls", METRICS)
@pytest.mark.parametrize(("row_count", "offset"), [(80, 0.0), (80, 1e9), (520, 0.0), (520, 1e9)])
def test_fit_on_sparse_points_does_not_depend_on_their_width(cls, row_count, offset, rng):
    X = make_sparse_points(rng, row_count)
    X[:, 0] += offset
    narrow, y = sp.csr_array(X), np.sign(X[:, 1] + rng.normal(size=row_count))
    # One array with an entry per column would not fit in any machine's memory.
    wide = sp.csr_array(
        (narrow.data, narrow.indices.astype(int) << 40, narrow.indptr), (row_count, 2**50)
    )
    model = KernelClassifier(kernel=cls(0.2), tol=1e-8).fit(wide, y)
    K = np.exp(-0.2 * cdist(X, X, METRICS[cls]))
    expected = SVC(kernel="precomputed", tol=1e-8).fit(K, y).decision_function(K)
    assert model.certificate_.ok and model.decision_function(wide) == approx(expected, abs=1e-3)
    assert model.decision_function(wide[[3]]) == approx(expected[[3]], abs=1e-3)


@pytest.mark.parametrize("cls", METRICS)
def test_sparse_points_are_not_densified_on_their_used_columns(cls, rng):
    X = sp.random_array((400, 2**20), density=50 / 2**20, format="csr", rng=rng)
    tracemalloc.start()
    K = cls(2.0)(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 400 * X.nnz / 4 and np.array_equal(np.diagonal(K), np.ones(400))


@pytest.mark.parametrize("name", ["rbf", "laplacian"])
def test_one_gamma_per_feature_equals_scaling_and_is_saved(name, rng):
    X, y, gamma, file = (
        rng.normal(size=(30, 20)),
        rng.normal(size=30),
        rng.random(20) / 20,
        io.BytesIO(),
    )
    scaled = X * (np.sqrt(gamma) if name == "rbf" else gamma)
    expected = KernelRegressor("squared", name, gamma=1.0).fit(scaled, y).predict(scaled)
    model = KernelRegressor("squared", name, gamma=gamma).fit(X, y)
    ck.save(model, file)
    gamma[:] = 1.0
    for fitted in model, ck.load(io.BytesIO(file.getvalue())):
        assert fitted.predict(X) == approx(expected)


@pytest.mark.parametrize("gamma", [[1.0, 0.0], [1.0, np.nan], [[1.0, 1.0]], [], [1.0, 2.0, 3.0]])
def test_invalid_gamma_is_refused(gamma):
    with pytest.raises(ck.InputError, match="gamma"):
        ck.RBF(gamma)(np.eye(2))
