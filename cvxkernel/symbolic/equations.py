"""Roots and limits of smooth expressions in one variable."""

from collections.abc import Iterator
from functools import lru_cache

import sympy as sp

from cvxkernel.symbolic.region import NoClosedFormError, Region

_CACHE_SIZE = 256
_MAX_OPERATION_COUNT = 60  # a longer root, such as Cardano's, is less readable than a supremum
_UNDEFINED = sp.nan, sp.zoo, sp.oo, -sp.oo, sp.AccumBounds


def generate_root_candidates(left: sp.Expr, right: sp.Expr, x: sp.Symbol) -> Iterator[sp.Expr]:
    """Solutions of left = right for x, among spurious ones. `right` does not contain x."""
    dependent = [arg for arg in left.args if arg.has(x)]
    if left == x:
        yield right
    elif len(dependent) == 1 and (inverses := _invert_operation(left, dependent[0], right)):
        for inverse in inverses:
            yield from generate_root_candidates(dependent[0], inverse, x)
    else:
        constant = sp.Symbol("right side", real=True) if right.free_symbols else right
        yield from (root.xreplace({constant: right}) for root in _solve(left - constant, x))


def _invert_operation(left: sp.Expr, operand: sp.Expr, right: sp.Expr) -> list[sp.Expr]:
    others = [arg for arg in left.args if arg is not operand]
    if left.is_Add:
        return [right - sp.Add(*others)]
    if left.is_Mul:
        return [right / sp.Mul(*others)]
    if left.is_Pow and left.base is operand:
        if right.is_zero:
            return [right]
        signs = (1, -1) if left.exp.is_Integer else (1,)
        return [outer * (inner * right) ** (1 / left.exp) for outer in signs for inner in signs]
    inverse = {sp.exp: sp.log, sp.log: sp.exp}.get(left.func)
    return [inverse(right)] if inverse else []


@lru_cache(_CACHE_SIZE)
def _solve(expression: sp.Expr, x: sp.Symbol) -> list[sp.Expr]:
    try:
        roots = sp.solve(expression, x, check=False, simplify=False, cubics=False, quartics=False)
    except NotImplementedError:
        return []
    return [
        root
        for root in roots
        if not root.has(sp.RootOf) and sp.count_ops(root) <= _MAX_OPERATION_COUNT
    ]


def substitute_point(expression: sp.Expr, x: sp.Symbol, point: sp.Expr) -> sp.Expr:
    """The expression at x = point, with arguments cancelled so that zeros are recognised."""
    if expression == x:
        return point
    if not expression.has(x):
        return expression
    result = expression.func(*(substitute_point(arg, x, point) for arg in expression.args))
    is_rational = result.is_Add and not result.has(*_UNDEFINED) and result.is_rational_function()
    return sp.cancel(result) if is_rational else result


def is_defined(value: sp.Expr) -> bool:
    """Whether a substitution gave a finite value."""
    powers = value.atoms(sp.Pow)
    return not value.has(*_UNDEFINED) and not any(power.base.is_zero for power in powers)


def substitute_with_zero_log_zero(expression: sp.Expr, x: sp.Symbol, point: sp.Expr) -> sp.Expr:
    """`substitute_point` under the convention 0 log 0 = 0."""
    infinite_logs = {
        node: sp.Dummy()
        for node in expression.atoms(sp.log)
        if substitute_point(node.args[0], x, point).is_zero
    }
    result = substitute_point(expression.xreplace(infinite_logs), x, point)
    return sp.nan if result.has(*infinite_logs.values()) else result


def compute_limit(
    expression: sp.Expr, x: sp.Symbol, point: sp.Expr, side: int, region: Region
) -> sp.Expr:
    """The limit as x tends to the point from above (side = 1) or below. It may be infinite."""
    is_infinite = point in (sp.oo, -sp.oo)
    if not is_infinite and is_defined(value := substitute_with_zero_log_zero(expression, x, point)):
        return value
    distance = sp.Symbol("large value", positive=True)
    near_point = -side * distance if is_infinite else point + side / distance
    addends = [
        _compute_limit_at_infinity(addend.xreplace({x: near_point}), distance, region)
        for addend in sp.Add.make_args(expression)
    ]
    if sp.oo in addends and -sp.oo in addends:
        return _compute_limit_at_infinity(expression.xreplace({x: near_point}), distance, region)
    return next((addend for addend in addends if addend in (sp.oo, -sp.oo)), sp.Add(*addends))


def _compute_limit_at_infinity(expression: sp.Expr, x: sp.Symbol, region: Region) -> sp.Expr:
    if is_defined(value := expression.xreplace({x: sp.oo})):
        return value
    # SymPy needs the sign of each coefficient and exponent, so they become signed symbols.
    originals: dict[sp.Expr, sp.Expr] = {}

    def make_signed(constant: sp.Expr) -> sp.Expr:
        if constant.is_positive or constant.is_negative:
            return constant
        sign = region.decide_sign(constant)
        return sign * originals.setdefault(sign * constant, sp.Dummy(positive=True))

    def replace_constants(node: sp.Expr) -> sp.Expr:
        if node.is_Atom or not node.has(x):
            return node
        if node.is_Add and node.is_rational_function(x):
            node = sp.expand(node)
        if node.is_Mul:
            constant, factor = node.as_independent(x, as_Add=False)
            return make_signed(constant) * sp.Mul(*map(replace_constants, sp.Mul.make_args(factor)))
        if node.is_Pow and not node.exp.has(x):
            return replace_constants(node.base) ** make_signed(node.exp)
        return node.func(*map(replace_constants, node.args))

    signed = replace_constants(expression)
    value = signed.xreplace({x: sp.oo})
    if not is_defined(value) and value not in (sp.oo, -sp.oo):
        value = sp.limit(signed, x, sp.oo)
    if value.has(sp.Limit) or not (is_defined(value) or value in (sp.oo, -sp.oo)):
        raise NoClosedFormError
    return value.xreplace({symbol: original for original, symbol in originals.items()})
