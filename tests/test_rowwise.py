"""Row-wise losses: their derived operations, and models with them against hand-written cvxpy."""

import pickle

import cvxpy as cp
import numpy as np
import pytest
from matplotlib.figure import Figure
from pytest import approx
from scipy.special import rel_entr, softmax
from sklearn.metrics.pairwise import rbf_kernel

import cvxkernel as ck


def select_true_score(Z, Y):
    return cp.sum(cp.multiply(Y, Z), axis=1)


# Each has the form that `conjugate` and `prox` need.
LOSSES = {
    "multinomial": ck.multinomial.definition,
    "crammer_singer": ck.crammer_singer.definition,
    "top-2": lambda Z, Y: cp.sum_largest(Z + 1 - Y, 2, axis=1) / 2 - select_true_score(Z, Y),
    "tube": lambda Z, Y: cp.pos(cp.norm(Z - Y, axis=1) - 0.3),
    "distance": lambda Z, Y: cp.norm(Y - Z, axis=1),
    "huber of a norm": lambda Z, Y: cp.huber(cp.norm(2 * Z - Y, axis=1), 0.5),
    "power of a norm": lambda Z, Y: cp.norm(Z - Y, axis=1) ** 1.5,
    "norm of pos": lambda Z, Y: cp.norm(cp.pos(Y - Z), axis=1),
    "norm_inf": lambda Z, Y: cp.square(cp.norm(Z - Y, "inf", axis=1)),
    "norm1 tube": lambda Z, Y: cp.pos(cp.sum(cp.abs(Z - Y), axis=1) - 0.5),
    "squares tube": lambda Z, Y: cp.pos(cp.sum(cp.square(Z - Y), axis=1) - 0.2),
    "largest errors": lambda Z, Y: cp.sum_largest(cp.abs(Z - Y), 2.5, axis=1),
    "largest shortfalls": lambda Z, Y: cp.sum_largest(cp.pos(Y - Z), 2, axis=1),
    "softplus of lse": lambda Z, Y: (
        2 * cp.logistic(cp.log_sum_exp(Z, axis=1)) - select_true_score(Z, Y)
    ),
    "min": lambda Z, Y: select_true_score(Z, Y) - cp.min(Z - 1 + Y, axis=1),
}
MODEL_LOSSES = LOSSES | {
    "squared margin": lambda Z, Y: cp.square(
        cp.pos(cp.max(Z + 1 - 9 * Y, axis=1) - select_true_score(Z, Y))
    ),
    "by columns": lambda Z, Y: cp.log_sum_exp(Z.T, axis=0) - select_true_score(Z, Y),
    "mixed outputs": lambda Z, Y: cp.norm((Z - Y) @ (np.eye(4) + 0.3)[:3].T, axis=1),
    "worst hinge": lambda Z, Y: cp.max(cp.pos(1 - cp.multiply(2 * Y - 1, Z)), axis=1),
    "two terms": lambda Z, Y: (
        ck.multinomial.definition(Z, Y) + 0.2 * cp.norm(Z, axis=1) + cp.abs(Z[:, 0] - 0.1)
    ),
}


def make_data(row_count=24, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 2))
    scores = X @ rng.normal(size=(2, 4)) + rng.normal(size=(row_count, 4))
    labels = np.append(np.arange(4), scores.argmax(axis=1)[4:])
    return X, np.eye(4)[labels]


def build_problem(definition, X, Y, weights=1.0, kernel=None):
    K = ck.Gram(X, kernel or ck.RBF(0.5))
    c, b = cp.Variable(Y.shape), cp.Variable((1, Y.shape[1]))
    fit = cp.sum(cp.multiply(weights, definition(K @ c + b, Y)))
    return cp.Problem(cp.Minimize(fit + ck.kernel_quad(c, K) / 2)), c, b


def solve_reference(definition, K, Y, weights=1.0):
    values, vectors = np.linalg.eigh(K)
    is_kept = values > 1e-13 * values[-1]
    F = vectors[:, is_kept] * np.sqrt(values[is_kept])
    W, b = cp.Variable((F.shape[1], Y.shape[1])), cp.Variable((1, Y.shape[1]))
    fit = cp.sum(cp.multiply(weights, definition(F @ W + b, Y)))
    return cp.Problem(cp.Minimize(fit + cp.sum_squares(W) / 2)).solve(cp.CLARABEL)


