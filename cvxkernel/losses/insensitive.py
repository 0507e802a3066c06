"""Regression losses that are functions of the distance |y - z| - eps from a tube."""

from collections.abc import Callable

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import Array, require_signature
from cvxkernel.errors import InputError
from cvxkernel.functions.atoms import NonpositiveIndicator
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.losses.arguments import NONNEGATIVE, LossParameter
from cvxkernel.losses.atom import wrap_as_atom
from cvxkernel.losses.definition import Loss, define_builtin_loss
from cvxkernel.losses.reading import LossBody
from cvxkernel.symbolic.source import Operation

_ZERO_TOLERANCE = 1e-14  # rounding error in kappa(0)
ScalarMap = Callable[[cp.Expression], cp.Expression]


@define_builtin_loss(eps=NONNEGATIVE)
def epsilon_insensitive(z: cp.Expression, y: Array, *, eps: LossParameter = 0.1) -> cp.Expression:
    """Vapnik's (|y - z| - eps)_+."""
    return cp.pos(cp.abs(z - y) - eps)


@define_builtin_loss(eps=NONNEGATIVE)
def extended_loss(z: cp.Expression, y: Array, *, eps: LossParameter = 0.1) -> cp.Expression:
    """0 where |y - z| <= eps, and inf elsewhere."""
    return NonpositiveIndicator(cp.abs(z - y) - eps)


@define_builtin_loss(eps=NONNEGATIVE)
def generalized_insensitive(
    z: cp.Expression, y: Array, *, kappa: ScalarMap, eps: LossParameter = 0.1
) -> cp.Expression:
    """kappa((|y - z| - eps)_+), for a convex, nondecreasing kappa with kappa(0) = 0."""
    value = _build_function(kappa, "kappa").evaluate(np.zeros(1))[0]
    if abs(value) > _ZERO_TOLERANCE:
        raise InputError(f"kappa(0) must be 0, but it is {value:g}.")
    return _compose_monotone(kappa, "kappa", 0.0, cp.pos(cp.abs(z - y) - eps))


@define_builtin_loss(eps=NONNEGATIVE)
def svr_loss(
    z: cp.Expression, y: Array, *, beta: ScalarMap, eps: LossParameter = 0.1
) -> cp.Expression:
    """beta(|y - z| - eps), for a convex beta that is nonnegative and nondecreasing from -eps on."""
    eps_value = eps.value if isinstance(eps, cp.Expression) else eps
    start = 0.0 if eps_value is None else -float(np.max(eps_value))
    value = _build_function(beta, "beta").evaluate(np.array([start]))[0]
    if not 0 <= value < np.inf:
        raise InputError(
            f"beta must be finite and nonnegative from -eps on, but beta({start:g}) is {value:g}."
        )
    return _compose_monotone(beta, "beta", start, cp.abs(z - y) - eps)


def _build_body(function: ScalarMap, name: str) -> LossBody:
    require_signature(name, function, 1)
    outer = Loss(lambda z, y: function(z))
    outer.name = name
    return outer.build_body(np.zeros(1), {})


def _build_function(function: ScalarMap, name: str) -> ScalarFunction:
    return _build_body(function, name).read_function()


def _compose_monotone(
    function: ScalarMap, name: str, start: float, inner: cp.Expression
) -> cp.Expression:
    """function(inner), where inner >= start."""
    slope = _build_function(function, name).compute_subdifferential(np.array([start])).right[0]
    if slope < 0:
        raise InputError(f"{name} must not decrease from {start:g} on, but its slope is {slope:g}.")
    result = function(inner)
    if result.is_convex():
        return result
    # The DCP rules cannot prove that it increases on inner's range, so use its increasing part.
    body = _build_body(function, name)
    increasing_part = body.derive_function(Operation.TANGENT_EXTENSION, 0.0)
    return wrap_as_atom(name, inner, body.expression.parameters(), increasing_part, True)
