"""Utilities for cvxpy expressions: expansion into a weighted sum, comparison and formatting."""

import re
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxkernel import _cvxpy
from cvxkernel._arrays import (
    Matrix,
    RowData,
    collapse_constant_array,
    flatten_column_major,
    require,
)
from cvxkernel.errors import ParameterError
from cvxkernel.functions.atoms import LinearOperatorAtom, PartialMinimizationAtom

WeightedNode = tuple[RowData, cp.Expression]
_MAX_MESSAGE_LENGTH = 160  # two lines of a terminal
_MAX_SCANNED_LENGTH = 2000  # bounds the time that the regular expressions take


class Addends(NamedTuple):
    """sum(weight * node for weight, node in parts) + constant, entry by entry."""

    parts: list[WeightedNode]
    constant: RowData


def get_constant_value(node: cp.Expression) -> Matrix:
    """The current value of an expression without variables."""
    value = node.value
    if value is None:
        unset_names = ", ".join(p.name() for p in node.parameters() if p.value is None)
        raise ParameterError(f"The Parameter {unset_names} has no value.")
    return value


def get_constant_entries(node: cp.Expression) -> RowData:
    """A constant's entries in cvxpy's order, or one number if they are equal."""
    while isinstance(node, _cvxpy.Promote):
        node = node.args[0]
    value = get_constant_value(node)
    return (
        np.float64(value)
        if node.shape == ()
        else collapse_constant_array(flatten_column_major(value))
    )


def expand_addends(expression: cp.Expression, weight: RowData = 1.0) -> Addends:
    """Expand the sums, signs and constant factors at the top of an expression."""
    parts: list[WeightedNode] = []
    constant: RowData = np.float64(0.0)
    stack = [(weight, expression)]
    while stack:
        weight, node = stack.pop()
        if node.is_constant():
            constant = constant + weight * get_constant_entries(node)
        elif isinstance(node, _cvxpy.Add):
            stack += [(weight, arg) for arg in node.args[::-1]]
        elif isinstance(node, _cvxpy.Negate):
            stack.append((-weight, node.args[0]))
        elif (scaled := _split_constant_factor(node)) is not None:
            require(np.isfinite(scaled[0]), scaled[0], "Weights must be finite")
            stack.append((weight * scaled[0], scaled[1]))
        elif _is_identity(node):
            stack.append((weight, node.args[0]))
        else:
            parts.append((weight, node))
    return Addends(parts, constant)


def _split_constant_factor(node: cp.Expression) -> WeightedNode | None:
    if isinstance(node, cp.multiply):
        for factor, other in (node.args, node.args[::-1]):
            if factor.is_constant() and other.size == node.size:
                return get_constant_entries(factor), other
    if isinstance(node, _cvxpy.Divide) and node.args[1].is_constant():
        with np.errstate(divide="ignore"):
            return 1 / get_constant_entries(node.args[1]), node.args[0]
    return None


def _is_identity(node: cp.Expression) -> bool:
    if isinstance(node, _cvxpy.TransparentAtom | _cvxpy.Wrap):
        return not isinstance(node, PartialMinimizationAtom)
    if isinstance(node, cp.reshape | cp.transpose):
        return max(node.shape, default=1) == node.size == max(node.args[0].shape, default=1)
    if isinstance(node, _cvxpy.Promote | _cvxpy.Sum):
        return node.size == node.args[0].size == 1
    return isinstance(node, _cvxpy.Power) and node.p.value == 1


def is_affine(node: cp.Expression) -> bool:
    """Whether the tree contains only affine atoms. cvxpy also calls 0 * exp(x) affine."""
    if isinstance(node, _cvxpy.Leaf) or node.is_constant():
        return True
    if isinstance(node, PartialMinimizationAtom) or not isinstance(
        node, _cvxpy.AffAtom | LinearOperatorAtom
    ):
        return False
    if isinstance(node, _cvxpy.MatMul | _cvxpy.Divide | cp.kron) and not node.is_affine():
        return False
    return all(map(is_affine, node.args))


def are_structurally_equal(a: Any, b: Any) -> bool:
    """Whether two trees, or two items of their data, have equal structure and values."""
    if a is b:
        return True
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.array_equal(a, b)
    if sp.issparse(a) and sp.issparse(b):
        return a.shape == b.shape and (a != b).nnz == 0
    if type(a) is not type(b):
        return False
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(are_structurally_equal, a, b))
    if isinstance(a, cp.Constant):
        return are_structurally_equal(np.asarray(a.value) if a.ndim == 0 else a.value, b.value)
    if isinstance(a, _cvxpy.Leaf):
        return False
    if isinstance(a, cp.Expression):
        return (
            a.shape == b.shape
            and are_structurally_equal(a.get_data(), b.get_data())
            and are_structurally_equal(a.args, b.args)
        )
    return bool(a == b)


_SIMPLIFICATIONS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"\[\[.*?\]\]", "[matrix]"),
    (r"Promote\(([^(),]*), \([\d, ]*\)\)", r"\1"),
    (r", None, False\)", ")"),
    (r"\+ -", "- "),
    (r"\b(Sum|Power|Pnorm)(Approx)?\(", lambda match: f"{match[1].lower()}("),
]


def format_expression(node: cp.Expression) -> str:
    """The node as text that fits in a message."""
    _cvxpy.normalize_index_keys(node)
    with np.printoptions(threshold=4, edgeitems=1, precision=3):
        text = " ".join(str(node).split())[:_MAX_SCANNED_LENGTH]
        for part in islice(_cvxpy.iterate_nodes(node), _MAX_SCANNED_LENGTH if "[" in text else 0):
            # cvxpy prints (K @ c + b)[:4] as K @ c + b[0:4].
            if isinstance(part, _cvxpy.Index | _cvxpy.FancyIndex) and isinstance(
                part.args[0], _cvxpy.Add | _cvxpy.MatMul | _cvxpy.Divide | LinearOperatorAtom
            ):
                operand = " ".join(part.args[0].name().split())
                text = text.replace(f"{operand}[", f"({operand})[")
    for pattern, replacement in _SIMPLIFICATIONS:
        text = re.sub(pattern, replacement, text)
    return text if len(text) <= _MAX_MESSAGE_LENGTH else text[: _MAX_MESSAGE_LENGTH - 3] + "..."
