"""A loss's definition, applied anew to symbols for z, y and its parameters."""

from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import flatten_column_major
from cvxkernel.formatting.structured.conversion import Converter
from cvxkernel.formatting.structured.traced_parameters import bind_traced_parameters
from cvxkernel.functions.evaluator import ExpressionEvaluator
from cvxkernel.losses.atom import LossAtom

_PROBE_SCALES = 0.01, 0.3, 3.0, 100.0  # of the points at which two bodies are compared


class SymbolicBody(NamedTuple):
    """The loss at the variable z, and whether each of its numerical parameters is a symbol."""

    z: cp.Variable
    body: cp.Expression
    has_all_symbols: bool


def build_symbolic_body(convert: Converter, node: LossAtom) -> SymbolicBody | None:
    """None if the definition is not at hand.

    Each argument that the definition accepts as a Parameter, with the same result, is one.
    """
    call = node.call
    if not call.z.is_affine() or (definition := call.definition) is None:
        return None
    z, targets = cp.Variable(call.z.shape), convert.convert_targets(call)
    convert.bind(z, convert(call.z))
    arguments: dict[str | None, Any] = {
        name: np.reshape(value, z.shape, order="F") if np.shape(value) == (z.size,) else value
        for name, value in call.params.items()
    }
    arguments[None] = targets.value
    if (body := _try_build_body(node, z, arguments)) is None:
        return None
    for name, value in arguments.items():
        if isinstance(value, Real | np.ndarray) and not isinstance(value, bool):
            value = np.asarray(value, dtype=float)
            if not np.isfinite(value).all():
                continue
            is_nonneg = bool((value >= 0).all())
            is_nonpos = not is_nonneg and bool((value <= 0).all())
            parameter = cp.Parameter(value.shape, value=value, nonneg=is_nonneg, nonpos=is_nonpos)
            convert.bind(
                parameter,
                targets if name is None else convert.name_value(name, value, is_user_named=True),
            )
            if (trial := _try_build_body(node, z, arguments | {name: parameter})) is not None:
                body, arguments[name] = trial, parameter
    params = {name: value for name, value in arguments.items() if name}
    numbers = {
        name: float(value)
        for name, value in params.items()
        if isinstance(value, Real) and not isinstance(value, bool)
    }
    has_all_symbols = not numbers or bind_traced_parameters(
        convert, body, numbers, lambda traced: definition(z, arguments[None], params | traced)
    )
    return SymbolicBody(z, body, has_all_symbols)


def _try_build_body(
    node: LossAtom, z: cp.Variable, arguments: dict[str | None, Any]
) -> cp.Expression | None:
    """The body, if it is convex and has the loss's values. The key None holds y."""
    call, params = node.call, {name: value for name, value in arguments.items() if name}
    if call.definition is None:
        return None
    # A definition is the user's code, and may raise anything on a Parameter or a matrix.
    with suppress(Exception):
        body = call.definition(z, arguments[None], params)
        flat = cp.vec(z, order="F") if node.shape == z.shape else z
        declared = call.definition(flat, call.y, call.params)
        if body.shape != node.shape or not body.is_convex():
            return None
        directions = np.random.default_rng(0).normal(size=z.shape)
        for scale in (*_PROBE_SCALES, *np.negative(_PROBE_SCALES)):
            evaluate = ExpressionEvaluator({z: scale * directions})
            values, expected = (flatten_column_major(evaluate(x)) for x in (body, declared))
            if not np.allclose(values, expected, rtol=1e-10, atol=0, equal_nan=True):
                return None
        return body
    return None
