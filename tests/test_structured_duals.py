"""Printed duals keep the model's structure and symbols, are true, and compile."""

import pickle
import re
import shutil
import subprocess

import cvxpy as cp
import numpy as np
import pytest
from models import build_model, make_sine_dataset
from printed_formulas import TextEvaluator, check_printed_dual, solve_formulas, split_sections

import cvxkernel as ck

ROW_COUNT = 12
X, Y, LABELS = make_sine_dataset(ROW_COUNT)
ONE_HOT = np.eye(3)[np.arange(ROW_COUNT) % 3]
TARGETS, WEIGHTS = np.c_[Y, -Y, Y + X[:, 0]], 1.0 + np.arange(ROW_COUNT) % 4
K, OTHER_K = ck.Gram(X, ck.RBF(0.5)), ck.Gram(X, ck.RBF(2.0))
c, d, C = cp.Variable(ROW_COUNT), cp.Variable(ROW_COUNT), cp.Variable((ROW_COUNT, 3))
f, F = K @ c + cp.Variable(), K @ C + cp.Variable((1, 3))
slack, t = cp.Variable(ROW_COUNT, name="xi"), cp.Variable(3, name="w")
PENALTY, MATRIX_PENALTY = ck.kernel_quad(c, K) / 2, ck.kernel_quad(C, K) / 4
HINGE, DIFFERENCES = ck.hinge(f, LABELS), np.diff(np.eye(ROW_COUNT), axis=0)
cost, width = (
    cp.Parameter(pos=True, name="C", value=3.0),
    cp.Parameter(name="width", value=0.2, nonneg=True),
)


@ck.loss
def scaled_square(z, y, *, a=0.3):
    return a * cp.square(z - y)


@ck.loss
def linex(z, y, *, a=0.7):
    return cp.exp(a * (z - y)) - a * (z - y) - 1


@ck.loss(targets="labels")
def smoothed_hinge(z, y, *, h=0.5):
    return cp.huber(cp.pos(1 - cp.multiply(y, z)), h) / (2 * h)


@ck.loss
def branching(z, y, *, a=2.0):
    return cp.abs(z - np.where(y > 0, y, a * y)) if a > 1 else cp.square(z)


@ck.loss
def berhu(z, y, *, M=0.1):
    return cp.abs(z - y) + cp.square(cp.pos(cp.abs(z - y) - M)) / (2 * M)


@ck.loss
def squared_pinball(z, y, *, tau=0.3):
    return cp.square(cp.maximum(tau * (y - z), (tau - 1) * (y - z), 0))


@ck.loss
def power_error(z, y, *, r=1.5):
    return cp.power(cp.abs(z - y), r) / r


@ck.loss
def log_scaled(z, y, *, base=3.0, k=0.5):
    return cp.abs(z - y) / np.log(base) + np.sqrt(k) * cp.pos(z - y)


S, W = cp.Variable((2, 2), PSD=True, name="S"), cp.Variable((2, 2), name="W")
SYMMETRIC, SKEWED = cp.Variable((2, 2), symmetric=True, name="Z"), np.array([[2.0, 1], [-0.5, 1]])


def minimize(objective, *constraints):
    return cp.Problem(cp.Minimize(objective), list(constraints))


def build_loss_model(loss, y=Y, **params):
    return minimize(WEIGHTS @ loss(f, y, **params) + PENALTY)


