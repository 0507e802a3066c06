"""Piecewise linear-quadratic functions, stored as the piecewise linear graph of their slope."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy import Expression

from cvxkernel._arrays import Array, Interval, RowData, collapse_constant_array
from cvxkernel.functions.epigraph import (
    EpigraphBuilder,
    add_expressions,
    scale_expression,
)
from cvxkernel.functions.plq_canonicalization import canonicalize_plq
from cvxkernel.functions.scalar import (
    ConjugateDomain,
    Derivatives,
    ProxResult,
    ScalarFunction,
    multiply_extended,
)


class PLQConvertible(ScalarFunction):
    """A function that is piecewise linear-quadratic if its operands are."""

    @abstractmethod
    def to_plq(self) -> PLQ | None: ...


def convert_to_plq(function: ScalarFunction) -> PLQ | None:
    """`function` as explicit pieces; None unless it is piecewise linear-quadratic."""
    return function.to_plq() if isinstance(function, PLQConvertible) else None


@dataclass(frozen=True, eq=False)
class PLQ(PLQConvertible):
    """Vertices (x, s), nondecreasing in both coordinates, f's values there, and two rays.

    x, s and f have one row per vertex, and one column per function or one for all. `ends` holds
    f'' before the first vertex and after the last; inf ends the domain. Swapping x and s gives
    the conjugate.
    """

    x: Array
    s: Array
    f: Array
    ends: Array

    @staticmethod
    def from_vertices(
        x: Collection[RowData] | Array,
        s: Collection[RowData] | Array,
        f: Collection[RowData] | Array,
        ends: Collection[RowData] | Array,
    ) -> PLQ:
        """A function from sequences whose entries are numbers or per-row arrays."""
        entries, vertex_count = [*x, *s, *f, *ends], len(x)
        rows = np.empty((len(entries), max(getattr(entry, "size", 1) for entry in entries)))
        for index, entry in enumerate(entries):
            rows[index] = entry
        return PLQ(
            rows[:vertex_count],
            rows[vertex_count : 2 * vertex_count],
            rows[2 * vertex_count : -2],
            rows[-2:],
        )

    @staticmethod
    def from_interval(lower: RowData, upper: RowData, value: RowData = 0.0) -> PLQ:
        """`value` on [lower, upper] and inf elsewhere."""
        has_lower, has_upper = np.isfinite(lower), np.isfinite(upper)
        first = np.where(has_lower, lower, np.where(has_upper, upper, 0.0))
        last = np.where(has_upper, upper, first)
        ends = [np.where(has_lower, np.inf, 0.0), np.where(has_upper, np.inf, 0.0)]
        return PLQ.from_vertices(
            [first, last], [0, 0], [np.where(lower <= upper, value, np.inf)] * 2, ends
        )

    @cached_property
    @np.errstate(all="ignore")
    def curvatures(self) -> Array:
        """f'' on each piece, the rays included. A jump in slope is a piece with f'' = inf."""
        slope_step = np.diff(self.s, axis=0)
        inner = np.where(slope_step > 0, slope_step / np.diff(self.x, axis=0), 0.0)
        return np.concatenate([self.ends[:1], inner, self.ends[1:]])

    @cached_property
    @np.errstate(all="ignore")
    def transposed(self) -> PLQ:
        """The conjugate."""
        return PLQ(self.s, self.x, self.x * self.s - self.f, 1 / self.ends)

    @cached_property
    def is_linear(self) -> bool:
        """Whether every piece is linear."""
        return not ((self.curvatures > 0) & (self.curvatures < np.inf)).any()

    @property
    def has_sparse_conjugate(self) -> bool:
        """Whether it has kinks or linear pieces, which fix many multipliers at a breakpoint."""
        return bool((np.isinf(self.curvatures) | (self.curvatures == 0)).any())

    def to_plq(self) -> PLQ:
        return self

    def list_kinks(self) -> list[RowData]:
        return [collapse_constant_array(x) for x in self.x]

    def compute_domain(self) -> Interval:
        is_empty = np.isinf(self.f[0])
        lower = np.where(np.isinf(self.ends[0]), self.x[0], -np.inf)
        upper = np.where(np.isinf(self.ends[1]), self.x[-1], np.inf)
        return collapse_constant_array(np.where(is_empty, np.inf, lower)), collapse_constant_array(
            np.where(is_empty, -np.inf, upper)
        )

    def compute_conjugate_domain(self) -> ConjugateDomain:
        return ConjugateDomain(
            collapse_constant_array(np.where(self.ends[0] == 0, self.s[0], -np.inf)),
            collapse_constant_array(np.where(self.ends[1] == 0, self.s[-1], np.inf)),
        )

    def _gather_entries(self, values: Array, index: Array) -> Array:
        """values[index[i], i] for each function i."""
        column_count = values.shape[1]
        return values.take(
            index if column_count == 1 else index * column_count + np.arange(column_count),
            mode="clip",
        )

    @cached_property
    def _midpoints(self) -> Array:
        """The middle of each piece. No z is below the first ray's, and every z below the last's."""
        ones = np.ones_like(self.x[:1])
        return np.concatenate([np.nan * ones, 0.5 * (self.x[:-1] + self.x[1:]), np.inf * ones])

    def _find_piece(self, passed: list[Array]) -> Array:
        """The index of the piece that follows the vertices whose mask in `passed` is True."""
        if len(passed) == 1:
            return passed[0].astype(np.intp)
        counts: Any = sum((mask.view(np.int8) for mask in passed), np.int16(0))
        return counts.astype(np.intp)

    def evaluate_piece(self, z: Array, passed: list[Array]) -> tuple[Array, Array, Array]:
        """Value, slope and f'' at z of the piece that `passed` selects, as in `_find_piece`."""
        piece = self._find_piece(passed)
        # Measuring from the nearer vertex avoids cancellation.
        nearest_vertex = piece - (z <= self._gather_entries(self._midpoints, piece))
        curvature, distance = (
            self._gather_entries(self.curvatures, piece),
            z - self._gather_entries(self.x, nearest_vertex),
        )
        start = self._gather_entries(self.s, nearest_vertex)
        slope_step = multiply_extended(curvature, distance)
        return (
            self._gather_entries(self.f, nearest_vertex) + distance * (start + 0.5 * slope_step),
            start + slope_step,
            curvature,
        )

    def evaluate_in_domain(self, z: Array) -> Array:
        if not self.is_linear:
            return self.evaluate_piece(z, [x < z for x in self.x])[0]
        nearest_vertex = self._find_piece([midpoint < z for midpoint in self._midpoints[1:-1]])
        return self._gather_entries(self.f, nearest_vertex) + (
            z - self._gather_entries(self.x, nearest_vertex)
        ) * self._gather_entries(self.s, nearest_vertex)

    def evaluate_derivatives(self, z: Array) -> Derivatives:
        value, slope, curvature = self.evaluate_piece(z, [x < z for x in self.x])
        if not any((x == z).any() for x in self.x):
            return Derivatives(value, slope, slope, curvature)
        _, right, right_curvature = self.evaluate_piece(z, [x <= z for x in self.x])
        return Derivatives(
            value,
            np.where(np.isinf(curvature), -np.inf, slope),
            np.where(np.isinf(right_curvature), np.inf, right),
            np.where(np.isinf(right_curvature), curvature, right_curvature),
        )

    def evaluate_conjugate_in_domain(self, p: Array) -> Array:
        return self.transposed.evaluate_in_domain(p)

    def solve_prox(self, t: Array, p: RowData, inverse_step_size: RowData) -> ProxResult:
        residuals = [
            p - s + inverse_step_size * (t - x) for x, s in zip(self.x, self.s, strict=True)
        ]
        piece = self._find_piece([residual > 0 for residual in residuals])
        before, after = np.maximum(piece - 1, 0), np.minimum(piece, len(self.x) - 1)
        x0, s0 = self._gather_entries(self.x, before), self._gather_entries(self.s, before)
        x1, s1 = self._gather_entries(self.x, after), self._gather_entries(self.s, after)
        residual0, residual1 = (
            p - s0 + inverse_step_size * (t - x0),
            p - s1 + inverse_step_size * (t - x1),
        )
        is_first_nearer = residual0 <= -residual1
        residual, curvature = (
            np.where(is_first_nearer, residual0, residual1),
            self._gather_entries(self.curvatures, piece),
        )
        x_step = residual / (curvature + inverse_step_size)
        x_step = np.where(np.isfinite(x_step), x_step, 0.0)
        slope_step = np.where(np.isinf(curvature), residual, curvature * x_step)
        return ProxResult(
            np.where(is_first_nearer, x0, x1) + x_step,
            np.where(is_first_nearer, s0, s1) + slope_step,
            curvature,
        )

    @np.errstate(all="ignore")
    def compose_affine(self, weight: RowData = 1.0, a: RowData = 1.0, b: RowData = 0.0) -> PLQ:
        """z -> weight * f(a z + b), for weight > 0 and a != 0."""
        parts = (
            (self.x - b) / a,
            self.s * (weight * a),
            self.f * weight,
            self.ends * (weight * a * a),
        )
        return PLQ.from_vertices(*(np.where(a < 0, part[::-1], part) for part in parts))

    def add_line(self, slope: RowData, offset: RowData) -> PLQ:
        """z -> f(z) + slope * z + offset."""
        return PLQ.from_vertices(
            self.x, self.s + slope, self.f + slope * self.x + offset, self.ends
        )

    def build_epigraph(self, x: Expression, builder: EpigraphBuilder) -> Expression:
        if not self.is_linear:
            return canonicalize_plq(self, x, None, builder)
        builder.require_bounds(x, *self.domain)
        # A maximum of lines is the usual formulation, and causes no cancellation in the solver.
        conjugate = self.transposed
        is_new_slope = np.append(True, np.diff(self.s, axis=0).any(axis=1))
        lines = [
            add_expressions(scale_expression(s, x), scale_expression(-offset, None))
            for s, offset in zip(conjugate.x[is_new_slope], conjugate.f[is_new_slope], strict=True)
        ]
        return lines[0] if len(lines) == 1 else cp.maximum(*lines)

    def build_conjugate_epigraph(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> Expression:
        return canonicalize_plq(self.transposed, p, q, builder)
