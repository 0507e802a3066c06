"""The estimators' base class: from data to tasks, and from their results to fitted attributes."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import BaseEstimator, is_classifier
from sklearn.callback import CallbackSupportMixin, with_callbacks
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.validation import validate_data

from cvxkernel._arrays import Array, Matrix, convert_to_weights
from cvxkernel._progress import show_progress
from cvxkernel._tables import get_column_names
from cvxkernel.errors import InputError, ModelError
from cvxkernel.estimators.attributes import match_sparsity
from cvxkernel.estimators.prediction import PredictionMixin
from cvxkernel.estimators.tasks import FitResults, LossTasks, Task, TaskResult
from cvxkernel.estimators.validation import (
    translate_sklearn_errors,
    validate_settings,
)
from cvxkernel.kernels.base import Kernel, convert_to_kernel, require_positive
from cvxkernel.kernels.expansion import Expansion, ExpansionSum
from cvxkernel.kernels.gram import Gram
from cvxkernel.kernels.named import make_named_kernel, resolve_gamma
from cvxkernel.kernels.objects import convert_to_objects
from cvxkernel.losses.builtin import resolve_loss
from cvxkernel.losses.definition import Loss
from cvxkernel.problems.batch import Batch
from cvxkernel.problems.standard import Point, StandardForm
from cvxkernel.solvers.batch.solver import COMPILATION_POLICY, Fallback, is_batchable, solve_batch
from cvxkernel.solvers.monitor import Monitor
from cvxkernel.solvers.solution import Solution
from cvxkernel.solvers.standard import solve_standard

# The support, `dual_coef_`, and blocks of coefficients with their rows and their tasks.
CoefficientLayout = tuple[Array, Array, list[tuple[Array, Array, Array]]]
# A fitted margin or offset below this fraction of the largest term of K P counts as 0.
_ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The rows that have weight: their kernel, targets and weights, and their indices in X.

    `weights` are the `sample_weights` times any class weights.
    """

    gram: Gram
    y: Array
    weights: Array
    sample_weights: Array
    rows: Array


