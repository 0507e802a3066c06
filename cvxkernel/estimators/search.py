"""Choosing C and the parameters of the kernel and of the loss by cross-validation."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from joblib import effective_n_jobs
from numpy.typing import ArrayLike
from sklearn.base import is_classifier
from sklearn.callback import with_callbacks
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.parallel import Parallel, delayed

from cvxkernel._arrays import Array, Matrix, convert_to_weights, require
from cvxkernel._progress import AdvanceProgress, show_progress
from cvxkernel._threads import use_serial_blas
from cvxkernel.errors import InputError, InputTypeError
from cvxkernel.estimators.base import TrainingSet, is_routing_enabled
from cvxkernel.estimators.classifier import KernelClassifier
from cvxkernel.estimators.cross_validation import CrossValidation, FoldEstimator, WarmStart
from cvxkernel.estimators.fold_scoring import score_fold, score_folds_in_threads
from cvxkernel.estimators.folds import Fold, is_leave_one_out, make_folds
from cvxkernel.estimators.grid import Candidate, build_cv_results, list_candidates, select_best
from cvxkernel.estimators.prediction import KernelLike
from cvxkernel.estimators.regressor import KernelRegressor
from cvxkernel.estimators.scoring import Scorer, make_scorer
from cvxkernel.kernels.distance_cache import DistanceCache
from cvxkernel.kernels.gram import Gram
from cvxkernel.losses.definition import Loss
from cvxkernel.operators.dense import READ_COST
from cvxkernel.solvers.batch.leave_one_out import get_refit_tolerance
from cvxkernel.solvers.batch.solver import COMPILATION_POLICY

# Candidates are scored together until their kernels take this much memory, so that the threads
# have many small steps to divide evenly.
_MAX_GROUP_BYTES = 2**27
ParamGrid = dict[str, Any] | list[dict[str, Any]] | None


class _CrossValidatedEstimator(FoldEstimator):
    Cs: Any
    param_grid: ParamGrid
    cv: Any
    cv_tol: float
    scoring: Any
    n_jobs: int | None
    __metadata_request__fit: ClassVar = {"groups": True}  # as scikit-learn's group splitters do

    @with_callbacks
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        **params: Any,
    ) -> Self:
        """Score each setting on each fold, then fit all rows with the best. `groups` goes to `cv`.

        With metadata routing enabled, `params` go to the splitter or scorer that requests them.
        """
        if params and not is_routing_enabled():
            raise InputTypeError(
                f"fit takes {min(params)}= only with sklearn.set_config("
                f"enable_metadata_routing=True)."
            )
        return self._fit_or_reset(X, y, sample_weight=sample_weight, groups=groups, **params)

    def get_metadata_routing(self) -> MetadataRouter:
        """Routes the metadata of `fit` to the splitter and to a scorer object."""
        router = super().get_metadata_routing()
        router.add(
            splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split")
        )
        return router.add(
            scorer=self.scoring, method_mapping=MethodMapping().add(caller="fit", callee="score")
        )

    def _is_scorer_routed(self) -> bool:
        """A name or a function cannot request metadata."""
        return is_routing_enabled() and hasattr(self.scoring, "get_metadata_routing")

    def _route_to_folds(self, metadata: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The keyword arguments of the splitter and of the scorer."""
        split_params = {"groups": metadata.get("groups")}
        score_params = {name: value for name, value in metadata.items() if name == "sample_weight"}
        if is_routing_enabled():
            routed = process_routing(self, "fit", **metadata)
            split_params |= routed.splitter.split
            if self._is_scorer_routed():
                score_params = dict(routed.scorer.score)
        return split_params, score_params

    def _validate_settings(self) -> None:
        super()._validate_settings()
        is_fraction = isinstance(self.cv_tol, Real) and 0 <= self.cv_tol < 1
        require(is_fraction, repr(self.cv_tol), "cv_tol must be between 0 and 1")
        is_count = self.n_jobs is None or (isinstance(self.n_jobs, Integral) and self.n_jobs != 0)
        require(is_count, repr(self.n_jobs), "n_jobs must be None or a non-zero integer")

    def _list_candidates(self) -> list[Candidate]:
        return list_candidates(self.param_grid, self.Cs, set(vars(self)))

    def _apply_candidate(self, params: dict[str, Any]) -> None:
        """Set the parameters of a candidate in place of those of the one before."""
        self.__dict__.update(self._given_params)
        if params:
            self.set_params(**params)

    def _run_fit(self, X: Any, y: Any, metadata: dict[str, Any]) -> None:
        """The steps of a fit read a candidate's parameters from this object, until it returns."""
        candidates = self._list_candidates()
        has_kernel_params = any(candidate.kernel_key for candidate in candidates)
        if self._is_precomputed and has_kernel_params:
            raise InputError("With kernel='precomputed', param_grid cannot search the kernel.")
        names = {name.partition("__")[0] for each in candidates for name in each.params}
        self._given_params = {name: getattr(self, name) for name in names}
        try:
            for candidate in reversed(candidates):  # refuses invalid values before any solve
                self._apply_candidate(candidate.params)
                self._validate_settings()
            super()._run_fit(X, y, metadata)
        finally:
            self.__dict__.update(self.__dict__.pop("_given_params"))

    def _get_fitted_param(self, name: str) -> Any:
        """The value with the best candidate's parameters, once there is one."""
        params = vars(self).get("best_params_", {})
        params = {key: value for key, value in params.items() if key.partition("__")[0] == name}
        return getattr(copy.copy(self).set_params(**params) if params else self, name)

    def _select_C(
        self, training: TrainingSet, X: Matrix, y: Array, metadata: dict[str, Any]
    ) -> tuple[float, TrainingSet]:
        candidates, (split_params, score_params) = (
            self._list_candidates(),
            self._route_to_folds(metadata),
        )
        scorer, score_params = make_scorer(
            self, self._get_scoring(), score_params, self._is_scorer_routed()
        )
        folds = make_folds(self.cv, X, y, is_classifier(self), split_params, score_params)
        weights = convert_to_weights(metadata.get("sample_weight"), X.shape[0])
        # Candidates with the same kernel are consecutive, so that they share its matrix.
        keys = [candidate.kernel_key for candidate in candidates]
        order = sorted(range(len(keys)), key=lambda index: keys.index(keys[index]))
        scores: list[Any] = [None] * len(candidates)
        starts: list[WarmStart] = [None] * len(folds)
        distances, current, current_key = DistanceCache(), training, None

        def prepare_candidate(index: int) -> TrainingSet:
            """Apply the candidate, and return its training set."""
            nonlocal current, current_key
            self._apply_candidate(candidates[index].params)
            targets, all_weights = self._encode_targets_and_weights(y, weights)
            if current_key not in (None, keys[index]):
                current, names = training, vars(self).get("column_names_")  # frees the old matrix
                vars(self).pop("gamma_", None)
                current = self._build_training_set(X, targets, all_weights, weights, names)
            current = replace(current, weights=all_weights[current.rows])
            if current_key != keys[index] and self._is_kernel_shared():
                if len(set(keys)) > 1:
                    current = replace(current, gram=distances.attach_matrix(current.gram))
                gram = self._share_gram(current, len(folds) * candidates[index].Cs.size)
                current = replace(current, gram=gram)
            current_key = keys[index]
            return current

        fit_count = len(folds) * sum(candidate.Cs.size for candidate in candidates)
        problem_count = fit_count * len(self._build_tasks(training))
        COMPILATION_POLICY.record_problems(problem_count, training.gram.is_small)
        with show_progress(bool(self.verbose), "Searching", fit_count, "fit") as advance:
            group: dict[int, CrossValidation] = {}
            for index in order:
                Cs = candidates[index].Cs
                group[index] = self._make_validation(
                    prepare_candidate(index), Cs, scorer, distances
                )
                is_full = _count_cached_bytes(group.values()) > _MAX_GROUP_BYTES
                if is_full or index == order[-1] or is_leave_one_out(self.cv):
                    tables = self._score_folds(list(group.values()), folds, starts, X, y, advance)
                    for member, table in zip(group, tables, strict=True):
                        scores[member] = table[:, np.argsort(np.argsort(candidates[member].Cs))]
                    group.clear()
        index, column = select_best(candidates, scores)
        best_training = prepare_candidate(index)
        self.Cs_, self.scores_ = candidates[index].Cs, scores[index]
        self.C_, self.best_score_ = float(self.Cs_[column]), float(self.scores_[:, column].mean())
        self.best_params_ = {"C": self.C_, **candidates[index].params}
        self.cv_results_ = build_cv_results(candidates, scores)
        return self.C_, best_training

    def _get_scoring(self) -> Any:
        if self.scoring is None and is_classifier(self):
            return "accuracy"
        is_undefined = self.scoring is None and is_leave_one_out(self.cv)  # R^2 of a single row
        return "neg_mean_squared_error" if is_undefined else self.scoring

    def _share_gram(self, training: TrainingSet, fit_count: int) -> Gram:
        """The kernel on all rows, cached as far as the folds gain from it."""
        gram, tasks = training.gram, self._build_tasks(training)
        if self._build_batch(tasks, 1.0, fit_count) is None:
            return gram.with_cache(fit_count)
        is_reread = len(tasks) > 1 or gram.operator.entry_cost > READ_COST
        return gram.with_matrix() if is_reread else gram

    def _make_validation(
        self, training: TrainingSet, Cs: Array, scorer: Scorer, distances: DistanceCache
    ) -> CrossValidation:
        worker = copy.copy(self)
        # Folds get arrays without column names and call no callbacks.
        worker.__dict__ = {
            name: value
            for name, value in vars(worker).items()
            if "callback" not in name and name not in ("feature_names_in_", "column_names_")
        }
        worker.cv = None  # it may be a generator, which joblib cannot pickle
        tol = max(self.tol, self.cv_tol)
        if is_leave_one_out(self.cv):
            tol = get_refit_tolerance(self.tol, training.gram.n)
        return CrossValidation(worker, training, np.sort(Cs), scorer, tol, distances)

    def _score_folds(
        self,
        group: list[CrossValidation],
        folds: list[Fold],
        starts: list[WarmStart],
        X: Matrix,
        y: Array,
        advance: AdvanceProgress,
    ) -> list[Array]:
        """Each candidate's scores by fold and C. Each fold's entry of `starts` is replaced."""
        if is_leave_one_out(self.cv) and (columns := group[0].score_left_out_rows(folds, X, y)):
            table = []
            for C, column in zip(group[0].Cs, columns, strict=True):
                table.append(column)
                advance(len(folds), f"C = {C:.3g}")
            return [np.column_stack(table)]
        keeps_start = bool(self.param_grid) and not is_leave_one_out(self.cv)  # n would be too many
        if self.n_jobs is None and effective_n_jobs(None) == 1:
            results = score_folds_in_threads(group, folds, starts, keeps_start, advance)
        else:
            with use_serial_blas():
                parallel = Parallel(self.n_jobs, prefer="threads")
                results = parallel(
                    delayed(score_fold)(group, *pair, keeps_start)
                    for pair in zip(folds, starts, strict=True)
                )
            advance(len(folds) * sum(each.Cs.size for each in group), "")
        starts[:] = [start for _, start in results]
        return [np.array(table) for table in zip(*(rows for rows, _ in results), strict=True)]


