"""The certificate accepts optimal points and rejects suboptimal ones, at any scale."""

import cvxpy as cp
import numpy as np
import pytest
from models import build_model, make_sine_dataset, needs_ecos, solve_to_optimality
from problem_bank import BANK
from pytest import approx
from random_models import evaluate_objective, make_random_case

import cvxkernel as ck

X, Y, LABELS = make_sine_dataset(40)


@pytest.fixture(scope="module")
def svm():
    problem = build_model(X, LABELS, lam=0.2).problem
    return problem, solve_to_optimality(problem)


@pytest.mark.parametrize("parts", ["c", "P", "cb", "Pb", "cP", "cbP"])
def test_partial_candidate_is_completed_and_certified(svm, parts):
    problem, solution = svm
    assert ck.certify(problem, **{name: getattr(solution, name) for name in parts}).ok


def test_perturbed_candidate_fails_the_expected_condition(svm):
    problem, optimal = svm

    def list_failed_conditions(**point):
        certificate = ck.certify(
            problem, **{"c": optimal.c, "b": optimal.b, "P": optimal.P} | point
        )
        assert (
            not certificate.ok
            and certificate.dual <= optimal.value + 1e-9 <= certificate.primal + 2e-9
        )
        return {condition.name for condition in certificate.conditions if not condition.ok}

    assert "dual feasibility" in list_failed_conditions(P=-optimal.P)
    assert list_failed_conditions(P=0.9 * optimal.P) == {"Fenchel-Young", "stationarity"}
    assert "stationarity" in list_failed_conditions(c=optimal.c + 0.01)
    assert list_failed_conditions(b=optimal.b + 0.01) == {"Fenchel-Young"}
    assert "dual feasibility" in list_failed_conditions(P=np.where(LABELS > 0, optimal.P, 0))


@pytest.mark.parametrize(("factor", "hint"), [(-1, "-P"), (-LABELS, "-y P"), (5, "lam P")])
def test_other_multiplier_convention_gets_a_hint(svm, factor, hint):
    certificate = ck.certify(svm[0], P=factor * svm[1].P)
    assert not certificate.ok and f"\n{hint} would pass" in str(certificate)


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
def test_early_stopped_solve_is_not_certified():
    problem = build_model(X, LABELS).problem
    problem.solve(solver=cp.CLARABEL, max_iter=3)
    assert not ck.certify(problem).ok
    assert ck.solve(problem, "CLARABEL", max_iter=3).status == "user_limit"
    assert (
        ck.solve(problem, "CLARABEL", tol_gap_rel=0.1, tol_gap_abs=0.1, tol_feas=0.1).status
        == "optimal_inaccurate"
    )


def test_explicit_candidate_ignores_current_variable_values():
    model = build_model(X, LABELS)
    optimal = solve_to_optimality(model.problem)
    model.b.value, model.c.value = 99.0, np.zeros(40)
    assert ck.certify(model.problem, P=optimal.P).ok and not ck.certify(model.problem).ok


@pytest.mark.parametrize("seed", range(40))
def test_verdict_matches_true_suboptimality_at_any_scale(seed):
    """Points near the optimum, evaluated by a reference objective, under a factor and a shift."""
    case, rng = make_random_case(seed, (5, 40)), np.random.default_rng(seed)
    optimal = ck.solve(case.problem)
    factor = 10.0 ** rng.choice([-9, -4, 0, 4, 9])
    scaled = cp.Problem(cp.Minimize(factor * (case.problem.objective.expr + 1e3 * rng.integers(2))))
    scale, bias = optimal.certificate.scale, {"b": optimal.b} if case.has_bias else {}
    assert (
        ck.certify(scaled, c=optimal.c, P=factor * optimal.P, **bias).ok
        or optimal.status != "optimal"
    )
    for size in 10.0 ** np.arange(-7, 0, 1.5):
        c = optimal.c + size * np.abs(optimal.c).max() * rng.normal(size=optimal.c.size)
        with np.errstate(over="ignore"):
            excess = (evaluate_objective(case, c, optimal.b) - optimal.value) / scale
        certificate = ck.certify(scaled, c=c, P=factor * optimal.P, **bias)
        assert (
            not certificate.ok
            if excess > 1.1e-6
            else certificate.ok or excess > 0.5e-6 or optimal.status != "optimal"
        )


