"""SymPy nodes for a row: reductions over the entries j = 0, ..., m - 1, and their expansion."""

import sympy as sp
from sympy.printing.printer import Printer

from cvxkernel.symbolic.nodes import MP, Maximum, Number, NumericFunction

P_ENTRY, Y_ENTRY, Z_ENTRY, COLUMN_COUNT = sp.symbols("p_j y_j z_j m")
ROW_LOSS = sp.Function("v")(*sp.symbols("z y"))  # a loss that has no formula in the entries
_VECTORS = {entry: sp.Symbol(entry.name[0]) for entry in (P_ENTRY, Y_ENTRY, Z_ENTRY)}


class XLogX(NumericFunction):
    """x log(x), and 0 for x <= 0. A domain excludes negative x."""

    @classmethod
    def eval(cls, *args: sp.Expr) -> sp.Expr | None:
        (x,) = args
        return (x * sp.log(x) if x > 0 else sp.S.Zero) if x.is_comparable else None

    @staticmethod
    def compute(x: Number) -> Number:
        return x * MP.log(x) if x > 0 else MP.zero

    def _sympystr(self, printer: Printer) -> str:
        return printer._print(self.args[0] * sp.log(self.args[0]))

    _latex = _sympystr


class SumOfLargest(NumericFunction):
    """The sum of the `count` largest values. A fractional count takes a part of the next one."""

    @staticmethod
    def compute(count: Number, *values: Number) -> Number:
        ranked = enumerate(sorted(values, reverse=True))
        return sum(min(max(count - rank, 0), 1) * value for rank, value in ranked)


class RowReduction(sp.Expr):
    """A function of all entries of its first argument. `text` and `latex` are its templates."""

    is_commutative = True
    is_number = False
    is_prefix_operator = False
    text: str
    latex: str

    def reduce(self, entries: list[sp.Expr]) -> sp.Expr:
        raise NotImplementedError

    def _list_operands(self) -> tuple[sp.Expr, ...]:
        """An operand of a template without the index j is a vector."""
        return self.args if "_j" in self.text else sp.Tuple(*self.args).xreplace(_VECTORS).args

    def _sympystr(self, printer: Printer) -> str:
        return self.text.format(*map(printer._print, self._list_operands()))

    def _latex(self, printer: Printer) -> str:
        operands = list(map(printer._print, self._list_operands()))
        if self.is_prefix_operator and self.args[0].is_Add:
            operands[0] = rf"\left({operands[0]}\right)"
        return self.latex.format(*operands)


class RowSum(RowReduction):
    text, latex, is_prefix_operator = "sum_j({})", r"\sum_j {}", True

    def reduce(self, entries: list[sp.Expr]) -> sp.Expr:
        return sp.Add(*entries)


class RowMaximum(RowReduction):
    text, latex, is_prefix_operator = "max_j({})", r"\max_j {}", True

    def reduce(self, entries: list[sp.Expr]) -> sp.Expr:
        return Maximum(*entries)


class RowLogSumExp(RowReduction):
    text, latex = "log(sum_j(exp({})))", r"\log\Big(\sum_j e^{{{}}}\Big)"

    def reduce(self, entries: list[sp.Expr]) -> sp.Expr:
        return sp.log(sp.Add(*map(sp.exp, entries)))


class RowNorm(RowReduction):
    text, latex = "||{}||_2", r"\left\|{}\right\|_2"

    def reduce(self, entries: list[sp.Expr]) -> sp.Expr:
        return sp.sqrt(sp.Add(*(entry**2 for entry in entries)))


class RowSumLargest(RowReduction):
    text, latex = "sum_largest({}, {})", r"\operatorname{{sum\_largest}}\left({}, {}\right)"

    def reduce(self, entries: list[sp.Expr]) -> sp.Expr:
        return SumOfLargest(self.args[1], *entries)


class RowSupremum(sp.Expr):
    """The supremum of its argument over the vector z."""

    is_commutative = True
    is_number = False

    def _sympystr(self, printer: Printer) -> str:
        return f"sup_{{z}} ({printer._print(self.args[0])})"

    def _latex(self, printer: Printer) -> str:
        return rf"\sup_{{z}} \left\{{{printer._print(self.args[0])}\right\}}"


def list_entry_symbols(entry: sp.Symbol, column_count: int) -> list[sp.Symbol]:
    """p0, p1 and so on for p_j."""
    return [sp.Symbol(f"{entry.name[0]}{index}") for index in range(column_count)]


def expand_row(expression: sp.Basic, column_count: int) -> sp.Basic:
    """The expression in p0, p1, ..., y0, y1, ... A relation in the entries holds for each."""
    columns = zip(*(list_entry_symbols(entry, column_count) for entry in _VECTORS), strict=True)
    replacements = [dict(zip(_VECTORS, column, strict=True)) for column in columns]

    def expand_node(node: sp.Basic) -> sp.Basic:
        if isinstance(node, RowReduction):
            return node.reduce([node.args[0].xreplace(column) for column in replacements])
        if node.is_Relational and node.has(*_VECTORS):
            return sp.And(*(node.xreplace(column) for column in replacements))
        return node

    return sp.bottom_up(expression, expand_node).xreplace({COLUMN_COUNT: sp.Integer(column_count)})
