"""Singular, badly scaled, degenerate and invalid inputs."""

from fractions import Fraction

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from models import (
    CONIC_SOLVERS,
    build_model,
    for_each_solver_form,
    make_sine_dataset,
    needs_ecos,
    solve_to_optimality,
)
from pytest import approx
from sklearn.metrics.pairwise import rbf_kernel

import cvxkernel as ck

X, Y, LABELS = make_sine_dataset(30)


@ck.loss
def power_loss(z, y, *, p):
    return cp.power(cp.abs(z - y), p)


@for_each_solver_form
def test_rank_two_kernel_is_solved(solver_form):
    points, _, labels = make_sine_dataset(100, 2)
    problem = build_model(points, labels, kernel=ck.Linear()).problem
    dual = ck.dual(problem)
    assert problem.is_dcp() and dual.is_dcp()
    value = problem.solve(solver=cp.CLARABEL)
    assert [
        dual.solve(solver=cp.CLARABEL),
        solve_to_optimality(problem, solver_form).value,
    ] == approx([value] * 2, 1e-7)


@for_each_solver_form
@pytest.mark.parametrize("size", [1, 1e12, 1e-12])
def test_singular_kernel_is_solved_at_any_scale(solver_form, size):
    K = ck.Gram.from_matrix(size * np.array([[1, -1, 0], [-1, 2, -1], [0, -1, 1]]))
    solution = solve_to_optimality(
        build_model(K, [1, 0, -1], ck.squared, lam=size, bias=0).problem, solver_form
    )
    assert K @ solution.c == approx([0.5, 0, -0.5], abs=1e-4)
    assert solution.value == approx(0.5, 1e-8)


@for_each_solver_form
@pytest.mark.parametrize("kind", ["gamma 1", "gamma 1e8", "float32", "asymmetric"])
def test_nearly_indefinite_kernel_is_solved(solver_form, kind, rng):
    t = np.linspace(0, 1, 500 if kind.startswith("gamma") else 150)
    K = rbf_kernel(t[:, None], gamma=1.0)
    gram = {
        "gamma 1": lambda: ck.Gram(t, ck.RBF(1.0)),
        "gamma 1e8": lambda: ck.Gram(t, ck.RBF(1e8)),
        "float32": lambda: ck.Gram.from_matrix(K.astype(np.float32)),
        "asymmetric": lambda: ck.Gram.from_matrix(K + 1e-15 * rng.random(K.shape)),
    }[kind]()
    solution = solve_to_optimality(
        build_model(gram, np.where(np.sin(9 * t) > 0, 1, -1)).problem, solver_form
    )
    assert (kind == "float32") <= any("repaired" in note for note in solution.certificate.notes)


def test_indefinite_or_asymmetric_matrix_is_refused():
    large = rbf_kernel(make_sine_dataset(3200)[0])
    large[17, 3100] = large[3100, 17] = 2
    for K in ([[1, 2], [2, 1]], large, np.tanh(X @ X.T + 1)):
        with pytest.raises(ck.CvxKernelError, match="not positive semidefinite"):
            ck.Gram.from_matrix(K)
    with pytest.raises(ValueError, match="not symmetric"):
        ck.kernel_quad(cp.Variable(2), [[2, 1], [0, 2]])
    with pytest.raises(ck.CvxKernelError, match="not positive semidefinite"):
        ck.solve(build_model(X, LABELS, kernel=lambda A, B: np.tanh(A @ B.T + 1)).problem)
    c, K = cp.Variable(2), np.array([[1.0, 2], [2, 1]])
    cvxpy_problem = cp.Problem(
        cp.Minimize(cp.sum(cp.pos(1 - K @ c)) + cp.quad_form(c, cp.psd_wrap(K)))
    )
    with pytest.raises(ck.CvxKernelError, match="not positive semidefinite"):
        ck.certify(cvxpy_problem, c=[0, 0])


