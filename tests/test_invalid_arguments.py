"""Whatever is passed for one argument of a public call, it works or raises a `CvxKernelError`."""

import inspect
import io
from contextlib import suppress
from functools import partial

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from models import build_model, make_sine_dataset
from sklearn.kernel_ridge import KernelRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR, LinearSVC

import cvxkernel as ck
from cvxkernel import estimators
from cvxkernel.losses.builtin import LOSSES

pytestmark = pytest.mark.filterwarnings("ignore")
plt.switch_backend("Agg")

X, Y = make_sine_dataset(12, columns=2)[0], np.array([1.0, -1.0] * 6)
INVALID_VALUES = [
    None, True, "abc", -3, 0, 2.5, np.nan, np.inf, 1j, object(), [], [[1, 2], [3]], ["a", "b"],
    [None] * 12, {"a": 1}, {1, 2}, np.array(1.5), np.ones(5), np.ones((5, 3)), np.ones((12, 2, 2)),
    sp.eye_array(3, format="csr"), pd.DataFrame({"a": ["u"] * 12}), cp.Variable(3), lambda: 0,
    lambda a, b: "abc",
]  # fmt: skip


def check_arguments(function, /, **valid_arguments):
    """Replace each argument in turn. Any other exception than ours fails the test."""
    with suppress(ck.CvxKernelError):
        function(**valid_arguments)
    refusal_count = 0
    for name in valid_arguments:
        for value in INVALID_VALUES:
            try:
                function(**valid_arguments | {name: value})
            except ck.CvxKernelError:
                refusal_count += 1
            except Exception as error:
                raise AssertionError(f"{name}={value!r} raised {error!r}") from error
    assert refusal_count >= len(INVALID_VALUES) / 2


def get_defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


@pytest.mark.parametrize("kind", [ck.RBF, ck.Laplacian, ck.Matern, ck.Linear, ck.Polynomial])
def test_invalid_arguments_to_kernels(kind):
    check_arguments(lambda **params: ck.Gram(X, kind(**params)) @ Y, **kind().get_params())
    check_arguments(kind(), A=X, B=X)
    check_arguments(lambda other: kind() * other + other, other=1.0)


def test_invalid_arguments_to_gram():
    K = ck.Gram(X, ck.RBF())
    check_arguments(lambda **kw: ck.Gram(**kw).matrix, X=X, kernel=ck.RBF(), rank=3, seed=0)
    check_arguments(ck.Gram.from_matrix, K=np.eye(2), assume_psd=False)
    check_arguments(lambda c, factor: K * factor @ c, c=Y, factor=2.0)
    for atom in ck.kernel_quad, ck.kernel_norm:
        check_arguments(atom, c=Y, K=K)
    with pytest.raises(ck.CvxKernelError, match="must define pairwise"):
        ck.Gram(X, ck.Kernel()) @ Y
    with pytest.raises(ck.CvxKernelError, match="memory"):
        ck.Gram.from_matrix(sp.eye_array(10**6))


@pytest.mark.parametrize("name", LOSSES)
def test_invalid_arguments_to_losses(name):
    loss, y = LOSSES[name], np.c_[Y, Y + 1] if name == "interval" else np.abs(Y)
    params = {key: cp.pos if value is None else value for key, value in loss.get_params().items()}
    check_arguments(lambda **kw: loss(**kw).value, z=Y, y=y, **params)


def test_invalid_arguments_to_loss_methods_and_definitions():
    check_arguments(ck.huber.conjugate, p=Y, y=Y, delta=1.0)
    check_arguments(ck.huber.prox, t=Y, y=Y, step=1.0)
    check_arguments(ck.huber.subdifferential, z=0.5, y=Y)
    check_arguments(lambda mu: ck.huber.smooth(mu)(Y, Y), mu=1.0)
    check_arguments(ck.huber.with_params, delta=1.0)
    check_arguments(ck.Loss, definition=lambda z, y: z, targets="real", ranges=None)
    check_arguments(ck.check_loss, loss=ck.hinge, y=[1], conjugate=None)
    x = cp.Variable(2)
    check_arguments(lambda **kw: ck.conjugate(**kw).value, expr=cp.sum_squares(x), x=x, p=[1, 2])


@pytest.mark.parametrize("name", sorted(set(estimators.__all__) - {"NotFittedError"}))
def test_invalid_arguments_to_estimators(name):
    kind, is_search = getattr(estimators, name), name.endswith("CV")
    params = {"Cs": [1], "cv": 2, "scoring": None, "cv_tol": 0.1} if is_search else {}
    check_arguments(lambda **kw: kind(**kw).fit(X, Y), **params or get_defaults(kind))
    check_arguments(kind(**params).fit, X=X, y=Y, sample_weight=None)
    model = kind(**params).fit(X, Y)
    check_arguments(model.predict, X=X)
    if hasattr(model, "score"):
        check_arguments(model.score, X=X, y=Y, sample_weight=None)


@pytest.mark.parametrize(
    "model", [SVC(), SVR(), LinearSVC(), KernelRidge(), make_pipeline(StandardScaler(), SVC())]
)
def test_invalid_arguments_to_audit(model):
    check_arguments(ck.audit, estimator=model.fit(X, Y), X=X, y=Y, sample_weight=None, tol=1e-3)


def test_invalid_arguments_to_solutions_and_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    solution = ck.solve(build_model(X, Y).problem)
    check_arguments(solution.predict, X=X, expr=None)
    check_arguments(ck.save, model=solution, file="model", expr=None)
    check_arguments(ck.load, file="model", **get_defaults(ck.load))
    closed_file = io.BytesIO()
    closed_file.close()
    for file in closed_file, io.StringIO(), "a\0b":
        for call in partial(ck.save, solution), ck.load:
            with pytest.raises(ck.CvxKernelError, match=r"closed|binary mode|null character"):
                call(file)


def test_invalid_arguments_to_plots():
    solution, ax = ck.solve(build_model(X, Y).problem), plt.subplots()[1]
    check_arguments(partial(ck.plot.loss, ax=ax), loss=ck.hinge, y=None)
    check_arguments(partial(ck.plot.fit, ax=ax), model=solution, X=X, y=Y)
    check_arguments(partial(ck.plot.path, ax=ax), model=[solution] * 2, values=None)
    check_arguments(partial(ck.plot.multipliers, ax=ax), report=None)
    for view in ck.plot.gap, ck.plot.optimality:
        check_arguments(view, solution=solution, ax=ax)
    plt.close("all")


@pytest.mark.parametrize("is_kernel_model", [True, False])
def test_invalid_arguments_to_solving_and_checking(is_kernel_model):
    lam, x = cp.Parameter(pos=True, value=1.0), cp.Variable(2)
    general_problem = cp.Problem(cp.Minimize(cp.norm(x - 1) + lam), [x >= 0])
    problem = build_model(X, Y, lam=lam).problem if is_kernel_model else general_problem
    ck.solve(problem)
    for function in ck.certify, ck.dual, ck.regularity, ck.solve:
        check_arguments(function, problem=problem, **get_defaults(function))
    check_arguments(ck.cross_check, problem=problem, solvers=["CLARABEL"], candidates=None, tol=0.1)
    check_arguments(ck.cross_check(problem, ["CLARABEL"]).samples, rows=2)
    check_arguments(ck.path, problem=problem, parameter=lam, values=[1.0])
    check_arguments(ck.dual(problem).solve, solver="CLARABEL")
