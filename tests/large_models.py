"""Seeded kernel models of 501 to 3,000 rows, and an oracle that needs no solver.

Clarabel is too slow at these sizes. The oracle evaluates primal and dual objectives, written by
hand, in extended precision with scikit-learn's kernel matrix. Any multipliers give a bound, so it
need not trust the ones that it is given.
"""

from collections.abc import Callable
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from random_models import make_random_kernel
from scipy.special import xlogy

import cvxkernel as ck

EPS = np.finfo(float).eps


class ReferenceLoss(NamedTuple):
    """A loss of the residual z - y, or of the margin y z. `slopes` is its conjugate's domain."""

    atom: Callable
    value: Callable
    conjugate: Callable
    slopes: tuple[float, float]
    is_margin: bool = False


def compute_entropy(s):
    s = s.astype(float)
    return xlogy(-s, -s) + xlogy(1 + s, 1 + s)


REFERENCE_LOSSES = {
    "hinge": ReferenceLoss(ck.hinge, lambda t: np.maximum(1 - t, 0), lambda s: s, (-1, 0), True),
    "squared hinge": ReferenceLoss(
        lambda z, y: ck.generalized_hinge(z, y, u=2),
        lambda t: np.maximum(1 - t, 0) ** 2,
        lambda s: s + s**2 / 4,
        (-np.inf, 0),
        True,
    ),
    "logistic": ReferenceLoss(
        ck.logistic, lambda t: np.logaddexp(0, -t), compute_entropy, (-1, 0), True
    ),
    "squared": ReferenceLoss(ck.squared, lambda t: t**2 / 2, lambda s: s**2 / 2, (-np.inf, np.inf)),
    "absolute": ReferenceLoss(ck.absolute, np.abs, lambda s: 0 * s, (-1, 1)),
    "vapnik": ReferenceLoss(
        lambda z, y: ck.epsilon_insensitive(z, y, eps=0.1),
        lambda t: np.maximum(np.abs(t) - 0.1, 0),
        lambda s: 0.1 * np.abs(s),
        (-1, 1),
    ),
    "huber": ReferenceLoss(
        lambda z, y: ck.huber(z, y, delta=0.25),
        lambda t: np.where(np.abs(t) < 0.25, t**2 / 2, 0.25 * (np.abs(t) - 0.125)),
        lambda s: s**2 / 2,
        (-0.25, 0.25),
    ),
    "pinball": ReferenceLoss(
        lambda z, y: ck.pinball(z, y, tau=0.75),
        lambda t: np.maximum(-0.75 * t, 0.25 * t),
        lambda s: 0 * s,
        (-0.75, 0.25),
    ),
}
STRUCTURES = "plain", "ranking", "monotone", "ordered pairs", "bounds", "conflict"


class LargeCase(NamedTuple):
    """min weights' loss(L f, y) + lam/2 c'Kc subject to G f <= h, where f = K c + b."""

    description: str
    problem: cp.Problem
    K: np.ndarray
    lam: float
    has_bias: bool
    loss: ReferenceLoss
    y: np.ndarray
    weights: np.ndarray
    L: sp.csr_array
    G: sp.csr_array
    h: np.ndarray
    is_feasible: bool


