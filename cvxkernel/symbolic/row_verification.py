"""Comparison of a row-wise formula with cvxpy's values and with the numerical conjugate."""

from typing import NamedTuple

import cvxpy as cp
import numpy as np
import sympy as sp

from cvxkernel._arrays import Array
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.symbolic.nodes import evaluate
from cvxkernel.symbolic.row_nodes import P_ENTRY, Z_ENTRY, expand_row, list_entry_symbols
from cvxkernel.symbolic.row_rules import RowCase
from cvxkernel.symbolic.sampling import Point

_TOLERANCE = 1e-9  # relative; far above rounding, and far below `_OUTSIDE_STEP`
_OUTSIDE_STEP = 1e-5  # relative; from the domain's boundary to a point beyond it
_MIN_OUTSIDE_FRACTION = 0.01  # of that step, from which the formula must be infinite
_SCALES = 0.03, 0.3, 1.0, 3.0, 30.0  # of the test points, to reach each piece and each face


class RowSample(NamedTuple):
    """The loss at the targets `y`. `point` has the parameters and the first row of `y`."""

    point: Point
    y: Array
    expression: cp.Expression


def evaluate_first_row(expression: cp.Expression, z: Array) -> float:
    expression.variables()[0].value = z
    return float(expression.value[0])


def _add_row(point: Point, entry: sp.Symbol, row: Array) -> Point:
    return point | dict(zip(list_entry_symbols(entry, row.size), row.tolist(), strict=True))


def _are_close(value: float, expected: float) -> bool:
    return bool(np.isclose(value, expected, _TOLERANCE, _TOLERANCE))


@np.errstate(all="ignore")
def verify_row_function(function: sp.Expr, sample: RowSample, rng: np.random.Generator) -> bool:
    """Whether `function` has the loss's values."""
    expanded = expand_row(function, sample.y.shape[1])
    return all(
        _are_close(
            float(evaluate(expanded, _add_row(sample.point, Z_ENTRY, z[0]))),
            evaluate_first_row(sample.expression, z),
        )
        for z in (scale * rng.normal(size=sample.y.shape) for scale in _SCALES)
    )


@np.errstate(all="ignore")
def verify_row_case(
    case: RowCase, sample: RowSample, function: ScalarFunction, rng: np.random.Generator
) -> bool:
    """Whether the case is right inside the domain, on its boundary and just outside it."""
    shape = sample.y.shape
    value = expand_row(case.value, shape[1])
    relations = [x for r in case.domain for x in sp.And.make_args(expand_row(r, shape[1]))]

    def evaluate_case(p: Array) -> float:
        point = _add_row(sample.point, P_ENTRY, p[:: shape[0]])
        for relation in relations:
            sides = (float(evaluate(side, point)) for side in relation.args)
            if not evaluate(relation, point) and not _are_close(*sides):
                return np.inf
        return float(evaluate(value, point))

    for scale in _SCALES:
        t = scale * rng.normal(size=sample.y.size)
        nearest = function.project_onto_conjugate_domain(t)
        gradient = function.project_onto_conjugate_domain(t - function.compute_prox(t, 0.0, 1.0).x)
        for p in nearest, gradient:
            if not _are_close(evaluate_case(p), function.evaluate_conjugate(p)[:: shape[0]].sum()):
                return False
        # The centered normal keeps the row's sum, so it violates a bound but not an equation.
        normal = (t - nearest).reshape(shape, order="F")
        for direction in normal, normal - normal.mean(axis=1, keepdims=True):
            step = _OUTSIDE_STEP * (1 + np.abs(nearest).max())
            p = nearest + step * direction.ravel(order="F") / (np.abs(direction).max() or 1)
            distance = np.linalg.norm((p - function.project_onto_conjugate_domain(p))[:: shape[0]])
            if distance > _MIN_OUTSIDE_FRACTION * step and evaluate_case(p) != np.inf:
                return False
    return True
