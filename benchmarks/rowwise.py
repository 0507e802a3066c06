"""Row-wise losses: a seeded sweep against hand-written cvxpy, and times at several sizes.

python benchmarks/rowwise.py [--quick] [--models N] [--rows N ...]
"""

import argparse
import time
import warnings

import cvxpy as cp
import numpy as np
from sklearn.metrics.pairwise import rbf_kernel

import cvxkernel as ck

MAX_REFERENCE_ROWS = 300  # Clarabel takes minutes on larger models


def select_score(Z, Y):
    return cp.sum(cp.multiply(Y, Z), axis=1)


CLASS_LOSSES = {
    "multinomial": ck.multinomial.definition,
    "crammer_singer": ck.crammer_singer.definition,
    "squared margin": lambda Z, Y: cp.square(
        cp.pos(cp.max(Z + 1 - Y, axis=1) - select_score(Z, Y))
    ),
    "top-2": lambda Z, Y: cp.pos(cp.sum_largest(Z + 1 - Y, 2, axis=1) / 2 - select_score(Z, Y)),
}
REAL_LOSSES = {
    "tube": lambda Z, Y: cp.pos(cp.norm(Z - Y, axis=1) - 0.2 * Y.std()),
    "distance": lambda Z, Y: cp.norm(Z - Y, axis=1),
    "huber": lambda Z, Y: cp.huber(cp.norm(Z - Y, axis=1), 0.5 * Y.std()),
    "norm_inf": lambda Z, Y: cp.norm(Z - Y, "inf", axis=1),
    "largest errors": lambda Z, Y: cp.square(cp.sum_largest(cp.abs(Z - Y), 2, axis=1)),
}
LOSSES = CLASS_LOSSES | REAL_LOSSES


def make_data(rng, name, row_count, feature_count, output_count):
    X = rng.normal(size=(row_count, feature_count))
    Y = np.sin(X @ rng.normal(size=(feature_count, output_count)) / feature_count**0.5)
    Y += 0.3 * rng.normal(size=Y.shape)
    labels = np.append(np.arange(output_count), Y.argmax(axis=1)[output_count:])
    return X, np.eye(output_count)[labels] if name in CLASS_LOSSES else Y


def solve_model(name, X, Y, gamma, lam, tol=1e-8):
    K = ck.Gram(X, ck.RBF(gamma) if gamma else ck.Linear())
    c, b = cp.Variable(Y.shape), cp.Variable((1, Y.shape[1]))
    objective = cp.sum(LOSSES[name](K @ c + b, Y)) + lam / 2 * ck.kernel_quad(c, K)
    return ck.solve(cp.Problem(cp.Minimize(objective)), "NATIVE", tol=tol)


def solve_reference(name, X, Y, gamma, lam):
    """The objective at Clarabel's point, which is an upper bound on the optimum."""
    values, vectors = np.linalg.eigh(rbf_kernel(X, gamma=gamma) if gamma else X @ X.T)
    is_kept = values > 1e-14 * values[-1]
    F = vectors[:, is_kept] * np.sqrt(values[is_kept])
    W, b = cp.Variable((F.shape[1], Y.shape[1])), cp.Variable((1, Y.shape[1]))
    objective = cp.sum(LOSSES[name](F @ W + b, Y)) + lam / 2 * cp.sum_squares(W)
    try:
        with warnings.catch_warnings(action="ignore"):
            cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL)
    except cp.SolverError:
        return np.nan
    return np.nan if objective.value is None else objective.value


def run_sweep(model_count):
    certified_count = false_count = compared_count = 0
    for seed in range(model_count):
        rng = np.random.default_rng(seed)
        name = list(LOSSES)[seed % len(LOSSES)]
        X, Y = make_data(rng, name, *rng.integers([10, 1, 3], [50, 6, 6]))
        Y = Y if name in CLASS_LOSSES else 10 ** rng.uniform(-1, 2) * (Y + rng.normal())
        gamma, lam = 10 ** rng.uniform(-1.5, 0.5) * (rng.random() > 0.2), 10 ** rng.uniform(-3, 2)
        solution = solve_model(name, X, Y, gamma, lam)
        expected = solve_reference(name, X, Y, gamma, lam)
        is_certified = solution.status == "optimal"
        is_false = is_certified and solution.value > expected + 2e-8 * solution.certificate.scale
        if is_false or not is_certified:
            print(
                f"seed {seed}, {name}, lam {lam:.0e}: {solution.status}", solution.value, expected
            )
        certified_count, false_count = certified_count + is_certified, false_count + is_false
        compared_count += bool(np.isclose(solution.value, expected, rtol=1e-5, atol=0))
    print(
        f"{model_count} models: {certified_count} certified, {false_count} false claims, "
        f"{compared_count} within 1e-5 of Clarabel"
    )


def measure_sizes(row_counts):
    for row_count in row_counts:
        for name in ("multinomial", "crammer_singer", "tube"):
            X, Y = make_data(np.random.default_rng(0), name, row_count, 10, 4)
            start = time.perf_counter()
            solution = solve_model(name, X, Y, 0.1, 1.0, 1e-8 if row_count < 5000 else 1e-6)
            line = (
                f"{name}, n = {row_count}: {time.perf_counter() - start:.2f} s, {solution.status}"
            )
            if row_count <= MAX_REFERENCE_ROWS:
                start = time.perf_counter()
                error = abs(solution.value / solve_reference(name, X, Y, 0.1, 1.0) - 1)
                line += f"; Clarabel {time.perf_counter() - start:.2f} s, differs by {error:.0e}"
            print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--models", type=int)
    parser.add_argument("--rows", type=int, nargs="*")
    options = parser.parse_args()
    run_sweep((60 if options.quick else 500) if options.models is None else options.models)
    measure_sizes(options.rows or ([200, 1000] if options.quick else [300, 1000, 10_000]))
