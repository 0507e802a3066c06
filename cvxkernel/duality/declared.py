"""The user's own objective and constraints, as written, at the user's own values."""

from collections.abc import Mapping
from typing import NamedTuple

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import Array
from cvxkernel.duality.linear_programs import ROUNDING_TOLERANCE
from cvxkernel.functions.evaluator import ExpressionEvaluator
from cvxkernel.parsing.statement import Statement, list_implied_constraints


class DeclaredValue(NamedTuple):
    """The objective, as a minimum, and the largest relative violation of a constraint."""

    objective: float
    violation: float


@np.errstate(all="ignore")
def evaluate_declared_problem(
    statement: Statement,
    values: Mapping[cp.Variable, Array],
    lengths: Mapping[cp.Variable, Array],
    extents: Mapping[cp.Variable, Array] | None = None,
) -> DeclaredValue:
    """`lengths` and `extents` are as for `ExpressionEvaluator`."""
    evaluate = ExpressionEvaluator(values, lengths, extents)
    objective = statement.sense * float(np.sum(evaluate(statement.objective)))
    implied = [k for variable in statement.variables for k in list_implied_constraints(variable)]
    for constraint in statement.normalized_constraints + implied:
        evaluate.require(constraint.constraint)
    return DeclaredValue(objective, evaluate.violation)


def compute_excess(declared: DeclaredValue, value: float, magnitude: float) -> float:
    """By how much the declared objective exceeds `value`; 0 if rounding explains that."""
    excess = declared.objective - value
    return 0.0 if abs(excess) <= ROUNDING_TOLERANCE * magnitude < np.inf else excess
