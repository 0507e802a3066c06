"""Regression with any loss."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from cvxkernel._arrays import Array, Matrix
from cvxkernel.errors import InputError
from cvxkernel.estimators.base import KernelEstimator, TrainingSet, is_default
from cvxkernel.estimators.multioutput import build_column_tasks, build_rowwise_task
from cvxkernel.estimators.prediction import KernelLike
from cvxkernel.estimators.tasks import Task, TaskResult
from cvxkernel.estimators.validation import translate_sklearn_errors, validate_points_and_targets
from cvxkernel.estimators.zero_width_tube import solve_zero_width_tube
from cvxkernel.losses.arguments import convert_to_targets
from cvxkernel.losses.builtin import resolve_loss
from cvxkernel.losses.definition import Loss
from cvxkernel.losses.insensitive import epsilon_insensitive
from cvxkernel.problems.standard import Point, StandardForm
from cvxkernel.problems.svm_formulations import (
    build_nu_regression_form,
)
from cvxkernel.solvers.monitor import Monitor


class KernelRegressor(RegressorMixin, KernelEstimator):
    """min C sum(v(K c + b, y)) + c'Kc / 2. By default it is `SVR()`.

    It takes `KernelClassifier`'s arguments, apart from those about classes. Each column of y is
    an output, unless the loss reads several columns, as `interval` does. A row-wise loss fits the
    outputs jointly. `predict` gives K c + b, which for
    `poisson` is the logarithm of the mean.

    Args:
        epsilon: The eps of a loss that is given by name.
        nu: If set, the tube's width is fitted, as in `NuSVR`.

    Examples:
        >>> line = KernelRegressor("squared", "linear", C=1e9).fit([[0], [1]], [1, 3])
        >>> line.predict([[2]]).round(6)
        array([5.])
    """

    def __init__(
        self,
        loss: str | Loss = "epsilon_insensitive",
        kernel: KernelLike = "rbf",
        *,
        C: float = 1.0,
        epsilon: float = 0.1,
        nu: float | None = None,
        gamma: float | str = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        fit_intercept: bool = True,
        rank: int | None = None,
        assume_psd: bool = False,
        device: str = "cpu",
        client: Any = None,
        tol: float = 1e-6,
        max_iter: int | None = None,
        time_limit: float | None = None,
        verbose: int = False,
        random_state: Any = 0,
    ) -> None:
        self._store_parameters(locals())

    def _resolve_loss(self) -> Loss:
        loss = resolve_loss(self.loss)
        takes_epsilon = isinstance(self.loss, str) and "eps" in loss.parameter_names
        if not isinstance(self.loss, str) and not is_default(self.epsilon, 0.1):
            raise InputError(
                "epsilon applies only to a named loss. Set a Loss's own eps by with_params; "
                "a search sets it as loss__eps."
            )
        return loss.with_params(eps=self.epsilon) if takes_epsilon else loss

    def _validate_training_data(self, X: Any, y: Any) -> tuple[Matrix, Array]:
        loss = self._resolve_loss()
        has_columns = y is not None and np.ndim(np.asarray(y)) >= 2 and np.shape(y)[1] != 1
        if not has_columns:
            return validate_points_and_targets(self, X, y, y_numeric=True)
        X = validate_data(self, X, accept_sparse="csr", dtype=np.float64)
        y = convert_to_targets(y, loss.targets, loss.name)
        if len(y) != X.shape[0]:
            raise InputError(
                f"X has {X.shape[0]} rows and y has {len(y)}: their lengths must agree."
            )
        return X, y

    def _build_tasks(self, training: TrainingSet) -> Sequence[Task]:
        loss, nu, has_bias = (
            self._resolve_loss(),
            getattr(self, "nu", None),
            bool(self.fit_intercept),
        )
        gram, rows, weights = training.gram, np.arange(training.gram.n), training.weights
        if nu is None and loss.rowwise:
            return [build_rowwise_task(gram, loss, training.y, weights, has_bias)]
        if nu is None:
            return build_column_tasks(gram, loss, training.y, weights, has_bias)
        if loss.definition is not epsilon_insensitive.definition:
            raise InputError("nu applies to the epsilon-insensitive loss only.")

        def build_form(y: Array, C: float) -> StandardForm:
            return build_nu_regression_form(gram, y, C * weights, nu, has_bias)

        columns = training.y.astype(float).reshape(gram.n, -1).T
        return [Task(rows, partial(build_form, y)) for y in columns]

    def _cache_gram(self, training: TrainingSet) -> TrainingSet:
        has_several_tasks = training.y.ndim > 1 and len(self._build_tasks(training)) > 1
        return replace(training, gram=training.gram.with_cache()) if has_several_tasks else training

    def _solve_task(
        self,
        rows: Array,
        form: StandardForm,
        tol: float,
        start: Point | None = None,
        monitor: Monitor | None = None,
    ) -> TaskResult:
        if getattr(self, "nu", None) is not None and not form.gram.is_small:
            start = solve_zero_width_tube(form, tol, monitor or self._make_monitor()) or start
        return super()._solve_task(rows, form, tol, start, monitor)

    def score(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> float:
        """The coefficient of determination of `predict`."""
        predictions = self.predict(X)
        with translate_sklearn_errors():
            return r2_score(y, predictions, sample_weight=sample_weight)

    def predict(self, X: Any) -> Array:
        """K c + b at each row, with a column for each output if there are several."""
        values = self._compute_decision_values(X)
        return values[:, 0] if values.shape[1] == 1 else values

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
