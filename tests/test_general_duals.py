"""The dual of any DCP problem, and the conjugate of any convex expression."""

import cvxpy as cp
import numpy as np
import pytest
from cvxpy.reductions.dcp2cone.canonicalizers import CANON_METHODS
from cvxpy.transforms.partial_optimize import partial_optimize
from models import compute_reference_optimum, solve_to_optimality
from problem_bank import BANK, A, S, X, b, costs
from pytest import approx

import cvxkernel as ck
from cvxkernel import _cvxpy
from cvxkernel._arrays import to_dense

TIGHT_OPTIONS = {
    "solver": cp.CLARABEL,
    "tol_gap_abs": 1e-10,
    "tol_gap_rel": 1e-10,
    "tol_feas": 1e-10,
}
pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")


def flatten_parts(parts):
    return np.concatenate(
        [np.ravel(part) for part in (parts if isinstance(parts, list) else [parts])]
    )


@pytest.mark.parametrize("name", BANK)
def test_the_dual_matches_the_primal(name):
    problem = BANK[name]()
    value, dual = problem.solve(**TIGHT_OPTIONS), ck.dual(problem)
    point = {x: x.value.copy() for x in problem.variables()}
    duals = {k: flatten_parts(k.dual_value) for k in problem.constraints}
    assert dual.solve(**TIGHT_OPTIONS) == approx(value, rel=1e-6)
    for constraint, expected in duals.items():
        actual = dual.multipliers[constraint]
        actual = [part.value for part in actual] if isinstance(actual, list) else actual.value
        assert flatten_parts(actual) == approx(expected, abs=2e-4)
    dual.recover()
    for x, expected in point.items():
        assert to_dense(x.value) == approx(to_dense(expected), abs=2e-3)
    assert str(dual).startswith(("maximize", "minimize")) and dual.latex().startswith("\\begin")


@pytest.mark.parametrize("name", BANK)
def test_certify_solve_cross_check_and_regularity_agree(name):
    problem = BANK[name]()
    value = problem.solve(**TIGHT_OPTIONS)
    assert ck.certify(problem).ok
    assert not ck.certify(
        problem, values={x: 0.9 * to_dense(x.value) + 0.02 for x in problem.variables()}
    ).ok
    for form in (None, "primal", "dual"):
        assert solve_to_optimality(problem, (None, form)).value == approx(value, rel=1e-6)
    report = ck.cross_check(problem)
    assert report.ok, report
    assert ck.regularity(problem).verdict == "strict"


v, V, P = (cp.Variable(3), cp.Variable((3, 3)), cp.Variable((3, 3), symmetric=True))
inner, positive = cp.Variable(3), cp.Variable(3, nonneg=True)
ATOM_ARGUMENTS = {
    "xexp": (positive,), "neg": (v - 2,),
    "perspective": (cp.sum_squares(v), cp.Variable(nonneg=True)),
    "quantum_cond_entr": (cp.Variable((2, 2), symmetric=True), (2, 1)),
    "cummax": (v,), "cvar": (v, 0.5), "dotsort": (v, np.array([1.0, 2])), "huber": (v, 0.5),
    "kl_div": (v, v[::-1] + 1), "rel_entr": (v, v[::-1] + 1), "maximum": (v, 1 - v),
    "minimum": (v, 1 - v), "lambda_max": (P,), "lambda_min": (P,), "lambda_sum_largest": (P, 2),
    "lambda_sum_smallest": (P, 2), "log_det": (P,), "matrix_frac": (v, P), "mixed_norm": (V, 2, 1),
    "normNuc": (V,), "sigma_max": (V,), "pnorm": (v, 0.5), "power": (v, -1.5),
    "quad_form": (v, np.ones((3, 3))), "quad_over_lin": (v[:2], v[2]), "scalene": (v, 2, 3),
    "sum_largest": (v, 2), "sum_smallest": (v, 2), "tr_inv": (P,), "von_neumann_entr": (P,),
    "quantum_rel_entr": (P, np.eye(3)), "norm": (v, 1.5),
}  # fmt: skip


