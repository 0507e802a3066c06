"""Losses that the package does not define, each with its own NumPy formula as an oracle."""

from typing import NamedTuple

import cvxpy as cp
import numpy as np
from scipy.special import xlogy

import cvxkernel as ck


class Example(NamedTuple):
    loss: ck.Loss
    evaluate: object  # v(z, y, **params) in NumPy
    expected: str | None = None  # the formula inside the domain in its textbook form


def build_hypotenuse(r, d):
    return cp.norm(cp.vstack([r, d * np.ones(r.size)]), 2, axis=0)


def evaluate_huber(r, threshold):
    return np.where(abs(r) <= threshold, r**2 / 2, threshold * (abs(r) - threshold / 2))


def restrict_domain(is_inside, values):
    return np.where(is_inside, values, np.inf)


@ck.loss
def linex(z, y, *, a=1.0):
    return cp.exp(a * (z - y)) - a * (z - y) - 1


@ck.loss
def pseudo_huber(z, y, *, delta=1.0):
    return delta**2 * (build_hypotenuse((z - y) / delta, 1.0) - 1)


@ck.loss
def log_cosh(z, y):
    return cp.logistic(2 * (z - y)) - (z - y) - np.log(2)


@ck.loss(targets="labels")
def smoothed_hinge(z, y, *, width=0.5):
    return cp.huber(cp.pos(1 - cp.multiply(y, z)), width) / (2 * width)


@ck.loss(targets="labels")
def hyperbolic_hinge(z, y, *, d=0.5):
    slack = 1 - cp.multiply(y, z)
    return (slack + build_hypotenuse(slack, d)) / 2


@ck.loss
def undeclared_margin(z, y, *, a=0.3):
    return a * cp.square(cp.pos(1 - cp.multiply(y, z)))


@ck.loss
def gamma_deviance(z, y):
    return z + cp.multiply(y, cp.exp(-z))


@ck.loss
def elastic(z, y, *, k=0.3):
    return cp.abs(z - y) + k * cp.square(z - y)


@ck.loss
def quartic(z, y):
    return cp.power(z - y, 4) / 4


@ck.loss
def relative_entropy(z, y):
    return cp.kl_div(z, np.exp(y))


@ck.loss(targets="labels")
def log_barrier(z, y, *, mu=0.5):
    return -mu * cp.log(cp.multiply(y, z))


@ck.loss(targets="labels")
def double_hinge(z, y, *, slope=2.0):
    margin = cp.multiply(y, z)
    return cp.maximum(0, 1 - margin, 1 - slope * margin)


@ck.loss(targets="labels")
def weighted_hinge(z, y, *, cost=3.0):
    return cp.multiply(np.where(y > 0, cost, 1.0), cp.pos(1 - cp.multiply(y, z)))


@ck.loss
def two_sided_barrier(z, y, *, w=2.0):
    return -cp.log(w + z - y) - cp.log(w - z + y)


@ck.loss
def mixed_growth(z, y, *, k=0.5):
    return cp.logistic(z - y) + k * cp.square(z - y)


CUSTOM_EXAMPLES = [
    Example(
        linex,
        lambda z, y, a: np.expm1(a * (z - y)) - a * (z - y),
        "p*y + (1 + p/a)*log(1 + p/a) - p/a",
    ),
    Example(
        pseudo_huber,
        lambda z, y, delta: delta**2 * (np.hypot(1, (z - y) / delta) - 1),
        "p*y + delta**2 - delta*sqrt(delta**2 - p**2)",
    ),
    Example(
        log_cosh,
        lambda z, y: np.logaddexp(z - y, y - z) - np.log(2),
        "p*y + (1 + p)*log(1 + p)/2 + (1 - p)*log(1 - p)/2",
    ),
    Example(
        smoothed_hinge,
        lambda z, y, width: evaluate_huber(np.maximum(1 - y * z, 0), width) / width,
        "p*y + width*p**2/2",
    ),
    Example(
        hyperbolic_hinge,
        lambda z, y, d: (1 - y * z + np.hypot(1 - y * z, d)) / 2,
        "p*y - d*sqrt(-p*y*(1 + p*y))",
    ),
    Example(
        undeclared_margin,
        lambda z, y, a: a * np.maximum(1 - y * z, 0) ** 2,
        "p/y + p**2/(4*a*y**2)",
    ),
    Example(gamma_deviance, lambda z, y: z + y * np.exp(-z), "(1 - p)*log((1 - p)/y) + p - 1"),
    Example(elastic, lambda z, y, k: abs(z - y) + k * (z - y) ** 2, "p*y + (Abs(p) - 1)**2/(4*k)"),
    Example(quartic, lambda z, y: (z - y) ** 4 / 4, "p*y + 3*Abs(p)**(4/3)/4"),
    Example(
        relative_entropy,
        lambda z, y: restrict_domain(z >= 0, xlogy(z, z) - z * y - z + np.exp(y)),
        "exp(y)*(exp(p) - 1)",
    ),
    Example(
        log_barrier,
        lambda z, y, mu: restrict_domain(y * z > 0, -mu * np.log(y * z)),
        "mu*log(-mu/(p*y)) - mu",
    ),
    Example(
        double_hinge,
        lambda z, y, slope: np.maximum(0, np.maximum(1 - y * z, 1 - slope * y * z)),
        "p*y",
    ),
    Example(
        weighted_hinge,
        lambda z, y, cost: np.where(y > 0, cost, 1) * np.maximum(1 - y * z, 0),
        "p",
    ),
    Example(
        two_sided_barrier,
        lambda z, y, w: restrict_domain(abs(z - y) < w, -np.log(w**2 - (z - y) ** 2)),
        "p*y + sqrt(1 + p**2*w**2) - 1 + log(2*w**2/(1 + sqrt(1 + p**2*w**2)))",
    ),
    Example(mixed_growth, lambda z, y, k: np.logaddexp(0, z - y) + k * (z - y) ** 2),
]
