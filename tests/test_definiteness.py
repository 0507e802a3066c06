"""A given matrix or function is checked on all its rows, unless the user declares otherwise."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from models import build_model, make_sine_dataset, solve_to_optimality
from pytest import approx
from sklearn.metrics.pairwise import rbf_kernel

import cvxkernel as ck
from cvxkernel.errors import IndefiniteError
from cvxkernel.estimators import KernelClassifier
from cvxkernel.kernels import definiteness

ROW_COUNT = 600
X, Y, LABELS = make_sine_dataset(ROW_COUNT)
# Each 2 x 2 minor is positive, and the lowest eigenvalue is -0.8.
INDEFINITE_BLOCK = np.array([[1, 0.9, 0.9], [0.9, 1, -0.9], [0.9, -0.9, 1]])


@pytest.fixture(params=["clipping", "factorization", "lanczos"])
def method(request, monkeypatch):
    """Puts ROW_COUNT on each side of the size limits."""
    monkeypatch.setattr(definiteness, "SAMPLE_SIZE", 100)
    monkeypatch.setattr(definiteness, "MAX_CLIPPED_ROWS", ROW_COUNT - (request.param != "clipping"))
    monkeypatch.setattr(
        definiteness, "MAX_FACTORIZED_ROWS", ROW_COUNT - (request.param == "lanczos")
    )
    return request.param


def make_function_gram(K, **options):
    def look_up_entries(A, B):
        return K[np.ix_(A[:, 0].astype(int), B[:, 0].astype(int))]

    return ck.Gram(np.arange(len(K)), look_up_entries, **options)


for_each_source = pytest.mark.parametrize("make_gram", [ck.Gram.from_matrix, make_function_gram])


def make_matrix_with_unsampled_defect():
    K = rbf_kernel(X)
    rows = np.setdiff1d(np.arange(ROW_COUNT), definiteness.sample_rows(ROW_COUNT))[[0, 200, -1]]
    K[rows] = K[:, rows] = 0
    K[np.ix_(rows, rows)] = INDEFINITE_BLOCK
    return K


@for_each_source
def test_defect_in_three_rows_is_found(method, make_gram):
    with pytest.raises(IndefiniteError):
        make_gram(make_matrix_with_unsampled_defect()) @ Y


@for_each_source
def test_large_rows_do_not_hide_a_defect(method, make_gram):
    scale = np.where(np.arange(ROW_COUNT) % 50 == 25, 1e5, 1.0)
    with pytest.raises(IndefiniteError):
        make_gram(make_matrix_with_unsampled_defect() * np.outer(scale, scale)) @ Y


@for_each_source
@pytest.mark.parametrize("decimals", [2, 6])
def test_matrix_rounded_to_decimals_is_refused(method, make_gram, decimals):
    with pytest.raises(IndefiniteError):
        make_gram(rbf_kernel(X, gamma=0.01).round(decimals)) @ Y


@for_each_source
def test_one_asymmetric_entry_is_found(method, make_gram):
    K = rbf_kernel(X)
    K[590, 3] += 1e-3
    with pytest.raises(ck.CvxKernelError, match=r"not symmetric: K\[3, 590\]"):
        make_gram(K) @ Y


@for_each_source
@pytest.mark.parametrize(
    "K", [rbf_kernel(X), X @ X.T, np.eye(ROW_COUNT), np.zeros((ROW_COUNT, ROW_COUNT))]
)
def test_semidefinite_matrix_is_accepted_unchanged(method, make_gram, K):
    gram = make_gram(K)
    assert gram.notes == [definiteness.LANCZOS_NOTE] * (method == "lanczos")
    assert gram @ Y == approx(K @ Y)


def test_float32_matrix_is_repaired(method):
    K = rbf_kernel(X, gamma=0.01).astype(np.float32)
    gram = ck.Gram.from_matrix(K)
    assert "repaired" in gram.notes[0]
    assert np.linalg.eigvalsh(gram.matrix)[0] > -1e-12 and np.abs(gram.matrix - K).max() < 1e-5


@for_each_source
@pytest.mark.parametrize("is_general", [False, True])
def test_assumption_is_stated_by_solution_and_certificate(make_gram, is_general):
    model = build_model(make_gram(rbf_kernel(X[:30]), assume_psd=True), LABELS[:30])
    problem = cp.Problem(model.problem.objective, [cp.norm(model.c) <= 1] * is_general)
    solution = solve_to_optimality(problem, (None, None), tol=1e-6)
    assert "assume_psd=True" in solution.reason
    assert definiteness.ASSUMED in solution.certificate.notes


@for_each_source
def test_only_assume_psd_skips_the_check(method, make_gram):
    K = make_matrix_with_unsampled_defect()
    assert make_gram(K, assume_psd=True) @ Y == approx(K @ Y)


def test_estimators_forward_assume_psd():
    K, y = rbf_kernel(X[:30]), LABELS[:30]
    for kernel, data in ("precomputed", K), (rbf_kernel, X[:30]):
        for assume_psd in False, True:
            model = KernelClassifier(kernel=kernel, assume_psd=assume_psd).fit(data, y)
            assert (definiteness.ASSUMED in model.certificate_.notes) == assume_psd


def test_large_sparse_quad_form_is_checked():
    size = 2500
    differences = sp.eye_array(size - 1, size) - sp.eye_array(size - 1, size, k=1)
    laplacian, x = sp.csc_array(differences.T @ differences), cp.Variable(size)

    def make_problem(matrix):
        cost = cp.quad_form(x, matrix, assume_PSD=True) + cp.sum_squares(x - 1)
        return cp.Problem(cp.Minimize(cost))

    assert ck.dual(make_problem(laplacian)).multipliers
    with pytest.raises(IndefiniteError):
        ck.dual(make_problem(laplacian - 1e-7 * sp.eye_array(size)))
