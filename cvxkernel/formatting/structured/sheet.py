"""The lines of a structured dual, of its optimality conditions and of their legends."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable

import numpy as np
import sympy

from cvxkernel.formatting.notation import Notation, Section
from cvxkernel.formatting.structured import algebra
from cvxkernel.formatting.structured.algebra import Formula, NamedArray, Role, Shape
from cvxkernel.formatting.structured.evaluation import get_constant_sign
from cvxkernel.formatting.structured.printer import (
    ELLIPSIS,
    Addend,
    Indices,
    Printer,
    abridge_runs,
    get_order,
    is_subtracted,
    split_sides,
)
from cvxkernel.formatting.structured.system import Entries, Equation, FenchelYoung, System
from cvxkernel.kernels.gram import Gram

_ALWAYS_NUMBERED = {"a", "A", "E"}
_MAX_LINE_ADDENDS = 4  # of the objective; more would overflow a page


def _list_formulas(*groups: Iterable[Entries | Equation | FenchelYoung]) -> list[Formula]:
    return [formula for group in groups for item in group for formula in item[:-1]]


def _has_legend_context(x: NamedArray) -> bool:
    is_matrix = x.role is Role.DATA and len(x.dims) == 2 and x.stem != "I"
    return x.context is not None and (is_matrix or algebra.has_unknowns(x))


def _find_symbols(formulas: list[Formula]) -> list[NamedArray]:
    """Those of the formulas, and of their legend, in the order of their creation."""
    symbols = {x for formula in formulas for x in formula.free_symbols}
    pending = list(symbols)
    while pending:
        if _has_legend_context(x := pending.pop()):
            pending += x.context.free_symbols - symbols
            symbols |= x.context.free_symbols
    return sorted(symbols, key=lambda x: x.dummy_index)


def _assign_names(symbols: list[NamedArray], adjoints: set[NamedArray]) -> dict[NamedArray, str]:
    """The user's names where they are unique, and otherwise numbered stems."""
    symbols = [x for x in symbols if x.role is not Role.OPERATOR or x in adjoints]
    given = Counter(x.stem for x in symbols if x.is_user_named)
    counts = Counter(x.stem for x in symbols)
    names = {x: x.stem for x in symbols if x.is_user_named and given[x.stem] == 1}
    names |= {x: x.stem for x in symbols if counts[x.stem] == 1 and x.stem not in _ALWAYS_NUMBERED}
    used, numbers = set(names.values()), {stem: itertools.count(1) for stem in counts}
    for x in symbols:
        if x not in names:
            candidates = (f"{x.stem}{number}" for number in numbers[x.stem])
            names[x] = next(name for name in candidates if name not in used)
            used.add(names[x])
    return names


