"""Sparse kernels at several widths against `SVC`, and derivative constraints against cvxpy.

python benchmarks/kernels.py [--quick] [--rows N]
"""

import argparse
import time

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from sklearn.preprocessing import normalize
from sklearn.svm import SVC

import cvxkernel as ck
from cvxkernel.estimators import KernelClassifier

NONZERO_COUNT, GRID_SIZE = 50, 100


def measure_call(function, *arguments, repeat_count=1, **options):
    """The shortest time in seconds, and the last result."""
    times = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        result = function(*arguments, **options)
        times.append(time.perf_counter() - start)
    return min(times), result


def make_sparse_dataset(row_count, width, is_zipf):
    rng, size = np.random.default_rng(0), row_count * NONZERO_COUNT
    indices = (width ** rng.random(size) - 1) if is_zipf else rng.integers(width, size=size)
    indptr = NONZERO_COUNT * np.arange(row_count + 1, dtype=np.int32)
    X = sp.csr_array((rng.random(size), indices.astype(np.int32), indptr), (row_count, width))
    X.sum_duplicates()
    X = normalize(X)
    scores = X @ rng.normal(size=width)
    return X, scores > np.median(scores)


def compare_sparse_fits(row_count, exponents):
    print("| columns | width | RBF, s | Laplacian, s | SVC with RBF, s | decision difference |")
    print("|---|---|---|---|---|---|")
    for is_zipf in False, True:
        for exponent in exponents:
            X, y = make_sparse_dataset(row_count, 2**exponent, is_zipf)
            rbf, laplacian = (
                measure_call(KernelClassifier(kernel=kernel).fit, X, y, repeat_count=3)
                for kernel in (ck.RBF(1.0), ck.Laplacian(0.1))
            )
            peer = measure_call(SVC(gamma=1.0).fit, X, y)
            assert rbf[1].certificate_.ok and laplacian[1].certificate_.ok
            difference = rbf[1].decision_function(X[:100]) - peer[1].decision_function(X[:100])
            print(
                f"| {'Zipf' if is_zipf else 'uniform'} | 2^{exponent} | {rbf[0]:.3f} | "
                f"{laplacian[0]:.3f} | {peer[0]:.3f} | {np.abs(difference).max():.0e} |"
            )


def compare_shape_constraints(row_count):
    rng, grid = np.random.default_rng(0), np.linspace(0, 2, GRID_SIZE)
    t = rng.uniform(0, 2, row_count)
    y = t**2 + 0.4 * rng.normal(size=row_count)

    def make_gram():
        return ck.Gram(t, ck.RBF(5.0), derivatives=[ck.Derivative(grid, k) for k in (1, 2)])

    def build_problem(f, penalty):
        loss = cp.sum_squares(f[:row_count] + cp.Variable() - y) / 2
        return cp.Problem(cp.Minimize(loss + 0.005 * penalty), [f[row_count:] >= 0])

    def solve_natively():
        K = make_gram()
        c = cp.Variable(K.n)
        return ck.solve(build_problem(K @ c, ck.kernel_quad(c, K)), tol=1e-8)

    seconds, solution = measure_call(solve_natively, repeat_count=3)
    matrix = np.array(make_gram())
    c = cp.Variable(len(matrix))
    problem = build_problem(matrix @ c, cp.quad_form(c, cp.psd_wrap(matrix)))
    peer_seconds, value = measure_call(problem.solve, solver=cp.CLARABEL)
    print(f"\nMonotone and convex fit of {row_count} rows")
    print(f"cvxkernel: {seconds:.3f} s, {solution.status}, {solution.value:.8g}")
    print(f"cvxpy with an array K: {peer_seconds:.3f} s, {problem.status}, {value:.8g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer widths")
    parser.add_argument("--rows", type=int, default=3000, help="the constrained fit has a third")
    arguments = parser.parse_args()
    compare_sparse_fits(arguments.rows, (14, 20) if arguments.quick else (8, 11, 14, 17, 20, 24))
    compare_shape_constraints(arguments.rows // 3)
