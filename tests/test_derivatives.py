"""Derivative rows and gradients, against SymPy, finite differences and hand-written cvxpy."""

import io
import itertools
import json
import pickle
import zipfile

import cvxpy as cp
import mpmath
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sympy
from pytest import approx

import cvxkernel as ck
from cvxkernel.estimators import KernelClassifier, KernelOneClass, KernelRegressor
from cvxkernel.kernels.matern_function import compute_matern
from cvxkernel.operators.base import ALL

A, B = sympy.symbols("a0 a1"), sympy.symbols("b0 b1")
U, DOT = [a - b for a, b in zip(A, B, strict=True)], A[0] * B[0] + A[1] * B[1]
RADIUS = sympy.sqrt(U[0] ** 2 + U[1] ** 2 / 4)
INDICES = [(), (0,), (1,), (0, 0), (0, 1)]
SYMBOLIC = {
    "rbf": (ck.RBF([0.5, 2.0]), sympy.exp(-(U[0] ** 2) / 2 - 2 * U[1] ** 2)),
    "matern": (
        ck.Matern([5**0.5, 2 * 5**0.5], nu=2.5),
        (1 + RADIUS + RADIUS**2 / 3) * sympy.exp(-RADIUS),
    ),
    "linear": (3 * ck.Linear() + 2, 3 * DOT + 2),
    "monomials": (ck.Polynomial(3, 0.5, 2.0), (DOT / 2 + 2) ** 3),
    "polynomial": (ck.Polynomial(9, 0.25, 1.0), (DOT / 4 + 1) ** 9),
    "feature product": (
        ck.Linear(columns=[0]) * ck.Polynomial(2),
        A[0] * B[0] * (DOT + 1) ** 2,
    ),
    "composite": (
        2 * ck.RBF(1.0, columns=[1]) * ck.Polynomial(2) + ck.Matern(2.0, np.inf, columns=[0, 0]),
        2 * sympy.exp(-(U[1] ** 2)) * (DOT + 1) ** 2 + sympy.exp(-(U[0] ** 2) / 4),
    ),
}


def make_derivatives(point_sets, indices):
    return [ck.Derivative(p, len(i), i) for p, i in zip(point_sets, indices, strict=True)]


def differentiate_numerically(function, X, step=1e-5):
    steps = step * np.eye(X.shape[1])
    return np.stack([(function(X + h) - function(X - h)) / (2 * step) for h in steps], axis=-1)


@pytest.mark.parametrize("name", SYMBOLIC)
def test_entries_match_sympy_within_the_stated_error(name, rng):
    kernel, formula = SYMBOLIC[name]
    points = rng.normal(size=(len(INDICES), 2, 2))
    gram = ck.Gram(points[0], kernel, derivatives=make_derivatives(points[1:], INDICES[1:]))
    K, scales = np.array(gram), np.sqrt(gram.diagonal)
    assert np.array_equal(K, K.T)
    bounds = np.finfo(float).eps * gram.operator.entry_error * np.outer(scales, scales)
    for (i, left), (j, right) in itertools.combinations(enumerate(INDICES), 2):
        derivative = formula
        for symbol in [A[k] for k in left] + [B[k] for k in right]:
            derivative = derivative.diff(symbol, simplify=False)
        evaluate = sympy.lambdify(A + B, derivative, "mpmath", cse=True)
        with mpmath.workdps(40):
            expected = float(evaluate(*map(mpmath.mpf, [*points[i, 0], *points[j, 1]])))
        index = 2 * i, 2 * j + 1
        assert abs(K[index] - expected) <= 2 * bounds[index]


