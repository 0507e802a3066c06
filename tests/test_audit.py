"""`ck.audit` passes scikit-learn's converged fits and fails those that were stopped early."""

import numpy as np
import pytest
from models import load_cancer_sample, load_diabetes_sample
from pytest import approx
from sklearn import svm
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder, scale

import cvxkernel as ck

WINE, CANCER, DIABETES = (
    (scale(load_wine().data), load_wine().target),
    load_cancer_sample(200),
    load_diabetes_sample(200),
)
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("estimator", "data"),
    [
        (svm.SVC(), CANCER),
        (svm.SVC(kernel="poly", coef0=1, class_weight="balanced"), WINE),
        (svm.NuSVC(nu=0.3), CANCER),
        (svm.NuSVC(nu=0.3), WINE),
        (svm.SVR(C=3), DIABETES),
        (svm.NuSVR(), DIABETES),
        (svm.OneClassSVM(nu=0.2), CANCER),
        (svm.LinearSVC(), CANCER),
        (svm.LinearSVC(loss="hinge", intercept_scaling=3, class_weight="balanced"), WINE),
        (svm.LinearSVC(penalty="l1", C=0.1), CANCER),
        (svm.LinearSVC(multi_class="crammer_singer", C=0.1), WINE),
    ],
)
def test_converged_fit_passes_and_early_stopped_fit_fails(estimator, data, is_weighted):
    weights = 1.0 * (np.arange(len(data[1])) % 3) if is_weighted else None
    converged = clone(estimator).set_params(tol=1e-9, max_iter=10**6).fit(*data, weights)
    certificate = ck.audit(converged, *data, weights)
    assert certificate.ok, certificate
    if getattr(estimator, "multi_class", "") != "crammer_singer":  # it ignores max_iter
        assert not ck.audit(
            clone(estimator).set_params(max_iter=2).fit(*data, weights), *data, weights
        ).ok


@pytest.mark.parametrize("kernel", ["linear", "rbf", "cosine"])
def test_kernel_ridge_passes_until_a_coefficient_is_perturbed(kernel):
    X, y = DIABETES
    fit = KernelRidge([0.5, 2], kernel=kernel).fit(X, np.column_stack([y, y**2]))
    assert ck.audit(fit, X, np.column_stack([y, y**2])).ok
    fit.dual_coef_[3] += 0.5
    assert not ck.audit(fit, X, np.column_stack([y, y**2])).ok


def test_pipeline_audit_reports_the_objective_of_its_last_step():
    X, y = CANCER
    fit = make_pipeline(StandardScaler(), svm.SVC(C=2, tol=1e-8)).fit(9 * X + 1, y)
    certificate, z, svc = ck.audit(fit, 9 * X + 1, y), fit.decision_function(9 * X + 1), fit[-1]
    norm = svc.dual_coef_[0] @ (z[svc.support_] - svc.intercept_)
    assert certificate.ok and certificate.primal == approx(
        2 * np.maximum(1 - y * z, 0).sum() + norm / 2
    )


def test_other_data_and_other_models_are_refused():
    X, y = CANCER
    with pytest.raises(ValueError, match="not those of the fit"):
        ck.audit(svm.SVC().fit(X, y), X[::-1], y[::-1])
    with pytest.raises(ValueError, match="not fitted"):
        ck.audit(svm.SVC(), X, y)
    with pytest.raises(TypeError, match="audit takes"):
        ck.audit(StandardScaler(), X, y)


@pytest.mark.parametrize(
    "estimator", [svm.SVC(tol=1e-8), svm.LinearSVC(tol=1e-9, max_iter=10**6), KernelRidge()]
)
@pytest.mark.parametrize(
    "transformer",
    [
        PCA(3),
        PCA(3, svd_solver="randomized", iterated_power=0, n_oversamples=1, random_state=0),
        TargetEncoder(cv=KFold(3)),
    ],
)
def test_pipeline_whose_transform_differs_from_fit_transform(transformer, estimator):
    X, y = CANCER[0].round(), CANCER[1]
    pipeline = clone(make_pipeline(transformer, estimator)).fit(X, y)
    assert ck.audit(pipeline, X, y).ok
    assert not hasattr(estimator, "max_iter") or not (
        ck.audit(
            pipeline.set_params(**{f"{pipeline.steps[-1][0]}__max_iter": 1}).fit(X, y), X, y
        ).ok
    )


@pytest.mark.parametrize("estimator", [svm.SVC(tol=1e-8), svm.LinearSVC(tol=1e-9)])
def test_pipeline_that_cannot_be_reproduced_is_named_as_the_cause(estimator):
    X, y = CANCER[0].round(), CANCER[1]
    pipeline = make_pipeline(TargetEncoder(cv=KFold(3, shuffle=True)), estimator).fit(X, y)
    with pytest.raises(ck.CvxKernelError, match="transform differs from its fit_transform"):
        ck.audit(pipeline, X, y)


def test_pipeline_with_other_data_is_refused():
    X, y = CANCER
    with pytest.raises(ck.CvxKernelError, match="not those of the fit"):
        ck.audit(make_pipeline(PCA(3), svm.SVC()).fit(X, y), X[::-1], y[::-1])
