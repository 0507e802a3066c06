"""No false claim about a general problem, however it is translated, scaled or conditioned."""

from fractions import Fraction

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from conic_problems import check_certify, check_cross_check, check_solve, make_case
from models import compute_reference_optimum
from pytest import approx

import cvxkernel as ck
from cvxkernel import _sparse
from cvxkernel.checks import cross_check
from cvxkernel.duality import general_certificate
from cvxkernel.functions.cones import make_cone_set

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
FRACTIONS = np.linspace(0, 1, 40)
TARGETS = np.cos(2 * FRACTIONS) + 0.1 * np.random.default_rng(1).normal(size=40)
x, t = cp.Variable(2), cp.Variable()


def build_problem(cost, *constraints):
    return cp.Problem(cp.Minimize(cost), list(constraints))


@pytest.mark.parametrize("seed", range(10_000, 10_030))
def test_transformed_conic_problems_get_no_false_claim(seed):
    case = make_case(seed)
    status, claims = check_solve(case)
    assert claims + check_certify(case, seed)[1] + check_cross_check(case)[1] == []
    assert status.removesuffix("_inaccurate") == case.status or "angle" in case.description


@pytest.mark.parametrize("norm", [cp.sum_squares, cp.norm1, cp.norm2, cp.norm_inf])
@pytest.mark.parametrize("form", ["primal", "dual"])
def test_a_line_through_timestamps_is_certified(norm, form):
    expected = compute_reference_optimum(cp.Minimize(norm(x[0] * FRACTIONS + x[1] - TARGETS)))
    problem = build_problem(norm(x[0] * (1.7e9 + 86400 * FRACTIONS) + x[1] - TARGETS))
    solution = ck.solve(problem, form=form)
    assert (solution.status, solution.value) == ("optimal", approx(expected, rel=1e-7))
    constant_fit = ck.certify(problem, values={x: [0, np.median(TARGETS)]})
    assert not constant_fit.ok and constant_fit.dual == approx(expected, rel=1e-7)


@pytest.mark.parametrize("degree", [2, 3, 4, 5])
def test_a_polynomial_in_years_is_solved(degree):
    v = cp.Variable(degree + 1)
    expected = compute_reference_optimum(
        cp.Minimize(cp.norm1(np.vander(FRACTIONS, degree + 1) @ v - TARGETS))
    )
    solution = ck.solve(
        build_problem(cp.norm1(np.vander(1980 + 39 * FRACTIONS, degree + 1) @ v - TARGETS))
    )
    assert solution.value == approx(expected, rel=1e-7 if solution.status == "optimal" else 1e-2)
    assert solution.status == "optimal" or "float64 cannot decide" in solution.reason


@pytest.mark.parametrize("shift", [0, 1e3, 1e6, 1e9])
@pytest.mark.parametrize("factor", [1e-9, 1, 1e9])
def test_translations_and_factors_change_no_verdict(shift, factor):
    for problem, optimal, worse in [
        (build_problem(factor * cp.sum(x), x >= shift + 1), [1, 1], [1.001, 1]),
        (build_problem(x[0], factor * cp.norm(x - shift) <= factor), [-1, 0], [-0.999, 0]),
        (build_problem(0, factor * x >= factor * (shift + 1)), [1, 2], [0.999, 2]),
    ]:
        assert ck.certify(problem, values={x: np.add(optimal, shift)}).ok
        assert not ck.certify(problem, values={x: np.add(worse, shift)}).ok


@pytest.mark.parametrize("outlier", [1e2, 1e5, 1e8])
def test_an_outlier_does_not_loosen_the_verdict(outlier):
    targets = np.append(outlier, TARGETS[1:])
    problem = build_problem(cp.norm1(x[0] * FRACTIONS + x[1] - targets))
    compute_reference_optimum(
        cp.Minimize(cp.norm1(x[0] * FRACTIONS + x[1] - np.minimum(targets, 10)))
    )
    expected = x.value
    assert not ck.certify(problem, values={x: expected + 0.02}).ok
    assert ck.solve(problem).values[x] == approx(expected, abs=1e-6)


def test_constraint_violation_counts_in_the_gap():
    """The point misses one constraint by 1e-9, and thereby the optimum 1e5 altogether."""
    problem = build_problem(x[0], x[0] >= 0, x[1] <= 0, x[1] + 1e-14 * x[0] >= 1e-9)
    assert not ck.certify(problem, values={x: [0, 1e-9]}).ok
    assert ck.solve(problem).value == approx(1e5)


