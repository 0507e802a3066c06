"""`Loss.derive_conjugate`, against brute force on NumPy definitions and known formulas."""

import math
import pickle
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import cvxpy as cp
import numpy as np
import pytest
import sympy as sp
from custom_losses import (
    CUSTOM_EXAMPLES,
    double_hinge,
    evaluate_huber,
    linex,
    restrict_domain,
    smoothed_hinge,
)
from loss_table import ALL_LOSSES, PAGE, TABLE, derive_builtin_formula, format_table
from pytest import approx

import cvxkernel as ck
from cvxkernel.losses.builtin import LOSSES
from cvxkernel.symbolic import derivation
from cvxkernel.symbolic.case import Row
from cvxkernel.symbolic.worker import call_with_deadline

BUILTIN_DEFINITIONS = {
    "hinge": lambda z, y: np.maximum(1 - y * z, 0),
    "generalized_hinge": lambda z, y, u: np.maximum(1 - y * z, 0) ** u,
    "logistic": lambda z, y: np.logaddexp(0, -y * z),
    "exponential": lambda z, y: np.exp(-y * z),
    "dwd": lambda z, y: np.where(y * z <= 0.5, 1 - y * z, 1 / (4 * y * z)),
    "epsilon_insensitive": lambda z, y, eps: np.maximum(abs(z - y) - eps, 0),
    "extended_loss": lambda z, y, eps: restrict_domain(abs(z - y) <= eps, 0),
    "generalized_insensitive": lambda z, y, eps: (
        2 * evaluate_huber(np.maximum(abs(z - y) - eps, 0), 1)
    ),
    "svr_loss": lambda z, y, eps: np.exp(abs(z - y) - eps),
    "squared": lambda z, y: (z - y) ** 2 / 2,
    "absolute": lambda z, y: abs(z - y),
    "huber": lambda z, y, delta: evaluate_huber(z - y, delta),
    "pinball": lambda z, y, tau: np.maximum(tau * (y - z), (tau - 1) * (y - z)),
    "expectile": lambda z, y, tau: np.where(z < y, tau, 1 - tau) * (z - y) ** 2,
    "poisson": lambda z, y: np.exp(z) - y * z,
    "interval": lambda z, y0, y1: abs(z - np.clip(z, y0, y1)),
}
EXAMPLES = {example.loss.name: example for example in CUSTOM_EXAMPLES}
PARAMETER_RANGES = {"u": (1.5, 4), "tau": (0.1, 0.9)}


@cache
def derive_custom_formula(name):
    return EXAMPLES[name].loss.derive_conjugate(timeout=120)


def evaluate_formula(formula, **values):
    return float(formula.expression.subs(values, simultaneous=True))


@np.errstate(all="ignore")
def maximize_on_grids(definition, p, values):
    """sup of p z - v(z): on a grid that reaches 1e8, and then on ever finer ones."""
    grid = values.get("y", 0) + np.sinh(np.linspace(-19, 19, 2001))
    for level in range(5):
        objective = np.nan_to_num(p * grid - definition(grid, **values), nan=-np.inf)
        index = objective.argmax()
        if level == 0 and index in (0, grid.size - 1):
            return np.inf
        grid = np.linspace(grid[max(index - 1, 0)], grid[min(index + 1, grid.size - 1)], 201)
    return objective.max()


def draw_values(loss, rng, index):
    names = [name for name in loss.parameter_names if name not in ("beta", "kappa")]
    values = {name: rng.uniform(*PARAMETER_RANGES.get(name, (0.2, 3))) for name in names}
    if loss.targets == "bounds":
        return values | dict(zip(["y0", "y1"], np.sort(rng.normal(size=2)), strict=True))
    sign = 1 if loss.targets == "counts" or loss.name == "gamma_deviance" else (-1) ** index
    return values | {"y": sign * (1 if loss.targets == "labels" else rng.uniform(0.3, 2))}


def check_against_brute_force(loss, formula, definition):
    rng, finite_count = np.random.default_rng(1), 0
    for index in range(3):
        values = draw_values(loss, rng, index)
        for p in np.array([-3.5, -1.3, -0.7, -0.1, 0.1, 0.7, 1.3, 3.5]) * rng.uniform(0.9, 1.1):
            expected = maximize_on_grids(definition, p, values)
            finite_count += np.isfinite(expected)
            assert evaluate_formula(formula, p=p, **values) == approx(expected, abs=1e-7), (
                p,
                values,
            )
    assert finite_count >= 6


