"""Symbols for the parameters that a loss cannot take as a `cp.Parameter`, such as an exponent.

The definition runs once more, on perturbed values that record their arithmetic. Each constant or
exponent that changes then has a formula, which must also give its unperturbed value.
"""

from collections.abc import Callable, Iterator
from typing import Any

import cvxpy as cp
import numpy as np
import sympy

from cvxkernel import _cvxpy
from cvxkernel._arrays import Array, to_dense
from cvxkernel.formatting.structured.algebra import Formula, UnsupportedError
from cvxkernel.formatting.structured.conversion import Converter, get_envelope, get_exponent
from cvxkernel.formatting.structured.evaluation import evaluate_constant
from cvxkernel.functions.atoms import ExactPower, PartialMinimizationAtom
from cvxkernel.functions.expression_utils import are_structurally_equal
from cvxkernel.symbolic.tracing import Trace

_PERTURBATION = np.pi / 1000  # relative; irrational, so that no typed constant equals a result
_ROUNDING_TOLERANCE = 1e-12
_POWERS = ExactPower | _cvxpy.Power

type _Change = tuple[cp.Expression, Array, Array]  # a constant or a power, and its two values


def bind_traced_parameters(
    convert: Converter,
    body: cp.Expression,
    params: dict[str, float],
    build_body: Callable[[dict[str, Any]], cp.Expression],
) -> bool:
    """Whether `params` became symbols in `body`. Either all their occurrences do, or none."""
    symbols = {name: convert.name_value(name, x, is_user_named=True) for name, x in params.items()}
    probes = {
        name: value * (1 + _PERTURBATION / np.sqrt(index + 2))
        for index, (name, value) in enumerate(params.items())
    }
    if 0 in probes.values():
        return False
    trace = Trace({symbols[name]: probe for name, probe in probes.items()})
    try:
        perturbed = build_body({name: trace.wrap(float(x)) for name, x in probes.items()})
        changes = list(_list_changes(body, perturbed, True))
        formulas = [_find_formula(trace, value, probe) for _, value, probe in changes]
    except Exception:  # the definition is the user's code, and may raise anything
        return False
    for (node, _, _), formula in zip(changes, formulas, strict=True):
        (convert.bind_exponent if isinstance(node, _POWERS) else convert.bind)(node, formula)
    # A parameter that changes nothing here may select a branch of the definition.
    return set(symbols.values()) <= sympy.Tuple(*formulas).free_symbols


def _find_formula(trace: Trace, value: Array, probe: Array) -> Formula:
    if np.ptp(value) > 0 or np.ptp(probe) > 0:
        raise UnsupportedError
    formula = trace.find_formula(float(probe.flat[0]))
    if formula.has(sympy.pi, *trace.opaque_constants):
        raise UnsupportedError
    if not np.isclose(evaluate_constant(formula), value.flat[0], _ROUNDING_TOLERANCE, 0):
        raise UnsupportedError
    return formula


def _list_changes(node: Any, other: Any, is_symbolic: bool) -> Iterator[_Change]:
    """With `is_symbolic`, the parent's rule keeps the symbols of a constant."""
    if node is other or (isinstance(node, cp.Variable) and isinstance(other, cp.Variable)):
        return
    if isinstance(node, _POWERS) and isinstance(other, _POWERS):
        if (exponent := get_exponent(node)) != get_exponent(other):
            if exponent <= 1 or not node.args[0].is_nonneg():
                raise UnsupportedError
            yield node, np.array(exponent), np.array(get_exponent(other))
    elif type(node) is not type(other) or node.shape != other.shape:
        raise UnsupportedError
    elif isinstance(node, cp.Parameter):  # a function of a Parameter, which each call builds anew
        if not np.array_equal(node.value, other.value):
            raise UnsupportedError
    elif isinstance(node, cp.Constant):
        if not np.array_equal(value := to_dense(node.value), probe := to_dense(other.value)):
            if not is_symbolic:
                raise UnsupportedError
            yield node, value, probe
    elif isinstance(node, PartialMinimizationAtom):
        envelope, perturbed = get_envelope(node), get_envelope(other)
        if envelope is None or perturbed is None or envelope.value is not perturbed.value:
            raise UnsupportedError
        yield from _list_changes(envelope.expression, perturbed.expression, True)
        yield from _list_changes(node.args[1], other.args[1], True)
        return
    elif isinstance(node, _cvxpy.Huber):
        yield from _list_changes(node.M, other.M, True)
    elif not are_structurally_equal(node.get_data(), other.get_data()):
        raise UnsupportedError
    is_symbolic = isinstance(node, _cvxpy.AffAtom | cp.maximum | cp.minimum)
    for arg, other_arg in zip(node.args, other.args, strict=True):
        yield from _list_changes(arg, other_arg, is_symbolic)
