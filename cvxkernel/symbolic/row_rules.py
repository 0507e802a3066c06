"""Conjugates of v(z) = c h(a z + b) + <l, z> + d, for a reduction h and numbers c > 0, a and d:

v*(p) = c h*((p - l) / (c a)) - <p - l, b> / a - d.
"""

from dataclasses import dataclass

import sympy as sp

from cvxkernel.symbolic.nodes import Maximum
from cvxkernel.symbolic.region import NoClosedFormError, Region
from cvxkernel.symbolic.row_nodes import (
    COLUMN_COUNT,
    P_ENTRY,
    Y_ENTRY,
    Z_ENTRY,
    RowLogSumExp,
    RowMaximum,
    RowNorm,
    RowReduction,
    RowSum,
    RowSumLargest,
    XLogX,
)


@dataclass(frozen=True)
class RowCase:
    """v*(p) is `value` where each relation of `domain` holds for all j, under the conditions."""

    value: sp.Expr
    domain: tuple[sp.Basic, ...] = ()
    conditions: tuple[sp.Basic, ...] = ()

    @property
    def expression(self) -> sp.Expr:
        if not self.domain:
            return self.value
        return sp.Piecewise((self.value, sp.And(*self.domain)), (sp.oo, sp.true), evaluate=False)


def derive_row_case(function: sp.Expr, region: Region) -> RowCase:
    """The closed form near the region's values, or a `NoClosedFormError`."""
    reduction, weight, tilt, constant = _split_linear_terms(function)
    argument, is_absolute, is_positive_part = _split_inner_function(reduction.args[0])
    factor, shift = _split_line(argument)
    if sp.Tuple(weight, factor).has(Y_ENTRY) or region.decide_sign(weight) <= 0:
        raise NoClosedFormError
    sign = region.decide_sign(factor)
    slope, scale = sign * (P_ENTRY - tilt), sign * factor * weight
    count = reduction.args[1] if isinstance(reduction, RowSumLargest) else sp.S.One
    conditions = [sp.Ge(COLUMN_COUNT - count, 0, evaluate=False)] * (count != 1)
    value = -constant

    # Except for log_sum_exp, h is the support function of the domain, on which h* is 0.
    magnitude = sp.Abs(slope) if is_absolute else slope
    lower_bound = sp.Ge(slope, 0) if sign > 0 else sp.Le(-slope, 0)
    is_signed = is_absolute or (isinstance(reduction, RowNorm) and not is_positive_part)
    domain = [] if is_signed else [lower_bound]
    if isinstance(reduction, RowSum | RowSumLargest):
        domain.append(sp.Le(magnitude, scale))
    if isinstance(reduction, RowNorm):
        domain.append(sp.Le(RowNorm(P_ENTRY - tilt), scale))
    elif is_absolute or is_positive_part:
        if isinstance(reduction, RowMaximum | RowSumLargest):
            domain.append(sp.Le(RowSum(magnitude), count * scale))
        elif not isinstance(reduction, RowSum):
            raise NoClosedFormError
    else:
        domain.append(sp.Eq(RowSum(slope), count * scale, evaluate=False))
        common_shift, shift = shift.as_independent(Y_ENTRY, as_Add=True)
        value -= weight * count * common_shift
        if isinstance(reduction, RowLogSumExp):
            value += weight * RowSum(XLogX(slope / scale))
    value += _build_sum(sp.factor_terms(-shift / factor) * (P_ENTRY - tilt))
    conditions += [
        sp.Gt(x, 0, evaluate=False) for x in region.positive_expressions if x != COLUMN_COUNT
    ]
    return RowCase(value, tuple(domain), tuple(conditions))


def _build_sum(entry: sp.Expr) -> sp.Expr:
    coefficient, rest = entry.as_independent(P_ENTRY, Y_ENTRY, as_Add=False)
    return sp.S.Zero if entry == 0 else coefficient * RowSum(rest)


def _is_affine(entry: sp.Expr) -> bool:
    return not entry.has(RowReduction) and not entry.diff(Z_ENTRY).has(Z_ENTRY)


def _split_line(entry: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
    """The slope and the intercept in z_j."""
    if not _is_affine(entry):
        raise NoClosedFormError
    return entry.diff(Z_ENTRY), entry.xreplace({Z_ENTRY: sp.S.Zero})


def _split_linear_terms(function: sp.Expr) -> tuple[RowReduction, sp.Expr, sp.Expr, sp.Expr]:
    """h(a z + b), c, l_j and d."""
    placeholders = {node: sp.Dummy() for node in function.atoms(RowReduction)}
    combination = function.xreplace(placeholders)
    constant = combination.xreplace(dict.fromkeys(placeholders.values(), sp.S.Zero))
    tilt, nonlinear = sp.S.Zero, []
    for node, placeholder in placeholders.items():
        weight = combination.diff(placeholder)
        if weight.has(*placeholders.values()):
            raise NoClosedFormError
        if not node.has(Z_ENTRY):
            constant += weight * node
        elif isinstance(node, RowSum) and _is_affine(node.args[0]):
            slope, intercept = _split_line(node.args[0])
            tilt, constant = tilt + weight * slope, constant + _build_sum(weight * intercept)
        else:
            nonlinear.append((node, weight))
    if len(nonlinear) != 1:
        raise NoClosedFormError
    return *nonlinear[0], tilt, constant


def _split_inner_function(entry: sp.Expr) -> tuple[sp.Expr, bool, bool]:
    """x, and whether the entry is |x| or max(x, 0) instead of x itself."""
    coefficient, inner = entry.as_coeff_Mul()  # SymPy writes |2 z| as 2 |z|
    if coefficient > 0 and isinstance(inner, sp.Abs):
        return coefficient * inner.args[0], True, False
    if coefficient > 0 and isinstance(inner, Maximum) and inner.args[1:] == (0,):
        return coefficient * inner.args[0], False, True
    return entry, False, False
