"""The smooth scalar atoms, each with its derivatives and its conjugate."""

from dataclasses import dataclass
from typing import ClassVar

import cvxpy as cp
import numpy as np
from cvxpy import Expression
from scipy.special import wrightomega, xlog1py, xlogy

from cvxkernel._arrays import Array, Interval, RowData
from cvxkernel.functions.affine_composition import compose_affine
from cvxkernel.functions.atoms import build_power
from cvxkernel.functions.epigraph import (
    EpigraphBuilder,
    add_expressions,
    default_to_ones,
    scale_expression,
)
from cvxkernel.functions.root_finding import HUGE
from cvxkernel.functions.scalar import ConjugateDomain, Derivatives, ProxResult, ScalarFunction

_MAX_NEWTON_ITERATIONS = 60  # a safeguard; convergence is monotone and quadratic
_NEWTON_STEP_TOLERANCE = 1e-9  # the error after such a step is its square, below rounding error
_MAX_LOG = 690.0  # log(HUGE)
_MAX_LOG_WEIGHT = 300  # an absorbed factor beyond exp(300) could overflow in a product

_REAL_LINE = (-np.inf, np.inf)


@dataclass(frozen=True, eq=False)
class _Primitive(ScalarFunction):
    """A function whose domain and range of slopes are constants."""

    argument_range: ClassVar[Interval] = 0.0, np.inf
    slope_range: ClassVar[ConjugateDomain] = ConjugateDomain(*_REAL_LINE)

    def compute_domain(self) -> Interval:
        return self.argument_range

    def compute_conjugate_domain(self) -> ConjugateDomain:
        return self.slope_range


def _make_smooth_derivatives(value: Array, slope: Array, curvature: Array) -> Derivatives:
    return Derivatives(value, slope, slope, curvature)


def _build_x_log_x(x: Expression, q: Expression | None) -> Expression:
    """x log(x / q)."""
    return -cp.entr(x) if q is None else cp.rel_entr(x, q)


