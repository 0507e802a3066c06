"""Numbers that record how they were computed, so that a loss's constants become formulas.

A definition runs on ordinary values: cvxpy needs them for its sign analysis, and NumPy for
`np.log(a)`. Each symbol has a random value, so a constant in the result is identified by its value.
"""

import math
import operator
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import partialmethod
from numbers import Real
from typing import Any

import numpy as np
import sympy as sp

from cvxkernel._arrays import Array

_MAX_DENOMINATOR = 1000  # of a constant that is read as a fraction
_MAX_DECIMAL_DIGITS = 8  # a constant with more digits was computed, and not typed
_ROUNDING_TOLERANCE = 1e-14

_UFUNCS: dict[str, Callable[..., sp.Expr]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "negative": operator.neg,
    "absolute": sp.Abs,
    "square": lambda x: x**2,
    "reciprocal": lambda x: 1 / x,
    "hypot": lambda a, b: sp.sqrt(a**2 + b**2),
    "log1p": lambda x: sp.log(1 + x),
    "log2": lambda x: sp.log(x, 2),
    "log10": lambda x: sp.log(x, 10),
    "expm1": lambda x: sp.exp(x) - 1,
    "logaddexp": lambda a, b: sp.log(sp.exp(a) + sp.exp(b)),
    "expit": lambda x: 1 / (1 + sp.exp(-x)),
    "xlogy": lambda a, b: a * sp.log(b),
    "gammaln": sp.loggamma,
    **{name: getattr(sp, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tan")},
    **{name: getattr(sp, name) for name in ("sinh", "cosh", "tanh")},
}
# Python's operators, and the ufuncs that they stand for.
_ARITHMETIC_OPERATORS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power",
}  # fmt: skip
_OTHER_OPERATORS = {
    "neg": "negative", "abs": "absolute", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal",
}  # fmt: skip
# Their result is a constant or an operand while the operands keep their order.
_BRANCHING_UFUNCS = {
    "less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "maximum", "minimum",
    "clip", "sign",
}  # fmt: skip
# `math.log(a)` is not traced, so a constant is also compared with these functions of known ones.
_GUESSED_FUNCTIONS = {"positive": operator.pos} | {
    name: _UFUNCS[name] for name in ("log", "sqrt", "exp", "square", "reciprocal")
}
_IRRATIONAL_CONSTANTS = [
    *(function(k) for function in (sp.log, sp.sqrt) for k in (2, 3, 5, 10)),
    *(sp.pi, sp.sqrt(sp.pi), sp.sqrt(2 * sp.pi), sp.log(2 * sp.pi), sp.E),
]


class Trace:
    """The formula of each value that was computed, and the differences that were branched on."""

    def __init__(self, values: dict[sp.Symbol, float]) -> None:
        self.formulas: dict[float, sp.Expr] = {value: symbol for symbol, value in values.items()}
        self.branch_differences: list[sp.Expr] = []
        self.opaque_constants: dict[sp.Symbol, float] = {}

    def wrap(self, value: Any) -> Any:
        """A float or a float array as its traced subclass; anything else unchanged."""
        traced: TracedFloat | TracedArray
        if isinstance(value, float):
            traced = TracedFloat(value)
        elif isinstance(value, np.ndarray) and value.dtype == float:
            traced = value.view(TracedArray)
        else:
            return value
        traced.recorder = self
        return traced

    def find_formula(self, value: float) -> sp.Expr:
        """The formula of a value. A number that has none becomes one of `opaque_constants`."""
        if value in self.formulas:
            return self.formulas[value]
        if not math.isfinite(value):
            return sp.Float(value)
        if (formula := _find_rational(value)) is None and (formula := self._guess(value)) is None:
            formula = sp.Dummy("c", positive=value > 0, negative=value < 0)
            self.formulas[value], self.opaque_constants[formula] = formula, value
        return formula

    @np.errstate(all="ignore")
    def _guess(self, value: float) -> sp.Expr | None:
        for constant in _IRRATIONAL_CONSTANTS:
            for exponent in (1, -1):
                if factor := _find_fraction(value / float(constant) ** exponent):
                    return factor * constant**exponent
        for known, formula in self.formulas.items():
            for name, function in _GUESSED_FUNCTIONS.items():
                if factor := _find_fraction(value / getattr(np, name)(known)):
                    return factor * function(formula)
        return None

    def apply_ufunc(self, ufunc: np.ufunc, method: str, inputs: Iterable[Any], **kw: Any) -> Any:
        inputs = list(map(_unwrap, inputs))
        if "out" in kw:
            inputs, kw["out"] = list(map(np.copy, inputs)), tuple(map(_unwrap, kw["out"]))
        result = getattr(ufunc, method)(*inputs, **kw)
        if method == "__call__" and isinstance(result, np.ndarray | np.generic):
            for row in set(np.broadcast(result, *inputs)):
                self._record(ufunc.__name__, *map(float, row))
        return self.wrap(result)

    def _record(self, name: str, result: float, *operands: float) -> None:
        if name in _BRANCHING_UFUNCS:
            first, *others = map(self.find_formula, operands)
            self.branch_differences += [first - other for other in others or [0]]
        elif name in _UFUNCS and math.isfinite(result) and _find_rational(result) is None:
            self.formulas.setdefault(result, _UFUNCS[name](*map(self.find_formula, operands)))


def _find_fraction(value: float) -> sp.Rational | None:
    if not 1 / _MAX_DENOMINATOR <= abs(value) <= _MAX_DENOMINATOR:
        return None
    fraction = Fraction(value).limit_denominator(_MAX_DENOMINATOR)
    is_equal = math.isclose(fraction, value, rel_tol=_ROUNDING_TOLERANCE)
    return sp.Rational(fraction) if is_equal else None


def _find_rational(value: float) -> sp.Rational | None:
    decimal = f"{value:.{_MAX_DECIMAL_DIGITS}g}"
    if math.isclose(float(decimal), value, rel_tol=_ROUNDING_TOLERANCE):
        return sp.Rational(decimal)
    return _find_fraction(value)


def _unwrap(value: Any) -> Any:
    if isinstance(value, TracedArray):
        return np.asarray(value)
    return float(value) if isinstance(value, TracedFloat) else value


class TracedArray(np.ndarray):
    """An array whose elementwise operations are recorded."""

    recorder: Trace

    def __array_finalize__(self, parent: Array | None) -> None:
        self.recorder = getattr(parent, "recorder", None) or Trace({})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kw: Any) -> Any:
        return self.recorder.apply_ufunc(ufunc, method, inputs, **kw)

    def __array_function__(self, *args: Any) -> Any:  # type: ignore[override]
        return self.recorder.wrap(super().__array_function__(*args))


class TracedFloat(float):
    """A float whose arithmetic is recorded."""

    recorder: Trace

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kw: Any) -> Any:
        return self.recorder.apply_ufunc(ufunc, method, inputs, **kw)

    def _apply_operator(self, ufunc: np.ufunc, is_reflected: bool, *others: Any) -> Any:
        if not all(isinstance(other, Real | np.ndarray) for other in others):
            return NotImplemented
        return ufunc(*others, self) if is_reflected else ufunc(self, *others)


def _define_operators() -> None:
    for prefix, operators in (
        ("", _ARITHMETIC_OPERATORS | _OTHER_OPERATORS),
        ("r", _ARITHMETIC_OPERATORS),
    ):
        for name, ufunc_name in operators.items():
            method = partialmethod(
                TracedFloat._apply_operator, getattr(np, ufunc_name), bool(prefix)
            )
            setattr(TracedFloat, f"__{prefix}{name}__", method)


_define_operators()
