"""ck.solve against LIBSVM and oneDAL on the 13 cases. Every gap is recomputed in NumPy."""

import numpy as np
import scipy.sparse as sp
from cases import (
    CASES,
    EPS,
    build_problem,
    compute_geometric_mean,
    load_dataset,
    measure_time,
    print_header,
    print_row,
    run_benchmark,
)
from sklearn import svm
from sklearn.metrics.pairwise import pairwise_kernels

import cvxkernel as ck


def import_reference_libraries():
    from sklearnex import svm as onedal

    return {"LIBSVM": svm, "oneDAL": onedal}


def make_reference_estimator(library, data, C):
    common_params = {
        "C": C,
        "kernel": data.kernel,
        "gamma": data.gamma,
        "coef0": 1.0,
        "cache_size": 4000,
    }
    return (
        library.SVR(epsilon=EPS, **common_params)
        if data.is_regression
        else library.SVC(**common_params)
    )


def compute_relative_gap(data, C, c, b, P):
    """(primal - dual) / primal."""
    X, y, support = data.X, data.y, np.flatnonzero((c != 0) | (P != 0))
    options = {"metric": data.kernel, "gamma": data.gamma, "coef0": 1.0, "filter_params": True}
    tiles = (
        pairwise_kernels(X[k : k + 1000], X[support], **options) for k in range(0, y.size, 1000)
    )
    Kc, KP = np.concatenate([tile @ np.column_stack([c, P])[support] for tile in tiles]).T
    is_in_box = np.abs(P).max() <= C * (1 + 1e-6) and (
        data.is_regression or (P * y).max() < 1e-9 * C
    )
    if not is_in_box or abs(P.sum()) > 1e-5 * np.abs(P).sum():
        return np.inf
    losses = np.abs(Kc + b - y) - EPS if data.is_regression else 1 - y * (Kc + b)
    primal = C * np.maximum(losses, 0).sum() + c @ Kc / 2
    dual = -P @ y - data.is_regression * EPS * np.abs(P).sum() - P @ KP / 2
    return (primal - dual) / primal


def measure_reference_fit(library, data, C):
    seconds, fit = measure_time(
        lambda: make_reference_estimator(library, data, C).fit(data.X, data.y)
    )
    c = np.zeros(len(data.y))
    c[fit.support_] = sp.csr_array(fit.dual_coef_).toarray()[0]
    return seconds, compute_relative_gap(data, C, c, float(np.ravel(fit.intercept_)[0]), -c)


def measure_native_solve(data, C, tol):
    seconds, solution = measure_time(lambda: ck.solve(build_problem(data, C), tol=tol))
    gap = compute_relative_gap(data, C, solution.c, solution.b, solution.P)
    if solution.status != "optimal" or gap > tol:
        raise SystemExit(f"Not certified: {solution.status}, with a recomputed gap of {gap:.1e}.")
    return seconds


def generate_held_out_cases(data_directory):
    """Data, kernels, widths and values of C that the solver was not tuned on."""
    for name, rows, kernel, gamma_factor, C in [
        ("svmguide1", None, "rbf", 8, 2),
        ("reuters", None, "rbf", 1, 10),
        ("reuters", None, "linear", 1, 1),
        ("magic", 10_000, "poly", 1, 1),
        ("letter", 10_000, "poly", 1, 10),
        ("diamonds", 8000, "poly", 0.2, 1),
        ("mnist", None, "poly", 1, 1),
        ("adult", 10_000, "linear", 1, 1),
        ("spambase", None, "linear", 1, 1),
        ("letter", 10_000, "rbf", 16, 10),
        ("magic", 10_000, "rbf", 0.1, 1000),
        ("ijcnn1", 20_000, "rbf", 1, 0.03),
        ("deliveries", 5000, "rbf", 8, 1),
    ]:
        data = load_dataset(data_directory, name, rows, shuffle=True)
        title = f"{name}, {data.y.size} rows, {kernel}" + f", gamma x {gamma_factor}" * (
            gamma_factor != 1
        )
        yield title, data._replace(kernel=kernel, gamma=gamma_factor * data.gamma), C


def generate_small_cases(data_directory):
    for name, rows, C in [
        ("phoneme", 1500, 10), ("svmguide1", 3000, 10), ("spambase", 4000, 1), ("magic", 6000, 10),
        ("letter", 8000, 1), ("adult", 9000, 10), ("ijcnn1", 11_000, 10), ("deliveries", 4000, 1),
        ("diamonds", 7000, 10),
    ]:  # fmt: skip
        yield f"{name}, {rows} rows", load_dataset(data_directory, name, rows, shuffle=True), C


def compare_solvers(cases):
    print_header(
        "case", "C", "LIBSVM", "oneDAL", "their gap", "ours", "ratio", "ours, 1e-6", "ratio"
    )
    ratios = []
    for name, data, C in cases:
        references = [
            measure_reference_fit(library, data, C)
            for library in import_reference_libraries().values()
        ]
        fastest, gap = min(references)
        equal_gap_seconds, tight_seconds = (
            measure_native_solve(data, C, min(gap, 1e-2)),
            measure_native_solve(data, C, 1e-6),
        )
        ratios.append([fastest / equal_gap_seconds, fastest / tight_seconds])
        times = [seconds for seconds, _ in references]
        print_row(
            name,
            C,
            *times,
            f"{gap:.0e}",
            equal_gap_seconds,
            ratios[-1][0],
            tight_seconds,
            ratios[-1][1],
        )
    at_gap, at_tight = map(compute_geometric_mean, np.transpose(ratios))
    print_row("geometric mean", *[""] * 5, at_gap, "", at_tight)


if __name__ == "__main__":
    parts = {
        "cases": lambda data_directory: compare_solvers(
            (name, load_dataset(data_directory, name), C) for name, C in CASES
        ),
        "small": lambda data_directory: compare_solvers(generate_small_cases(data_directory)),
        "others": lambda data_directory: compare_solvers(generate_held_out_cases(data_directory)),
    }
    run_benchmark(__doc__, parts)