@for_each_solver_form
def test_rbf_fit_is_invariant_to_a_large_input_offset(solver_form):
    t, new_points = np.linspace(0, 1, 600), np.linspace(0, 1, 7)
    first, second = (
        solve_to_optimality(
            build_model(t + shift, np.sin(6 * t), ck.squared, ck.RBF(10.0)).problem, solver_form
        ).predict(new_points + shift)
        for shift in (0, 1e8)
    )
    assert second == approx(first, abs=1e-5)


@for_each_solver_form
@pytest.mark.parametrize("lam", [0.1, 1e-10])
def test_two_point_svm_matches_its_closed_form(solver_form, lam):
    model = build_model([1, 3], [-1, 1], kernel=ck.Linear(), lam=lam)
    solution = solve_to_optimality(model.problem, solver_form)
    assert [*model.K @ solution.c, solution.b] == approx([1, 3, -2], abs=1e-6)
    assert [*solution.P, solution.value] == approx([lam / 2, -lam / 2, lam / 2], rel=1e-4, abs=0)


def test_any_optimal_c_is_certified():
    problem = build_model([-1, 1, 1], [-1, 1, 1], kernel=ck.Linear()).problem
    for c in np.array([[-0.5, 0.5, 0], [-0.5, 0.25, 0.25]]):
        assert ck.certify(problem, c=c, b=0).ok
        assert not ck.certify(problem, c=-c, b=0).ok
    assert not ck.certify(problem, c=[-0.4, 0.2, 0.2], b=0).ok


def test_failing_solvers_are_reported_as_failed_rows():
    report = ck.cross_check(
        build_model(X, LABELS, ck.logistic).problem, ["CLARABEL", "OSQP", "NO_SUCH"]
    )
    assert [row.status for row in report.rows] == ["certified"] * 2 + ["failed"] * 4
    assert "cone" in report.rows[2].reason and "not installed" in report.rows[4].reason
    assert report.ok


@for_each_solver_form
@pytest.mark.parametrize(("p", "z"), [(1.0001, 1.0001693), (1.6, 1.7920483), (np.pi, 2.1604075)])
def test_exponent_is_not_rounded(solver_form, p, z):
    problem = build_model(ck.Gram.from_matrix([[1]]), [3], power_loss, bias=0, p=p).problem
    assert solve_to_optimality(problem, solver_form).value == approx(
        (3 - z) ** p + z * z / 2, rel=1e-8
    )


@for_each_solver_form
@pytest.mark.parametrize(
    ("points", "kernel"),
    [
        ([[1, 99999], [2, 99999]], ck.Polynomial(2, 0.5, 0.0)),
        (X, ck.Polynomial(7, 4000.0, 0.0)),
        (X * 1e200, ck.Linear()),
        (X * 1e200, ck.RBF(1.0)),
    ],
)
def test_huge_kernel_entries_get_no_false_claim(solver_form, points, kernel):
    labels = [-1, 1] if len(points) == 2 else LABELS
    problem = build_model(points, labels, kernel=kernel).problem
    try:
        solution = ck.solve(problem, *solver_form)
    except ck.CvxKernelError as error:
        assert "scale" in str(error) or "NATIVE" in str(error)
        return
    assert solution.status in ("optimal", "optimal_inaccurate")
    if solution.status == "optimal":
        exact = np.vectorize(Fraction)  # float64's rounding in K c can exceed the whole optimum
        if isinstance(kernel, ck.Polynomial):
            rows = exact(np.array(points, dtype=float))
            K = (Fraction(kernel.gamma) * rows @ rows.T) ** kernel.degree
        else:
            K = exact(kernel(points))
        c = exact(solution.c)
        margins = exact(np.array(labels, dtype=float)) * (K @ c + Fraction(solution.b))
        value = np.maximum(1 - margins, 0).sum() + c @ K @ c / 2
        assert solution.value == approx(float(value), rel=1e-6, abs=0)