@pytest.mark.parametrize("name", LOSSES)
def test_builtin_formula_agrees_with_brute_force(name):
    formula = derive_builtin_formula(name)
    assert formula.is_closed_form
    check_against_brute_force(LOSSES[name], formula, BUILTIN_DEFINITIONS[name])


@pytest.mark.parametrize("name", EXAMPLES)
def test_custom_formula_agrees_with_brute_force_and_is_as_short_as_the_known_one(name):
    loss, definition, expected = EXAMPLES[name]
    formula = derive_custom_formula(name)
    check_against_brute_force(loss, formula, definition)
    assert formula.is_closed_form == (expected is not None)
    if expected:
        expected = sp.sympify(expected)
        values = {"p": -0.4 - (name == "elastic"), "y": 1} | loss.params
        assert evaluate_formula(formula, **values) == approx(float(expected.subs(values)))
        printed = re.split(r"\s{2,}|\n", str(formula).split(" = ", 1)[1])[0]
        inside = values | {"p": -0.4}  # in the first row
        assert float(sp.sympify(re.sub(r"\|p\|", "Abs(p)", printed)).subs(inside)) == approx(
            -1 if name == "double_hinge" else evaluate_formula(formula, **inside)
        )
        assert len(printed) <= len(str(expected)) + 5


def test_the_manual_has_the_generated_table():
    assert TABLE.search(PAGE.read_text("utf-8"))[0] == format_table(), "Run tests/loss_table.py."


def test_the_ends_of_a_domain_have_their_limits():
    logistic = derive_builtin_formula("logistic")
    assert [evaluate_formula(logistic, p=p, y=1) for p in (-1, 0)] == [0, 0]
    assert evaluate_formula(derive_builtin_formula("generalized_hinge"), p=0, y=1, u=3) == 0
    assert evaluate_formula(derive_custom_formula("linex"), p=-2, y=3, a=2) == -5
    assert evaluate_formula(derive_custom_formula("log_cosh"), p=-1, y=0) == approx(np.log(2))
    assert evaluate_formula(derive_custom_formula("log_barrier"), p=0, y=1, mu=1) == np.inf


def test_a_formula_states_its_range_and_is_nan_beyond_it():
    formula = derive_custom_formula("linex")
    assert "for a > 0" in str(formula) and formula.condition == (sp.Symbol("a") > 0)
    assert math.isnan(evaluate_formula(formula, p=0.5, y=0, a=-1))
    negative = linex.with_params(a=-1.0).derive_conjugate()
    expected = maximize_on_grids(EXAMPLES["linex"].evaluate, 0.5, {"y": 0, "a": -2})
    assert evaluate_formula(negative, p=0.5, y=0, a=-2) == approx(expected)
    assert re.findall("for .*", str(derive_custom_formula(double_hinge.name))) == [
        "for y = -1 or 1, slope >= 1",
        "for y = -1 or 1, 0 <= slope <= 1",
    ]


def test_a_default_on_the_boundary_gets_its_own_case():
    formula = ck.generalized_hinge.with_params(u=1).derive_conjugate()
    assert [evaluate_formula(formula, p=-2, y=1, u=u) for u in (1, 2)] == [np.inf, -1]


def test_parameters_that_are_passed_or_cannot_be_symbols_keep_their_values():
    assert smoothed_hinge.derive_conjugate(width=0.6).expression.free_symbols == set(
        sp.symbols("p y")
    )

    @ck.loss
    def stairs(z, y, *, p=2.0, step_count=2):
        return math.sqrt(p) * cp.abs(z - y) + sum(cp.pos(z - y - k) for k in range(step_count))

    formula = stairs.derive_conjugate()
    assert "step_count = 2" in str(formula)
    assert evaluate_formula(formula, p=4.5, y=0, p_=9) == approx(4.5 - 3 - 1)


def test_an_envelope_adds_a_quadratic():
    formula = ck.hinge.smooth(cp.Parameter(value=0.3)).derive_conjugate()
    assert str(formula).startswith("smooth_hinge*(p) = p*y + mu*p^2/2  if -1 <= p*y <= 0")


