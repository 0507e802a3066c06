"""A conjugate's cases as text and as LaTeX."""

import re
from collections.abc import Iterator
from itertools import groupby
from numbers import Real
from typing import Any

import sympy as sp
from sympy.printing.latex import LatexPrinter, greek_letters_set
from sympy.printing.precedence import PRECEDENCE
from sympy.printing.str import StrPrinter

from cvxkernel.symbolic.case import Case, Row
from cvxkernel.symbolic.conditions import balance_condition
from cvxkernel.symbolic.row_nodes import (
    COLUMN_COUNT,
    P_ENTRY,
    ROW_LOSS,
    Z_ENTRY,
    RowReduction,
    RowSum,
    RowSupremum,
    XLogX,
)
from cvxkernel.symbolic.row_rules import RowCase
from cvxkernel.symbolic.source import LossSource

_SETTINGS = {"order": "none"}  # the printers below do their own sorting
_FUNCTION_NAMES = {"Maximum": "max", "Minimum": "min", "Huber": "huber", "LambertW": "W"}
_LEADING_TERMS = {sp.Symbol("p") * sp.Symbol(name) for name in "yz"} | {RowSum(P_ENTRY * Z_ENTRY)}
_LATEX_NAMES = {"eps": r"\varepsilon", "lam": r"\lambda"} | {
    name: f"\\{name}" for name in greek_letters_set - {"omicron"}
}


def _order_addends(expression: sp.Expr) -> list[sp.Expr]:
    """SymPy's order, after the linear term and with a positive addend first: 1 - p, not -p + 1."""
    addends = sorted(expression.as_ordered_terms(), key=lambda x: x not in _LEADING_TERMS)
    positive = (k for k, addend in enumerate(addends) if not addend.could_extract_minus_sign())
    addends.insert(0, addends.pop(next(positive, 0)))
    return addends


def _order_factors(product: sp.Expr) -> sp.Expr:
    """Coefficients first and functions last: eps p log(p). SymPy also passes a power here."""

    def get_rank(factor: sp.Expr) -> int:
        base = factor.base if factor.is_Pow and factor.exp.is_Integer else factor
        if base.is_Symbol or isinstance(base, sp.Abs):
            return 2 if base.has(*sp.symbols("p y z")) else 1
        return 0 if base.is_number else 3 if base.is_Add else 4

    factors = sorted(
        sp.Mul.make_args(product), key=lambda x: (not x.is_Number, get_rank(x), x.sort_key())
    )
    return sp.Mul(*factors, evaluate=False)


def _is_prefix_operator(node: sp.Basic) -> bool:
    return isinstance(node, RowReduction) and node.is_prefix_operator


class _TextPrinter(StrPrinter):
    relations = {"==": "="}  # noqa: RUF012
    words, separator, convention = "{}", ", ", "0 log 0 = 0"

    def _as_ordered_terms(self, expression: sp.Expr, order: Any = None) -> list[sp.Expr]:
        return _order_addends(expression)

    def _print_Mul(self, product: sp.Expr) -> str:
        return super()._print_Mul(_order_factors(product))

    def _print_Abs(self, node: sp.Expr) -> str:
        return f"|{self._print(node.args[0])}|"

    def _print_Function(self, node: sp.Expr) -> str:
        name = node.func.__name__
        return f"{_FUNCTION_NAMES.get(name, name)}({self.stringify(node.args, ', ')})"

    def _print_Infinity(self, node: sp.Expr) -> str:
        return "inf"

    def _print_Exp1(self, node: sp.Expr) -> str:
        return "exp(1)"

    def format(self, expression: sp.Basic) -> str:
        return self.doprint(expression).replace("**", "^")