def test_near_interpolating_fit_is_optimal_in_exact_arithmetic():
    """Its rows lie at a steep kink, where a few rounding errors in z exceed tol."""
    exact, certified_count = np.vectorize(Fraction), 0
    for seed in range(8):
        rng = np.random.default_rng(seed)
        points, targets = rng.normal(size=(30, 10)), rng.normal(size=30)
        K, c = ck.Gram(points, ck.Polynomial(3, 0.1)), cp.Variable(30)
        fit = cp.sum(ck.epsilon_insensitive(K @ c, targets, eps=0.125))
        solution = ck.solve(cp.Problem(cp.Minimize(1e9 * fit + ck.kernel_quad(c, K) / 2)))
        if solution.status == "optimal":
            z = (Fraction(0.1) * exact(points) @ exact(points).T + 1) ** 3 @ exact(solution.c)
            residuals = np.maximum(abs(z - exact(targets)) - Fraction(0.125), 0)
            value = 10**9 * residuals.sum() + exact(solution.c) @ z / 2
            assert float(value) == approx(solution.certificate.dual, rel=1e-8)
            certified_count += 1
    assert certified_count >= 6


def insert_invalid_value(values, invalid_value):
    values = np.array(values, dtype=float)
    values[4] = invalid_value
    return values


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (lambda: build_model(insert_invalid_value(X, np.nan), LABELS), "X .*row 4"),
        (lambda: build_model(sp.csr_array(insert_invalid_value(X, np.inf)), LABELS), "X .*row 4"),
        (lambda: build_model(X, insert_invalid_value(Y, np.inf), ck.squared), "y .*row 4"),
        (lambda: build_model(X, insert_invalid_value(LABELS, np.nan)), "y .*row 4"),
        (
            lambda: build_model(
                ck.Gram.from_matrix(insert_invalid_value(np.eye(30), np.nan)), LABELS
            ),
            "K .*row 4",
        ),
        (
            lambda: build_model(X, LABELS, weights=insert_invalid_value(Y**2, np.nan)),
            "[wW]eights.*row 4",
        ),
        (
            lambda: build_model(X, LABELS, weights=insert_invalid_value(Y**2, np.inf)),
            "[wW]eights.*row 4",
        ),
        (
            lambda: build_model(X, LABELS, weights=insert_invalid_value(Y**2, -1)),
            "negative weight in row 4",
        ),
        (lambda: build_model(X, LABELS, weights=0 * Y), "weights are zero"),
        (lambda: build_model(X[:0], LABELS[:0]), "X must have at least one row"),
        (lambda: build_model(X, LABELS[1:]), "lengths must agree"),
        (lambda: build_model(X, LABELS, lam=0), "lam must be positive"),
        (lambda: build_model(X, LABELS, lam=-1), "lam must be positive"),
        (lambda: build_model(X, Y, ck.epsilon_insensitive, eps=-1), "eps must be nonnegative"),
        (lambda: build_model(X, LABELS, ck.generalized_hinge, u=0.5), "u must be at least 1"),
        (
            lambda: build_model(X, (LABELS + 1) / 2),
            r"-1 and \+1, but y holds 0.0, 1.0. Pass np.where",
        ),
        (lambda: build_model(X, np.where(Y > 0, "cat", "dog")), "holds cat, dog"),
        (lambda: build_model(X, np.ones(30), ck.logistic), "no minimiser"),
    ],
)
@pytest.mark.parametrize("solver", ["NATIVE", "CLARABEL"])
def test_invalid_input_is_named_in_the_error(make_model, message, solver):
    with pytest.raises(ck.CvxKernelError, match=message):
        ck.solve(make_model().problem, solver)


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("solver", ["NATIVE", "CLARABEL"])
@pytest.mark.parametrize(
    ("points", "labels"),
    [
        (X, LABELS[:, None]),
        (X.tolist(), LABELS.tolist()),
        (X, pd.Series(LABELS, index=np.arange(30)[::-1])),
        (X, pd.DataFrame({"y": LABELS})),
        (X, LABELS.astype(np.int8)),
        (X, LABELS.astype(np.float32)),
        (pd.DataFrame(X, columns=list("abc")), LABELS),
        (sp.csr_matrix(X), LABELS),
        (sp.coo_array(X), LABELS),
        (make_read_only(X), make_read_only(LABELS)),
        (np.asfortranarray(X), LABELS),
    ],
)
def test_input_containers_and_dtypes_give_the_same_solution(points, labels, solver):
    expected = solve_to_optimality(build_model(X, LABELS).problem)
    solution = solve_to_optimality(build_model(points, labels).problem, [solver])
    assert solution.value == approx(expected.value, rel=1e-8)
    assert solution.predict(points) == approx(expected.predict(X), abs=1e-4)
    assert np.array_equal(X, make_sine_dataset(30)[0]) and np.array_equal(
        LABELS, make_sine_dataset(30)[2]
    )


