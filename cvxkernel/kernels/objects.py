"""Points that are not rows of numbers, such as strings or graphs.

They are held in a 2-D array of dtype object, so that rows are selected as for numbers. A sequence
of objects is one column of it.
"""

from collections.abc import Sequence
from numbers import Number

import numpy as np

from cvxkernel._arrays import Array, InputData, Matrix
from cvxkernel.errors import InputError, InputTypeError


def is_object_array(points: Matrix) -> bool:
    return bool(points.dtype == object)


def contains_objects(data: InputData) -> bool:
    """Whether `data` is a collection of points, and not a vector or matrix of numbers."""
    if isinstance(data, list | tuple):
        # NumPy would iterate over any other container, such as a graph over its nodes.
        if not all(_is_number(x) or isinstance(x, Sequence) or _is_array(x) for x in data):
            return True
    elif not _is_array(data):
        return False
    try:
        array = np.asarray(data)
    except ValueError:  # the entries differ in length
        return True
    if is_object_array(array):
        return not all(map(_is_number, array.flat))
    return array.ndim > 2 or array.dtype.kind in "SUT"


def convert_to_objects(data: InputData, name: str = "X") -> Array:
    """One row per point. The array is new, but it refers to the caller's objects."""
    if not (isinstance(data, list | tuple) or (_is_array(data) and np.ndim(data) > 0)):
        raise InputTypeError(
            f"{name} must be a list or an array with one entry per point, not "
            f"{type(data).__name__}. Put a single point in a list."
        )
    if _is_array(data) and np.ndim(data) == 2:
        points = np.asarray(data).astype(object)
    else:
        entries = data
        if _is_array(data):  # its strings become Python's, and its subarrays are copied
            entries = np.asarray(data).astype(object) if np.ndim(data) == 1 else np.array(data)
        points = np.fromiter(entries, object, len(entries))[:, None]
    if points.size == 0:
        raise InputError(f"{name} must have at least one point, but its shape is {points.shape}.")
    return points


def _is_number(value: object) -> bool:
    """None counts, since it is a missing number that `convert_to_floats` reports."""
    return value is None or isinstance(value, Number | np.bool_)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, str | bytes)
