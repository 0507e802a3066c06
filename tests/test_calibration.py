"""`check_calibration`, and the errors that explain why a loss cannot be used."""

import re
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest
from custom_losses import double_hinge, hyperbolic_hinge, log_barrier, weighted_hinge
from pytest import approx
from scipy.special import expit

import cvxkernel as ck
from cvxkernel.estimators import KernelClassifier, KernelClassifierCV
from cvxkernel.losses.dcp_forms import DCP_FORMS

PERCEPTRON = ck.loss(lambda z, y: cp.pos(-cp.multiply(y, z)))
X, LABELS = np.arange(12.0)[:, None], np.arange(12) > 5
CALIBRATED = [ck.hinge, ck.logistic, ck.exponential, ck.dwd, ck.squared, ck.huber, hyperbolic_hinge]
UNCALIBRATED = [
    (PERCEPTRON, "f = 0 is optimal for any data"),
    (ck.loss(lambda z, y: cp.exp(cp.multiply(y, z))), "nothing favours predicting y = 1"),
    (ck.epsilon_insensitive.with_params(eps=1.0), "does not decrease"),
    (double_hinge, r"kink.* 0.333 <= P\(y = 1\) <= 0.667"),
    (weighted_hinge, r"P\(y = 1\) > 0.25"),
    (log_barrier, "infinite"),
]


@pytest.mark.parametrize("loss", CALIBRATED + [loss for loss, _ in UNCALIBRATED], ids=str)
def test_the_verdict_agrees_with_minimising_the_expected_loss(loss):
    z = np.linspace(-4, 4, 801)
    with np.errstate(all="ignore"):
        positive, negative = (loss(z, np.full(z.size, y)).value for y in (1, -1))
    risks = {eta: eta * positive + (1 - eta) * negative for eta in (0.1, 0.4, 0.6, 0.9)}
    is_calibrated = all(
        risk.min() < risk[z * (eta - 0.5) <= 0].min() - 1e-9 for eta, risk in risks.items()
    )
    assert ck.check_calibration(loss).ok == is_calibrated == (loss in CALIBRATED)


@pytest.mark.parametrize(("loss", "reason"), UNCALIBRATED, ids=str)
def test_an_uncalibrated_loss_has_a_reason(loss, reason):
    result = ck.check_calibration(loss)
    assert not result and re.search(reason, result.reason) and result.reason in str(result)


def test_the_link_to_probabilities():
    z = np.array([-0.7, 0.2, 0.9])
    assert ck.check_calibration(ck.logistic).compute_probability(z) == approx(expit(z))
    assert ck.check_calibration(ck.exponential).compute_probability(z) == approx(expit(2 * z))
    assert ck.check_calibration(ck.squared).compute_probability(z) == approx((1 + z) / 2)
    assert not ck.check_calibration(ck.generalized_hinge, u=1).has_probabilities
    with pytest.raises(ck.ModelError, match="does not determine"):
        ck.check_calibration(ck.hinge).compute_probability(z)


@pytest.mark.parametrize(
    "loss", ["hinge", ck.multinomial, ck.interval, ck.huber.with_params(delta=[1, 2])]
)
def test_invalid_arguments_are_refused(loss):
    with pytest.raises(ck.InputError):
        ck.check_calibration(loss)


@pytest.mark.parametrize("estimator_type", [KernelClassifier, KernelClassifierCV])
def test_a_classifier_says_why_the_perceptron_loss_cannot_work(estimator_type):
    with pytest.raises(ck.ModelError, match="f = 0 is optimal"):
        estimator_type(PERCEPTRON).fit(X, LABELS)


@pytest.mark.filterwarnings("error")
def test_a_classifier_warns_of_a_kink_and_accepts_unequal_costs():
    with pytest.warns(UserWarning, match="kink at z = 0"):
        KernelClassifier(double_hinge).fit(X, LABELS)
    assert KernelClassifier(weighted_hinge, C=100).fit(X, LABELS).score(X, LABELS) == 1


@pytest.mark.parametrize(
    ("definition", "evaluate"),
    [
        (lambda r: 4 * (cp.sqrt(1 + cp.square(r / 2)) - 1), lambda r: np.hypot(r, 2)),
        (lambda r: (r**2 + 4) ** 0.5, lambda r: np.hypot(r, 2)),
        (lambda r: cp.log(cp.cosh(r)), lambda r: np.log(np.cosh(r))),
        (lambda r: np.log(np.cosh(r)), lambda r: np.log(np.cosh(r))),
        (lambda r: cp.log((cp.exp(r) + cp.exp(-r)) / 2), lambda r: np.log(2 * np.cosh(r))),
        (lambda r: cp.log(1 + cp.exp(r)), lambda r: np.log1p(np.exp(r))),
        (lambda r: cp.multiply(r, cp.log(r)), lambda r: r * np.log(r)),
        (lambda r: cp.multiply(r, r), np.square),
        (lambda r: 1 / r, np.reciprocal),
        (lambda r: cp.abs(r) - cp.log(1 + cp.abs(r)), lambda r: r - np.log1p(r)),
    ],
)
def test_the_error_for_a_known_convex_function_shows_a_dcp_form(definition, evaluate):
    points = np.array([0.3, 1.0, 2.5])
    with pytest.raises(ck.NotConvexError) as error:
        ck.loss(lambda z, y: definition(z - y))(cp.Variable(3), np.zeros(3))
    form = re.search(r" as (-?\(?c[pk]\..*?)\.(?: Write|$)", str(error.value))[1]
    names = {"ck": ck, "cp": cp, "np": np, "d": 2}
    suggested = ck.loss(lambda z, y: eval(form, names | {"r": z - y, "s": y - z, "y": y}))
    assert suggested(points, np.zeros(3)).value == approx(evaluate(points))


@pytest.mark.parametrize(
    "definition", [cp.sqrt, lambda r: cp.sqrt(r**2 - 1), lambda r: cp.log(r**2)]
)
def test_a_nonconvex_function_gets_no_suggestion(definition):
    with pytest.raises(ck.NotConvexError) as error:
        ck.loss(lambda z, y: definition(z - y))(cp.Variable(3), np.zeros(3))
    assert "Write" not in str(error.value)


def test_the_manual_lists_the_suggested_forms():
    page = (Path(__file__).parents[1] / "docs" / "writing-a-loss.md").read_text("utf-8")
    forms = re.findall(r"\| `(-?c[pk]\..*)` \|", page)
    assert forms and set(forms) <= set(DCP_FORMS.values())
