"""Lines, affine compositions of a function, and functions that differ between sets of rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import cvxpy as cp
import numpy as np
from cvxpy import Expression

from cvxkernel._arrays import Array, Interval, RowData, RowMask, Rows, collapse_constant_array
from cvxkernel.functions.epigraph import (
    EpigraphBuilder,
    add_expressions,
    broadcast_scalar,
    index_optional,
    scale_expression,
)
from cvxkernel.functions.plq import PLQ, PLQConvertible, convert_to_plq
from cvxkernel.functions.scalar import (
    BlockSeparableFunction,
    ConjugateDomain,
    Derivatives,
    ProxResult,
    ScalarFunction,
    select_rows,
)


def make_line(slope: RowData, offset: RowData) -> PLQ:
    """slope * z + offset."""
    return PLQ.from_vertices([0.0], [slope], [offset], [0.0, 0.0])


def get_line_coefficients(f: ScalarFunction) -> Interval | None:
    """(slope, offset) if f is a line."""
    if isinstance(f, PLQ) and len(f.x) == 1 and not f.ends.any():
        return collapse_constant_array(f.s[0]), collapse_constant_array(f.f[0] - f.s[0] * f.x[0])
    return None


@dataclass(frozen=True, eq=False)
class AffineComposition(PLQConvertible):
    """weight * f(a z + b) + tilt * z + offset, with weight > 0 and a != 0."""

    f: ScalarFunction
    weight: RowData = 1.0
    a: RowData = 1.0
    b: RowData = 0.0
    tilt: RowData = 0.0
    offset: RowData = 0.0

    def __post_init__(self) -> None:
        if not self.f.is_separable:
            raise NotImplementedError("an AffineComposition of a function that couples rows")

    def _compute_argument(self, z: Array) -> Array:
        return self.f.project_onto_domain(self.a * z + self.b)

    def _compute_inner_slope(self, p: RowData) -> Any:
        return (p - self.tilt) / (self.weight * self.a)

    def _order_by_sign(self, first: Any, second: Any) -> tuple[Any, Any]:
        if np.ndim(self.a) == 0 or first is second:
            return (first, second) if np.all(self.a > 0) else (second, first)
        return np.where(self.a > 0, first, second), np.where(self.a > 0, second, first)

    def _compute_outer_value(self, z: Array, inner: Array) -> Array:
        return self.weight * inner + (self.tilt * z + self.offset)

    def evaluate_in_domain(self, z: Array) -> Array:
        return self._compute_outer_value(z, self.f.evaluate_in_domain(self._compute_argument(z)))

    def evaluate_derivatives(self, z: Array) -> Derivatives:
        inner, slope_factor = (
            self.f.evaluate_derivatives(self._compute_argument(z)),
            self.weight * self.a,
        )
        left = slope_factor * inner.left + self.tilt
        right = left if inner.left is inner.right else slope_factor * inner.right + self.tilt
        value = self._compute_outer_value(z, inner.value)
        return Derivatives(
            value, *self._order_by_sign(left, right), slope_factor * self.a * inner.curvature
        )

    def compute_domain(self) -> Interval:
        lower, upper = self._order_by_sign(*((end - self.b) / self.a for end in self.f.domain))
        return collapse_constant_array(lower), collapse_constant_array(upper)

    def compute_conjugate_domain(self) -> ConjugateDomain:
        inner, slope_factor = self.f.conjugate_domain, self.weight * self.a
        ends = self._order_by_sign(
            slope_factor * inner.lower + self.tilt, slope_factor * inner.upper + self.tilt
        )
        return ConjugateDomain(
            collapse_constant_array(ends[0]),
            collapse_constant_array(ends[1]),
            *self._order_by_sign(inner.lower_open, inner.upper_open),
        )

    def list_kinks(self) -> list[RowData]:
        # A smooth function has no kinks, so the preimage of 0 serves as its location.
        return [(kink - self.b) / self.a for kink in self.f.list_kinks() or [0.0]]

    def to_plq(self) -> PLQ | None:
        return self._plq

    @cached_property
    def _plq(self) -> PLQ | None:
        inner = convert_to_plq(self.f)
        return inner and inner.compose_affine(self.weight, self.a, self.b).add_line(
            self.tilt, self.offset
        )

    def solve_prox(self, t: Array, p: RowData, inverse_step_size: RowData) -> ProxResult:
        slope_factor = self.weight * self.a
        inner = self.f.solve_prox(
            self.a * t + self.b,
            self._compute_inner_slope(p),
            inverse_step_size / (slope_factor * self.a),
        )
        return ProxResult(
            (inner.x - self.b) / self.a,
            slope_factor * inner.slope + self.tilt,
            slope_factor * self.a * inner.curvature,
        )

    def evaluate_conjugate_in_domain(self, p: Array) -> Array:
        slope = self.f.project_onto_conjugate_domain(self._compute_inner_slope(p))
        return (
            self.weight * (self.f.evaluate_conjugate_in_domain(slope) - self.b * slope)
            - self.offset
        )

    def evaluate_fenchel_young(self, z: Array, p: Array) -> tuple[Array, Array]:
        gap, magnitude = self.f.evaluate_fenchel_young(
            self._compute_argument(z),
            self.f.project_onto_conjugate_domain(self._compute_inner_slope(p)),
        )
        return self.weight * gap, self.weight * magnitude

    def build_epigraph(self, x: Expression, builder: EpigraphBuilder) -> Expression:
        if (plq := self.to_plq()) is not None:
            return plq.build_epigraph(x, builder)
        if (rescaled := self.f.absorb_factors(self.weight, self.a, self.b)) is not None:
            nonlinear = rescaled.build_epigraph(x, builder)
        else:
            argument = add_expressions(scale_expression(self.a, x), scale_expression(self.b, None))
            nonlinear = scale_expression(self.weight, self.f.build_epigraph(argument, builder))
        return add_expressions(
            nonlinear, scale_expression(self.tilt, x), scale_expression(self.offset, None)
        )

    def build_conjugate_epigraph(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> Expression:
        inner = convert_to_plq(self.f)
        if inner and not (np.ndim(self.weight) or np.ndim(self.a) or np.any(self.tilt)):
            nonlinear = inner.compose_affine(self.weight, self.a).build_conjugate_epigraph(
                p, q, builder
            )
            return add_expressions(
                scale_expression(-self.b / self.a, p), nonlinear, scale_expression(-self.offset, q)
            )
        # A sign that all rows share is absorbed; labels stay explicit, so that y * P is printed.
        sign = np.sign(self.a) * (-1 if np.ndim(self.a) else np.sign(self.a))
        if (plq := self.to_plq()) is not None:
            return plq.compose_affine(a=sign).build_conjugate_epigraph(
                scale_expression(sign, p), q, builder
            )
        p = add_expressions(p, scale_expression(-self.tilt, q))
        if (rescaled := self.f.absorb_factors(self.weight, self.a, self.b)) is not None:
            return add_expressions(
                rescaled.build_conjugate_epigraph(p, q, builder), scale_expression(-self.offset, q)
            )
        slope = scale_expression(1 / (self.weight * self.a), p)
        nonlinear = scale_expression(
            self.weight, self.f.build_conjugate_epigraph(slope, q, builder)
        )
        return add_expressions(
            nonlinear,
            scale_expression(-self.weight * self.b, slope),
            scale_expression(-self.offset, q),
        )


def compose_affine(
    f: ScalarFunction, weight: RowData = 1.0, a: RowData = 1.0, b: RowData = 0.0
) -> ScalarFunction:
    """weight * f(a z + b) for weight >= 0. A weight of 0 keeps f's domain, as in cvxpy."""
    weight, a, b = map(collapse_constant_array, (weight, a, b))
    if np.ndim(weight) == np.ndim(a) == np.ndim(b) == 0 and (weight, a, b) == (1, 1, 0):
        return f
    if isinstance(f, BlockSeparableFunction):
        return f.compose_affine(weight, a, b)
    if isinstance(f, SeparableSum) and not f.is_separable:
        return f.transform_parts(compose_affine, weight, a, b)
    is_constant = np.logical_or(weight == 0, a == 0)
    if is_constant.all():
        return _make_constant_function(f, weight, a, b)
    if is_constant.any():
        row_sets = np.flatnonzero(~is_constant), np.flatnonzero(is_constant)
        parts = [
            compose_affine(*(select_rows(data, rows) for data in (f, weight, a, b)))
            for rows in row_sets
        ]
        return SeparableSum(tuple(parts), is_constant.astype(np.intp))
    if isinstance(f, AffineComposition):
        tilt, offset = weight * f.tilt * a, weight * (f.tilt * b + f.offset)
        return AffineComposition(
            f.f,
            *map(
                collapse_constant_array, (weight * f.weight, f.a * a, f.a * b + f.b, tilt, offset)
            ),
        )
    return AffineComposition(f, weight, a, b)


