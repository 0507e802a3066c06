"""Elimination of the multipliers that an equation, or their own bounds, determine."""

import math
from collections import defaultdict

import sympy

from cvxkernel.formatting.structured import algebra
from cvxkernel.formatting.structured.algebra import (
    Formula,
    NamedArray,
    Role,
    Shape,
    expand_products,
)
from cvxkernel.formatting.structured.evaluation import evaluate_constant, get_constant_sign
from cvxkernel.formatting.structured.system import Entries, Equation, System


def simplify_system(system: System) -> None:
    _normalize_system(system)
    while _eliminate_by_equation(system) or _eliminate_by_bounds(system):
        _normalize_system(system)
    _abbreviate_functions(system)


def _abbreviate_functions(system: System) -> None:
    """Name K c + b where it is an operand, or has several kernels."""
    formulas = [formula for equality in system.fenchel_young for formula in equality[:-1]]
    formulas += [x.context for x in system.multipliers]
    operations = (algebra.Apply, algebra.Product, algebra.Quadratic)
    nodes = dict.fromkeys(x for formula in formulas for x in sympy.preorder_traversal(formula))
    operands = {arg for x in nodes if isinstance(x, operations) for arg in x.args}
    names = {}
    for x in (x for x in nodes if x.is_Add):
        products = [k for k in x.args if isinstance(k, algebra.Product) and _is_variable(k.args[1])]
        is_function = all(k in products or _is_variable(k) for k in x.args)
        if is_function and products and (x in operands or len(products) > 1):
            dims = algebra.get_dims(x)
            names[x] = algebra.make_symbol("F" if dims[1:] else "f", Role.FUNCTION, dims, context=x)
    for total in (x for x in nodes if x.is_Add and x not in names):
        for x, name in list(names.items()):
            if name.is_Symbol and set(x.args) < set(total.args):
                names[total] = total - x + name
    system.map_formulas(lambda formula: formula.xreplace(names))
    for x in {x for formula in formulas for x in formula.free_symbols} | set(system.multipliers):
        x.context = None if x.context is None else x.context.xreplace(names)


def _is_variable(formula: Formula) -> bool:
    return isinstance(formula, NamedArray) and formula.role is Role.VARIABLE


def _normalize_system(system: System) -> None:
    """Merge the costs of each shape, and drop constraints that are repeated or always hold."""
    costs: dict[Shape, list[Formula]] = defaultdict(list)
    for formula, dims in system.costs:
        for addend in sympy.Add.make_args(expand_products(formula)):
            is_scalar = algebra.get_dims(addend) == ()
            costs[() if is_scalar else dims].append(addend * (math.prod(dims) if is_scalar else 1))
    totals = (Entries(sympy.Add(*addends), dims) for dims, addends in costs.items())
    system.costs = [total for total in totals if total.formula != 0]
    expanded = (Entries(expand_products(g), dims) for g, dims in system.inequalities)
    system.inequalities = [
        entries
        for entries in dict.fromkeys(expanded)
        if not (evaluate_constant(entries.formula) >= 0).all()
    ]
    equations = (
        Equation(expand_products(left), expand_products(right), dims)
        for left, right, dims in system.equations
    )
    system.equations = [e for e in dict.fromkeys(equations) if expand_products(e.left - e.right)]


def _split_linear(formula: Formula, x: NamedArray) -> tuple[Formula, Formula] | None:
    """(a, rest) if the formula is a x + rest, with a in data and rest free of x."""
    powers = _collect_powers(formula, x)
    if powers is None or powers.keys() - {0} != {1} or algebra.has_unknowns(powers[1]):
        return None
    return powers[1], powers.get(0, sympy.S.Zero)


def _collect_powers(formula: Formula, x: NamedArray) -> dict[Formula, Formula] | None:
    """The coefficient of each power of x; None if x also occurs in another way."""
    powers: dict[Formula, Formula] = {}
    for addend in sympy.Add.make_args(expand_products(formula)):
        factors = addend.as_powers_dict() if x in addend.free_symbols else {}
        exponent = factors.get(x, sympy.S.Zero)
        coefficient = addend / x**exponent
        if x in coefficient.free_symbols:
            return None
        powers[exponent] = powers.get(exponent, 0) + coefficient
    return powers


def _substitute(system: System, x: NamedArray, value: Formula) -> None:
    system.multipliers.remove(x)
    system.map_formulas(lambda formula: formula.xreplace({x: value}))


