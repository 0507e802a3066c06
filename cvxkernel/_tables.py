"""The column names of pandas, polars, pyarrow and other tables, read through narwhals."""

from collections.abc import Hashable, Iterable

import narwhals as nw
import numpy as np

from cvxkernel._arrays import Array, InputData
from cvxkernel.errors import InputError


def get_column_names(X: InputData) -> list[Hashable] | None:
    """The names, of any type, or None if X is not a table."""
    if isinstance(X, np.ndarray) or not nw.dependencies.is_into_dataframe(X):
        return None
    try:
        return list(nw.from_native(X).columns)
    except nw.exceptions.DuplicateError as error:
        raise InputError(f"The column names of X are ambiguous. {error}") from error


def align_columns(X: InputData, expected_names: Iterable[Hashable] | None) -> InputData:
    """A table with its columns in the expected order. Any other X is returned unchanged."""
    if expected_names is None or (names := get_column_names(X)) is None:
        return X
    if names == (expected := list(expected_names)):
        return X
    indices = {name: index for index, name in enumerate(names)}
    if indices.keys() != set(expected):
        raise InputError(f"X must have the columns {expected}, but has {names}.")
    return nw.from_native(X)[:, [indices[name] for name in expected]].to_native()


def restore_column_order(
    values: Array, X: InputData, expected_names: Iterable[Hashable] | None
) -> Array:
    """`values`, whose last axis follows `align_columns(X, expected_names)`, in the order of X."""
    if expected_names is None or (names := get_column_names(X)) is None:
        return values
    indices = {name: index for index, name in enumerate(expected_names)}
    return values[..., [indices[name] for name in names]]


def make_table_like(values: InputData, template: InputData) -> InputData:
    """The array `values` with the library and column names of `template`, if that is a table."""
    if (names := get_column_names(template)) is None:
        return values
    columns = dict(zip(names, values.T, strict=True))
    return nw.from_dict(columns, backend=nw.get_native_namespace(template)).to_native()  # type: ignore[arg-type]
