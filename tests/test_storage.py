"""Saved models predict identically, and bad files get clear errors."""

import io
import json
import os
import zipfile
from pathlib import Path

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from models import build_model, make_sine_dataset, solve_to_optimality
from problem_bank import BANK, A
from pytest import approx

import cvxkernel as ck
from cvxkernel import estimators

X, Y, LABELS = make_sine_dataset(40)
CLASSES = np.array(["a", "b", "é"], dtype=object)[np.arange(40) % 3]
FRAME = pd.DataFrame(X, columns=["u", "v", "w"])
FIXTURES = Path(__file__).parent / "saved"


def save_and_load(model, expr=None, **options):
    file = io.BytesIO()
    ck.save(model, file, expr)
    return ck.load(file, **options)


@pytest.mark.parametrize(
    ("gram", "new_points"),
    [
        (ck.Gram(FRAME, ck.RBF(columns=["v"]) * ck.Matern((1, 2, 3), np.inf) + 2), FRAME),
        (ck.Gram(sp.csr_array(X), ck.Polynomial(2)), X),
        (ck.Gram(X, ck.Linear()), X),
        (ck.Gram(X, ck.Laplacian(), rank=5), X),
        (ck.Gram.from_matrix(X @ X.T), X @ X.T),
    ],
)
def test_loaded_solution_predicts_identically(gram, new_points):
    solution = solve_to_optimality(build_model(gram, LABELS).problem)
    loaded = save_and_load(save_and_load(solution))
    assert np.array_equal(loaded.predict(new_points), solution.predict(new_points))
    assert (str(loaded), loaded.b, loaded.certificate) == (
        str(solution),
        solution.b,
        solution.certificate,
    )
    assert np.array_equal(loaded.values["c"], next(iter(solution.values.values())))


def test_general_form_solution_survives_a_round_trip():
    additive = ck.solve(BANK["additive_model"]())
    assert np.array_equal(save_and_load(additive).predict(A), additive.predict(A))
    for name in ("lasso", "portfolio"):
        solution = ck.solve(BANK[name]())
        assert save_and_load(solution).value == solution.value
    assert (
        save_and_load(ck.solve(build_model([0, 0], [0, 9], ck.extended_loss).problem)).value
        == np.inf
    )


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (estimators.KernelClassifier(class_weight={"a": 2}), CLASSES),
        (estimators.KernelClassifierCV("logistic", Cs=np.array([1.0, 2.0]), cv=2), LABELS > 0),
        (estimators.KernelRegressor(ck.pinball.with_params(tau=0.9), ck.RBF()), Y),
        (estimators.KernelRegressor(ck.svr_loss.with_params(beta=cp.exp)), Y),
        (estimators.KernelOneClass(), None),
    ],
)
def test_loaded_estimator_predicts_identically(estimator, y):
    loaded = save_and_load(estimator.fit(FRAME, y))
    for method in ("predict", "decision_function", "predict_proba"):
        if hasattr(estimator, method):
            assert np.array_equal(getattr(loaded, method)(FRAME), getattr(estimator, method)(FRAME))
    assert loaded.certificate_ == estimator.certificate_


def test_model_without_a_single_function_requires_expr():
    K, c, beta = ck.Gram(X, ck.RBF()), cp.Variable(40), cp.Variable(3)
    solution = solve_to_optimality(
        cp.Problem(cp.Minimize(cp.sum_squares(K @ c + X @ beta - Y) + ck.kernel_quad(c, K)))
    )
    with pytest.raises(ck.CvxKernelError, match="takes expr="):
        save_and_load(solution)
    assert save_and_load(solution, K @ c).predict(X) == approx(K @ c.value)


def test_custom_loss_is_restored_from_the_loss_argument():
    @ck.loss
    def scaled(z, y, *, k=1.0):
        return k * cp.abs(z - y)

    model = estimators.KernelRegressor(scaled.with_params(k=3.0)).fit(X, Y)
    assert np.array_equal(save_and_load(model).predict(X), model.predict(X))
    assert save_and_load(model, loss=scaled).fit(X, Y).predict(X) == approx(model.predict(X))
    with pytest.raises(ck.CvxKernelError, match="loss=scaled"):
        save_and_load(model).fit(X, Y)


def test_version_1_files_load():
    """Two points, x = 1 and 3, have the separating line x - 2."""
    assert ck.load(FIXTURES / "solution-v1.cvxk").predict([0.0, 5.0]) == approx([-2, 3])
    classifier = ck.load(FIXTURES / "classifier-v1.cvxk")
    assert classifier.predict([[0.0], [5.0], [9.0]]).tolist() == ["low", "middle", "high"]
    assert classifier.certificate_.ok


def test_version_2_file_loads():
    """The line x - 2 under the precomputed linear kernel of x = 1 and 3."""
    regressor = ck.load(FIXTURES / "regressor-v2.cvxk")
    assert regressor.assume_psd is True
    assert regressor.predict([[5.0, 15.0]]) == approx([3])


def test_version_2_file_with_a_derivative_loads():
    """The least-norm function with slope 1 along column 1 at the origin, under RBF([1, 0.5])."""
    solution = ck.load(FIXTURES / "derivative-v2.cvxk")
    assert solution.predict([[1.0, 2.0]]) == approx([2 * np.exp(-3)])


def test_version_2_file_with_a_grid_loads():
    """The line 2 x + 1, for which the search chose the linear kernel."""
    search = ck.load(FIXTURES / "search-v2.cvxk")
    assert search.best_params_ == {"C": 1e3, "kernel": "linear"}
    assert search.predict([[10.0]]) == approx([21])


def read_document(file):
    with zipfile.ZipFile(file) as archive:
        return json.loads(archive.read("model.json"))