def build_nonlinear_atoms():
    """Each public function of cvxpy's atoms that gives a convex or concave expression."""
    atoms = {}
    for name in sorted(set(vars(cp.atoms)) & set(vars(cp))):
        try:
            atom = getattr(cp, name)(*ATOM_ARGUMENTS.get(name, (v,)))
        except (TypeError, ValueError, IndexError):  # the next test detects a skipped atom
            continue
        if isinstance(atom, cp.Expression) and atom.is_dcp() and not atom.is_affine():
            atoms[name] = atom
    return atoms


ATOMS = build_nonlinear_atoms() | {
    "exact geo_mean": cp.geo_mean(v, [1, 2, np.pi], approx=False),
    "exact pnorm": cp.pnorm(v, np.pi, approx=False),
    "exact power": cp.power(v, np.pi, approx=False),
    "indicator": cp.transforms.indicator([v <= 1.5]),
    "support function": cp.suppfunc(inner, [cp.norm(inner) <= 1, inner >= 0])(v),
    "Huber with a scale": cp.huber(v[:2], 0.5, v[2]),
}


def test_atom_table_covers_every_nonlinear_cvxpy_atom():
    covered_types = {type(node) for atom in ATOMS.values() for node in _cvxpy.iterate_nodes(atom)}
    cvxpy_atom_types = {kind for kind in CANON_METHODS if kind.__module__.startswith("cvxpy")}
    nonlinear = {kind for kind in cvxpy_atom_types if not issubclass(kind, _cvxpy.AffAtom)}
    assert all(
        kind.__module__.endswith(".logic") for kind in nonlinear - covered_types
    )  # on booleans


@pytest.mark.parametrize("name", ATOMS)
def test_strong_duality_holds_for_every_cvxpy_atom(name):
    atom = ATOMS[name]
    cost = cp.sum(atom if atom.is_convex() else -atom)
    cost += sum(
        cp.sum_squares(
            x - (S[: x.shape[0], : x.shape[0]] if x.ndim == 2 else np.arange(1, 1 + x.size))
        )
        for x in atom.variables()
    )
    problem = cp.Problem(cp.Minimize(cost))
    problem.solve(**TIGHT_OPTIONS)
    options = {"solver": cp.SCS, "eps": 1e-9} if name.startswith("quantum") else TIGHT_OPTIONS
    assert ck.dual(problem).solve(**options) == approx(problem.solution.opt_val, rel=1e-6)
    assert ck.solve(problem, tol=1e-6).status == "optimal"


def test_partial_optimize_matches_joint_minimization():
    cost = cp.norm(v - inner) + cp.norm1(inner) / 2
    partial = partial_optimize(cp.Problem(cp.Minimize(cost)), [inner])
    problem, expected = (
        cp.Problem(cp.Minimize(partial), [v >= 1]),
        compute_reference_optimum(cp.Minimize(cost), [v >= 1]),
    )
    assert [ck.dual(problem).solve(**TIGHT_OPTIONS), ck.solve(problem).value] == approx(
        [expected] * 2, rel=1e-6
    )


x = cp.Variable(5)


