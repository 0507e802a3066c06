"""Linear atoms such as indexing, differences and stacking, as operators with a description."""

from collections.abc import Callable
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from cvxkernel import _cvxpy

OPERAND = "\0"  # stands for the operand in a template
_LISTED_INDEX_COUNT = 5
_INDEXING = _cvxpy.Index | _cvxpy.FancyIndex
_STACKING = _cvxpy.Hstack | _cvxpy.Vstack | _cvxpy.Concatenate
_UNARY_NAMES = {"diag_vec": "diag", "diag_mat": "diag", "Trace": "trace", "trace": "trace"}
_UNARY_NAMES |= {"upper_tri": "upper_tri", "cumsum": "cumsum", "reshape": "reshape"}


class Selection(NamedTuple):
    """node = apply(operand). Selections with equal `template` and `key` are the same operator."""

    operand: cp.Expression
    template: str
    apply: Callable[[cp.Expression], cp.Expression]
    key: tuple[Any, ...] = ()


def split_selections(node: cp.Expression) -> list[Selection]:
    """Selections whose sum is the node; none if it is not such an atom."""
    if isinstance(node, _STACKING):
        return [_make_embedding(node, index) for index in range(len(node.args))]
    outer = _match_selection(node)
    if outer is None:
        return []
    inner = split_selections(outer.operand) if outer.template.count(OPERAND) == 1 else []
    if len(inner) != 1 or inner[0].template.count(OPERAND) > 1:
        return [outer]
    operand, template, apply, key = inner[0]
    template = outer.template.replace(OPERAND, template)
    return [Selection(operand, template, lambda x: outer.apply(apply(x)), key + outer.key)]


def distribute_sum(node: cp.Expression) -> cp.Expression:
    """The sum of all entries of a stack as the sum of its parts' sums; any other node unchanged."""
    if isinstance(node, _cvxpy.Sum) and node.shape == () and isinstance(node.args[0], _STACKING):
        return _cvxpy.Add([cp.sum(part) for part in node.args[0].args])
    return node


def _make_embedding(node: cp.Expression, index: int) -> Selection:
    def apply(x: cp.Expression) -> cp.Expression:
        zeros = [cp.Constant(np.zeros(arg.shape)) for arg in node.args]
        return node.copy([*zeros[:index], x, *zeros[index + 1 :]])

    slots = ", ".join(OPERAND if k == index else "0" for k in range(len(node.args)))
    key = tuple(arg.shape for arg in node.args)
    return Selection(node.args[index], f"{type(node).__name__.lower()}({slots})", apply, key)


def _match_selection(node: cp.Expression) -> Selection | None:
    if isinstance(node, _INDEXING):
        key = node.get_data()[-1] if isinstance(node, _cvxpy.Index) else node.key
        parts = key if isinstance(key, tuple) else (key,)
        template = f"{OPERAND}[{', '.join(map(_format_index, parts))}]"
        arrays = tuple(np.asarray(k).tobytes() for k in parts if np.ndim(k))
        return Selection(node.args[0], template, lambda x: node.copy([x]), arrays)
    if name := _UNARY_NAMES.get(type(node).__name__):
        options = "".join(f", {option}" for option in node.get_data() or () if option is not None)
        return Selection(node.args[0], f"{name}({OPERAND}{options})", lambda x: node.copy([x]))
    if not isinstance(node, _cvxpy.Add) or len(node.args) != 2:
        return None
    first, negated = node.args
    if not (isinstance(first, _INDEXING) and isinstance(negated, _cvxpy.Negate)):
        return None
    a, b = _match_selection(first), _match_selection(negated.args[0])
    if a is None or b is None or a.operand is not b.operand or first.shape != negated.shape:
        return None
    template = f"{a.template} - {b.template}"
    if template == f"{OPERAND}[1:] - {OPERAND}[:-1]":
        template = f"diff({OPERAND})"
    return Selection(a.operand, template, lambda x: a.apply(x) - b.apply(x), a.key + b.key)


def _format_index(key: Any) -> str:
    if isinstance(key, slice):
        parts = [key.start, key.stop] + ([] if key.step is None else [key.step])
        return ":".join("" if part is None else str(part) for part in parts)
    if np.ndim(key) == 0:
        return "..." if key is Ellipsis else str(key)
    indices = np.flatnonzero(key) if np.asarray(key).dtype == bool else np.ravel(key)
    suffix = ", ..." if len(indices) > _LISTED_INDEX_COUNT else ""
    return f"[{', '.join(map(str, indices[:_LISTED_INDEX_COUNT]))}{suffix}]"