class KernelEstimator(PredictionMixin, CallbackSupportMixin, BaseEstimator):
    """A subclass implements `_validate_training_data` and `_build_tasks`."""

    gamma: float | str
    degree: int
    coef0: float
    rank: int | None
    assume_psd: bool
    device: str
    client: Any
    tol: float
    max_iter: int | None
    verbose: int
    random_state: Any
    _is_nu_optional = True

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        for name in arguments.keys() - {"self"}:
            setattr(self, name, arguments[name])

    def _get_fitted_param(self, name: str) -> Any:
        """The value of a parameter in the fitted model, which a search may have chosen."""
        return getattr(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"client": None}  # a connection cannot be copied

    def __sklearn_clone__(self) -> Self:
        original = copy.copy(self)
        original.client = None
        clone = super(KernelEstimator, original).__sklearn_clone__()
        clone.client = self.client
        return clone

    def __copy__(self) -> Self:
        estimator = object.__new__(type(self))
        estimator.__dict__.update(self.__dict__)
        return estimator

    def _adapt_to_fold(self, training: TrainingSet) -> TrainingSet:
        """Recompute what depends on the training rows, such as class weights, for one fold."""
        return training

    def _validate_training_data(self, X: Any, y: Any) -> tuple[Matrix, Array]:
        """X and y as arrays."""
        raise NotImplementedError

    def _build_tasks(self, training: TrainingSet) -> Sequence[Task]:
        raise NotImplementedError

    def _encode_targets_and_weights(self, y: Array, weights: Array) -> tuple[Array, Array]:
        """The targets as the tasks take them, and the weights with any further factors."""
        return y, weights

    def _cache_gram(self, training: TrainingSet) -> TrainingSet:
        """The training data, with a cached kernel matrix if several tasks share it."""
        return training

    def _select_C(
        self, training: TrainingSet, X: Matrix, y: Array, metadata: dict[str, Any]
    ) -> tuple[float, TrainingSet]:
        """C, and the training data for it, whose kernel a search may have chosen or cached."""
        C = getattr(self, "C", 1.0)
        if not is_default(C, np.inf):
            require_positive("C", C)
        return C, training

    def _fit_or_reset(self, X: Any, y: Any, **metadata: Any) -> Self:
        """A fit that fails leaves the estimator unfitted, with no attribute of either fit."""
        self._clear_fitted_attributes()
        try:
            self._run_fit(X, y, {k: value for k, value in metadata.items() if value is not None})
        except BaseException:
            self._clear_fitted_attributes()
            raise
        return self

    def _clear_fitted_attributes(self) -> None:
        for name in list(vars(self)):
            if name == "_function" or (name.endswith("_") and not name.startswith("_")):
                delattr(self, name)

    def _validate_settings(self) -> None:
        validate_settings(self, self._is_nu_optional)

    def _get_iteration_limit(self) -> int | None:
        max_iter = self.max_iter
        return None if max_iter is None or max_iter in (-1, np.inf) else int(max_iter)

    def _make_monitor(self, is_verbose: bool = False) -> Monitor:
        return Monitor(getattr(self, "time_limit", None), self._get_iteration_limit(), is_verbose)

    def _route_to_callbacks(self, metadata: dict[str, Any]) -> tuple[Any, Any]:
        """The metadata for the hooks at the beginning and at the end of a task."""
        if is_routing_enabled():
            with translate_sklearn_errors():
                routed = process_routing(self, "fit", **metadata).callback
            return routed.on_fit_task_begin, routed.on_fit_task_end
        weights = {name: value for name, value in metadata.items() if name == "sample_weight"}
        return weights, weights

    def _validate_points_and_targets(self, X: Any, y: Any) -> tuple[Matrix, Array]:
        """As `_validate_training_data`, but a kernel of the user's own may take any objects."""
        if isinstance(self.kernel, str) or not convert_to_kernel(self.kernel).reads_objects(X):
            return self._validate_training_data(X, y)
        objects = convert_to_objects(X)
        _, y = self._validate_training_data(np.zeros(objects.shape), y)
        if get_column_names(X) is not None:
            validate_data(self, X, skip_check_array=True)
        return objects, y

    def _run_fit(self, X: Any, y: Any, metadata: dict[str, Any]) -> None:
        self._validate_settings()
        monitor, column_names = self._make_monitor(bool(self.verbose)), get_column_names(X)
        if column_names is not None:
            self.column_names_ = column_names  # `feature_names_in_` omits integer names
        with translate_sklearn_errors():
            X, y = self._validate_points_and_targets(X, y)
        weights = convert_to_weights(metadata.get("sample_weight"), X.shape[0])
        if "sample_weight" in metadata:
            metadata["sample_weight"] = weights
        begin_metadata, end_metadata = self._route_to_callbacks(metadata)
        training = self._build_training_set(
            X, *self._encode_targets_and_weights(y, weights), weights, column_names
        )
        tasks = self._build_tasks(training)
        is_count_known = not getattr(self, "param_grid", None)
        context = self._init_callback_context(max_subtasks=len(tasks) if is_count_known else None)
        data = {"estimator": self, "X": X, "y": y}
        context.call_on_fit_task_begin(**data, metadata=begin_metadata)

        @contextmanager
        def notify_callbacks() -> Iterator[None]:
            task_context = context.subcontext(task_name="solve")
            task_context.call_on_fit_task_begin(**data, metadata=begin_metadata)
            yield
            task_context.call_on_fit_task_end(**data, metadata=end_metadata)

        C, selected_training = self._select_C(training, X, y, metadata)
        if selected_training is not training:
            training, tasks = selected_training, self._build_tasks(selected_training)
        results = self._solve_tasks(training, tasks, C, monitor, notify_callbacks)
        self._set_fitted_attributes(training, results)
        self._set_svm_attributes(X)
        if not self.certificate_.ok:
            reason = next(s.reason for s in results.solutions.values() if s.status != "optimal")
            gap = self.certificate_.relative_gap
            message = f"The fit is not certified: its relative gap is {gap:.1e}. {reason}"
            warnings.warn(message, ConvergenceWarning, stacklevel=5)
        context.call_on_fit_task_end(**data, metadata=end_metadata, reconstruction_attributes={})

    @with_callbacks
    def fit(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> Self:
        """Fit and certify. A weight acts as that many copies of its row."""
        return self._fit_or_reset(X, y, sample_weight=sample_weight)

    def _build_training_set(
        self, X: Matrix, y: Array, weights: Array, sample_weights: Array, column_names: Any
    ) -> TrainingSet:
        """`weights` include the class weights, which must not affect gamma."""
        rows = np.flatnonzero(weights > 0)
        if self._is_precomputed:
            if X.shape[0] != X.shape[1]:
                raise InputError(
                    f"A precomputed kernel must be square, but its shape is {X.shape}."
                )
            K = X if rows.size == len(weights) else X[rows][:, rows]
            gram = Gram.from_matrix(K, assume_psd=self.assume_psd)
        else:
            X = X if rows.size == len(weights) else X[rows]
            kernel = self._make_kernel(X, sample_weights[rows]).resolve_columns(
                column_names, X.shape[1]
            )
            gram = Gram(
                X,
                kernel,
                self.rank,
                self.random_state,
                assume_psd=self.assume_psd,
                device=self.device,
                client=self.client,
            )
        return TrainingSet(gram, y[rows], weights[rows], sample_weights[rows], rows)

    def _make_kernel(self, X: Matrix, sample_weights: Array) -> Kernel:
        """The kernel for these training rows. A named kernel also sets `gamma_`."""
        if isinstance(self.kernel, str):
            X = sp.csr_array(X) if sp.issparse(X) else X
            self.gamma_ = resolve_gamma(self.gamma, X, sample_weights)
            return make_named_kernel(self.kernel, self.gamma_, self.degree, self.coef0)
        if not all(map(is_default, (self.gamma, self.degree, self.coef0), ("scale", 3, 0.0))):
            raise InputError(
                "gamma, degree and coef0 apply only to a named kernel. Set a Kernel's own "
                "parameters, which a search sets as kernel__gamma."
            )
        return convert_to_kernel(self.kernel)

    def _solve_tasks(
        self,
        training: TrainingSet,
        tasks: Sequence[Task],
        C: float,
        monitor: Monitor,
        notify_callbacks: Callable[[], AbstractContextManager[None]],
    ) -> FitResults:
        """All tasks as one batch if possible, and otherwise one after the other."""
        COMPILATION_POLICY.record_problems(len(tasks), training.gram.is_small)
        if batch := self._build_batch(tasks, C, 1):
            with notify_callbacks(), show_progress(monitor.verbose, "Fitting") as advance:
                (solution,) = solve_batch(
                    batch, np.ones(1), self.tol, self._make_fallback(self.tol)
                )
                advance(1, f"{len(tasks)} problems")
            return FitResults.from_batch(batch, solution)
        results: dict[int, TaskResult] = {}
        tasks, has_bar = (
            self._rebuild_with_cache(training, tasks),
            monitor.verbose and len(tasks) > 1,
        )
        with show_progress(has_bar, "Fitting", len(tasks), "problem") as advance:
            for index, task_monitor in monitor.schedule_problems(len(tasks)):
                task, stopped = tasks[index], index in results and results[index].solution.standard
                form, start = stopped or (task.build_form(C), None)
                with (
                    nullcontext() if stopped else notify_callbacks(),
                    task_monitor.show_progress(self.tol),
                ):
                    results[index] = self._solve_task(
                        task.rows, form, self.tol, start, task_monitor
                    )
                advance(not task_monitor.has_timed_out, results[index].solution.status)
        return FitResults.from_tasks(list(results.values()))

    def _rebuild_with_cache(self, training: TrainingSet, tasks: Sequence[Task]) -> Sequence[Task]:
        cached = self._cache_gram(training)
        return tasks if cached is training else self._build_tasks(cached)

    def _build_batch(self, tasks: Sequence[Task], C: float, lam_count: int) -> Batch | None:
        """The tasks as a batch, if that is faster. A batch observes no iteration or time limit."""
        limits = self._get_iteration_limit(), getattr(self, "time_limit", None)
        if not isinstance(tasks, LossTasks) or np.isinf(C) or limits != (None, None):
            return None
        batch = tasks.build_batch(C)
        return batch if is_batchable(batch, lam_count) else None

    def _make_fallback(self, tol: float) -> Fallback:
        return lambda form, start: self._solve_task(np.arange(form.size), form, tol, start).solution

    def _solve_task(
        self,
        rows: Array,
        form: StandardForm,
        tol: float,
        start: Point | None = None,
        monitor: Monitor | None = None,
    ) -> TaskResult:
        solution = solve_standard(form, tol, monitor or self._make_monitor(), start)
        if solution.standard is None:
            remedy = " Use a finite C." if getattr(self, "C", None) == np.inf else ""
            raise ModelError(f"The model is {solution.status}. {solution.reason}{remedy}")
        return TaskResult(rows, solution, self._compute_normalizer(solution))

    def _compute_normalizer(self, solution: Solution) -> float:
        """The divisor that converts the coefficients to scikit-learn's normalisation."""
        return 1.0

    def _set_fitted_attributes(self, training: TrainingSet, results: FitResults) -> None:
        self.certificate_, self.intercept_ = results.build_certificate(), results.intercepts.copy()
        iteration_counts = np.maximum(results.iteration_counts, 1)
        self.n_iter_ = iteration_counts if is_classifier(self) else int(iteration_counts.max())
        support, self.dual_coef_, parts = self._arrange_coefficients(training, results)
        self.support_ = training.rows[support]
        expansions = [(self._build_expansion(training, c, rows), tasks) for c, rows, tasks in parts]
        self._function = ExpansionSum(expansions, results.task_count)

    def _set_svm_attributes(self, X: Matrix) -> None:
        """What scikit-learn's SVMs also have. No prediction reads these, so folds skip them."""
        vectors = np.empty((0, 0)) if self._is_precomputed else X[self.support_]
        self.support_vectors_ = match_sparsity(vectors, vectors)
        self.dual_coef_ = match_sparsity(self.dual_coef_, vectors)
        self.shape_fit_, self.fit_status_ = X.shape, int(not self.certificate_.ok)
        if not is_classifier(self):
            self.n_support_ = np.array([self.support_.size])

    def _arrange_coefficients(
        self, training: TrainingSet, results: FitResults
    ) -> CoefficientLayout:
        dual_coef = results.stack_by_task(results.compute_dual_coef(), training.gram.n)
        support = np.flatnonzero(dual_coef.any(axis=1))
        return support, dual_coef[support].T.copy(), [stack_coefficients(training, results)]

    def _build_expansion(
        self, training: TrainingSet, c: Array, rows: Array | None = None
    ) -> Expansion:
        expansion = training.gram.make_expansion(c, rows)
        if expansion.kernel is not None:
            return expansion
        return Expansion(
            None, training.rows[expansion.centres], expansion.weights, self.n_features_in_
        )

    def set_params(self, **params: Any) -> Self:
        """As scikit-learn's, but `loss__...` and `kernel__...` make a new loss or kernel."""
        is_mutable_kernel = hasattr(params.get("kernel", self.kernel), "set_params")
        prefixes = ("loss__",) if is_mutable_kernel else ("loss__", "kernel__")
        nested = {key: params.pop(key) for key in list(params) if key.startswith(prefixes)}
        with translate_sklearn_errors():
            super().set_params(**params)
        for component_name in {key.partition("__")[0] for key in nested}:
            component_params = {
                k.partition("__")[2]: v for k, v in nested.items() if k.startswith(component_name)
            }
            component = (
                resolve_loss(getattr(self, component_name))
                if component_name == "loss"
                else self.kernel
            )
            if not isinstance(component, Kernel | Loss):
                raise InputError(
                    "kernel__ needs a Kernel object; a name takes gamma, degree and coef0."
                )
            setattr(self, component_name, component.with_params(**component_params))
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self._is_precomputed
        tags.input_tags.sparse = True
        return tags


def is_routing_enabled() -> bool:
    return bool(get_config()["enable_metadata_routing"])


def is_default(value: object, default: object) -> bool:
    return isinstance(value, str | Real) and value == default


def stack_coefficients(training: TrainingSet, results: FitResults) -> tuple[Array, Array, Array]:
    """All the coefficients in one block, with a column for each task."""
    c = results.stack_by_task(results.c, training.gram.n)
    return c, np.arange(training.gram.n), np.arange(results.task_count)


def is_above_rounding_error(solution: Solution, level: float) -> bool:
    """Whether a fitted level is positive by more than rounding."""
    form, point = solution.standard  # type: ignore[misc]
    return bool(level > _ROUNDING_TOLERANCE * form.gram.diagonal.max() * np.abs(point.p).max())
