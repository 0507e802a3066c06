"""Each plot draws the expected values on the axes that it is given."""

import io

import cvxpy as cp
import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from models import build_model, make_sine_dataset, solve_to_optimality
from pytest import approx
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import cvxkernel as ck
from cvxkernel.estimators import KernelClassifier, KernelRegressorCV

matplotlib.use("agg")
X, Y, LABELS = make_sine_dataset(50, 2)


@pytest.fixture
def ax():
    axes = Figure().subplots()
    yield axes
    axes.figure.canvas.print_figure(io.BytesIO())


def test_loss_plot_draws_the_loss_and_its_conjugate(ax):
    assert ck.plot.loss(ck.hinge, ax=ax) is ax
    (z, v), (p, conjugate) = (axes.lines[0].get_data() for axes in ax.figure.axes)
    assert v == approx(np.maximum(1 - z, 0))
    assert conjugate == approx(np.where((p >= -1) & (p <= 0), p, np.nan), nan_ok=True)


def test_fit_plot_draws_predictions_and_support_vectors(ax):
    solution = solve_to_optimality(build_model(X[:, 0], Y, ck.epsilon_insensitive, eps=0.5).problem)
    grid, values = ck.plot.fit(solution, ax=ax).lines[0].get_data()
    assert values == approx(solution.predict(grid))
    assert np.asarray(ax.collections[-1].get_offsets())[:, 1] == approx(Y[solution.support])


def test_fit_plot_marks_classifier_support_vectors(ax):
    model = KernelClassifier().fit(X, np.where(LABELS > 0, "yes", "no"))
    ck.plot.fit(model, X, LABELS, ax=ax)
    assert np.asarray(ax.collections[-1].get_offsets()) == approx(X[model.support_])


def test_fit_plot_draws_each_class_of_a_pipeline(ax):
    classes = np.array(list("abc"))[np.digitize(Y, [-0.5, 0.5])]
    model = make_pipeline(StandardScaler(), KernelClassifier()).fit(9 * X, classes)
    ck.plot.fit(model, 9 * X, classes, ax=ax)
    assert np.unique(ax.collections[0].get_array()).size == 3


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_two_losses_share_both_axes(ax):
    ck.plot.loss(ck.huber, ax=ck.plot.loss(ck.absolute, ax=ax), delta=0.5)
    assert get_legend_labels(ax) == ["absolute, y = 1.0", "huber(delta=0.5), y = 1.0"]
    _, conjugate_ax = ax.figure.axes
    curves = [line for line in conjugate_ax.lines if not line.get_label().startswith("_")]
    assert [line.get_color() for line in curves] == [line.get_color() for line in ax.lines]


