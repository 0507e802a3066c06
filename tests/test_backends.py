"""Kernel products on Dask workers, and in an array API library in place of a GPU."""

import os
import pickle
import signal
import sys

import array_api_strict
import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client
from pytest import approx
from sklearn.base import clone
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics.pairwise import laplacian_kernel, polynomial_kernel, rbf_kernel
from sklearn.svm import SVC

import cvxkernel as ck
from cvxkernel.estimators import KernelClassifier
from cvxkernel.kernels import backends
from cvxkernel.operators.base import ALL
from cvxkernel.operators.device import DeviceOperator
from cvxkernel.operators.offloaded import OffloadedOperator
from cvxkernel.operators.sharded import ShardedOperator
from cvxkernel.solvers.batch import solver as batch_solver

ROW_COUNT = 700
KERNELS = {
    "rbf": (ck.RBF(0.3), lambda X: rbf_kernel(X, gamma=0.3)),
    "narrow rbf": (ck.RBF(500.0, columns=[1]), lambda X: np.exp(-500 * (X[:, [1]] - X[:, 1]) ** 2)),
    "laplacian": (ck.Laplacian([0.5, 1, 2]), lambda X: laplacian_kernel(X * [0.5, 1, 2], gamma=1)),
    "polynomial": (ck.Polynomial(9, 0.1, 1.0), lambda X: polynomial_kernel(X, None, 9, 0.1, 1.0)),
    "composite": (2 * ck.RBF(0.3) + ck.Linear(), lambda X: 2 * rbf_kernel(X, gamma=0.3) + X @ X.T),
    **{
        f"matern {nu}": (ck.Matern(2.0, nu), Matern(2.0, nu=nu))
        for nu in (0.5, 1.5, 2.5, 3.5, np.inf)
    },
}


@pytest.fixture
def data(rng):
    X = rng.normal(size=(ROW_COUNT, 3))
    return X, np.sign(X[:, 0] * X[:, 1] + 0.3 * rng.normal(size=ROW_COUNT))


@pytest.fixture(autouse=True)
def offload_everything(monkeypatch):
    monkeypatch.setattr(backends, "import_cuda_namespace", lambda: array_api_strict)
    for cls in (DeviceOperator, ShardedOperator):
        monkeypatch.setattr(cls, "min_offloaded_cost", 0)


@pytest.fixture(scope="module")
def client():
    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as client:
        yield client


@pytest.fixture(params=["device", "client"])
def location(request):
    return (
        {"device": "cuda"}
        if request.param == "device"
        else {"client": request.getfixturevalue("client")}
    )


@pytest.mark.parametrize("name", KERNELS)
def test_device_products_match_sklearn(name, data, rng):
    (kernel, compute_matrix), X = KERNELS[name], data[0]
    operator, K = ck.Gram(X, kernel, device="cuda").operator, compute_matrix(X)
    rows, columns, weights = (
        rng.permutation(ROW_COUNT)[:90],
        np.arange(5, 600, 3),
        rng.normal(size=(199, 2)),
    )
    expected, scale = K[rows][:, columns] @ weights, K.max()
    operator.local = None  # nothing may fall back on it
    assert operator.multiply_block(rows, columns, weights) == approx(expected, abs=1e-12 * scale)
    single = operator.multiply_block(rows, columns, weights[:, 0], np.float32)
    assert single == approx(expected[:, 0], abs=1e-4 * scale)


def test_device_error_estimate_covers_the_rounding(data, rng):
    X, c = 3 * data[0] + 1e3, rng.normal(size=ROW_COUNT)
    points = X.astype(np.longdouble)
    exact = np.exp(-0.5 * ((points[:, None] - points) ** 2).sum(axis=2)) @ c
    operator = ck.Gram(X, ck.RBF(0.5), device="cuda").operator
    assert (
        np.abs(operator.multiply_coefficients(c) - exact) < operator.estimate_product_error(c)
    ).all()


def test_exhausted_device_memory_shrinks_the_tiles(data):
    X, y = data
    operator, limit = ck.Gram(X, ck.RBF(0.3), device="cuda").operator, 10**5
    evaluate = operator.tile.evaluate

    def evaluate_within_limit(xp, left, right):
        if left.shape[0] * right.shape[0] > limit:
            raise MemoryError
        return evaluate(xp, left, right)

    operator.tile = operator.tile._replace(evaluate=evaluate_within_limit)
    assert operator.multiply_coefficients(y) == approx(rbf_kernel(X, gamma=0.3) @ y)
    limit = 0
    with pytest.raises(ck.TooLargeError, match="too little free memory"):
        operator.multiply_coefficients(y)


