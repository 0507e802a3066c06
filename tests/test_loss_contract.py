"""What every loss must satisfy: the built-in ones, some that exist only here, and random ones."""

import cvxpy as cp
import numpy as np
import pytest
from models import build_model, make_sine_dataset, solve_to_optimality
from pytest import approx

import cvxkernel as ck

BUILT_IN = {name: getattr(ck, name) for name in ck.__all__ if type(getattr(ck, name)) is ck.Loss}
REQUIRED_PARAMS = {
    "svr_loss": {"beta": cp.exp},
    "generalized_insensitive": {"kappa": lambda t: t**1.5},
}
CUSTOM_DEFINITIONS = {
    "log cosh": lambda z, y: cp.logistic(2 * (z - y)) - (z - y),
    "linex": lambda z, y: cp.exp(z - y) - (z - y) - 1,
    "gamma": lambda z, y: z + cp.multiply(y**2 + 0.1, cp.exp(-z)),
    "elastic": lambda z, y: cp.abs(z - y) + 0.3 * cp.square(z - y),
    "berhu": lambda z, y: cp.abs(z - y) + cp.square(cp.pos(cp.abs(z - y) - 0.5)),
    "huberised hinge": lambda z, y: cp.huber(cp.pos(1 - cp.multiply(np.sign(y), z)), 0.5),
    "three lines": lambda z, y: cp.maximum(y - z, 0.2 * (z - y), 3 * (z - y) - 1),
    "barrier": lambda z, y: -cp.log(3 + z - y) - cp.log(3 - z + y),
    "cubic": lambda z, y: cp.power(z - y + 2, 3) - 12 * z,
    "entropy": lambda z, y: cp.kl_div(z + 3, np.exp(y)),
    "reciprocal": lambda z, y: cp.inv_pos(z - y + 2) + 0.25 * z,
    "pseudo-Huber": lambda z, y: cp.norm(cp.vstack([z - y, np.ones(len(y))]), 2, axis=0),
    "soft maximum": lambda z, y: cp.log_sum_exp(cp.vstack([z - y, 2 * (y - z), 0 * z]), axis=0),
    "line or curve": lambda z, y: cp.maximum(cp.exp(z - y), 2 * (y - z)),
}
LOSSES = (
    {name: loss.with_params(**REQUIRED_PARAMS.get(name, {})) for name, loss in BUILT_IN.items()}
    | {name: ck.loss(definition) for name, definition in CUSTOM_DEFINITIONS.items()}
    | {"u = 1.3": ck.generalized_hinge.with_params(u=1.3)}
    | {f"smooth {name}": BUILT_IN[name].smooth(0.4) for name in ("hinge", "exponential")}
)
X, REAL, LABELS = make_sine_dataset(14)
TARGETS = {
    "real": REAL,
    "labels": LABELS,
    "counts": np.floor(np.exp(REAL)),
    "bounds": np.column_stack(
        [np.where(REAL < -1, -np.inf, REAL - 0.2), np.where(REAL > 1, np.inf, REAL)]
    ),
}


def make_random_loss(seed):
    """A sum, maximum or increasing function of convex atoms, plus |z - y| for a minimum."""

    def build_convex_expression(rng, r, depth):
        t = rng.choice([-1, 1]) * rng.uniform(0.3, 1.2) * r + rng.uniform(-1, 1)
        leaves = [
            cp.abs,
            cp.pos,
            cp.square,
            cp.huber,
            cp.exp,
            cp.logistic,
            lambda t: cp.abs(t) ** 1.5,
        ]
        if depth == 0:
            return leaves[rng.integers(len(leaves))](t)
        f, g, kind = (
            build_convex_expression(rng, r, depth - 1),
            build_convex_expression(rng, r, rng.integers(depth)),
            rng.integers(6),
        )
        outer = [cp.pos(f - 0.5), cp.huber(f, 0.7), cp.logistic(f), cp.square(cp.pos(f / 4))]
        return [f + 0.5 * g, cp.maximum(f, g), *outer][kind]

    return ck.loss(
        lambda z, y: (
            build_convex_expression(np.random.default_rng(seed), z - y, 1 + seed % 2)
            + cp.abs(z - y)
        )
    )


def minimize_with_cvxpy(loss, y, cost):
    """argmin and min of v(z) + cost(z), from the cvxpy atoms that the loss is written in."""
    z = cp.Variable(len(y))
    problem = cp.Problem(cp.Minimize(cp.sum(loss(z, y)) + cost(z)))
    problem.solve(solver=cp.CLARABEL)
    return z.value, problem.value


