"""Each interface against the fastest peer, as one property of a base problem varies at a time.

The peers run at their default tolerance, and ours at 1e-6. A ratio is their time over ours.
"""

from functools import partial
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cases import (
    compute_geometric_mean,
    load_dataset,
    measure_peak_bytes,
    measure_time,
    print_header,
    print_row,
    run_benchmark,
)
from peers import import_reference_libraries
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import laplacian_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC, LinearSVC

import cvxkernel as ck
from cvxkernel.estimators import (
    KernelClassifier,
    KernelClassifierCV,
    KernelOneClass,
    KernelRegressor,
)

MAX_LIBSVM_ROWS = 20_000  # with more, oneDAL is several times faster in every measured case
MAX_DENSE_FEATURES, SPARSE_NONZEROS = 1000, 50
PREDICTED_ROWS, SEARCHED_VALUES = 3000, np.logspace(-1, 2, 6)


class Cell(NamedTuple):
    rows: int = 3000
    features: int = 20
    classes: int = 2
    C: float = 1.0
    kernel: str = "rbf"
    loss: str = "hinge"


AXES = {
    "rows": [100, 300, 1000, 3000, 10_000, 30_000, 100_000],
    "features": [2, 200, 1000, 10_000, 2**20],
    "classes": [5, 20, 100],
    "C": [1e-2, 1e2, 1e5],
    "kernel": ["linear", "poly", "laplacian"],
    "loss": ["nu", "epsilon_insensitive", "nu-regression", "squared", "one-class"],
}
CORNERS = [
    Cell(1000, 2, C=1e5), Cell(1000, 200, 20), Cell(1000, kernel="linear", C=1e-2),
    Cell(10_000, 2, 5, 1e2), Cell(10_000, kernel="linear", loss="logistic"),
]  # fmt: skip


def make_data(cell):
    """Noisy quantiles of a smooth function, or that function itself for regression."""
    rng, (row_count, feature_count) = np.random.default_rng(0), cell[:2]
    if feature_count <= MAX_DENSE_FEATURES:
        X = rng.normal(size=(row_count, feature_count))
    else:  # as in text, a few features are frequent
        columns = (feature_count ** rng.random(row_count * SPARSE_NONZEROS)).astype(np.int32) - 1
        rows = np.repeat(np.arange(row_count, dtype=np.int32), SPARSE_NONZEROS)
        X = sp.csr_matrix((rng.random(rows.size), (rows, columns)), (row_count, feature_count))
    first, second = ((x - x.mean()) / x.std() for x in (X @ rng.normal(size=(X.shape[1], 2))).T)
    score = first + np.sin(2 * second) + 0.2 * rng.normal(size=row_count)
    if cell.loss in ("epsilon_insensitive", "nu-regression", "squared"):
        return X, score
    return X, score.argsort().argsort() * cell.classes // row_count


def make_estimators(cell, X):
    """Ours, and the peers that solve the same problem."""
    variance = X.multiply(X).mean() - X.mean() ** 2 if sp.issparse(X) else X.var()
    params = {"kernel": cell.kernel, "gamma": 1 / (X.shape[1] * variance)}
    params |= {"coef0": 1.0} if cell.kernel == "poly" else {}
    libraries = list(import_reference_libraries().values())[cell.rows > MAX_LIBSVM_ROWS :]

    def make_peers(name, **options):
        classes = [getattr(library, name) for library in libraries if hasattr(library, name)]
        return [cls(cache_size=4000, **params, **options) for cls in classes]

    match cell.loss:
        case "hinge" if cell.kernel == "laplacian":
            features = FunctionTransformer(partial(laplacian_kernel, Y=X, gamma=params["gamma"]))
            peers = [make_pipeline(features, SVC(C=cell.C, kernel="precomputed"))]
        case "hinge":
            peers = make_peers("SVC", C=cell.C)
            if cell.kernel == "linear":
                peers.append(LinearSVC(C=cell.C, loss="hinge"))
        case "logistic":
            peers = [LogisticRegression(C=cell.C, solver="newton-cholesky")]
        case "nu":
            return KernelClassifier(nu=0.3, **params), make_peers("NuSVC", nu=0.3)
        case "one-class":
            return KernelOneClass(nu=0.3, **params), make_peers("OneClassSVM", nu=0.3)
        case "epsilon_insensitive":
            return KernelRegressor(C=cell.C, **params), make_peers("SVR", C=cell.C)
        case "nu-regression":
            return KernelRegressor(C=cell.C, nu=0.5, **params), make_peers("NuSVR", C=cell.C)
        case "squared":
            ours = KernelRegressor("squared", C=cell.C, fit_intercept=False, **params)
            return ours, [KernelRidge(alpha=1 / cell.C, **params)]
    return KernelClassifier(cell.loss, C=cell.C, **params), peers