@pytest.mark.parametrize("factor, is_offloaded", [(1.0, False), (0.99, True)])
def test_only_large_products_are_offloaded(factor, is_offloaded, data):
    X, y = data
    operator = ck.Gram(X, ck.RBF(0.3), device="cuda").operator
    operator.min_offloaded_cost = factor * ROW_COUNT**2 * operator.entry_cost
    assert operator.multiply_block(ALL, ALL, y) == approx(rbf_kernel(X, gamma=0.3) @ y)
    assert bool(operator._points) == is_offloaded


def test_fit_and_prediction_match_libsvm(location, data, monkeypatch, tmp_path):
    (X, y), sizes, multiply = data, [], OffloadedOperator.multiply_block

    def record_size(self, *arguments, **options):
        sizes.append(self.shape)
        return multiply(self, *arguments, **options)

    monkeypatch.setattr(OffloadedOperator, "multiply_block", record_size)
    monkeypatch.setattr(batch_solver, "MAX_FLOAT64_ROWS", 0)  # a batch stores its matrix locally
    model = clone(KernelClassifier(gamma=0.5, tol=1e-9, **location)).fit(X, y)
    expected = approx(SVC(gamma=0.5, tol=1e-9).fit(X, y).decision_function(X + 0.1), abs=1e-4)
    assert model.certificate_.ok
    assert model.decision_function(X + 0.1) == expected
    assert {*sizes} == {(ROW_COUNT, ROW_COUNT), (ROW_COUNT, model.support_.size)}
    ck.save(model, tmp_path / "model")
    for copy in (ck.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert copy.decision_function(X + 0.1) == expected


def test_a_killed_worker_costs_no_result(client, data, monkeypatch):
    (X, y), gather, counts = data, client.gather, []

    def solve_model(**location):
        K, c = ck.Gram(sp.csr_array(X), ck.RBF(0.5), **location), cp.Variable(ROW_COUNT)
        return ck.solve(cp.Problem(cp.Minimize(cp.sum(ck.hinge(K @ c, y)) + ck.kernel_quad(c, K))))

    def kill_and_gather(futures):
        counts.append(len(futures))
        if len(counts) == 1:
            os.kill(process_id, signal.SIGKILL)
        return gather(futures)

    process_id = min(client.run(os.getpid).values())
    monkeypatch.setattr(client, "gather", kill_and_gather)
    solution = solve_model(client=client)
    assert (solution.status, counts[0]) == ("optimal", 2)
    assert solution.value == approx(solve_model().value, rel=1e-8)


def test_points_are_sent_once_and_again_only_if_lost(client, data, monkeypatch):
    (X, y), scatter, sent = data, client.scatter, []
    monkeypatch.setattr(
        client, "scatter", lambda *a, **k: sent.append(scatter(*a, **k)) or sent[-1]
    )
    K, expected = ck.Gram(X, ck.RBF(0.3), client=client), approx(rbf_kernel(X, gamma=0.3) @ y)
    assert (K @ y, K @ y, len(sent)) == (expected, expected, 1)
    client.cancel(sent)
    assert (K @ y, len(sent)) == (expected, 2)


@pytest.mark.parametrize(
    "kernel, options, message",
    [
        (ck.RBF(), {"device": "gpu"}, "device must be"),
        (ck.RBF(), {"client": "tcp://scheduler"}, "must be a dask.distributed.Client"),
        (rbf_kernel, {"device": "cuda"}, "supports the built-in kernels"),
        (ck.Matern(nu=0.7), {"device": "cuda"}, "nu in"),
    ],
)
def test_unsupported_arguments_are_refused(kernel, options, message):
    with pytest.raises(ck.CvxKernelError, match=message):
        ck.Gram([1.0, 2.0], kernel, **options)


def test_missing_cupy_names_the_extra(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ck.SolverError, match=r"\[cuda\]"):
        ck.Gram([1.0, 2.0], ck.RBF(), device="cuda")
