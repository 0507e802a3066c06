"""Seeded random kernel models, each declared with cvxkernel atoms and in plain cvxpy."""

from typing import NamedTuple

import cvxpy as cp
import numpy as np
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics import pairwise

import cvxkernel as ck


def build_margin_deficit(z, y):
    return 1 - cp.multiply(y, z)


def build_tube_excess(z, y, eps):
    return cp.pos(cp.abs(z - y) - eps)


# name: (targets, cvxkernel loss, reference in plain cvxpy); s is the scale of the targets
LOSSES = {
    "hinge": (
        "labels",
        lambda z, y, s: ck.hinge(z, y),
        lambda z, y, s: cp.pos(build_margin_deficit(z, y)),
    ),
    "hinge^2": (
        "labels",
        lambda z, y, s: ck.generalized_hinge(z, y, u=2),
        lambda z, y, s: cp.pos(build_margin_deficit(z, y)) ** 2,
    ),
    "hinge^1.5": (
        "labels",
        lambda z, y, s: ck.generalized_hinge(z, y, u=1.5),
        lambda z, y, s: cp.pos(build_margin_deficit(z, y)) ** 1.5,
    ),
    "hinge^3": (
        "labels",
        lambda z, y, s: ck.generalized_hinge(z, y, u=3),
        lambda z, y, s: cp.pos(build_margin_deficit(z, y)) ** 3,
    ),
    "logistic": (
        "labels",
        lambda z, y, s: ck.logistic(z, y),
        lambda z, y, s: cp.logistic(build_margin_deficit(z, y) - 1),
    ),
    "exponential": (
        "labels",
        lambda z, y, s: ck.exponential(z, y),
        lambda z, y, s: cp.exp(build_margin_deficit(z, y) - 1),
    ),
    "vapnik": (
        "real",
        lambda z, y, s: ck.epsilon_insensitive(z, y, eps=0.1 * s),
        lambda z, y, s: build_tube_excess(z, y, 0.1 * s),
    ),
    "kappa": (
        "real",
        lambda z, y, s: ck.generalized_insensitive(z, y, kappa=cp.square, eps=0.1 * s),
        lambda z, y, s: build_tube_excess(z, y, 0.1 * s) ** 2,
    ),
    "beta": (
        "real",
        lambda z, y, s: ck.svr_loss(z, y, beta=lambda t: cp.exp(t / s), eps=0.1 * s),
        lambda z, y, s: cp.exp(cp.abs(z - y) / s - 0.1),
    ),
    "squared": ("real", lambda z, y, s: ck.squared(z, y), lambda z, y, s: (z - y) ** 2 / 2),
    "absolute": ("real", lambda z, y, s: ck.absolute(z, y), lambda z, y, s: cp.abs(z - y)),
    "huber": (
        "real",
        lambda z, y, s: ck.huber(z, y, delta=0.2 * s),
        lambda z, y, s: cp.huber(z - y, 0.2 * s) / 2,
    ),
    "pinball": (
        "real",
        lambda z, y, s: ck.pinball(z, y, tau=0.8),
        lambda z, y, s: 0.8 * cp.pos(y - z) + 0.2 * cp.pos(z - y),
    ),
    "poisson": (
        "counts",
        lambda z, y, s: ck.poisson(z, y),
        lambda z, y, s: cp.exp(z) - cp.multiply(y, z),
    ),
}


class Case(NamedTuple):
    description: str
    problem: cp.Problem
    K: np.ndarray
    lam: float
    has_bias: bool
    fit: object  # z -> the weighted sum of the losses, by hand


def make_random_kernel(rng, X):
    gamma = 10 ** rng.uniform(-1.5, 1) / X.var(axis=0).sum()
    return [
        (ck.RBF(gamma), pairwise.rbf_kernel(X, gamma=gamma)),
        (ck.Laplacian(gamma**0.5), pairwise.laplacian_kernel(X, gamma=gamma**0.5)),
        (ck.Linear(), X @ X.T),
        (
            ck.Polynomial(3, gamma / 10, 1.0),
            pairwise.polynomial_kernel(X, degree=3, gamma=gamma / 10),
        ),
        (ck.Matern(gamma**-0.5, 2.5), Matern(gamma**-0.5, nu=2.5)(X)),
    ][rng.choice(5, p=[0.4, 0.15, 0.2, 0.15, 0.1])]


def make_random_case(seed, sizes=(5, 120)):
    rng = np.random.default_rng(seed)
    n, d = rng.integers(*sizes), rng.integers(1, 8)
    X = rng.normal(size=(n, d))
    if rng.random() < 0.3:
        X[n // 2 :] = X[rng.integers(0, n // 2, n - n // 2)]
    signal = (
        np.sin(2 * X[:, 0]) + 0.5 * X[:, -1] + rng.choice([0.01, 0.3, 1.0]) * rng.normal(size=n)
    )
    X *= 10 ** rng.uniform(-1, 1)
    name, scale = rng.choice(list(LOSSES)), 10 ** rng.uniform(-2, 2)
    targets, loss, reference_loss = LOSSES[name]
    labels = np.where(signal > np.median(signal), 1, -1)
    y = {"labels": labels, "real": scale * signal, "counts": np.ceil(np.exp(signal))}[targets]
    weights = rng.integers(0, 4, n) * rng.uniform(0.5, 2, n) if rng.random() < 0.4 else np.ones(n)
    weights[[labels.argmin(), labels.argmax()]] = 1.0
    (kernel, K), lam, has_bias = (
        make_random_kernel(rng, X),
        10 ** rng.uniform(-6, 4),
        rng.random() < 0.7,
    )
    gram, c = ck.Gram(X, kernel), cp.Variable(n)
    z = gram @ c + cp.Variable() if has_bias else gram @ c
    problem = cp.Problem(
        cp.Minimize(weights @ loss(z, y, scale) + lam / 2 * ck.kernel_quad(c, gram))
    )
    description = f"seed {seed}: {name}, {type(kernel).__name__}, n = {n}, d = {d}, lam = {lam:.1e}"
    has_weight = weights > 0
    return Case(
        description,
        problem,
        K,
        lam,
        has_bias,
        lambda z: weights[has_weight] @ reference_loss(z[has_weight], y[has_weight], scale),
    )


def evaluate_objective(case, c, b):
    Kc = case.K @ c
    return case.fit(cp.Constant(Kc + b)).value + case.lam / 2 * c @ Kc


def solve_with_clarabel(case):
    """The objective at Clarabel's point for the hand-written model; None unless it says optimal."""
    values, vectors = np.linalg.eigh(case.K)
    is_significant = values > 1e-13 * values.max()
    F, w = (
        vectors[:, is_significant] * np.sqrt(values[is_significant]),
        cp.Variable(is_significant.sum()),
    )
    z = F @ w + cp.Variable() if case.has_bias else F @ w
    problem = cp.Problem(cp.Minimize(case.fit(z) + case.lam / 2 * cp.sum_squares(w)))
    try:
        problem.solve(solver=cp.CLARABEL)
    except cp.SolverError:
        return None
    return problem.value if problem.status == cp.OPTIMAL else None


def is_wrongly_optimal(case, solution, reference):
    """Whether the value is not the point's own, or a point of Clarabel's is clearly better."""
    if solution.status != cp.OPTIMAL:
        return False
    gap_scale = solution.certificate.scale
    is_misreported = (
        abs(evaluate_objective(case, solution.c, solution.b) - solution.value) > 1e-7 * gap_scale
    )
    return is_misreported or (
        reference is not None and solution.value > reference + 2e-8 * gap_scale
    )
