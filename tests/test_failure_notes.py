"""A failed certificate names the broken condition, and no other."""

import subprocess
import sys

import cvxpy as cp
import numpy as np
import scipy.sparse
from models import build_model, make_sine_dataset, solve_to_optimality

import cvxkernel as ck
from cvxkernel.formatting.problem import try_derive_system
from cvxkernel.formatting.structured.violations import list_violations
from cvxkernel.parsing.parser import parse_problem

X, Y, LABELS = make_sine_dataset(12)


def list_violation_notes(certificate):
    assert not certificate.ok
    return [note for note in certificate.notes if " is violated" in note]


def test_unbalanced_multipliers():
    problem = build_model(X, Y, ck.squared).problem
    P = solve_to_optimality(problem).P + 0.01
    assert list_violation_notes(ck.certify(problem, P=P)) == ["sum(P) = 0 is violated by 0.12."]


def test_multiplier_outside_its_bounds():
    problem = build_model(X, LABELS, bias=0).problem
    P = solve_to_optimality(problem).P.copy()
    P[3] = 0.2 * LABELS[3]
    expected = ["y_i P_i <= 0 is violated by 0.2 at index 3."]
    assert list_violation_notes(ck.certify(problem, P=P)) == expected


def test_wrong_bias_breaks_the_equality_of_the_loss():
    problem = build_model(X, Y, ck.squared).problem
    solution = solve_to_optimality(problem)
    (note,) = list_violation_notes(ck.certify(problem, solution.c, solution.b + 1, solution.P))
    assert note.startswith("0.5 ((Kc)_i + b - y_i)^2 + y_i P_i + 0.5 P_i^2 = P_i ((Kc)_i + b)")
    assert "violated by 0.5 " in note


def test_rows_of_a_matrix_of_multipliers():
    K, c, one_hot = ck.Gram(X, ck.RBF(0.5)), cp.Variable((12, 3)), np.eye(3)[np.arange(12) % 3]
    problem = cp.Problem(cp.Minimize(cp.sum(ck.multinomial(K @ c, one_hot)) + ck.kernel_quad(c, K)))
    P = ck.solve(problem).P.copy()
    P[5, 1] += 0.1
    expected = ["sum_k (P_ik + Y_ik) = 1 is violated by 0.1 at index 5."]
    assert list_violation_notes(ck.certify(problem, P=P)) == expected


def test_violated_constraints():
    x = cp.Variable(3, name="x")
    objective, values = cp.Minimize(cp.sum_squares(x)), {x: [0.5, 1.0, -0.5]}
    problem = cp.Problem(objective, [cp.sum(x) == 1, x >= 0])
    expected = ["x_i >= 0 is violated by 0.5 at index 2."]
    assert list_violation_notes(ck.certify(problem, values=values)) == expected
    problem = cp.Problem(objective, [cp.sum(x) == 1, cp.SOC(x[0], x[1:])])
    expected = ["x[0] >= ||x[1:]||_2 is violated by 0.62."]
    assert list_violation_notes(ck.certify(problem, values=values)) == expected
    t, S = cp.Variable(), cp.Variable((2, 2), name="S")
    problem = cp.Problem(objective, [cp.ExpCone(x[0], 1, t)])
    expected = ["ExpCone(x[0], 1.0, x1) is violated."]
    assert list_violation_notes(ck.certify(problem, values=values | {t: 0.0})) == expected
    problem = cp.Problem(cp.Minimize(cp.sum_squares(S)), [S >> np.eye(2)])
    expected = ["sym(S) >> I is violated by 0.5."]
    assert list_violation_notes(ck.certify(problem, values={S: np.diag([0.5, 1])})) == expected


def test_wrong_coefficients_break_stationarity():
    K, c = ck.Gram(X, ck.RBF(0.5)), cp.Variable(12)
    problem = cp.Problem(cp.Minimize(cp.sum(ck.squared(K @ c, Y)) + ck.kernel_quad(c, K) / 2))
    # P = z - y meets each Fenchel-Young equality at c = 0, and K(lam c + P) is -Ky.
    (note,) = list_violation_notes(ck.certify(problem, c=np.zeros(12), P=-Y))
    residuals = np.abs(K.matrix @ Y)
    amount, index = residuals.max(), residuals.argmax()
    assert note == f"K(lam c + P) = 0 is violated by {amount:.2g} at index {index}."


def test_inaccurate_solution_names_the_broken_condition():
    problem = build_model(X, LABELS).problem
    solution = ck.solve(problem, "SCS", "primal", eps_abs=1e-2, eps_rel=1e-2)
    assert solution.status == "optimal_inaccurate"
    notes = list_violation_notes(solution.certificate)
    assert notes[0].startswith("(1 - y_i ((Kc)_i + b))_+ + y_i P_i = P_i ((Kc)_i + b) is violated")
    assert all(solution.reason.count(note) == 1 for note in notes)
    assert "These conditions exceed tol: Fenchel-Young" in solution.reason


def test_rows_of_a_cross_check_name_the_broken_condition():
    problem = build_model(X, Y, ck.squared).problem
    candidates = {"shifted": {"P": solve_to_optimality(problem).P + 0.01}}
    *certified, shifted = ck.cross_check(problem, ["CLARABEL"], candidates).rows
    assert [row.certificate.notes for row in certified] == [(), ()]
    assert "sum(P) = 0 is violated by 0.12." in shifted.reason
    solvers = [("SCS", {"eps_abs": 1e-2, "eps_rel": 1e-2})]
    for row in ck.cross_check(build_model(X, LABELS).problem, solvers).rows:
        assert list_violation_notes(row.certificate)[0] in row.reason


def test_sparse_matrix_of_a_condition_is_not_densified():
    size = 200_000
    x, identity = cp.Variable(size, name="x"), scipy.sparse.eye_array(size, format="csr")
    problem = cp.Problem(cp.Minimize(cp.sum_squares(x)), [identity @ x >= 1])
    system = try_derive_system(problem, parse_problem(problem))
    (violation,) = list_violations(system, {x: 1.0 - (np.arange(size) == 7)}, None)
    assert violation[1:] == ("(A1 x)_i >= 1", 1.0, (7,))


def test_certificates_that_pass_do_not_import_sympy():
    script = """
import sys, cvxpy as cp, cvxkernel as ck
K, c = ck.Gram([1.0, 3.0], ck.Linear()), cp.Variable(2)
problem = cp.Problem(cp.Minimize(cp.sum(ck.huber(K @ c, [-1, 1])) + ck.kernel_quad(c, K)))
assert ck.solve(problem).certificate and ck.certify(problem)
assert ck.cross_check(problem, ["CLARABEL"]).ok
assert "sympy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
