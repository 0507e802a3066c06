"""What a certificate, a ray and a support mean for the standard form, on both sides of 500 rows."""

import cvxpy as cp
import numpy as np
import pytest
from models import build_model, make_sine_dataset
from pytest import approx
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC, SVR, NuSVC, OneClassSVM

import cvxkernel as ck
from cvxkernel.duality.linear_programs import project_onto_null_space
from cvxkernel.estimators import KernelClassifier, KernelOneClass, KernelRegressor
from cvxkernel.kernels.extended_precision import refine_quadratic_form

X, Y, LABELS = make_sine_dataset(700, 3)
KERNEL = ck.RBF(0.5)
ROW_COUNTS = [60, pytest.param(700, marks=pytest.mark.compiled)]


@ck.loss
def softplus_distance(z, y):
    return cp.logistic(z - y) + cp.logistic(y - z)


def make_model(row_count):
    gram, c, b = ck.Gram(X[:row_count], KERNEL), cp.Variable(row_count), cp.Variable()
    return gram @ c, b, ck.kernel_quad(c, gram) / 2


def make_problem(objective, *constraints):
    return cp.Problem(cp.Minimize(objective), list(constraints))


@pytest.mark.parametrize("row_count", ROW_COUNTS)
@pytest.mark.parametrize("offset", [0.0, 1e4])
@pytest.mark.parametrize(
    "loss", [ck.absolute, ck.epsilon_insensitive, ck.huber, ck.pinball, softplus_distance]
)
def test_the_distance_of_an_outlier_does_not_change_the_fit(loss, offset, row_count):
    Kc, b, penalty = make_model(row_count)
    weights, solutions = np.linspace(0.3, 1.7, row_count), []
    for outlier in (100.0, 1e12):
        y = offset + np.append(outlier, Y[1:row_count])
        problem = make_problem(weights @ loss(Kc + b, y) + penalty)
        solutions.append(ck.solve(problem))
    near, far = solutions
    assert (near.status, far.status) == ("optimal", "optimal")
    assert far.z == approx(near.z, abs=1e-3)
    assert far.certificate.scale == approx(near.certificate.scale, rel=1e-3)
    assert ck.certify(problem, c=far.c, b=far.b, P=far.P).ok
    assert not ck.certify(problem, c=far.c, b=far.b + 0.01, P=far.P).ok


@pytest.mark.compiled
def test_a_regressor_with_an_outlier_matches_libsvm():
    y = np.append(999999999.0, Y[1:])
    expected = SVR(C=10, tol=1e-6).fit(X, y).predict(X)
    assert KernelRegressor(C=10).fit(X, y).predict(X) == approx(expected, abs=5e-3)


@pytest.mark.parametrize("loss", [ck.absolute, ck.epsilon_insensitive])
def test_an_outlier_among_equal_targets_does_not_loosen_the_certificate(loss):
    Kc, b, penalty = make_model(60)
    problem = make_problem(cp.sum(loss(Kc + b, np.append(1e12, np.zeros(59)))) + penalty)
    assert not ck.certify(problem, c=np.zeros(60), b=0.0).ok
    assert ck.solve(problem).status == "optimal"


@pytest.mark.parametrize("offset", [0.0, 1e6])
def test_translating_a_variable_with_a_linear_cost_does_not_loosen_the_certificate(offset):
    Kc, b, penalty = make_model(60)
    problem = make_problem(cp.sum(cp.pos(offset + Y[:60] - Kc - b)) + 20.5 * b + penalty)
    solution = ck.solve(problem, tol=1e-6)
    assert solution.status == "optimal" and solution.certificate.scale < 1e3
    assert not ck.certify(problem, c=solution.c, b=solution.b + 0.01, P=solution.P).ok


@pytest.mark.parametrize("loss", [ck.squared, ck.absolute, ck.epsilon_insensitive])
@pytest.mark.parametrize("offset", [0.0, 3.0, 1e9])
def test_zero_optimum_is_certified_and_perturbed_points_are_not(loss, offset):
    Kc, b, penalty = make_model(20)
    problem = make_problem(cp.sum(loss(Kc + b, np.full(20, offset))) + penalty)
    solution = ck.solve(problem)
    assert (solution.status, solution.value) == ("optimal", approx(0, abs=1e-5))
    for tol in (1e-8, 1e-6, 1e-4, 1e-2):
        assert ck.certify(problem, c=solution.c, b=solution.b, tol=tol).ok
    assert not ck.certify(problem, c=np.zeros(20), b=offset + 0.2).ok