@pytest.mark.parametrize("nu", [1.5, 2.0, 2.25, 2.5, 3.0, 4.0, 4.5, 7.3, 200.0])
def test_matern_derivatives_match_high_precision_differences(nu):
    def evaluate(u):
        r, order = mpmath.sqrt(2 * nu) * abs(u), mpmath.mpf(nu)
        return 2 ** (1 - order) / mpmath.gamma(order) * r**order * mpmath.besselk(order, r)

    order, t = 1 + (nu > 2), [0.0, 0.9]
    gram = ck.Gram(t, ck.Matern(1.0, nu), derivatives=[ck.Derivative(t, order)])
    K = np.array(gram)
    with mpmath.workdps(40):
        step, weights = mpmath.mpf("1e-7"), {1: [-1, 1], 2: [1, -2, 1], 4: [1, -4, 6, -4, 1]}
        mixed, both = (
            float(
                sum(w * evaluate(0.9 + (k - m / 2) * step) for k, w in enumerate(weights[m]))
                / step**m
            )
            for m in (order, 2 * order)
        )
    assert K[3, 0] == approx(mixed, rel=1e-8)
    assert K[3, 2] == approx((-1) ** order * both, rel=1e-8)
    # The moments of the spectral density, which is Student's t with 2 nu degrees of freedom.
    assert K[2, 2] == approx(nu / (nu - 1) if order == 1 else 3 * nu**2 / (nu - 1) / (nu - 2))


@pytest.mark.parametrize("nu", [0.3, 1.0, 3.5, 49.7, 50.5, 300.25])
def test_matern_function_is_accurate_at_any_nu(nu):
    radii = np.sqrt(2 * nu) * np.array([1e-9, 0.05, 1.0, 4.0])
    with mpmath.workdps(30):
        order = mpmath.mpf(nu)
        factor = 2 ** (1 - order) / mpmath.gamma(order)
        expected = [float(factor * r**order * mpmath.besselk(order, r)) for r in radii]
    assert compute_matern(nu, radii) == approx(expected, rel=1e-13)
    assert compute_matern(nu, np.array([0.0, 1e30])) == approx([1, 0], abs=1e-15)


def compute_gaussian_matrix(s, s_orders, t, t_orders, gamma):
    """The one-dimensional RBF kernel's derivatives, by Hermite polynomials in long double."""
    gamma, m = np.longdouble(gamma), np.add.outer(s_orders, t_orders)
    x = np.sqrt(gamma) * np.subtract.outer(np.longdouble(s), np.longdouble(t))
    hermite = [x**0, 2 * x, 4 * x**2 - 2, 8 * x**3 - 12 * x, 16 * x**4 - 48 * x**2 + 12]
    signs = (-1.0) ** np.asarray(s_orders)[:, None]
    return signs * np.sqrt(gamma) ** m * np.choose(m, hermite) * np.exp(-x * x)


@pytest.mark.compiled
@pytest.mark.parametrize("size", [100, 200])
def test_operator_is_right_and_bounds_its_rounding_error(size, rng):
    t, orders = rng.uniform(0, 3, 3 * size), np.repeat([0, 1, 2], size)
    t[2 * size] = t[0] + 0.25  # a zero of the second derivative, whose terms cancel
    derivatives = [ck.Derivative(t[orders == k], k) for k in (1, 2)]
    operator = ck.Gram(t[:size], ck.RBF(8.0), derivatives=derivatives).operator
    K = compute_gaussian_matrix(t, orders, t, orders, 8.0)
    for c in rng.normal(size=t.size), np.eye(t.size)[0], np.eye(t.size)[-1]:
        errors = np.abs(operator.multiply_coefficients(c) - K @ c)
        assert (errors <= operator.estimate_product_error(c)).all()
    rows, columns = rng.permutation(t.size)[:50], rng.permutation(t.size)[:70]
    block, weights = K[np.ix_(rows, columns)].astype(float), rng.normal(size=(70, 2))
    for dtype, tolerance in (np.float64, 1e-10), (np.float32, 1e-2):
        assert operator.compute_block(rows, columns, dtype) == approx(block, abs=tolerance)
        actual = operator.multiply_block(rows, columns, weights, dtype)
        assert actual == approx(block @ weights, abs=tolerance)
    assert (
        np.abs(operator.select_submatrix(rows).compute_block(ALL, ALL) - K[rows][:, rows]).max()
        < 1e-10
    )