def test_model_and_solution_copy_their_input_arrays():
    points, y, weights = X.copy(), Y.copy(), np.ones(30)
    model = build_model(points, y, ck.absolute, weights=weights)
    points[:], y[:] = 0, 0
    solution = solve_to_optimality(model.problem)
    before = solution.predict(X)
    model.c.value[:] = 0
    assert before == approx(solve_to_optimality(build_model(X, Y, ck.absolute).problem).predict(X))
    assert np.array_equal(solution.predict(X), before)


def test_linear_fit_with_large_coefficients_converges(rng):
    points = rng.normal(size=(1300, 200))
    y = points @ rng.uniform(0, 100, 200)
    solution = solve_to_optimality(
        build_model(points, y, ck.epsilon_insensitive, ck.Linear()).problem, tol=1e-6
    )
    assert solution.iterations < 150


@for_each_solver_form
def test_rows_without_weight_are_not_support_vectors(solver_form):
    model = build_model([9, -1, 1], [1, -1, 1], kernel=ck.Linear(), weights=np.array([0, 1, 1]))
    assert solve_to_optimality(model.problem, solver_form).support.tolist() == [1, 2]


@for_each_solver_form
@pytest.mark.parametrize(
    ("y", "low", "high"), [([0.04, 0.04, 0.1, 0.16], 0.06, 0.14), ([5] * 4, 4.9, 5.1)]
)
def test_zero_optimum_has_no_support_vectors(solver_form, y, low, high):
    model = build_model(X[:4], y, ck.epsilon_insensitive, eps=0.1)
    solution = solve_to_optimality(model.problem, solver_form)
    assert [*model.K @ solution.c, solution.value] == approx([0] * 5, abs=1e-7)
    assert low - 1e-9 <= solution.b <= high + 1e-9
    assert solution.support.size == 0


def test_precomputed_kernel_shape_is_validated_in_predict():
    K = rbf_kernel(X[:25], X[:20])
    solution = solve_to_optimality(build_model(ck.Gram.from_matrix(K[:20]), LABELS[:20]).problem)
    assert solution.predict(K[20:]) == approx(K[20:] @ solution.c + solution.b)
    for misshaped in (K[:5, :5], K[20:].T):
        with pytest.raises(ValueError, match=r"\(n_new, 20\)"):
            solution.predict(misshaped)


@for_each_solver_form
def test_equal_rows_that_conflict_prove_infeasibility(solver_form):
    model = build_model([0, 1, 2, 1], [0, 0, 0, 5], ck.extended_loss, bias=0, eps=2)
    solution = ck.solve(model.problem, *solver_form)
    assert (solution.status, model.problem.value) == ("infeasible", np.inf)
    assert "row 1 and row 3" in solution.reason


