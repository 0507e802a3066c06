"""Duals read as the paper's do, and a user's text stays text."""

import cvxpy as cp
import numpy as np
import pytest
from models import build_model, make_sine_dataset

import cvxkernel as ck

X, Y, LABELS = make_sine_dataset(9)


@pytest.mark.parametrize(
    ("loss", "params", "lines"),
    [
        (ck.hinge, {"bias": 0.3}, ["-sum_i (y_i - 0.3) P_i", "-1 <= y_i P_i <= 0"]),
        (ck.hinge, {}, ["-sum_i y_i P_i", "-1 <= y_i P_i <= 0", "sum_i P_i = 0"]),
        (ck.generalized_hinge, {"u": 1.5}, ["(u - 1) (-y_i P_i/u)^(u/(u - 1))", "u = 1.5"]),
        (ck.svr_loss, {"beta": cp.exp}, ["(eps - 1) q_i + q_i log q_i", "-q_i <= P_i <= q_i"]),
        (ck.extended_loss, {}, ["-sum_i (y_i P_i + eps |P_i|)", "eps = 0.1"]),
        (ck.generalized_insensitive, {"kappa": cp.square}, ["y_i P_i + 0.25 P_i^2 + eps |P_i|"]),
        (ck.epsilon_insensitive, {}, ["-sum_i (y_i P_i + eps |P_i|)", "-1 <= P_i <= 1"]),
        (ck.logistic, {}, ["(-y_i P_i) log (-y_i P_i)", "-1 <= y_i P_i <= 0"]),
        (ck.hinge, {"weights": np.arange(9) % 3}, ["-w_i <= y_i P_i <= 0"]),
    ],
)
def test_duals_print_as_in_the_paper(loss, params, lines):
    dual = ck.dual(
        build_model(X, LABELS if loss.targets == "labels" else Y, loss, **params).problem
    )
    for line in [*lines, "- 1/(2 lam) P'KP"]:
        assert line in str(dual)
    assert r"\frac{1}{2\lambda} P^\top KP" in dual._repr_latex_()


def test_names_are_escaped():
    name = r"<script>$\input{x}_%"
    x = cp.Variable(name=name)
    problem = cp.Problem(cp.Minimize(cp.abs(x - 1)), [x <= 0])
    assert r"\input" not in ck.dual(problem).latex() and "$" not in ck.dual(
        problem
    ).latex().replace(r"\$", "")
    report = ck.cross_check(problem, ["CLARABEL"], {name: {"values": {x: 5.0}}})
    for html in (
        report._repr_html_(),
        ck.regularity(cp.Problem(problem.objective, [x <= 0, x >= 1]))._repr_html_(),
    ):
        assert "<script>" not in html and "&lt;script&gt;" in html
