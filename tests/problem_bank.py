"""Varied DCP problems. Each function gives an objective and constraints with a unique optimum."""

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

import cvxkernel as ck

BANK = {}
rng = np.random.default_rng(3)
A, b, costs = rng.normal(size=(12, 5)), rng.normal(size=12), rng.normal(size=5)
S, M = A.T @ A / 12, rng.normal(size=(4, 3))
X, labels, classes = A[:, :2], np.sign(b), np.arange(12) % 3
t = np.linspace(0, 1, 12)


def register_problem(build):
    BANK[build.__name__] = lambda: cp.Problem(*build(cp.Variable(5)))
    return build


@register_problem
def linear_program(x):
    return cp.Minimize(costs @ x), [A @ x <= 1 + b**2, x >= -3, x <= 3]


@register_problem
def standard_form_lp(x):
    return cp.Maximize(costs @ x + 2), [A[:2] @ x == A[:2].sum(axis=1), x >= 0, cp.sum(x) <= 9]


@register_problem
def quadratic_program(x):
    return cp.Minimize(cp.quad_form(x, S) + costs @ x), [x >= 0, cp.sum(x) == 1]


@register_problem
def singular_quadratic(x):
    return cp.Minimize(cp.quad_form(x, A[:2].T @ A[:2]) + costs @ x), [cp.abs(x) <= 1]


@register_problem
def least_squares(x):
    return (cp.Minimize(cp.sum_squares(A @ x - b)),)


@register_problem
def lasso(x):
    return (cp.Minimize(cp.sum_squares(A @ x - b) / 2 + 0.7 * cp.norm1(x)),)


@register_problem
def elastic_net(x):
    return (cp.Minimize(cp.sum(cp.huber(A @ x - b)) + cp.norm1(x) + cp.sum_squares(x)),)


@register_problem
def group_lasso(x):
    return (cp.Minimize(cp.sum_squares(A @ x - b) + 2 * (cp.norm(x[:2]) + cp.norm(x[2:]))),)


@register_problem
def total_variation(x):
    return (cp.Minimize(cp.sum_squares(x - costs) + 0.6 * cp.tv(x)),)


@register_problem
def image_denoising(_):
    U = cp.Variable(M.shape)
    return (cp.Minimize(cp.sum_squares(U - M) + 0.3 * cp.tv(U)),)


@register_problem
def chebyshev_fit(x):
    return (cp.Minimize(cp.norm_inf(A @ x - b)),)


@register_problem
def p_norm_fit(x):
    return (cp.Minimize(cp.pnorm(A @ x - b, 3)),)


@register_problem
def portfolio(_):
    w = cp.Variable(5, nonneg=True)
    return cp.Maximize(costs @ w - 2 * cp.quad_form(w, S)), [cp.sum(w) == 1]


@register_problem
def value_at_risk(x):
    return cp.Minimize(cp.sum_largest(A @ x, 3) + cp.sum_squares(x) / 9), [cp.sum(x) == 1]


@register_problem
def maximum_entropy(x):
    return cp.Maximize(cp.sum(cp.entr(x))), [cp.sum(x) == 1, np.arange(5) @ x <= 1.2]


@register_problem
def analytic_centre(x):
    return (cp.Maximize(cp.sum(cp.log(2 - A @ x)) + cp.sum(cp.log(3 - cp.abs(x)))),)


@register_problem
def geometric_program(x):
    return cp.Minimize(cp.log_sum_exp(A @ x + b)), [cp.log_sum_exp(-x) <= 1.5, cp.norm(x) <= 2]


@register_problem
def second_order_cone(x):
    return cp.Minimize(costs @ x), [cp.SOC(x[0] + 9, A @ x - b), x[1] == 0.2]


@register_problem
def exponential_cone(x):
    return cp.Minimize(x[2] + cp.sum_squares(x - 1)), [cp.ExpCone(x[0], x[1], x[2])]


@register_problem
def power_cone(x):
    return cp.Minimize(cp.sum_squares(x - np.arange(5))), [cp.PowCone3D(x[0], x[1], x[2], 0.3)]


@register_problem
def semidefinite(_):
    Z = cp.Variable((5, 5), symmetric=True)
    return cp.Minimize(cp.trace(S @ Z)), [Z >> 0, cp.trace(Z) == 1]


@register_problem
def nearest_correlation(_):
    Z = cp.Variable((3, 3), PSD=True)
    return cp.Minimize(cp.sum_squares(Z - 2 * M[:3])), [cp.diag(Z) == 1]


