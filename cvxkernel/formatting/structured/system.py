"""A dual problem and its optimality conditions, as formulas."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import sympy

from cvxkernel.formatting.structured.algebra import Formula, NamedArray, Role, Shape, make_symbol


class Entries(NamedTuple):
    """A formula for each entry of an array of the given shape."""

    formula: Formula
    dims: Shape


class Equation(NamedTuple):
    left: Formula
    right: Formula
    dims: Shape


class FenchelYoung(NamedTuple):
    """value + cost = product."""

    value: Formula
    cost: Formula
    product: Formula
    dims: Shape


@dataclass(eq=False)
class System:
    """The negative of the dual: minimise the sum of the `costs` over the `multipliers`.

    The `inequalities` are >= 0, and the `semidefinite` matrices are symmetric and >> 0. An equation
    whose left side is one multiplier defines it; the others have 0 on the right. With these
    constraints, the last five lists are necessary and sufficient for a primal and a dual point to
    have equal values.
    """

    multipliers: list[NamedArray] = field(default_factory=list)
    costs: list[Entries] = field(default_factory=list)
    inequalities: list[Entries] = field(default_factory=list)
    equations: list[Equation] = field(default_factory=list)
    semidefinite: list[Entries] = field(default_factory=list)
    fenchel_young: list[FenchelYoung] = field(default_factory=list)
    primal_inequalities: list[Entries] = field(default_factory=list)
    primal_equations: list[Equation] = field(default_factory=list)
    primal_semidefinite: list[Entries] = field(default_factory=list)
    stationarity: list[Equation] = field(default_factory=list)

    def add_multiplier(
        self, stem: str, dims: Shape, context: Formula, role: Role = Role.MULTIPLIER
    ) -> NamedArray:
        self.multipliers.append(make_symbol(stem, role, dims, context=context))
        return self.multipliers[-1]

    def require_nonnegative(self, dims: Shape, *formulas: Formula) -> None:
        self.inequalities += [Entries(formula, dims) for formula in formulas]

    def require_zero(self, dims: Shape, formula: Formula) -> None:
        self.equations.append(Equation(formula, sympy.S.Zero, dims))

    def map_formulas(self, function: Callable[[Formula], Formula]) -> None:
        """Replace each formula by the function's result."""
        for name, items in vars(self).items():
            if name != "multipliers":
                items[:] = [type(item)(*map(function, item[:-1]), item.dims) for item in items]
