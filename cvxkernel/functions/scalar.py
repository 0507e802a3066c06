"""Closed convex functions of one real variable, one per row, evaluated together."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any, NamedTuple, Self, cast

import numpy as np
from cvxpy import Expression

from cvxkernel._arrays import EPS, Array, Interval, RowData, RowMask, Rows
from cvxkernel._threads import make_slices, map_in_threads
from cvxkernel.functions.epigraph import EpigraphBuilder
from cvxkernel.functions.root_finding import HUGE, find_root
from cvxkernel.functions.scale import ArgumentScaleMixin

_CHUNK_ROW_COUNT = 2**15  # the temporaries of this many rows fit in the CPU cache
_OUTLIER_DISTANCE = 2.0  # in units of `inlier_range`; 5 standard deviations for normal targets
_UNBOUNDED_THRESHOLD = 1e-30 * HUGE  # a maximiser beyond this stands for one at infinity
_CONTRACTION_FACTOR = 1e-100  # gives a second point that is still beyond the scale of any data
_LIMIT_TOLERANCE = 1e-12  # the values at both points agree this well if the supremum is finite
_SLOPE_PROBE_STEP = 0.4  # in units of the argument's scale: past nearby kinks, within the data


class Derivatives(NamedTuple):
    """f(z), its one-sided slopes, and f'' on one side."""

    value: Array
    left: Array
    right: Array
    curvature: Array


class ConjugateDomain(NamedTuple):
    """The range of f's slopes, which is the domain of f*. An open end is not attained."""

    lower: RowData
    upper: RowData
    lower_open: RowMask = False
    upper_open: RowMask = False


class ProxResult(NamedTuple):
    """A point (x, slope) on the graph of the subdifferential, and f'' there: inf at a kink."""

    x: Array
    slope: Array
    curvature: Array


def _run_in_chunks[Method: Callable[..., Any]](method: Method) -> Method:
    """Run a row-wise method on chunks that stay in cache."""
    run_chunk = np.errstate(all="ignore")(method)  # infinite values are valid results

    @wraps(method)
    def run_chunks(self: ScalarFunction, first: Array, *others: Any) -> Any:
        if first.size <= 2 * _CHUNK_ROW_COUNT or not self.is_separable:
            return run_chunk(self, first, *others)
        parts = map_in_threads(
            lambda rows: run_chunk(
                self.select_rows(rows), *(select_rows(a, rows) for a in (first, *others))
            ),
            make_slices(first.size, _CHUNK_ROW_COUNT),
        )
        if isinstance(parts[0], tuple):
            return type(parts[0])(*(np.concatenate(field) for field in zip(*parts, strict=True)))
        return np.concatenate(parts)

    return cast(Method, run_chunks)


def select_rows(data: Any, rows: Rows) -> Any:
    """The given rows of per-row data. Data that all rows share passes through."""
    if isinstance(data, ScalarFunction):
        return data.select_rows(rows)
    if isinstance(data, np.ndarray) and data.ndim and data.shape[-1] > 1:
        return data[..., rows]
    return data


def multiply_extended(a: RowData, b: RowData) -> Any:
    """a * b with 0 * inf = 0."""
    result = a * b
    undefined = np.isnan(result)
    return np.where(undefined, 0.0, result) if undefined.any() else result


@dataclasses.dataclass
class _RootCache:
    """Results that may need root finding. `select_rows` passes them on to a subset of the rows."""

    domain: Interval | None = None
    breakpoints: list[RowData] | None = None