@pytest.mark.parametrize("name", LOSSES)
def test_prox_and_conjugate_match_their_definitions(name, rng):
    loss, Y = ck.loss(LOSSES[name], rowwise=True), make_data(8)[1]
    T, step, Z = Y + rng.normal(size=Y.shape), np.geomspace(0.05, 20, 8), cp.Variable(Y.shape)
    distance = cp.sum(cp.square(Z - T), axis=1) / (2 * step)
    cp.Problem(cp.Minimize(cp.sum(LOSSES[name](Z, Y) + distance))).solve(cp.CLARABEL)
    prox = loss.prox(T, Y, step)
    assert prox == approx(Z.value, abs=2e-3)

    # Fenchel-Young holds with equality only at the exact prox.
    P = (T - prox) / step[:, None]
    expected, variable = (P * prox).sum(axis=1) - loss(prox, Y).value, cp.Variable(Y.shape)
    conjugate = loss.conjugate(variable, Y)
    variable.value = P
    assert conjugate.value == approx(expected, abs=1e-10)
    biconjugate = cp.Maximize(cp.sum(cp.multiply(variable, T)) - cp.sum(conjugate))
    assert cp.Problem(biconjugate).solve(cp.CLARABEL) == approx(loss(T, Y).value.sum(), rel=1e-6)
    assert ck.check_loss(loss, Y).ok


@pytest.mark.parametrize("name", MODEL_LOSSES)
def test_native_solver_matches_handwritten_cvxpy(name):
    (X, Y), weights = make_data(), np.arange(24) % 4 * 1.5
    weights[:4] = 1.0
    solution = ck.solve(build_problem(MODEL_LOSSES[name], X, Y, weights)[0], "NATIVE")
    assert solution.status == "optimal"
    expected = solve_reference(MODEL_LOSSES[name], rbf_kernel(X, gamma=0.5), Y, weights)
    assert solution.value == approx(expected, rel=1e-6)


@pytest.mark.parametrize("name", ["multinomial", "crammer_singer", "tube"])
@pytest.mark.parametrize(
    ("row_count", "kernel", "compute_kernel"),
    [
        (60, ck.Linear(), lambda X: X @ X.T),
        (260, ck.RBF(0.02), lambda X: rbf_kernel(X, gamma=0.02)),
    ],
    ids=["features", "iterative"],
)
def test_each_linear_solver_reaches_the_optimum(name, row_count, kernel, compute_kernel):
    X, Y = make_data(row_count)
    solution = ck.solve(build_problem(LOSSES[name], X, Y, kernel=kernel)[0], "NATIVE")
    assert solution.status == "optimal"
    assert solution.value == approx(solve_reference(LOSSES[name], compute_kernel(X), Y), rel=1e-6)


@pytest.mark.parametrize("name", ["multinomial", "crammer_singer", "tube"])
def test_dual_checks_prediction_and_storage(name, tmp_path):
    X, Y = make_data(16)
    problem, c, b = build_problem(ck.loss(LOSSES[name], rowwise=True), X, Y)
    solution = ck.solve(problem)
    assert solution.solver == "NATIVE" and solution.certificate.ok
    assert problem.objective.value == approx(solution.value, rel=1e-12)
    expected = rbf_kernel(X + 0.1, X, gamma=0.5) @ c.value + b.value
    ck.save(solution, tmp_path / "model.cvxk")
    assert solution.predict(X + 0.1) == approx(expected)
    assert ck.load(tmp_path / "model.cvxk").predict(X + 0.1) == approx(expected)
    assert np.array_equal(solution.support, np.flatnonzero(np.abs(solution.P).max(axis=1) > 1e-9))

    assert ck.certify(problem, c=solution.c).ok and ck.certify(problem, P=solution.P).ok
    wrong = ck.certify(problem, c=1.01 * solution.c, P=0.99 * solution.P + 1e-3)
    assert not wrong.ok and wrong.dual <= solution.value <= wrong.primal
    assert ck.dual(problem).solve(cp.CLARABEL) == approx(solution.value, rel=1e-6)
    assert ck.cross_check(problem, solvers=["CLARABEL", "NATIVE"]).ok
    assert ck.regularity(problem).verdict == "strict"


@pytest.mark.parametrize("name", ["multinomial", "top-2", "tube"])
def test_dual_value_is_a_bound_for_any_multipliers(name, rng):
    problem, _, b = build_problem(LOSSES[name], *make_data(12))
    solution = ck.solve(problem)
    for size in 10.0 ** np.arange(-8, 2, 3):
        P = solution.P + size * rng.normal(size=solution.P.shape)
        certificate = ck.certify(problem, c=solution.c, b=b.value, P=P)
        assert -np.inf < certificate.dual <= solution.value * (1 + 1e-13)


def test_bias_is_derived_for_a_loss_without_an_infimum():
    problem = build_problem(LOSSES["top-2"], *make_data(12))[0]
    assert ck.certify(problem, c=ck.solve(problem).c).ok