@pytest.mark.parametrize(
    ("objective", "constraints", "status"),
    [
        (cp.Minimize(cp.norm(x)), [x >= 1, cp.sum(x) <= 1], "infeasible"),
        (cp.Maximize(cp.sum(cp.log(x))), [x <= -1], "infeasible"),
        (cp.Minimize(x[0]), [cp.norm(x) <= 1, x[1] == 2], "infeasible"),
        (cp.Minimize(costs @ x), [x[0] >= 0], "unbounded"),
        (cp.Maximize(2 * x[0] - cp.norm(x)), [], "unbounded"),
    ],
)
def test_infeasible_and_unbounded_statuses_are_reported(objective, constraints, status):
    problem = cp.Problem(objective, constraints)
    value, dual = problem.solve(solver=cp.CLARABEL), ck.dual(problem)
    assert dual.solve(solver=cp.CLARABEL) == value
    with pytest.raises(ck.CvxKernelError, match="nothing to recover"):
        dual.recover()
    for form in ("primal", "dual"):
        solution = ck.solve(problem, form=form)
        assert (solution.status, solution.value, x.value) == (status, value, None)
    assert ck.cross_check(problem).ok
    assert (ck.regularity(problem).verdict == "infeasible") == (status == "infeasible")


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (cp.Problem(cp.Minimize(cp.abs(cp.Variable(integer=True) - 0.5))), "integer"),
        (cp.Problem(cp.Minimize(cp.abs(cp.Variable(complex=True)))), "complex"),
        (cp.Problem(cp.Minimize(cp.sum(cp.sqrt(x)))), "not convex"),
        (cp.Problem(cp.Minimize(x[0] * x[1])), "DCP"),
        (cp.Problem(cp.Minimize(0), [cp.norm(x) >= 1]), "DCP"),
    ],
)
@pytest.mark.parametrize("function", [ck.dual, ck.solve, ck.cross_check, ck.regularity])
def test_non_dcp_problem_is_refused(problem, message, function):
    with pytest.raises(ck.CvxKernelError, match=message):
        function(problem)


@pytest.mark.parametrize(
    "f",
    [
        cp.sum(cp.exp(2 * x - 1)) + cp.norm1(x),
        cp.sum_squares(A @ x - b) + 3,
        cp.norm(x) + cp.quad_form(x, S),
        cp.log_sum_exp(A @ x) + cp.sum(cp.huber(x)),
        cp.maximum(cp.norm(x) ** 2, cp.max(x) + 1),
        cp.power(x + 1, 3),
    ],
    ids=range(6),
)
def test_conjugate_matches_its_defining_supremum(f):
    slope, p = 0.4 * np.abs(costs), cp.Variable(5)
    expected = compute_reference_optimum(cp.Maximize(slope @ x - cp.sum(f)))
    conjugate = ck.conjugate(f, x, p)
    assert conjugate.is_convex()
    assert ck.conjugate(f, x, slope).value == approx(expected, rel=1e-6, abs=1e-7)
    assert compute_reference_optimum(cp.Minimize(conjugate), [p == slope]) == approx(
        expected, rel=1e-6, abs=1e-7
    )


def test_a_conjugate_is_infinite_outside_its_domain():
    singular = cp.quad_form(x, np.ones((5, 5))) / 2
    assert ck.conjugate(singular, x, np.full(5, 2.0)).value == approx(2)
    for f in (singular, cp.norm(x), cp.norm1(x), cp.max(x)):
        assert ck.conjugate(f, x, np.arange(5.0)).value == np.inf


def test_biconjugate_equals_the_function():
    p, f = cp.Variable(5), cp.logistic(x) + cp.abs(x - 1)
    biconjugate = ck.conjugate(ck.conjugate(f, x, p), p, costs)
    assert biconjugate.value == approx(np.sum(np.logaddexp(0, costs) + np.abs(costs - 1)), rel=1e-6)


@pytest.mark.parametrize("name", ["additive_model", "multiple_kernel_learning"])
def test_prediction_sums_several_kernels(name):
    problem = BANK[name]()
    solution = solve_to_optimality(problem, (None, None))
    first, second = solution.c.values()
    kernels = [np.exp(-2 * np.abs(A[:, [k]] + 0.1 - A[:, k])) for k in (0, 1)]
    assert solution.predict(A + 0.1) == approx(
        kernels[0] @ first + kernels[1] @ second + solution.b
    )


def test_prediction_with_a_coefficient_matrix():
    solution = solve_to_optimality(BANK["multiclass_logistic"](), (None, None))
    assert solution.predict(X + 0.1) == approx(ck.RBF(2.0)(X + 0.1, X) @ solution.c)


def test_a_part_that_is_unknown_at_new_points_is_refused():
    with pytest.raises(ck.CvxKernelError, match="unknown at new points"):
        solve_to_optimality(BANK["semi_parametric"]()).predict([0.5])
