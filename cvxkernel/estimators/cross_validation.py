"""The scores of one candidate of a search, along a warm-started path of C for each fold."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cvxkernel._arrays import Array, Matrix
from cvxkernel._progress import AdvanceProgress
from cvxkernel.errors import InputError
from cvxkernel.estimators.base import KernelEstimator, TrainingSet, is_default
from cvxkernel.estimators.folds import Fold
from cvxkernel.estimators.scoring import Scorer
from cvxkernel.estimators.tasks import FitResults, LossTasks, Task
from cvxkernel.kernels.distance_cache import DistanceCache, is_shareable
from cvxkernel.kernels.gram import Gram
from cvxkernel.operators.base import scatter_rows
from cvxkernel.problems.standard import Point
from cvxkernel.solvers.batch.leave_one_out import compute_left_out_values
from cvxkernel.solvers.batch.solver import solve_batch

# Where a path starts: the multipliers of a batch, or a point for each task.
WarmStart = Array | list[Point] | None
_MAX_STACKED_ENTRIES = 2**23  # bounds the coefficients and decision values of one product
_MAX_BATCH_ENTRIES = 2**22  # bounds the entries, times the values of C, of one batch's results


class FoldEstimator(KernelEstimator):
    """An estimator of which a scorer gets copies. Most scorers need only their decision values."""

    # A fold's test rows and their decision values.
    _cached_decision_values: tuple[Matrix, Array] | None = None

    def _compute_decision_values(self, X: Any) -> Array:
        cached = self._cached_decision_values
        return cached[1] if cached and X is cached[0] else super()._compute_decision_values(X)

    def _defer_fit(self, fit: Callable[[Self], None], X: Matrix, decisions: Array) -> Self:
        """A copy that has `decisions` for X, and calls `fit` if another attribute is read."""
        estimator = copy.copy(self)
        estimator.__dict__.update(_deferred_fit=fit, _cached_decision_values=(X, decisions))
        return estimator

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            is_fitted_name = name == "_function" or (name[-1:] == "_" and name[0] != "_")
            if is_fitted_name and (fit := vars(self).pop("_deferred_fit", None)):
                fit(self)
            return object.__getattribute__(self, name)

    def _is_kernel_shared(self) -> bool:
        """Whether the kernel is independent of the training rows, and so equal in all folds."""
        if self._is_precomputed:
            return True
        has_gamma = isinstance(self.kernel, str) and self.kernel != "linear"
        return self.rank is None and not (has_gamma and is_default(self.gamma, "scale"))


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """`estimator` has the candidate's parameters, `training` all rows, and `Cs` is increasing."""

    estimator: FoldEstimator
    training: TrainingSet
    Cs: Array
    scorer: Scorer
    tol: float
    distances: DistanceCache

    def score_fold(
        self, fold: Fold, start: WarmStart, advance: AdvanceProgress
    ) -> tuple[Array, WarmStart]:
        """The score of each C, and the first solution."""
        estimator, models = copy.copy(self.estimator), []
        training, whole_gram = self._make_fold_training(estimator, fold)
        tasks, scores = estimator._build_tasks(training), list[float]()
        model_size = len(tasks) * max(self.training.gram.n, fold.test.size)
        for index, results in enumerate(self._solve_path(estimator, training, tasks, start)):
            start = start if index else _get_warm_start(results)
            models.append(results)
            if model_size * (len(models) + 1) > _MAX_STACKED_ENTRIES or index == self.Cs.size - 1:
                scores += self._score_models(estimator, training, whole_gram, models, fold)
                models = []
            advance(1, f"C = {self.Cs[index]:.3g}")
        return np.array(scores), start

    def _make_fold_training(
        self, estimator: FoldEstimator, fold: Fold
    ) -> tuple[TrainingSet, Gram | None]:
        """What `fit` would build from the fold's training rows alone, with `estimator` adapted.

        Also returns the fold's kernel on all rows, if that is at hand.
        """
        whole, train_rows = self.training, fold.get_train_rows()
        indices = np.searchsorted(whole.rows, train_rows[np.isin(train_rows, whole.rows)])
        if indices.size == 0:
            raise InputError("A training fold has no row with weight. Drop those rows, or set cv=.")
        sample_weights, whole_gram = whole.sample_weights[indices], None
        if estimator._is_kernel_shared():
            whole_gram = whole.gram
            gram = whole_gram.select_submatrix(indices)
        else:
            assert whole.gram.X is not None
            X, kernel = whole.gram.X[indices], whole.gram.kernel
            if isinstance(estimator.kernel, str):
                kernel = estimator._make_kernel(X, sample_weights)
            if is_shareable(whole.gram):
                whole_gram = self.distances.attach_matrix(Gram(whole.gram.X, kernel))
                gram = whole_gram.select_submatrix(indices)
            else:  # the final fit checks the matrix of all rows, of which this is a submatrix
                gram = Gram(
                    X,
                    kernel,
                    estimator.rank,
                    estimator.random_state,
                    assume_psd=True,
                    device=estimator.device,
                    client=estimator.client,
                )
        training = TrainingSet(
            gram, whole.y[indices], whole.weights[indices], sample_weights, whole.rows[indices]
        )
        return estimator._adapt_to_fold(training), whole_gram

    def _solve_path(
        self,
        estimator: FoldEstimator,
        training: TrainingSet,
        tasks: Sequence[Task],
        start: WarmStart,
    ) -> Iterator[FitResults]:
        """The fits for each C in turn. With lam = 1 / C, all of them share one parsed loss."""
        if batch := estimator._build_batch(tasks, 1.0, self.Cs.size):
            is_usable = isinstance(start, np.ndarray) and start.size == batch.rows.size
            p, step = (
                np.asarray(start) if is_usable else None,
                1 + _MAX_BATCH_ENTRIES // batch.rows.size,
            )
            for Cs in np.array_split(self.Cs, -(-self.Cs.size // step)):
                solutions = solve_batch(
                    batch, 1 / Cs, self.tol, estimator._make_fallback(self.tol), p
                )
                p = solutions[-1].point.p
                yield from map(partial(FitResults.from_batch, batch), solutions)
            return
        if (gram := training.gram.with_cache(len(tasks) * self.Cs.size)) is not training.gram:
            tasks = estimator._build_tasks(replace(training, gram=gram))
        forms = [(task.rows, task.build_form(1.0)) for task in tasks]
        starts: list[Any] = [None] * len(forms)
        shapes = [list(map(np.size, form.origin)) for _, form in forms]
        if isinstance(start, list) and [list(map(np.size, point)) for point in start] == shapes:
            starts = start
        for C in self.Cs:
            results = [
                estimator._solve_task(rows, replace(form, lam=1 / C), self.tol, point)
                for (rows, form), point in zip(forms, starts, strict=True)
            ]
            starts = [
                result.solution.standard and result.solution.standard[1] for result in results
            ]
            yield FitResults.from_tasks(results)

    def _score_models(
        self,
        estimator: FoldEstimator,
        training: TrainingSet,
        whole_gram: Gram | None,
        models: list[FitResults],
        fold: Fold,
    ) -> list[float]:
        """The score of each model. One pass over the kernel serves them all."""
        if training.gram.n * models[0].task_count > _MAX_STACKED_ENTRIES or any(
            np.isinf(model.normalizers).any() for model in models
        ):  # the estimator's own layout is sparser, and it handles a margin of 0
            fitted = [copy.copy(estimator) for _ in models]
            for each, model in zip(fitted, models, strict=True):
                each._set_fitted_attributes(training, model)
        else:
            c = np.hstack([model.stack_by_task(model.c, training.gram.n) for model in models])
            rows = self.training.rows
            if whole_gram and whole_gram.operator.is_dense and np.isin(fold.test, rows).all():
                c = scatter_rows(c, np.searchsorted(rows, training.rows), rows.size)
                values = whole_gram.operator.to_array()[np.searchsorted(rows, fold.test)] @ c
            else:
                values = estimator._build_expansion(training, c)(fold.X)
            fitted = [
                estimator._defer_fit(
                    partial(_set_attributes, training, model), fold.X, part + model.intercepts
                )
                for model, part in zip(models, np.hsplit(values, len(models)), strict=True)
            ]
        return [self.scorer(each, fold.X, fold.y, **fold.score_params) for each in fitted]

    def score_left_out_rows(self, folds: list[Fold], X: Matrix, y: Array) -> Iterator[Array] | None:
        """For each C, the scores of leave-one-out; None unless fits differ only in their rows."""
        estimator, training = copy.copy(self.estimator), self.training
        class_weight = getattr(estimator, "class_weight", None)
        has_single_row_class = hasattr(estimator, "classes_") and np.bincount(training.y).min() < 2
        if (
            not estimator._is_kernel_shared()
            or isinstance(class_weight, str)
            or has_single_row_class
        ):
            return None
        tasks = estimator._build_tasks(training)
        if not isinstance(tasks, LossTasks) or training.rows.size < len(folds):
            return None
        return (
            self._score_rows(estimator, folds, X, y, C, self._predict_left_out(tasks, C, results))
            for C, results in zip(
                self.Cs, self._solve_path(estimator, training, tasks, None), strict=True
            )
        )

    def _predict_left_out(self, tasks: LossTasks, C: float, results: FitResults) -> Array:
        """Each row's decision values without it. A task that lacks the row does not change."""
        gram, batch = self.training.gram, tasks.build_batch(1.0)
        decisions = gram.multiply(results.stack_by_task(results.c, gram.n)) + results.intercepts
        fallback = self.estimator._make_fallback(self.tol)
        for index in range(results.task_count):
            entries = results.get_entries(index)
            beta = results.intercepts[[index]][: batch.has_bias]
            point = Point(results.c[entries], beta, results.p[entries])
            decisions[results.rows[entries], index] = compute_left_out_values(
                batch.build_form(index, 1 / C), point, self.tol, fallback
            )
        return decisions

    def _score_rows(
        self,
        estimator: FoldEstimator,
        folds: list[Fold],
        X: Matrix,
        y: Array,
        C: float,
        decisions: Array,
    ) -> Array:
        def refit(fold: Fold, fold_estimator: FoldEstimator) -> None:
            training, _ = self._make_fold_training(fold_estimator, fold)
            tasks, single = fold_estimator._build_tasks(training), replace(self, Cs=np.array([C]))
            (results,) = single._solve_path(fold_estimator, training, tasks, None)
            fold_estimator._set_fitted_attributes(training, results)

        whole = copy.copy(estimator)
        whole._cached_decision_values = X, decisions
        if (scores := self.scorer.score_rows(whole, X, y)) is not None:
            return scores
        return np.array([
            self.scorer(
                estimator._defer_fit(partial(refit, fold), fold.X, decisions[fold.test]),
                fold.X, fold.y, **fold.score_params,
            )
            for fold in folds
        ])  # fmt: skip


def _set_attributes(training: TrainingSet, results: FitResults, estimator: FoldEstimator) -> None:
    estimator._set_fitted_attributes(training, results)


def _get_warm_start(results: FitResults) -> WarmStart:
    if len(results.solutions) * results.output_count < results.task_count:
        return results.p.copy()
    return [s.standard[1] for s in results.solutions.values() if s.standard]
