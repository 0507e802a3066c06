"""The benchmark cases, read from a directory of gzipped LIBSVM files."""

import argparse
import time
import tracemalloc
import warnings
from pathlib import Path
from typing import NamedTuple

import cvxpy as cp
import numpy as np
from sklearn.datasets import load_digits, load_svmlight_file

import cvxkernel as ck
from cvxkernel.estimators import KernelClassifier, KernelClassifierCV

EPS = 0.1
REGRESSION_DATASETS = {"concrete", "deliveries", "diamonds", "mcycle"}
CASES = [
    ("phoneme", 1), ("phoneme", 100), ("spambase", 10), ("mnist", 10), ("magic", 1), ("magic", 100),
    ("letter", 10), ("adult", 1), ("ijcnn1", 32), ("concrete", 100), ("deliveries", 10),
    ("diamonds", 1), ("diamonds", 10),
]  # fmt: skip


class Dataset(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    gamma: float
    is_regression: bool
    kernel: str = "rbf"


def run_benchmark(description, parts):
    """The command line of a benchmark: a directory of data, and which of its parts to run."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory with NAME.svm.gz for each data set")
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"some of {list(parts)}")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    load_compiled_loops(options.data)
    for part in options.parts:
        parts[part](options.data)
        print()


def load_compiled_loops(data_directory):
    ck.solve(build_problem(load_dataset(data_directory, "concrete"), 1.0))
    X, y = load_digits(return_X_y=True)
    KernelClassifierCV(Cs=3, cv=2, param_grid={"gamma": [1e-3, 2e-3]}).fit(X, y > 4)
    KernelClassifier().fit(X, y)


def print_row(*cells):
    """A line of a Markdown table."""
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def print_header(*cells):
    print_row(*cells)
    print("|---" * len(cells) + "|")


def standardise_columns(values):
    deviation = values.std(axis=0)
    return (values - values.mean(axis=0)) / np.where(deviation > 0, deviation, 1.0)


def load_dataset(data_directory, name, rows=None, shuffle=False):
    """Standardised features with gamma = 1/d, except for mnist, adult, ijcnn1 and reuters."""
    feature_count = 784 if name == "mnist" else None
    X, y = load_svmlight_file(
        str(Path(data_directory) / f"{name}.svm.gz"), n_features=feature_count
    )
    order = np.random.default_rng(0).permutation(len(y)) if shuffle else np.arange(len(y))
    order = order[: rows or (20_000 if name == "diamonds" else None)]
    if name == "reuters":
        return Dataset(X[order], y[order], 1.0, False)
    X, y = X[order].toarray(), y[order]
    if name == "mnist":
        return Dataset(X / 255, y, 255**2 / (X.shape[1] * X.var()), False)
    if name in ("adult", "ijcnn1"):
        return Dataset(X, y, 0.05 if name == "adult" else 2.0, False)
    is_regression = name in REGRESSION_DATASETS
    return Dataset(
        standardise_columns(X),
        standardise_columns(y) if is_regression else y,
        1 / X.shape[1],
        is_regression,
    )


def build_problem(data, C, loss=None, rank=None, bias=True):
    """C sum(loss) + c'Kc / 2, with the hinge or the epsilon-insensitive loss by default."""
    kernels = {
        "rbf": ck.RBF(data.gamma),
        "poly": ck.Polynomial(3, data.gamma, 1.0),
        "linear": ck.Linear(),
    }
    K = ck.Gram(data.X, kernels[data.kernel], rank=rank)
    c = cp.Variable(len(data.y))
    loss = loss or (ck.epsilon_insensitive.with_params(eps=EPS) if data.is_regression else ck.hinge)
    z = K @ c + cp.Variable() if bias else K @ c
    return cp.Problem(cp.Minimize(C * cp.sum(loss(z, data.y)) + ck.kernel_quad(c, K) / 2))


def measure_time(function, time_budget=1.5, max_runs=5):
    """The minimum time over the runs that fit in `time_budget` seconds, and the last result."""
    times = []
    while not times or (sum(times) < time_budget and len(times) < max_runs):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def measure_peak_bytes(function):
    """The peak of the memory that Python and NumPy allocate. Tracing is too slow for timing."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def compute_geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))
