"""Outlier detection."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OutlierMixin
from sklearn.callback import with_callbacks
from sklearn.utils.validation import validate_data

from cvxkernel._arrays import Array, Matrix
from cvxkernel.errors import ModelError
from cvxkernel.estimators.base import KernelEstimator, TrainingSet, is_above_rounding_error
from cvxkernel.estimators.prediction import KernelLike
from cvxkernel.estimators.tasks import FitResults, Task
from cvxkernel.problems.svm_formulations import (
    build_one_class_form,
)
from cvxkernel.solvers.solution import Solution

# Relative to the offset. Rounding must not turn a point on the boundary into an outlier.
_BOUNDARY_TOLERANCE = 1e-11


class KernelOneClass(OutlierMixin, KernelEstimator):
    """The one-class SVM: at most a fraction nu of the weight lies outside. It is `OneClassSVM()`.

    The other arguments are `KernelClassifier`'s.
    """

    nu: float
    _is_nu_optional = False

    def __init__(
        self,
        kernel: KernelLike = "rbf",
        *,
        nu: float = 0.5,
        gamma: float | str = "scale",
        degree: int = 3,
        coef0: float = 0.0,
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

    @with_callbacks
    def fit(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit and certify. y is ignored."""
        return self._fit_or_reset(X, y, sample_weight=sample_weight)

    def _validate_training_data(self, X: Any, y: Any) -> tuple[Matrix, Array]:
        X = validate_data(self, X, accept_sparse="csr", dtype=np.float64)
        return X, np.ones(X.shape[0])

    def _build_tasks(self, training: TrainingSet) -> list[Task]:
        form = build_one_class_form(training.gram, training.weights, self.nu)
        return [Task(np.arange(training.gram.n), lambda C: form)]

    def _compute_normalizer(self, solution: Solution) -> float:
        if solution.status == "optimal" and not is_above_rounding_error(solution, -solution.bias):
            raise ModelError(
                "The fitted function is 0, since the kernel puts the origin among the points. "
                "Use an RBF kernel, or data that is not centred."
            )
        return 1.0

    def _set_fitted_attributes(self, training: TrainingSet, results: FitResults) -> None:
        super()._set_fitted_attributes(training, results)
        self.offset_ = -self.intercept_

    def decision_function(self, X: Any) -> Array:
        """K c + b, which is negative outside. Within rounding of the boundary it is 0."""
        values = self._compute_decision_values(X)[:, 0]
        return np.where(
            np.abs(values) <= _BOUNDARY_TOLERANCE * abs(self.intercept_[0]), 0.0, values
        )

    def score_samples(self, X: Any) -> Array:
        """K c."""
        return self.decision_function(X) + self.offset_

    def predict(self, X: Any) -> Array:
        """+1 inside or on the boundary, and -1 outside."""
        return np.where(self.decision_function(X) >= 0, 1, -1)