# Each builder, with a line of its dual.
MODELS = {
    "multinomial": (
        lambda: minimize(
            cp.sum(cp.log_sum_exp(F, axis=1)) - cp.sum(cp.multiply(ONE_HOT, F)) + MATRIX_PENALTY
        ),
        "-sum_ik (P_ik + Y_ik) log (P_ik + Y_ik) - 1/(2 lam) tr(P'KP)",
    ),
    "row maximum": (
        lambda: minimize(
            cp.sum(cp.max(F + 1 - ONE_HOT, axis=1) - cp.sum(cp.multiply(ONE_HOT, F), axis=1))
            + MATRIX_PENALTY
        ),
        "sum_k (P_ik + Y_ik) = 1",
    ),
    "row-wise loss": (
        lambda: minimize(cost * cp.sum(ck.crammer_singer(F, ONE_HOT)) + MATRIX_PENALTY),
        "sum_k (P_ik + C Y_ik) = C",
    ),
    "weighted rows": (
        lambda: minimize(WEIGHTS @ ck.multinomial(F, ONE_HOT) + MATRIX_PENALTY),
        "sum_k (P_ik + Y_ik w_i) = w_i",
    ),
    "quantiles": (
        lambda: minimize(
            sum(cp.sum(ck.pinball(F[:, k], Y, tau=(k + 1) / 4)) for k in range(3)) + MATRIX_PENALTY,
            F[:, :-1] <= F[:, 1:],
        ),
        "-tau2 <= p2_i <= 1 - tau2",
    ),
    "coupled outputs": (
        lambda: minimize(cp.sum(ck.huber(F @ np.triu(np.ones((3, 3))), TARGETS)) + MATRIX_PENALTY),
        "P = p A1'",
    ),
    "row norms": (
        lambda: minimize(WEIGHTS @ cp.pos(cp.norm(F - TARGETS, axis=1) - width) + MATRIX_PENALTY),
        "width ||P_i:||_2",
    ),
    "two kernels": (
        lambda: minimize(
            cp.sum(ck.hinge(f + OTHER_K @ d, LABELS)) + PENALTY + ck.kernel_quad(d, OTHER_K)
        ),
        "- 1/(2 lam1) P'K1 P - 1/(2 lam2) P'K2 P",
    ),
    "sum of norms": (
        lambda: minimize(
            cp.sum(ck.hinge(f + OTHER_K @ d, LABELS))
            + cp.square(ck.kernel_norm(c, K) + ck.kernel_norm(d, OTHER_K))
        ),
        "0.25 max(||P||_K1, ||P||_K2)^2",
    ),
    "largest losses": (
        lambda: minimize(cp.sum_largest(HINGE, 9) + PENALTY),
        "-q_i <= y_i P_i <= 0",
    ),
    "equality": (
        lambda: minimize(cp.sum_squares(slack) + PENALTY, f + slack == Y),
        "0.25 P_i^2",
    ),
    "slack": (
        lambda: minimize(
            cost * cp.sum(slack) + PENALTY, cp.multiply(LABELS, f) >= 1 - slack, slack >= 0
        ),
        "-C <= y_i P_i <= 0",
    ),
    "norm ball": (lambda: minimize(cp.sum(ck.logistic(f, LABELS)), PENALTY <= 2), "1/(2 mu) P'KP"),
    "graph": (
        lambda: minimize(
            cp.sum(ck.hinge(f[:8], LABELS[:8]))
            + PENALTY
            + cp.quad_form(f, cp.psd_wrap(DIFFERENCES.T @ DIFFERENCES))
        ),
        "A1 is the 12 x 12 matrix in f'A1 f",
    ),
    "dual as primal": (
        lambda: cp.Problem(
            cp.Maximize(cp.sum(slack) - ck.kernel_quad(cp.multiply(LABELS, slack), K)),
            [slack >= 0, slack <= cost, LABELS @ slack == 0],
        ),
        "minimize    sum_i C (1 - ",
    ),
    "monotone": (
        lambda: minimize(
            cp.sum(ck.squared(f[:6], Y[:6])) + PENALTY,
            cp.diff(f[5:], 2) >= width,
            cp.abs(cp.sum(f)) <= 1,
        ),
        "E2 x = diff(diff(x[5:]))",
    ),
    "sparse": (lambda: minimize(cost * cp.sum(HINGE) + cp.norm1(c)), "-1 <= (KP)_i <= 1"),
    "risk sets": (
        lambda: minimize(
            sum(cp.log_sum_exp((K @ c)[k:]) - (K @ c)[k] for k in (0, 3, 7)) + PENALTY
        ),
        "sum_i q3_i = 1",
    ),
    "NumPy kernel": (
        lambda: minimize(
            cost * cp.sum(cp.abs(K.matrix @ c + X @ t - Y))
            + width * cp.quad_form(c, cp.psd_wrap(K.matrix))
        ),
        "1/(4 width) P'KP",
    ),
    "no kernel": (
        lambda: cp.Problem(
            cp.Maximize(cp.sum(cp.log(t)) + cp.min(t) + cp.sum(cp.entr(t))),
            [cp.norm_inf(X @ t) <= 1],
        ),
        "A1'",
    ),
    "parameter": (lambda: minimize(cp.sum(scaled_square(f, Y)) + PENALTY), "y_i P_i + P_i^2/(4 a)"),
    "zero weights": (
        lambda: minimize((WEIGHTS - 1) @ ck.absolute(f, Y) + PENALTY),
        "-w_i <= P_i <= w_i",
    ),
    "outer product": (
        lambda: minimize(cp.sum_squares(C - TARGETS) + cp.norm1(Y @ C) + cp.pnorm(C.T @ Y, 3)),
        "[:, None]",
    ),
    "nonnegative coefficients": (
        lambda: minimize(cp.sum(HINGE) + PENALTY, c >= 0),
        "u'Ku",
    ),
    "graphical lasso": (
        lambda: minimize(cp.trace(SKEWED @ S) - cost * cp.log_det(S) + width * cp.sum(cp.abs(S))),
        "C logdet(",
    ),
    "semidefinite": (
        lambda: minimize(cp.trace(S) + cp.sum_squares(W), S[0, 1] == 1, cp.sum(W) == 6, W >> S),
        ">> 0",
    ),
    "eigenvalue": (
        lambda: minimize(cp.lambda_max(SYMMETRIC) + cp.sum_squares(SYMMETRIC - SKEWED)),
        "1 + trace(sym(q)) = 0",
    ),
    "nuclear norm": (
        lambda: minimize(cp.sum_squares(F - TARGETS) + width * cp.normNuc(C) + MATRIX_PENALTY),
        "sigma_max(KP + Ku) <= width",
    ),
    "spectral norm": (lambda: minimize(cp.sum_squares(W - SKEWED) + cp.sigma_max(W)), "||_* <= 1"),
    "second-order cones": (
        lambda: minimize(
            cp.sum(slack) + t[0] + cp.sum_squares(t) + MATRIX_PENALTY,
            cp.SOC(slack, F - TARGETS, axis=1),
            cp.SOC(t[0], t[1:] - 1),
        ),
        "||P_i:||_2 <= 1",
    ),
    "stacked norms": (
        lambda: minimize(
            cp.sum(ck.hinge(f + OTHER_K @ d, LABELS))
            + cp.square(cp.sum(cp.hstack([ck.kernel_norm(c, K), ck.kernel_norm(d, OTHER_K)])))
        ),
        "0.25 max(||P||_K1, ||P||_K2)^2",
    ),
    "two pieces": (lambda: build_loss_model(berhu), "(|P_i|/w_i - 1)_+^2"),
    "nested atoms": (lambda: build_loss_model(smoothed_hinge, LABELS), "y_i P_i + h P_i^2/(2 w_i)"),
    "linex": (lambda: build_loss_model(linex), "a = 0.7"),
    "branching": (lambda: build_loss_model(branching), "P_i <= w_i"),
    "Parameter in a loss": (lambda: build_loss_model(ck.huber, delta=width), "P_i <= width w_i"),
}
LOSSES = {
    "generalized_hinge": {"y": LABELS, "u": 1.5},
    "exponential": {"y": LABELS},
    "dwd": {"y": LABELS},
    "epsilon_insensitive": {"eps": WEIGHTS / 10},
    "extended_loss": {},
    "generalized_insensitive": {"kappa": cp.square},
    "svr_loss": {"beta": cp.exp},
    "absolute": {},
    "expectile": {"tau": 0.2},
    "poisson": {"y": WEIGHTS},
    "interval": {"y": np.c_[Y - 0.1, Y + 0.2]},
}