def _eliminate_by_equation(system: System) -> bool:
    in_costs = {x for cost in system.costs for x in cost.formula.free_symbols}
    for equation in system.equations:
        left, right, dims = equation
        is_definition = right != 0
        unknowns = [
            x for x in (right if is_definition else left).free_symbols if algebra.has_unknowns(x)
        ]
        if (
            is_definition and len(unknowns) > 1
        ):  # a sum of multipliers reads better than a difference
            continue
        for x in sorted(unknowns, key=lambda x: (x in in_costs, -x.dummy_index)):
            if x.role is not Role.MULTIPLIER or x.dims != dims:
                continue
            linear = _split_linear(left - right, x)
            if linear and (abs(evaluate_constant(linear[0])) > 0).all():
                value = expand_products(-linear[1] / linear[0])
                is_broadcast = any(algebra.get_dims(k) != dims for k in sympy.Add.make_args(value))
                if is_broadcast and x in _find_matrix_arguments(system):
                    continue  # A - t >> 0 would be read as A - t I >> 0
                system.equations.remove(equation)
                _substitute(system, x, value)
                return True
    return False


def _find_matrix_arguments(system: System) -> set[NamedArray]:
    """The symbols in semidefinite constraints and in functions of a spectrum."""
    formulas = [x.formula for x in system.semidefinite]
    for entries in (*system.costs, *system.inequalities):
        formulas += entries.formula.atoms(algebra.Spectral)
    return {x for formula in formulas for x in formula.free_symbols}


def _eliminate_by_bounds(system: System) -> bool:
    """Set a multiplier to its lower bound, if the cost does not decrease in it."""
    in_equations = {x for left, right, _ in system.equations for x in (left - right).free_symbols}
    in_equations |= _find_matrix_arguments(system)
    for x in system.multipliers:
        if x.role is not Role.MULTIPLIER or x in in_equations:
            continue
        own = [entries for entries in system.inequalities if x in entries.formula.free_symbols]
        bounds = _list_bounds(own, x)
        if bounds is None or not bounds[0]:
            continue
        lower, upper = bounds
        lower = [end for end in lower if 0 not in lower or get_constant_sign(end) >= 0]
        if _is_cost_nondecreasing(system.costs, x, any(end.is_nonnegative for end in lower)):
            system.inequalities = [entries for entries in system.inequalities if entries not in own]
            least = algebra.Maximum(*lower)
            lower = [end for end in lower if end != 0 or least.has(algebra.Maximum) or least == 0]
            system.require_nonnegative(x.dims, *(high - low for low in lower for high in upper))
            if any(end != 0 and (end, x.dims) in system.inequalities for end in lower):
                least = algebra.Maximum(*(end for end in lower if end != 0))
            _substitute(system, x, least)
            return True
    return False


def _list_bounds(
    inequalities: list[Entries], x: NamedArray
) -> tuple[list[Formula], list[Formula]] | None:
    """The lower and the upper bounds on x; None unless each inequality is one of them."""
    lower: list[Formula] = []
    upper: list[Formula] = []
    for formula, dims in inequalities:
        linear = _split_linear(formula, x) if dims == x.dims else None
        if linear is None or not (sign := get_constant_sign(linear[0])):
            return None
        (lower if sign > 0 else upper).append(expand_products(-linear[1] / linear[0]))
    return lower, upper


def _extract_powers(formula: Formula, x: NamedArray) -> Formula:
    """For x >= 0: each (a x_+)^u with a > 0 as a^u x^u."""
    formula = formula.xreplace({algebra.Maximum(x, sympy.S.Zero): x})
    powers = (k for k in formula.atoms(sympy.Pow) if get_constant_sign(k.base / x) > 0)
    return formula.xreplace({k: (k.base / x) ** k.exp * x**k.exp for k in powers})


def _is_cost_nondecreasing(costs: list[Entries], x: NamedArray, is_nonnegative: bool) -> bool:
    for formula, dims in costs:
        if x in formula.free_symbols:
            if is_nonnegative:
                formula = _extract_powers(formula, x)
            powers = _collect_powers(formula, x) if dims == x.dims else None
            if powers is None:
                return False
            for exponent, coefficient in powers.items():
                is_increasing = exponent == 1 or (
                    is_nonnegative and get_constant_sign(exponent) > 0
                )
                is_weight = (evaluate_constant(coefficient) >= 0).all()
                if exponent != 0 and not (is_increasing and is_weight):
                    return False
    return True
