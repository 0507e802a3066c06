"""Losses as cvxpy atoms, their parameters, and `check_loss`."""

import pickle

import cvxpy as cp
import numpy as np
import pytest
from models import CONIC_SOLVERS, build_model, make_sine_dataset, solve_to_optimality
from pytest import approx
from scipy.special import xlogy

import cvxkernel as ck

X, Y, LABELS = make_sine_dataset(25)
PAPER_LOSSES = [
    (ck.hinge, LABELS, True),
    (ck.generalized_hinge.with_params(u=2), LABELS, True),
    (ck.generalized_hinge.with_params(u=np.pi), LABELS, False),
    (ck.svr_loss.with_params(beta=cp.exp), Y, False),
    (ck.svr_loss.with_params(beta=lambda t: cp.square(t + 1)), Y, True),
    (ck.extended_loss.with_params(eps=0.4), Y, True),
    (ck.generalized_insensitive.with_params(kappa=cp.square), Y, True),
    (ck.epsilon_insensitive, Y, True),
]


@pytest.mark.parametrize(("loss", "y", "is_qp"), PAPER_LOSSES, ids=lambda x: getattr(x, "name", ""))
def test_cvxpy_solve_matches_on_each_solver(loss, y, is_qp):
    model = build_model(X, y, loss, ck.RBF(1.0))
    optimal_value = solve_to_optimality(model.problem).value
    for solver in [*CONIC_SOLVERS, "SCS", *["OSQP"] * is_qp]:
        options = {"eps_abs": 1e-8, "eps_rel": 1e-8} if solver in ("SCS", "OSQP") else {}
        assert model.problem.solve(solver=solver, **options) == approx(optimal_value, rel=2e-6), (
            solver
        )
        assert ck.certify(model.problem, tol=1e-5).ok, solver


def test_atoms_implement_the_cvxpy_expression_interface():
    z, K = cp.Variable(2, name="z"), ck.Gram([0.0, 1.0], ck.Linear() + 1)
    atom, quad = ck.generalized_hinge(z, [1, -1], u=3), ck.kernel_quad(z, K)
    assert (atom.curvature, atom.sign, str(atom)) == (
        "CONVEX",
        "NONNEGATIVE",
        "generalized_hinge(z, y, u=3)",
    )
    assert (quad.is_convex(), quad.is_nonneg(), (K @ z).is_affine(), atom.value) == (
        True,
        True,
        True,
        None,
    )
    z.value = np.array([-1.0, -2.0])
    assert atom.value == approx([8, 0])
    assert atom.grad[z].toarray() == approx(np.diag([-12, 0]))
    assert (quad.value, ck.kernel_norm(z, K).value) == approx((13, 13**0.5))
    assert quad.grad[z].toarray().ravel() == approx([-6, -10])
    assert not ck.hinge(cp.square(z), [1, -1]).is_dcp()


@pytest.mark.filterwarnings("ignore:.*not DPP")
def test_parameters_stay_dpp_and_the_dual_follows_them():
    lam, eps, weights = (cp.Parameter(shape, nonneg=True) for shape in [(), (), 25])
    problem = build_model(X, Y, ck.epsilon_insensitive, lam=lam, weights=weights, eps=eps).problem
    dual = ck.dual(problem)
    assert build_model(X, Y, ck.epsilon_insensitive, lam=lam, eps=eps).problem.is_dpp()
    assert build_model(X, Y, ck.epsilon_insensitive, lam=lam, weights=weights).problem.is_dpp()
    for lam.value, eps.value, weights.value in [(1, 0.1, np.ones(25)), (0.05, 0.4, Y**2)]:
        fixed = build_model(
            X, Y, ck.epsilon_insensitive, lam=lam.value, weights=weights.value, eps=eps.value
        )
        values = [p.solve(solver=cp.CLARABEL) for p in (problem, dual)] + [
            solve_to_optimality(problem).value
        ]
        assert values == approx([solve_to_optimality(fixed.problem).value] * 3, rel=1e-6)
    lam.value = None
    with pytest.raises(cp.error.ParameterError):
        ck.solve(problem)


@pytest.mark.parametrize(
    ("loss", "name"),
    [(ck.huber, "delta"), (ck.pinball, "tau"), (ck.expectile, "tau"), (ck.extended_loss, "eps")],
)
def test_loss_parameter_may_be_a_cvxpy_parameter_or_a_vector(loss, name):
    values, parameter = np.linspace(0.3, 0.8, 25), cp.Parameter(25, pos=True)
    parameter.value = values
    per_sample = [
        loss(Y[i : i + 1] + 0.5, Y[i : i + 1], **{name: values[i]}).value[0] for i in range(25)
    ]
    assert loss(Y + 0.5, Y, **{name: values}).value == approx(per_sample)
    optimal_value = solve_to_optimality(
        build_model(X, Y, loss, ck.RBF(1.0), **{name: values}).problem
    ).value
    problem = build_model(X, Y, loss, ck.RBF(1.0), **{name: parameter}).problem
    assert problem.is_dpp() or loss is ck.huber
    assert [problem.solve(solver=cp.CLARABEL), solve_to_optimality(problem).value] == approx(
        [optimal_value] * 2, rel=1e-6
    )


