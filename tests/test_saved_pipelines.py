"""Pipelines and searches are saved without pickle, and loading imports only trusted names."""

import io
import json
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from models import make_sine_dataset
from pytest import approx
from scipy.stats import loguniform
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import (
    TransformedTargetRegressor,
    make_column_selector,
    make_column_transformer,
)
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import RFE, SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, KFold, RandomizedSearchCV, StratifiedKFold
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import cvxkernel as ck
from cvxkernel.estimators import (
    KernelClassifier,
    KernelClassifierCV,
    KernelOneClass,
    KernelRegressor,
    KernelRegressorCV,
)
from cvxkernel.storage.schema import TRUSTED_NAMES

X, Y, LABELS = make_sine_dataset(36)
CLASSES = np.array(["a", "b", "é"], dtype=object)[np.arange(36) % 3]
FRAME = pd.DataFrame(X, columns=["u", "v", "w"])
MIXED = FRAME.assign(site=["north", "south"] * 18, u=FRAME.u.mask(FRAME.index == 3))
TEXTS = [f"word{index % 5} label{label}" for index, label in enumerate(CLASSES)]
FIXTURE = Path(__file__).parent / "saved" / "pipeline-v2.cvxk"


def save_model(model, **options):
    file = io.BytesIO()
    ck.save(model, file, **options)
    return file


@ck.loss
def asymmetric(z, y, *, ratio=2.0):
    return cp.pos(z - y) + ratio * cp.pos(y - z)


def double_values(values):
    return 2 * values


ENCODER = make_column_transformer(
    (make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector("u|v")),
    (OneHotEncoder(), ["site"]),
    remainder="passthrough",
).set_params(onehotencoder__sparse_output=False)
GRID = [{"kernel": [ck.RBF(0.1), ck.Linear() + 1]}, {"loss": [ck.logistic], "C": np.ones(1)}]


@pytest.mark.parametrize(
    ("model", "points", "y"),
    [
        (make_pipeline(StandardScaler(), PCA(2), KernelOneClass()), FRAME, None),
        (make_pipeline(ENCODER, KernelRegressor()).set_output(transform="pandas"), MIXED, Y),
        (make_pipeline(SelectKBest(k=2), KernelClassifierCV(Cs=2, cv=2)), FRAME, CLASSES),
        (make_pipeline(TfidfVectorizer(), KernelClassifier(kernel="linear")), TEXTS, CLASSES),
        (
            GridSearchCV(KernelClassifier(), GRID, cv=StratifiedKFold(2), scoring="f1_macro"),
            X,
            CLASSES,
        ),
        (
            RandomizedSearchCV(
                make_pipeline(StandardScaler(), KernelRegressor(asymmetric)),
                {"kernelregressor__C": loguniform(1, 10), "kernelregressor__loss__ratio": [1, 3]},
                n_iter=2,
                cv=KFold(2),
            ),
            FRAME,
            Y,
        ),
        (
            make_pipeline(
                StandardScaler(),
                KernelRegressorCV(
                    asymmetric,
                    Cs=2,
                    cv=2,
                    param_grid={
                        "loss__ratio": np.array([1.0, 3.0]),
                        "kernel": [ck.RBF(), "linear"],
                    },
                ),
            ),
            FRAME,
            Y,
        ),
        (make_pipeline(StandardScaler(), KernelClassifier("multinomial", "linear")), X, CLASSES),
        (make_pipeline(StandardScaler(), KernelRegressor()), X, np.c_[Y, -Y]),
        (CalibratedClassifierCV(KernelClassifier(), cv=2, ensemble=False), X, LABELS),
        (
            TransformedTargetRegressor(KernelRegressor(), func=np.arcsinh, inverse_func=np.sinh),
            X,
            Y,
        ),
        (RFE(KernelRegressor(kernel="linear", time_limit=600)), X, Y),
        (OneVsRestClassifier(KernelClassifier(C=np.inf, break_ties=True)), X, CLASSES),
    ],
)
def test_loaded_model_predicts_identically_and_can_be_refitted(model, points, y):
    model = clone(model).fit(points, y)
    loaded = ck.load(save_model(ck.load(save_model(model))), loss=asymmetric)
    for method in ("predict", "decision_function", "predict_proba"):
        if hasattr(model, method):
            assert np.array_equal(getattr(loaded, method)(points), getattr(model, method)(points))
    if y is not None:
        assert loaded.score(points, y) == model.score(points, y)
    if hasattr(model, "cv_results_"):
        assert str(loaded.cv_results_) == str(model.cv_results_)
    assert len(clone(loaded).fit(points, y).predict(points)) == 36


