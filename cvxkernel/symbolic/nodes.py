"""The SymPy nodes that SymPy lacks, and the evaluation of expressions at high precision."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import mpmath
import sympy as sp
from sympy.printing.printer import Printer

type Number = Any  # a real number of `MP`, whose class is created at run time
type Values = Mapping[sp.Symbol, Number]

MP = mpmath.MPContext()  # the precision of mpmath's default context is shared by all threads
MP.dps = 50
_CANCELLATION = MP.mpf("1e-44")  # a sum below this fraction of its largest addend is 0
_MAX_EXPONENT = MP.mpf("1e60")  # exp takes unbounded time beyond this
_DOUBLING_COUNT = 100  # a maximiser beyond 2^100 stands for one at infinity
_LIMIT_TOLERANCE = 1e-6  # a finite supremum gains less than this over the last 50 doublings
_SECTION_COUNT = 70  # golden sections; they shrink a bracket by 2e-15
_HINT_TOLERANCE = 1e-9  # the relative violation of a constraint by a maximiser in float64

Z = sp.Symbol("z", real=True)
P = sp.Symbol("p", real=True)


class NumericFunction(sp.Function):
    """A function that is evaluated for numbers only. SymPy's `Max` compares all argument pairs."""

    is_extended_real = True
    compute: Callable[..., Any]

    @classmethod
    def eval(cls, *args: sp.Expr) -> sp.Expr | None:
        return cls.compute(*args) if all(arg.is_comparable for arg in args) else None


class Maximum(NumericFunction):
    compute = staticmethod(max)


class Minimum(NumericFunction):
    compute = staticmethod(min)


class Huber(NumericFunction):
    """cvxpy's huber(x, M)."""

    @staticmethod
    def compute(x: Number, threshold: Number) -> Number:
        return x**2 if abs(x) <= threshold else 2 * threshold * abs(x) - threshold**2


class Supremum(sp.Expr):
    """The supremum of slope * variable - function, where every constraint is nonnegative.

    The arguments are (slope, function, variable, Tuple(*constraints)). The function is convex.
    Each constraint is concave, and is defined where the earlier ones hold.
    """

    is_commutative = True

    @property
    def free_symbols(self) -> set[sp.Symbol]:
        slope, function, variable, constraints = self.args
        return slope.free_symbols | (function.free_symbols | constraints.free_symbols) - {variable}

    @property
    def is_number(self) -> bool:
        return not self.free_symbols

    def _eval_subs(self, old: sp.Expr, new: sp.Expr) -> sp.Expr | None:
        return self if old == self.args[2] else None

    def _eval_evalf(self, precision: int) -> sp.Expr | None:
        return sp.Float(float(evaluate(self, {}))) if self.is_number else None

    def _format_parts(self, printer: Printer) -> tuple[str, list[str]]:
        slope, function, variable, constraints = self.args
        relations = [convert_to_relation(constraint, variable) for constraint in constraints]
        parts = [printer._print(part) for part in relations or [variable]]
        return printer._print(sp.Add(slope * variable, -function)), parts

    def _sympystr(self, printer: Printer) -> str:
        objective, parts = self._format_parts(printer)
        index = printer._print(self.args[2]) + (f": {', '.join(parts)}" if self.args[3] else "")
        return f"sup_{{{index}}} ({objective})"

    def _latex(self, printer: Printer) -> str:
        objective, parts = self._format_parts(printer)
        return rf"\sup_{{{', '.join(parts)}}} \left\{{{objective}\right\}}"


def convert_to_relation(constraint: sp.Expr, variable: sp.Symbol) -> sp.Rel:
    """constraint >= 0, with the addends that contain the variable on the left."""
    constant, left = constraint.as_independent(variable, as_Add=True)
    if left.could_extract_minus_sign():
        return sp.Le(-left, constant, evaluate=False)
    return sp.Ge(left, -constant, evaluate=False)


def _add_numbers(*addends: Number) -> Number:
    total = MP.fsum(addends)
    return MP.zero if abs(total) < _CANCELLATION * max(map(abs, addends)) else total


