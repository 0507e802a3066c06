"""Each operator against an explicit matrix, and `memory=` against measured allocations."""

import dataclasses
import tracemalloc
from fractions import Fraction

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from pytest import approx
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel

import cvxkernel as ck
from cvxkernel.operators import factors
from cvxkernel.operators.base import ALL, KernelOperator
from cvxkernel.operators.cached import CachedOperator, RowCache
from cvxkernel.operators.composite import SeparableOperator
from cvxkernel.operators.congruence import CongruenceOperator
from cvxkernel.operators.dense import DenseOperator, make_dense_operator
from cvxkernel.operators.features import FeatureOperator
from cvxkernel.operators.pairwise import PairwiseOperator
from cvxkernel.operators.product_memo import reuse_products
from cvxkernel.operators.rbf import LaplacianOperator, RBFOperator
from cvxkernel.operators.support_cache import SupportCache
from cvxkernel.operators.triangle import LowerTriangle
from cvxkernel.operators.weighted_gram import compute_weighted_gram, is_faster_as_sparse

pytestmark = pytest.mark.compiled

X = np.random.default_rng(0).normal(size=(600, 5))
KERNEL, K = ck.RBF(0.2), rbf_kernel(X, gamma=0.2)
DIFFERENCES = sp.csr_array(sp.eye_array(599, 600) - sp.eye_array(599, 600, k=1))
REPEATS = sp.vstack([sp.eye_array(600)] * 2, format="csr")
PAIRWISE = PairwiseOperator(KERNEL, X, X)


class MinimalOperator(KernelOperator):
    shape = K.shape

    def make_tile_reader(self, columns, dtype):
        return lambda rows: K[np.ix_(rows, columns)]


