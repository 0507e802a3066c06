"""The scorer of a search."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from numbers import Real
from typing import Any

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring

from cvxkernel._arrays import Array, require_signature
from cvxkernel.errors import InputTypeError
from cvxkernel.estimators.validation import translate_sklearn_errors

# By scorer name, the score of a single row from its prediction and its target.
_ROW_SCORES: dict[str, Callable[[Array, Array], Array]] = {
    "accuracy": np.equal,
    "neg_mean_absolute_error": lambda predicted, y: -np.abs(predicted - y),
    "neg_mean_squared_error": lambda predicted, y: -np.square(predicted - y),
    "neg_root_mean_squared_error": lambda predicted, y: -np.abs(predicted - y),
}


@dataclass(frozen=True)
class Scorer:
    """A scikit-learn scorer, with the configuration of the thread that made it."""

    function: Callable[..., Any]
    name: str | None
    config: dict[str, Any]

    def __call__(self, estimator: Any, X: Any, y: Array, **params: Any) -> float:
        if self.name == "accuracy" and is_classifier(estimator):  # without the slow checks of y
            return float(np.average(estimator.predict(X) == y, weights=params.get("sample_weight")))
        with config_context(**self.config):
            score = self.function(estimator, X, y, **params)
        if not isinstance(score, Real) and getattr(score, "shape", None) != ():
            raise InputTypeError(f"scoring must return one number, not {type(score).__name__}.")
        return float(score)

    def score_rows(self, estimator: Any, X: Any, y: Array) -> Array | None:
        """The score of each row alone, if one call of `predict` gives them all."""
        is_defined = y.ndim == 1 and (self.name == "accuracy") == is_classifier(estimator)
        if self.name not in _ROW_SCORES or not is_defined:
            return None
        return _ROW_SCORES[self.name](estimator.predict(X), y).astype(float)


def make_scorer(
    estimator: Any, scoring: Any, score_params: dict[str, Any], is_routed: bool
) -> tuple[Scorer, dict[str, Any]]:
    """The scorer, and its keyword arguments: without weights if it takes none and is not routed."""
    if not (callable(scoring) or isinstance(scoring, str | None)):
        raise InputTypeError(f"scoring must be one name or scorer, not {scoring!r}.")
    with translate_sklearn_errors():
        function = check_scoring(estimator, scoring)
    if "sample_weight" in score_params and not is_routed and not _accepts_weights(function):
        warnings.warn(
            f"The scoring {function} does not support sample_weight, so the folds are fitted with "
            f"weights and scored without them.",
            stacklevel=2,
        )
        score_params = {k: value for k, value in score_params.items() if k != "sample_weight"}
    if callable(scoring):
        name = f"scoring({', '.join(['estimator', 'X', 'y', *score_params])})"
        require_signature(name, scoring, 3, **score_params)
    return Scorer(
        function, scoring if isinstance(scoring, str) else None, get_config()
    ), score_params


def _accepts_weights(function: Any) -> bool:
    """The test of `GridSearchCV`. The signature of a scorer object does not show its metric's."""
    if hasattr(function, "_accept_sample_weight"):
        return bool(function._accept_sample_weight())
    return "sample_weight" in signature(function).parameters
