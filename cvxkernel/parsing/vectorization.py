"""Vectorization of expressions that were built in a Python loop."""

from collections.abc import Hashable, Sequence

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxkernel import _cvxpy
from cvxkernel._arrays import Array, flatten_column_major
from cvxkernel.functions.atoms import ExactPower, NonpositiveIndicator, PartialMinimizationAtom
from cvxkernel.functions.expression_utils import get_constant_value
from cvxkernel.losses.atom import LossAtom

_MIN_GROUP_SIZE = 4  # vectorizing fewer expressions saves no time
_ENTRYWISE = (
    _cvxpy.Add, _cvxpy.Negate, cp.multiply, _cvxpy.Divide, _cvxpy.Elementwise, ExactPower,
    NonpositiveIndicator,
)  # fmt: skip
_REDUCTIONS = _cvxpy.Sum, cp.norm1, cp.norm_inf, cp.max, cp.log_sum_exp


def group_by_structure(
    expressions: Sequence[cp.Expression], kinds: Sequence[Hashable] | None = None
) -> list[list[int]]:
    """The indices of the expressions, grouped where they differ only in their data."""
    if len(expressions) < _MIN_GROUP_SIZE:
        return [[index] for index in range(len(expressions))]
    groups: dict[Hashable, list[int]] = {}
    for index, expression in enumerate(expressions):
        groups.setdefault((kinds and kinds[index], _compute_structure_key(expression)), []).append(
            index
        )
    singles = [
        [index] for group in groups.values() if len(group) < _MIN_GROUP_SIZE for index in group
    ]
    return sorted(singles + [group for group in groups.values() if len(group) >= _MIN_GROUP_SIZE])


def _classify_node(node: cp.Expression) -> str:
    if node.is_constant():
        return "constant"
    if isinstance(node, cp.reshape):
        is_vector = all(max(x.shape, default=1) == x.size for x in (node, *node.args))
        return "wrapper" if is_vector or node.order == "F" else "other"
    if isinstance(node, LossAtom | _cvxpy.Promote):
        return "wrapper"
    if isinstance(node, _ENTRYWISE) and not isinstance(node, PartialMinimizationAtom):
        return "entrywise"
    if isinstance(node, _cvxpy.Index | _cvxpy.FancyIndex):
        return "index"
    if type(node) is _cvxpy.MatMul and node.ndim <= 1 and _get_operands(node)[1].ndim == 1:
        return "product" if _get_operands(node)[0].is_constant() else "other"
    is_euclidean = isinstance(node, _cvxpy.Pnorm) and node.p == 2
    is_squares = isinstance(node, cp.quad_over_lin) and node.args[1].is_constant()
    is_reduction = node.size == 1 and (type(node) in _REDUCTIONS or is_euclidean or is_squares)
    return "reduction" if is_reduction else "other"


def _get_operands(product: cp.Expression) -> list[cp.Expression]:
    """The constant factor and the other."""
    return product.args if product.args[0].is_constant() else product.args[::-1]


def _compute_structure_key(node: cp.Expression) -> tuple[object, ...]:
    role = _classify_node(node)
    if role == "constant":
        return node.shape
    if role == "index":
        return node.shape, id(node.args[0])
    if role == "product":
        return node.shape, node.args[0].is_constant(), id(_get_operands(node)[1])
    if role == "other":
        return node.shape, type(node) if isinstance(node, cp.Variable) else id(node)
    data = None if role == "wrapper" else node.get_data()
    details = tuple(float(d.value) if isinstance(d, cp.Expression) else d for d in data or ())
    return node.shape, type(node), details, *map(_compute_structure_key, node.args)


def vectorize_group(nodes: Sequence[cp.Expression]) -> cp.Expression:
    """The concatenated entries of expressions that have the same structure key."""
    first, role = nodes[0], _classify_node(nodes[0])
    if role == "constant":
        values = [get_constant_value(node) for node in nodes]
        return cp.Constant(
            np.array(values, float)
            if first.ndim == 0
            else np.concatenate([*map(flatten_column_major, values)])
        )
    if role == "index":
        source = first.args[0]
        entry_indices = np.arange(source.size, dtype=float).reshape(source.shape, order="F")
        selected_indices = [np.ravel(node.numeric([entry_indices]), order="F") for node in nodes]
        return cp.vec(source, order="F")[np.concatenate(selected_indices).astype(np.intp)]
    if role == "product":
        factors = [get_constant_value(_get_operands(node)[0]) for node in nodes]
        factors = factors if first.args[0].is_constant() else [factor.T for factor in factors]
        stacked = sp.vstack(factors) if any(map(sp.issparse, factors)) else np.vstack(factors)
        return stacked @ _get_operands(first)[1]
    if role == "other":
        if all(node is first for node in nodes):
            return cp.vec(first, order="F")[np.tile(np.arange(first.size), len(nodes))]
        return cp.hstack([node if node.ndim <= 1 else cp.vec(node, order="F") for node in nodes])
    args = [vectorize_group([node.args[k] for node in nodes]) for k in range(len(first.args))]
    if role == "reduction":
        columns = cp.reshape(args[0], (-1, len(nodes)), order="F")
        if isinstance(first, cp.quad_over_lin):
            return cp.sum(cp.square(columns), axis=0) / args[1]
        return (type(first) if type(first) in _REDUCTIONS else cp.norm)(columns, axis=0)
    args = [
        x if arg.size == first.size else x[_compute_broadcast_indices(arg, first, len(nodes))]
        for x, arg in zip(args, first.args, strict=True)
    ]
    return args[0] if role == "wrapper" else first.copy(args)


def _compute_broadcast_indices(arg: cp.Expression, parent: cp.Expression, count: int) -> Array:
    """The indices that broadcast each of `count` arguments to its parent's shape."""
    entry_indices = np.arange(arg.size).reshape(arg.shape, order="F")
    single_indices = np.broadcast_to(entry_indices if arg.size > 1 else 0, parent.shape).ravel(
        order="F"
    )
    return (arg.size * np.arange(count)[:, None] + single_indices).ravel()
