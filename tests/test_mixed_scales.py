"""One large number in a problem, such as a loose bound, must not loosen the verdict on the rest."""

import cvxpy as cp
import numpy as np
import pytest
from models import CONIC_SOLVERS, make_sine_dataset
from pytest import approx

import cvxkernel as ck

X, Y, _ = make_sine_dataset(12, 2)
K, c, b = ck.Gram(X, ck.RBF(0.5)), cp.Variable(12), cp.Variable()
x, v, f, R = cp.Variable(), cp.Variable(2), K @ c + b, ck.kernel_quad(c, K)
for_each_magnitude = pytest.mark.parametrize("magnitude", [1e3, 1e6, 1e9, 1e12])
for_each_form = pytest.mark.parametrize(
    "fit", [cp.sum_squares, cp.norm], ids=["standard", "general"]
)


def build_problem(cost, *constraints):
    return cp.Problem(cp.Minimize(cost), list(constraints))


@for_each_magnitude
@for_each_form
def test_loose_bound_does_not_relax_the_tolerance(fit, magnitude):
    optimal, problem = (
        ck.solve(build_problem(fit(f - Y) + R)),
        build_problem(fit(f - Y) + R, f <= magnitude),
    )
    assert not ck.certify(problem, c=0 * Y, b=0).ok
    assert ck.solve(problem).status == "optimal" or magnitude > 1e6
    for solver in [None, *CONIC_SOLVERS]:
        try:
            solution = ck.solve(problem, solver)
        except cp.SolverError:
            continue
        assert solution.status != "optimal" or solution.value == approx(optimal.value, rel=1e-7)


@pytest.mark.parametrize("magnitude", [1e3, 1e6, 1e9])
@for_each_form
def test_target_offset_does_not_relax_the_tolerance(fit, magnitude):
    assert not ck.certify(build_problem(fit(f - Y - magnitude) + R), c=0 * Y, b=magnitude).ok


@for_each_magnitude
def test_suboptimal_points_fail_despite_a_large_constant(magnitude):
    for problem, values in [
        (build_problem(cp.square(x - 1), x <= magnitude), {x: 1.02}),
        (build_problem(magnitude * cp.square(v[0] - 1) + cp.square(v[1] - 1)), {v: [1, 1.02]}),
        (build_problem(magnitude * cp.abs(v[0]) + x, x >= -0.02), {v: [0, 0], x: 0}),
        (build_problem(0, x >= 1, b == magnitude), {x: 0.98, b: magnitude}),
        (build_problem(-v[0], v <= np.array([1, magnitude])), {v: [1.02, 0]}),
        (build_problem(R + cp.sum(cp.abs(f)), f >= 0.02, f <= magnitude), {c: 0 * Y, b: 0}),
        (build_problem(R + cp.sum(cp.abs(f)), f <= magnitude), {c: 0 * Y, b: 0.02}),
    ]:
        assert not ck.certify(problem, values=values).ok, problem


@for_each_magnitude
def test_infeasibility_is_not_masked_by_a_large_bound(magnitude):
    status = ck.solve(build_problem(cp.square(x), x >= 1, x <= 0.99, x <= magnitude)).status
    assert status == "infeasible" or (status != "optimal" and magnitude > 1e6)


@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_optima_of_zero_are_still_certified(size):
    target, slack = size * np.array([1.0, -2.0]), cp.Variable(nonneg=True)
    for problem in [
        build_problem(cp.sum_squares(v - target)),
        build_problem(cp.norm(v - target)),
        build_problem(cp.norm1(v), v >= -np.abs(target)),
        build_problem(0, v >= target, cp.norm(v) <= 9 * size),
        build_problem(slack + R / size, size * Y - f <= slack),
    ]:
        solution = ck.solve(problem)
        assert solution.status == "optimal", (problem, solution.certificate)


@pytest.mark.parametrize("factor", [1e-9, 1e9])
def test_linear_model_with_a_scaled_linear_cost_matches_clarabel(factor):
    cost, tube = cp.sum_squares(2 * v) + v[0], cp.abs(X @ v + b - Y) <= 1.5
    expected = build_problem(cost, tube).solve(solver=cp.CLARABEL)
    solution = ck.solve(build_problem(factor * cost, tube), "NATIVE")
    assert (solution.status, solution.value / factor) == ("optimal", approx(expected, rel=1e-6))


@pytest.mark.parametrize("size", [1.0, 1e-6, 1e-12])
def test_a_one_class_model_has_only_the_scale_of_its_kernel(size):
    def build_one_class_problem(kernel):
        K = ck.Gram.from_matrix(size * kernel)
        return build_problem(cp.sum(cp.pos(-K @ c - b)) + 6 * b + ck.kernel_quad(c, K) / 2)

    assert not ck.certify(
        build_one_class_problem(np.array(K)), c=0 * Y, b=0, P=np.full(12, -0.5)
    ).ok
    centred = X.reshape(12, -1) - X.mean(axis=0)
    zero = ck.solve(build_one_class_problem(centred @ centred.T))
    assert zero.status == "optimal" and abs(zero.value) < 1e-9 * size


@pytest.mark.parametrize(("diagonal_factor", "weight"), [(1e12, 1.0), (1.0, 1e12)])
def test_one_large_row_does_not_set_the_scale_of_a_one_class_model(diagonal_factor, weight):
    matrix, weights = 1e-12 * np.array(K), np.append(weight, np.ones(11))
    matrix[0, 0] *= diagonal_factor
    gram, P = ck.Gram.from_matrix(matrix), np.append(0.0, np.full(11, -0.5))
    loss = weights @ cp.pos(-gram @ c - b) + 5.5 * b
    assert not ck.certify(build_problem(loss + ck.kernel_quad(c, gram) / 2), c=0 * Y, b=0, P=P).ok
