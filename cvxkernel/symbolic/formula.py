"""The result of `Loss.derive_conjugate`."""

from __future__ import annotations

from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING

from cvxkernel._arrays import require, require_type

if TYPE_CHECKING:
    import sympy


@dataclass(frozen=True, repr=False)
class ConjugateFormula:
    """A loss's conjugate. It prints as text, and as mathematics in a notebook.

    Attributes:
        expression: A SymPy expression in plain symbols named `p`, `y` and as the parameters. It
            is `oo` outside the domain, and `nan` for a valid loss that `condition` excludes.
        condition: The values of y and the parameters for which it holds, as a SymPy condition.
        is_closed_form: False if a part of it is a supremum.
    """

    expression: sympy.Expr
    condition: sympy.Basic
    is_closed_form: bool
    _text: str = field(compare=False)
    _latex: str = field(compare=False)

    def latex(self) -> str:
        """The formula for math mode, with amsmath."""
        return self._latex

    def __repr__(self) -> str:
        return self._text

    def _repr_latex_(self) -> str:
        return f"$$ {self._latex} $$"


class RowwiseConjugateFormula(ConjugateFormula):
    """A row-wise loss's conjugate, in the entries `p_j` and `y_j` of a row with `m` columns."""

    def expand_columns(self, column_count: int) -> sympy.Expr:
        """`expression` in the symbols p0, p1, ... and y0, y1, ..., which `subs` can replace."""
        from cvxkernel.symbolic.row_nodes import expand_row  # loads SymPy

        require_type("column_count", column_count, Integral, "an integer")
        require(column_count > 0, column_count, "column_count must be positive")
        return expand_row(self.expression, column_count)
