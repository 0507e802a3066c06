"""Formulas as text or LaTeX, either entry by entry with indices or in matrix notation."""

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

import sympy

from cvxkernel.formatting.notation import Notation
from cvxkernel.formatting.structured import algebra
from cvxkernel.formatting.structured.algebra import Formula, NamedArray, Role, Shape, get_dims
from cvxkernel.formatting.structured.selections import OPERAND

type Indices = tuple[str, ...] | None  # a letter for each axis, or None for matrix notation
type Addend = tuple[bool, str]  # whether it is subtracted, and its magnitude

ELLIPSIS = "..."
_MAX_RUN_LENGTH = 6  # of items that differ only in numbers; a longer run is abridged
_MAX_SMALL_DENOMINATOR = 100  # a larger one is not moved into a symbolic denominator


def abridge_runs[T](items: list[T], get_text: Callable[[T], str], ellipsis: T) -> list[T]:
    """Of many items that differ only in their numbers, keep the first two and the last."""
    runs: dict[str, list[T]] = {}
    for item in items:
        runs.setdefault(re.sub(r"\d+", "", get_text(item)), []).append(item)
    if all(len(run) <= _MAX_RUN_LENGTH for run in runs.values()):
        return items
    return [
        item
        for run in runs.values()
        for item in (run if len(run) <= _MAX_RUN_LENGTH else [*run[:2], ellipsis, run[-1]])
    ]


def get_order(formula: Formula) -> tuple[int, bool, bool, list[int], str]:
    """Sorts data before multipliers before variables, and linear formulas before others."""
    symbols = formula.free_symbols
    role = max((x.role.value for x in symbols), default=0)
    is_nonlinear = formula.has(sympy.Abs, sympy.Pow, algebra.Maximum, algebra.Reduction)
    unknowns = sorted(x.dummy_index for x in symbols if x.role.value == role)
    return role, is_nonlinear, not formula.has(algebra.Product), unknowns, str(formula.func)


def collect_addends(formula: Formula) -> list[Formula]:
    """The addends, with those merged that differ only in factors of data."""
    groups: dict[Formula, list[Formula]] = {}
    constants = []
    for addend in sympy.Add.make_args(formula):
        unknown_factors, data = sympy.sift(
            sympy.Mul.make_args(addend), algebra.has_unknowns, binary=True
        )
        unknown = sympy.Mul(*unknown_factors)
        if unknown == 1:
            constants.append(addend)
        else:
            groups.setdefault(unknown, []).append(sympy.Mul(*data))
    merged = []
    for unknown, factors in groups.items():
        total = sympy.Add(*factors)
        is_negated = len(factors) > 1 and all(x.could_extract_minus_sign() for x in factors)
        merged.append(sympy.Mul(-1, -total, unknown) if is_negated else total * unknown)

    def get_addend_order(addend: Formula) -> tuple[Any, ...]:
        role, *rest = get_order(addend)
        return is_subtracted(addend), addend != 1, -role, *rest

    return sorted([*merged, *constants], key=get_addend_order)


def is_subtracted(addend: Formula) -> bool:
    return bool(addend.as_coeff_Mul()[0] < 0)