class ScalarFunction(ArgumentScaleMixin):
    """f_i for each row i. A subclass is a frozen dataclass whose fields are shared or per row.

    A subclass implements the five abstract methods. The prox and the conjugate follow by root
    finding, unless it overrides `solve_prox` or `evaluate_conjugate_in_domain` with a closed form.
    Those two, `evaluate_in_domain`, `evaluate_derivatives` and `evaluate_fenchel_young` require
    points in the domain. The methods marked `_run_in_chunks` accept any vector.
    """

    @abstractmethod
    def evaluate_derivatives(self, z: Array) -> Derivatives: ...

    @abstractmethod
    def compute_domain(self) -> Interval: ...

    @abstractmethod
    def compute_conjugate_domain(self) -> ConjugateDomain: ...

    @abstractmethod
    def build_epigraph(self, x: Expression, builder: EpigraphBuilder) -> Expression:
        """f(x) for an affine x, whose auxiliary constraints are added to `builder`."""

    @abstractmethod
    def build_conjugate_epigraph(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> Expression:
        """(q f)*(p) = q f*(p / q) for affine p and q >= 0. None stands for q = 1."""

    @property
    def is_coupled(self) -> RowMask:
        """The rows that belong to a `BlockSeparableFunction`."""
        return False

    @cached_property
    def is_separable(self) -> bool:
        return not np.any(self.is_coupled)

    def list_kinks(self) -> list[RowData]:
        """Points at which f is known not to be smooth. The list need not be complete."""
        return []

    def absorb_factors(self, weight: RowData, a: RowData, b: RowData) -> ScalarFunction | None:
        """weight * f(a z + b) rewritten so that the coefficients of its cones are near 1.

        None if that would not improve their scaling.
        """
        return None

    @cached_property
    @np.errstate(all="ignore")
    def domain(self) -> Interval:
        """The ends of the closure of dom f. They cross where it is empty."""
        self._root_cache.domain = self._root_cache.domain or self.compute_domain()
        return self._root_cache.domain

    @cached_property
    def _root_cache(self) -> _RootCache:
        return _RootCache()

    @cached_property
    def is_finite(self) -> bool:
        """Whether the domain of every row is the whole line."""
        lower, upper = self.domain
        return bool(np.all(lower == -np.inf) and np.all(upper == np.inf))

    @cached_property
    @np.errstate(all="ignore")
    def conjugate_domain(self) -> ConjugateDomain:
        return self.compute_conjugate_domain()

    @cached_property
    def has_open_conjugate_domain(self) -> bool:
        """Whether a finite end of the conjugate's domain is open."""
        lower, upper, lower_open, upper_open = self.conjugate_domain
        return bool(np.any(lower_open & np.isfinite(lower) | upper_open & np.isfinite(upper)))

    @cached_property
    @np.errstate(all="ignore")
    def breakpoints(self) -> list[RowData]:
        """The ends of the domain and the kinks, each once."""
        if self._root_cache.breakpoints is None:
            points = [*self.domain, *self.list_kinks()]
            shared_points = {float(x) for x in points if np.ndim(x) == 0}
            self._root_cache.breakpoints = [*shared_points, *filter(np.ndim, points)]
        return self._root_cache.breakpoints

    @cached_property
    @np.errstate(all="ignore")
    def row_count(self) -> int:
        """The number of rows, or 1 if one function serves them all."""
        return self.evaluate_in_domain(np.atleast_1d(self.project_onto_domain(0.0))).size

    @cached_property
    def infimum(self) -> Array:
        """inf f, which may be -inf."""
        return -self.evaluate_conjugate(np.zeros(self.row_count))

    @property
    def has_unlisted_kinks(self) -> bool:
        """Whether `list_kinks` may be incomplete."""
        operands = (x for x in self._get_fields().values() if isinstance(x, ScalarFunction))
        return any(operand.has_unlisted_kinks for operand in operands)

    def _get_fields(self) -> dict[str, Any]:
        fields = dataclasses.fields(cast(Any, self))
        return {field.name: getattr(self, field.name) for field in fields}

    def select_rows(self, rows: Rows) -> Self:
        """The functions of the given rows."""
        fields = self._get_fields()
        selected = {name: select_rows(value, rows) for name, value in fields.items()}
        if all(selected[name] is fields[name] for name in fields):
            return self
        subset = type(self)(**selected)
        if domain := self._root_cache.domain:
            subset._root_cache.domain = select_rows(domain[0], rows), select_rows(domain[1], rows)
        if breakpoints := self._root_cache.breakpoints:
            subset._root_cache.breakpoints = [select_rows(points, rows) for points in breakpoints]
        return subset

    def project_onto_domain(self, z: RowData) -> Any:
        """The nearest point of the domain."""
        return z if self.is_finite else _clip_to_interval(z, *self.domain)

    def project_onto_conjugate_domain(self, p: RowData) -> Any:
        """The nearest point of the conjugate's domain."""
        return _clip_to_interval(p, self.conjugate_domain.lower, self.conjugate_domain.upper)

    @cached_property
    @np.errstate(all="ignore")
    def breakpoint_slopes(self) -> list[tuple[Array, Array, Array]]:
        """Each finite breakpoint, with the slopes on its two sides."""
        finite = [
            np.where(np.isfinite(x), x, 0.0) for x in self.breakpoints if np.isfinite(x).any()
        ]
        points = [np.atleast_1d(self.project_onto_domain(x)) for x in finite]
        return [
            (x, *self._compute_one_sided_slopes(x, self.evaluate_derivatives(x))) for x in points
        ]

    def bracket_prox(
        self, t: Array, p: RowData, inverse_step_size: RowData
    ) -> tuple[Array, Array, Array]:
        """The breakpoints that enclose the result of `solve_prox`, and whether it is a kink."""
        lower, upper = (np.full(t.shape, end) for end in self.domain)
        at_kink = np.zeros(t.shape, dtype=bool)
        for x, left, right in self.breakpoint_slopes:
            target_slope = p + inverse_step_size * (t - x)
            above, below = target_slope >= left, target_slope <= right
            lower = np.where(above, np.maximum(lower, x), lower)
            upper = np.where(below, np.minimum(upper, x), upper)
            at_kink |= above & below & (left < right)
        return lower, upper, at_kink

    def evaluate_in_domain(self, z: Array) -> Array:
        """f(z) without its slopes."""
        return self.evaluate_derivatives(z).value

    def solve_prox(self, t: Array, p: RowData, inverse_step_size: RowData) -> ProxResult:
        """Intersect the subdifferential's graph with the line p + inverse_step_size * (t - x)."""
        lower, upper, at_kink = self.bracket_prox(t, p, inverse_step_size)

        def compute_residual(x: Array, rows: Array) -> tuple[Array, Array, Array, Array]:
            derivatives, row_inverse_step_size = (
                self.select_rows(rows).evaluate_derivatives(x),
                select_rows(inverse_step_size, rows),
            )
            target_slope = select_rows(p, rows) + row_inverse_step_size * (t[rows] - x)
            rounding_error = 2 * EPS * np.abs(target_slope)
            return (
                derivatives.left - target_slope,
                derivatives.right - target_slope,
                derivatives.curvature + row_inverse_step_size,
                rounding_error,
            )

        x = find_root(compute_residual, t, lower, upper)
        derivatives, target_slope = self.evaluate_derivatives(x), p + inverse_step_size * (t - x)
        # The steeper of the two curves magnifies the rounding of x, so the other gives the slope.
        function_slope = np.clip(target_slope, derivatives.left, derivatives.right)
        slope_error = (
            32 * EPS * (inverse_step_size * (np.abs(x) + np.abs(t)) + np.abs(target_slope))
        )
        use_target_slope = (
            at_kink
            | (derivatives.curvature > inverse_step_size)
            | ~(np.abs(function_slope - target_slope) <= slope_error)
        )
        is_nonsmooth = (
            at_kink
            | (derivatives.left < derivatives.right)
            | use_target_slope & (derivatives.curvature <= inverse_step_size)
        )
        slope = self.project_onto_conjugate_domain(
            np.where(use_target_slope, target_slope, function_slope)
        )
        return ProxResult(x, slope, np.where(is_nonsmooth, np.inf, derivatives.curvature))

    def evaluate_conjugate_in_domain(self, p: Array) -> Array:
        """f*(p)."""
        x = self.solve_prox(np.zeros(p.shape), p, 0.0).x
        value = multiply_extended(p, x) - self.evaluate_derivatives(x).value
        unbounded_rows = np.flatnonzero(np.abs(x) > _UNBOUNDED_THRESHOLD)
        if unbounded_rows.size:  # the supremum is inf if the value still increases there
            contracted_x = _CONTRACTION_FACTOR * x[unbounded_rows]
            contracted_value = (
                p[unbounded_rows] * contracted_x
                - self.select_rows(unbounded_rows).evaluate_derivatives(contracted_x).value
            )
            has_converged = np.abs(value[unbounded_rows] - contracted_value) <= _LIMIT_TOLERANCE * (
                1 + np.abs(contracted_value)
            )
            value[unbounded_rows] = np.where(has_converged, value[unbounded_rows], np.inf)
        return value

    def evaluate_fenchel_young(self, z: Array, p: Array) -> tuple[Array, Array]:
        """f(z) + f*(p) - p z, and the sum of the magnitudes of those three terms."""
        value, conjugate = self.evaluate_in_domain(z), self.evaluate_conjugate_in_domain(p)
        return value + conjugate - p * z, np.abs(value) + np.abs(conjugate) + np.abs(p * z)

    def _compute_one_sided_slopes(self, z: Array, derivatives: Derivatives) -> tuple[Array, Array]:
        lower, upper = self.domain
        return np.where(z <= lower, -np.inf, derivatives.left), np.where(
            z >= upper, np.inf, derivatives.right
        )

    @_run_in_chunks
    def evaluate(self, z: Array) -> Array:
        """f(z), which is inf outside the domain."""
        x = self.project_onto_domain(z)
        return np.where(x == z, self.evaluate_in_domain(x), np.inf)

    @_run_in_chunks
    def compute_subdifferential(self, z: Array) -> Derivatives:
        """The derivatives at z. Outside the domain `left` > `right`: the interval is empty."""
        x = self.project_onto_domain(z)
        derivatives, outside = self.evaluate_derivatives(x), x != z
        left, right = self._compute_one_sided_slopes(x, derivatives)
        return Derivatives(
            np.where(outside, np.inf, derivatives.value),
            np.where(outside, np.inf, left),
            np.where(outside, -np.inf, right),
            np.where(outside, np.inf, derivatives.curvature),
        )

    @_run_in_chunks
    def evaluate_conjugate(self, p: Array) -> Array:
        """f*(p), which is inf outside its domain."""
        slope = self.project_onto_conjugate_domain(p)
        return np.where(slope == p, self.evaluate_conjugate_in_domain(slope), np.inf)

    @_run_in_chunks
    def compute_prox(self, t: Array, p: RowData, inverse_step_size: RowData) -> ProxResult:
        """The minimiser of f(x) - p x + inverse_step_size / 2 (x - t)^2."""
        return ProxResult(*np.broadcast_arrays(*self.solve_prox(t, p, inverse_step_size)))

    @_run_in_chunks
    def compute_fenchel_young_gap(self, z: Array, p: Array) -> Array:
        """Two columns: f(z) + f*(p) - p z after projection onto the domains, and its error."""
        gap, magnitude = self.evaluate_fenchel_young(
            self.project_onto_domain(z), self.project_onto_conjugate_domain(p)
        )
        return np.stack([np.maximum(gap, 0.0), EPS * magnitude], axis=1)

    @np.errstate(all="ignore")
    def find_sublevel_interval(self, level: RowData) -> Interval:
        """The ends of {f <= level}. They cross where it is empty."""
        size = max(np.size(level), self.row_count)
        level, zeros = np.broadcast_to(level, size), np.zeros(size)
        minimizer = self.compute_prox(zeros, self.project_onto_conjugate_domain(zeros), 0.0).x
        minimizer = np.where(
            self.conjugate_domain.lower >= 0, np.maximum(self.domain[0], -HUGE), minimizer
        )
        minimizer = np.where(
            self.conjugate_domain.upper <= 0, np.minimum(self.domain[1], HUGE), minimizer
        )

        minimum = self.evaluate_derivatives(minimizer).value
        attained_level = np.fmax(level, minimum)

        def find_end(side: float, limit: RowData) -> Array:
            def compute_residual(x: Array, rows: Array) -> tuple[Array, Array, Array, Array]:
                derivatives = self.select_rows(rows).evaluate_derivatives(side * x)
                slope = derivatives.right if side > 0 else -derivatives.left
                excess = derivatives.value - attained_level[rows]
                rounding_error = EPS * np.abs(attained_level[rows])
                # At the minimum every point of a flat piece is a root, but only the last is an end.
                excess = np.where((excess <= rounding_error) & (slope <= 0), -np.inf, excess)
                return excess, excess, slope, rounding_error

            limit = np.broadcast_to(side * limit, size)
            root = find_root(compute_residual, zeros, side * minimizer, limit)
            limit_value = self.evaluate_derivatives(side * np.minimum(limit, HUGE)).value
            return side * np.where(limit_value <= attained_level, limit, root)

        lower, upper = find_end(-1.0, self.domain[0]), find_end(1.0, self.domain[1])
        # Rounding can put `minimizer` just outside a flat piece, but not the piece's midpoint.
        midpoint = 0.5 * np.maximum(lower, -HUGE) + 0.5 * np.minimum(upper, HUGE)
        is_empty = np.fmin(minimum, self.evaluate_derivatives(midpoint).value) > level
        return np.where(is_empty, np.inf, lower), np.where(is_empty, -np.inf, upper)

    def estimate_typical_slope(self, z: Array) -> float:
        """The median magnitude of the nonzero slopes near z."""
        steps = (
            side * self.estimate_argument_scale(z)
            for side in (-_SLOPE_PROBE_STEP, _SLOPE_PROBE_STEP)
        )
        slopes = [
            self.compute_subdifferential(self.project_onto_domain(z + step)).right for step in steps
        ]
        sizes = np.abs(np.nan_to_num(slopes, posinf=0.0, neginf=0.0)).max(axis=0)
        return float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0

    @cached_property
    @np.errstate(all="ignore")
    def max_inlier_excess(self) -> RowData:
        """The value of f - inf f beyond which a row is an outlier; inf unless f is Lipschitz."""
        sides = zip(self.domain, self.conjugate_domain[:2], strict=True)
        lower, upper = (np.where(np.isfinite(end), 0.0, np.abs(slope)) for end, slope in sides)
        excess = np.maximum(lower, upper) * _OUTLIER_DISTANCE * self.inlier_range
        return np.where(excess > 0, excess, np.inf)


class BlockSeparableFunction(ScalarFunction):
    """A function that couples groups of rows, with the same per-row interface.

    Each row has an equal share of its group's value, conjugate and gap. `conjugate_domain` is only
    a box around the domain, and `select_rows` is not available.
    """

    @property
    def is_coupled(self) -> RowMask:
        return True

    @abstractmethod
    def compose_affine(self, weight: RowData, a: RowData, b: RowData) -> BlockSeparableFunction:
        """weight * f(a z + b)."""

    @abstractmethod
    def add_line(self, slope: RowData, offset: RowData) -> BlockSeparableFunction: ...


def _clip_to_interval(x: RowData, lower: RowData, upper: RowData) -> Any:
    if np.ndim(lower) or lower > -np.inf:
        x = np.maximum(x, lower)
    return np.minimum(x, upper) if np.ndim(upper) or upper < np.inf else x