def test_latex_and_pickling():
    formula = pickle.loads(pickle.dumps(derive_builtin_formula("huber")))
    assert formula.latex() == (
        r"v^*(p) = \begin{cases} p y + \frac{p^{2}}{2} & \text{if }\left|{p}\right| \le \delta \\ "
        r"\infty & \text{otherwise} \end{cases} \quad \text{for }\delta > 0"
    )
    assert formula.latex() in formula._repr_latex_()
    assert r"\sup_{z}" in derive_custom_formula("mixed_growth").latex()


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="pdflatex is not installed")
def test_latex_of_every_builtin_formula_compiles(tmp_path):
    body = "\n".join(rf"\[{derive_builtin_formula(name).latex()}\]" for name in ALL_LOSSES)
    (tmp_path / "formulas.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{amsmath}}\begin{{document}}{body}\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "-draftmode", "formulas.tex"]
    result = subprocess.run(
        command, cwd=tmp_path, input="", capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 0, result.stdout[-1000:]


def test_latex_of_a_reciprocal_and_of_a_parameter_named_p():
    formula = ck.loss(lambda z, y, *, p=2.0: cp.abs(z - y) - 1 / p).derive_conjugate()
    assert r"p y + \frac{1}{{p'}} &" in formula.latex()


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda row: row._replace(value=row.value * sp.Rational(1001, 1000)),
        lambda row: row._replace(upper=row.upper * sp.Rational(1001, 1000)),
        lambda row: row._replace(includes_upper=False),
        lambda row: Row(row.value),
    ],
    ids=["value", "end", "open end", "no domain"],
)
def test_a_wrong_derivation_is_not_shown(corrupt, monkeypatch):
    def derive_wrongly(deadline, function, *args):
        case = function(*args)
        return replace(case, rows=tuple(map(corrupt, case.rows)))

    monkeypatch.setattr(derivation, "call_with_deadline", derive_wrongly)
    assert not ck.huber.derive_conjugate().is_closed_form


def test_a_timeout_gives_the_exact_supremum():
    formula = ck.huber.derive_conjugate(timeout=1e-6)
    assert not formula.is_closed_form and "within the timeout" in str(formula)
    assert evaluate_formula(formula, p=0.5, y=2, delta=1) == approx(1.125)
    assert evaluate_formula(formula, p=1.5, y=2, delta=1) == np.inf
    tube = ck.extended_loss.derive_conjugate(timeout=1e-6)
    assert evaluate_formula(tube, p=-2, y=30, eps=0.01) == approx(-59.98)


def test_a_call_that_holds_the_gil_is_stopped_from_any_thread():
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(call_with_deadline, time.time() + 0.2, pow, 7, 10**9)
        assert isinstance(future.exception(), TimeoutError)
    assert call_with_deadline(time.time() + 120, pow, 7, 2) == 49


@pytest.mark.parametrize(
    ("loss", "arguments", "message"),
    [
        (ck.svr_loss, {}, "needs the parameter beta"),
        (ck.huber, {"width": 1}, "no parameter 'width'"),
        (ck.huber, {"delta": -1}, "delta must be positive"),
        (ck.huber, {"timeout": 0}, "timeout must be"),
        (ck.huber, {"timeout": "long"}, "timeout must be"),
        (ck.loss(lambda z, y: cp.sqrt(z)), {}, "not convex"),
        (ck.loss(lambda z, y: cp.abs(z - y.mean())), {}, "other rows"),
        (ck.loss(lambda z, y: cp.abs(z - y) / len(y)), {}, "other rows"),
        (ck.loss(lambda z, y: cp.multiply(np.arange(50), cp.abs(z))), {}, "vary by row"),
    ],
)
def test_a_loss_without_a_formula_is_refused(loss, arguments, message):
    with pytest.raises(ck.CvxKernelError, match=message):
        loss.derive_conjugate(**arguments)


def test_a_supremum_keeps_the_domain_that_is_known():
    loss = ck.loss(lambda z, y: cp.log_sum_exp(cp.vstack([z - y, 2 * (y - z), 0 * z]), axis=0))
    formula = loss.derive_conjugate(timeout=120)
    assert "if -2 <= p <= 1" in str(formula) and not formula.is_closed_form
    check_against_brute_force(
        loss, formula, lambda z, y: np.logaddexp(np.logaddexp(z - y, 2 * (y - z)), 0)
    )


def test_latex_of_a_squared_logarithm_is_unambiguous():
    squared_softplus = ck.loss(lambda z, y: cp.square(cp.logistic(z - y)))
    assert (
        r"\left(\log{\left(e^{z} + 1 \right)}\right)^{2}"
        in squared_softplus.derive_conjugate().latex()
    )
