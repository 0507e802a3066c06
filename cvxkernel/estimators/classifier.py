"""Classification with any loss."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from cvxkernel._arrays import Array, Matrix, convert_to_weights, require, require_choice
from cvxkernel.checks.calibration import require_classification_loss
from cvxkernel.errors import CvxKernelError, InputError, ModelError
from cvxkernel.estimators.attributes import expose_after_check
from cvxkernel.estimators.base import (
    CoefficientLayout,
    KernelEstimator,
    TrainingSet,
    is_above_rounding_error,
    stack_coefficients,
)
from cvxkernel.estimators.multioutput import build_rowwise_task
from cvxkernel.estimators.prediction import KernelLike
from cvxkernel.estimators.tasks import FitResults, LossTasks, Task
from cvxkernel.estimators.validation import translate_sklearn_errors, validate_points_and_targets
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.losses.builtin import cache_for_builtin_losses, resolve_loss
from cvxkernel.losses.definition import Loss
from cvxkernel.losses.margin import hinge
from cvxkernel.losses.multiclass import multinomial
from cvxkernel.losses.probability import compute_probability, has_probabilities
from cvxkernel.problems.standard import StandardForm
from cvxkernel.problems.svm_formulations import (
    build_nu_classification_form,
    build_weighted_loss_form,
    compute_pair_indices,
    index_class_pairs,
    index_classes_against_rest,
)
from cvxkernel.solvers.solution import Solution


class KernelClassifier(ClassifierMixin, KernelEstimator):
    """min C sum(v(K c + b, y)) + c'Kc / 2, with y = -1 or +1. By default it is `SVC()`.

    Args:
        loss: A `Loss`, or the name of a built-in one. A row-wise loss, such as "multinomial" or
            "crammer_singer", fits one score per class in a single problem.
        kernel: A `Kernel`, a function k(A, B), "precomputed", or one of scikit-learn's names.
        C: The weight of the loss. `np.inf` constrains each row to minimise it: a hard margin.
        nu: If set, solve the nu form, as `NuSVC` does. C then has no effect.
        gamma: For a named kernel: a number, "scale" or "auto".
        degree: For the kernel "poly".
        coef0: For the kernel "poly".
        fit_intercept: Whether b is free, or 0.
        class_weight: A dict by class, or "balanced".
        multiclass: "ovo", "ovr", or "auto": "ovr" if the loss defines probabilities.
        decision_function_shape: "ovr" for a score per class, or "ovo" for one per pair.
        break_ties: Whether `predict` decides a tied vote by the decision values.
        rank: Use a kernel of at most this rank.
        assume_psd: Skip the check that a precomputed matrix or a function is semidefinite.
        device: "cuda" computes large kernel products on a GPU.
        client: A `dask.distributed.Client`, whose workers compute them.
        tol: The relative gap to certify.
        max_iter: A limit on the solver's iterations; None or -1 for no limit.
        time_limit: Seconds after which the whole fit stops, with a `ConvergenceWarning`.
        verbose: Show a progress bar.
        random_state: The seed for the low-rank kernel.

    Attributes:
        certificate_: The `Certificate`; with several classes, that of all the problems together.
        support_: The rows whose multiplier is not zero.
        support_vectors_: Those rows of X; empty for a precomputed kernel.
        n_support_: Their number in each class.
        dual_coef_: -P on those rows, laid out as in `SVC`, or with one row per class for "ovr".
        intercept_: b for each problem.
        n_iter_: The solver's iterations for each problem.

    Examples:
        >>> KernelClassifier(kernel="linear").fit([[0], [2]], ["no", "yes"]).predict([[3]])
        array(['yes'], dtype='<U3')
    """

    class_weight: Any
    break_ties: bool

    def __init__(
        self,
        loss: str | Loss = "hinge",
        kernel: KernelLike = "rbf",
        *,
        C: float = 1.0,
        nu: float | None = None,
        gamma: float | str = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        fit_intercept: bool = True,
        class_weight: dict[Any, float] | str | None = None,
        multiclass: str = "auto",
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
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

    def _validate_training_data(self, X: Any, y: Any) -> tuple[Matrix, Array]:
        X, y = validate_points_and_targets(self, X, y)
        are_few_integers = y.dtype.kind in "biuf" and (y == np.round(y * 1.0)).all()
        if not (are_few_integers and np.ptp(y * 1.0) < y.size / 4):  # it is slow, and would pass
            check_classification_targets(y)
        return X, y

    def _encode_targets_and_weights(self, y: Array, weights: Array) -> tuple[Array, Array]:
        has_weight = weights > 0
        self.classes_ = np.unique(y[has_weight])
        if len(self.classes_) < 2:
            raise InputError(f"y has only one class with weight, {self.classes_[0]}. It needs two.")
        self.class_weight_ = self._compute_class_weights(y[has_weight], weights[has_weight])
        labels = np.where(has_weight, np.searchsorted(self.classes_, y), 0)
        return labels, weights * self.class_weight_[labels]

    def _compute_class_weights(self, y: Array, weights: Array) -> Array:
        if self.class_weight is None:  # scikit-learn's checks would cost a tenth of a small fit
            return np.ones(len(self.classes_))
        with translate_sklearn_errors():
            class_weights = compute_class_weight(
                self.class_weight, classes=self.classes_, y=y, sample_weight=weights
            )
        is_positive = convert_to_weights(class_weights, len(self.classes_)) > 0
        require(is_positive, class_weights, "class_weight must be positive")
        return class_weights

    def _adapt_to_fold(self, training: TrainingSet) -> TrainingSet:
        classes = self.classes_[np.unique(training.y)]
        if classes.size < 2:
            raise InputError("A training fold has only one class. Use stratified folds.")
        if isinstance(self.class_weight, dict):  # it may name classes that this fold lacks
            self.class_weight = {label: self.class_weight.get(label, 1.0) for label in classes}
        labels, weights = self._encode_targets_and_weights(
            self.classes_[training.y], training.sample_weights
        )
        return replace(training, y=labels, weights=weights)

    def _cache_gram(self, training: TrainingSet) -> TrainingSet:
        is_multiclass = len(self.classes_) > 2 and not hasattr(self, "is_rowwise_")
        return replace(training, gram=training.gram.with_cache()) if is_multiclass else training

    def _build_tasks(self, training: TrainingSet) -> Sequence[Task]:
        loss, labels, class_count = resolve_loss(self.loss), training.y, len(self.classes_)
        require_choice("multiclass", self.multiclass, ("auto", "ovo", "ovr"))
        require_choice("decision_function_shape", self.decision_function_shape, ("ovo", "ovr"))
        nu, has_bias = getattr(self, "nu", None), bool(self.fit_intercept)
        if nu is not None and loss.definition is not hinge.definition:
            raise InputError("nu applies to the hinge loss only.")
        self.__dict__.pop("is_rowwise_", None)  # of a search's previous candidate
        if loss.rowwise:
            require(
                self.multiclass == "auto",
                self.multiclass,
                f"multiclass must be 'auto' for the row-wise loss {loss.name}",
            )
            self.is_pairwise_, self.is_rowwise_, Y = False, True, np.eye(class_count)[labels]
            return [build_rowwise_task(training.gram, loss, Y, training.weights, has_bias)]
        self.is_pairwise_ = (
            class_count == 2
            or self.multiclass == "ovo"
            or (self.multiclass == "auto" and not has_probabilities(loss))
        )
        index_tasks = index_class_pairs if self.is_pairwise_ else index_classes_against_rest
        rows, is_positive, offsets = index_tasks(labels, class_count)
        if nu is None and not any(map(np.ndim, loss.params.values())):
            # The loss is parsed once. Each distinct weight has a term for each sign.
            function = build_function_by_sign(loss)
            require_classification_loss(loss.name, function)
            weights, indices = np.unique(training.weights, return_inverse=True)
            if weights.size > 1:
                function = function.select_rows(np.arange(2 * weights.size) % 2)
            weights, terms = np.repeat(weights, 2), 2 * indices[rows] + is_positive
            return LossTasks(training.gram, function, weights, rows, terms, offsets, has_bias)

        def build_task(rows: Array, signs: Array) -> Task:
            def build_form(C: float) -> StandardForm:
                gram, weights = training.gram.select_submatrix(rows), training.weights[rows]
                if nu is not None:
                    return build_nu_classification_form(gram, signs, weights, nu, has_bias)
                function = loss.build_function(signs.shape, signs)
                return build_weighted_loss_form(gram, function, weights, has_bias, C)

            return Task(rows, build_form)

        signs = np.where(is_positive, 1.0, -1.0)
        return list(map(build_task, np.split(rows, offsets[1:-1]), np.split(signs, offsets[1:-1])))

    def _compute_normalizer(self, solution: Solution) -> float:
        if getattr(self, "nu", None) is None:
            return 1.0
        margin = float(solution.standard[1].beta[-1])  # type: ignore[index]
        if is_above_rounding_error(solution, margin):
            return margin
        return np.inf  # a margin of 0, which `_replace_zero_margins` handles

    def _replace_zero_margins(self, training: TrainingSet, results: FitResults) -> None:
        """A nu problem with a margin of 0 has no classifier, so it predicts its heavier side."""
        indices = np.flatnonzero(np.isinf(results.normalizers)).tolist()
        if len(indices) == results.task_count:
            self._raise_zero_margin(results.solutions[0])
        for index in indices:
            rows, solution = results.rows[results.get_entries(index)], results.solutions[index]
            signs = -solution.standard[0].Z[:, -1]  # type: ignore[index]
            self.intercept_[index] = 1.0 if training.weights[rows] @ signs >= 0 else -1.0
        if indices:
            labels = self.classes_.tolist()
            problems: list[Any] = list(combinations(labels, 2)) if self.is_pairwise_ else labels
            warnings.warn(
                f"With nu = {self.nu:g} the margin is 0 for {[problems[i] for i in indices]}, so "
                f"each of those problems always predicts its side with more weight. Raise nu.",
                stacklevel=7,
            )

    def _set_fitted_attributes(self, training: TrainingSet, results: FitResults) -> None:
        super()._set_fitted_attributes(training, results)
        self._replace_zero_margins(training, results)
        labels = training.y[np.searchsorted(training.rows, self.support_)]
        self.n_support_ = np.bincount(labels, minlength=len(self.classes_))

    def _raise_zero_margin(self, solution: Solution) -> NoReturn:
        if solution.status == "user_limit":
            raise ModelError(f"No margin was found, so there is no classifier. {solution.reason}")
        raise ModelError(
            f"With nu = {self.nu:g} the margin is 0, so there is no classifier. Raise nu."
        )

    def _arrange_coefficients(
        self, training: TrainingSet, results: FitResults
    ) -> CoefficientLayout:
        if not self.is_pairwise_:
            return super()._arrange_coefficients(training, results)
        class_count, labels = len(self.classes_), training.y
        # As in SVC, a row has one coefficient against each of the other classes.
        dual_coef, c = np.zeros((2, labels.size, class_count - 1))
        first, second = (k[results.task_indices] for k in np.triu_indices(class_count, 1))
        indices = results.rows, np.where(labels[results.rows] == first, second - 1, first)
        dual_coef[indices], c[indices] = results.compute_dual_coef(), results.c
        is_support = dual_coef.any(axis=1)
        rows_by_class = [np.flatnonzero(labels == k) for k in range(class_count)]
        if class_count == 2 or training.gram.features is not None:
            parts = [stack_coefficients(training, results)]
        else:
            pairs = zip(rows_by_class, compute_pair_indices(class_count), strict=True)
            parts = [(c[rows], rows, tasks) for rows, tasks in pairs]
        support = np.concatenate([rows[is_support[rows]] for rows in rows_by_class])
        return support, dual_coef[support].T, parts

    def _count_votes(self, decisions: Array) -> tuple[Array, Array]:
        """Each class's wins against the others, and its summed decision values."""
        first, second = (
            np.eye(len(self.classes_))[k] for k in np.triu_indices(len(self.classes_), 1)
        )
        wins = decisions > 0
        return wins @ first + ~wins @ second, decisions @ (first - second)

    def decision_function(self, X: Any) -> Array:
        """K c + b; with several classes, a score for each class or pair, as in `SVC`."""
        decisions = self._compute_decision_values(X)
        if len(self.classes_) == 2:
            return _compute_binary_margin(decisions)
        if not self.is_pairwise_ or self.decision_function_shape == "ovo":
            return decisions
        votes, confidences = self._count_votes(decisions)
        return votes + confidences / (3 * (np.abs(confidences) + 1))

    def predict(self, X: Any) -> Array:
        """The class of each row."""
        if self.break_ties and self.decision_function_shape == "ovo":
            raise InputError("break_ties must be False when decision_function_shape is 'ovo'.")
        if self.break_ties and len(getattr(self, "classes_", ())) > 2:
            return self.classes_[self.decision_function(X).argmax(axis=1)]
        decisions = self._compute_decision_values(X)
        if len(self.classes_) == 2:
            return self.classes_[(_compute_binary_margin(decisions) > 0).astype(int)]
        scores = self._count_votes(decisions)[0] if self.is_pairwise_ else decisions
        return self.classes_[scores.argmax(axis=1)]

    def score(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy of `predict`."""
        predictions = self.predict(X)
        with translate_sklearn_errors():
            return accuracy_score(y, predictions, sample_weight=sample_weight)

    def _has_probabilities(self) -> bool:
        multiclass, loss = map(self._get_fitted_param, ("multiclass", "loss"))
        if resolve_loss(loss).rowwise:
            return resolve_loss(loss).definition is multinomial.definition
        is_voting = multiclass == "ovo" and len(getattr(self, "classes_", ())) > 2
        return has_probabilities(resolve_loss(loss)) and not is_voting

    def _require_probabilities(self) -> None:
        try:
            if self._has_probabilities():
                return
        except CvxKernelError as error:
            raise AttributeError(f"predict_proba is not available. {error}") from error
        raise AttributeError(
            f"predict_proba is not available with loss={self.loss!r} and multiclass="
            f"{self.multiclass!r}. Use sklearn.calibration.CalibratedClassifierCV(estimator, "
            f"ensemble=False), or loss='logistic' with multiclass='auto'."
        )

    @expose_after_check(_require_probabilities)
    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))

    @expose_after_check(_require_probabilities)
    def predict_proba(self, X: Any) -> Array:
        """The probabilities for which the decision values would minimise the expected loss."""
        decisions = self._compute_decision_values(X)
        if resolve_loss(self._get_fitted_param("loss")).rowwise:
            return softmax(decisions, axis=1)
        if len(self.classes_) == 2:
            decisions = np.hstack([-decisions, decisions])
        probabilities = (
            compute_probability(resolve_loss(self._get_fitted_param("loss")), decisions)
            + np.finfo(float).tiny
        )
        return probabilities / probabilities.sum(axis=1, keepdims=True)


def _compute_binary_margin(decisions: Array) -> Array:
    """A row-wise loss gives each of the two classes a score."""
    return decisions[:, 1] - decisions[:, 0] if decisions.shape[1] == 2 else decisions[:, 0]


@cache_for_builtin_losses
def build_function_by_sign(loss: Loss) -> ScalarFunction:
    """v(., -1) and v(., 1)."""
    return loss.build_function((2,), [-1.0, 1.0])
