"""pandas, polars and pyarrow tables are matched by column name at every entry point."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from models import build_model, make_sine_dataset, solve_to_optimality
from pytest import approx
from sklearn.svm import SVR

import cvxkernel as ck
from cvxkernel._tables import get_column_names, make_table_like
from cvxkernel.estimators import KernelRegressor, KernelRegressorCV

X, Y, _ = make_sine_dataset(30)
TABLES = [
    (pd.DataFrame, ["u", "v", "w"]),
    (pd.DataFrame, [0, 1, 2]),
    (pd.DataFrame, [30, 10, 20]),
    (pl.DataFrame, ["u", "v", "w"]),
    (pa.table, ["u", "v", "w"]),
]


def reload_model(model):
    file = io.BytesIO()
    ck.save(model, file)
    return ck.load(file)


def solve_model(points):
    return solve_to_optimality(build_model(points, Y, ck.squared, ck.RBF()).problem)


PREDICTOR_FACTORIES = {
    "solution": lambda points: solve_model(points).predict,
    "loaded solution": lambda points: reload_model(solve_model(points)).predict,
    "estimator": lambda points: KernelRegressor().fit(points, Y).predict,
    "loaded estimator": lambda points: reload_model(KernelRegressor().fit(points, Y)).predict,
    "search": lambda points: KernelRegressorCV(Cs=[1.0], cv=2).fit(points, Y).predict,
    "kernel": lambda points: lambda others: ck.RBF()(points, others),
}


@pytest.mark.parametrize("entry_point", PREDICTOR_FACTORIES)
@pytest.mark.parametrize(("make_table", "names"), TABLES)
def test_columns_are_realigned_and_other_names_refused(make_table, names, entry_point):
    columns, make_predictor = dict(zip(names, X.T, strict=True)), PREDICTOR_FACTORIES[entry_point]
    predict, expected = make_predictor(make_table(columns)), make_predictor(X)(X)
    rotated = {name: columns[name] for name in names[1:] + names[:1]}
    assert predict(make_table(rotated)) == approx(expected)
    assert predict(pd.DataFrame(rotated)) == approx(expected)
    with pytest.raises(ck.InputError, match="must have the columns"):
        predict(make_table(dict(zip("xyz", X.T, strict=True))))


@pytest.mark.parametrize("make_table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_names_select_columns_and_align_an_audit(make_table):
    columns = dict(zip("uvw", X.T, strict=True))
    table, reversed_table = make_table(columns), make_table(dict(reversed(columns.items())))
    model = KernelRegressor(kernel=ck.RBF(columns=["w"])).fit(table, make_table({"y": Y})["y"])
    expected = KernelRegressor(kernel=ck.RBF()).fit(X[:, 2:], Y).predict(X[:, 2:])
    assert model.predict(reversed_table) == approx(expected)
    assert ck.audit(SVR(tol=1e-8).fit(table, Y), reversed_table, Y).ok
    grid = make_table_like(X[:2], table)
    assert type(grid) is type(table) and get_column_names(grid) == ["u", "v", "w"]
    assert np.array_equal(grid, X[:2])


def test_duplicate_names_are_refused():
    table = pd.DataFrame(X, columns=["u", "u", "w"])
    for fit in (solve_model, lambda points: KernelRegressor().fit(points, Y)):
        with pytest.raises(ck.InputError, match="ambiguous"):
            fit(table)
