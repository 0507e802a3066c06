"""Array types, and validation and conversion of user data."""

import inspect
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
from cvxpy import Expression
from numpy.typing import ArrayLike, NDArray

from cvxkernel._memory import get_available_memory
from cvxkernel.errors import InputError, InputTypeError, TooLargeError

Array = NDArray[Any]
Matrix = Any  # a 2-D ndarray or a SciPy sparse array
InputData = Any  # unvalidated: an array-like, a DataFrame or a SciPy sparse matrix
RowData = Array | float  # one number per row, or one number that all rows share
RowMask = Array | bool  # the same for flags
Interval = tuple[RowData, RowData]  # lower and upper ends; lower > upper means empty
Rows = Array | slice  # an index array, a mask or a slice
EPS = float(np.finfo(np.float64).eps)
_MIN_CHECKED_BYTES = 2**28  # smaller allocations do not justify a query of the available memory


def convert_to_floats(data: InputData, name: str, *, allow_inf: bool = False) -> Array:
    """A float64 copy of `data`, which must contain only real, finite numbers."""
    if np.ma.is_masked(data):
        raise InputError(f"{name} has masked entries; fill them or drop their rows.")
    if isinstance(data, Expression):
        raise InputTypeError(f"{name} must be numeric data, not a cvxpy expression.")
    if sp.issparse(data):
        require_memory(16.0 * math.prod(data.shape), f"{name} as a dense array", "Use fewer rows.")
    try:
        raw = data.toarray() if sp.issparse(data) else np.asarray(data)
        if raw.dtype.kind in "cmM":
            raise TypeError(f"its dtype is {raw.dtype}")
        array = np.array(raw, dtype=np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise InputTypeError(f"{name} must hold real numbers: {error}") from error
    invalid = np.isnan(array) if allow_inf else ~np.isfinite(array)
    require(~invalid, array, f"{name} must not hold NaN" + ("" if allow_inf else " or inf"))
    return array


def convert_to_array(data: InputData, name: str) -> Array:
    """`data` as an ndarray of any dtype, as labels are."""
    if isinstance(data, Expression):
        raise InputTypeError(f"{name} must be data, not a cvxpy expression.")
    try:
        return to_dense(data)
    except ValueError as error:
        raise InputTypeError(f"{name} must be a rectangular array: {error}") from error


def require(condition: ArrayLike, values: object, message: str) -> None:
    """Raise `message`, with the first row and value at which `condition` is false."""
    if np.all(condition):
        return
    if np.ndim(condition) == 0:
        raise InputError(f"{message}, but it is {values}.")
    index = tuple(np.argwhere(~np.asarray(condition))[0])
    raise InputError(f"{message}, but row {index[0]} has {np.asarray(values)[index]}.")


def require_type(name: str, value: object, expected: Any, description: str) -> None:
    """Raise unless `value` is an instance of `expected`, which `description` names."""
    if not isinstance(value, expected):
        raise InputTypeError(f"{name} must be {description}, not {type(value).__name__}.")


def require_signature(name: str, function: object, argument_count: int, /, **keywords: Any) -> None:
    """Raise unless `function` accepts `argument_count` positional arguments and `keywords`."""
    if not callable(function):
        raise InputTypeError(f"{name} must be a function, not {function!r}.")
    try:
        inspect.signature(function).bind(*[None] * argument_count, **keywords)
    except ValueError:  # a compiled function may not expose its signature
        return
    except TypeError as error:
        raise InputTypeError(f"{name} cannot be called with its arguments: {error}.") from error


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise InputTypeError(f"{name} must be True or False, but it is {value!r}.")


def require_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise InputError(f"{name} must be one of {choices}, but it is {value!r}.")


def convert_to_vector(data: InputData, name: str, size: int) -> Array:
    """`size` finite numbers, from a vector, a single row or a single column."""
    array = convert_to_floats(data, name)
    if array.size != size or max(array.shape, default=1) != size:
        raise InputError(f"{name} must have {size} entries, but its shape is {array.shape}.")
    return array.reshape(size)


def convert_to_shape(data: InputData, name: str, shape: tuple[int, ...]) -> Array:
    """An array of that shape. A vector may also be given as a row or a column."""
    array = convert_to_floats(data, name)
    if array.shape == shape:
        return array
    if max(shape, default=1) != math.prod(shape):
        raise InputError(f"{name} has the shape {shape}, not {array.shape}.")
    return convert_to_vector(array, name, math.prod(shape)).reshape(shape)


def convert_to_weights(weights: ArrayLike | None, size: int) -> Array:
    """Sample weights; None means all 1."""
    if weights is None or np.isscalar(weights):
        weights = np.full(
            size, convert_to_floats(1.0 if weights is None else weights, "sample_weight")
        )
    weights = convert_to_floats(weights, "sample_weight")
    if weights.shape != (size,):
        raise InputError(
            f"sample_weight must have the shape ({size},), but it has {weights.shape}."
        )
    require(weights >= 0, weights, "sample_weight must not be negative")
    if not weights.any():
        raise InputError("All the weights are zero. sample_weight must hold a non-zero number.")
    return weights


def convert_to_points(data: InputData, name: str = "X") -> Matrix:
    """One point per row, dense or CSR. A vector is a column of one-dimensional points."""
    if sp.issparse(data) and data.ndim == 2 and data.dtype.kind != "c":
        points = sp.csr_array(data, dtype=np.float64, copy=True)
        points.sum_duplicates()
        invalid = np.flatnonzero(~np.isfinite(points.data))
        if invalid.size:
            row = np.searchsorted(points.indptr, invalid[0], side="right") - 1
            raise InputError(
                f"{name} must not hold NaN or inf, but row {row} has {points.data[invalid[0]]}."
            )
    else:
        points = convert_to_floats(data, name)
        points = points[:, None] if points.ndim == 1 else points
    if points.ndim != 2 or 0 in points.shape:
        raise InputError(
            f"{name} must have at least one row and one column, but its shape is {points.shape}."
        )
    return points


def make_consecutive_slices(sizes: Iterable[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def to_dense(matrix: Matrix) -> Array:
    """`matrix` as an ndarray."""
    return matrix.toarray() if sp.issparse(matrix) else np.asarray(matrix)


def flatten_column_major(values: Matrix) -> Array:
    """The entries as a float vector in column-major order, which is cvxpy's."""
    return np.asarray(to_dense(values), dtype=np.float64).ravel(order="F")


def collapse_constant_array(values: ArrayLike | Sequence[RowData]) -> Any:
    """One number if all the entries are equal, so that later work is done once for all rows."""
    values = np.asarray(values, dtype=np.float64)
    if values.size and (values.ndim == 0 or (values == values.flat[0]).all()):
        return values.flat[0]
    return values


def compute_max_abs(values: ArrayLike) -> float:
    """The largest finite magnitude among `values`; 0 if there is none."""
    magnitudes = np.abs(values)
    max_magnitude = float(magnitudes.max(initial=0.0))
    return (
        max_magnitude
        if max_magnitude < np.inf
        else float(magnitudes.max(where=np.isfinite(magnitudes), initial=0.0))
    )


def find_nonzero_rows(values: Array) -> Array:
    """The rows with an entry that is not 0. NumPy finds them far faster in a mask."""
    mask = values != 0
    return (mask if mask.ndim == 1 else mask.any(axis=1)).nonzero()[0]


def require_memory(byte_count: float, job: str, remedy: str) -> None:
    """Raise if `job` needs more bytes than are available."""
    if byte_count < _MIN_CHECKED_BYTES:
        return
    available = get_available_memory()
    if byte_count > available:
        raise TooLargeError(
            f"{job} needs about {byte_count / 2**30:.1f} GB of memory, and "
            f"{available / 2**30:.1f} GB is available. {remedy}"
        )
