"""Translation of a row-wise cvxpy expression into SymPy, in the entries z_j and y_j."""

from collections.abc import Callable

import cvxpy as cp
import numpy as np
import sympy as sp

from cvxkernel import _cvxpy
from cvxkernel._arrays import RowData, to_dense
from cvxkernel.functions.expression_utils import format_expression, get_constant_value
from cvxkernel.symbolic.nodes import Supremum
from cvxkernel.symbolic.row_nodes import (
    Y_ENTRY,
    Z_ENTRY,
    RowLogSumExp,
    RowMaximum,
    RowNorm,
    RowSum,
    RowSumLargest,
    list_entry_symbols,
)
from cvxkernel.symbolic.tracing import Trace
from cvxkernel.symbolic.translation import TranslationError, Translator

_REDUCTIONS: dict[type, Callable[[sp.Expr], sp.Expr]] = {
    _cvxpy.Sum: RowSum,
    cp.max: RowMaximum,
    cp.min: lambda x: -RowMaximum(-x),
    cp.norm1: lambda x: RowSum(sp.Abs(x)),
    cp.norm_inf: lambda x: RowMaximum(sp.Abs(x)),
    cp.log_sum_exp: RowLogSumExp,
    _cvxpy.Pnorm: RowNorm,  # cvxpy takes an axis for p = 2 only
}


def translate_row_loss(expression: cp.Expression, trace: Trace) -> sp.Expr:
    """The function of one row. The rows of Y are equal, and `trace` names its columns y0, y1..."""
    translator = _RowTranslator(trace, expression.variables()[0].shape)
    translated = translator.translate(expression)
    if translator.constraints or translated.has(Supremum):
        raise TranslationError("it has a restricted domain or a partial minimisation")
    return translated


class _RowTranslator(Translator):
    def __init__(self, trace: Trace, shape: tuple[int, ...]) -> None:
        super().__init__(trace, 0)
        self.variable, self.shape = Z_ENTRY, shape

    def translate(self, node: cp.Expression) -> sp.Expr:
        if not hasattr(node, "axis"):
            return super().translate(node)
        if node.axis in (1, -1) and node.args[0].shape == self.shape:
            entry = self.translate(node.args[0])
            if isinstance(node, cp.sum_largest):
                return RowSumLargest(entry, self.translate_value(node.k))
            if isinstance(node, cp.quad_over_lin) and node.args[1].is_constant():
                return RowSum(entry**2) / self.translate(node.args[1])
            for atom_type, reduction in _REDUCTIONS.items():
                if isinstance(node, atom_type):
                    return reduction(entry)
        raise TranslationError(f"{format_expression(node)} has no formula")

    def translate_value(self, value: RowData | cp.Expression) -> sp.Expr:
        data = get_constant_value(value) if isinstance(value, cp.Expression) else value
        entries = np.asarray(to_dense(data))
        if entries.size != np.prod(self.shape):
            return super().translate_value(value)
        columns = entries.reshape(self.shape, order="F").T
        targets = list_entry_symbols(Y_ENTRY, len(columns))
        formulas = {
            Translator.translate_value(self, column).xreplace({target: Y_ENTRY})
            for column, target in zip(columns, targets, strict=True)
        }
        if len(formulas) > 1:
            raise TranslationError("it has data that vary by column, besides y")
        return formulas.pop()
