"""The way back from a standard form's point to the user's variables and constraints."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import Array, RowData, make_consecutive_slices
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.parsing.penalised import CoefficientLayout
from cvxkernel.parsing.statement import (
    Constraint,
    ParsedTerm,
    Statement,
)
from cvxkernel.parsing.substitution import Substitution
from cvxkernel.problems.standard import Point, StandardForm


class NotStandardError(Exception):
    """Why a problem has no standard form."""


@dataclass(frozen=True, eq=False)
class ParsedBlock(ParsedTerm):
    """A block of the standard form, with what the user wrote for it.

    `duals` gives, for each constraint that went into it, cvxpy's multiplier from the rows' z and
    p. `slack` is a variable that was eliminated, with the function that gives it back from z.
    The multiplier of the term's argument as declared is `row_factors * p - added_slope`.
    """

    function: ScalarFunction
    size: int
    duals: Mapping[Constraint, Callable[[Array, Array], Array]] = field(default_factory=dict)
    slack: tuple[cp.Variable, ScalarFunction] | None = None
    row_factors: RowData = 1.0
    added_slope: RowData = 0.0


@dataclass(frozen=True, eq=False)
class StandardRecovery:
    """`layout` relates the form's c to the user's penalised variables.

    With `is_rewritten`, the form's terms are not the declared ones, and `unpenalised` may hold
    variables that are not the user's. Certificates then evaluate the declared problem too.
    """

    statement: Statement
    form: StandardForm
    terms: list[ParsedBlock]
    layout: CoefficientLayout
    unpenalised: list[cp.Variable]
    substitution: Substitution
    is_rewritten: bool

    @property
    def is_linear(self) -> bool:
        """Whether the model has weights w and no kernel."""
        return self.layout.parts[0].is_linear

    @property
    def bias_columns(self) -> Array:
        """`form.bias_columns`, without those of the variables that a rewrite added."""
        declared_ids, columns = {x.id for x in self.statement.variables}, self.form.bias_columns
        is_declared = [x.id in declared_ids for x in self.unpenalised for _ in range(x.size)]
        return columns[np.array(is_declared, dtype=bool)[columns]]

    def recover_variables(self, point: Point, z: Array) -> dict[cp.Variable, Array]:
        """The user's variables at a point whose rows are z."""
        spans = make_consecutive_slices(variable.size for variable in self.unpenalised)
        values = {x: point.beta[span] for x, span in zip(self.unpenalised, spans, strict=True)}
        values |= self.layout.recover_variables(point.c)
        for block, rows in zip(self.terms, self.form.rows, strict=True):
            if block.slack is not None:
                variable, function = block.slack
                values[variable] = function.evaluate(block.function.project_onto_domain(z[rows]))
        values = self.substitution.recover_variables(values)
        return {
            x: values.get(x, np.zeros(x.size)).reshape(x.shape, order="F")
            for x in self.statement.variables
        }

    def recover_constraint_duals(self, z: Array, p: Array) -> dict[Constraint, Array]:
        """cvxpy's multiplier of each constraint."""
        pairs = list(zip(self.terms, self.form.rows, strict=True))
        slopes = [block.row_factors * p[rows] - block.added_slope for block, rows in pairs]
        return self.substitution.recover_constraint_duals(slopes) | {
            constraint: compute_dual(z[rows], p[rows])
            for block, rows in pairs
            for constraint, compute_dual in block.duals.items()
        }