@for_each_solver_form
def test_feasible_beyond_float64_is_not_called_infeasible(solver_form):
    t = np.linspace(0, 1, 40)
    model = build_model(t, (-1.0) ** np.arange(40), ck.extended_loss, ck.RBF(1.0), bias=0, eps=0.1)
    try:
        assert ck.solve(model.problem, *solver_form).status == "optimal_inaccurate"
    except cp.SolverError as error:
        assert "is feasible" in str(error)


@for_each_solver_form
@pytest.mark.parametrize(
    ("K", "y", "loss", "bias", "value"),
    [
        ([[1]], [1e6], power_loss.with_params(p=1.5), 0, 998875843.33),
        (np.eye(2), [1e6, -1e6], ck.squared, "free", 5e11),
        ([[1]], [1e7], ck.poisson, 0, -151180826.61),
    ],
)
def test_large_targets_reach_the_reference_optimum(solver_form, K, y, loss, bias, value):
    problem = build_model(ck.Gram.from_matrix(K), y, loss, bias=bias).problem
    assert solve_to_optimality(problem, solver_form).value == approx(value, rel=1e-8)


@for_each_solver_form
def test_mcycle_with_the_extended_loss(load_published_dataset, solver_form):
    def solve_mcycle(gamma, eps):
        problem = build_model(
            *load_published_dataset("mcycle"), ck.extended_loss, ck.RBF(gamma), bias=0, eps=eps
        ).problem
        try:
            solution = ck.solve(problem, *solver_form, tol=1e-6)
        except cp.SolverError:
            return "failed", None
        return solution.status, solution.value

    assert solve_mcycle(0.5, 30)[0] == solve_mcycle(0.02, 30)[0] == "infeasible"
    assert solve_mcycle(0.5, 60) == ("optimal", approx(22224.583, rel=1e-6))
    ill_conditioned = solve_mcycle(0.5, 45)
    assert ill_conditioned == ("optimal", approx(1.327e8, rel=1e-3)) or (
        ill_conditioned[0],
        solver_form[0],
    ) == (
        "failed",
        "ECOS",
    )
    assert solve_mcycle(0.02, 60)[0] not in ("infeasible", "optimal")


@needs_ecos
def test_mcycle_cross_checks(load_published_dataset):
    for gamma, eps, finding in [(0.5, 45, "132688"), (0.02, 30, "conflict")]:
        problem = build_model(
            *load_published_dataset("mcycle"), ck.extended_loss, ck.RBF(gamma), bias=0, eps=eps
        ).problem
        report = ck.cross_check(problem)
        assert finding in str(report)
        assert all(
            (row.reported == "infeasible") == (eps == 30)
            for row in report.rows
            if row.status == "certified"
        )


@pytest.mark.parametrize("solver", ["NATIVE", *CONIC_SOLVERS])
@pytest.mark.parametrize(("lam", "value"), [(1e-9, 1828.291), (1e-12, 1790.8)])
def test_mcycle_with_a_tiny_lam(load_published_dataset, solver, lam, value):
    t, y = load_published_dataset("mcycle")
    solution = ck.solve(build_model(t, y, ck.absolute, ck.RBF(0.02), lam).problem, solver)
    assert solution.value == approx(value, rel=1e-5 if lam == 1e-9 else 2e-3)
    if solution.status != "optimal":
        assert "float64 cannot decide" in solution.reason
        return
    t, c, P = (np.asarray(x, np.longdouble) for x in (t, solution.c, solution.P))
    K = np.exp(-np.longdouble(0.02) * (t - t.T) ** 2)
    primal = np.abs(K @ c + solution.b - y).sum() + lam / 2 * c @ K @ c
    assert primal + P @ y + P @ K @ P / (2 * lam) <= 1e-8 * primal


@for_each_solver_form
def test_heart_has_132_support_vectors(load_published_dataset, solver_form):
    solution = solve_to_optimality(
        build_model(*load_published_dataset("heart_scale"), kernel=ck.RBF(1 / 13)).problem,
        solver_form,
    )
    assert (solution.support.size, np.sum(solution.margin == -1)) == (132, 107)
