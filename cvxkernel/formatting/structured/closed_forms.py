"""A loss's conjugate from `Loss.derive_conjugate`, where the atoms' rules leave multipliers."""

from numbers import Real
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import sympy

from cvxkernel._arrays import flatten_column_major
from cvxkernel.errors import CvxKernelError
from cvxkernel.formatting.structured.algebra import (
    Formula,
    Maximum,
    NamedArray,
    RelativeEntropy,
    Role,
    make_symbol,
)
from cvxkernel.formatting.structured.conversion import Converter
from cvxkernel.formatting.structured.evaluation import (
    evaluate_constant,
    evaluate_formula,
    get_constant_sign,
)
from cvxkernel.losses.atom import LossCall

_TIMEOUT = 10.0  # seconds; the atoms' rules are exact too, so a longer wait gains little
# The slopes at which the result is compared with the numerical conjugate; none is a round number.
_PROBE_SLOPES = np.outer([1, -1], np.pi * np.geomspace(1e-3, 1e2, 11)).ravel()
_PROBE_TOLERANCE = 1e-7  # the accuracy of a numerical conjugate


class ClosedForm(NamedTuple):
    """v*(p) = `value` where each of `bounds` is >= 0, in the symbol `p` and the model's own."""

    p: NamedArray
    value: Formula
    bounds: list[Formula]


class _Piece(NamedTuple):
    value: Formula
    bounds: list[Formula]


def find_closed_form(convert: Converter, call: LossCall) -> ClosedForm | None:
    """None unless the conjugate is one formula on an interval, and holds for the call's data."""
    loss = getattr(call.definition, "__self__", None)
    if loss is None or loss.rowwise or call.y.size != call.z.size:
        return None
    p, functions = make_symbol("p", Role.MULTIPLIER, call.z.shape), {}
    symbols = {"y": convert.convert_targets(call), "p": p}
    for name, value in call.params.items():
        if isinstance(value, cp.Expression) and value.shape == ():
            symbols[name] = convert(value)
        elif isinstance(value, Real) and not isinstance(value, bool):
            symbols[name] = convert.name_value(name, value, is_user_named=True)
        elif callable(value):
            functions[name] = value
        else:
            return None
    try:
        formula = loss.derive_conjugate(timeout=_TIMEOUT, **functions)
    except CvxKernelError:
        return None
    names = {x: symbols.get(x.name) for x in formula.expression.free_symbols}
    names |= {x: symbols.get(x.name) for x in formula.condition.free_symbols}
    if not formula.is_closed_form or None in names.values():
        return None
    data = {x: evaluate_constant(name) for x, name in names.items() if x.name != "p"}

    def check_condition(condition: Formula) -> bool:
        function = sympy.lambdify(list(data), condition)
        return bool(np.all(np.vectorize(function)(*data.values()) if data else function()))

    if not check_condition(formula.condition):
        return None
    expression = formula.expression
    if isinstance(expression, sympy.Piecewise) and expression.args[-1].expr is sympy.nan:
        expression = next(case for case, guard in expression.args if check_condition(guard))
    if (piece := _join_pieces(expression)) is None:
        return None
    addends = (
        _negate_negative_sums(_group_entropy(x).xreplace(names))
        for x in sympy.Add.make_args(piece.value)
    )
    closed_form = ClosedForm(p, sympy.Add(*addends), [x.xreplace(names) for x in piece.bounds])
    return closed_form if _verify_closed_form(closed_form, call) else None


def _join_pieces(expression: Formula) -> _Piece | None:
    """The finite part as one formula, if it has one piece or two polynomial ones."""
    rows = (
        expression.args if isinstance(expression, sympy.Piecewise) else [(expression, sympy.true)]
    )
    pieces = []
    # A closed convex function is continuous at the ends of its domain, which are listed apart.
    for value, domain in (x for x in rows if x[0] != sympy.oo and not x[1].has(sympy.Eq)):
        relations = [k for k in sympy.And.make_args(domain) if k is not sympy.true]
        if value.has(sympy.Piecewise, sympy.pi, sympy.oo, sympy.nan):
            return None
        if not all(hasattr(relation, "gts") for relation in relations):
            return None
        pieces.append(_Piece(value, [relation.gts - relation.lts for relation in relations]))
    return (
        pieces[0] if len(pieces) == 1 else _join_polynomials(*pieces) if len(pieces) == 2 else None
    )


