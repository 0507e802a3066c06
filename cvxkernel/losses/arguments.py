"""Validation of a loss's targets and parameters, and their alignment with its argument."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike

from cvxkernel._arrays import Array, RowData, convert_to_array, convert_to_floats, require
from cvxkernel.errors import InputError, InputTypeError

_MAX_LISTED_LABELS = 5  # keeps the error message short
_SUM_TOLERANCE = 1e-6  # admits probabilities that were computed in float32


type LossParameter = RowData | cp.Expression  # data, or an expression of `cp.Parameter`s


class Range(NamedTuple):
    """The values that a parameter may take: above `low`, or from it on, and below `high`."""

    low: float
    high: float
    includes_low: bool
    description: str


NONNEGATIVE = Range(0, np.inf, True, "nonnegative")
POSITIVE = Range(0, np.inf, False, "positive")
FRACTION = Range(0, 1, False, "between 0 and 1")
AT_LEAST_ONE = Range(1, np.inf, True, "at least 1")
TARGETS = ("real", "labels", "counts", "bounds", "one_hot")


def require_range(name: str, value: Any, allowed: Range) -> None:
    value = value.value if isinstance(value, cp.Expression) else value
    if value is not None:
        is_above_low = value >= allowed.low if allowed.includes_low else value > allowed.low
        require(
            is_above_low & (value < allowed.high), value, f"{name} must be {allowed.description}"
        )


def convert_to_targets(y: ArrayLike | cp.Expression, kind: str, loss_name: str) -> Array:
    if isinstance(y, cp.Expression):
        if y.parameters() or y.variables():
            raise InputTypeError(
                f"The targets y of {loss_name} must be data, not a cvxpy expression."
            )
        y = y.value
    if kind == "labels":
        _require_labels(convert_to_array(y, "y"), loss_name)
    y = convert_to_floats(y, "y", allow_inf=kind == "bounds")
    if y.size == 0:
        raise InputError("y has no rows.")
    if kind == "counts":
        require_range("y", y, NONNEGATIVE)
    if kind == "one_hot":
        _require_one_hot(y, loss_name)
    if kind == "bounds":
        if y.shape[-1:] != (2,):
            raise InputError(
                f"y must have two columns, lower and upper, but its shape is {y.shape}."
            )
        y = y.reshape(-1, 2)
        is_interval = (y[:, 0] <= y[:, 1]) & (y[:, 0] < np.inf) & (y[:, 1] > -np.inf)
        require(is_interval, y, "Each row of y must be an interval, lower end first")
    return y


def _require_one_hot(y: Array, loss_name: str) -> None:
    """Rows of class probabilities are accepted too."""
    if y.ndim != 2 or np.any(y < 0) or np.any(np.abs(y.sum(axis=1) - 1) > _SUM_TOLERANCE):
        raise InputError(
            f"{loss_name} needs a one-hot Y, whose rows are nonnegative and sum to 1. "
            "Pass labels[:, None] == np.unique(labels)."
        )


def _require_labels(y: Array, loss_name: str) -> None:
    try:
        magnitudes = np.abs(y.astype(float))
        if y.dtype.kind not in "bUS" and ((magnitudes == 1) | ~np.isfinite(magnitudes)).all():
            return
    except (TypeError, ValueError, OverflowError):
        pass
    labels = sorted({str(label) for label in y.ravel().tolist()})
    label_list = ", ".join(labels[:_MAX_LISTED_LABELS]) + (
        ", ..." if len(labels) > _MAX_LISTED_LABELS else ""
    )
    raise InputError(
        f"{loss_name} needs the labels -1 and +1, but y holds {label_list}. "
        f"Pass np.where(y == positive_class, 1, -1)."
    )


def align_rows(y: Array, shape: tuple[int, ...]) -> Array:
    """y with one entry, or one row of several columns, for each entry of a flattened z."""
    size = int(np.prod(shape))
    require(size > 0, "empty", "The argument of a loss must have at least one entry")
    is_vector = max(shape, default=1) == size
    if y.ndim == 0:
        return np.full(size, y)
    if y.shape == shape or (is_vector and y.size == size == max(y.shape)):
        return y.ravel(order="F")
    if is_vector and y.ndim == 2 and len(y) == size:
        return y
    if not is_vector and y.shape in (shape[:1], (shape[0], 1)):
        return np.tile(y.ravel(), size // shape[0])
    raise InputError(f"z has the shape {shape} and y has {y.shape}: their lengths must agree.")


def convert_to_parameter(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    """Per-sample data as a flat array; a number, a Parameter or a function unchanged."""
    size = int(np.prod(shape))
    if isinstance(value, cp.Expression):
        if value.variables():
            raise InputTypeError(f"{name} must be data or a cp.Parameter, but it has variables.")
        if value.size not in (1, size):
            raise InputError(
                f"{name} must be one number or {size}, but its shape is {value.shape}."
            )
        return value if value.ndim <= 1 else cp.vec(value, order="F")
    if callable(value) or value is None or isinstance(value, str | bool):
        return value
    array = convert_to_floats(value, name)
    if isinstance(value, Real) or array.ndim == 0:
        return value if isinstance(value, int | float) else float(array)
    is_per_sample = array.shape == shape or array.size == len(array) == shape[0] if shape else False
    return align_rows(array, shape) if is_per_sample else array


def transform_parameter(
    function: Callable[[RowData], RowData], value: LossParameter
) -> LossParameter:
    """A nonnegative function of a parameter that stays DPP when the parameter is a Parameter."""
    if not isinstance(value, cp.Expression):
        return function(value)

    callback = partial(_apply_to_value, function, value)
    result = cp.CallbackParam(callback, value.shape, nonneg=True, name=value.name())
    result.source, result.transform = value, function
    return result


def _apply_to_value(
    function: Callable[[RowData], RowData], parameter: cp.Expression
) -> RowData | None:
    return None if parameter.value is None else function(parameter.value)
