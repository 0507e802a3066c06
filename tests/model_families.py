"""Families of kernel models, each declared once for cvxkernel and for hand-written cvxpy.

A builder takes a toolkit and a `Case`. Variant 0 is the usual formulation of a family.
"""

from typing import NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.linalg.lapack import dpstrf
from scipy.sparse.csgraph import laplacian
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neighbors import kneighbors_graph

import cvxkernel as ck


class Case(NamedTuple):
    X: np.ndarray
    targets: np.ndarray
    labels: np.ndarray
    gamma: float
    lam: float = 1.0
    variant: int = 0

    def select(self, *options):
        return options[self.variant % len(options)]


class Function(NamedTuple):
    """K c, c'Kc and its square root."""

    values: cp.Expression
    quad: cp.Expression
    norm: cp.Expression


def compute_factor(K):
    lower, order, rank, _ = dpstrf(K, tol=1e-14, lower=True)
    return sp.csr_array(np.tril(lower[:, :rank])[np.argsort(order)])


class ArrayToolkit:
    """Built-in cvxpy with an array K."""

    def declare_function(self, X, gamma, *columns):
        K, c = rbf_kernel(X, gamma=gamma), cp.Variable((len(X), *columns))
        outputs = [c[:, k] for k in range(columns[0])] if columns else [c]
        quad = sum(cp.quad_form(x, cp.psd_wrap(K)) for x in outputs)
        return Function(K @ c, quad, cp.norm(cp.vec(compute_factor(K).T @ c, order="F")))

    def make_quad(self, c, X, gamma):
        return cp.quad_form(c, cp.psd_wrap(rbf_kernel(X, gamma=gamma)))

    def hinge(self, z, y):
        return cp.pos(1 - cp.multiply(y, z))

    def logistic(self, z, y):
        return cp.logistic(-cp.multiply(y, z))

    def pinball(self, z, y, tau):
        return cp.maximum(tau * (y - z), (tau - 1) * (y - z))

    def epsilon_insensitive(self, z, y, eps):
        return cp.pos(cp.abs(z - y) - eps)


class FactorToolkit(ArrayToolkit):
    """Built-in cvxpy in w = F'c, with one variable for F w: the most accurate formulation."""

    def declare_function(self, X, gamma, *columns):
        F = compute_factor(rbf_kernel(X, gamma=gamma))
        w = cp.Variable((F.shape[1], *columns))
        return Function(F @ w, cp.sum_squares(w), cp.norm(cp.vec(w, order="F")))

    def make_quad(self, c, X, gamma):
        return cp.sum_squares(compute_factor(rbf_kernel(X, gamma=gamma)).T @ c)


class LibraryToolkit:
    """cvxkernel's atoms and losses."""

    hinge, logistic, pinball, epsilon_insensitive = map(
        staticmethod, (ck.hinge, ck.logistic, ck.pinball, ck.epsilon_insensitive)
    )

    def declare_function(self, X, gamma, *columns):
        K, c = ck.Gram(X, ck.RBF(gamma)), cp.Variable((len(X), *columns))
        return Function(K @ c, ck.kernel_quad(c, K), ck.kernel_norm(c, K))

    def make_quad(self, c, X, gamma):
        return ck.kernel_quad(c, ck.Gram(X, ck.RBF(gamma)))


def make_problem(objective, *constraints):
    return cp.Problem(cp.Minimize(objective), list(constraints))


def declare_model(kit, case, *columns):
    """The function with a bias, and its penalty."""
    function = kit.declare_function(case.X, case.gamma, *columns)
    bias = cp.Variable((1, *columns) if columns else ())
    return function.values + bias, case.lam / 2 * function.quad