def measure_fits(ours, peers, X, y):
    """Our time, and that of the fastest peer."""
    seconds = measure_time(lambda: ours.fit(X, y), 0.5, 30)[0]
    if not ours.certificate_.ok:
        raise SystemExit(f"Not certified: {ours}")
    return seconds, min(measure_time(lambda: peer.fit(X, y), 0.5, 30)[0] for peer in peers)


def solve_declared(cell, X, y, gamma):
    K, c = ck.Gram(X, ck.RBF(gamma)), cp.Variable(len(y))
    loss = cell.C * cp.sum(ck.hinge(K @ c + cp.Variable(), 2.0 * y - 1))
    return ck.solve(cp.Problem(cp.Minimize(loss + ck.kernel_quad(c, K) / 2)), tol=1e-6)


def measure_cell(cell):
    """The peer's and our time to fit, and the ratios of fit, ck.solve, predict and the search."""
    X, y = make_data(cell)
    ours, peers = make_estimators(cell, X)
    seconds, baseline = measure_fits(ours, peers, X, y)
    predict_seconds = [
        measure_time(lambda: model.predict(X[:PREDICTED_ROWS]), 0.2)[0] for model in (ours, *peers)
    ]
    ratios = [baseline / seconds, "", min(predict_seconds[1:]) / predict_seconds[0], ""]
    if cell.kernel == "rbf" and cell.loss == "hinge":
        if cell.classes == 2:
            solve = partial(solve_declared, cell, X, y, ours.gamma)
            ratios[1] = baseline / measure_time(solve, 0.5, 30)[0]
        if cell.C == 1 and baseline < 0.25:  # the peer's search takes 30 times as long as its fit
            grid = GridSearchCV(clone(peers[0]), {"C": SEARCHED_VALUES}, n_jobs=-1)
            search = KernelClassifierCV(Cs=SEARCHED_VALUES, gamma=ours.gamma)
            clone(grid).fit(X[:100], np.arange(100) % 2)  # starts joblib's processes
            search_seconds, grid_seconds = measure_fits(search, [grid], X, y)
            ratios[3] = grid_seconds / search_seconds
    return baseline, seconds, *ratios


def describe_cell(cell):
    pairs = zip(cell._fields, cell, Cell(), strict=True)
    return ", ".join(f"{name} {value}" for name, value, base in pairs if value != base) or "base"


def benchmark_cells(cells):
    print_header("cell", "peer's fit", "our fit", "fit", "`ck.solve`", "predict", "search")
    rows = []
    for cell in cells:
        rows.append(measure_cell(cell))
        print_row(describe_cell(cell), *rows[-1])
    columns = [[ratio for ratio in column if ratio] for column in list(zip(*rows, strict=True))[2:]]
    print_row("geometric mean", "", "", *(compute_geometric_mean(c) if c else "" for c in columns))


def list_real_cases(data_directory):
    """The title, X, y, our estimator and the peers."""
    load = partial(load_dataset, data_directory, shuffle=True)

    def compare(title, X, y, **options):
        return title, X, y, *make_estimators(Cell(len(y), **options), X)

    for row_count in (100, 300, 1000):
        yield compare(f"magic, {row_count} rows", *load("magic", row_count)[:2])
    yield compare("digits, 10 classes", *load_digits(return_X_y=True))
    X, y = load("diamonds", 3000)[:2]
    yield compare("diamonds, 3000 rows, 120 classes", X, y.argsort().argsort() // 25)
    X, y = load("adult")[:2]
    squared_hinge = KernelClassifier(ck.generalized_hinge.with_params(u=2), "linear")
    yield "adult, linear, squared hinge", X, y, squared_hinge, [LinearSVC()]
    yield compare("adult, linear, logistic", X, y, kernel="linear", loss="logistic")
    yield compare("reuters, sparse", *load("reuters")[:2], C=10.0)
    yield compare("deliveries, 4000 rows, nu", *load("deliveries", 4000)[:2], loss="nu-regression")
    X, y = load("diamonds", 5000)[:2]
    yield compare("diamonds, 5000 rows, squared, C 1e5", X, y, loss="squared", C=1e5)


def benchmark_real_data(data_directory):
    print_header("case", "peer's fit", "our fit", "ratio", "our peak MB")
    for title, X, y, ours, peers in list_real_cases(data_directory):
        seconds, baseline = measure_fits(ours, peers, X, y)
        peak = round(measure_peak_bytes(lambda: ours.fit(X, y)) / 2**20)
        print_row(title, baseline, seconds, baseline / seconds, peak)


if __name__ == "__main__":
    groups = {
        axis: [Cell()._replace(**{axis: value}) for value in values]
        for axis, values in AXES.items()
    } | {"corners": CORNERS}
    parts = {name: lambda _, cells=cells: benchmark_cells(cells) for name, cells in groups.items()}
    run_benchmark(__doc__, parts | {"real": benchmark_real_data})