class Printer:
    def __init__(self, notation: Notation, names: dict[NamedArray, str]) -> None:
        self.notation, self.names = notation, names
        matrices = [x.dims for x in names if len(x.dims) == 2 and x.role is not Role.OPERATOR]
        row_counts = {x.dims[0] for x in names if x.role is Role.KERNEL}
        self._column_counts = {
            columns for rows, columns in matrices if rows != columns
        } - row_counts

    def choose_indices(self, dims: Shape, used: Iterable[str] = ()) -> tuple[str, ...]:
        """i for samples and k for outputs, unless these are in use."""
        chosen: list[str] = []
        for axis, size in enumerate(dims):
            is_column = axis == 1 or (len(dims) == 1 and size in self._column_counts)
            letters = itertools.chain("k" * is_column, "ijlmrst")
            is_singleton = size == 1 and len(dims) > 1
            chosen.append(
                "" if is_singleton else next(x for x in letters if x not in (*used, *chosen))
            )
        return tuple(chosen)

    def format(self, formula: Formula, indices: Indices) -> str:
        if isinstance(formula, algebra.Semidefinite):
            sides = split_sides(formula.args[0])
            return f" {self.notation('>>')} ".join(self.format(x, None) for x in sides)
        if isinstance(formula, sympy.Rel):
            relation = "=" if isinstance(formula, sympy.Eq) else self.notation("<=")
            return f" {relation} ".join(self.format(x, indices) for x in split_sides(formula.lhs))
        return self.join_addends(self.list_addends(formula, indices))

    def list_addends(self, formula: Formula, indices: Indices) -> list[Addend]:
        return [
            (
                is_subtracted(x),
                self._format_product(abs(x.as_coeff_Mul()[0]), x.as_coeff_Mul()[1], indices),
            )
            for x in collect_addends(formula)
        ]

    def join_addends(self, addends: list[Addend]) -> str:
        addends = abridge_runs(addends, str, (False, ELLIPSIS))
        parts = []
        for index, (is_negative, text) in enumerate(addends):
            if text == ELLIPSIS:
                is_negative, text = addends[index - 1][0], self.notation(ELLIPSIS)
            parts += ["-" if is_negative else "+", text]
        return ("-" if parts[0] == "-" else "") + " ".join(parts[1:])

    def format_sum(self, formula: Formula, indices: tuple[str, ...], letters: str) -> Addend:
        """The sum of the formula over the given letters."""
        addends = collect_addends(formula)
        is_negative = all(map(is_subtracted, addends))
        body = self.format(-formula if is_negative else formula, indices)
        body = self.notation.parenthesize(body) if len(addends) > 1 else body
        return is_negative, f"{self._attach_indices(self.notation('sum'), letters)} {body}"

    def _attach_indices(self, text: str, letters: str) -> str:
        if not letters:
            return text
        is_grouped = self.notation.is_latex and len(letters) > 1
        return f"{text}_{{{letters}}}" if is_grouped else f"{text}_{letters}"

    def _select_letters(self, dims: Shape, indices: Indices) -> str:
        pairs = zip(dims[::-1], (indices or ())[::-1], strict=False)
        return "".join(letter for size, letter in pairs if size > 1)[::-1]

    def _format_product(self, number: Formula, rest: Formula, indices: Indices) -> str:
        notation = self.notation
        factors = sorted((x for x in sympy.Mul.make_args(rest) if x != 1), key=get_order)
        factors.sort(
            key=lambda x: isinstance(x, algebra.Total | algebra.Largest | algebra.LogSumExp)
        )
        lower = [x.base**-x.exp for x in factors if x.is_Pow and x.exp.is_negative]
        upper = [x for x in factors if not (x.is_Pow and x.exp.is_negative)]
        if not lower:
            return self._join_factors(number, upper, indices)
        divisor = number.q if number.q <= _MAX_SMALL_DENOMINATOR else 1
        trailing = [x for x in upper if x.has(algebra.Quadratic, algebra.Reduction)]
        upper = [x for x in upper if x not in trailing]
        sides = [(number * divisor, upper), (sympy.Integer(divisor), lower)]
        if notation.is_latex:
            top, bottom = (self.format(sympy.Mul(k, *xs), indices) for k, xs in sides)
            fraction = rf"\frac{{{top}}}{{{re.sub(r'^(\d+) (?=\\)', r'\1', bottom)}}}"
        else:
            top, bottom = (self._join_factors(k, xs, indices) for k, xs in sides)
            is_single = divisor == 1 and len(lower) == 1
            fraction = f"{top}/{bottom if is_single else f'({bottom})'}"
        return f"{fraction} {self._join_factors(1, trailing, indices)}" if trailing else fraction

    def _join_factors(self, number: Formula, factors: list[Formula], indices: Indices) -> str:
        text = "" if number == 1 and factors else self.notation.format_number(float(number))
        has_array = False
        for index, factor in enumerate(factors):
            is_array = indices is None and get_dims(factor) != ()
            is_open = index + 1 < len(factors) and isinstance(factor, _OPEN_ENDED)
            is_grouped = (
                factor.is_Add
                or is_open
                or (
                    has_array and is_array and isinstance(factor, algebra.Product | algebra.Adjoint)
                )
            )
            body = (
                self.format(factor, indices)
                if factor.is_Add
                else self._format_factor(factor, indices)
            )
            separator = f" {self.notation('*')} " if has_array and is_array else " "
            text += separator + (self.notation.parenthesize(body) if is_grouped else body)
            has_array |= is_array
        return text.strip()

    def _format_operand(self, formula: Formula, indices: Indices) -> str:
        """In brackets unless it is one symbol or has its own."""
        text = self.format(formula, indices)
        is_closed = isinstance(formula, NamedArray | sympy.Abs | algebra.Maximum | algebra.Call)
        is_closed |= isinstance(formula, algebra.Norm | sympy.Integer) and not is_subtracted(
            formula
        )
        is_closed |= isinstance(formula, algebra.Symmetric | algebra.Spectral)
        is_closed |= bool(indices) and isinstance(formula, algebra.Product | algebra.Apply)
        return text if is_closed else self.notation.parenthesize(text)

    def _format_factor(self, x: Formula, indices: Indices) -> str:
        notation, args = self.notation, x.args
        if isinstance(x, NamedArray):
            name = notation.format_name(self.names[x])
            return self._attach_indices(name, self._select_letters(x.dims, indices))
        if x.is_Pow:
            return self._format_power(x, indices)
        if isinstance(x, sympy.Abs):
            return notation("|(") + self.format(args[0], indices) + notation("|)")
        if isinstance(x, algebra.Maximum):
            if len(args) == 2 and 0 in args:
                body = notation.parenthesize(self.format(args[0] + args[1], indices))
                return notation.attach_script(body, "_", "+")
            return notation.format_call("max", *(self.format(arg, indices) for arg in args))
        if isinstance(x, algebra.RelativeEntropy):
            factor, ratio = self._format_operand(args[0], indices), args[0] * sympy.Pow(args[1], -1)
            separator = f" {notation('*')} " if indices is None and get_dims(x) else " "
            return f"{factor}{separator}{notation('log')} {self._format_operand(ratio, indices)}"
        if isinstance(x, algebra.Call):
            return notation.format_call(args[0].stem, *(self.format(k, indices) for k in args[1:]))
        if isinstance(x, algebra.Column):
            vector = self._format_operand(args[0], indices and indices[-2:-1])
            return vector if indices else vector + notation.escape_text("[:, None]")
        if isinstance(x, algebra.Reduction):
            return self._format_reduction(x, indices)
        if isinstance(x, algebra.NuclearNorm):
            norm = f"{notation('||')}{self.format(args[0], None)}{notation('||')}"
            return notation.attach_script(norm, "_", "*")
        if isinstance(x, algebra.Spectral):
            return notation.format_call(x.title, self.format(args[0], None))
        if isinstance(x, algebra.Quadratic):
            matrix, vector = (self._format_operand(arg, None) for arg in args[:2])
            text = _juxtapose(self._transpose(vector), matrix, vector)
            return notation.format_call("tr", text) if len(args[2]) == 2 else text
        if isinstance(x, algebra.Operation):
            text, letters = self._format_linear_map(x), self._select_letters(x.dims, indices)
            is_difference = type(x) is algebra.Apply and args[0].origin.template.count(OPERAND) > 1
            is_grouped = (letters and not isinstance(x, algebra.Symmetric)) or is_difference
            text = notation.parenthesize(text) if is_grouped else text
            return self._attach_indices(text, letters)
        if x is sympy.E:
            return notation.format_call("exp", "1")
        return notation.format_call(str(x.func), *(self.format(arg, indices) for arg in args))

    def _transpose(self, text: str) -> str:
        return (f"{{{text}}}" if self.notation.is_latex and "^" in text else text) + self.notation(
            "'"
        )

    def _format_power(self, x: Formula, indices: Indices) -> str:
        notation = self.notation
        if isinstance(x.base, algebra.Quadratic) and x.exp == sympy.S.Half:
            matrix, vector = (self.format(arg, None) for arg in x.base.args[:2])
            return notation.attach_script(f"{notation('||')}{vector}{notation('||')}", "_", matrix)
        if x.exp == sympy.S.Half:
            radicand = self.format(x.base, indices)
            return rf"\sqrt{{{radicand}}}" if notation.is_latex else f"sqrt({radicand})"
        base = self._format_operand(x.base, indices)
        if x.exp.is_Number:
            return notation.attach_script(base, "^", notation.format_number(float(x.exp)))
        if notation.is_latex:
            return notation.attach_script(base, "^", self.format(x.exp, indices))
        return f"{base}^{self._format_operand(x.exp, indices)}"

    def _format_matrix_operand(self, x: Formula) -> str:
        if x == 1:
            return self.notation("ones")
        is_closed = isinstance(x, algebra.Transpose | algebra.Product | algebra.Adjoint)
        return self.format(x, None) if is_closed else self._format_operand(x, None)

    def _format_linear_map(self, x: Formula) -> str:
        args = x.args
        if isinstance(x, algebra.Symmetric):
            return self.notation.format_call("sym", self.format(args[0], None))
        if isinstance(x, algebra.Transpose):
            return self._transpose(self._format_operand(args[0], None))
        if isinstance(x, algebra.Product):
            left, right = map(self._format_matrix_operand, args[:2])
            return _juxtapose(self._transpose(left) if len(args[2]) == 1 else left, right)
        if isinstance(x, algebra.Adjoint):
            operator = self._transpose(self.notation.format_name(self.names[args[0]]))
            return _juxtapose(operator, self._format_matrix_operand(args[1]))
        operand = self.notation("ones") if args[1] == 1 else self._format_operand(args[1], None)
        return self.format_template(args[0].origin.template, operand)

    def format_template(self, template: str, operand: str) -> str:
        return operand.join(map(self.notation.escape_text, template.split(OPERAND)))

    def _format_reduction(self, x: algebra.Reduction, indices: Indices) -> str:
        notation, operand, dims = self.notation, x.args[0], x.operand_dims
        if x.axis != algebra.ALL_AXES and not indices:
            name = {algebra.Total: "sum", algebra.Norm: "norm", algebra.Largest: "sum_largest"}
            options = [*map(str, x.args[3:]), notation.escape_text(f"axis={x.axis}")]
            function = name.get(type(x), "log_sum_exp")
            return notation.format_call(function, self.format(operand, None), *options)
        inner = self.choose_indices(dims, indices or ())
        letters, whole = "".join(inner), None
        if x.axis != algebra.ALL_AXES and indices:
            letters = next(k for k in "k" * x.axis + "ijlmrst" if k not in indices)
            step = 1 if x.axis == 1 else -1
            inner, whole = (indices[-1], letters)[::step], (indices[-1], ":")[::step]
        if isinstance(x, algebra.Total):
            is_negative, text = self.format_sum(operand, inner, letters)
            return notation.parenthesize(f"-{text}") if is_negative else text
        if isinstance(x, algebra.LogSumExp):
            term = notation.format_call("exp", self.format(operand, inner))
            return f"{notation('log')} {self._attach_indices(notation('sum'), letters)} {term}"
        option = notation.format_number(float(x.args[3]))
        if isinstance(x, algebra.Norm):
            body = f"{notation('||')}{self.format(operand, whole)}{notation('||')}"
            is_matrix = whole is None and len(dims) == 2
            vector = notation.format_call("vec", self.format(operand, None))
            body = f"{notation('||')}{vector}{notation('||')}" if is_matrix else body
            return notation.attach_script(body, "_", option)
        if x.args[3] == 1:
            maximum = self._attach_indices(notation("max"), letters)
            return f"{maximum} {self._format_operand(operand, inner)}"
        return notation.format_call("sum_largest", self.format(operand, whole), option)


# These extend to the right, so they need brackets before another factor.
_OPEN_ENDED = algebra.Total | algebra.Largest | algebra.LogSumExp | algebra.RelativeEntropy


def _juxtapose(*operands: str) -> str:
    """Kc and P'KP, but K1 c1."""
    text = operands[0]
    for left, right in itertools.pairwise(operands):
        is_tight = left.endswith(("'", " ")) or (
            len(left) == 1 and (len(right) == 1 or right[:1] == "(")
        )
        text += ("" if is_tight else " ") + right
    return text.strip()


def split_sides(formula: Formula) -> tuple[Formula, Formula]:
    """(left, right) without subtracted addends, whose difference is the formula."""
    addends = sympy.Add.make_args(formula)
    left = sympy.Add(*(x for x in addends if not is_subtracted(x)))
    return left, left - formula
