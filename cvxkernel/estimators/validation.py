"""Checks of an estimator's parameters and data."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from cvxkernel._arrays import Array, InputData, Matrix, require, require_flag
from cvxkernel.errors import CvxKernelError, InputError, InputTypeError
from cvxkernel.solvers.solve import require_tolerance


@contextmanager
def translate_sklearn_errors() -> Iterator[None]:
    """Re-raise scikit-learn's input errors as `CvxKernelError`s."""
    try:
        yield
    except CvxKernelError:
        raise
    except (TypeError, ValueError) as error:
        raise (InputTypeError if isinstance(error, TypeError) else InputError)(
            str(error)
        ) from error


def validate_settings(estimator: Any, is_nu_optional: bool) -> None:
    require_tolerance(estimator.tol)
    nu, max_iter = getattr(estimator, "nu", None), estimator.max_iter
    is_fraction = isinstance(nu, Real) and 0 < float(nu) <= 1
    require(is_fraction or (nu is None and is_nu_optional), nu, "nu must be in (0, 1]")
    require(
        max_iter is None
        or (isinstance(max_iter, Real) and (float(max_iter) >= 0 or max_iter == -1)),
        repr(max_iter),
        "max_iter must be a nonnegative number, or None or -1 for no limit",
    )
    time_limit = getattr(estimator, "time_limit", None)
    require(
        time_limit is None or (isinstance(time_limit, Real) and float(time_limit) >= 0),
        repr(time_limit),
        "time_limit must be a nonnegative number of seconds, or None",
    )
    require(
        isinstance(estimator.verbose, Integral | np.bool_) and int(estimator.verbose) >= 0,
        repr(estimator.verbose),
        "verbose must be a bool or a nonnegative integer",
    )
    require_flag("break_ties", getattr(estimator, "break_ties", False))
    require_flag("assume_psd", estimator.assume_psd)
    require_flag("fit_intercept", getattr(estimator, "fit_intercept", True))


def is_float_matrix(X: InputData) -> bool:
    return type(X) is np.ndarray and X.dtype == float and X.ndim == 2 and X.size > 0


def validate_points_and_targets(
    estimator: BaseEstimator, X: InputData, y: InputData, y_numeric: bool = False
) -> tuple[Matrix, Array]:
    """`validate_data` for a fit. That costs a fifth of a small fit, so valid arrays skip it."""
    is_vector = type(y) is np.ndarray and y.dtype.kind in "biuf" and y.ndim == 1
    are_arrays = is_float_matrix(X) and is_vector and len(X) == len(y)
    if are_arrays and np.isfinite(X).all() and np.isfinite(y).all():
        estimator.n_features_in_ = X.shape[1]
        return X, y
    return validate_data(
        estimator, X, y, accept_sparse="csr", dtype=np.float64, y_numeric=y_numeric
    )