@pytest.mark.parametrize("name", MODELS)
def test_printed_dual_is_true_and_keeps_its_structure(name):
    build_problem, line = MODELS[name]
    problem = build_problem()
    dual = ck.dual(problem)
    assert line in str(dual)
    assert not re.search(r"var\d|param\d|e-1\d", f"{dual}{dual.optimality_conditions}")
    check_printed_dual(dual, ck.solve(problem, tol=1e-9))


@pytest.mark.parametrize("name", [name for name in LOSSES if name != "dwd"])
def test_printed_conditions_of_a_loss_are_true(name):
    problem = build_loss_model(getattr(ck, name), **LOSSES[name])
    check_printed_dual(ck.dual(problem), ck.solve(problem, tol=1e-10))


@pytest.mark.parametrize(
    ("loss", "params", "lines"),
    [
        (ck.hinge, {}, ["(1 - y_i (Kc)_i)_+ + y_i P_i = P_i (Kc)_i", "-1 <= y_i P_i <= 0"]),
        (ck.extended_loss, {}, ["y_i P_i + eps |P_i| = P_i (Kc)_i", "|y_i - (Kc)_i| <= eps"]),
        (
            ck.epsilon_insensitive,
            {},
            ["(|y_i - (Kc)_i| - eps)_+ + y_i P_i + eps |P_i| = P_i (Kc)_i", "-1 <= P_i <= 1"],
        ),
    ],
)
def test_conditions_are_those_of_the_paper(loss, params, lines):
    model = build_model(X, LABELS if loss is ck.hinge else Y, loss, bias=0, **params)
    text = str(ck.dual(model.problem).optimality_conditions)
    for line in [*lines, "(iii)  K(lam c + P) = 0"]:
        assert line in text