@pytest.mark.parametrize(
    ("problem", "status", "value"),
    [
        (build_problem(x[0], x[0] + 1e-10 * x[1] >= 1, x >= [0.1, 0]), "optimal", 0.1),
        (build_problem(x[0], x[0] + 1e-10 * x[1] >= 1, x[1] >= 0), "unbounded", -np.inf),
        (build_problem(t), "unbounded", -np.inf),
        (build_problem(cp.square(x[0]) - x[1], cp.square(x[0]) <= x[1]), "unbounded", -np.inf),
        (build_problem(t, t >= 1e9 + 1, t <= 1e9), "infeasible", np.inf),
        (build_problem(t, cp.Constant(1) <= 0), "infeasible", np.inf),
        (build_problem(cp.pos(t), t == -3), "optimal", 0),
        (build_problem(cp.kl_div(x[0], x[1]), x == np.e), "optimal", 0),
        (build_problem(cp.norm(cp.Constant([3, 4]))), "optimal", 5),
    ],
)
def test_statuses_are_proved(problem, status, value):
    solution = ck.solve(problem)
    assert (solution.status, solution.value) == (status, approx(value, abs=1e-10))


@pytest.mark.parametrize(
    ("problem", "value"),
    [
        (build_problem(x[0], x[0] - x[1] >= 1, (1 + 1e-9) * x[1] >= x[0]), 1e9),
        (build_problem(-x[0], x[0] - x[1] <= 1, (1 + 1e-11) * x[1] <= x[0]), -1e11),
        (build_problem(x[1], cp.square(x[0]) <= x[1], x[0] >= 1e9), 1e18),
        (build_problem(1e-9 * x[1] - x[0], cp.square(x[0]) <= x[1]), -2.5e8),
    ],
)
def test_a_distant_optimum_is_not_called_infeasible_or_unbounded(problem, value):
    solution = ck.solve(problem)
    assert solution.status.endswith("_inaccurate") or solution.value == approx(value, rel=1e-4)


def test_a_zero_optimum_has_a_scale_that_a_large_column_does_not_raise():
    times = 1.7e9 + 86400 * FRACTIONS
    problem = build_problem(cp.sum_squares(x[0] * times + x[1] - 3 * FRACTIONS))
    optimal = ck.solve(problem)
    assert optimal.status == "optimal" and "near 0" in str(optimal.certificate)
    assert not ck.certify(problem, values={x: optimal.values[x] + [0, 1e-3]}).ok


def test_a_looser_tolerance_never_fails():
    problem = build_problem(cp.kl_div(x[0], x[1]), x == 2)
    for error in [1e-13, 1e-11, 1e-6, 1e-4, 1e-2]:
        tolerances = 10.0 ** np.arange(-8, 0)
        verdicts = [
            ck.certify(problem, values={x: [2 + error, 2]}, tol=tol).ok for tol in tolerances
        ]
        assert verdicts == sorted(verdicts) and verdicts[-1] and verdicts[0] == (error < 1e-7)


def test_rounding_of_large_constants_does_not_mask_infeasibility():
    infeasible = build_problem(0, x[0] - x[1] >= 1, x[0] - x[1] <= 0, x >= 0)
    assert not ck.certify(infeasible, values={x: [1e17, 1e17]}).ok
    first, second = x[0] <= x[1], x[1] <= x[0]
    unbounded = build_problem(-x[0], first, second)
    certificate = ck.certify(unbounded, values={x: [0, 0], first: 1e17, second: 1e17})
    assert not certificate.ok and certificate.dual == -np.inf


def test_domain_of_every_atom_is_enforced():
    problem = build_problem(0, cp.quad_over_lin(x[0], x[1]) <= 1)
    assert not ck.certify(problem, values={x: [3, -1]}).ok


def test_feasible_point_invalidates_a_higher_lower_bound(monkeypatch):
    """With a repair that accepts anything, a solver's wrong answer is certified at first."""
    problem = build_problem(cp.norm1(x[0] * (1.7e9 + 86400 * FRACTIONS) + x[1] - TARGETS))
    optimal = ck.solve(problem)
    monkeypatch.setattr(general_certificate, "list_feasible_multipliers", lambda problem, p: [p])
    monkeypatch.setattr(general_certificate, "compute_dual_value", lambda *_: optimal.value + 1)
    report = ck.cross_check(problem, [], {"best": optimal, "worse": {"values": {x: [0, 0.5]}}})
    assert all(row.certificate.dual == -np.inf for row in report.rows)
    assert report.rows[0].status != "refuted" and "beats this dual bound" in str(
        report.rows[1].certificate
    )


def test_the_default_cross_check_needs_no_ecos(monkeypatch):
    monkeypatch.setattr(cross_check, "is_installed", lambda solver: solver != cp.ECOS)
    report = ck.cross_check(build_problem(cp.norm(x - 2), cp.sum(x) <= 1))
    assert [(row.solver, row.status) for row in report.rows[::2]] == [
        ("CLARABEL", "certified"),
        ("SCS", "certified"),
    ]


