"""The printed optimality conditions that a given point violates."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import Array
from cvxkernel.duality.certificate import Condition
from cvxkernel.formatting.structured.algebra import Formula, Product, Role, Shape
from cvxkernel.formatting.structured.evaluation import evaluate_formula
from cvxkernel.formatting.structured.sheet import Sheet
from cvxkernel.formatting.structured.system import System


class Violation(NamedTuple):
    """A condition's text, its largest violation, and the index of that entry."""

    condition: Condition
    text: str
    amount: float
    entry: tuple[int, ...]


def list_violations(
    system: System, variables: Mapping[cp.Variable, Array], P: Array | None
) -> Iterator[Violation]:
    """Of the conditions that hold no multiplier other than P."""
    sheet = Sheet(system, is_latex=False)
    values: dict[Formula, Array] = {
        x: variables[x.origin]
        for x in sheet.printer.names
        if x.role is Role.VARIABLE and x.origin in variables
    }
    multipliers = [x for x in system.multipliers if x.role is Role.KERNEL_MULTIPLIER]
    if len(multipliers) == 1 and P is not None and np.size(P) == np.prod(multipliers[0].dims):
        values[multipliers[0]] = np.reshape(P, multipliers[0].dims, order="F")

    def measure_violation(
        condition: Condition,
        g: Formula,
        dims: Shape,
        is_equation: bool,
        format_text: Callable[[], str],
    ) -> Iterator[Violation]:
        for product in g.atoms(Product) - values.keys():  # each product with K is computed once
            values[product] = evaluate_formula(product, values)
        value = np.broadcast_to(evaluate_formula(g, values), dims)
        excess = np.abs(value) if is_equation else -value
        if condition is Condition.FENCHEL_YOUNG:  # rounding can move a point out of a domain
            excess = np.where(np.isfinite(excess), excess, 0.0)
        if excess.max() > 0:
            index = np.unravel_index(excess.argmax(), dims)
            kept = tuple(int(k) for k, size in zip(index, dims, strict=True) if size > 1)
            text = format_text().replace("sum_i P_i ", "sum(P) ")
            yield Violation(condition, text, float(excess.max()), kept)

    for condition, inequalities, equations in (
        (Condition.DUAL_FEASIBILITY, system.inequalities, system.equations),
        (Condition.PRIMAL_FEASIBILITY, system.primal_inequalities, system.primal_equations),
    ):
        for entries in inequalities:
            yield from measure_violation(
                condition, *entries, False, partial(sheet.format_inequality, entries)
            )
        for equation in equations:
            format_text = partial(sheet.format_constraint, equation)
            difference = equation.left - equation.right
            yield from measure_violation(condition, difference, equation.dims, True, format_text)
    for entries in system.primal_semidefinite:
        matrix = np.broadcast_to(evaluate_formula(entries.formula, values), entries.dims)
        if np.isfinite(matrix).all() and (amount := -np.linalg.eigvalsh(matrix)[0]) > 0:
            text = sheet.format_semidefinite(entries)
            yield Violation(Condition.PRIMAL_FEASIBILITY, text, float(amount), ())
    for equality in system.fenchel_young:
        format_text = partial(sheet.format_fenchel_young, equality)
        gap = equality.value + equality.cost - equality.product
        yield from measure_violation(Condition.FENCHEL_YOUNG, gap, equality.dims, True, format_text)
    for equation in system.stationarity:
        format_text = partial(sheet.format_equation, equation)
        yield from measure_violation(
            Condition.STATIONARITY, equation.left, equation.dims, True, format_text
        )
