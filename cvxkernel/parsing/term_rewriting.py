"""Terms that are not elementwise, rewritten as sums of elementwise terms.

With g a loss whose minimum is m in every row, and whose sides are the lines l and r:

    sum_largest(g, k) = min over s >= m          of  k s + sum(pos(l - s) + pos(r - s))
    pos(g - t)        = min over s >= max(m, t)  of  s - t + pos(l - s) + pos(r - s)

The bounds on s are exact penalties, so that every term stays finite.
"""

from dataclasses import replace
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxkernel import _cvxpy
from cvxkernel._arrays import RowData, collapse_constant_array
from cvxkernel.functions.elementwise import try_parse_elementwise
from cvxkernel.functions.epigraph import add_expressions, scale_expression
from cvxkernel.functions.expression_utils import WeightedNode, expand_addends, is_affine
from cvxkernel.functions.plq import convert_to_plq
from cvxkernel.kernels.atoms import KernelProduct, KernelQuad
from cvxkernel.parsing.statement import ObjectiveTerm, Statement

_EXTREMA = cp.sum_largest, cp.max, cp.min, cp.norm_inf


class _Sides(NamedTuple):
    """g = max(*lines, floor), where at most one of the lines exceeds `floor` in any row."""

    lines: list[cp.Expression]
    floor: float


def rewrite_terms(statement: Statement) -> Statement:
    """An equivalent statement, which may have more variables; `statement` if no rule applies."""
    result = replace(statement, terms=[], linear_terms=[*statement.linear_terms])
    is_changed = False
    for term in statement.terms:
        addends = None if term.elementwise_form else _rewrite_term(term)
        if addends is None:
            result.terms.append(term)
            continue
        is_changed, start = True, len(result.terms)
        for weight, expression in addends:
            result.add_to_objective(weight, expression)
        result.terms[start:] = [replace(new, source=term.source) for new in result.terms[start:]]
    return result if is_changed else statement


def suggest_rewrite(node: cp.Expression) -> str:
    """What to write in place of a term that no rule applies to, as a sentence's end; or ""."""
    if isinstance(node, _EXTREMA):
        return (
            ". The largest losses are supported for a loss with one linear piece on each side of a "
            "common minimum, such as hinge, absolute, pinball or epsilon_insensitive"
        )
    if isinstance(node, _cvxpy.Pnorm) and node.size == 1:
        return ". Its power cp.sum(cp.abs(x) ** p) is elementwise, and differs only in lam"
    if isinstance(node, _cvxpy.QuadForm):
        return ". With a sparse factor L = B'B, write cp.sum_squares(B @ f)"
    return ""


def _rewrite_term(term: ObjectiveTerm) -> list[WeightedNode] | None:
    node, weight = term.expression, term.weight
    if isinstance(node, KernelQuad):
        is_function = any(isinstance(x, KernelProduct) for x in _cvxpy.iterate_nodes(node))
        if is_function and node.gram.kernel is None:
            return [(weight, cp.square(sp.csr_array(node.gram.factor.F.T) @ node.args[0]))]
    elif isinstance(node, cp.maximum):
        return _rewrite_excess(weight, node)
    elif isinstance(node, _EXTREMA) and node.size == 1 < node.args[0].size:
        if isinstance(node, cp.sum_largest | cp.max):
            count = node.k if isinstance(node, cp.sum_largest) else 1
            return _rewrite_largest(weight, node.args[0], count)
        if isinstance(node, cp.min):
            return _rewrite_largest(-weight, -node.args[0], 1)
        return _rewrite_largest(weight, cp.abs(node.args[0]), 1)
    return None


def _rewrite_largest(weight: RowData, g: cp.Expression, count: float) -> list[WeightedNode] | None:
    if (sides := _find_sides(g)) is None:
        return None
    threshold = cp.Variable(name="threshold")
    addends = [(weight, cp.pos(line - threshold)) for line in sides.lines]
    addends.append((weight * min(count, g.size), threshold))
    if np.isfinite(sides.floor):
        addends.append((weight * g.size, cp.pos(sides.floor - threshold)))
    return addends


def _rewrite_excess(weight: RowData, node: cp.Expression) -> list[WeightedNode] | None:
    """pos(g - t) for a scalar t, as in a conditional value at risk that is typed out."""
    if len(node.args) != 2 or not node.args[1].is_constant() or node.args[0].size != node.size:
        return None
    parts, constant = expand_addends(node.args[0] - node.args[1])
    scalars, others = [], []
    for factor, part in parts:
        if isinstance(part, _cvxpy.Promote) and is_affine(part) and np.ndim(factor) == 0:
            scalars.append(-factor * cp.sum(part.args[0]))
        else:
            others.append((factor, part))
    if not (scalars and others) or np.any(node.args[1].value):
        return None
    sides = _find_sides(_combine_parts(others) + constant)
    if sides is None or not np.isfinite(sides.floor):
        return None
    level, threshold = sum(scalars), cp.Variable(name="threshold")
    total = float(np.broadcast_to(weight, node.size).sum())
    bounds = threshold - level, cp.pos(sides.floor - threshold), cp.pos(level - threshold)
    return [(weight, cp.pos(line - threshold)) for line in sides.lines] + [
        (total, bound) for bound in bounds
    ]


def _combine_parts(parts: list[WeightedNode]) -> cp.Expression:
    return add_expressions(*(scale_expression(w, cp.vec(node, order="F")) for w, node in parts))


def _find_sides(g: cp.Expression) -> _Sides | None:
    """None unless g is affine, or piecewise linear with one line on each side of its minimum."""
    if is_affine(g):
        return _Sides([cp.vec(g, order="F")], -np.inf)
    form = try_parse_elementwise([g])
    plq = form and convert_to_plq(form.functions[0])
    if not (form and plq and plq.is_linear and plq.is_finite):
        return None
    floor = collapse_constant_array(plq.infimum + form.constants[0])
    slopes, offsets = plq.s[[0, -1]], form.constants[0] - plq.transposed.f[[0, -1]]
    is_side = (plq.s == slopes[0]) | (plq.s == slopes[1]) | (plq.s == 0)
    if np.ndim(floor) or not np.isfinite(floor) or not is_side.all():
        return None
    if (slopes == 0).any(axis=0).all():  # each row has one side only, as a hinge has
        slopes, offsets = slopes.sum(axis=0)[None], np.where(slopes[0], *offsets)[None]
    argument = _combine_parts(form.base)
    lines = [
        cp.multiply(collapse_constant_array(slope), argument) + collapse_constant_array(offset)
        for slope, offset in zip(slopes, offsets, strict=True)
    ]
    return _Sides(lines, float(floor))