def make_large_case(seed, sizes=(501, 3000)):
    rng = np.random.default_rng(seed)
    row_count = round(np.exp(rng.uniform(*np.log(sizes))))
    structure = rng.choice(STRUCTURES, p=[0.3, 0.15, 0.15, 0.15, 0.2, 0.05])
    X = rng.normal(size=(row_count, 1 if structure == "monotone" else rng.integers(1, 8)))
    has_duplicates = structure == "conflict" or rng.random() < 0.3
    if has_duplicates:
        X[: row_count // 4] = X[rng.integers(row_count // 4, row_count, row_count // 4)]
    X = X[np.argsort(X[:, 0])]
    signal = np.sin(2 * X[:, 0]) + 0.5 * X[:, -1]
    signal += rng.choice([0.01, 0.3, 1.0]) * rng.normal(size=row_count)

    identity = sp.eye_array(row_count, format="csr")
    first, second = rng.integers(0, row_count, (2, row_count))
    first, second = np.minimum(first, second), np.maximum(first, second)
    differences = (identity[first] - identity[second])[first != second]
    L, G, h = identity, identity[:0], np.zeros(0)
    if structure == "ranking":
        L = differences
    elif structure == "monotone":
        points = identity[:: rng.choice([1, 10])]
        G = points[:-1] - points[1:]
    elif structure == "ordered pairs":
        G = differences[: rng.integers(5, row_count // 4)]
    elif structure == "bounds":
        G, h = sp.vstack([identity, -identity], "csr"), np.full(2 * row_count, rng.uniform(0.3, 2))
    elif structure == "conflict":
        twin = np.flatnonzero(np.diff(X[:, 0]) == 0)[:1]
        G, h = identity[twin] - identity[twin + 1], np.array([-(10 ** rng.uniform(-4, 0))])
    h = h if h.size else np.zeros(G.shape[0])

    name = rng.choice(list(REFERENCE_LOSSES))
    loss, y = REFERENCE_LOSSES[name], L @ signal
    outlier_count = 0
    if loss.is_margin:
        y = np.where(y > np.median(y), 1.0, -1.0)
    elif name != "squared" and rng.random() < 0.5:
        outlier_count = rng.integers(1, 6)
        magnitudes = rng.choice([-1, 1], outlier_count) * 10 ** rng.uniform(2, 10, outlier_count)
        y[rng.choice(y.size, outlier_count)] = magnitudes
    weights = np.ones(y.size)
    if rng.random() < 0.4:
        weights = rng.integers(0, 4, y.size) * rng.uniform(0.5, 2, y.size)

    (kernel, K), lam = make_random_kernel(rng, X), 10 ** rng.uniform(-2, 2)
    has_bias = structure != "ranking" and rng.random() < 0.7
    gram, c = ck.Gram(X, kernel), cp.Variable(row_count)
    f = gram @ c + cp.Variable() if has_bias else gram @ c
    fit = weights @ loss.atom(f if L is identity else L @ f, y)
    constraints = [G @ f <= h] if h.size else []
    problem = cp.Problem(cp.Minimize(fit + lam / 2 * ck.kernel_quad(c, gram)), constraints)
    description = (
        f"seed {seed}: {structure}, {name}, {type(kernel).__name__}, X {X.shape}, lam {lam:.1e}, "
        f"{h.size} constraints, {outlier_count} outliers{', duplicates' * has_duplicates}"
    )
    return LargeCase(
        description, problem, K, lam, has_bias, loss, y, weights, L, G, h, structure != "conflict"
    )


def find_false_claim(case, solution, tol=1e-8):
    """What the oracle contradicts or cannot confirm in the solution; None if there is nothing."""
    if solution.status in ("infeasible", "unbounded"):
        is_true = solution.status == "infeasible" and not case.is_feasible
        return None if is_true else solution.status
    if solution.status != "optimal":
        return None
    if not case.is_feasible:
        return "optimal, but infeasible"
    K, c = case.K.astype(np.longdouble), solution.c
    b = sum(float(value) for value in solution.values.values() if value.ndim == 0)
    Kc = K @ c
    f, penalty = Kc + b, case.lam / 2 * c @ Kc
    z = case.L @ f
    losses = case.weights * case.loss.value(case.y * z if case.loss.is_margin else z - case.y)
    primal = losses.sum() + penalty
    # scikit-learn's entries of K differ from ours by their rounding.
    noise = 4 * EPS * np.sqrt(case.K**2 @ c**2)
    violation = case.G @ f - case.h
    if np.any(violation > 2 * tol * max(1, np.abs(Kc).max()) + abs(case.G) @ noise):
        return f"a constraint is violated by {float(violation.max()):.1e}"

    mu = np.maximum(case.problem.constraints[0].dual_value, 0) if case.h.size else case.h
    is_ranking = case.L.nnz > case.L.shape[0]
    p = solution.standard[1].p if is_ranking else solution.P - case.G.T @ mu
    dual, P = compute_dual_objective(case, K, p, mu)
    if case.has_bias and abs(P.sum()) > 1e-9 * np.abs(P).sum():
        return f"sum(P) is {float(P.sum()):.1e}"
    gap = primal - dual - b * P.sum() + mu @ np.maximum(violation, 0)
    # An outlier counts as a residual of 10, so that it cannot hide an error in the other rows.
    scale = np.where(np.abs(case.y) < 50, losses, 10 * case.weights).sum() + penalty
    rounding = (case.weights.max() + np.abs(P)) @ noise + 8 * np.finfo(primal.dtype).eps * primal
    if gap > 2 * tol * scale + rounding:
        return f"the relative gap is {float(gap / scale):.1e}"
    if abs(solution.value - primal) > 2 * tol * scale + rounding + 8 * EPS * primal:
        return f"the value is off by {float(solution.value - primal):.1e}"
    rebuilt = case.K[:, solution.support] @ solution.support_coefficients
    if np.abs(rebuilt - Kc).max() > 1e-5 * np.sqrt(case.K.diagonal().max() * scale / case.lam):
        return "the support does not rebuild the function"
    return None


def compute_dual_objective(case, K, p, mu):
    """The dual objective at the feasible multipliers nearest to p, and their P."""
    sign = case.y if case.loss.is_margin else 1.0
    slopes = np.divide(sign * p, case.weights, out=0 * p, where=case.weights > 0)
    slopes = np.clip(slopes, *case.loss.slopes).astype(np.longdouble)
    for end in case.loss.slopes:  # an outlier would magnify the rounding of the division
        slopes[np.abs(slopes - end) < 1e-11] = end
    p = sign * case.weights * slopes
    conjugate = case.weights @ case.loss.conjugate(slopes)
    conjugate += 0 if case.loss.is_margin else p @ case.y
    P = case.L.T @ p + case.G.T @ mu
    return -conjugate - mu @ case.h - P @ (K @ P) / (2 * case.lam), P