@pytest.mark.parametrize("name", ["multinomial", "tube"])
def test_plot_shows_the_fenchel_young_equality_of_each_row(name):
    solution = ck.solve(build_problem(LOSSES[name], *make_data(12))[0])
    points = ck.plot.optimality(solution, Figure().subplots()).collections[0].get_offsets().data
    assert len(points) == 12 and points[:, 0] == approx(points[:, 1], abs=1e-6)


def test_missing_minimiser_is_reported():
    X, Y = make_data()
    without_targets = build_problem(lambda Z, Y: cp.log_sum_exp(Z, axis=1), X, Y)[0]
    assert ck.solve(without_targets).status == "unbounded"
    absent_class = build_problem(ck.multinomial, X, np.c_[Y, np.zeros(len(Y))])[0]
    with pytest.raises(ck.ModelError, match="no minimiser"):
        ck.solve(absent_class)


@pytest.mark.parametrize(("cost", "status"), [(11.0, "optimal"), (13.0, "unbounded")])
def test_norm_bounds_a_linear_cost_only_within_its_dual_ball(cost, status):
    problem, _, b = build_problem(LOSSES["distance"], *make_data(24))  # the threshold is 24 / 2
    assert ck.solve(problem + cp.Problem(cp.Minimize(cost * cp.sum(b)))).status == status


def test_constraints_combine_with_a_rowwise_loss():
    X, Y = make_data()
    K, c = ck.Gram(X, ck.RBF(0.5)), cp.Variable(Y.shape)
    objective = cp.sum(ck.multinomial(K @ c, Y)) + ck.kernel_quad(c, K) / 20
    problem = cp.Problem(cp.Minimize(objective), [(K @ c)[:, 0] <= (K @ c)[:, 1]])
    solution = ck.solve(problem, "NATIVE")
    assert solution.status == "optimal"
    assert solution.value == approx(problem.solve(cp.CLARABEL), rel=1e-6)


def test_unsupported_composition_goes_to_a_conic_solver():
    def definition(Z, Y):
        return cp.log_sum_exp(cp.abs(Z - Y), axis=1)

    (X, Y), loss = make_data(8), ck.loss(definition, rowwise=True)
    solution = ck.solve(build_problem(loss, X, Y)[0], tol=1e-6)
    assert solution.solver == "CLARABEL"
    assert solution.value == approx(solve_reference(definition, rbf_kernel(X, gamma=0.5), Y), 1e-6)
    with pytest.raises(ck.ModelError, match="needs the loss definition in the form"):
        loss.prox(Y, Y)


def test_subdifferential_smoothing_and_claims():
    Y, Z = np.eye(3)[[0, 0]], np.array([[1.0, 0.0, -1.0], [0.0, 0.0, 0.0]])
    lower, upper = ck.crammer_singer.subdifferential(Z, Y)
    assert lower.tolist() == [[-1, 0, 0], [-1, 0, 0]] and upper.tolist() == [[0, 1, 0], [-1, 1, 1]]
    assert ck.multinomial.subdifferential(Z, Y)[0] == approx(softmax(Z, axis=1) - Y)

    envelope, variable = ck.loss(LOSSES["distance"], rowwise=True).smooth(1.2), cp.Variable((2, 3))
    expected = cp.huber(np.linalg.norm(3 * Z - Y, axis=1), 1.2).value / 2.4
    assert envelope(3 * Z, Y).value == approx(expected)
    problem = cp.Problem(cp.Minimize(cp.sum(envelope(variable, Y))), [variable == 3 * Z])
    assert ck.solve(problem).value == approx(expected.sum(), rel=1e-6)

    def compute_entropy(P, Y):
        return rel_entr(P + Y, 1.0).sum(axis=1)

    def compute_conjugate(P, Y):
        return np.where(np.abs(P.sum(axis=1)) < 1e-12, compute_entropy(P, Y), np.inf)

    assert ck.check_loss(ck.multinomial, Y, compute_conjugate).ok
    assert not ck.check_loss(ck.multinomial, Y, compute_entropy).ok
    assert pickle.loads(pickle.dumps(ck.multinomial))(Z, Y).value == approx(
        -np.log(softmax(Z, axis=1)[:, 0])
    )


@pytest.mark.parametrize(
    ("loss", "Y", "message"),
    [
        (ck.multinomial, [0, 1, 2], "one-hot"),
        (ck.multinomial, 2 * np.eye(3), "one-hot"),
        (ck.crammer_singer, np.eye(2), "matrices of one shape"),
        (ck.loss(lambda Z, Y: cp.abs(Z - Y), rowwise=True), np.eye(3), "one value per row"),
        (ck.loss(lambda Z, Y: cp.min(Z, axis=1), rowwise=True), np.eye(3), "not convex"),
    ],
)
def test_invalid_arguments_are_named(loss, Y, message):
    with pytest.raises(ck.CvxKernelError, match=message):
        loss(cp.Variable((3, 3)), Y)
