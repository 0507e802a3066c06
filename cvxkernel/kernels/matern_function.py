"""The Matern function M(nu, r) = 2^(1 - nu) / Gamma(nu) r^nu K_nu(r), and its derivatives."""

import math
from functools import cache

import numpy as np
from numpy.polynomial import Polynomial
from scipy.special import kv

from cvxkernel._arrays import Array

# Above this nu, so many terms of Debye's expansion of K_nu are exact to rounding.
_MAX_RECURRENCE_NU, _DEBYE_TERM_COUNT = 50, 11
# K_2 is finite from the first, and up to `_MAX_RECURRENCE_NU` M underflows beyond the second.
_MIN_RADIUS, _MAX_RADIUS = 1e-150, 1e4
# Between these arguments SciPy's K_nu loses up to three digits. With these nodes, the trapezoidal
# rule for K_nu(r), the integral of exp(-r cosh t) cosh(nu t) for t > 0, is exact to rounding.
_QUADRATURE_RADII, _QUADRATURE_STEP, _QUADRATURE_NODE_COUNT = (0.1, 2.0), 0.2, 36


def compute_matern(nu: float, r: Array) -> Array:
    """M(nu, r), without the overflow of its factors at large nu."""
    if nu > _MAX_RECURRENCE_NU:
        return _sum_debye_expansion(nu, r)
    r, step_count = np.minimum(r, _MAX_RADIUS), math.ceil(nu) - 1
    lowest = nu - step_count
    if lowest == 0.5:
        previous = np.exp(-r)
        if step_count == 0:
            return previous
        current = previous * (1 + r)
    elif step_count < 2:
        return _evaluate_bessel_form(nu, r)
    else:
        previous, current = _evaluate_bessel_form(lowest, r), _evaluate_bessel_form(lowest + 1, r)
    for order in lowest + np.arange(1, step_count):  # every addend is positive, so it is stable
        previous, current = current, current + r * r / (4 * order * (order - 1)) * previous
    return current


def compute_matern_derivative(nu: float, r: Array, order: int, power: int) -> Array:
    """r^power (d / r dr)^order M(nu, r), which is finite at 0 if power + 2 nu > 2 order."""
    shifted, sign = nu - order, (-1) ** order
    if shifted > 0:
        divisor = math.prod(2 * (nu - k) for k in range(1, order + 1))
        return sign / divisor * r**power * compute_matern(shifted, r)
    factor = sign * 2 ** (1 - nu) / math.gamma(nu)
    if shifted == 0:
        return factor * r**power * _compute_bessel(0, np.clip(r, _MIN_RADIUS, _MAX_RADIUS))
    factor *= 2 ** (-shifted - 1) * math.gamma(-shifted)
    return factor * r ** (power + 2 * shifted) * compute_matern(-shifted, r)


def _evaluate_bessel_form(nu: float, r: Array) -> Array:
    """M(nu, r) by its definition, for nu <= 2."""
    clipped = np.maximum(r, _MIN_RADIUS)
    return np.where(
        r == 0, 1.0, 2 ** (1 - nu) / math.gamma(nu) * clipped**nu * _compute_bessel(nu, clipped)
    )


def _compute_bessel(nu: float, r: Array) -> Array:
    """K_nu(r), for nu <= 2."""
    is_integrated = (r >= _QUADRATURE_RADII[0]) & (r <= _QUADRATURE_RADII[1])
    values, radii = np.empty(r.shape), r[is_integrated]
    values[~is_integrated] = kv(nu, r[~is_integrated])
    nodes = _QUADRATURE_STEP * np.arange(_QUADRATURE_NODE_COUNT - 1, 0, -1)  # small addends first
    total = sum(math.cosh(nu * t) * np.exp(-math.cosh(t) * radii) for t in nodes)
    values[is_integrated] = _QUADRATURE_STEP * (total + 0.5 * np.exp(-radii))
    return values


def _sum_debye_expansion(nu: float, r: Array) -> Array:
    """M(nu, r) from the uniform asymptotic expansion of K_nu(nu z), divided by its value at 0."""
    series = sum(u * (-1 / nu) ** k for k, u in enumerate(_list_debye_polynomials()))
    root = np.hypot(1.0, r / nu)
    excess = (r / nu) ** 2 / (1 + root)  # root - 1, without cancellation
    exponential = np.exp(nu * (np.log1p(excess / 2) - excess))
    return exponential / np.sqrt(root) * series(1 / root) / series(1.0)  # type: ignore[operator]


@cache
def _list_debye_polynomials() -> list[Polynomial]:
    p, polynomials = Polynomial([0, 1]), [Polynomial([1])]
    while len(polynomials) < _DEBYE_TERM_COUNT:
        u = polynomials[-1]
        polynomials.append(p**2 * (1 - p**2) * u.deriv() / 2 + ((1 - 5 * p**2) * u).integ() / 8)
    return polynomials