class _LatexPrinter(LatexPrinter):
    relations = {"==": "=", "<=": r"\le", ">=": r"\ge", "!=": r"\ne"}  # noqa: RUF012
    words, separator, convention = r"\text{{{}}}", r",\ ", r"0 \log 0 = 0"

    def _as_ordered_terms(self, expression: sp.Expr, order: Any = None) -> list[sp.Expr]:
        return _order_addends(expression)

    def _print_Mul(self, product: sp.Expr) -> str:
        return super()._print_Mul(_order_factors(product))

    def _print_Symbol(self, symbol: sp.Symbol, style: str = "plain") -> str:
        if match := re.fullmatch(r"([A-Za-z]+)(?:_?(\d+|(?<=_)j))?(_*)", symbol.name):
            stem, index, primes = match.groups()
            name = _LATEX_NAMES.get(stem, stem if len(stem) == 1 else rf"\mathit{{{stem}}}")
            name += f"_{{{index}}}" if index else ""
            return f"{{{name}{chr(39) * len(primes)}}}" if primes else name
        return rf"\mathit{{{_escape_latex(symbol.name)}}}"

    def parenthesize(self, item: sp.Basic, level: int, *args: Any, **kwargs: Any) -> str:
        if _is_prefix_operator(item) and level >= PRECEDENCE["Pow"]:
            return rf"\left({self._print(item)}\right)"
        return super().parenthesize(item, level, *args, **kwargs)

    def _needs_mul_brackets(self, expr: sp.Expr, first: bool = False, last: bool = False) -> bool:
        is_ambiguous = _is_prefix_operator(expr) and not last
        return is_ambiguous or super()._needs_mul_brackets(expr, first, last)

    def _print_log(self, logarithm: sp.Expr, exp: str | None = None) -> str:
        text = super()._print_log(logarithm)  # SymPy's log(x)^2 reads as the log of a square
        return text if exp is None else rf"\left({text}\right)^{{{exp}}}"

    def _hprint_Function(self, name: str) -> str:
        return super()._hprint_Function(_FUNCTION_NAMES.get(name, name))

    def format(self, expression: sp.Basic) -> str:
        return self.doprint(expression)


type _Printer = _TextPrinter | _LatexPrinter


def _escape_latex(text: str) -> str:
    return re.sub(r"[^\w .,+-]", "", text).replace("_", r"\_")


def _format_chain(printer: _Printer, first: sp.Expr, *links: tuple[str, sp.Expr]) -> str:
    parts = (f"{printer.relations.get(op, op)} {printer.format(right)}" for op, right in links)
    return " ".join([printer.format(first), *parts])


def _format_interval(printer: _Printer, argument: sp.Expr, row: Row) -> str:
    lower_op, upper_op = ("<=" if flag else "<" for flag in row[3:5])
    if row.lower == row.upper:
        return _format_chain(printer, argument, ("==", row.lower))
    if row.lower == -sp.oo:
        return "" if row.upper == sp.oo else _format_chain(printer, argument, (upper_op, row.upper))
    if row.upper == sp.oo:
        return _format_chain(printer, argument, (lower_op.replace("<", ">"), row.lower))
    return _format_chain(printer, row.lower, (lower_op, argument), (upper_op, row.upper))


def _list_lines(printer: _Printer, case: Case) -> list[tuple[str, str]]:
    """Each value with its condition. Points that follow from 0 log 0 = 0 join their neighbours."""
    implied_ends = {row.lower for row in case.rows if row.is_implied}
    lines = []
    for row in case.rows:
        if not row.is_implied:
            row = row._replace(
                includes_lower=row.includes_lower or row.lower in implied_ends,
                includes_upper=row.includes_upper or row.upper in implied_ends,
            )
            interval = _format_interval(printer, case.argument, row)
            condition = interval and printer.words.format("if ") + interval
            lines.append((printer.format(row.value), condition))
    if case.rows[0].lower != -sp.oo or case.rows[-1].upper != sp.oo:
        lines.append((printer.format(sp.oo), printer.words.format("otherwise")))
    return lines


def _format_conditions(printer: _Printer, case: Case | RowCase) -> Iterator[str]:
    """The conditions, with two bounds on a symbol as one chain."""
    relations = sorted(map(balance_condition, case.conditions), key=lambda x: str(x.lhs))
    for left, group in groupby(relations, key=lambda x: x.lhs):
        bounds = sorted(group, key=lambda x: x.rel_op)
        if [bound.rel_op[0] for bound in bounds] == ["<", ">"]:
            upper, lower = bounds
            links = (lower.rel_op.replace(">", "<"), left), (upper.rel_op, upper.rhs)
            yield _format_chain(printer, lower.rhs, *links)
        else:
            yield from (_format_chain(printer, left, (x.rel_op, x.rhs)) for x in bounds)


def _format_value(value: Any) -> str:
    if isinstance(value, Real | str) or value is None:
        return str(value)
    return getattr(value, "__name__", "<lambda>").replace("<lambda>", "as given")


def _format_given_values(printer: _Printer, given_values: dict[str, Any]) -> list[str]:
    equations = []
    for name, value in given_values.items():
        text = _format_value(value)
        if isinstance(printer, _LatexPrinter):
            text = rf"\mathrm{{{_escape_latex(text)}}}".replace(" ", r"\ ")
        equations.append(f"{printer.format(sp.Symbol(name))}{' =' * ('given' not in text)} {text}")
    return equations


