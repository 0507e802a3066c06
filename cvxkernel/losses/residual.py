"""Further losses for real targets."""

from functools import partial

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import Array
from cvxkernel.losses.arguments import FRACTION, POSITIVE, LossParameter, transform_parameter
from cvxkernel.losses.definition import define_builtin_loss


@define_builtin_loss()
def squared(z: cp.Expression, y: Array) -> cp.Expression:
    """(z - y)^2 / 2."""
    return cp.square(z - y) / 2


@define_builtin_loss()
def absolute(z: cp.Expression, y: Array) -> cp.Expression:
    """|z - y|."""
    return cp.abs(z - y)


@define_builtin_loss(delta=POSITIVE)
def huber(z: cp.Expression, y: Array, *, delta: LossParameter = 1.0) -> cp.Expression:
    """r^2 / 2 for |r| <= delta and delta (|r| - delta / 2) beyond, with r = z - y."""
    if np.shape(delta) == ():
        return cp.huber(z - y, transform_parameter(np.abs, delta)) / 2
    scaled = cp.huber(cp.multiply(transform_parameter(partial(np.divide, 1.0), delta), z - y))
    return cp.multiply(transform_parameter(np.square, delta), scaled) / 2


@define_builtin_loss(tau=FRACTION)
def pinball(z: cp.Expression, y: Array, *, tau: LossParameter = 0.5) -> cp.Expression:
    """max(tau r, (tau - 1) r) with r = y - z, whose minimiser is the tau quantile."""
    return cp.maximum(cp.multiply(tau, -z + y), cp.multiply(1 - tau, z - y))


@define_builtin_loss(tau=FRACTION)
def expectile(z: cp.Expression, y: Array, *, tau: LossParameter = 0.5) -> cp.Expression:
    """tau r^2 for r = y - z > 0, and (1 - tau) r^2 otherwise."""
    above = cp.multiply(transform_parameter(np.positive, tau), cp.square(cp.pos(-z + y)))
    return above + cp.multiply(
        transform_parameter(partial(np.subtract, 1.0), tau), cp.square(cp.pos(z - y))
    )


@define_builtin_loss(targets="counts")
def poisson(z: cp.Expression, y: Array) -> cp.Expression:
    """exp(z) - y z, for counts y with the mean exp(z)."""
    return cp.exp(z) - cp.multiply(y, z)


@define_builtin_loss(targets="bounds")
def interval(z: cp.Expression, y: Array) -> cp.Expression:
    """The distance from z to [y[:, 0], y[:, 1]]. An infinite end means censoring."""
    is_finite, ends = np.isfinite(y).astype(float), np.where(np.isfinite(y), y, 0.0)
    below = cp.multiply(is_finite[:, 0], -z + ends[:, 0])
    return cp.maximum(below, cp.multiply(is_finite[:, 1], z - ends[:, 1]), 0)