def make_one_hot(case, class_count):
    ranks = case.targets.argsort().argsort()
    return np.eye(class_count)[ranks * class_count // len(ranks)]


def make_tasks(case):
    return case.targets[:, None] + np.c_[np.zeros(len(case.X)), case.X[:, 0], -case.X[:, 1]]


def build_multinomial(kit, case):
    count = case.select(5, 3)
    (F, penalty), Y = declare_model(kit, case, count), make_one_hot(case, count)
    return make_problem(
        cp.sum(cp.log_sum_exp(F, axis=1)) - cp.sum(cp.multiply(Y, F)) + penalty / 10
    )


def build_crammer_singer(kit, case):
    count = case.select(5, 3)
    (F, penalty), Y = declare_model(kit, case, count), make_one_hot(case, count)
    return make_problem(cp.sum(cp.max(F + 1 - Y, axis=1)) - cp.sum(cp.multiply(Y, F)) + penalty)


def build_noncrossing_quantiles(kit, case):
    levels = case.select([0.1, 0.3, 0.5, 0.7, 0.9], [0.45, 0.55], [0.05, 0.5, 0.95])
    F, penalty = declare_model(kit, case, len(levels))
    loss = sum(cp.sum(kit.pinball(F[:, k], case.targets, tau=tau)) for k, tau in enumerate(levels))
    return make_problem(loss + penalty, F[:, :-1] <= F[:, 1:])


def build_coupled_tasks(kit, case):
    (F, penalty), similarity = declare_model(kit, case, 3), case.select(0.5, 0.9, 0.0)
    coupling = np.linalg.cholesky((1 - similarity) * np.eye(3) + similarity)
    loss = kit.epsilon_insensitive(F @ coupling.T, make_tasks(case), eps=0.1)
    return make_problem(cp.sum(loss) + penalty)


def build_multi_output_svr(kit, case):
    F, penalty = declare_model(kit, case, 3)
    distances = cp.norm(F - make_tasks(case), axis=1)
    return make_problem(cp.sum(cp.pos(distances - case.select(0.2, 0.6))) + penalty)


def build_additive(kit, case):
    count = min(5, case.X.shape[1])
    parts = [kit.declare_function(case.X[:, j::count], 5 * case.gamma) for j in range(count)]
    f, growth = sum(part.values for part in parts) + cp.Variable(), case.select(1.0, 3.0, 0.3)
    penalty = sum(case.lam * growth**j * part.quad for j, part in enumerate(parts)) / 2
    return make_problem(cp.sum(case.select(kit.hinge, kit.logistic)(f, case.labels)) + penalty)


def build_multiple_kernel_learning(kit, case):
    parts = [kit.declare_function(case.X, factor * case.gamma) for factor in (0.1, 1.0, 10.0)]
    f, norms = sum(part.values for part in parts) + cp.Variable(), [part.norm for part in parts]
    loss = cp.sum(case.select(kit.hinge, kit.logistic)(f, case.labels))
    penalty, *constraints = case.select(
        [cp.square(sum(norms)) / 2],
        [cp.square(cp.hstack(norms) @ np.array([0.5, 1.0, 0.8]))],
        [sum(norms)],
        [cp.square(cp.pnorm(cp.hstack(norms), 1.5)) / 2],
        [0, sum(norms) <= 3],
        [sum(norms) / 2 + sum(part.quad for part in parts) / 4],
        [cp.power(sum(norms), 1.5)],
    )
    return make_problem(loss + case.lam * penalty, *constraints)


def build_top_k(kit, case):
    (f, penalty), n, t = declare_model(kit, case), len(case.X), cp.Variable()
    hinge, tube = kit.hinge(f, case.labels), kit.epsilon_insensitive(f, case.targets, eps=0.1)
    loss = case.select(
        cp.sum_largest(hinge, n // 3),
        cp.sum_largest(tube, n // 4),
        n * cp.cvar(kit.pinball(f, case.targets, tau=0.3), 0.73),
        n / 2 * t + cp.sum(cp.pos(hinge - t)),
        n / 10 * cp.max(tube),
        n / 10 * cp.norm_inf(f - case.targets),
    )
    return make_problem(loss + penalty)


def build_least_squares_svm(kit, case):
    (f, penalty), n = declare_model(kit, case), len(case.X)
    errors, z = cp.Variable(n), cp.Variable(n)
    loss, *constraints = case.select(
        [cp.sum_squares(errors) / 2, cp.multiply(case.labels, f) == 1 - errors],
        [cp.sum(cp.huber(errors)), 3 * errors == case.targets - z, z == f],
        [cp.sum(cp.exp(z / 2)) - (case.labels > 0) @ z, z == f, z <= 1],
        [cp.sum(kit.hinge(f + errors, case.labels)) + cp.sum_squares(errors)],
    )
    return make_problem(loss + penalty, *constraints)


def build_norm_ball(kit, case):
    function = kit.declare_function(case.X, case.gamma)
    f, radius = function.values + cp.Variable(), len(case.X) ** 0.5 / 3
    hinge, logistic = (cp.sum(loss(f, case.labels)) for loss in (kit.hinge, kit.logistic))
    objective, *constraints = case.select(
        [logistic, function.quad <= radius**2],
        [hinge, function.norm <= radius],
        [hinge + case.lam * function.norm],
        [hinge + case.lam * function.quad, 2 * function.norm <= radius],
        [cp.sum_squares(f - case.targets), function.norm <= radius / 2],
        [logistic + case.lam * function.norm],
    )
    return make_problem(objective, *constraints)


def build_laplacian_svm(kit, case):
    (f, penalty), graph = declare_model(kit, case), kneighbors_graph(case.X, 6)
    L = laplacian((graph + graph.T) / 2, normed=case.select(False, True, False))
    labelled = slice(len(case.X) // 5)
    loss = cp.sum(kit.hinge(f[labelled], case.labels[labelled]))
    roughness = cp.quad_form(f, cp.psd_wrap(case.select(L, L, L @ L)))
    return make_problem(loss + penalty + 0.01 * roughness)


def build_svm_dual(kit, case):
    (X, targets, y, gamma, lam, _), n = case, len(case.X)
    alpha, other = cp.Variable(n), cp.Variable(n, bounds=[0, 1])
    c = case.select(*[cp.multiply(y, alpha)] * 4, alpha - other, alpha)
    cost, *constraints = case.select(
        [-cp.sum(alpha), alpha <= 1, y @ alpha == 0],
        [cp.sum_squares(alpha) / 4 - cp.sum(alpha), y @ alpha == 0],
        [0, alpha <= 1, y @ alpha == 0, cp.sum(alpha) >= n / 4],
        [-cp.sum(alpha), alpha[y > 0] <= 2, 2 * alpha[y < 0] <= 1],
        [0.1 * cp.sum(alpha + other) - targets @ c, alpha <= 1, cp.sum(c) == 0],
        [0, cp.sum(alpha) == 1],
    )
    return make_problem(kit.make_quad(c, X, gamma) / (2 * lam) + cost, alpha >= 0, *constraints)


def build_kernel_mean_matching(kit, case):
    (X, gamma), n = (case.X, case.gamma), len(case.X)
    weights, shifted = cp.Variable(n), X[X[:, 0] > 0][:500] + 0.1
    cost = -n * rbf_kernel(X, shifted, gamma=gamma).mean(axis=1) @ weights
    quad = kit.make_quad(weights - case.select(0.0, 0.0, 1.0), X, gamma)
    slack = case.select(n / 10, n / 1000)
    constraints = weights >= 0, weights <= 10, cp.abs(cp.sum(weights) - n) <= slack
    return make_problem(quad / 2 + cost, *constraints)


def build_monotone_convex(kit, case):
    n, t = len(case.X), 1 + np.tanh(case.X[:, 0])
    function = kit.declare_function(np.r_[t, np.linspace(0, 2, 100)][:, None], 5.0)
    f = function.values + cp.Variable()
    loss = cp.sum_squares(f[:n] - t**2 - 0.4 * case.X[:, 1]) / 2
    constraints = [cp.diff(f[n:], order) >= 0 for order in case.select([1, 2], [1])]
    return make_problem(loss + 0.005 * case.lam * function.quad, *constraints)


def declare_sparse_model(kit, case):
    """An l1 penalty on c, which needs a conic solver."""
    product = kit.declare_function(case.X, case.gamma).values
    loss = cp.sum(kit.hinge(product + cp.Variable(), case.labels))
    return make_problem(loss + cp.norm1(product.variables()[0]))


def declare_cox_model(kit, case):
    """A partial likelihood, which needs a conic solver. By hand, f is a variable of its own."""
    function, n = kit.declare_function(case.X[case.targets.argsort()], case.gamma), len(case.X)
    f = function.values if isinstance(kit, LibraryToolkit) else cp.Variable(n)
    loss = sum(cp.log_sum_exp(f[i:]) - f[i] for i in range(0, n, 2))
    links = [] if f is function.values else [f == function.values]
    return make_problem(loss + case.lam / 2 * function.quad, *links)


NATIVE_FAMILIES = {
    name.removeprefix("build_"): builder
    for name, builder in list(globals().items())
    if name.startswith("build_")
}


def make_random_case(rng, row_count, variant):
    X = rng.normal(size=(row_count, rng.integers(2, 7)))
    targets = np.sin(X @ rng.normal(size=X.shape[1])) + X[:, 0] + 0.3 * rng.normal(size=row_count)
    labels = np.where(targets > np.median(targets), 1.0, -1.0)
    gamma, lam = 10 ** rng.uniform(-0.5, 0.5) / X.shape[1], 10 ** rng.uniform(-1.5, 0.5)
    return Case(X, targets, labels, gamma, lam, variant)


def solve_by_hand(builder, case):
    """The hand-written problem, solved by Clarabel."""
    problem = builder(FactorToolkit(), case)
    problem.solve(cp.CLARABEL)
    return problem


def find_false_claim(builder, case, problem, solution, reference):
    """What is wrong with a solution of `problem`, judged by hand-written cvxpy; None if nothing."""
    if solution.certificate is None:
        return f"status {solution.status}" if reference.status == cp.OPTIMAL else None
    tolerance = 1e-6 * max(abs(solution.value), 1.0)
    if reference.status == cp.OPTIMAL and solution.certificate.dual > reference.value + tolerance:
        return f"the bound {solution.certificate.dual} exceeds the optimum {reference.value}"
    if solution.status != cp.OPTIMAL:
        return None
    if reference.status == cp.OPTIMAL and solution.value > reference.value + tolerance:
        return f"the value {solution.value} exceeds the optimum {reference.value}"
    written = builder(ArrayToolkit(), case)
    for variable, own in zip(written.variables(), problem.variables(), strict=True):
        variable.value = solution.values[own]
    if abs(written.objective.value - solution.value) > 0.1 * tolerance:
        return f"the value is {written.objective.value}, not {solution.value}"
    violation = max((np.max(k.violation()) for k in written.constraints), default=0.0)
    return f"a constraint is violated by {violation:.0e}" if violation > 1e-6 else None


def run_random_model(seed, sizes, family=None):
    """A description, the native solver's solution, and its false claim or None."""
    rng, names = np.random.default_rng(seed), list(NATIVE_FAMILIES)
    name, variant = (family, seed) if family else (names[seed % len(names)], seed // len(names))
    builder, case = NATIVE_FAMILIES[name], make_random_case(rng, rng.integers(*sizes), variant)
    problem = builder(LibraryToolkit(), case)
    solution = ck.solve(problem, solver="NATIVE")
    false_claim = find_false_claim(builder, case, problem, solution, solve_by_hand(builder, case))
    return f"seed {seed}, {name}, variant {variant}, {len(case.X)} rows", solution, false_claim