def _group_cases(
    printer: _Printer, source: LossSource, cases: list[Case], given_values: dict[str, Any]
) -> list[tuple[list[tuple[str, str]], str]]:
    """The lines of each distinct formula, and the sentence that says where it holds."""
    separator, common = printer.separator, _format_given_values(printer, given_values)
    if source.targets == "labels" and len(cases[0].argument.free_symbols) > 1:
        common.insert(0, "y = -1 or 1" if isinstance(printer, _TextPrinter) else r"y = \pm 1")
    groups: dict[tuple[tuple[str, str], ...], list[Case]] = {}
    for case in cases:
        groups.setdefault(tuple(_list_lines(printer, case)), []).append(case)
    results = []
    for lines, members in groups.items():
        alternatives = [separator.join([*common, *_format_conditions(printer, x)]) for x in members]
        scope = printer.words.format("; or ").join(alternatives)
        sentences = [printer.words.format("for ") + scope] if scope else []
        if any(row.is_implied for row in members[0].rows):
            sentences.append(printer.words.format("with ") + printer.convention)
        results.append((list(lines), separator.join(sentences)))
    return results


def _format_text_block(name: str, lines: list[tuple[str, str]], scope: str) -> str:
    head, width = f"{name}*(p) = ", max(len(value) for value, _ in lines)
    body = (f"{value:{width}}  {condition}".rstrip() for value, condition in lines)
    return f"{head}{(chr(10) + ' ' * len(head)).join(body)}\n{scope}".rstrip()


def _format_latex_block(lines: list[tuple[str, str]], scope: str) -> str:
    body = r" \\ ".join(f"{value} & {condition}" for value, condition in lines)
    body = rf"\begin{{cases}} {body} \end{{cases}}" if len(lines) > 1 else lines[0][0]
    return f"v^*(p) = {body}" + (rf" \quad {scope}" if scope else "")


def format_text(
    source: LossSource, cases: list[Case], given_values: dict[str, Any], note: str
) -> str:
    groups = _group_cases(_TextPrinter(_SETTINGS), source, cases, given_values)
    blocks = [_format_text_block(source.name, *group) for group in groups]
    text = "\n\n".join(blocks)
    if any(case.expression.has(sp.LambertW) for case in cases):
        text += "\nW is Lambert's function."
    return f"{text}\n{note}." if note else text


def format_latex(source: LossSource, cases: list[Case], given_values: dict[str, Any]) -> str:
    groups = _group_cases(_LatexPrinter(_SETTINGS), source, cases, given_values)
    blocks = [_format_latex_block(*group) for group in groups]
    joined = r" \\ ".join(blocks)
    return rf"\begin{{gathered}} {joined} \end{{gathered}}" if len(blocks) > 1 else joined


def _list_row_lines(
    printer: _Printer, case: RowCase, given_values: dict[str, Any]
) -> tuple[list[tuple[str, str]], str]:
    """The lines of a row-wise formula, and the sentence that says where it holds."""
    lines = [(printer.format(case.value), "")]
    if case.domain:
        domain = (_format_chain(printer, x.lhs, (x.rel_op, x.rhs)) for x in case.domain)
        lines = [
            (lines[0][0], printer.words.format("if ") + printer.separator.join(domain)),
            (printer.format(sp.oo), printer.words.format("otherwise")),
        ]
    scope = [*_format_given_values(printer, given_values), *_format_conditions(printer, case)]
    sentences = [printer.words.format("for ") + printer.separator.join(scope)] if scope else []
    if case.value.has(XLogX):
        sentences.append(printer.words.format("with ") + printer.convention)
    return lines, printer.separator.join(sentences)


def format_row_text(source: LossSource, case: RowCase, given_values: dict[str, Any]) -> str:
    lines, scope = _list_row_lines(_TextPrinter(_SETTINGS), case, given_values)
    notes = {
        "m is the number of columns.": sp.Tuple(case.expression, *case.conditions).has(
            COLUMN_COUNT
        ),
        f"v is {source.name}.": case.value.has(ROW_LOSS),
        "No closed form was found.": case.value.has(RowSupremum),
    }
    block = _format_text_block(source.name, lines, scope)
    return "\n".join([block, *(note for note, applies in notes.items() if applies)])


def format_row_latex(case: RowCase, given_values: dict[str, Any]) -> str:
    return _format_latex_block(*_list_row_lines(_LatexPrinter(_SETTINGS), case, given_values))
