"""Increasing convex functions of one or two convex functions, and the rule for their conjugate:

(k(f, g))*(p) = min  k*(q1, q2) + (q1 f)*(p1) + (q2 g)*(p2)   over q >= 0 and p1 + p2 = p.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy import Expression
from scipy.special import expit

from cvxkernel._arrays import (
    Array,
    Interval,
    RowData,
    RowMask,
    collapse_constant_array,
    compute_max_abs,
)
from cvxkernel.functions import plq_algebra
from cvxkernel.functions.affine_composition import (
    AffineComposition,
    compose_affine,
    get_line_coefficients,
)
from cvxkernel.functions.epigraph import (
    EpigraphBuilder,
    add_expressions,
    broadcast_scalar,
    default_to_ones,
    scale_expression,
)
from cvxkernel.functions.plq import PLQ, convert_to_plq
from cvxkernel.functions.scalar import (
    ConjugateDomain,
    Derivatives,
    ProxResult,
    ScalarFunction,
    multiply_extended,
)

_TIE_TOLERANCE = 4e-16  # two values that differ by this relative rounding error are equal


def find_sublevel_interval(function: ScalarFunction, level: RowData) -> Interval:
    """The ends of {function <= level}: exact for a `PLQ`, and to rounding otherwise."""
    plq = convert_to_plq(function)
    lower, upper = (
        plq_algebra.find_sublevel_interval(plq, level)
        if plq
        else function.find_sublevel_interval(level)
    )
    return collapse_constant_array(lower), collapse_constant_array(upper)


def _compute_max_slope(function: ScalarFunction) -> float:
    return (
        compute_max_abs(np.append(function.conjugate_domain.lower, function.conjugate_domain.upper))
        or 1.0
    )


@dataclass(frozen=True, eq=False)
class Composition(ScalarFunction):
    """outer(inner(z)), where outer increases on the range of inner."""

    outer: ScalarFunction
    inner: ScalarFunction

    def evaluate_derivatives(self, z: Array) -> Derivatives:
        g = self.inner.evaluate_derivatives(z)
        k = self.outer.evaluate_derivatives(self.outer.project_onto_domain(g.value))
        left = multiply_extended(np.where(g.left <= 0, k.right, k.left), g.left)
        right = left
        if g.left is not g.right or k.left is not k.right:
            right = multiply_extended(np.where(g.right >= 0, k.right, k.left), g.right)
        curvature = multiply_extended(k.curvature, g.right**2) + multiply_extended(
            k.left, g.curvature
        )
        return Derivatives(k.value, left, right, curvature)

    def solve_prox(self, t: Array, p: RowData, inverse_step_size: RowData) -> ProxResult:
        inner = self.inner
        if not (isinstance(inner, PLQ) and inner.is_linear):
            return super().solve_prox(t, p, inverse_step_size)
        # Between two breakpoints inner is a line, so outer's own prox applies.
        lower, upper, at_kink = self.bracket_prox(t, p, inverse_step_size)
        start = np.where(lower > -np.inf, lower, np.minimum(upper, 0.0))
        value, a, _ = inner.evaluate_piece(start, [x <= lower for x in inner.x])
        at_breakpoint, is_flat = lower >= upper, a == 0
        a = np.where(is_flat | at_breakpoint, 1.0, a)
        outer_prox = AffineComposition(self.outer, 1.0, a, value - a * start).solve_prox(
            t, p, inverse_step_size
        )
        flat_step = np.where(p == 0, 0.0, p / inverse_step_size)
        x = np.where(
            at_breakpoint,
            lower,
            np.clip(np.where(is_flat, t + flat_step, outer_prox.x), lower, upper),
        )
        slope = np.where(
            at_breakpoint, p + inverse_step_size * (t - x), np.where(is_flat, 0.0, outer_prox.slope)
        )
        return ProxResult(
            x,
            slope,
            np.where(at_kink, np.inf, np.where(is_flat | at_breakpoint, 0.0, outer_prox.curvature)),
        )

    def compute_domain(self) -> Interval:
        max_level = self.outer.domain[1]
        if np.all(np.isinf(max_level)):
            return self.inner.domain
        return find_sublevel_interval(self.inner, max_level)

    def compute_conjugate_domain(self) -> ConjugateDomain:
        k, g = self.outer.conjugate_domain, self.inner.conjugate_domain
        min_outer_slope = np.maximum(k.lower, 0.0)
        is_strictly_increasing = (min_outer_slope > 0) | k.lower_open

        def compute_end(
            slope: RowData, is_open: RowMask, side: float, limit: RowData
        ) -> tuple[Array, Array]:
            is_rising = side * slope > 0
            outer_slope = np.where(is_rising, k.upper, min_outer_slope)
            result = np.where(
                np.isfinite(limit), side * np.inf, multiply_extended(outer_slope, slope)
            )
            is_open_if_falling = (
                np.where(slope == 0, is_open, is_open | k.lower_open) & is_strictly_increasing
            )
            return result, np.where(is_rising, is_open | k.upper_open, is_open_if_falling)

        lower = compute_end(g.lower, g.lower_open, -1.0, self.domain[0])
        upper = compute_end(g.upper, g.upper_open, 1.0, self.domain[1])
        return ConjugateDomain(
            collapse_constant_array(lower[0]), collapse_constant_array(upper[0]), lower[1], upper[1]
        )

    def list_kinks(self) -> list[RowData]:
        crossings = [
            end
            for level in self.outer.list_kinks()
            for end in find_sublevel_interval(self.inner, level)
        ]
        return [*self.inner.list_kinks(), *crossings]

    def absorb_factors(self, weight: RowData, a: RowData, b: RowData) -> ScalarFunction:
        inner = compose_affine(self.inner, 1.0, a, b)
        max_slope = _compute_max_slope(inner)
        return Composition(
            compose_affine(self.outer, weight, max_slope), compose_affine(inner, 1 / max_slope)
        )

    def build_epigraph(self, x: Expression, builder: EpigraphBuilder) -> Expression:
        return self.outer.build_epigraph(
            builder.build_upper_bound(
                broadcast_scalar(self.inner.build_epigraph(x, builder), x.shape)
            ),
            builder,
        )

    def build_conjugate_epigraph(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> Expression:
        # With inner's largest slope scaled to 1, the printed bound is |P| <= q.
        max_slope = _compute_max_slope(self.inner)
        multiplier = builder.create_variable("q", p.shape, nonneg=True)
        return add_expressions(
            self.outer.build_conjugate_epigraph(
                scale_expression(1 / max_slope, multiplier), q, builder
            ),
            compose_affine(self.inner, 1 / max_slope).build_conjugate_epigraph(
                p, multiplier, builder
            ),
        )


@dataclass(frozen=True, eq=False)
class BinaryComposition(ScalarFunction):
    """k(f(z), g(z)) for a convex k that increases in both."""

    f: ScalarFunction
    g: ScalarFunction

    @abstractmethod
    def combine_expressions(self, f: Expression, g: Expression) -> Expression:
        """k in cvxpy."""

    @abstractmethod
    def build_outer_conjugate(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> tuple[Expression, Expression, Expression]:
        """q1, q2 and (q k)*(q1, q2)."""

    def compute_domain(self) -> Interval:
        f, g = self.f.domain, self.g.domain
        return np.maximum(f[0], g[0]), np.minimum(f[1], g[1])

    def list_kinks(self) -> list[RowData]:
        return self.f.list_kinks() + self.g.list_kinks()

    def build_epigraph(self, x: Expression, builder: EpigraphBuilder) -> Expression:
        return self.combine_expressions(
            *(broadcast_scalar(h.build_epigraph(x, builder), x.shape) for h in (self.f, self.g))
        )

    def build_conjugate_epigraph(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> Expression:
        q_f, q_g, cost = self.build_outer_conjugate(p, q, builder)
        if (line := get_line_coefficients(self.g)) is not None:
            p_g, g_cost = scale_expression(line[0], q_g), scale_expression(-line[1], q_g)
        else:
            p_g = builder.create_variable("s", p.shape)
            g_cost = self.g.build_conjugate_epigraph(p_g, q_g, builder)
        return add_expressions(
            cost,
            self.f.build_conjugate_epigraph(
                add_expressions(p, scale_expression(-1, p_g)), q_f, builder
            ),
            g_cost,
        )


class Sum(BinaryComposition):
    """f + g, whose conjugate is the infimal convolution of theirs."""

    def evaluate_derivatives(self, z: Array) -> Derivatives:
        return Derivatives(
            *(
                a + b
                for a, b in zip(
                    self.f.evaluate_derivatives(z), self.g.evaluate_derivatives(z), strict=True
                )
            )
        )

    def compute_conjugate_domain(self) -> ConjugateDomain:
        f, g = self.f.conjugate_domain, self.g.conjugate_domain
        lower_open, upper_open = f.lower_open | g.lower_open, f.upper_open | g.upper_open
        return ConjugateDomain(f.lower + g.lower, f.upper + g.upper, lower_open, upper_open)

    def absorb_factors(self, weight: RowData, a: RowData, b: RowData) -> ScalarFunction:
        return Sum(compose_affine(self.f, weight, a, b), compose_affine(self.g, weight, a, b))

    def combine_expressions(self, f: Expression, g: Expression) -> Expression:
        return f + g

    def build_outer_conjugate(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> tuple[Expression, Expression, Expression]:
        return q, q, cp.Constant(0.0)


class Maximum(BinaryComposition):
    """max(f, g)."""

    @property
    def has_unlisted_kinks(self) -> bool:
        return type(self) is Maximum or super().has_unlisted_kinks

    def evaluate_derivatives(self, z: Array) -> Derivatives:
        f, g = self.f.evaluate_derivatives(z), self.g.evaluate_derivatives(z)
        value = np.maximum(f.value, g.value)
        is_tie = np.abs(f.value - g.value) <= _TIE_TOLERANCE * (
            np.abs(value) + np.abs(z * (f.left - g.left))
        )
        is_tie &= np.isfinite(f.left - g.left) & np.isfinite(value)
        is_f_larger = f.value > g.value
        return Derivatives(
            value,
            np.where(is_tie, np.minimum(f.left, g.left), np.where(is_f_larger, f.left, g.left)),
            np.where(is_tie, np.maximum(f.right, g.right), np.where(is_f_larger, f.right, g.right)),
            np.where(is_f_larger, f.curvature, g.curvature),
        )

    def compute_conjugate_domain(self) -> ConjugateDomain:
        f, g = self.f.conjugate_domain, self.g.conjugate_domain

        def is_open(difference: RowData, f_open: RowMask, g_open: RowMask) -> Any:
            return np.where(
                difference > 0, f_open, np.where(difference < 0, g_open, f_open & g_open)
            )

        return ConjugateDomain(
            np.minimum(f.lower, g.lower),
            np.maximum(f.upper, g.upper),
            is_open(g.lower - f.lower, f.lower_open, g.lower_open),
            is_open(f.upper - g.upper, f.upper_open, g.upper_open),
        )

    def combine_expressions(self, f: Expression, g: Expression) -> Expression:
        return cp.maximum(f, g)

    def build_outer_conjugate(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> tuple[Expression, Expression, Expression]:
        q_f = builder.create_variable("q", p.shape, nonneg=True)
        builder.require(q_f <= scale_expression(1.0, q))
        return q_f, scale_expression(1.0, q) - q_f, cp.Constant(0.0)


class LogSumExp(Maximum):
    """log(exp(f) + exp(g)), a soft maximum."""

    def evaluate_derivatives(self, z: Array) -> Derivatives:
        f, g = self.f.evaluate_derivatives(z), self.g.evaluate_derivatives(z)
        a, b = expit(f.value - g.value), expit(g.value - f.value)
        left, right, curvature = (
            multiply_extended(a, u) + multiply_extended(b, v)
            for u, v in zip(f[1:], g[1:], strict=True)
        )
        cross_curvature = multiply_extended(a * b, (f.right - g.right) ** 2)
        return Derivatives(np.logaddexp(f.value, g.value), left, right, curvature + cross_curvature)

    def compute_conjugate_domain(self) -> ConjugateDomain:
        f, g, maximum_domain = (
            self.f.conjugate_domain,
            self.g.conjugate_domain,
            super().compute_conjugate_domain(),
        )
        return maximum_domain._replace(
            lower_open=maximum_domain.lower_open | (f.lower != g.lower),
            upper_open=maximum_domain.upper_open | (f.upper != g.upper),
        )

    def combine_expressions(self, f: Expression, g: Expression) -> Expression:
        return cp.log_sum_exp(cp.vstack([f, g]), axis=0)

    def build_outer_conjugate(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> tuple[Expression, Expression, Expression]:
        a, b, _ = super().build_outer_conjugate(p, q, builder)
        return a, b, cp.rel_entr(a, default_to_ones(q, p)) + cp.rel_entr(b, default_to_ones(q, p))


class Hypotenuse(BinaryComposition):
    """sqrt(f^2 + g^2) for nonnegative f and g."""

    def evaluate_derivatives(self, z: Array) -> Derivatives:
        f, g = self.f.evaluate_derivatives(z), self.g.evaluate_derivatives(z)
        value = np.hypot(f.value, g.value)
        a, b = f.value / value, g.value / value
        left = np.where(value > 0, a * f.left + b * g.left, -np.hypot(f.left, g.left))
        right = np.where(value > 0, a * f.right + b * g.right, np.hypot(f.right, g.right))
        curvature = a * f.curvature + b * g.curvature + (b * f.right - a * g.right) ** 2 / value
        return Derivatives(value, left, right, np.where(value > 0, curvature, 0.0))

    def compute_conjugate_domain(self) -> ConjugateDomain:
        f, g = self.f.conjugate_domain, self.g.conjugate_domain
        return ConjugateDomain(-np.hypot(f.lower, g.lower), np.hypot(f.upper, g.upper))

    def combine_expressions(self, f: Expression, g: Expression) -> Expression:
        return cp.norm(cp.pos(cp.vstack([f, g])), 2, axis=0)

    def build_outer_conjugate(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> tuple[Expression, Expression, Expression]:
        a, b = (builder.create_variable("q", p.shape, nonneg=True) for _ in range(2))
        builder.require(cp.SOC(default_to_ones(q, p), cp.vstack([a, b]), axis=0))
        return a, b, cp.Constant(0.0)