def test_a_looser_tolerance_never_fails_where_a_tighter_one_passes(rng):
    problem = build_model(X[:60], Y[:60], ck.huber).problem
    optimal = ck.solve(problem)
    for size in (0, 1e-7, 1e-5, 1e-3):
        c = optimal.c + size * rng.normal(size=60)
        verdicts = [
            ck.certify(problem, c=c, b=optimal.b, P=optimal.P, tol=tol).ok
            for tol in np.logspace(-12, -1, 12)
        ]
        assert verdicts == sorted(verdicts) and verdicts[-1]


@pytest.mark.parametrize("factor", [1e-10, 1e-3, 1e10])
@pytest.mark.parametrize("part", ["kernel", "linear", "unpenalised"])
def test_a_factor_on_a_constraint_changes_no_verdict(part, factor):
    (Kc, b, penalty), w = make_model(60), cp.Variable(3)
    f, penalty = (X[:60] @ w, cp.sum_squares(w)) if part == "linear" else (Kc + b, penalty)
    differences = np.eye(60)[:10] - np.eye(60)[10:20]
    matrix, argument = {
        "kernel": (differences, f),
        "linear": (differences[:2] @ X[:60], w),
        "unpenalised": (np.array([[1.0, 1.0, 1.0]]), w),
    }[part]
    f = f + X[:60] @ w if part == "unpenalised" else f
    objective = cp.sum(ck.squared(f, Y[:60])) + penalty
    unconstrained = ck.solve(make_problem(objective))
    plain, scaled = ((k * matrix) @ argument == 0 for k in (1.0, factor))
    expected = ck.solve(make_problem(objective, plain), "NATIVE")
    assert not ck.certify(make_problem(objective, scaled), values=unconstrained.values).ok
    solution = ck.solve(make_problem(objective, scaled), "NATIVE")
    assert (solution.status, solution.value) == ("optimal", approx(expected.value, rel=1e-7))
    assert factor * scaled.dual_value == approx(plain.dual_value, rel=1e-3)


@pytest.mark.parametrize("offset", [1.0, 1e6])
def test_translating_a_constraint_does_not_hide_its_violation(offset):
    Kc, b, penalty = make_model(20)
    problem = make_problem(penalty, Kc + b >= offset)
    assert ck.certify(problem, c=np.zeros(20), b=offset).ok
    assert not ck.certify(problem, c=np.zeros(20), b=offset - 1e-3).ok


def test_constraint_violation_counts_in_the_gap():
    Kc, b, penalty = make_model(60)
    objective = cp.sum(ck.squared(Kc + b, Y[:60])) + penalty
    relaxed = ck.solve(make_problem(objective, Kc + b <= 0.3 + 1e-5))
    problem = make_problem(objective, Kc + b <= 0.3)
    assert relaxed.value < ck.solve(problem).value
    assert not ck.certify(problem, c=relaxed.c, b=relaxed.b).ok


@pytest.mark.parametrize("row_count", ROW_COUNTS)
@pytest.mark.parametrize("loss", [ck.squared, ck.absolute, ck.huber])
@pytest.mark.parametrize("unit", [1.0, 1e9])
def test_an_unpenalised_timestamp_column_is_solved(unit, loss, row_count):
    (Kc, b, penalty), slope = make_model(row_count), cp.Variable()
    fractions = np.linspace(0, 1, row_count)
    y, timestamps = Y[:row_count] + 3 * fractions, unit * (1.7e9 + 86400 * fractions)
    expected = ck.solve(make_problem(cp.sum(loss(Kc + slope * fractions + b, y)) + penalty))
    problem = make_problem(cp.sum(loss(Kc + slope * timestamps + b, y)) + penalty)
    solution = ck.solve(problem)
    assert (solution.status, solution.value) == ("optimal", approx(expected.value, rel=1e-7))
    assert solution.z == approx(expected.z, abs=1e-3)
    assert ck.solve(problem, max_iter=3).value == approx(problem.objective.value)
    no_trend = ck.solve(make_problem(cp.sum(loss(Kc + b, y)) + penalty))
    assert not ck.certify(problem, values={**no_trend.values, slope: 0.0}).ok


@pytest.mark.parametrize("difference", [1e-8, 1e-11, 1e-13])
def test_nearly_parallel_constraints_are_not_infeasible(difference):
    w, points = cp.Variable(2), np.array([[1.0, 1.0], [1.0, 1.0 + difference]])
    problem = make_problem(cp.sum_squares(w), points[0] @ w <= 0, points[1] @ w >= 1)
    assert ck.solve(problem, "NATIVE").status != "infeasible"
    parallel = make_problem(cp.sum_squares(w), points[1] @ w <= 0, 3 * points[1] @ w >= 1)
    assert ck.solve(parallel, "NATIVE").status == "infeasible"