def build_shape_constrained_model(size, unit=1.0, **options):
    rng, grid = np.random.default_rng(1), np.linspace(0, 2, 15)
    t = rng.uniform(0, 2, size)
    y = 3 + np.maximum(t - 0.7, 0) ** 2 + 0.3 * rng.normal(size=size)
    derivatives = [ck.Derivative(unit * grid), ck.Derivative(unit * grid, order=2)]
    K = ck.Gram(unit * t, ck.RBF(3.0 / unit**2), derivatives=derivatives, **options)
    c, b = cp.Variable(K.n), cp.Variable()
    f = K @ c
    cost = cp.sum(ck.squared(f[:size] + b, y)) + 0.05 * ck.kernel_quad(c, K)
    return cp.Problem(cp.Minimize(cost), [f[size:] >= 0]), t, y, grid


@pytest.mark.compiled
@pytest.mark.parametrize(("size", "solver"), [(40, "NATIVE"), (40, "CLARABEL"), (520, "NATIVE")])
def test_monotone_convex_fit_matches_hand_written_cvxpy(size, solver):
    problem, t, y, grid = build_shape_constrained_model(size)
    solution = ck.solve(problem, solver=solver, tol=1e-8)
    points, orders = np.r_[t, grid, grid], np.repeat([0, 1, 2], [size, 15, 15])
    K = compute_gaussian_matrix(points, orders, points, orders, 3.0).astype(float)
    values, vectors = np.linalg.eigh(K)
    F = vectors[:, values > 1e-11] * np.sqrt(values[values > 1e-11])
    w, b = cp.Variable(F.shape[1]), cp.Variable()
    cost = cp.sum(ck.squared(F[:size] @ w + b, y)) + 0.05 * cp.sum_squares(w)
    expected = cp.Problem(cp.Minimize(cost), [F[size:] @ w >= 0]).solve(solver=cp.CLARABEL)
    assert solution.status == "optimal" and solution.value == approx(expected, rel=1e-6)
    assert solution.predict(t) == approx(F[:size] @ w.value + b.value, abs=1e-3)
    assert solution.predict_gradient(grid)[:, 0] == approx(F[size:-15] @ w.value, abs=1e-3)
    many = np.linspace(0, 2, 400)[:, None]
    assert solution.predict_gradient(many) == approx(
        differentiate_numerically(solution.predict, many), abs=1e-6
    )


@pytest.mark.parametrize("unit", [1e-4, 1e5])
def test_constraints_and_multipliers_follow_the_unit_of_x(unit):
    expected, actual = (build_shape_constrained_model(40, u)[0] for u in (1.0, unit))
    for problem in expected, actual:
        assert ck.solve(problem, solver="NATIVE", tol=1e-9).status == "optimal"
    assert actual.value == approx(expected.value, rel=1e-8)
    multipliers = actual.constraints[0].dual_value / np.repeat([unit, unit**2], 15)
    assert multipliers == approx(expected.constraints[0].dual_value, abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"rank": 12}])
def test_model_with_derivatives_is_saved_pickled_cross_checked_and_drawn(options):
    problem, t, _, grid = build_shape_constrained_model(30, **options)
    solution, file = ck.solve(problem), io.BytesIO()
    assert solution.status == "optimal" and solution.predict_gradient(grid).min() > -1e-6
    ck.save(solution, file)
    assert json.loads(zipfile.ZipFile(file).read("model.json"))["version"] == 2
    loaded = ck.load(io.BytesIO(file.getvalue()))
    assert np.array_equal(loaded.predict(t), solution.predict(t))
    assert np.array_equal(loaded.predict_gradient(t), solution.predict_gradient(t))
    assert ck.solve(pickle.loads(pickle.dumps(problem))).value == approx(solution.value)
    assert ck.cross_check(problem).ok
    figure = pytest.importorskip("matplotlib.figure").Figure()
    assert len(ck.plot.fit(solution, ax=figure.subplots()).collections[0].get_offsets()) == 30


