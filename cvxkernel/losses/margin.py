"""Losses for the labels -1 and +1: functions of the margin y z."""

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import Array
from cvxkernel.errors import InputTypeError
from cvxkernel.functions.affine_composition import compose_affine
from cvxkernel.functions.atoms import build_power
from cvxkernel.functions.calculus import extend_by_tangent
from cvxkernel.functions.primitives import Power
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.losses.arguments import AT_LEAST_ONE
from cvxkernel.losses.atom import wrap_as_atom
from cvxkernel.losses.definition import define_builtin_loss
from cvxkernel.symbolic.source import DerivedFunction, Operation


@define_builtin_loss(targets="labels")
def hinge(z: cp.Expression, y: Array) -> cp.Expression:
    """(1 - y z)_+."""
    return cp.pos(1 - cp.multiply(y, z))


@define_builtin_loss(targets="labels", u=AT_LEAST_ONE)
def generalized_hinge(z: cp.Expression, y: Array, *, u: float = 2.0) -> cp.Expression:
    """(1 - y z)_+^u, for any real u >= 1."""
    if isinstance(u, cp.Expression) or np.ndim(u):
        raise InputTypeError("u must be one number: an exponent cannot be a Parameter or vary.")
    return build_power(cp.pos(1 - cp.multiply(y, z)), u)


@define_builtin_loss(targets="labels")
def logistic(z: cp.Expression, y: Array) -> cp.Expression:
    """log(1 + exp(-y z))."""
    return cp.logistic(-cp.multiply(y, z))


@define_builtin_loss(targets="labels")
def exponential(z: cp.Expression, y: Array) -> cp.Expression:
    """exp(-y z)."""
    return cp.exp(-cp.multiply(y, z))


@define_builtin_loss(targets="labels")
def dwd(z: cp.Expression, y: Array) -> cp.Expression:
    """Distance-weighted discrimination: 1 - y z up to y z = 1/2, and 1 / (4 y z) from there on."""
    reciprocal = cp.inv_pos(cp.Variable(1, name="z")) / 4
    function = DerivedFunction(_build_dwd_function, Operation.TANGENT_EXTENSION, reciprocal, -1.0)
    return wrap_as_atom("dwd", cp.multiply(y, z), [], function)


def _build_dwd_function() -> ScalarFunction:
    return extend_by_tangent(compose_affine(Power(-1.0), 0.25), -1.0)