@register_problem
def inverse_covariance(_):
    Z = cp.Variable((3, 3), symmetric=True)
    return (cp.Maximize(cp.log_det(Z) - cp.trace(S[:3, :3] @ Z) - 0.1 * cp.sum(cp.abs(Z))),)


@register_problem
def low_rank(_):
    U = cp.Variable(M.shape)
    return (cp.Minimize(cp.normNuc(U) + cp.sum_squares(U - M) / 2),)


@register_problem
def bounded_variables(_):
    x = cp.Variable(5, bounds=[-0.1, np.array([0.1, np.inf, 1, 0, 2])])
    return (cp.Minimize(cp.norm(A @ x - b)),)


@register_problem
def transport(_):
    plan = cp.Variable(M.shape, nonneg=True)
    limits = [cp.sum(plan, axis=1) == 1, cp.sum(plan, axis=0) <= np.array([1.3, 1.4, 1.5])]
    return cp.Minimize(cp.sum(cp.multiply(M, plan))), limits


@register_problem
def sparse_data(x):
    return cp.Minimize(cp.norm1(sp.csr_array(A * (A > 0)) @ x - b)), [cp.sum_squares(x) <= 0.1]


@register_problem
def written_in_a_loop(x):
    cost = sum(cp.square(A[i] @ x - b[i]) for i in range(12))
    return cp.Minimize(cost), [cp.abs(x[i]) <= 0.1 for i in range(5)]


@register_problem
def multiclass_logistic(_):
    K, C = ck.Gram(X, ck.RBF(2.0)), cp.Variable((12, 3))
    fit = cp.sum(cp.log_sum_exp(K @ C, axis=1)) - cp.sum(cp.multiply(np.eye(3)[classes], K @ C))
    return (cp.Minimize(fit + 0.2 * ck.kernel_quad(C, K)),)


def two_kernels(penalty):
    grams = [ck.Gram(A, ck.Laplacian(2.0, columns=[k])) for k in (0, 1)]
    cs = [cp.Variable(12), cp.Variable(12)]
    fit = cp.sum(ck.squared(grams[0] @ cs[0] + grams[1] @ cs[1] + cp.Variable(), b))
    return (cp.Minimize(fit + 0.3 * sum(map(penalty, cs, grams))),)


@register_problem
def additive_model(_):
    return two_kernels(ck.kernel_quad)


@register_problem
def multiple_kernel_learning(_):
    return two_kernels(ck.kernel_norm)


@register_problem
def pairwise_ranking(_):
    K, c = ck.Gram(X, ck.RBF(2.0)), cp.Variable(12)
    better, worse = np.nonzero(b[:, None] > b + 1)
    return (
        cp.Minimize(
            cp.sum(cp.pos(1 - (K @ c)[better] + (K @ c)[worse]) ** 2) + ck.kernel_quad(c, K)
        ),
    )


@register_problem
def monotone_fit(_):
    K, c = ck.Gram(t, ck.Laplacian(3.0)), cp.Variable(12)
    z = K @ c + cp.Variable()
    return cp.Minimize(cp.sum(ck.squared(z, 3 * t + b)) + 0.1 * ck.kernel_quad(c, K)), [
        cp.diff(z) >= 0
    ]


@register_problem
def non_crossing_quantiles(_):
    K, C = ck.Gram(t, ck.Laplacian(3.0)), cp.Variable((12, 2))
    z = K @ C
    fit = sum(cp.sum(ck.pinball(z[:, k], b, tau=tau)) for k, tau in enumerate([0.3, 0.7]))
    return cp.Minimize(fit + 0.3 * ck.kernel_quad(C, K)), [z[:, 0] + 0.2 <= z[:, 1]]


@register_problem
def sparse_coefficients(_):
    K, c = ck.Gram(X, ck.RBF(2.0)), cp.Variable(12)
    return (cp.Minimize(cp.sum(ck.logistic(K @ c, labels)) + 0.1 * cp.norm1(c)),)


@register_problem
def norm_ball(_):
    K, c = ck.Gram(X, ck.RBF(2.0)), cp.Variable(12)
    return cp.Minimize(cp.sum(ck.logistic(K @ c, labels))), [ck.kernel_quad(c, K) <= 2]


@register_problem
def semi_parametric(x):
    K, c = ck.Gram(t, ck.Laplacian(3.0)), cp.Variable(12)
    return (cp.Minimize(cp.sum(ck.huber(K @ c + A @ x, b)) + ck.kernel_quad(c, K)),)


@register_problem
def diagonal_scaling(_):
    D = cp.Variable((3, 3), diag=True)
    return cp.Minimize(cp.sum_squares(D - M[:3])), [cp.max(cp.abs(D[::2] - 0.1)) <= 0.2]