def _count_cached_bytes(group: Iterable[CrossValidation]) -> int:
    """The memory of the kernels that the folds share, each counted once."""
    grams = {each.training.gram for each in group if each.estimator._is_kernel_shared()}
    return sum(gram.operator.cache_bytes for gram in grams)


class KernelClassifierCV(_CrossValidatedEstimator, KernelClassifier):
    """A `KernelClassifier` whose C and other parameters are chosen by cross-validation.

    Args:
        Cs: The values to try, or how many, spread from 0.01 to 1000.
        param_grid: Lists of values by name, or a list of such dicts, as in `GridSearchCV`: "gamma",
            "kernel__name", "loss__name" and the like. "C" replaces `Cs`.
        cv: Folds, as scikit-learn's searches take them: a count, a splitter, or (train, test)
            pairs of indices or boolean masks.
        scoring: A scorer, likewise.
        cv_tol: The gap to which the folds are solved. The final fit is solved to `tol`.
        n_jobs: Folds to solve at once, through joblib.

    Attributes:
        best_params_: The best setting, with "C". Ties go to the smallest C, then to the first.
        best_score_: Its mean score.
        C_: Its C.
        Cs_: The values of C that were tried with its other parameters.
        scores_: Their scores, with one row for each fold.
        cv_results_: The scores of all settings, in the columns that `GridSearchCV` uses.
    """

    def __init__(
        self,
        loss: str | Loss = "hinge",
        kernel: KernelLike = "rbf",
        *,
        Cs: int | ArrayLike = 10,
        param_grid: ParamGrid = None,
        cv: Any = None,
        scoring: Any = None,
        cv_tol: float = 1e-3,
        n_jobs: int | None = None,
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
        verbose: int = False,
        random_state: Any = 0,
    ) -> None:
        self._store_parameters(locals())


class KernelRegressorCV(_CrossValidatedEstimator, KernelRegressor):
    """A `KernelRegressor` that is tuned by cross-validation, as `KernelClassifierCV` is."""

    def __init__(
        self,
        loss: str | Loss = "epsilon_insensitive",
        kernel: KernelLike = "rbf",
        *,
        Cs: int | ArrayLike = 10,
        param_grid: ParamGrid = None,
        cv: Any = None,
        scoring: Any = None,
        cv_tol: float = 1e-3,
        n_jobs: int | None = None,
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
        verbose: int = False,
        random_state: Any = 0,
    ) -> None:
        self._store_parameters(locals())
