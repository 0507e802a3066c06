"""Progress bars appear only on request, and end at the work that was done."""

import cvxpy as cp
import numpy as np
import pytest
from models import make_sine_dataset
from sklearn.model_selection import LeaveOneOut

import cvxkernel as ck
from cvxkernel.estimators import KernelClassifier, KernelRegressor, KernelRegressorCV

X, Y, LABELS = make_sine_dataset(40)


def solve_path(**options):
    K, c, lam = ck.Gram(X, ck.RBF()), cp.Variable(40), cp.Parameter(pos=True)
    cost = cp.sum(ck.hinge(K @ c, LABELS)) + lam * ck.kernel_quad(c, K)
    return ck.path(cp.Problem(cp.Minimize(cost)), lam, [3.0, 2.0, 1.0, 0.5], **options)


@pytest.mark.parametrize(
    ("run", "expected_parts"),
    [
        (
            lambda **options: KernelRegressorCV(
                Cs=3, cv=2, param_grid={"gamma": [1, 2]}, **options
            ).fit(X, Y),
            ["Searching: 100%", "12/12"],
        ),
        (
            lambda **options: KernelRegressorCV(Cs=3, cv=2, n_jobs=2, **options).fit(X, Y),
            ["Searching: 100%", "6/6"],
        ),
        pytest.param(
            lambda **options: KernelRegressorCV(Cs=2, cv=LeaveOneOut(), gamma=1.0, **options).fit(
                X, Y
            ),
            ["Searching: 100%", "80/80"],
            marks=pytest.mark.compiled,
        ),
        (solve_path, ["Path: 100%", "4/4", "optimal"]),
        (lambda **options: KernelRegressor(**options).fit(X, Y), ["Solving: 100%", "gap"]),
        (
            lambda **options: KernelClassifier(**options).fit(X, np.arange(40) % 3),
            ["Fitting: 100%", "3/3"],
        ),
    ],
)
def test_bar_is_shown_only_on_request(run, expected_parts, capsys):
    run()
    assert capsys.readouterr() == ("", "")
    run(verbose=True)
    output = capsys.readouterr().out
    assert [part for part in expected_parts if part not in output] == []


def test_bar_of_an_unfinished_solve_is_not_full(capsys):
    with pytest.warns(UserWarning, match="not certified"):
        KernelRegressor(max_iter=1, verbose=2).fit(X, Y)
    output = capsys.readouterr().out
    assert "iteration 1" in output and "100%" not in output


@pytest.mark.parametrize(("delay", "has_inner_bar"), [(0.0, True), (np.inf, False)])
def test_inner_bar_appears_only_after_the_delay(delay, has_inner_bar, monkeypatch, capsys):
    monkeypatch.setattr("cvxkernel._progress._NESTED_DELAY_SECONDS", delay)
    solve_path(verbose=True)
    assert ("Solving" in capsys.readouterr().out) == has_inner_bar