def test_loss_of_several_atoms_prints_in_closed_form():
    @ck.loss
    def log_cosh(z, y, *, a=1.5):
        return cp.log_sum_exp(cp.vstack([a * (z - y), a * (y - z)]), axis=0)

    problem = minimize(cost * cp.sum(log_cosh(f, Y)) + PENALTY)
    solution, sections = ck.solve(problem), split_sections(str(ck.dual(problem)))
    values = {"P": solution.P, "K": K.matrix, "y": Y, "a": 1.5, "C": 3.0, "lam": 1.0}
    objective = TextEvaluator(" ".join(sections["maximize"]), values).read_sum()
    assert objective == pytest.approx(solution.value, rel=1e-6)
    bound = sections["subject to"][0]
    for magnitude, is_feasible in ((4.49, True), (4.51, False)):
        evaluator = TextEvaluator(bound, values | {"P": magnitude * LABELS})
        assert (evaluator.measure_violation() <= 0) == is_feasible


@pytest.mark.parametrize(
    ("loss", "y", "changed"),
    [
        (ck.epsilon_insensitive, Y, {"eps": 0.02}),
        (ck.expectile, Y, {"tau": 0.15}),
        (ck.generalized_hinge, LABELS, {"u": 1.4}),
        (ck.hinge.smooth(0.3), LABELS, {"mu": 0.9}),
        (ck.extended_loss.smooth(0.3), Y, {"mu": 0.9, "eps": 0.02}),
        (ck.generalized_hinge.smooth(0.3), LABELS, {"mu": 0.9, "u": 3.0}),
        (berhu, Y, {"M": 0.03}),
        (squared_pinball, Y, {"tau": 0.8}),
        (power_error, Y, {"r": 2.5}),
        (log_scaled, Y, {"base": 7.0, "k": 2.0}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_printed_dual_holds_for_other_values_of_the_parameters(loss, y, changed):
    dual = ck.dual(minimize(cost * cp.sum(loss(f, y)) + PENALTY))
    formatter = dual._get_formatter()
    symbols = {name: x for x, name in formatter._make_sheet(False).printer.names.items()}
    for name, value in changed.items():
        assert f" {name} = {loss.params[name]:g}\n" in str(dual)
        symbols[name].value = np.array(value)
    expected = ck.solve(minimize(cost * cp.sum(loss(f, y, **changed)) + PENALTY)).value
    assert -solve_formulas(formatter.system)[0] == pytest.approx(expected, rel=1e-6)


def test_log_det_in_a_constraint_prints_its_perspective():
    problem = minimize(cp.sum_squares(W - SKEWED), cp.log_det(W) >= 2)
    solution, sections = ck.solve(problem), split_sections(str(ck.dual(problem)))
    mu = float(problem.constraints[0].dual_value)
    values = {"q": 2 * (solution.values[W] - SKEWED), "A1": SKEWED, "mu": mu}
    objective = TextEvaluator(" ".join(sections["maximize"]), values).read_sum()
    assert objective == pytest.approx(solution.value, rel=1e-6)
    assert sections["subject to"] == ["mu >= 0", "q >> 0"]


def test_conditions_of_a_smoothed_loss_omit_the_domain_of_the_original():
    conditions = ck.dual(build_loss_model(ck.extended_loss.smooth(0.3))).optimality_conditions
    assert "smooth_extended_loss((Kc)_i + b)" in str(conditions) and "<=" not in str(conditions)


def test_wide_latex_is_broken_outside_brackets():
    latex = ck.dual(MODELS["stacked norms"][0]()).optimality_conditions.latex()
    rows = latex.split(r" \\ & \quad {}")
    assert len(rows) > 1 and all(row.count(r"\left") == row.count(r"\right") for row in rows)


def test_legend_follows_a_parameter():
    lam = cp.Parameter(pos=True, name="lam", value=0.5)
    dual = ck.dual(build_model(X, LABELS, lam=lam).problem)
    assert "lam = 0.5" in str(dual)
    lam.value = 4.0
    assert "1/(2 lam) P'KP" in str(dual) and "lam = 4" in str(dual)
    assert "lam = 4" in str(ck.dual(pickle.loads(pickle.dumps(dual.primal))))
    assert "eps" in ck.dual(build_loss_model(ck.epsilon_insensitive)).latex()


def test_problem_without_a_symbolic_rule_prints_its_numerical_dual():
    dual = ck.dual(minimize(cp.sum(HINGE) + PENALTY - cp.geo_mean(t), cp.ExpCone(t[0], t[1], 2)))
    for text in map(str, (dual, dual.optimality_conditions)):
        assert "in ExpCone" in text and "belongs to the cone form of GeoMean" in text
        assert "belongs to hinge(K @ c1 + x1, y)" in text
        assert "12 x 12 transposed Jacobian of p1's argument in F'c1" in text
        assert "argument in w" in text and not re.search(r"var\d|e-1\d", text)


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="pdflatex is not installed")
def test_latex_compiles(tmp_path):
    x, S = cp.Variable(name=r"<a|b>$\input{x}_%^~#&λ"), cp.Variable((2, 2), PSD=True, name="S_1")
    problems = [build_problem() for build_problem, _ in MODELS.values()]
    problems += [build_loss_model(getattr(ck, name), **params) for name, params in LOSSES.items()]
    problems += [minimize(cp.abs(x - 1), x <= 0), minimize(cp.trace(S) + x, S[0, 1] <= x)]
    problems += [minimize(-cp.geo_mean(t), cp.ExpCone(t[0], x, 2))]
    duals = list(map(ck.dual, problems))
    body = "\n".join(rf"\[{k.latex()}\] \[{k.optimality_conditions.latex()}\]" for k in duals)
    source = (
        rf"\documentclass{{article}}\usepackage{{amsmath}}\begin{{document}}{body}\end{{document}}"
    )
    (tmp_path / "duals.tex").write_text(source)
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "-draftmode", "duals.tex"]
    result = subprocess.run(
        command, cwd=tmp_path, input="", capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 0, result.stdout[-1000:]