def sort_dict_entries(node):
    if isinstance(node, list):
        return [sort_dict_entries(child) for child in node]
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return "array"  # its index depends on the order of the entries
    entries = sorted(node["dict"]) if "dict" in node else node.items()
    return {key: sort_dict_entries(child) for key, child in entries}


@pytest.mark.parametrize(
    "name", ["solution-v1", "classifier-v1", "regressor-v2", "derivative-v2", "search-v2"]
)
def test_saving_reproduces_the_version_tags_and_fields_of_each_fixture(name):
    fixture, file = FIXTURES / f"{name}.cvxk", io.BytesIO()
    ck.save(ck.load(fixture), file)
    assert sort_dict_entries(read_document(file)) == sort_dict_entries(read_document(fixture))


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path, solution = tmp_path / "model", solve_to_optimality(build_model(X, LABELS).problem)
    ck.save(solution, path)
    before = path.read_bytes()
    with pytest.raises(ck.CvxKernelError, match="kernel of your own"):
        ck.save(
            solve_to_optimality(build_model(X, LABELS, kernel=lambda A, B: A @ B.T).problem), path
        )

    def raise_disk_full(*args, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np.lib.format, "write_array", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        ck.save(solution, path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_corruption_is_detected_or_does_not_affect_predictions():
    content = (FIXTURES / "solution-v1.cvxk").read_bytes()
    refusal_count = 0
    for offset in range(0, len(content), 11):
        for damaged in (
            content[:offset],
            content[:offset] + bytes([content[offset] ^ 0x41]) + content[offset + 1 :],
        ):
            try:
                assert ck.load(io.BytesIO(damaged)).predict([5.0]) == approx([3])
            except ck.CvxKernelError as error:
                refusal_count += "damaged" in str(error)
    assert refusal_count > len(content) / 11


def test_newer_version_and_missing_file_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("model.json", json.dumps({"format": "cvxkernel", "version": 3}))
    with pytest.raises(ck.CvxKernelError, match="Upgrade cvxkernel"):
        ck.load(tmp_path / "newer")
    with pytest.raises(FileNotFoundError):
        ck.load(tmp_path / "absent")


def rewrite_archive(replacements, compression=zipfile.ZIP_STORED):
    """The saved solution, with each function in `replacements` applied to the member it names."""
    file = io.BytesIO()
    with (
        zipfile.ZipFile(FIXTURES / "solution-v1.cvxk") as source,
        zipfile.ZipFile(file, "w", compression) as target,
    ):
        for name in source.namelist():
            target.writestr(name, replacements.get(name, bytes)(source.read(name)))
    return file


def test_expansion_limit():
    assert ck.load(rewrite_archive({}, zipfile.ZIP_DEFLATED)).predict([5.0]) == approx([3])
    assert ck.load(rewrite_archive({}), max_expansion=0).predict([5.0]) == approx([3])
    padded = rewrite_archive({"model.json": lambda text: text + b" " * 2**20}, zipfile.ZIP_DEFLATED)
    assert ck.load(padded, max_expansion=2**21).predict([5.0]) == approx([3])
    with pytest.raises(ck.CvxKernelError, match="would expand to"):
        ck.load(padded, max_expansion=2**19)


def test_default_expansion_limit_applies_to_the_declared_size():
    content = bytearray(rewrite_archive({}, zipfile.ZIP_DEFLATED).getvalue())
    size_offset = content.index(b"PK\x01\x02") + 24  # in the central directory's first entry
    content[size_offset : size_offset + 4] = (2**29).to_bytes(4, "little")
    with pytest.raises(ck.CvxKernelError, match="would expand to"):
        ck.load(io.BytesIO(content))


@pytest.mark.parametrize(
    ("dtype", "shape"), [("<f8", (10**12,)), ("<f8", (-1,)), ("V0", (10**12,))]
)
def test_impossible_array_header_is_refused(dtype, shape):
    header = io.BytesIO()
    fields = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    with pytest.raises(ck.CvxKernelError, match="declares the shape"):
        ck.load(rewrite_archive({"0.npy": lambda content: header.getvalue()}))


@pytest.mark.parametrize(
    "compression", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, zipfile.ZIP_ZSTANDARD]
)
def test_unbounded_compression_methods_are_refused(compression):
    with pytest.raises(ck.CvxKernelError, match="compression method"):
        ck.load(rewrite_archive({}, compression))


@pytest.mark.parametrize(
    ("old", "new_points", "message"),
    [
        (b'{"array": 1}', b'{"array": 0}', "used twice"),
        (b'"width": 1', b'"width": 7', "7 columns"),
        (b'"version": 1', b'"version": "1"', "not an integer"),
        (b'"width": 1', b'"height": 1', "key 'height' is missing or unknown"),
    ],
)
def test_inconsistent_document_is_refused(old, new_points, message):
    with pytest.raises(ck.CvxKernelError, match=message):
        ck.load(rewrite_archive({"model.json": lambda text: text.replace(old, new_points)}))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this platform has no FIFOs")
def test_special_file_is_neither_replaced_nor_opened(tmp_path):
    fifo, link = tmp_path / "fifo", tmp_path / "link"
    os.mkfifo(fifo)
    link.symlink_to(fifo)
    for path in fifo, link, tmp_path:
        with pytest.raises(ck.CvxKernelError, match="not a regular file"):
            ck.save(ck.load(FIXTURES / "solution-v1.cvxk"), path)
        with pytest.raises(ck.CvxKernelError, match="not a regular file"):
            ck.load(path)
    assert fifo.is_fifo() and set(tmp_path.iterdir()) == {fifo, link}