def test_fit_plot_names_features_and_classes(ax):
    frame, labels = pd.DataFrame(X, columns=["age", "$cost$"]), np.where(LABELS > 0, "yes", "no")
    ck.plot.fit(KernelClassifier().fit(frame, labels), frame, labels, ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("age", r"\$cost\$")
    assert get_legend_labels(ax) == ["class no", "class yes", "support vectors"]


def solve_quantiles():
    K, c, b = ck.Gram(X[:, 0], ck.RBF(1.0)), cp.Variable((50, 2)), cp.Variable((1, 2))
    F = K @ c + b
    fit = sum(cp.sum(ck.pinball(F[:, k], Y, tau=tau)) for k, tau in enumerate([0.2, 0.8]))
    objective = cp.Minimize(fit + ck.kernel_quad(c, K) / 2)
    return ck.solve(cp.Problem(objective, [F[:, 0] <= F[:, 1]])), F


def test_plots_draw_each_quantile(ax):
    solution, F = solve_quantiles()
    ck.plot.fit(solution, ax=ax)
    assert get_legend_labels(ax) == ["pinball, tau = 0.2", "pinball, tau = 0.8"]
    for k, line in enumerate(ax.lines):
        assert line.get_ydata() == approx(solution.predict(line.get_xdata(), F)[:, k])
    other_ax = ck.plot.optimality(solution, ax=Figure().subplots())
    points = np.concatenate([np.asarray(series.get_offsets()) for series in other_ax.collections])
    assert points[:100, 0] == approx((F.value - Y[:, None]).ravel(order="F"), abs=1e-6)


def test_fit_plot_of_a_constrained_model_draws_only_rows_with_targets(ax):
    K, c = ck.Gram(np.r_[np.linspace(-2, 2, 9), X[:, 0]], ck.RBF(1.0)), cp.Variable(59)
    f = K @ c
    objective = cp.Minimize(cp.sum(ck.squared(f[9:], Y)) + ck.kernel_quad(c, K))
    ck.plot.fit(ck.solve(cp.Problem(objective, [cp.diff(f[:9]) >= 0])), ax=ax)
    assert np.asarray(ax.collections[0].get_offsets()) == approx(np.c_[X[:, 0], Y])


def test_plots_draw_a_multinomial_model(ax):
    K, c, one_hot = (
        ck.Gram(X, ck.RBF(1.0)),
        cp.Variable((50, 3)),
        np.eye(3)[np.digitize(Y, [-0.5, 0.5])],
    )
    F = K @ c
    fit = cp.sum(cp.log_sum_exp(F, axis=1)) - cp.sum(cp.multiply(one_hot, F))
    solution = ck.solve(cp.Problem(cp.Minimize(fit + ck.kernel_quad(c, K) / 2)))
    ck.plot.fit(solution, y=one_hot, ax=ax)
    assert get_legend_labels(ax)[:3] == ["class 0", "class 1", "class 2"]
    other_ax = ck.plot.optimality(solution, ax=Figure().subplots())
    products, sums = np.asarray(other_ax.collections[0].get_offsets()).T
    assert len(sums) == 50 and sums == approx(products, abs=1e-5)


@pytest.mark.parametrize("bias", ["free", 0.3])
def test_optimality_plot_labels_the_coordinates_that_it_draws(ax, bias):
    model = build_model(X, LABELS, bias=bias)
    solution = solve_to_optimality(model.problem)
    ck.plot.optimality(solution, ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("$y_i z_i$", "$y_i P_i$")
    expected = LABELS[:, None] * np.c_[model.z.value, solution.P]
    assert np.asarray(ax.collections[0].get_offsets()) == approx(expected)
    margin, slope = ax.lines[0].get_data()
    assert slope[margin < 0.999] == approx(-1) and slope[margin > 1.001] == approx(0)


def test_multipliers_plot_resolves_a_small_error(ax):
    problem = build_model(X, LABELS).problem
    error = 1e-3 * (np.arange(50) == 7)
    candidates = {"$mine_": {"P": solve_to_optimality(problem).P + error}}
    ck.plot.multipliers(ck.cross_check(problem, ["NATIVE"], candidates), ax=ax)
    assert ax.lines[1].get_ydata() == approx(error, abs=1e-6)
    assert ax.get_ylim()[1] < 0.1


def test_gap_plot_ends_below_the_tolerance(ax):
    gaps = (
        ck.plot.gap(solve_to_optimality(build_model(X, LABELS).problem), ax=ax).lines[0].get_ydata()
    )
    assert gaps[-1] <= 1e-8 < gaps[0]


def test_path_plot_draws_multipliers_and_scores(ax):
    lam = cp.Parameter(pos=True, name="lam")
    path = ck.path(build_model(X, LABELS, lam=lam).problem, lam, [10, 1, 0.1])
    assert len(ck.plot.path(path, [10, 1, 0.1], ax=ax).lines) == 50
    inferred = ck.plot.path(path, ax=Figure().subplots())
    assert inferred.get_xlabel() == "lam" and inferred.lines[0].get_xdata() == approx([10, 1, 0.1])
    search = KernelRegressorCV(Cs=3).fit(X, Y)
    assert ck.plot.path(search, ax=Figure().subplots()).lines[0].get_ydata() == approx(
        search.scores_.mean(axis=0)
    )