def test_atoms_that_differ_only_in_their_data_are_not_merged():
    c, first, second = cp.Variable(25), ck.Gram(X, ck.RBF(0.1)), ck.Gram(X, ck.RBF(3.0))
    cost = cp.sum(ck.hinge(first @ c, LABELS) + ck.hinge(second @ c, -LABELS))
    cost += ck.kernel_quad(c, first) + ck.kernel_quad(c, second)
    A, B = np.asarray(first), np.asarray(second)
    reference_loss = cp.sum(
        cp.pos(1 - cp.multiply(LABELS, A @ c)) + cp.pos(1 + cp.multiply(LABELS, B @ c))
    )
    expected = cp.Problem(cp.Minimize(reference_loss + cp.quad_form(c, A + B))).solve(
        solver=cp.CLARABEL
    )
    problem = cp.Problem(cp.Minimize(cost))
    assert problem.solve(solver=cp.CLARABEL) == approx(expected, rel=1e-6)
    assert ck.solve(problem).value == approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (lambda z, y: cp.sqrt(cp.abs(z - y)), "not convex.*abs"),
        (lambda z, y: cp.log(z), "not convex"),
        (lambda z, y: cp.abs(z - y) + cp.sum(z), "not elementwise"),
        (lambda z, y: cp.norm(z - y), "not elementwise.*norm"),
        (lambda z, y: cp.abs(z[::-1] - y), "not elementwise"),
        (lambda z, y: cp.abs(z - cp.Variable(len(y))), "variables besides z"),
        (lambda z, y: y, "must return a cvxpy expression"),
    ],
)
def test_invalid_loss_definition_is_refused(definition, message):
    with pytest.raises(ck.CvxKernelError, match=message):
        ck.loss(definition)(cp.Variable(25), Y)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (ck.svr_loss.with_params(beta=cp.square), "must not decrease"),
        (ck.svr_loss.with_params(beta=lambda t: t), "nonnegative"),
        (ck.svr_loss.with_params(beta=lambda t: cp.sqrt(t + 1)), "not convex"),
        (ck.generalized_insensitive.with_params(kappa=cp.exp), r"kappa\(0\) must be 0"),
        (ck.svr_loss, "needs the parameter beta"),
    ],
)
def test_beta_and_kappa_are_checked(loss, message):
    with pytest.raises(ck.CvxKernelError, match=message):
        loss(cp.Variable(25), Y)


def test_power_value_respects_the_implicit_domain():
    cubed = ck.loss(lambda z, y: cp.power(cp.pos(cp.abs(z - y)) - 1, 3))
    assert cubed([0.0, 3.0], [0.0, 0.0]).value == approx([0, 8])
    implied = ck.loss(lambda z, y: cp.power(z - y, 3))
    assert implied([-1.0], [0.0]).value == np.inf
    assert implied.conjugate([-5.0], [0.0]).value == 0


def test_moreau_envelope_of_the_absolute_loss_is_huber():
    assert ck.absolute.smooth(0.5)(Y, 0 * Y).value == approx(
        2 * ck.huber(Y, 0 * Y, delta=0.5).value
    )


def test_losses_pickle():
    unpickled = pickle.loads(pickle.dumps(ck.pinball.with_params(tau=0.9).smooth(0.1)))
    assert unpickled([3.0], [0.0]).value == approx(0.3 - 0.0005)


def test_a_large_prox_agrees_with_a_small_one(rng):
    t, y = rng.normal(size=100_000), rng.choice([-1, 1], 100_000)
    assert ck.logistic.prox(t, y)[-50:] == approx(ck.logistic.prox(t[-50:], y[-50:]), rel=1e-14)


def test_breakpoint_search_is_correct_when_multithreaded(rng):
    level = ck.loss(lambda z, y: cp.pos(cp.logistic(z) + cp.logistic(-z) - y))
    y = rng.uniform(2, 3, 70_000)
    z = level.prox(np.full(y.size, 9.0), y, step=100.0)
    assert np.logaddexp(0, z) + np.logaddexp(0, -z) == approx(y, rel=1e-9)


def compute_negative_entropy(p, y):
    a = -p * y
    return np.where((a >= 0) & (a <= 1), xlogy(a, a) + xlogy(1 - a, 1 - a), np.inf)


def build_hinge_conjugate(p, y):
    return cp.multiply(y, p), [cp.multiply(y, p) >= -1, cp.multiply(y, p) <= 0]


def test_check_loss_accepts_a_correct_conjugate():
    assert ck.check_loss(ck.logistic, LABELS, compute_negative_entropy).ok
    assert ck.check_loss(ck.hinge, LABELS, build_hinge_conjugate).ok


@pytest.mark.parametrize(
    ("loss", "claim"),
    [
        (ck.logistic, lambda p, y: compute_negative_entropy(-p, y)),
        (ck.logistic, lambda p, y: compute_negative_entropy(p, y) + 1e-4),
        (ck.hinge, lambda p, y: p * y),
        (ck.hinge, lambda p, y: np.where((p * y >= -0.9) & (p * y <= 0), p * y, np.inf)),
        (
            ck.hinge,
            lambda p, y: (build_hinge_conjugate(p, y)[0], build_hinge_conjugate(p, y)[1][:1]),
        ),
    ],
)
def test_check_loss_returns_a_counterexample(loss, claim):
    report = ck.check_loss(loss, LABELS, claim)
    assert not report.ok
    assert report.derived == approx(loss.conjugate([report.p], [report.y]).value[0])
    assert report.claimed != approx(report.derived)


def test_a_registered_closed_form_is_checked_but_not_trusted():
    squared = ck.loss(lambda z, y, *, k=1.0: k * cp.square(z - y))
    squared.register_conjugate(lambda p, y, k: p * y + p**2 / 4)
    assert ck.check_loss(squared, Y).ok
    assert not ck.check_loss(squared, Y, k=2.0).ok
    assert squared.conjugate([2.0], [0.0], k=2.0).value == approx(0.5)