CASES = {
    "minimal": (MinimalOperator(), K),
    "pairwise": (PAIRWISE, K),
    "rbf": (RBFOperator(KERNEL, X, 0.2), K),
    "features": (FeatureOperator(X), X @ X.T),
    "dense BLAS": (DenseOperator(K), K),
    "dense compensated": (make_dense_operator(K[:512, :512]), K[:512, :512]),
    "dense compiled": (make_dense_operator(K[:513, :513]), K[:513, :513]),
    "cached": (CachedOperator(PAIRWISE, RowCache(PAIRWISE), np.arange(600)), K),
    "whole support cache": (SupportCache(PAIRWISE, 600), K),
    "full support cache": (SupportCache(PAIRWISE, 270), K),
    "dense Laplacian": (
        LaplacianOperator(ck.Laplacian(0.2), X + 50, 0.2),
        laplacian_kernel(X, gamma=0.2),
    ),
    "differences": (CongruenceOperator(PAIRWISE, DIFFERENCES), DIFFERENCES @ K @ DIFFERENCES.T),
    "separable": (
        SeparableOperator(PAIRWISE, np.arange(600) // 2, X),
        np.kron(K[:300, :300], np.ones((2, 2))) * (X @ X.T),
    ),
    "repeats": (CongruenceOperator(PAIRWISE, REPEATS), REPEATS @ K @ REPEATS.T),
}


@pytest.mark.parametrize("is_submatrix", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_operator_implements_the_whole_interface(name, is_submatrix, rng):
    operator, expected = CASES[name]
    if is_submatrix:
        rows = rng.permutation(len(expected))[:400]
        operator, expected = operator.select_submatrix(rows), expected[np.ix_(rows, rows)]
    size = len(expected)
    for count in (7, 300):
        rows, columns = rng.permutation(size)[:count], rng.permutation(size)[:count]
        block = expected[np.ix_(rows, columns)]
        for dtype, tolerance in (np.float64, 1e-11), (np.float32, 1e-3):
            actual = operator.compute_block(rows, columns, dtype)
            assert actual.dtype == dtype and np.abs(actual - block).max() < tolerance
            for weights in rng.normal(size=count), rng.normal(size=(count, 2)):
                actual = operator.multiply_block(rows, columns, weights, dtype)
                assert actual == approx(block @ weights, abs=tolerance)
    x = rng.normal(size=rows.size)
    assert operator.make_product(rows, np.float64)(x) == approx(expected[np.ix_(rows, rows)] @ x)
    c = rng.normal(size=size)
    assert operator.diagonal == approx(np.diagonal(expected))
    assert np.abs(operator.to_array() - expected).max() < 1e-11
    assert operator.compute_quadratic_form(c)[0] == approx(c @ expected @ c)
    assert operator.multiply_block(ALL, ALL, operator.merge_duplicates(c)) == approx(expected @ c)
    assert 0 < operator.estimate_product_error(c).max() < 1e-11
    assert (operator.features is not None) == (name == "features")


@pytest.mark.parametrize("size", [127, 128, 129, 600])
def test_lower_triangle_holds_each_entry(size):
    values, starts = LowerTriangle.from_operator(PAIRWISE.select_submatrix(np.arange(size)))
    rows, columns = np.tril_indices(size)
    assert values[starts[rows] + columns] == approx(K[rows, columns], abs=1e-14)


@pytest.mark.parametrize(
    ("row_count", "density", "is_sparse"),
    [(3999, 0.1, False), (4000, 0.19, True), (4000, 0.21, False)],
)
def test_weighted_gram_matches_the_dense_product(row_count, density, is_sparse, rng):
    F = sp.random_array((row_count, 100), density=density, format="csr", rng=rng)
    Z, rows = rng.normal(size=(row_count, 2)), rng.permutation(row_count)[:3000]
    G, weights = np.hstack([F.toarray(), Z])[rows], rng.random(rows.size)
    assert is_faster_as_sparse(F) == is_sparse
    assert compute_weighted_gram([F, Z], weights, rows) == approx(G.T * weights @ G, abs=1e-10)


def test_sparse_projection_has_no_cancellation_error(rng):
    """Sorted signs make the partial sums large, and the columns differ in scale."""
    F = sp.csr_array(rng.random((4000, 3)) * [1e-9, 1.0, 1e9])
    c = np.repeat([1.0, -1.0], 2000) * (1 + rng.random(4000))
    exact = [float(sum(map(lambda a, b: Fraction(a) * Fraction(b), x, c))) for x in F.T.toarray()]
    assert FeatureOperator(F).project_coefficients(c) == approx(exact, rel=1e-15)


@pytest.mark.parametrize(("gamma", "is_compiled"), [(0.2, True), (5.0, False)])
def test_dense_laplacian_is_compiled_only_where_that_is_accurate(gamma, is_compiled):
    gram = ck.Gram(X + 1e6, ck.Laplacian(gamma))
    assert isinstance(gram.operator, LaplacianOperator) == is_compiled
    assert np.abs(gram.matrix - laplacian_kernel(X + 1e6, gamma=gamma)).max() < 1e-14


def compute_rbf(A, B):
    return rbf_kernel(A, B, gamma=0.5)


def build_problem(gram, loss, y):
    c, lam = cp.Variable(gram.n), cp.Parameter(pos=True, value=1.0)
    cost = cp.sum(loss(gram @ c, y)) + lam / 2 * ck.kernel_quad(c, gram)
    return cp.Problem(cp.Minimize(cost)), lam


def measure_solve(points, kernel, loss, **options):
    problem, _ = build_problem(ck.Gram(points, kernel), loss, np.sign(points[:, 0]))
    tracemalloc.start()
    try:
        solution = ck.solve(problem, solver="NATIVE", **options)
        return solution, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("kernel", "loss"), [(compute_rbf, ck.hinge), (ck.Laplacian(0.5), ck.squared)]
)
def test_memory_caps_the_measured_peak(kernel, loss, rng):
    points, memory = rng.normal(size=(2500, 2)), 2**22
    measure_solve(points[:600], kernel, loss)  # loads the compiled loops
    uncapped, uncapped_peak = measure_solve(points, kernel, loss)
    capped, capped_peak = measure_solve(points, kernel, loss, memory=memory)
    workspace = 2**25 if kernel is compute_rbf else 2**23  # tiles, and the definiteness test
    assert capped_peak < memory + workspace < 8 * len(points) ** 2 < uncapped_peak
    assert capped.status == "optimal" and capped.value == approx(uncapped.value, rel=1e-5)


def test_indefinite_function_is_refused_within_a_small_budget(rng):
    with pytest.raises(ck.CvxKernelError, match="not positive semidefinite"):
        measure_solve(
            rng.normal(size=(1200, 2)), lambda A, B: compute_rbf(A, B) - 0.3, ck.hinge, memory=2**20
        )


def test_gram_is_immutable_and_a_path_leaves_it_unchanged():
    gram = ck.Gram(X, KERNEL)
    with pytest.raises(dataclasses.FrozenInstanceError):
        gram.rank = 3
    problem, lam = build_problem(gram, ck.hinge, np.sign(X[:, 0]))
    ck.solve(problem)
    operator, attributes = gram.operator, dict(vars(gram))
    ck.path(problem, lam, [0.5, 0.2])
    assert gram.with_cache(100).operator.cache_bytes > 0
    assert gram.operator is operator and operator.cache_bytes == 0
    assert all(value is attributes[name] for name, value in vars(gram).items())


def test_subclass_of_a_builtin_kernel_is_checked_whatever_its_module():
    class Negated(ck.RBF):
        __module__ = ck.RBF.__module__

        def pairwise(self, A, B):
            return super().pairwise(A, B) - 0.9

    with pytest.raises(ck.CvxKernelError, match="not positive semidefinite"):
        ck.Gram(X, Negated()) @ X[:, 0]


def test_unreachable_tolerance_does_not_factorize_beyond_the_cap(rng):
    points = rng.normal(size=(1000, 2))
    measure_solve(points[:600], KERNEL, ck.squared, tol=1e-18)  # loads numba and SymPy
    solution, peak = measure_solve(points, KERNEL, ck.squared, memory=2**21, tol=1e-18)
    assert solution.status == "optimal_inaccurate" and peak < 8 * len(points) ** 2


@pytest.mark.compiled
@pytest.mark.parametrize("column_count", [8, 9])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-3)])
def test_stored_matrix_multiplies_several_columns(column_count, dtype, tolerance, rng):
    half = rng.normal(size=(1031, 1031))
    matrix, columns = (half + half.T).astype(dtype), rng.permutation(1031)[:603]
    weights = rng.normal(size=(columns.size, column_count))
    product = DenseOperator(matrix).multiply_block(slice(5, None), columns, 1e-9 * weights)
    assert np.abs(1e9 * product - matrix[5:, columns] @ weights).max() < tolerance


