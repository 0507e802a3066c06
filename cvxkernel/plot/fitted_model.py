"""What the plot of a fit needs from a `Solution` or an estimator."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from cvxkernel import _cvxpy
from cvxkernel._arrays import Array, convert_to_floats, convert_to_points, to_dense
from cvxkernel._tables import make_table_like
from cvxkernel.errors import InputError, ModelError
from cvxkernel.kernels.atoms import KernelProduct
from cvxkernel.kernels.derivative import get_value_points
from cvxkernel.losses.atom import LossCall
from cvxkernel.solvers.solution import Solution


class FittedModel(NamedTuple):
    """`y` has one column or one for each output; for a classifier it indexes `classes`.

    `predict` gives one column for each output, `support` the points of the support vectors with
    their rows in X (-1 for a point that has no target), and `eps` the tube's half-width.
    """

    X: Array
    y: Array | None
    predict: Callable[[Array], Array]
    support: tuple[Array, Array] | None
    classes: Sequence[Any]
    eps: Array | float | None
    feature_names: list[str]
    output_names: list[str]
    target_name: str


def adapt_solution(solution: Solution, X: Any, y: Array | None, target_name: str) -> FittedModel:
    gram = solution.grams[0] if solution.grams else solution.standard and solution.standard[0].gram
    calls = list({id(call.z): call for call in solution.loss_calls}.values())
    predict, output_names = _find_outputs(solution, calls)
    names = getattr(X, "columns", gram and gram._column_names)
    centres, rows, is_value_row = None, None, np.zeros(0, dtype=bool)
    if gram and gram.X is not None:
        centres = to_dense(get_value_points(gram.kernel, gram.X))
        rows = _find_rows(calls[0].z, np.arange(gram.n)) if calls else np.arange(gram.n)
        is_value_row = rows < len(centres)  # the later rows of K are derivatives
        rows = rows[is_value_row]
    if X is None and centres is not None:
        X = centres[rows]
    X = _convert_to_features(X)
    if y is None and calls and calls[0].y.size == calls[0].z.size:
        same_rows = [call for call in calls if call.z.shape == calls[0].z.shape]
        own_calls = same_rows if len(output_names) > 1 else calls[:1]
        y = np.column_stack([np.reshape(k.y, k.z.shape, order="F") for k in own_calls])
        y = y[:, :1] if (y == y[:, :1]).all() else y
        y = y[is_value_row] if np.shape(is_value_row) == (len(y),) else y
    output_count = predict(X[:1]).shape[1]
    y, classes = _encode_targets(y, output_count)
    support = None
    if centres is not None and rows is not None and solution.support is not None:
        positions = np.full(len(centres), -1)
        if np.array_equal(X, centres[rows]):
            positions[rows] = np.arange(len(rows))
        indices = solution.support[solution.support < len(centres)]
        support = (centres[indices], positions[indices]) if len(indices) < len(centres) else None
    eps = calls[0].params.get("eps") if calls else None
    if len(output_names) != output_count:
        output_names = [f"output {k}" for k in range(output_count)]
    return FittedModel(
        X, y, predict, support, classes, getattr(eps, "value", eps),
        _list_feature_names(names, X), output_names, target_name,
    )  # fmt: skip


def _find_outputs(
    solution: Solution, calls: list[LossCall]
) -> tuple[Callable[[Array], Array], list[str]]:
    """The model's own function, or else the argument of each loss."""
    try:
        functions, names = [solution.function()], ["fit"]
    except ModelError:
        if len(calls) < 2:
            raise
        functions = []
    has_loss_per_output = len(calls) > 1 and all(call.z.ndim == 1 for call in calls)
    if not functions or (has_loss_per_output and functions[0].intercept.size == len(calls)):
        functions = [solution.function(call.z) for call in calls]
        names = [describe_call(call) for call in calls]
    return partial(_stack_outputs, functions), names


def _stack_outputs(functions: Sequence[Callable[[Array], Array]], points: Array) -> Array:
    return np.column_stack([function(points) for function in functions])


def describe_call(call: LossCall) -> str:
    """The name of a loss, with its scalar parameters."""
    values = {name: getattr(value, "value", value) for name, value in call.params.items()}
    scalars = [f"{k} = {v:g}" for k, v in values.items() if isinstance(v, int | float)]
    return ", ".join([call.name, *scalars])


