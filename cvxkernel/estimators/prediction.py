"""What a fitted estimator computes from its function: decision values, gradients and weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError as SklearnNotFittedError
from sklearn.utils.validation import validate_data

from cvxkernel._arrays import Array, Matrix
from cvxkernel._tables import align_columns, restore_column_order
from cvxkernel.errors import InputError, ModelError
from cvxkernel.estimators.attributes import compute_linear_weights, match_sparsity
from cvxkernel.estimators.validation import (
    is_float_matrix,
    translate_sklearn_errors,
)
from cvxkernel.kernels.base import Kernel
from cvxkernel.kernels.dot import Linear
from cvxkernel.kernels.expansion import ExpansionSum
from cvxkernel.kernels.objects import convert_to_objects, is_object_array

KernelLike = str | Kernel | Callable[[Array, Array], Array]


class NotFittedError(ModelError, SklearnNotFittedError):
    """The estimator has not been fitted."""


class PredictionMixin:
    """A fit sets `_function`, which has one output for each entry of `intercept_`."""

    kernel: KernelLike
    n_features_in_: int
    intercept_: Array
    _function: ExpansionSum

    @property
    def coef_(self) -> Matrix:
        """For a linear kernel, the read-only weights of the features, one row for each problem."""
        self._require_fitted()
        kernel = self._function.parts[0][0].kernel
        if type(kernel) is not Linear:
            raise AttributeError(f"coef_ needs the linear kernel, but kernel={self.kernel!r}.")
        weights = compute_linear_weights(self._function, kernel)
        weights.flags.writeable = False
        return match_sparsity(weights, getattr(self, "support_vectors_", None))

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call 'fit' first.")

    def _compute_decision_values(self, X: Any) -> Array:
        """One column for each task."""
        points = self._validate_new_points(X)
        return self._function(points) + self.intercept_

    def predict_gradient(self, X: Any) -> Array:
        """The gradient of K c + b at each row, with a last axis for the features.

        With several binary problems or outputs, the middle axis follows `intercept_`.
        """
        points = self._validate_new_points(X)
        gradient = self._function.compute_gradient(points)
        gradient = restore_column_order(gradient, X, self._get_fitted_column_names())
        return gradient[:, 0] if gradient.shape[1] == 1 else gradient

    def _get_fitted_column_names(self) -> Any:
        """Files from before `column_names_` have only `feature_names_in_`."""
        return vars(self).get("column_names_", vars(self).get("feature_names_in_"))

    def _validate_new_points(self, X: Any) -> Matrix:
        self._require_fitted()
        X = align_columns(X, self._get_fitted_column_names())
        if is_object_array(self._function.parts[0][0].centres):
            return convert_to_objects(X)
        with translate_sklearn_errors():
            shape: tuple[int, ...] = np.shape(X) if self._is_precomputed else ()
        if len(shape) == 2 and shape[1] != self.n_features_in_:
            raise InputError(
                f"X has {shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input: a precomputed kernel must have the "
                f"shape (n_new, {self.n_features_in_})."
            )
        # validate_data costs as much as predicting one row, so skip it where it has no effect.
        is_valid_array = is_float_matrix(X) and X.shape[1] == self.n_features_in_
        if not is_valid_array or hasattr(self, "feature_names_in_"):
            with translate_sklearn_errors():
                X = validate_data(self, X, accept_sparse="csr", reset=False)
        return X

    @property
    def _is_precomputed(self) -> bool:
        return isinstance(self.kernel, str) and self.kernel == "precomputed"

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_function")