def _join_polynomials(left: _Piece, right: _Piece) -> _Piece | None:
    """Two pieces that meet at s = 0, as powers of (-s)_+ and (s)_+."""
    s = next((x for x in right.bounds if -x in left.bounds), None)
    if s is None:
        return None
    argument = sympy.Add(*filter(_has_slope, sympy.Add.make_args(s)))  # p, p y or |p|
    left_addends, right_addends = (
        sympy.Add.make_args(sympy.expand(x.value)) for x in (left, right)
    )
    common = sympy.Add(*set(left_addends) & set(right_addends))
    t, coefficients = sympy.Dummy(real=True), []
    (p,) = (x for x in argument.free_symbols if x.name == "p")
    magnitude = t - (s - argument)
    # Without the common addends, a piece in |p| is even in p. A label is its own inverse.
    slope = magnitude if isinstance(argument, sympy.Abs) else magnitude * argument / p
    for piece, sign in ((left, -1), (right, 1)):
        rest = sympy.expand(piece.value - common).subs(argument, magnitude).subs(p, slope)
        if (polynomial := rest.subs(t, sign * t).as_poly(t)) is None:
            return None
        coefficients.append(polynomial.all_coeffs()[::-1])
    addends = [
        sympy.factor(coefficient) * Maximum(sign * s, sympy.S.Zero) ** degree
        for sign, side in zip((-1, 1), coefficients, strict=True)
        for degree, coefficient in enumerate(side[1:], 1)
    ]
    bounds = [x for x in (*left.bounds, *right.bounds) if x not in (s, -s)]
    return _Piece(sympy.Add(common, coefficients[0][0], *addends), bounds)


def _has_slope(formula: Formula) -> bool:
    return any(x.name == "p" for x in formula.free_symbols)


@np.errstate(all="ignore")
def _verify_closed_form(closed_form: ClosedForm, call: LossCall) -> bool:
    """Whether it has the values and the domain of the numerical conjugate at the call's data."""
    function = call.function()
    for slope in _PROBE_SLOPES:
        p = np.full(call.z.shape, slope)
        value = evaluate_formula(closed_form.value, {closed_form.p: p}) + np.zeros(p.shape)
        for bound in closed_form.bounds:
            value = np.where(evaluate_formula(bound, {closed_form.p: p}) >= 0, value, np.inf)
        expected = function.evaluate_conjugate(flatten_column_major(p))
        if not np.allclose(
            flatten_column_major(value), expected, _PROBE_TOLERANCE, _PROBE_TOLERANCE
        ):
            return False
    return True


def _negate_negative_sums(addend: Formula) -> Formula:
    """-1 / (tau - 1) as 1 / (1 - tau)."""
    factors = []
    for factor in sympy.Mul.make_args(addend):
        base, exponent = factor.as_base_exp()
        is_negative = base.is_Add and exponent.is_Integer and get_constant_sign(base) < 0
        factors += [(-1) ** exponent, (-base) ** exponent] if is_negative else [factor]
    return sympy.Mul(*factors)


def _group_entropy(addend: Formula) -> Formula:
    """k x log x with x log x as one factor, which is defined at x = 0 and is not expanded."""
    for factor in sympy.Mul.make_args(addend):
        if isinstance(factor, sympy.log) and factor.free_symbols:
            ratio = sympy.cancel(addend / factor / factor.args[0])
            if not _has_slope(ratio):
                return ratio * RelativeEntropy(factor.args[0], 1)
    return addend