@pytest.mark.parametrize("name", SYMBOLIC)
@pytest.mark.parametrize("is_plain_cvxpy", [False, True])
def test_gradient_observations_match_the_closed_form(name, is_plain_cvxpy, rng):
    X, targets = rng.normal(size=(6, 2)), rng.normal(size=18)
    K = ck.Gram(X, SYMBOLIC[name][0], derivatives=[ck.Derivative(X, column=k) for k in (0, 1)])
    c, b = cp.Variable(18), cp.Variable()
    f = K @ c
    loss = (lambda z, y: cp.square(z - y)) if is_plain_cvxpy else lambda z, y: 2 * ck.squared(z, y)
    cost = cp.sum(loss(f[:6] + b, targets[:6])) + cp.sum(loss(f[6:], targets[6:]))
    solution = ck.solve(cp.Problem(cp.Minimize(cost + ck.kernel_quad(c, K))), tol=1e-10)
    ones, matrix = np.repeat([1.0, 0.0], [6, 12]), np.array(K)
    system = np.block([[matrix + np.eye(18), ones[:, None]], [ones, 0.0]])
    *expected_c, expected_b = np.linalg.solve(system, np.r_[targets, 0])
    expected = matrix @ expected_c
    assert solution.status == "optimal"
    assert solution.predict(X) == approx(expected[:6] + expected_b, abs=1e-5)
    assert solution.predict_gradient(X) == approx(expected[6:].reshape(2, 6).T, abs=1e-5)


@pytest.mark.parametrize("has_bias", [False, True])
def test_additive_model_with_two_outputs_predicts_its_rows(has_bias, rng):
    X, derivatives = rng.normal(size=(20, 2)), [ck.Derivative(np.eye(2))]
    grams = [ck.Gram(X, ck.RBF(columns=[k]), derivatives=derivatives) for k in (0, 1)]
    c, b = [cp.Variable((22, 2)) for _ in grams], cp.Variable() if has_bias else 0
    f = grams[0] @ c[0] + grams[1] @ c[1]
    values = f[:20] + b if has_bias else f[:20]
    cost = cp.sum_squares(values - (3 - X)) + sum(map(ck.kernel_quad, c, grams))
    solution = ck.solve(cp.Problem(cp.Minimize(cost), [f[20:] >= 0.2]))
    assert solution.status == "optimal" and solution.predict(X) == approx(values.value)
    assert solution.predict_gradient(np.eye(2))[..., 0] == approx(f.value[20:])


def test_model_of_derivatives_alone_predicts_its_function():
    t = np.linspace(0, 3, 20)
    K, c = ck.Gram([0.0], ck.RBF(0.5), derivatives=[ck.Derivative(t)]), cp.Variable(21)
    cost = cp.sum(ck.squared((K @ c)[1:], np.cos(t))) + 1e-6 * ck.kernel_quad(c, K)
    values = ck.solve(cp.Problem(cp.Minimize(cost))).predict(t)
    assert values - values[0] == approx(np.sin(t), abs=1e-3)


@pytest.mark.parametrize(
    ("kernel", "order", "column", "status"),
    [
        (ck.RBF(), 1, 0, "optimal"),
        (ck.Linear(), 2, 0, "infeasible"),
        (ck.Linear(columns=[0]), 1, 1, "infeasible"),
    ],
)
def test_a_derivative_is_independent_of_the_value_at_its_point(kernel, order, column, status):
    X = [[0.0, 0.0]]
    K, c = ck.Gram(X, kernel, derivatives=[ck.Derivative(X, order, column)]), cp.Variable(2)
    problem = cp.Problem(cp.Minimize(ck.kernel_quad(c, K)), [K @ c == [0, 1]])
    assert ck.solve(problem).status == status


def test_conflicting_constraints_on_one_derivative_are_infeasible():
    K = ck.Gram([0.0], ck.RBF(), derivatives=[ck.Derivative([1.0]), ck.Derivative([1.0])])
    f = K @ (c := cp.Variable(3))
    problem = cp.Problem(cp.Minimize(ck.kernel_quad(c, K)), [f[1] >= 1, f[2] <= 0])
    assert ck.solve(problem).status == "infeasible"