class Exp(_Primitive):
    """exp(z), with conjugate p log p - p."""

    argument_range = _REAL_LINE
    slope_range = ConjugateDomain(0.0, np.inf, lower_open=True)

    def evaluate_derivatives(self, z: Array) -> Derivatives:
        value = np.exp(z)
        return _make_smooth_derivatives(value, value, value)

    def evaluate_conjugate_in_domain(self, p: Array) -> Array:
        return xlogy(p, p) - p

    def solve_prox(self, t: Array, p: RowData, inverse_step_size: RowData) -> ProxResult:
        # exp(x) = inverse_step_size * w, where w + log(w) is known: Wright's omega function.
        shift = t + p / np.asarray(inverse_step_size)
        w = wrightomega(shift - np.log(inverse_step_size))
        slope = np.where(
            np.isfinite(shift), inverse_step_size * w, np.maximum(p + inverse_step_size * t, 0.0)
        )
        x = np.where(w <= 1, shift - w, np.log(slope))
        return ProxResult(np.clip(x, -HUGE, HUGE), slope, slope)

    def absorb_factors(self, weight: RowData, a: RowData, b: RowData) -> ScalarFunction | None:
        return None if np.all(weight == 1) else compose_affine(self, 1.0, a, b + np.log(weight))

    def build_epigraph(self, x: Expression, builder: EpigraphBuilder) -> Expression:
        return cp.exp(x)

    def build_conjugate_epigraph(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> Expression:
        return _build_x_log_x(p, q) - p


class Softplus(_Primitive):
    """log(1 + exp(z)), with conjugate p log p + (1 - p) log(1 - p)."""

    argument_range = _REAL_LINE
    slope_range = ConjugateDomain(0.0, 1.0, True, True)

    def evaluate_derivatives(self, z: Array) -> Derivatives:
        exp_negative_abs = np.exp(-np.abs(z))
        larger = 1 / (1 + exp_negative_abs)  # of the slope and its complement
        smaller = exp_negative_abs * larger
        return _make_smooth_derivatives(
            np.maximum(z, 0) + np.log1p(exp_negative_abs),
            np.where(z >= 0, larger, smaller),
            smaller * larger,
        )

    def evaluate_conjugate_in_domain(self, p: Array) -> Array:
        return xlogy(p, p) + xlog1py(1 - p, -p)

    def build_epigraph(self, x: Expression, builder: EpigraphBuilder) -> Expression:
        return cp.logistic(x)

    def build_conjugate_epigraph(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> Expression:
        return _build_x_log_x(p, q) + _build_x_log_x(scale_expression(1.0, q) - p, q)


class NegativeLog(_Primitive):
    """-log z, with conjugate -1 - log(-p)."""

    slope_range = ConjugateDomain(-np.inf, 0.0, upper_open=True)

    def evaluate_derivatives(self, z: Array) -> Derivatives:
        z = np.abs(z)  # -0.0 would flip the infinities
        return _make_smooth_derivatives(-np.log(z), -1 / z, 1 / z**2)

    def evaluate_conjugate_in_domain(self, p: Array) -> Array:
        return -1 - np.log(-p)

    def build_epigraph(self, x: Expression, builder: EpigraphBuilder) -> Expression:
        return -cp.log(x)

    def build_conjugate_epigraph(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> Expression:
        return -1 - cp.log(-p) if q is None else cp.rel_entr(q, -p) - q


class NegativeEntropy(_Primitive):
    """z log z, with conjugate exp(p - 1)."""

    def evaluate_derivatives(self, z: Array) -> Derivatives:
        return _make_smooth_derivatives(xlogy(z, z), 1 + np.log(z), 1 / np.abs(z))

    def evaluate_conjugate_in_domain(self, p: Array) -> Array:
        return np.exp(p - 1)

    def build_epigraph(self, x: Expression, builder: EpigraphBuilder) -> Expression:
        return -cp.entr(x)

    def build_conjugate_epigraph(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> Expression:
        if q is None:
            return cp.exp(p - 1)
        t = builder.create_variable("t", p.shape)
        builder.require(cp.ExpCone(p - q, q, t))
        return t


@dataclass(frozen=True, eq=False)
class Power(_Primitive):
    """z^u on z >= 0, negated for 0 < u < 1. The conjugate is a power u / (u - 1)."""

    u: float

    @property
    def _sign(self) -> float:
        return -1.0 if 0 < self.u < 1 else 1.0

    def evaluate_derivatives(self, z: Array) -> Derivatives:
        z, u = np.abs(z), self.u
        slope = self._sign * u * z ** (u - 1)
        at_zero = z == 0
        value = np.where(at_zero, 0.0 if u > 0 else np.inf, slope * z / u)
        curvature = np.where(at_zero, 0.0 if u > 2 else np.inf, (u - 1) * slope / z)
        return _make_smooth_derivatives(value, slope, curvature)

    def compute_conjugate_domain(self) -> ConjugateDomain:
        return (
            ConjugateDomain(*_REAL_LINE)
            if self.u > 1
            else ConjugateDomain(-np.inf, 0.0, upper_open=True)
        )

    def solve_prox(self, t: Array, p: RowData, inverse_step_size: RowData) -> ProxResult:
        u, target = self.u, p + inverse_step_size * t
        if u < 1:
            return super().solve_prox(t, p, inverse_step_size)
        # Solve u x^(u-1) + inverse_step_size x = target. In s = log x, the log of the left side
        # is convex and nearly linear, so Newton's method converges monotonically from above.
        log_power_coefficient, log_linear_coefficient = (
            np.log(u / target),
            np.log(inverse_step_size / target),
        )
        s = np.minimum(-log_power_coefficient / (u - 1), -log_linear_coefficient)
        for _ in range(_MAX_NEWTON_ITERATIONS):
            power_term, linear_term = (
                np.exp(log_power_coefficient + (u - 1) * s),
                np.exp(log_linear_coefficient + s),
            )
            step = (
                np.log(power_term + linear_term)
                * (power_term + linear_term)
                / ((u - 1) * power_term + linear_term)
            )
            s = s - step
            if not (np.abs(step) > _NEWTON_STEP_TOLERANCE).any():
                break
        x = np.where(target > 0, np.exp(np.minimum(s, _MAX_LOG)), 0.0)
        slope = np.where(target > 0, u * np.exp((u - 1) * s), target)
        return ProxResult(x, slope, np.where(x > 0, (u - 1) * slope / x, np.inf))

    def evaluate_conjugate_in_domain(self, p: Array) -> Array:
        u, signed_exponent = self.u, self._sign * self.u
        return self._sign * (u - 1) * np.abs(np.maximum(p / signed_exponent, 0)) ** (u / (u - 1))

    def absorb_factors(self, weight: RowData, a: RowData, b: RowData) -> ScalarFunction | None:
        magnitude = np.abs(a)
        if np.all(magnitude == 1) or np.any(np.abs(self.u * np.log(magnitude)) > _MAX_LOG_WEIGHT):
            return None
        return compose_affine(self, weight * magnitude**self.u, a / magnitude, b / magnitude)

    def build_epigraph(self, x: Expression, builder: EpigraphBuilder) -> Expression:
        return scale_expression(self._sign, build_power(x, self.u))

    def build_conjugate_epigraph(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> Expression:
        u = self.u
        base, exponent = scale_expression(1 / (self._sign * u), p), u / (u - 1)
        if u > 1 and not base.is_nonneg():
            base = cp.pos(base)
        if q is None:
            return scale_expression(self._sign * (u - 1), build_power(base, exponent))
        return scale_expression(
            self._sign * (u - 1),
            _build_power_perspective(builder.build_upper_bound(base), q, exponent, builder),
        )


def _build_power_perspective(
    x: Expression, q: Expression, exponent: float, builder: EpigraphBuilder
) -> Expression:
    """A bound on q (x / q)^exponent: from above where that is convex, else from below."""
    t = builder.create_variable("t", x.shape)
    if exponent > 1:
        builder.require(cp.PowCone3D(t, q, x, 1 / exponent))
    elif exponent > 0:
        builder.require(cp.PowCone3D(x, q, t, exponent))
    else:
        builder.require(cp.PowCone3D(t, x, q, 1 / (1 - exponent)))
    return t


class XExp(_Primitive):
    """z exp(z) on z >= 0. Its conjugate has no elementary form."""

    def evaluate_derivatives(self, z: Array) -> Derivatives:
        exp_z = np.exp(z)
        return _make_smooth_derivatives(z * exp_z, (z + 1) * exp_z, (z + 2) * exp_z)

    def build_epigraph(self, x: Expression, builder: EpigraphBuilder) -> Expression:
        argument = builder.create_variable("t", x.shape, nonneg=True)
        builder.require(argument == x)
        return cp.xexp(argument)

    def build_conjugate_epigraph(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> Expression:
        r = builder.create_variable("r", p.shape, nonneg=True)
        return (
            builder.build_square(
                cp.pos(add_expressions(p, cp.rel_entr(r, default_to_ones(q, p)), -r)), r
            )
            / 4
        )
