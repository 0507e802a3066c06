"""`predict` evaluates the function that the user wrote, or says that it cannot tell which."""

import cvxpy as cp
import numpy as np
import pytest
from models import make_sine_dataset
from pytest import approx

import cvxkernel as ck

X, Y, y = make_sine_dataset(30)
Y = Y + 5
K = ck.Gram(X, ck.RBF(1.0))
c, w, b, second_bias = cp.Variable(30), cp.Variable(3), cp.Variable(), cp.Variable()
upper_slack, lower_slack = cp.Variable(30, nonneg=True), cp.Variable(30, nonneg=True)
z = cp.Variable(30)
positive_rows, negative_rows = np.flatnonzero(y > 0), np.flatnonzero(y < 0)
BASES = {
    "kernel": (lambda rows=slice(None): (K @ c)[rows], ck.kernel_quad(c, K)),
    "linear": (lambda rows=slice(None): X[rows] @ w, cp.sum_squares(w)),
    "lasso": (lambda rows=slice(None): X[rows] @ w, cp.norm1(w)),
}
# name: g -> (the function, the fit, constraints...), where g() is K @ c or X @ w
UNAMBIGUOUS = {
    "per class": lambda g: (
        g() - b,
        cp.sum(upper_slack),
        g(positive_rows) - b >= 1 - upper_slack[positive_rows],
        g(negative_rows) - b <= upper_slack[negative_rows] - 1,
    ),
    "per class, no bias": lambda g: (
        g(),
        cp.sum(cp.pos(1 - g(positive_rows))) + cp.sum(cp.pos(1 + g(negative_rows))),
    ),
    "two slacks": lambda g: (
        g() + b,
        cp.sum(upper_slack + lower_slack),
        Y - g() - b <= 0.1 + upper_slack,
        g() + b - Y <= 0.1 + lower_slack,
    ),
    "two sides": lambda g: (g() + b, cp.sum(cp.pos(Y - g() - b - 0.1) + cp.pos(g() + b - Y - 0.1))),
    "fixed bias": lambda g: (g() + 4, cp.sum(cp.abs(g() + 4 - Y))),
    "fixed bias under a minus": lambda g: (g() + 4, cp.sum_squares(Y - (g() + 4))),
    "fixed bias under labels": lambda g: (g() + 0.3, cp.sum(cp.pos(1 - cp.multiply(y, g() + 0.3)))),
    "fixed bias times labels": lambda g: (
        g() + 0.3,
        cp.sum(cp.pos(1 - cp.multiply(y, g()) - 0.3 * y)),
    ),
    "repeated bias": lambda g: (g() + 3 * b, cp.sum_squares(g() + b + 2 * b - Y)),
    "renamed": lambda g: (g() + b, cp.sum_squares(z - Y), z == g() + b),
    "ranking": lambda g: (g(), cp.sum(cp.pos(1 - (g(positive_rows[:9]) - g(negative_rows[:9]))))),
    "ranking, by a loss": lambda g: (
        g(),
        cp.sum(ck.hinge(g(positive_rows[:9]) - g(negative_rows[:9]), np.ones(9))),
    ),
    "two calls": lambda g: (
        g() - b,
        cp.sum(ck.hinge(g(positive_rows) - b, y[positive_rows]))
        + cp.sum(ck.hinge(g(negative_rows) - b, y[negative_rows])),
    ),
}
AMBIGUOUS = {
    "a bias for each group": lambda g: (
        g() + b,
        cp.sum_squares(g(positive_rows) + b - Y[positive_rows])
        + cp.sum_squares(g(negative_rows) + second_bias - Y[negative_rows]),
    ),
    "with and without": lambda g: (
        g() + b,
        cp.sum_squares(g()),
        cp.multiply(y, g() + b) >= 1 - upper_slack,
    ),
    "bias or target": lambda g: (g(), cp.sum(cp.abs(2 * (g() - 1)))),
    "multiplied out": lambda g: (g() + b, cp.sum_squares(3 * g() + 3 * b - 3 * Y)),
    "renamed before the bias": lambda g: (g() + b, cp.sum_squares(z + b - Y), z == g()),
    "negated margin": lambda g: (g(), cp.sum(cp.pos(-(g() - 1)))),
    "bias or margin": lambda g: (g(), cp.sum(cp.pos(Y - g() - 4))),
}


def solve_formulation(formulation, base):
    g, penalty = BASES[base]
    function, fit, *constraints = formulation(g)
    return ck.solve(cp.Problem(cp.Minimize(fit + penalty), constraints)), function


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("name", UNAMBIGUOUS)
def test_decision_function_is_inferred(name, base):
    solution, function = solve_formulation(UNAMBIGUOUS[name], base)
    assert solution.predict(X) == approx(function.value, abs=1e-9)


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("name", AMBIGUOUS)
def test_ambiguous_decision_function_requires_expr(name, base):
    solution, function = solve_formulation(AMBIGUOUS[name], base)
    with pytest.raises(ck.CvxKernelError, match="expr="):
        solution.predict(X)
    assert solution.predict(X, function) == approx(function.value, abs=1e-9)


def test_prediction_with_a_weight_matrix():
    W, targets = cp.Variable((3, 2)), np.column_stack([Y, y])
    solution = ck.solve(cp.Problem(cp.Minimize(cp.sum_squares(X @ W - targets) + cp.normNuc(W))))
    assert solution.predict(2 * X) == approx(2 * X @ W.value)


def test_solution_keeps_the_parameter_value_of_its_solve():
    shift = cp.Parameter(value=1.0)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(Y - (K @ c + shift)) + ck.kernel_quad(c, K)))
    assert [solution.b for solution in ck.path(problem, shift, [1.0, 2.0])] == [1.0, 2.0]


def test_row_difference_is_refused_as_expr():
    solution, _ = solve_formulation(UNAMBIGUOUS["ranking"], "kernel")
    with pytest.raises(ck.CvxKernelError, match="unknown at new points"):
        solution.predict(X, (K @ c)[1:] - (K @ c)[:-1])
