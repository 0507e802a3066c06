"""Several outputs and several kernels in the standard form."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.linalg import block_diag
from sklearn.metrics.pairwise import rbf_kernel

import cvxkernel as ck
from cvxkernel.kernels.stacked import GramBlock, StackedGram
from cvxkernel.operators.composite import make_row_operator

RNG = np.random.default_rng(0)
X, X_NEW = RNG.normal(size=(30, 2)), RNG.normal(size=(7, 2))
Y = np.c_[np.sin(X[:, 0]), X[:, 1] ** 2] + 0.1 * RNG.normal(size=(30, 2))


@pytest.mark.parametrize("row_map", ["identity", "one point per row", "general"])
def test_row_operator_matches_the_dense_matrix(row_map):
    rng = np.random.default_rng(1)
    grams = ck.Gram(X, ck.RBF(0.5)), ck.Gram(X[:9], ck.Linear())
    stack = StackedGram([GramBlock(grams[0], 2), GramBlock(grams[1], 1, 0.3)])
    K = block_diag(*[rbf_kernel(X, gamma=0.5)] * 2, 0.3 * X[:9] @ X[:9].T)
    A = {
        "identity": np.eye(69),
        "one point per row": np.c_[np.kron(rng.normal(size=(3, 2)), np.eye(30)), np.eye(90, 9)],
        "general": sp.random_array((50, 69), density=0.1, rng=rng).toarray(),
    }[row_map]
    operator, Q = make_row_operator(stack.operator, sp.csr_array(A)), A @ K @ A.T
    rows, columns, weights = rng.choice(len(A), 40), rng.permutation(len(A))[:20], rng.random(20)
    expected = Q[np.ix_(rows, columns)]
    np.testing.assert_allclose(operator.compute_block(rows, columns), expected, atol=1e-12)
    product = operator.multiply_block(rows, columns, weights)
    np.testing.assert_allclose(product, expected @ weights, atol=1e-12)
    np.testing.assert_allclose(stack.factor.F @ stack.factor.F.T, K, atol=1e-12)


def build_two_output_model():
    K, c, b = ck.Gram(X, ck.RBF(0.5)), cp.Variable((30, 2)), cp.Variable((1, 2))
    lam = cp.Parameter(pos=True, value=0.5)
    loss = cp.sum(ck.epsilon_insensitive(K @ c + b, Y, eps=0.3))
    problem = cp.Problem(cp.Minimize(loss + lam / 2 * ck.kernel_quad(c, K)))
    return problem, lam, lambda: rbf_kernel(X_NEW, X, gamma=0.5) @ c.value + b.value


def build_two_kernel_model():
    K1, K2 = ck.Gram(X, ck.RBF(0.5)), ck.Gram(X, ck.RBF(3.0))
    c1, c2, b, lam = cp.Variable(30), cp.Variable(30), cp.Variable(), cp.Parameter(pos=True)
    lam.value = 0.5
    loss = cp.sum(ck.epsilon_insensitive(K1 @ c1 + K2 @ c2 + b, Y[:, 0], eps=0.2))
    problem = cp.Problem(
        cp.Minimize(loss + lam * ck.kernel_quad(c1, K1) + 3 * ck.kernel_quad(c2, K2))
    )

    def predict():
        first, second = (rbf_kernel(X_NEW, X, gamma=gamma) for gamma in (0.5, 3.0))
        return first @ c1.value + second @ c2.value + b.value

    return problem, lam, predict


@pytest.mark.parametrize("build_model", [build_two_output_model, build_two_kernel_model])
def test_every_interface_accepts_the_model(build_model, tmp_path):
    problem, lam, predict = build_model()
    expected = problem.solve(cp.CLARABEL)
    solution = ck.solve(problem, solver="NATIVE")
    assert solution.status == "optimal"
    assert solution.value == pytest.approx(expected, rel=1e-6)
    assert problem.objective.value == pytest.approx(solution.value, rel=1e-10)
    np.testing.assert_allclose(solution.predict(X_NEW), predict(), atol=1e-10)
    assert 0 < solution.support.size < 30

    ck.save(solution, tmp_path / "model.cvxk")
    np.testing.assert_allclose(
        ck.load(tmp_path / "model.cvxk").predict(X_NEW), predict(), atol=1e-10
    )
    assert ck.certify(problem) and ck.certify(problem, c=solution.c)
    assert ck.certify(problem, P=solution.P)
    assert not ck.certify(problem, values={x: 0.9 * v for x, v in solution.values.items()})
    report = ck.cross_check(problem, ["CLARABEL", "NATIVE"], {"ours": solution})
    assert [row.status for row in report.rows] == ["certified"] * 4
    assert "agree" in str(report)

    dual = ck.dual(problem)
    assert dual.solve(cp.CLARABEL) == pytest.approx(expected, rel=1e-6)
    dual.recover()
    assert problem.objective.value == pytest.approx(expected, rel=1e-5)
    last = ck.path(problem, lam, [2.0, 0.5], solver="NATIVE")[-1]
    assert last.value == pytest.approx(expected, rel=1e-6)