def test_multipliers_on_the_domain_boundary_are_certified():
    M = cp.Variable((2, 2))
    first_row = build_problem(cp.log_sum_exp(M, axis=1)[0], np.array([[5, 0], [7, -3]]) == M)
    assert ck.dual(first_row).solve(solver="CLARABEL") == approx(np.logaddexp(5, 0), rel=1e-6)
    assert ck.dual(build_problem(t)).solve(solver="CLARABEL") == -np.inf
    dual = ck.dual(build_problem(t, cp.Parameter(value=1.0) == 1, t >= 2))
    dual.solve(solver="CLARABEL")
    assert dual.recover()[t] == approx(2)


@pytest.mark.parametrize("constant", [np.arange(3.0), np.arange(4.0)[:, None]])
def test_constants_broadcast_inside_an_atom(constant):
    M = cp.Variable((4, 3))
    cost = cp.sum(cp.maximum(M, constant)) + cp.sum_squares(M - 2)
    assert ck.solve(build_problem(cost)).value == approx(
        compute_reference_optimum(cp.Minimize(cost)), rel=1e-7
    )


V = cp.Variable((3, 3))
CONES = {
    "SOC by column": cp.SOC(V[0], V[1:], axis=0),
    "SOC by row": cp.SOC(V[:, 0], V[:, 1:], axis=1),
    "RSOC": cp.RSOC(V[0, 0], V[1, 1], V[2]),
    "RSOC by column": cp.RSOC(V[0], V[1], V[2:]),
    "exponential": cp.ExpCone(V[0], V[1], V[2]),
    "power": cp.PowCone3D(V[0], V[1], V[2], np.array([0.2, 0.5, 0.7])),
    "power of three": cp.PowConeND(V[0], V[1, 0], np.array([0.2, 0.5, 0.3])),
    "PSD": V >> 0,
}


@pytest.mark.parametrize("name", CONES)
@pytest.mark.parametrize("form", ["primal", "dual"])
def test_every_cone_is_certified(name, form, rng):
    cost = cp.sum_squares(V - rng.normal(size=(3, 3)))
    solution = ck.solve(build_problem(cost, CONES[name]), form=form)
    expected = compute_reference_optimum(cp.Minimize(cost), [CONES[name]])
    assert (solution.status, solution.value) == ("optimal", approx(expected, rel=1e-7))


@pytest.mark.parametrize("name", CONES)
def test_a_cone_and_its_polar_have_no_positive_product(name, rng):
    cone = make_cone_set(CONES[name])
    members, multipliers = (
        np.array([own.project(v) for v in rng.normal(size=(300, cone.size))])
        for own in (cone, cone.polar)
    )
    first = cone.indices[0]
    assert -1e-2 < (members[:, first] @ multipliers[:, first].T).max() < 1e-12
    assert np.array([cone.project(v) for v in members]) == approx(members, abs=1e-12)


def test_products_are_accurate_under_cancellation(rng):
    matrix, vector = rng.normal(size=(5, 300)) * 1e9, rng.normal(size=300)
    offset = -matrix @ vector
    exact = [
        float(
            sum(Fraction(a) * Fraction(b) for a, b in zip(row, vector, strict=True)) + Fraction(c)
        )
        for row, c in zip(matrix, offset, strict=True)
    ]
    assert _sparse.multiply_accurately(sp.csr_array(matrix), vector, offset) == approx(
        exact, rel=1e-9, abs=0
    )


@pytest.mark.parametrize("size", [60, 600], ids=["dense factorisation", "sparse factorisation"])
def test_large_sparse_problems_are_certified(size, rng):
    v, signal = cp.Variable(size), np.cumsum(rng.normal(size=size))
    cost, constraints = cp.norm(v - signal) + cp.tv(v), [v >= np.median(signal)]
    solution = ck.solve(build_problem(cost, *constraints))
    expected = compute_reference_optimum(cp.Minimize(cost), constraints)
    assert (solution.status, solution.value) == ("optimal", approx(expected, rel=1e-7))


@pytest.mark.parametrize("value", [1e5, 2e6, 1.2e7, 1e9, 1e15])
@pytest.mark.parametrize("is_cone", [False, True])
def test_a_distant_point_on_an_asymptote_is_not_feasible(value, is_cone):
    x = cp.Variable()
    pair = cp.hstack([x, 1])
    problem = cp.Problem(cp.Minimize(0), [cp.SOC(x, pair) if is_cone else cp.norm(pair) <= x])
    assert not ck.certify(problem, values={x: value}).ok


@pytest.mark.parametrize("is_cone", [False, True])
def test_a_distant_point_with_a_margin_is_feasible(is_cone):
    x = cp.Variable()
    pair = cp.hstack([x, 1])
    constraint = cp.SOC(1.001 * x, pair) if is_cone else cp.norm(pair) <= 1.001 * x
    assert ck.certify(cp.Problem(cp.Minimize(0), [constraint]), values={x: 1e12}).ok
