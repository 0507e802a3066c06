"""Models at the limits of the rewrites into the standard form, against hand-written cvxpy."""

import cvxpy as cp
import numpy as np
import pytest

import cvxkernel as ck

N = 12
RNG = np.random.default_rng(0)
X, X_NEW = RNG.normal(size=(N, 3)), RNG.normal(size=(4, 3))
LABELS, TARGETS = np.where(np.arange(N) % 2, 1.0, -1.0), np.sin(X[:, 0]) + 2
COVARIANCE = np.cov(X.T) + 1
FACTOR = RNG.normal(size=(N, N)) / N**0.5
WIDE_FEATURES = RNG.normal(size=(2, N, 110))  # together, more than the unpenalised limit


def compute_rbf(A, gamma=0.5):
    return np.exp(-gamma * ((A[:, None] - X) ** 2).sum(axis=-1))


def solve_and_compare(build_problem):
    """`build_problem(K, c, penalty)` is solved with kernel atoms, and with arrays by Clarabel."""
    matrix, c = compute_rbf(X), cp.Variable(N)
    expected = build_problem(matrix, c, cp.sum_squares(np.linalg.cholesky(matrix).T @ c))
    expected.solve(solver=cp.CLARABEL)
    K, c = ck.Gram(X, ck.RBF(gamma=0.5)), cp.Variable(N)
    solution = ck.solve(build_problem(K, c, ck.kernel_quad(c, K)))
    assert solution.status == expected.status == cp.OPTIMAL
    assert solution.value == pytest.approx(expected.value, rel=1e-6)
    return solution, c.value


def minimize(objective, *constraints):
    return cp.Problem(cp.Minimize(objective), list(constraints))


@pytest.mark.parametrize("has_loss", [True, False])
def test_bounded_linear_model_with_quad_form_predicts_its_own_function(has_loss):
    w, b = cp.Variable(3, bounds=[-1, 1]), cp.Variable(bounds=[-3, 3])
    penalty, f = cp.quad_form(w, COVARIANCE), X @ w + b
    if has_loss:
        problem = minimize(penalty + cp.sum(ck.hinge(f, LABELS)))
    else:
        problem = minimize(penalty, cp.multiply(LABELS, f) >= -1, cp.sum(w) >= 0.1)
    solution = ck.solve(problem)
    assert solution.status == cp.OPTIMAL
    np.testing.assert_allclose(solution.predict(X_NEW), X_NEW @ w.value + b.value)


def test_bounds_keep_their_multipliers_when_a_coupling_is_at_the_end_of_its_range():
    w, slopes = cp.Variable(3), np.array([1.0, 2.0, -3.0])
    bound = w >= 0
    objective = cp.quad_form(w, COVARIANCE) + slopes @ w + cp.square(w[0] + w[1] + 1)
    assert ck.solve(minimize(objective, bound), solver="NATIVE").status == cp.OPTIMAL
    gradient = 2 * COVARIANCE @ w.value + slopes + 2 * (w.value[:2].sum() + 1) * np.array([1, 1, 0])
    np.testing.assert_allclose(bound.dual_value, gradient, atol=1e-4)


def test_ridge_variable_with_a_linear_cost_through_an_equality_is_bounded():
    def build_problem(K, c, penalty):
        u, v, e = cp.Variable(110), cp.Variable(110), cp.Variable(N)
        first, second = WIDE_FEATURES[0] @ u, WIDE_FEATURES[1] @ v
        loss = cp.sum_squares(K @ c + first + second - TARGETS)
        ridges = cp.sum_squares(u) + cp.sum_squares(v)
        return minimize(penalty + loss + ridges + cp.sum(e), e == first)

    solve_and_compare(build_problem)


def test_ridge_on_the_coefficients_of_a_second_kernel():
    def build_problem(K, c, penalty):
        d, u = cp.Variable(N), cp.Variable(220)
        loss = cp.sum_squares(K @ c + K @ d + np.hstack(WIDE_FEATURES) @ u - TARGETS)
        return minimize(penalty + loss + cp.sum_squares(d) + cp.sum_squares(u))

    solve_and_compare(build_problem)


def test_equality_with_the_kernel_product_of_a_defined_variable():
    def build_problem(K, c, penalty):
        d, u = cp.Variable(N), cp.Variable(N)
        return minimize(penalty + cp.sum_squares(K @ c - TARGETS), d == K @ c, u == K @ d)

    solve_and_compare(build_problem)


def test_bound_on_a_quadratic_form_of_the_function():
    def build_problem(K, c, penalty):
        bound = cp.quad_form(K @ c, FACTOR @ FACTOR.T) <= 1
        return minimize(penalty + cp.sum_squares(K @ c - TARGETS), bound)

    solve_and_compare(build_problem)


def test_norm_ball_of_infinite_radius():
    def build_problem(K, c, penalty):
        bounds = [ck.kernel_norm(c, K) <= np.inf] if isinstance(K, ck.Gram) else []
        return minimize(penalty + cp.sum_squares(K @ c - TARGETS), *bounds)

    solve_and_compare(build_problem)


def test_threshold_of_a_maximum_is_not_the_bias():
    solution, c = solve_and_compare(
        lambda K, c, penalty: minimize(penalty + 5 * cp.max(TARGETS - K @ c))
    )
    assert solution.bias is None
    np.testing.assert_allclose(solution.predict(X_NEW), compute_rbf(X_NEW) @ c)


def test_index_with_a_new_axis():
    def build_problem(K, c, penalty):
        B = cp.Variable(2)
        loss = cp.sum_squares(K @ c - TARGETS + cp.sum(B[None]))
        return minimize(penalty + loss + cp.sum_squares(B), B[None] >= 0.5)

    solve_and_compare(build_problem)