def _compare_numbers(relation: Callable[[Number, int], bool]) -> Callable[..., bool]:
    return lambda left, right: relation(_add_numbers(left, -right), 0)


_OPERATIONS: dict[type, Callable[..., Number]] = {
    sp.Add: _add_numbers,
    sp.Mul: lambda *factors: MP.fprod(factors),
    sp.Pow: operator.pow,
    sp.Abs: abs,
    sp.exp: lambda x: MP.exp(x if abs(x) < _MAX_EXPONENT else x * MP.inf),
    sp.log: lambda x: MP.log(x) if x else MP.nan,
    sp.LambertW: lambda x, branch=0: MP.lambertw(x, int(branch)),
    sp.Eq: _compare_numbers(operator.eq),
    sp.Ne: _compare_numbers(operator.ne),
    sp.Le: _compare_numbers(operator.le),
    sp.Lt: _compare_numbers(operator.lt),
    sp.Ge: _compare_numbers(operator.ge),
    sp.Gt: _compare_numbers(operator.gt),
}


def evaluate(expression: sp.Basic, values: Values) -> Number:
    """The value or the truth of an expression; nan where a part of it is not a real number.

    A `Supremum` whose variable has a value is evaluated there, and not maximised.
    """
    if expression.is_Symbol:
        return MP.mpf(values[expression])
    if expression.is_Rational:
        return MP.mpf(expression.p) / expression.q
    if isinstance(expression, sp.logic.boolalg.BooleanAtom):
        return bool(expression)
    if expression.is_Atom:
        return MP.mpf(expression._as_mpf_val(MP.prec)) if expression.is_extended_real else MP.nan
    if isinstance(expression, Supremum):
        return _evaluate_supremum(expression, values)
    args = [evaluate(arg, values) for arg in expression.args]
    operation = _OPERATIONS.get(expression.func) or getattr(expression, "compute", None)
    try:
        result = (operation or getattr(MP, expression.func.__name__))(*args)
    except (ArithmeticError, AttributeError, ValueError):
        return MP.nan
    return MP.nan if isinstance(result, MP.mpc) else result


def _evaluate_supremum(node: Supremum, values: Values) -> Number:
    slope, function, variable, constraints = node.args
    slope_value = evaluate(slope, values)
    tolerance = _HINT_TOLERANCE * (1 + abs(values[variable])) if variable in values else 0

    def compute_merit(x: Number) -> tuple[int, Number]:
        """The first violated constraint's index and value, or the objective: unimodal in x."""
        point = {**values, variable: x}
        for index, constraint in enumerate(constraints):
            if (slack := evaluate(constraint, point)) < -tolerance:
                return index, slack
        objective = _add_numbers(slope_value * x, -evaluate(function, point))
        return len(constraints), -MP.inf if MP.isnan(objective) else objective

    if variable in values:
        index, value = compute_merit(MP.mpf(values[variable]))
    else:
        index, value = _maximize_merit(compute_merit)
    return value if index == len(constraints) else -MP.inf


def _maximize_merit(compute_merit: Callable[[Number], tuple[int, Number]]) -> tuple[int, Number]:
    """The maximum of a unimodal function: bracketing by doubling, then golden sections."""
    direction = MP.one if compute_merit(MP.one) >= compute_merit(-MP.one) else -MP.one
    points, merits = [-direction, direction], [compute_merit(-direction), compute_merit(direction)]
    while len(points) == 2 or merits[-1] > merits[-2]:
        if len(points) > _DOUBLING_COUNT:
            (index, value), (_, earlier) = merits[-1], merits[_DOUBLING_COUNT // 2]
            is_finite = value - earlier <= _LIMIT_TOLERANCE * (1 + abs(earlier))
            return index, value if is_finite else MP.inf
        points.append(2 * points[-1])
        merits.append(compute_merit(points[-1]))
    near, far = points[-3], points[-1]
    best = near + (far - near) / MP.phi**2
    best_merit = compute_merit(best)
    for _ in range(_SECTION_COUNT):
        trial = best + (far - best) / MP.phi**2
        if (merit := compute_merit(trial)) > best_merit:
            near, best, best_merit = best, trial, merit
        else:
            near, far = trial, near
    return max(best_merit, merits[-2])