def check_contract(loss, y):
    rng = np.random.default_rng(0)
    t, step = REAL + 1.5 * rng.normal(size=len(y)), 0.7
    z = loss.prox(t, y, step)
    p, value = (t - z) / step, loss(z, y).value
    lower, upper = loss.subdifferential(z - 1e-9, y)[0], loss.subdifferential(z + 1e-9, y)[1]
    is_in_domain = (lower < np.inf) & (upper > -np.inf)
    assert np.all(((lower - 1e-7 <= p) & (p <= upper + 1e-7))[is_in_domain])
    minimizer, minimum = minimize_with_cvxpy(loss, y, lambda x: cp.sum_squares(x - t) / (2 * step))
    assert z == approx(minimizer, abs=2e-3)
    assert value.sum() + step / 2 * p @ p == approx(minimum, rel=1e-6, abs=1e-6)

    # Fenchel-Young: tight at a subgradient, and an inequality elsewhere.
    conjugate = loss.conjugate(p, y).value
    assert value + conjugate == approx(p * z, abs=1e-9)
    other = z + rng.normal(size=len(y))
    assert np.all(loss(other, y).value + conjugate >= p * other - 1e-9)

    # Moreau: the prox of v and the scaled prox of v*, computed by Clarabel, sum to t.
    q = cp.Variable(len(y))
    cost = cp.sum(loss.conjugate(q, y)) + step / 2 * cp.sum_squares(q - t / step)
    cp.Problem(cp.Minimize(cost)).solve(solver=cp.CLARABEL)
    assert z + step * q.value == approx(t, abs=2e-3)

    for row in range(0, len(y), 5):  # brute force, on a coarse grid and then a fine one
        maximizer = 0.0
        for width in (12.0, 0.02, 4e-5):
            grid = maximizer + np.linspace(-width, width, 2001)
            rows = np.repeat(y[row : row + 1], grid.size, axis=0)
            is_finite = np.less_equal(*loss.subdifferential(grid, rows))
            objective_values = np.where(is_finite, p[row] * grid - loss(grid, rows).value, -np.inf)
            maximizer = grid[objective_values.argmax()]
        assert objective_values.max() == approx(conjugate[row], abs=1e-5)

    problem = build_model(X, y, loss, ck.RBF(1.0)).problem
    primal = problem.solve(solver=cp.CLARABEL, tol_gap_abs=1e-9)
    assert ck.dual(problem).solve(solver=cp.CLARABEL) == approx(primal, rel=2e-6)
    assert solve_to_optimality(problem).value == approx(primal, rel=2e-6)
    assert ck.check_loss(loss, y).ok


@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_satisfies_the_contract(name):
    check_contract(LOSSES[name], TARGETS[LOSSES[name].targets])


@pytest.mark.parametrize("seed", range(24))
def test_random_compositions_satisfy_the_contract(seed):
    check_contract(make_random_loss(seed), REAL)


@pytest.mark.parametrize("name", CUSTOM_DEFINITIONS)
def test_loss_value_matches_its_cvxpy_expression(name):
    z = REAL + np.linspace(-1, 1, REAL.size)
    assert LOSSES[name](z, REAL).value == approx(
        CUSTOM_DEFINITIONS[name](cp.Constant(z), REAL).value, rel=1e-13
    )


def test_built_in_losses_match_their_formulas():
    z, r, m = REAL[::-1], REAL[::-1] - REAL, LABELS * REAL[::-1]
    low, high = TARGETS["bounds"].T
    expected = {
        "hinge": np.maximum(1 - m, 0),
        "generalized_hinge": np.maximum(1 - m, 0) ** 2,
        "logistic": np.log1p(np.exp(-m)),
        "exponential": np.exp(-m),
        "dwd": np.where(m <= 0.5, 1 - m, 1 / (4 * m)),
        "epsilon_insensitive": np.maximum(abs(r) - 0.1, 0),
        "generalized_insensitive": np.maximum(abs(r) - 0.1, 0) ** 1.5,
        "svr_loss": np.exp(abs(r) - 0.1),
        "extended_loss": np.where(abs(r) <= 0.1, 0, np.inf),
        "squared": r**2 / 2,
        "absolute": abs(r),
        "huber": np.where(abs(r) <= 1, r**2 / 2, abs(r) - 0.5),
        "pinball": abs(r) / 2,
        "expectile": r**2 / 2,
        "poisson": np.exp(z) - TARGETS["counts"] * z,
        "interval": np.abs(z - np.clip(z, low, high)),
    }
    for name, loss in BUILT_IN.items():
        assert LOSSES[name](z, TARGETS[loss.targets]).value == approx(expected[name], rel=1e-13), (
            name
        )