@pytest.mark.parametrize("is_iterative", [False, True])
def test_coefficients_of_a_sparse_factor_have_the_least_norm(is_iterative, rng, monkeypatch):
    monkeypatch.setattr(factors, "_MAX_INVERTED_COLUMNS", 40 - is_iterative)
    F, w = sp.random_array((90, 40), density=0.2, format="csr", rng=rng), rng.normal(size=(40, 2))
    expected = np.linalg.lstsq(F.T.toarray(), w)[0]
    assert factors.Factor(F).compute_coefficients(w) == approx(expected, abs=1e-8)


def test_a_wide_sparse_model_is_certified_without_a_dense_matrix():
    x, size = cp.Variable(100_000), 100_000
    problem = cp.Problem(cp.Minimize(cp.sum_squares(x)), [sp.eye_array(size).tocsr() @ x >= 1])
    assert ck.certify(problem, values={x: np.ones(size)})


@pytest.mark.parametrize("solver", [cp.CLARABEL, cp.OSQP])
def test_plain_cvxpy_solves_a_quadratic_form_of_the_function(solver):
    L, values = np.diag(np.arange(1.0, 31)), []
    for matrix in ck.Gram(X[:30], KERNEL), K[:30, :30]:
        f = matrix @ cp.Variable(30)
        cost = cp.sum_squares(f - X[:30, 0]) + cp.quad_form(f, L)
        values.append(cp.Problem(cp.Minimize(cost)).solve(solver))
    assert values[0] == approx(values[1], rel=1e-4)


def test_a_product_is_reused_only_for_the_same_c_within_its_context(rng, monkeypatch):
    operator, c, counts = PairwiseOperator(KERNEL, X, X), rng.normal(size=600), []
    multiply = operator.multiply_block
    monkeypatch.setattr(operator, "multiply_block", lambda *x: [counts.append(1), multiply(*x)][1])
    with reuse_products():
        operator.multiply_coefficients(c)[:] = 0.0
        assert operator.multiply_coefficients(c) == approx(K @ c) and len(counts) == 1
        c[0] += 1.0
        assert operator.multiply_coefficients(c) == approx(K @ c) and len(counts) == 2
    assert operator.multiply_coefficients(c) == approx(K @ c) and len(counts) == 3
