"""The folds of a cross-validation, as checked row indices and test data."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import LeaveOneOut, check_cv

from cvxkernel._arrays import Array, Matrix
from cvxkernel.errors import InputError
from cvxkernel.estimators.validation import translate_sklearn_errors


class Fold(NamedTuple):
    """The rows to train and to test on, the test data, and the scorer's keyword arguments.

    In leave-one-out, `train` is the number of rows, since n arrays of indices would be too large.
    """

    train: Array | int
    test: Array
    X: Matrix
    y: Array
    score_params: dict[str, Any]

    def get_train_rows(self) -> Array:
        train = self.train
        return np.delete(np.arange(train), self.test) if isinstance(train, int) else train


def is_leave_one_out(cv: Any) -> bool:
    return type(cv) is LeaveOneOut


def make_folds(
    cv: Any,
    X: Matrix,
    y: Array,
    is_classifier: bool,
    split_params: dict[str, Any],
    score_params: dict[str, Any],
) -> list[Fold]:
    row_count, folds = X.shape[0], []
    splits: list[tuple[Any, Array]] = (
        [(row_count, np.array([row])) for row in range(row_count)]
        if is_leave_one_out(cv) and row_count > 1
        else _list_splits(cv, X, y, is_classifier, split_params)
    )
    for train, test in splits:
        params = {
            name: np.asarray(value)[test] if np.shape(value)[:1] == (row_count,) else value
            for name, value in score_params.items()
        }
        if not np.any(params.get("sample_weight", 1.0)):
            raise InputError("A test fold has no row with weight. Drop those rows, or set cv=.")
        folds.append(Fold(train, test, X[test], y[test], params))
    return folds


def _list_splits(
    cv: Any, X: Matrix, y: Array, is_classifier: bool, split_params: dict[str, Any]
) -> list[tuple[Array, Array]]:
    with translate_sklearn_errors():
        splitter = check_cv(cv, y, classifier=is_classifier)
        splits = [
            (np.asarray(train), np.asarray(test))
            for train, test in splitter.split(X, y, **split_params)
        ]
    if not splits:
        raise InputError("cv has no folds. A generator is exhausted by one fit; pass a list.")
    return [
        (_convert_to_indices(train, X.shape[0]), _convert_to_indices(test, X.shape[0]))
        for train, test in splits
    ]


def _convert_to_indices(rows: Array, row_count: int) -> Array:
    """Nonnegative indices, from a boolean mask or from indices of either sign."""
    if rows.dtype == bool and rows.shape == (row_count,):
        rows = np.flatnonzero(rows)
    if rows.size == 0:
        raise InputError("cv has a fold with no training rows or no test rows.")
    if rows.ndim != 1 or rows.dtype.kind not in "iu":
        raise InputError(
            f"Each fold of cv must be integer indices or a boolean mask of length {row_count}, "
            f"but one has dtype {rows.dtype} and shape {rows.shape}."
        )
    if rows.min() < -row_count or rows.max() >= row_count:
        raise InputError(
            f"A fold of cv has indices {rows.min()} to {rows.max()}, but X has {row_count} rows."
        )
    return rows.astype(np.intp) % row_count