def test_version_2_pipeline_loads():
    """x = 1 and 3 are scaled to -1 and 1, so the decision function is x - 2."""
    pipeline = ck.load(FIXTURE)
    assert pipeline.decision_function(pd.DataFrame({"x": [0.0, 5.0]})) == approx([-2, 3])
    assert pipeline[-1].coef_ == approx(np.ones((1, 1)))


def test_every_trusted_name_exists():
    for module, _, name in (entry.rpartition(".") for entry in TRUSTED_NAMES):
        assert getattr(import_module(module), name).__module__ == module


def test_own_function_needs_trust_on_both_sides():
    model = make_pipeline(FunctionTransformer(double_values), KernelRegressor()).fit(X, Y)
    trusted = [f"{__name__}.double_values"]
    with pytest.raises(ck.StorageError, match=r"trusted=.*double_values"):
        save_model(model)
    file = save_model(model, trusted=trusted)
    with pytest.raises(ck.StorageError, match=r"trusted=.*double_values"):
        ck.load(file)
    assert np.array_equal(ck.load(file, trusted=trusted).predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ((FunctionTransformer(lambda values: values), KernelRegressor()), "lambda"),
        ((StandardScaler(), KernelRegressor(kernel=lambda A, B: A @ B.T)), "kernel of your own"),
    ],
)
def test_code_is_not_saved(steps, message):
    with pytest.raises(ck.ModelError, match="not fitted"):
        save_model(make_pipeline(*steps))
    with pytest.raises(ck.StorageError, match=message):
        save_model(make_pipeline(*steps).fit(X, Y))


def rewrite_members(content, rewrite, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(content)) as source,
        zipfile.ZipFile(file, "w", compression) as target,
    ):
        for name in source.namelist():
            target.writestr(name, rewrite(name, source.read(name)))
    return file.getvalue()


def rewrite_skops_members(rewrite, compression=zipfile.ZIP_STORED):
    """The fixture, with `rewrite(name, content)` applied to each member of its skops archive."""

    def rewrite_outer(name, content):
        if name != "0.npy":
            return content
        nested, file = np.load(io.BytesIO(content)).tobytes(), io.BytesIO()
        np.save(file, np.frombuffer(rewrite_members(nested, rewrite, compression), np.uint8))
        return file.getvalue()

    return io.BytesIO(rewrite_members(FIXTURE.read_bytes(), rewrite_outer))


def test_loading_does_not_import_an_untrusted_module(tmp_path, monkeypatch):
    (tmp_path / "own_scaler.py").write_text("from sklearn.preprocessing import StandardScaler\n")
    monkeypatch.syspath_prepend(tmp_path)
    file = rewrite_skops_members(
        lambda name, content: content.replace(b"sklearn.preprocessing._data", b"own_scaler")
    )
    with pytest.raises(ck.StorageError, match=r"own_scaler\.StandardScaler"):
        ck.load(file)
    assert "own_scaler" not in sys.modules
    ck.load(file, trusted=["own_scaler.StandardScaler"])
    assert sys.modules.pop("own_scaler")


def test_limits_apply_inside_the_skops_archive():
    padded = rewrite_skops_members(
        lambda name, content: content + b" " * 2**20 * name.endswith(".json"), zipfile.ZIP_DEFLATED
    )
    assert len(ck.load(padded)) == 2
    with pytest.raises(ck.StorageError, match="would expand to"):
        ck.load(padded, max_expansion=2**19)
    oversized = rewrite_skops_members(
        lambda name, content: content.replace(b"(1,), }" + b" " * 9, b"(9999999999,), }")
    )
    with pytest.raises(ck.StorageError, match="declares the shape"):
        ck.load(oversized)


def test_only_a_distribution_is_taken_from_scipy():
    def insert_call(name, content):
        if name != "model.json":
            return content
        document = json.loads(content)
        call = {"distribution": ["describe", {"tuple": [[1, 2]]}, {"dict": []}]}
        document["model"]["dict"].append(["extra", call])
        return json.dumps(document)

    with pytest.raises(ck.StorageError, match="not a distribution"):
        ck.load(io.BytesIO(rewrite_members(FIXTURE.read_bytes(), insert_call)))