def _find_rows(node: cp.Expression, rows: Array) -> Array:
    """The row of K on which each row of the node depends."""
    for arg in node.args:
        if any(isinstance(part, KernelProduct) for part in _cvxpy.iterate_nodes(arg)):
            rows = _find_rows(arg, rows)
            if isinstance(node, _cvxpy.Index | _cvxpy.FancyIndex) and len(rows) == arg.shape[0]:
                selected = np.atleast_1d(node.numeric([np.broadcast_to(rows, arg.shape[::-1]).T]))
                return selected.reshape(len(selected), -1)[:, 0].astype(int)
            break
    return rows


def _encode_targets(y: Array | None, output_count: int) -> tuple[Array | None, Sequence[Any]]:
    """The targets and no classes, or class indices and the classes."""
    if y is None:
        return None, ()
    is_text = output_count > 1 and all(isinstance(label, str) for label in y.flat)
    y = (y if is_text else convert_to_floats(y, "y")).reshape(len(y), -1)
    if output_count == 1 and np.isin(y, (-1, 1)).all():
        return (y > 0).astype(int), (-1, 1)
    if y.shape[1] == output_count > 1 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        return y.argmax(axis=1)[:, None], range(output_count)
    if y.shape[1] == 1 and len(classes := np.unique(y)) == output_count > 1:
        return np.searchsorted(classes, y), classes.tolist()
    return convert_to_floats(y, "y"), ()


def adapt_estimator(model: Any, X: Any, y: Array | None, target_name: str) -> FittedModel:
    """For cvxkernel's estimators and scikit-learn's, alone or at the end of a Pipeline."""
    estimator = model[-1] if hasattr(model, "steps") else model
    if not hasattr(estimator, "support_"):
        raise InputError(f"fit draws a Solution or a fitted kernel estimator, not {model!r}.")
    is_classifier, labels = hasattr(model, "decision_function"), getattr(model, "classes_", ())
    has_tube = not is_classifier and getattr(estimator, "nu", None) is None
    eps = getattr(estimator, "epsilon", None) if has_tube else None
    if has_tube and hasattr(estimator, "_resolve_loss"):
        eps = estimator._resolve_loss().params.get("eps")

    def predict(grid: Array) -> Array:
        points = make_table_like(grid, X)
        if len(labels) > 2:
            return np.eye(len(labels))[np.searchsorted(labels, model.predict(points))]
        values = (model.decision_function if is_classifier else model.predict)(points)
        return np.reshape(values, (len(grid), -1))

    features, classes = _convert_to_features(X), []
    if y is not None:
        has_mixed_types = y.dtype == object and not all(isinstance(k, str) for k in y.flat)
        if has_mixed_types or not is_classifier:  # class labels must be sortable
            y = convert_to_floats(y, "y")
        y = y.reshape(len(y), -1)
    if is_classifier:
        given = np.ones((len(features), 1), dtype=int) if y is None else y
        unique = labels if np.isin(given, labels).all() else np.unique(given)
        classes, y = list(unique), np.searchsorted(unique, given)
    rows, output_count = estimator.support_, predict(features[:1]).shape[1]
    is_sparse = len(rows) < len(features) and np.all(rows < len(features))
    names = getattr(X, "columns", getattr(model, "feature_names_in_", None))
    output_names = ["fit"] if output_count == 1 else [f"output {k}" for k in range(output_count)]
    return FittedModel(
        features, y, predict, (features[rows], rows) if is_sparse else None, classes, eps,
        _list_feature_names(names, features), output_names, target_name,
    )  # fmt: skip


def _convert_to_features(X: Any) -> Array:
    if X is None:
        raise InputError("Pass the X and y that the model was fitted to.")
    X = to_dense(convert_to_points(X))
    if X.shape[1] > 2:
        raise InputError(f"A fit is drawn for one or two features, but X is {X.shape}.")
    return X


def _list_feature_names(names: Any, X: Array) -> list[str]:
    if names is not None:
        return [str(name) for name in names]
    return ["x"] if X.shape[1] == 1 else ["x1", "x2"]
