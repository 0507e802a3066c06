"""Translation of an elementwise cvxpy expression into SymPy, as the function that is solved."""

from collections.abc import Callable
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import sympy as sp

from cvxkernel import _cvxpy
from cvxkernel._arrays import RowData, to_dense
from cvxkernel.errors import ModelError
from cvxkernel.functions.atoms import (
    ExactPower,
    NonpositiveIndicator,
    PartialMinimizationAtom,
    is_even_power,
)
from cvxkernel.functions.expression_utils import format_expression, get_constant_value, is_affine
from cvxkernel.symbolic.nodes import Huber, Maximum, Minimum, Supremum, Z
from cvxkernel.symbolic.source import DerivedFunction, Operation
from cvxkernel.symbolic.tracing import Trace


class TranslationError(ModelError):
    """A part of a loss has no formula in z, y and the parameters."""


class SymbolicFunction(NamedTuple):
    """`expression` where every constraint is nonnegative, and infinite elsewhere."""

    expression: sp.Expr
    variable: sp.Symbol
    constraints: sp.Tuple

    def build_supremum(self, slope: sp.Expr) -> Supremum:
        return Supremum(slope, *self)


_ELEMENTWISE_ATOMS: dict[type, Callable[..., sp.Expr]] = {
    _cvxpy.Add: sp.Add,
    _cvxpy.Negate: lambda x: -x,
    cp.multiply: sp.Mul,
    _cvxpy.Divide: lambda a, b: a / b,
    cp.abs: sp.Abs,
    cp.maximum: Maximum,
    cp.minimum: Minimum,
    cp.exp: sp.exp,
    cp.logistic: lambda x: sp.log(1 + sp.exp(x)),
    cp.log: sp.log,
    cp.log1p: lambda x: sp.log(1 + x),
    cp.entr: lambda x: -x * sp.log(x),
    cp.xexp: lambda x: x * sp.exp(x),
    cp.rel_entr: lambda a, b: a * sp.log(a / b),
    cp.kl_div: lambda a, b: a * sp.log(a / b) - a + b,
}
_LOWER_BOUNDS = {cp.log: 0, cp.log1p: -1, cp.entr: 0, cp.xexp: 0, cp.rel_entr: 0, cp.kl_div: 0}
_REDUCTIONS: dict[type, Callable[..., sp.Expr]] = {
    _cvxpy.Sum: sp.Add,
    cp.max: Maximum,
    cp.min: Minimum,
    cp.norm1: lambda *args: sp.Add(*map(sp.Abs, args)),
    cp.norm_inf: lambda *args: Maximum(*map(sp.Abs, args)),
    cp.log_sum_exp: lambda *args: sp.log(sp.Add(*map(sp.exp, args))),
    _cvxpy.Pnorm: lambda *args: sp.sqrt(sp.Add(*(arg**2 for arg in args))),
}
_RESHAPING_ATOMS = (
    _cvxpy.TransparentAtom | _cvxpy.Wrap | _cvxpy.Promote | _cvxpy.Broadcast | cp.reshape
) | cp.transpose


def translate_loss(expression: cp.Expression, trace: Trace, depth: int = 0) -> SymbolicFunction:
    """The function of one row. `parse_elementwise` has accepted the expression."""
    translator = Translator(trace, depth)
    translated = translator.translate(expression)
    return SymbolicFunction(translated, translator.variable, sp.Tuple(*translator.constraints))


class Translator:
    def __init__(self, trace: Trace, depth: int) -> None:
        self.trace, self.depth = trace, depth
        self.variable = sp.Symbol(f"t{depth}", real=True) if depth else Z
        self.constraints: dict[sp.Expr, None] = {}  # an ordered set

    def translate(self, node: cp.Expression) -> sp.Expr:
        if isinstance(node, cp.Variable):
            return self.variable
        if isinstance(node, _cvxpy.Leaf):
            return self.translate_value(node)
        if isinstance(node, PartialMinimizationAtom):
            return self._translate_derived_function(node)
        if isinstance(node, _RESHAPING_ATOMS):
            return self.translate(node.args[0])
        if isinstance(node, _cvxpy.Indicator):
            for constraint in node.args:
                excess = self.translate(constraint.expr)
                self._require(-(abs(excess) if isinstance(constraint, _cvxpy.Equality) else excess))
            return sp.S.Zero
        if isinstance(node, NonpositiveIndicator):
            self._require(-self.translate(node.args[0]))
            return sp.S.Zero
        if isinstance(node, _cvxpy.Power | ExactPower):
            return self._translate_power(node)
        if isinstance(node, _cvxpy.Huber):
            return Huber(self.translate(node.args[0]), self.translate_value(node.M))
        if type(node) in _ELEMENTWISE_ATOMS:
            args = list(map(self.translate, node.args))
            for arg in args if type(node) in _LOWER_BOUNDS else []:
                self._require(arg - _LOWER_BOUNDS[type(node)])
            return _ELEMENTWISE_ATOMS[type(node)](*args)
        if node.is_constant():
            return self.translate_value(node)
        stack = node.args[0]
        for atom_type, reduction in _REDUCTIONS.items():
            if isinstance(node, atom_type):
                stack = stack.args[0] if isinstance(stack, cp.transpose) else stack
                return reduction(*map(self.translate, stack.args))
        raise TranslationError(f"{format_expression(node)} has no formula")

    def _require(self, constraint: sp.Expr) -> None:
        if constraint.has(self.variable):
            self.constraints[constraint] = None

    def translate_value(self, value: RowData | cp.Expression) -> sp.Expr:
        data = get_constant_value(value) if isinstance(value, cp.Expression) else value
        entries = np.unique(np.asarray(to_dense(data)))
        if entries.size > 1:
            raise TranslationError("it has data that vary by row, besides y and its parameters")
        return self.trace.find_formula(float(entries[0]))

    def _translate_power(self, node: cp.Expression) -> sp.Expr:
        (argument,) = node.args
        base = self.translate(argument)
        exponent = float(node.exponent if isinstance(node, ExactPower) else node.p.value)
        if exponent not in (0, 1) and not is_even_power(node):
            if exponent < 1 or is_affine(argument):
                self._require(base)
            elif not argument.is_nonneg():
                base = Maximum(base, 0)  # solvers see pos(x)^u
        return base ** self.trace.find_formula(exponent)

    def _translate_derived_function(self, node: PartialMinimizationAtom) -> sp.Expr:
        """Each operation is simple on the conjugate, so it is written as a biconjugate."""
        derived = node.definition.function
        if not isinstance(derived, DerivedFunction):
            raise TranslationError(f"{format_expression(node)} has no formula")
        function = translate_loss(derived.expression, self.trace, self.depth + 1)
        argument, value = self.translate(node.args[1]), self.translate_value(derived.value)
        if derived.operation is Operation.CONJUGATE:
            return function.build_supremum(argument)
        slope = sp.Symbol(f"s{self.depth + 1}", real=True)
        conjugate = function.build_supremum(slope)
        if derived.operation is Operation.MOREAU_ENVELOPE:
            return Supremum(argument, conjugate + value * slope**2 / 2, slope, sp.Tuple())
        return Supremum(argument, conjugate, slope, sp.Tuple(slope - value))