class Sheet:
    """The dual and the conditions use the same names."""

    def __init__(self, system: System, is_latex: bool) -> None:
        self.system, self.notation = system, Notation(is_latex, {})
        self._constraint_formulas = _list_formulas(
            system.inequalities, system.equations, system.semidefinite
        )
        self._condition_formulas = self._constraint_formulas + _list_formulas(
            system.fenchel_young,
            system.primal_inequalities,
            system.primal_equations,
            system.primal_semidefinite,
            system.stationarity,
        )
        formulas = self._condition_formulas + _list_formulas(system.costs)
        adjoints = {x.args[0] for formula in formulas for x in formula.atoms(algebra.Adjoint)}
        self.printer = Printer(self.notation, _assign_names(_find_symbols(formulas), adjoints))

    def list_dual_sections(self, is_maximum: bool) -> list[Section]:
        addends: list[Addend] = []
        for cost, dims in sorted(self.system.costs, key=lambda entries: entries.dims == ()):
            cost, indices = -cost if is_maximum else cost, self.printer.choose_indices(dims)
            if dims == ():
                addends += self.printer.list_addends(cost, indices)
            else:
                addends.append(self._format_cost(cost, indices, is_maximum))
        addends = abridge_runs(addends, str, (is_maximum, self.notation(ELLIPSIS)))
        lines: list[str] = []
        for batch in itertools.batched(addends, _MAX_LINE_ADDENDS, strict=False):
            text = self.printer.join_addends(list(batch))
            lines.append(
                f"{'-' if batch[0][0] else '+'} {text.removeprefix('-')}" if lines else text
            )
        formulas = self._constraint_formulas + _list_formulas(self.system.costs)
        return [
            ("maximize" if is_maximum else "minimize", lines or ["0"]),
            ("subject to", self._abridge_lines(self._format_dual_constraints())),
            ("where", self._format_legend(formulas)),
        ]

    def _format_cost(self, cost: Formula, indices: tuple[str, ...], is_negated: bool) -> Addend:
        """As in the paper, the sum is of the conjugates, and the sign is outside it."""
        sign, letters = -1 if is_negated else 1, "".join(indices)
        is_negative, text = self.printer.format_sum(sign * cost, indices, letters)
        return is_negative != is_negated, text

    def list_condition_sections(self) -> list[Section]:
        system = self.system
        groups = [
            [self.format_fenchel_young(equality) for equality in system.fenchel_young],
            self._format_dual_constraints()
            + self._format_inequalities(system.primal_inequalities)
            + [self.format_constraint(equation) for equation in system.primal_equations]
            + list(map(self.format_semidefinite, system.primal_semidefinite)),
            [self.format_equation(equation) for equation in system.stationarity],
        ]
        nonempty = (self._abridge_lines(lines) for lines in groups if lines)
        sections = list(zip(["(i)", "(ii)", "(iii)"], nonempty, strict=False))
        return [*sections, ("where", self._format_legend(self._condition_formulas))]

    def format_fenchel_young(self, equality: FenchelYoung) -> str:
        value, cost, product, dims = equality
        if cost == product == 0:
            value = value.as_coeff_Mul()[1]
        indices, addends = self.printer.choose_indices(dims), []
        for part in (value, algebra.expand_products(cost)):
            addends += self.printer.list_addends(part, indices) if part != 0 else []
        left = self.printer.join_addends(addends) if addends else "0"
        return f"{left} = {self.printer.format(product, indices)}"

    def _abridge_lines(self, lines: list[str]) -> list[str]:
        return abridge_runs(list(dict.fromkeys(lines)), str, self.notation(ELLIPSIS))

    def _format_dual_constraints(self) -> list[str]:
        equations = sorted(self.system.equations, key=lambda equation: equation.right == 0)
        lines = self._format_inequalities(self.system.inequalities)
        lines += map(self.format_semidefinite, self.system.semidefinite)
        return lines + [self.format_constraint(equation) for equation in equations]

    def format_semidefinite(self, entries: Entries) -> str:
        return self.printer.format(algebra.Semidefinite(entries.formula), None)

    def format_constraint(self, equation: Equation) -> str:
        """With the subtracted addends on the right, unless it is a definition."""
        left, right, dims = equation
        if right == 0:
            left, right = split_sides(left)
            if not algebra.has_unknowns(left):
                left, right = right, left
            if right == 0:
                left = left.as_content_primitive()[1]
        return self.format_equation(Equation(left, right, dims))

    def format_inequality(self, entries: Entries) -> str:
        return self._format_inequalities([entries])[0]

    def format_equation(self, equation: Equation) -> str:
        left, right, dims = equation
        addends = [x for side in (left, right) for x in sympy.Add.make_args(side)]
        has_map = any(
            isinstance(x.as_coeff_Mul()[1], algebra.Product | algebra.Apply) for x in addends
        )
        is_matrix_equation = has_map and not (left - right).has(algebra.Reduction, algebra.Column)
        indices: Indices = None if is_matrix_equation else self.printer.choose_indices(dims)
        return " = ".join(self.printer.format(side, indices) for side in (left, right))

    def _format_inequalities(self, inequalities: list[Entries]) -> list[str]:
        """Each as a bound on its last unknown. A lower and an upper bound share a line."""
        bounds: dict[tuple[Formula, Shape], tuple[list[Formula], list[Formula]]] = {}
        for formula, dims in inequalities:
            addends = sympy.Add.make_args(formula)
            last = max(addends, key=_get_subject_order)
            factors = (x for x in sympy.Mul.make_args(last) if algebra.get_dims(x) == ())
            scale = sympy.Mul(*filter(get_constant_sign, factors))
            subject = last / scale
            lower, upper = bounds.setdefault((subject, dims), ([], []))
            ends = upper if get_constant_sign(scale) < 0 else lower
            ends.append(algebra.expand_products((last - formula) / scale))
        lines = []
        for (subject, dims), (lower, upper) in bounds.items():
            indices = self.printer.choose_indices(dims)
            for low, high in itertools.zip_longest(lower, upper):
                sides = [
                    self.printer.format(x, indices) for x in (low, subject, high) if x is not None
                ]
                if high is None:
                    lines.append(f" {self.notation('>=')} ".join(sides[::-1]))
                else:
                    lines.append(f" {self.notation('<=')} ".join(sides))
        return lines

    def _format_legend(self, formulas: list[Formula]) -> list[str]:
        symbols = [x for x in _find_symbols(formulas) if x in self.printer.names]
        symbols.sort(key=lambda x: (x.stem != "lam", x.role.value))
        has_one_P = sum(x.role is Role.KERNEL_MULTIPLIER for x in self.system.multipliers) == 1
        lines = [
            line
            for x in symbols
            if not (has_one_P and x.role is Role.KERNEL_MULTIPLIER)
            and (line := self._describe_symbol(x))
        ]
        divisors = [x.base for k in formulas for x in k.atoms(sympy.Pow) if x.exp.is_negative]
        divisors += [x.args[1] for k in formulas for x in k.atoms(algebra.RelativeEntropy)]
        if not all(map(get_constant_sign, divisors)):
            note = "x/0 is 0 for x = 0, and infinite otherwise"
            lines.append(self.notation.escape_text(note))
        return self._abridge_lines(lines)

    def _describe_symbol(self, x: NamedArray) -> str:
        notation, name = self.notation, self.notation.format_name(self.printer.names[x])
        if x.role is Role.FUNCTION:
            return f"{name} = {self.printer.format(x.context, None)}"
        if x.role is Role.VARIABLE:
            note = f" is the variable of shape {x.dims}"
            return "" if x.is_user_named or x.stem != "x" else name + notation.escape_text(note)
        if x.role is Role.KERNEL:
            return name + notation.escape_text(f" is {_describe_gram(x.origin)}")
        if x.role is Role.OPERATOR:
            operand = next(k for k in ("x", "v", "t") if k not in self.printer.names.values())
            return f"{name} {operand} = {self.printer.format_template(x.origin.template, operand)}"
        context = self.printer.format(x.context, None) if _has_legend_context(x) else ""
        if algebra.has_unknowns(x):
            return name + notation.escape_text(" belongs to ") + context
        if len(x.dims) < 2:
            return f"{name} = {notation.format_values(np.asarray(x.value))}"
        text = " is the {} x {} matrix".format(*x.dims)
        if x.stem == "I" and not x.is_user_named:
            return name + notation.escape_text(text.replace("matrix", "identity matrix"))
        text += " in " if context else " of targets" if x.stem == "Y" else " that was given"
        return name + notation.escape_text(text) + context


def _describe_gram(gram: Gram) -> str:
    if gram.kernel is None:
        return f"the given {gram.n} x {gram.n} kernel matrix"
    kernel = re.sub(r"\w+=None(, )?", "", repr(gram.kernel))
    kernel = re.sub(r"\d+\.\d{7,}", lambda number: f"{float(number[0]):.6g}", kernel)
    rank = f", approximated at rank {gram.rank}" if gram.rank else ""
    return f"the {gram.n} x {gram.n} matrix of {kernel}{rank}"


def _get_subject_order(addend: Formula) -> tuple[int, list[int], bool, bool]:
    """The unknown that is innermost in the problem comes last."""
    role, _, _, unknowns, _ = get_order(addend)
    return (
        role,
        unknowns[-1:],
        addend.has(algebra.Product, algebra.Apply),
        not is_subtracted(addend),
    )