def _make_constant_function(f: ScalarFunction, weight: RowData, a: RowData, b: RowData) -> PLQ:
    """The constant that is left where the weight or the slope of the argument is 0."""
    lower, upper = AffineComposition(f, a=np.where(a == 0, 1.0, a), b=b).domain
    at_b = f.evaluate(np.atleast_1d(b))
    value = np.where(a != 0, 0.0, np.where(np.isinf(at_b), np.inf, np.nan_to_num(at_b) * weight))
    return PLQ.from_interval(
        np.where(a == 0, -np.inf, lower), np.where(a == 0, np.inf, upper), value
    )


@dataclass(frozen=True, eq=False)
class SeparableSum(PLQConvertible):
    """Row i belongs to parts[part_indices[i]]. Each part stores only its own rows, in order."""

    parts: tuple[ScalarFunction, ...]
    part_indices: Array

    @staticmethod
    def from_parts(parts: Sequence[ScalarFunction], sizes: Sequence[int]) -> ScalarFunction:
        """The concatenation of the parts, whose row counts are `sizes`."""
        if len(parts) == 1:
            return parts[0]
        return SeparableSum(tuple(parts), np.repeat(np.arange(len(parts)), sizes))

    @cached_property
    def _rows_by_part(self) -> list[Array]:
        return [np.flatnonzero(self.part_indices == index) for index in range(len(self.parts))]

    @property
    def has_unlisted_kinks(self) -> bool:
        return any(part.has_unlisted_kinks for part in self.parts)

    @cached_property
    def is_coupled(self) -> RowMask:
        if all(part.is_separable for part in self.parts):
            return False
        return self._map_parts(lambda f: [f.is_coupled])[0] > 0

    def transform_parts(self, transform: Callable[..., ScalarFunction], *data: RowData) -> Self:
        """The sum of transform(part, *data), where each part gets its rows of the data."""
        parts = tuple(
            transform(f, *(select_rows(array, rows) for array in data))
            for f, rows in zip(self.parts, self._rows_by_part, strict=True)
        )
        return type(self)(parts, self.part_indices)

    def project_onto_conjugate_domain(self, p: RowData) -> Any:
        if self.is_separable:
            return super().project_onto_conjugate_domain(p)
        return self._map_parts(lambda f, p: [f.project_onto_conjugate_domain(p)], p)[0]

    def evaluate_conjugate(self, p: Array) -> Array:
        if self.is_separable:
            return super().evaluate_conjugate(p)
        return self._map_parts(lambda f, p: [f.evaluate_conjugate(p)], p)[0]

    def select_rows(self, rows: Rows) -> Self:
        indices_in_part = np.empty(self.part_indices.size, dtype=np.intp)
        for part_rows in self._rows_by_part:
            indices_in_part[part_rows] = np.arange(part_rows.size)
        part_indices, indices_in_part = self.part_indices[rows], indices_in_part[rows]
        selected_parts, part_indices = np.unique(part_indices, return_inverse=True)
        parts = [
            self.parts[old_index].select_rows(indices_in_part[part_indices == new_index])
            for new_index, old_index in enumerate(selected_parts)
        ]
        return type(self)(tuple(parts), part_indices)

    def _map_parts(self, compute_fields: Callable[..., Sequence[Any]], *data: Any) -> list[Array]:
        """Call `compute_fields` on each part with its rows of the data, and merge the results."""
        results = [
            compute_fields(f, *(select_rows(array, rows) for array in data))
            for f, rows in zip(self.parts, self._rows_by_part, strict=True)
        ]
        merged = [np.empty(self.part_indices.size) for _ in results[0]]
        for rows, result in zip(self._rows_by_part, results, strict=True):
            for target, field in zip(merged, result, strict=True):
                target[rows] = field
        return merged

    def evaluate_in_domain(self, z: Array) -> Array:
        return self._map_parts(lambda f, z: [f.evaluate_in_domain(z)], z)[0]

    def evaluate_derivatives(self, z: Array) -> Derivatives:
        return Derivatives(*self._map_parts(lambda f, z: f.evaluate_derivatives(z), z))

    def compute_domain(self) -> Interval:
        lower, upper = self._map_parts(lambda f: f.domain)
        return collapse_constant_array(lower), collapse_constant_array(upper)

    def compute_conjugate_domain(self) -> ConjugateDomain:
        lower, upper, lower_open, upper_open = self._map_parts(lambda f: f.conjugate_domain)
        return ConjugateDomain(lower, upper, lower_open > 0, upper_open > 0)

    @cached_property
    def inlier_range(self) -> Array:
        return self._map_parts(lambda f: [f.inlier_range])[0]

    def list_kinks(self) -> list[RowData]:
        max_kink_count = max(len(f.list_kinks()) for f in self.parts)
        return [
            *self._map_parts(
                lambda f: (f.list_kinks() + [np.inf] * max_kink_count)[:max_kink_count]
            )
        ]

    def to_plq(self) -> PLQ | None:
        plqs = {f: plq for f in self.parts if (plq := convert_to_plq(f))}
        if any(f not in plqs for f in self.parts):
            return None
        vertex_count = max(len(plq.x) for plq in plqs.values())

        def pad_vertices(f: ScalarFunction) -> list[Array]:
            plq = plqs[f]
            index = np.minimum(np.arange(vertex_count), len(plq.x) - 1)
            return [*plq.x[index], *plq.s[index], *plq.f[index], *plq.ends]

        return PLQ(
            *np.split(np.array(self._map_parts(pad_vertices)), vertex_count * np.arange(1, 4))
        )

    def solve_prox(self, t: Array, p: RowData, inverse_step_size: RowData) -> ProxResult:
        return ProxResult(
            *self._map_parts(lambda f, *data: f.solve_prox(*data), t, p, inverse_step_size)
        )

    def evaluate_conjugate_in_domain(self, p: Array) -> Array:
        return self._map_parts(lambda f, p: [f.evaluate_conjugate_in_domain(p)], p)[0]

    def evaluate_fenchel_young(self, z: Array, p: Array) -> tuple[Array, Array]:
        gap, magnitude = self._map_parts(lambda f, z, p: f.evaluate_fenchel_young(z, p), z, p)
        return gap, magnitude

    def _concatenate_parts(
        self, build_part: Callable[[ScalarFunction, Array], Expression]
    ) -> Expression:
        pairs = zip(self.parts, self._rows_by_part, strict=True)
        costs = []
        for f, rows in pairs:
            cost = build_part(f, rows)
            if isinstance(f, BlockSeparableFunction):  # it gives the total over its rows
                cost = cp.sum(cost) / rows.size
            costs.append(broadcast_scalar(cost, rows.shape))
        joined = cp.hstack(costs)
        return joined[np.argsort(np.concatenate(self._rows_by_part))]

    def build_epigraph(self, x: Expression, builder: EpigraphBuilder) -> Expression:
        return self._concatenate_parts(lambda f, rows: f.build_epigraph(x[rows], builder))

    def build_conjugate_epigraph(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> Expression:
        return self._concatenate_parts(
            lambda f, rows: f.build_conjugate_epigraph(p[rows], index_optional(q, rows), builder)
        )