@pytest.mark.parametrize("size", [1e-9, 1e9])
@pytest.mark.parametrize("loss", [ck.absolute, ck.squared, ck.extended_loss])
def test_verdict_is_invariant_to_target_scale(loss, size):
    params = {"eps": 0.5 * size} if loss is ck.extended_loss else {}
    lam = 1 / size if loss is ck.absolute else 1.0
    problem = build_model(X, size * Y, loss, ck.RBF(1.0), lam, **params).problem
    optimal = solve_to_optimality(problem)
    assert ck.certify(problem, c=optimal.c).ok
    assert not ck.certify(problem, c=0.99 * optimal.c).ok
    assert not ck.certify(problem, c=0 * optimal.c, b=0, P=0 * optimal.P).ok


@pytest.mark.parametrize("factor", [1e-9, 1e9])
@pytest.mark.parametrize(
    "name",
    ["linear_program", "lasso", "second_order_cone", "maximum_entropy", "multiclass_logistic"],
)
def test_verdict_is_invariant_to_general_objective_scale(name, factor):
    unscaled = BANK[name]()
    optimal = solve_to_optimality(unscaled, (None, None))
    problem = cp.Problem(
        type(unscaled.objective)(factor * (unscaled.objective.expr + 100)), unscaled.constraints
    )
    assert solve_to_optimality(problem, (None, None)).value == approx(
        factor * (optimal.value + 100), rel=1e-8, abs=0
    )
    assert ck.certify(problem, values=optimal.values).ok
    assert not ck.certify(
        problem, values={x: 0.99 * value for x, value in optimal.values.items()}
    ).ok


def test_unattained_infimum_is_not_certified():
    model = build_model(X, np.ones(40), ck.logistic)
    assert not ck.certify(model.problem, c=np.zeros(40), b=800.0, P=np.zeros(40)).ok
    x = cp.Variable()
    assert not ck.certify(cp.Problem(cp.Minimize(cp.exp(x))), values={x: -60.0}).ok


def test_low_rank_solution_is_not_certified_for_the_exact_kernel():
    exact, low_rank = (
        build_model(ck.Gram(X, ck.RBF(0.5), rank=rank), LABELS) for rank in (None, 8)
    )
    solution = solve_to_optimality(low_rank.problem)
    assert "rank-8 approximation" in str(solution.certificate)
    assert not ck.certify(exact.problem, P=solution.P).ok


def test_cross_check_refutes_wrong_candidates(svm):
    problem, optimal = svm
    candidates = {
        "right": optimal,
        "flipped": {"P": -optimal.P},
        "shifted": {"c": optimal.c, "b": optimal.b + 0.1},
    }
    report = ck.cross_check(problem, ["CLARABEL", "NATIVE"], candidates)
    assert [row.status for row in report.rows] == ["certified"] * 4 + ["refuted"] * 2
    assert (
        not report.ok
        and "flipped and shifted are wrong" in str(report)
        and "-P would pass" in str(report)
    )
    assert len(str(report.samples(5)).splitlines()) == 6


@needs_ecos
def test_all_solvers_report_the_same_value_and_multipliers(svm):
    report = ck.cross_check(svm[0])
    assert report.ok and len(report.rows) == 5
    for row in report.rows:
        assert (row.value, row.P) == (approx(svm[1].value, rel=1e-6), approx(svm[1].P, abs=1e-3))


def test_solver_at_a_loose_tolerance_is_refuted(svm):
    report = ck.cross_check(svm[0], ["CLARABEL", ("SCS", {"eps_abs": 0.1, "eps_rel": 0.1})])
    assert not report.ok and {row.solver for row in report.rows if row.status == "refuted"} == {
        "SCS"
    }


def test_cross_check_accepts_non_unique_multipliers():
    problem = build_model([-1, 1, 1], [-1, 1, 1], kernel=ck.Linear()).problem
    report = ck.cross_check(problem, ["CLARABEL"], {"mine": {"P": [0.5, -0.5, 0]}})
    assert report.ok and "only because they are not unique" in str(report)


def test_wrong_multipliers_fail_where_the_objective_is_constant():
    x = cp.Variable()
    lower_bound = x >= 1
    problem = cp.Problem(cp.Minimize(0), [lower_bound])
    assert ck.certify(problem, values={x: 2.0, lower_bound: 0.0}).ok
    assert not ck.certify(problem, values={x: 2.0, lower_bound: 5.0}).ok
