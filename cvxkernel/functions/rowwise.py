"""Row-wise functions: a scalar function of a reduction of each row of a matrix.

With s = (p - tilt) / a, the conjugate of g(h(a z + b)) + tilt'z is g*(tau) + (tau h)*(s) - b's,
where tau is the gauge of s.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy import Expression

from cvxkernel._arrays import (
    EPS,
    Array,
    Interval,
    RowData,
    RowMask,
    Rows,
    collapse_constant_array,
    make_consecutive_slices,
)
from cvxkernel.functions import calculus
from cvxkernel.functions.affine_composition import SeparableSum, make_line
from cvxkernel.functions.block_diagonal import BlockDiagonal, RankTwoBlocks
from cvxkernel.functions.epigraph import (
    EpigraphBuilder,
    add_expressions,
    broadcast_scalar,
    is_zero,
    scale_expression,
)
from cvxkernel.functions.reductions import Downdate, Inner, Reduction, SumLargest, divide_or_zero
from cvxkernel.functions.root_finding import find_root
from cvxkernel.functions.scalar import (
    BlockSeparableFunction,
    ConjugateDomain,
    Derivatives,
    ProxResult,
    ScalarFunction,
)

_ROUNDING_TOLERANCE = 4 * EPS  # per entry of a group, relative to its slopes and tilt


class _GraphPoint(NamedTuple):
    """tau and g'' at h(x), with the slope of h at x and the Jacobian of t - x for a fixed tau."""

    tau: Array
    curvature: Array
    slopes: Array
    jacobian: Downdate


@dataclass(frozen=True, eq=False)
class RowwiseFunction(BlockSeparableFunction):
    """g(h(a z + b)) + tilt'z for each row z of a matrix of the given `shape`, flattened by columns.

    The rows are called groups here, since each of their entries is a row of the standard form.
    `outer` is g, which is finite and nondecreasing, and `reduction` is h. `a` is not 0.
    """

    outer: ScalarFunction
    reduction: Reduction
    shape: tuple[int, int]
    a: float = 1.0
    b: RowData = 0.0
    tilt: RowData = 0.0

    @property
    def row_count(self) -> int:
        return self.shape[0] * self.shape[1]

    def _reshape(self, values: RowData) -> Array:
        """Per-entry data, with one column for each group."""
        values = np.asarray(values)
        values = values if values.size > 1 else np.broadcast_to(values, self.row_count)
        return values.reshape(self.shape[::-1])

    def sum_by_group(self, values: RowData) -> Array:
        return self._reshape(values).sum(axis=0)

    def _repeat(self, values: RowData) -> Array:
        """Per-group data, for each entry."""
        return np.tile(np.broadcast_to(values, self.shape[0]), self.shape[1])

    def _distribute(self, values: Array) -> Array:
        return self._repeat(values / self.shape[1])

    def _compute_argument(self, z: Array) -> Array:
        return self._reshape(self.a * z + self.b)

    def _compute_multipliers(self, tau: Array, slopes: Array) -> Array:
        return (self.a * tau * slopes).ravel() + self.tilt

    @cached_property
    def _tau_range(self) -> tuple[Array, Array]:
        lower, upper = self.outer.conjugate_domain[:2]
        return np.broadcast_to(lower, self.shape[0]), np.broadcast_to(upper, self.shape[0])

    @cached_property
    def _has_linear_outer(self) -> bool:
        return np.array_equal(*self._tau_range)

    def select_rows(self, rows: Rows) -> Self:
        raise NotImplementedError("a subset of the entries of a row-wise function")

    def compose_affine(self, weight: RowData, a: RowData, b: RowData) -> RowwiseFunction:
        weights = self._reshape(weight)
        if np.ndim(a) or a == 0 or (weights != weights[0]).any():
            raise NotImplementedError("factors that differ within a row of a row-wise function")
        outer = calculus.scale_function(collapse_constant_array(weights[0]), self.outer)
        scaled = replace(
            self,
            outer=outer,
            a=float(self.a * a),
            b=self.a * b + self.b,
            tilt=weight * a * self.tilt,
        )
        return scaled.add_line(0.0, weight * self.tilt * b)

    def add_line(self, slope: RowData, offset: RowData) -> RowwiseFunction:
        offsets, outer = collapse_constant_array(self.sum_by_group(offset)), self.outer
        if np.any(offsets):
            outer = calculus.add_functions(outer, make_line(0.0, offsets))
        return replace(self, outer=outer, tilt=self.tilt + slope)

    # The function.

    def compute_domain(self) -> Interval:
        return -np.inf, np.inf

    def list_kinks(self) -> list[RowData]:
        """Only the estimates of the argument's scale read these."""
        kinks = [x if np.ndim(x) == 0 else self._repeat(x) for x in self.outer.list_kinks()]
        return [collapse_constant_array((kink - self.b) / self.a) for kink in [0.0, *kinks]]

    def evaluate_in_domain(self, z: Array) -> Array:
        values = self.outer.evaluate_in_domain(self.reduction.evaluate(self._compute_argument(z)))
        return self._distribute(values + self.sum_by_group(self.tilt * z))

    def _differentiate(self, z: Array) -> tuple[Derivatives, Array]:
        x = self._compute_argument(z)
        slopes = self.reduction.solve_prox(x, np.zeros(self.shape[0]))[0]
        return self.outer.evaluate_derivatives(self.reduction.evaluate(x)), slopes

    @np.errstate(all="ignore")
    def evaluate_derivatives(self, z: Array) -> Derivatives:
        """One subgradient as both slopes, and no curvature."""
        outer, slopes = self._differentiate(z)
        p = self._compute_multipliers(outer.left, slopes)
        return Derivatives(self.evaluate_in_domain(z), p, p, np.zeros(p.size))

    @np.errstate(all="ignore")
    def compute_partial_derivatives(self, z: Array) -> tuple[Array, Array]:
        """The one-sided partial derivatives, which bound each entry of a subgradient."""
        x, zeros = self._compute_argument(z), np.zeros(self.shape[0])
        outer, candidates = self.outer.evaluate_derivatives(self.reduction.evaluate(x)), []
        for limit in (-np.inf, np.inf):
            slopes = np.empty(x.shape)
            for index in range(len(x)):  # the smallest step breaks any tie
                moved = x.copy()
                moved[index] = np.nextafter(x[index], limit)
                slopes[index] = self.reduction.solve_prox(moved, zeros)[0][index]
            tau = np.where(slopes * limit > 0, outer.right, outer.left)
            candidates.append(self._compute_multipliers(tau, slopes))
        return np.minimum(*candidates), np.maximum(*candidates)

    def compute_hessian(self, z: Array) -> tuple[Array, BlockDiagonal]:
        """The gradient and the Hessian, if g and h are smooth."""
        outer, slopes = self._differentiate(z)
        return self._compute_multipliers(outer.right, slopes), self._make_matrix(
            outer.right, self.reduction.build_tangent_metric(slopes), outer.curvature, slopes
        )

    def _make_matrix(
        self, weight: RowData, matrix: Downdate, vector_weight: RowData, vector: Array
    ) -> BlockDiagonal:
        """a^2 (weight * matrix + vector_weight * vector vector')."""
        added, subtracted = np.sqrt(vector_weight) * vector, np.sqrt(weight) * matrix.vector
        blocks = RankTwoBlocks(0, self.a * added, self.a * subtracted)
        return BlockDiagonal((self.a**2 * weight * matrix.diagonal).ravel(), (blocks,))

    # The prox.

    def _find_graph_point(self, t: Array, inverse_step: Array) -> _GraphPoint:
        """The prox of g(h(.)) at t: the tau that is a slope of g at the prox of tau h."""
        reduction = self.reduction
        if self._has_linear_outer:
            tau = self._tau_range[0]
            return _GraphPoint(tau, 0 * tau, *reduction.solve_prox(t, tau / inverse_step))
        # The prox of g measures from a kink, so it has the rounding error of that kink's position.
        kinks = [np.abs(x) + np.zeros(t.shape[1]) for x in self.outer.list_kinks()]
        offsets = np.nan_to_num(np.min(kinks, axis=0), posinf=0.0) if kinks else 0.0
        magnitudes = (np.abs(t).sum(axis=0) + offsets) * _ROUNDING_TOLERANCE
        solved: list[_GraphPoint] = []

        def solve_groups(r: Array, groups: Array) -> tuple[Array, _GraphPoint]:
            """r = u + tau / inverse_step parametrises the graph of g's subdifferential."""
            outer = self.outer if groups.size == t.shape[1] else self.outer.select_rows(groups)
            u, tau, curvature = outer.compute_prox(r, 0.0, inverse_step[groups])
            prox = reduction.solve_prox(t[:, groups], tau / inverse_step[groups])
            return u, _GraphPoint(tau, curvature, *prox)

        def compute_residual(r: Array, groups: Array) -> tuple[Array, Array, Array, Array]:
            u, point = solve_groups(r, groups)
            tau, curvature, slopes, jacobian = point
            solved.append(point)
            residual = u - reduction.evaluate(t[:, groups] - tau / inverse_step[groups] * slopes)
            u_rate = 1 / (1 + curvature / inverse_step[groups])
            h_rate = (slopes * (slopes - jacobian.multiply(slopes))).sum(axis=0)
            rounding = magnitudes[groups] + _ROUNDING_TOLERANCE * np.abs(u)
            return residual, residual, u_rate + (1 - u_rate) * h_rate, rounding

        infinity = np.full(t.shape[1], np.inf)
        root = find_root(compute_residual, reduction.evaluate(t), -infinity, infinity)
        if len(solved) == 1:  # the start is exact for the Euclidean norm
            return solved[0]
        return solve_groups(root, np.arange(root.size))[1]

    def _solve_shifted_prox(
        self, t: Array, p: RowData, inverse_step_size: RowData
    ) -> tuple[_GraphPoint, Array]:
        inverse_step = self._reshape(inverse_step_size)[0] / self.a**2
        shift = self._reshape((p - self.tilt) / self.a) / inverse_step
        return self._find_graph_point(self._compute_argument(t) + shift, inverse_step), inverse_step

    def solve_prox(self, t: Array, p: RowData, inverse_step_size: RowData) -> ProxResult:
        """The step size is positive and the same within a group. The curvature only marks kinks."""
        point, _ = self._solve_shifted_prox(t, p, inverse_step_size)
        slope = self._compute_multipliers(point.tau, point.slopes)
        at_kink = np.isinf(point.curvature) | (point.jacobian.diagonal == 1).any(axis=0)
        curvature = self._repeat(np.where(at_kink, np.inf, 0.0))
        return ProxResult(t + (p - slope) / inverse_step_size, slope, curvature)

    @np.errstate(all="ignore")
    def differentiate_envelope(
        self, t: Array, p: Array, inverse_step_size: float
    ) -> tuple[Array, BlockDiagonal]:
        """The slope of `solve_prox`, and its Jacobian with respect to t."""
        (tau, curvature, slopes, jacobian), inverse_step = self._solve_shifted_prox(
            t, p, inverse_step_size
        )
        normal = slopes - jacobian.multiply(slopes)  # x moves against it when tau increases
        compliance = 1 / curvature + np.maximum((slopes * normal).sum(axis=0), 0.0) / inverse_step
        return self._compute_multipliers(tau, slopes), self._make_matrix(
            inverse_step, jacobian, divide_or_zero(1.0, compliance), normal
        )

    # The conjugate.

    def compute_conjugate_domain(self) -> ConjugateDomain:
        """The smallest box around the domain."""
        (min_tau, max_tau), reduction = self._tau_range, self.reduction
        upper = self._repeat(max_tau)
        is_open = reduction.is_smooth & ((min_tau > 0) | self.outer.conjugate_domain.lower_open)
        is_upper_open = self.outer.conjugate_domain.upper_open & (reduction.slope_sum is None)
        is_signed = reduction.inner is Inner.ABS
        box = ConjugateDomain(
            -upper if is_signed else 0.0,
            upper,
            self._repeat(is_upper_open if is_signed else is_open),
            self._repeat(is_upper_open),
        )
        return _transform_box(box, self.a, self.tilt)

    @cached_property
    def sum_range(self) -> ConjugateDomain | None:
        """The range of the sum of each group's multipliers, if the reduction ties it to tau."""
        if (slope_sum := self.reduction.slope_sum) is None:
            return None
        ends = (np.broadcast_to(end, self.shape[0]) for end in self.outer.conjugate_domain)
        offset = self.sum_by_group(self.tilt)
        lower, upper, lower_open, upper_open = _transform_box(
            ConjugateDomain(*ends), self.a * slope_sum, offset
        )
        # Class probabilities sum to 1 only to rounding, which must not make the loss unbounded.
        rounding = _ROUNDING_TOLERANCE * np.abs(self._reshape(self.tilt)).sum(axis=0)
        lower, upper = (np.where(np.abs(end) <= rounding, 0.0, end) for end in (lower, upper))
        return ConjugateDomain(lower, upper, lower_open, upper_open)

    def maximize_over_conjugate_domain(self, direction: Array) -> Array:
        """The p with the largest p'direction, which is the slope at infinity; it may be inf."""
        x, (min_tau, max_tau) = self._reshape(self.a * direction), self._tau_range
        reduction = SumLargest(1) if self.reduction.is_smooth else self.reduction
        slopes = reduction.solve_prox(x, np.zeros(self.shape[0]))[0]
        tau = np.where(reduction.evaluate(x) > 0, max_tau, min_tau)
        return self._compute_multipliers(tau, slopes)

    def _decompose(self, p: RowData) -> tuple[Array, Array, RowMask]:
        """tau in dom g* and slopes in C near p, and the groups in which p is that to rounding."""
        s, tilt = self._reshape((p - self.tilt) / self.a), self._reshape(self.tilt)
        tau = np.clip(self.reduction.compute_gauge(s), *self._tau_range)
        slopes = self.reduction.project_slopes(divide_or_zero(s, tau))
        rounding = len(s) * _ROUNDING_TOLERANCE * (tau + np.abs(tilt).max(axis=0) / abs(self.a))
        return tau, slopes, (np.abs(tau * slopes - s) <= rounding).all(axis=0)

    @np.errstate(all="ignore")
    def project_onto_conjugate_domain(self, p: RowData) -> Array:
        """A near point of the domain. It is the nearest only for some reductions."""
        tau, slopes, is_inside = self._decompose(p)
        p = np.where(self._repeat(is_inside), p, self._compute_multipliers(tau, slopes))
        p = np.clip(p, *self.conjugate_domain[:2]).reshape(slopes.shape)
        if self.sum_range is not None:
            # The sums must hold relative to p, which may be far smaller than the tilt.
            sums = p.sum(axis=0)
            excess = sums - np.clip(sums, *self.sum_range[:2])
            p[slopes.argmax(axis=0), np.arange(tau.size)] -= excess
        return p.ravel()

    def _evaluate_conjugate(self, tau: Array, slopes: Array) -> Array:
        inner = self.reduction.evaluate_conjugate(slopes)
        inner = inner - (self._reshape(self.b) * slopes).sum(axis=0)
        return self.outer.evaluate_conjugate_in_domain(tau) + tau * inner

    def evaluate_conjugate_in_domain(self, p: Array) -> Array:
        return self._distribute(self._evaluate_conjugate(*self._decompose(p)[:2]))

    @np.errstate(all="ignore")
    def evaluate_conjugate(self, p: Array) -> Array:
        tau, slopes, is_inside = self._decompose(p)
        return self._distribute(np.where(is_inside, self._evaluate_conjugate(tau, slopes), np.inf))

    def evaluate_fenchel_young(self, z: Array, p: Array) -> tuple[Array, Array]:
        """The gap of g at (h(x), tau), plus tau times the gap of h at (x, slopes)."""
        x, (tau, slopes, _) = self._compute_argument(z), self._decompose(p)
        value, conjugate = self.reduction.evaluate(x), self.reduction.evaluate_conjugate(slopes)
        gap, magnitude = self.outer.evaluate_fenchel_young(value, tau)
        gap = gap + tau * (value + conjugate - (slopes * x).sum(axis=0))
        magnitude = magnitude + tau * (np.abs(value) - conjugate + np.abs(slopes * x).sum(axis=0))
        return self._distribute(gap), self._distribute(magnitude)

    @np.errstate(all="ignore")
    def build_interior_metric(self, p: Array) -> BlockDiagonal:
        """A metric for steps from p that vanishes towards the boundary of the domain."""
        (tau, slopes, _), (min_tau, max_tau) = self._decompose(p), self._tau_range
        slack = np.minimum(tau - min_tau, max_tau - tau)
        tangent = self.reduction.build_tangent_metric(slopes)
        return self._make_matrix(tau / abs(self.a), tangent, slack / abs(self.a), slopes)

    # The cvxpy forms. Each is the total over the groups, with the shape (1,).

    def _sum_groups(self, values: Expression) -> Expression:
        return values if is_zero(values) else cp.sum(broadcast_scalar(values, self.shape[:1]))

    def build_epigraph(self, x: Expression, builder: EpigraphBuilder) -> Expression:
        argument = add_expressions(scale_expression(self.a, x), scale_expression(self.b, None))
        value = self.reduction.build_expression(cp.reshape(argument, self.shape, "F"))
        cost = self.outer.build_epigraph(builder.build_upper_bound(value), builder)
        total = self._sum_groups(cost) + cp.sum(scale_expression(self.tilt, x))
        return cp.reshape(total, (1,), "F")

    def build_conjugate_epigraph(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> Expression:
        if q is not None:
            raise NotImplementedError("the perspective of a row-wise function's conjugate")
        group_costs, entry_costs = self.build_conjugate_costs(p, builder)
        total = add_expressions(self._sum_groups(group_costs), *map(cp.sum, entry_costs))
        return cp.reshape(total, (1,), "F")

    def build_conjugate_costs(
        self, p: Expression, builder: EpigraphBuilder
    ) -> tuple[Expression, list[Expression]]:
        """The conjugate's addend for each group, and its addends for each entry."""
        s = scale_expression(1 / self.a, add_expressions(p, scale_expression(-self.tilt, None)))
        if self._has_linear_outer:
            slope = self._tau_range[0]
            tau = cp.Constant(collapse_constant_array(slope))
            group_costs = scale_expression(self.outer.evaluate_conjugate(slope), None)
        else:
            tau = builder.create_variable("tau", self.shape[:1])
            group_costs = self.outer.build_conjugate_epigraph(tau, None, builder)
        inner = self.reduction.build_conjugate(cp.reshape(s, self.shape, "F"), tau, builder)
        return group_costs, [x for x in (inner, scale_expression(-self.b, s)) if not is_zero(x)]


def _transform_box(box: ConjugateDomain, factor: float, offset: RowData) -> ConjugateDomain:
    lower, upper = factor * box.lower + offset, factor * box.upper + offset
    if factor > 0:
        return box._replace(lower=lower, upper=upper)
    return ConjugateDomain(upper, lower, box.upper_open, box.lower_open)


def list_parts(function: ScalarFunction, size: int) -> list[tuple[ScalarFunction, slice]]:
    """The terms of a function that has row-wise ones, each with its entries."""
    if function.is_separable or not isinstance(function, SeparableSum):
        return [(function, slice(0, size))]
    spans = make_consecutive_slices(np.bincount(function.part_indices).tolist())
    return [
        (part, slice(span.start + inner.start, span.start + inner.stop))
        for term, span in zip(function.parts, spans, strict=True)
        for part, inner in list_parts(term, span.stop - span.start)
    ]


def collect_sum_ranges(function: ScalarFunction, size: int) -> tuple[sp.csr_array, ConjugateDomain]:
    """E, which sums p over each group that has a `sum_range`, and the ranges of E p."""
    matrices = [sp.csr_array((0, size))]
    ranges = [ConjugateDomain(*np.zeros((2, 0)), *np.zeros((2, 0), dtype=bool))]
    for part, entries in list_parts(function, size):
        if isinstance(part, RowwiseFunction) and part.sum_range is not None:
            indices = np.arange(part.row_count)
            coordinates = indices % part.shape[0], entries.start + indices
            matrices.append(
                sp.csr_array((np.ones(indices.size), coordinates), shape=(part.shape[0], size))
            )
            ranges.append(part.sum_range)
    ends = (np.concatenate(field) for field in zip(*ranges, strict=True))
    return sp.vstack(matrices, format="csr"), ConjugateDomain(*ends)
