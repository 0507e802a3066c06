"""Searches and leave-one-out, against scikit-learn."""

import numpy as np
from cases import (
    compute_geometric_mean,
    load_dataset,
    measure_time,
    print_header,
    print_row,
    run_benchmark,
)
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, LeaveOneOut, cross_val_score
from sklearn.svm import SVC

from cvxkernel.estimators import KernelClassifierCV

DATASETS = "phoneme", "magic", "letter", "spambase", "ijcnn1", "adult", "mnist"
CS, GAMMA_FACTORS = np.logspace(-2, 3, 8), np.logspace(-1, 1, 5)


def compare_grid_searches(name, X, y, gamma):
    """Print both times, and the grid's own score of each choice. Returns the ratio of the times."""
    grid = {"C": CS.tolist(), "gamma": (gamma * GAMMA_FACTORS).tolist()}
    reference_seconds, reference = measure_time(
        lambda: GridSearchCV(SVC(), grid, n_jobs=-1).fit(X, y)
    )
    seconds, search = measure_time(lambda: KernelClassifierCV(param_grid=grid).fit(X, y))
    results, ratio = reference.cv_results_, reference_seconds / seconds
    score = results["mean_test_score"][results["params"].index(search.best_params_)]
    scores = f"{reference.best_score_:.4f}", f"{score:.4f}"
    print_row(name, len(y), reference_seconds, seconds, ratio, *scores)
    return ratio


def benchmark_grid(data_directory):
    print_header("data", "rows", "GridSearchCV", "ours", "ratio", "their best", "ours")
    ratios = [
        compare_grid_searches(name, *load_dataset(data_directory, name, rows, shuffle=True)[:3])
        for name in DATASETS
        for rows in (3000, 5000)
    ]
    print_row("geometric mean", "", "", "", compute_geometric_mean(ratios), "", "")
    X, y = load_digits(return_X_y=True)
    compare_grid_searches("digits", X, y, 1 / (X.shape[1] * X.var()))


def benchmark_leave_one_out(data_directory):
    print_header("data", "rows", "SVC refits", "ours", "ratio", "different predictions")
    for name in DATASETS[:4]:
        X, y, gamma, *_ = load_dataset(data_directory, name, 2000, True)
        reference_seconds, expected = measure_time(
            lambda: cross_val_score(SVC(gamma=gamma), X, y, cv=LeaveOneOut(), n_jobs=-1)
        )
        search = KernelClassifierCV(Cs=[1.0], gamma=gamma, cv=LeaveOneOut())
        seconds, _ = measure_time(lambda: search.fit(X, y))
        difference_count = np.count_nonzero(search.scores_[:, 0] != expected)
        ratio = reference_seconds / seconds
        print_row(name, len(y), reference_seconds, seconds, ratio, difference_count)


def benchmark_C(data_directory):
    print_header("data", "GridSearchCV", "ours", "ratio", "their best", "ours")
    Cs, ratios = np.logspace(-2, 3, 20), []
    for name in DATASETS:
        X, y, *_ = load_dataset(data_directory, name, 5000, shuffle=True)
        reference_seconds, grid = measure_time(
            lambda: GridSearchCV(SVC(), {"C": Cs}, n_jobs=-1).fit(X, y)
        )
        seconds, search = measure_time(lambda: KernelClassifierCV(Cs=Cs).fit(X, y))
        selected_score = grid.cv_results_["mean_test_score"][Cs == search.C_][0]
        ratios.append(reference_seconds / seconds)
        print_row(
            name,
            reference_seconds,
            seconds,
            ratios[-1],
            f"{grid.best_score_:.4f}",
            f"{selected_score:.4f}",
        )
    print_row("geometric mean", "", "", compute_geometric_mean(ratios), "", "")


if __name__ == "__main__":
    run_benchmark(
        __doc__, {"C": benchmark_C, "grid": benchmark_grid, "loo": benchmark_leave_one_out}
    )
