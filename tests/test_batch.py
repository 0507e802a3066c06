"""The batch solver against scikit-learn, and its certificate against the standard one."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx
from sklearn.datasets import make_classification
from sklearn.svm import SVC

import cvxkernel as ck
from cvxkernel.duality.batch_certificate import BatchPoint, certify_batch
from cvxkernel.duality.standard_certificate import certify_standard_point
from cvxkernel.estimators import KernelClassifier, KernelRegressor
from cvxkernel.estimators.base import KernelEstimator
from cvxkernel.problems.batch import Batch
from cvxkernel.problems.standard import Point
from cvxkernel.solvers.batch import solver
from cvxkernel.solvers.monitor import Monitor
from cvxkernel.solvers.standard import solve_standard

pytestmark = pytest.mark.compiled
LOSSES = {
    "hinge": ck.hinge,
    "squared hinge": ck.generalized_hinge.with_params(u=2),
    "epsilon": ck.epsilon_insensitive.with_params(eps=0.2),
    "absolute": ck.absolute,
}


def reject_fallback(form, start):
    pytest.fail("A problem needed the general solver.")


def make_batch(loss, sizes):
    rng, row_count = np.random.default_rng(0), max(sizes) + 10
    X = rng.normal(size=(row_count, 3))
    y = X[:, 0] * X[:, 1] + 0.3 * rng.normal(size=row_count)
    function = LOSSES[loss].build_function(y.shape, np.sign(y) if "hinge" in loss else y)
    rows = np.concatenate([rng.permutation(row_count)[:size] for size in sizes])
    return Batch(ck.Gram(X, ck.RBF(0.5)), function, rows, rows, np.cumsum([0, *sizes]))


def certify_separately(batch, index, lam, point, tol):
    p = point.p[batch.get_entries(index, index + 1)]
    point = Point(-p / lam, point.bias[[index]], p)
    return certify_standard_point(batch.build_form(index, lam), point, tol).certificate


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("sizes", "tol"), [([20, 128, 129, 400], 1e-8), ([1200, 1201], 1e-5)])
def test_standard_certificate_accepts_each_solution(loss, sizes, tol):
    batch, lams = make_batch(loss, sizes), np.array([10.0, 1.0, 0.3])
    for lam, solution in zip(
        lams, solver.solve_batch(batch, lams, tol, reject_fallback), strict=True
    ):
        parts = [certify_separately(batch, k, lam, solution.point, tol) for k in range(len(sizes))]
        certificate = solution.build_certificate()
        assert certificate.ok and all(parts)
        assert certificate.primal == approx(sum(part.primal for part in parts), rel=1e-10)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("fault", ["bias", "scaled p", "unbalanced p", "NaN"])
def test_only_the_faulty_problem_is_rejected(loss, fault):
    batch, entries = make_batch(loss, [30, 40, 50]), slice(30, 70)
    p, u, bias = solver.solve_batch(batch, np.ones(1), 1e-9, reject_fallback)[0].point
    if fault == "bias":
        bias[1] += 0.05
    elif fault == "scaled p":  # outside the bounds, where there are any
        p[entries] *= 1.05
    else:
        p[30 + np.argmax(p[entries])] -= 1e-9 if fault == "unbalanced p" else np.nan
    u[entries] = np.array(batch.gram)[np.ix_(*[batch.rows[entries]] * 2)] @ -p[entries]
    certificate = certify_batch(batch, 1.0, BatchPoint(p, u, bias), 2.0, 1e-6)
    assert certificate.ok.tolist() == [True, False, True]
    if fault == "bias":
        expected = certify_separately(batch, 1, 1.0, BatchPoint(p, u, bias), 1e-6)
        for name in ("primal", "dual", "gap", "scale"):
            assert getattr(certificate.numbers, name)[1] == approx(getattr(expected, name))


def test_a_zero_optimum_goes_to_the_general_solver():
    batch = make_batch("epsilon", [30, 2])
    y = np.where(np.isin(np.arange(40), batch.rows[30:]), 0.0, np.arange(40.0))
    batch = replace(batch, function=LOSSES["epsilon"].build_function(y.shape, y))
    (solution,) = solver.solve_batch(
        batch, np.ones(1), 1e-6, lambda form, start: solve_standard(form, 1e-6, Monitor(), start)
    )
    assert list(solution.fallbacks) == [1] and solution.build_certificate().ok
    assert not solution.c[30:].any() and abs(solution.point.bias[1]) <= 0.2


@pytest.mark.parametrize("row_count", [500, 501])
def test_one_problem_matches_svc_with_either_precision_of_its_block(row_count, monkeypatch):
    monkeypatch.setattr(KernelEstimator, "_make_fallback", lambda self, tol: reject_fallback)
    solver.COMPILATION_POLICY.problem_count = 10**6
    X, y = make_classification(row_count, 8, random_state=0)
    model = KernelClassifier(C=10, tol=1e-8).fit(X, y)
    expected = SVC(C=10, tol=1e-9).fit(X, y).decision_function(X)
    assert model.certificate_.ok and model.decision_function(X) == approx(expected, abs=1e-4)


@pytest.mark.parametrize("C", [0.01, 10.0])
def test_many_classes_match_svc(C, monkeypatch):
    monkeypatch.setattr(KernelEstimator, "_make_fallback", lambda self, tol: reject_fallback)
    X, y = make_classification(300, 8, n_informative=6, n_classes=14, random_state=0)
    params = {"C": C, "class_weight": {3: 2.0}, "decision_function_shape": "ovo"}
    model, reference = KernelClassifier(**params).fit(X, y), SVC(tol=1e-9, **params).fit(X, y)
    assert solver.COMPILATION_POLICY.problem_count == 91
    assert model.certificate_.ok and "91 problems" in model.certificate_.notes[0]
    assert model.decision_function(X) == approx(reference.decision_function(X), abs=1e-4)
    assert np.array_equal(model.support_, reference.support_)
    assert model.dual_coef_ == approx(reference.dual_coef_, abs=1e-3 * C)


@pytest.mark.parametrize(("C", "y_scale"), [(1e-12, 1.0), (1e8, 1.0), (1.0, 1e40), (1e40, 1e40)])
def test_extreme_scales_give_the_value_of_the_general_solver(C, y_scale, rng):
    X = np.repeat(rng.normal(size=(15, 2)), 2, axis=0)
    model, y = KernelRegressor("absolute", C=C), y_scale * rng.normal(size=30)
    expected = model.fit(X, y).certificate_
    solver.COMPILATION_POLICY.problem_count = 10**6
    assert model.fit(X, y).certificate_.ok
    assert model.certificate_.primal == approx(expected.primal, rel=2e-6)


def test_small_fits_load_numba_only_after_many_of_them():
    code = """
import sys
from sklearn.datasets import load_iris
from cvxkernel.estimators import KernelClassifier
from cvxkernel.solvers.batch.solver import COMPILATION_POLICY
KernelClassifier().fit(*load_iris(return_X_y=True))
assert "numba" not in sys.modules
COMPILATION_POLICY.problem_count += 60
KernelClassifier().fit(*load_iris(return_X_y=True))
assert "numba" in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)