@pytest.mark.parametrize("difference", [0.0, 1e-8, 1e-11, 1e-13])
def test_a_recession_direction_must_hold_to_rounding(difference):
    (Kc, _, penalty), beta = make_model(2), cp.Variable(2)
    Z = np.array([[1.0, -1.0], [-1.0, 1.0 + difference]])
    problem = make_problem(penalty - beta[0] + cp.sum(cp.abs(Kc)), Z @ beta <= 1)
    assert (ck.solve(problem, "NATIVE").status == "unbounded") == (difference == 0)


@pytest.mark.parametrize(("conflict", "is_unbounded"), [(0.0, True), (1e-11, False)])
def test_unbounded_needs_a_point_that_is_feasible_to_rounding(conflict, is_unbounded):
    gram, c, b = ck.Gram([0.0, 0.0, 1.0], KERNEL), cp.Variable(3), cp.Variable()
    f = gram @ c
    problem = make_problem(
        ck.kernel_quad(c, gram) + cp.pos(f[2] - b) - b, f[0] <= 1, f[1] >= 1 + conflict
    )
    assert (ck.solve(problem, "NATIVE").status == "unbounded") == is_unbounded


def test_a_ray_is_repaired_only_if_one_is_near(rng):
    ray, matrix = rng.uniform(1, 2, 6), rng.normal(size=(3, 6)) * np.array([[1e-9], [1], [1e9]])
    matrix[:, -1] -= matrix @ ray / ray[-1]
    repaired = project_onto_null_space(matrix, ray * (1 + 1e-9 * rng.normal(size=6)))
    assert np.all(np.abs(matrix @ repaired) <= 4e-15 * (np.abs(matrix) @ repaired))
    assert project_onto_null_space(np.array([[1, -1], [1, -1 - 1e-13]]), np.ones(2)) is None


def test_an_inaccurate_result_names_the_cause_and_a_remedy():
    solution = ck.solve(build_model(X[:60], Y[:60], ck.absolute).problem, "SCS", eps_abs=1e-2)
    assert solution.status == "optimal_inaccurate"
    assert "Fenchel-Young (residual" in solution.reason and "Try a larger tol" in solution.reason


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="long double is float64 here")
def test_quadratic_form_is_accurate_under_cancellation():
    step = 2.0**-20
    gram, c = ck.Gram([0.0, step], ck.RBF(1.0)), np.array([1e5, -1e5])
    value, error = refine_quadratic_form(gram, c, 0.0)
    assert (
        abs(value + 2e10 * np.expm1(-(step**2)))
        <= error
        < 1e-2 * gram.operator.compute_quadratic_form(c)[1]
    )


@pytest.mark.parametrize("kernel", [ck.RBF(0.5), ck.Linear()])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_iter": 2},
        {"tol": 1e-2},
        {"solver": "CLARABEL", "form": "primal"},
        {"solver": "CLARABEL", "form": "dual"},
        {"solver": "SCS", "tol": 1e-3},
    ],
)
def test_support_coefficients_reproduce_the_function(kernel, options):
    solution = ck.solve(build_model(X[:80], LABELS[:80], kernel=kernel).problem, **options)
    K = kernel(X[:80])
    rebuilt = K[:, solution.support] @ solution.support_coefficients
    assert rebuilt == approx(K @ solution.c, abs=1e-4)


@pytest.mark.parametrize(
    ("estimator", "reference", "points", "labels"),
    [
        (KernelOneClass(gamma=1), OneClassSVM(gamma=1, tol=1e-9), [[0], [1], [3]], None),
        (KernelOneClass(gamma=1), OneClassSVM(gamma=1, tol=1e-9), 50 * X[:40], None),
        (KernelClassifier(nu=0.5, gamma=1), NuSVC(gamma=1, tol=1e-9), X[:2], [-1, 1]),
    ],
)
def test_support_vectors_that_are_all_on_the_margin(estimator, reference, points, labels):
    estimator.fit(points, labels), reference.fit(points, labels)
    assert estimator.support_.tolist() == reference.support_.tolist()
    rebuilt = rbf_kernel(points, gamma=1)[:, estimator.support_] @ estimator.dual_coef_[0]
    assert rebuilt + estimator.intercept_ == approx(reference.decision_function(points), abs=1e-5)


@pytest.mark.parametrize("row_count", [60, 700])
@pytest.mark.parametrize("C", [0.01, 1, 100])
def test_a_linear_classifier_has_a_sparse_support(C, row_count):
    points, labels = X[:row_count], LABELS[:row_count]
    model = KernelClassifier(kernel="linear", C=C).fit(points, labels)
    expected = SVC(kernel="linear", C=C, tol=1e-6).fit(points, labels)
    assert model.support_.size == approx(expected.support_.size, abs=2)
    assert model.dual_coef_ @ points[model.support_] == approx(expected.coef_, abs=5e-3)