def test_named_columns_are_aligned_and_points_are_copied(rng):
    table = pd.DataFrame(rng.normal(size=(8, 2)), columns=["dose", "age"])
    kernel, reordered = ck.RBF([1.0, 0.3]), table[["age", "dose"]].copy()
    derivative = ck.Derivative(reordered, column="age")
    reordered.iloc[:] = 0.0
    K, X = ck.Gram(table, kernel, derivatives=[derivative]), table.to_numpy()
    assert np.array(K) == approx(np.array(ck.Gram(X, kernel, derivatives=[ck.Derivative(X, 1, 1)])))
    expansion = K.make_expansion(rng.normal(size=(16, 3)))
    gradient = expansion.compute_gradient(table)
    assert gradient == approx(differentiate_numerically(expansion, X), abs=1e-7)
    assert expansion.compute_gradient(table[["age", "dose"]]) == approx(gradient[..., ::-1])


def test_rough_factor_may_read_other_columns(rng):
    X, kernel = rng.normal(size=(4, 2)), ck.RBF(columns=[0]) * ck.Laplacian(columns=[1])
    K = np.array(ck.Gram(sp.csr_array(X), kernel, derivatives=[ck.Derivative(X)]))
    assert K[4:, :4] == approx(differentiate_numerically(lambda P: kernel(P, X), X)[..., 0])


class ShiftedRBF(ck.RBF):
    def pairwise(self, A, B):
        return super().pairwise(A, B) + 1


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (ck.Laplacian(), {}, "not smooth enough"),
        (ck.Matern(nu=1.0), {}, "nu > 1"),
        (ck.RBF() + ck.Matern(nu=2.0), {"order": 2}, "nu > 2"),
        (ck.RBF() * ck.Laplacian(columns=[0]), {"order": 2, "column": (0, 1)}, "not smooth"),
        (lambda A, B: A @ B.T, {}, "only for the built-in"),
        (ShiftedRBF(), {}, "only for the built-in"),
        (ck.RBF(), {"order": 3}, "order must be 1 or 2"),
        (ck.RBF(), {"column": 2}, "X has 2 columns"),
        (ck.RBF(), {"column": "age"}, "'age'"),
        (ck.RBF(), {"column": [0, 1]}, "one Derivative for each column"),
        (ck.RBF(), {"points": [1.0, 2.0]}, "must have 2 columns"),
        (ck.RBF(), {"points": [[np.nan, 2.0]]}, "NaN"),
    ],
)
def test_invalid_derivative_is_refused_with_its_cause(kernel, options, message):
    with pytest.raises(ck.CvxKernelError, match=message):
        ck.Gram(np.eye(2), kernel, derivatives=[ck.Derivative(**{"points": np.eye(2)} | options)])


@pytest.mark.parametrize("kernel", ["rbf", "linear", *(k for k, _ in SYMBOLIC.values())], ids=str)
def test_estimator_gradient_matches_finite_differences(kernel, rng):
    X = rng.normal(size=(30, 2))
    model = KernelRegressor("squared", kernel).fit(X, np.sin(X[:, 0]) + X[:, 1])
    assert model.predict_gradient(X) == approx(
        differentiate_numerically(model.predict, X), abs=1e-5
    )


def test_classifier_gradient_follows_the_decision_values(rng):
    X, y = rng.normal(size=(40, 3)), np.arange(40) % 4
    for model in (
        KernelClassifier().fit(sp.csr_array(X), y % 2),
        KernelClassifier(decision_function_shape="ovo").fit(X, y),
        KernelClassifier("logistic", rank=10).fit(X, y),
        KernelOneClass().fit(X),
    ):
        expected = differentiate_numerically(model.decision_function, X + 0.1)
        assert model.predict_gradient(X + 0.1) == approx(expected, abs=1e-7)


@pytest.mark.parametrize("kernel", ["laplacian", "precomputed", lambda A, B: A @ B.T])
def test_gradient_needs_a_smooth_builtin_kernel(kernel):
    with pytest.raises(ck.KernelError):
        KernelRegressor(kernel=kernel).fit(np.eye(2), [0, 1]).predict_gradient(np.eye(2))


def test_gradient_does_not_depend_on_an_offset(rng):
    X = rng.integers(0, 64, size=(30, 2)) / 16
    near, far = (
        ck.Gram(X + offset, ck.RBF()).make_expansion(np.ones(30)).compute_gradient(X + offset)
        for offset in (0, 2.0**40)
    )
    assert far == approx(near, abs=1e-12)
