"""The general form's terms as parsed, and the way back to the user's variables."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import (
    Array,
    Matrix,
    flatten_column_major,
    make_consecutive_slices,
    require,
)
from cvxkernel.functions.expression_utils import is_affine
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.functions.vector import (
    ConeIndicator,
    VectorFunction,
)
from cvxkernel.kernels.gram import Gram
from cvxkernel.parsing.statement import (
    Constraint,
    ParsedTerm,
    Statement,
    list_implied_constraints,
)
from cvxkernel.problems.general import GeneralForm, GeneralTerm


@dataclass(frozen=True, eq=False)
class Term(ParsedTerm):
    """function(sum(blocks[variable] @ variable) + offset), with one multiplier for each row."""

    function: ScalarFunction | VectorFunction
    blocks: dict[cp.Variable, Matrix]
    offset: Array
    constraint: Constraint | None = None
    on_kernel: dict[cp.Variable, Matrix] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return self.offset.size

    @property
    def is_restrictive(self) -> bool:
        """Whether it is infinite anywhere."""
        if isinstance(self.function, ScalarFunction):
            return not self.function.is_finite
        return isinstance(self.function, ConeIndicator)

    @property
    def needs_margin(self) -> bool:
        """Whether it must hold strictly for regularity. Affine constraints need only hold."""
        if isinstance(self.function, ConeIndicator):
            return True
        if self.constraint is not None:
            return not is_affine(self.constraint.expression)
        return self.objective_term is not None and self.objective_term.elementwise_form is not None


@dataclass(frozen=True, eq=False)
class GeneralRecovery:
    """min constant + sum(cost[x] @ x) + sum(terms), over flat variables.

    `variables` are the user's and those that cone forms add. A variable c that the problem uses
    only through one kernel is listed in `kernels`, and stands for w = F'c, where K = F F'.
    """

    statement: Statement
    variables: list[cp.Variable]
    kernels: dict[cp.Variable, Gram]
    terms: list[Term]
    cost: dict[cp.Variable, Array]
    constant: float
    kernel_cost: dict[cp.Variable, Array]

    @cached_property
    def columns(self) -> dict[cp.Variable, slice]:
        """Where each variable lies in the flat point."""
        sizes = {variable: cost.size for variable, cost in self.cost.items()}
        sizes |= {x: block.shape[1] for term in self.terms for x, block in term.blocks.items()}
        return dict(zip(sizes, make_consecutive_slices(sizes.values()), strict=True))

    @cached_property
    def form(self) -> GeneralForm:
        """The same problem in one matrix."""
        cost = np.zeros(sum(span.stop - span.start for span in self.columns.values()))
        for variable, own in self.cost.items():
            cost[self.columns[variable]] = own
        entries, row_count = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))], 0
        for term in self.terms:
            for variable, block in term.blocks.items():
                rows, columns, data = sp.find(block)
                entries.append((rows + row_count, columns + self.columns[variable].start, data))
            row_count += term.size
        rows, columns, data = map(np.concatenate, zip(*entries, strict=True))
        require(np.isfinite(data), data, "The coefficients of the variables must be finite")
        return GeneralForm(
            sp.csr_array((data, (rows, columns)), (row_count, cost.size), dtype=float),
            np.concatenate([[], *(term.offset for term in self.terms)]),
            cost,
            [GeneralTerm(t.function, t.size, isinstance(t.source, Constraint)) for t in self.terms],
            self.constant,
        )

    def split_multipliers(self, p: Array) -> list[Array]:
        """Each term's part of the rows' multipliers."""
        return [p[rows] for _, rows in self.form.functions]

    def split_by_variable(self, x: Array) -> dict[cp.Variable, Array]:
        """The entries of x by variable, for the variables that stand in x as they are."""
        return {
            variable: x[span].reshape(variable.shape, order="F")
            for variable, span in self.columns.items()
            if variable not in self.kernels
        }

    def recover_variables(self, x: Array) -> dict[cp.Variable, Array]:
        """The user's variables at the flat point x."""
        values = {}
        for variable in self.statement.variables:
            is_used = variable in self.columns
            value = x[self.columns[variable]] if is_used else np.zeros(variable.size)
            if variable in self.kernels:
                w = value.reshape(-1, *variable.shape[1:], order="F")
                value = self.kernels[variable].factor.compute_coefficients(w)
            values[variable] = value.reshape(variable.shape, order="F")
        return values

    @property
    def kernel_variables(self) -> list[cp.Variable]:
        """The variables c that appear as K c."""
        return list(
            dict.fromkeys([*self.kernel_cost, *(c for t in self.terms for c in t.on_kernel)])
        )

    @property
    def has_truncated_factor(self) -> bool:
        """Whether a factor of K spans less than the true kernel's functions do."""
        return any(
            g.features is None and g.factor.F.shape[1] <= g.row_labels.max()
            for g in self.kernels.values()
        )

    @property
    def has_constraints(self) -> bool:
        """Whether anything can make it infeasible."""
        is_constrained = bool(self.statement.normalized_constraints) or any(
            map(list_implied_constraints, self.statement.variables)
        )
        return (
            is_constrained
            or bool(self.statement.objective.domain)
            or any(
                term.is_restrictive
                for term in self.terms
                if term.objective_term and term.objective_term.elementwise_form
            )
        )

    def compute_kernel_multipliers(self, multipliers: Array) -> dict[cp.Variable, Array]:
        """P for each variable c that appears as K c."""
        totals = dict(self.kernel_cost)
        for term, p in zip(self.terms, self.split_multipliers(multipliers), strict=True):
            for c, block in term.on_kernel.items():
                totals[c] = totals.get(c, 0.0) + block.T @ p
        return {c: P.reshape(c.shape, order="F") for c, P in totals.items()}

    def flatten_variables(self, values: dict[cp.Variable, Array], x: Array) -> Array:
        """The flat point x, with the given values in place of those variables' entries."""
        x = x.copy()
        for variable in values.keys() & self.columns.keys():
            value, gram = values[variable], self.kernels.get(variable)
            x[self.columns[variable]] = flatten_column_major(
                value if gram is None else gram.factor.F.T @ value
            )
        return x
