"""`RowwiseLoss.derive_conjugate`, against the supremum that a conic solver computes."""

from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest
import sympy as sp
from pytest import approx

import cvxkernel as ck
from cvxkernel.symbolic import row_derivation


def compute_score(Z, Y):
    return cp.sum(cp.multiply(Y, Z), axis=1)


@ck.loss(rowwise=True, targets="one_hot")
def softmax_margin(Z, Y, *, T=0.5, d=2.0):
    return T * cp.log_sum_exp((Z + d * (1 - Y)) / T, axis=1) - compute_score(Z, Y)


@ck.loss(rowwise=True, targets="one_hot")
def top_hinge(Z, Y, *, k=2):
    return cp.sum_largest(Z + 1 - Y, k, axis=1) / k - compute_score(Z, Y)


@ck.loss(rowwise=True)
def distance(Z, Y, *, c=1.5):
    return c * cp.norm(Y - Z, axis=1) + 3


@ck.loss(rowwise=True)
def tube(Z, Y, *, eps=0.2):
    return cp.pos(cp.norm(Z - Y, axis=1) - eps)


def define_loss(definition):
    return ck.loss(rowwise=True)(definition)


CLOSED_FORM_LOSSES = {
    "multinomial": ck.multinomial,
    "crammer_singer": ck.crammer_singer,
    "softmax_margin": softmax_margin,
    "top_hinge": top_hinge,
    "distance": distance,
    "norm_inf": define_loss(lambda Z, Y: cp.norm(2 * Z - Y, "inf", axis=1)),
    "mean_abs": define_loss(lambda Z, Y: cp.norm(Z - Y, 1, axis=1) / Y.shape[1]),
    "norm_pos": define_loss(lambda Z, Y: cp.norm(cp.pos(Y - Z), axis=1)),
    "min": define_loss(lambda Z, Y: cp.sum(Z - Y, axis=1) - 2 * cp.min(Z - Y, axis=1)),
}


def evaluate_formula(formula, p, y, **params):
    """Rational arguments satisfy the domain's equation exactly."""
    values = {f"{name}{j}": x for name, row in (("p", p), ("y", y)) for j, x in enumerate(row)}
    exact = {sp.Symbol(k): sp.Rational(str(x)) for k, x in (values | params).items()}
    return float(formula.expand_columns(len(p)).xreplace(exact))


def solve_supremum(loss, p, y, params):
    Z = cp.Variable((1, len(p)))
    body = loss.definition(Z, np.array([y], dtype=float), **params)
    return cp.Problem(cp.Maximize(Z[0] @ np.array(p) - cp.sum(body))).solve(cp.CLARABEL)


@pytest.mark.parametrize("name", CLOSED_FORM_LOSSES)
def test_closed_form_agrees_with_the_supremum(name):
    loss, rng = CLOSED_FORM_LOSSES[name], np.random.default_rng(0)
    formula = loss.derive_conjugate()
    assert formula.is_closed_form
    params = {k: round(rng.uniform(1.1, 1.9), 2) for k in loss.parameter_names}
    y = [1, 0, 0, 0] if loss.targets == "one_hot" else [0.7, -1.2, 0.4, 2]
    slopes = [
        [-0.6, 0.1, 0.2, 0.3],
        [-0.6, 0.1, 0.2, 0.35],
        [-0.6, -0.1, 0.3, 0.4],
        [-1.2, 0.9, 0.2, 0.1],
        [-0.2, -0.1, -0.15, -0.05],
        [0.9, 0.8, 0.2, 0.1],
        [2, -1, 0.5, 1.5],
    ]
    expected = [solve_supremum(loss, p, y, params) for p in slopes]
    assert 0 < np.isfinite(expected).sum() < len(slopes)
    assert [evaluate_formula(formula, p, y, **params) for p in slopes] == approx(expected, abs=1e-6)


def test_a_vertex_of_the_simplex_is_in_the_domain():
    formula = ck.multinomial.derive_conjugate()
    assert evaluate_formula(formula, [-1, 1], [1, 0]) == 0
    assert evaluate_formula(formula, [-1.000001, 1.000001], [1, 0]) == np.inf


def test_a_formula_is_nan_beyond_its_conditions():
    assert np.isnan(evaluate_formula(top_hinge.derive_conjugate(), [0, 0], [1, 0], k=3))
    assert "for c = 2" in str(distance.derive_conjugate(c=2))


def test_other_losses_get_the_supremum():
    formula = tube.derive_conjugate()
    assert not formula.is_closed_form
    assert "sup_{z} (sum_j(p_j*z_j) - max(||z - y||_2 - eps, 0))" in str(formula)


@pytest.mark.parametrize(
    "definition",
    [
        lambda Z, Y: cp.norm((Z - Y) @ np.triu(np.ones((4, 4))), axis=1),
        lambda Z, Y: cp.max(Z + (Y > 0), axis=1),
        lambda Z, Y: cp.max(Z - Y.sum(axis=1, keepdims=True), axis=1),
    ],
)
def test_a_loss_without_an_expression_in_the_entries_is_named(definition):
    assert "sup_{z} (sum_j(p_j*z_j) - v(z, y))" in str(define_loss(definition).derive_conjugate())


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda case: replace(case, value=case.value * sp.Rational(1001, 1000)),
        lambda case: replace(case, domain=case.domain[:1]),
        lambda case: replace(case, domain=case.domain[1:]),
    ],
    ids=["value", "no equation", "no bound"],
)
def test_a_wrong_derivation_is_not_shown(corrupt, monkeypatch):
    derive = row_derivation.derive_row_case
    monkeypatch.setattr(row_derivation, "derive_row_case", lambda *args: corrupt(derive(*args)))
    assert not ck.crammer_singer.derive_conjugate().is_closed_form


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (lambda Z, Y: cp.min(Z, axis=1), "not convex"),
        (lambda Z, Y: cp.max(Z - Y.mean(axis=0, keepdims=True), axis=1), "another row"),
    ],
)
def test_an_invalid_loss_is_refused(definition, message):
    with pytest.raises(ck.CvxKernelError, match=message):
        define_loss(definition).derive_conjugate()
