"""The operations that build scalar functions. A piecewise linear-quadratic result is a `PLQ`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from cvxpy import Expression

from cvxkernel._arrays import Array, Interval, RowData, Rows, collapse_constant_array
from cvxkernel.functions import plq_algebra
from cvxkernel.functions.affine_composition import (
    AffineComposition,
    compose_affine,
    get_line_coefficients,
    make_line,
)
from cvxkernel.functions.compositions import Composition, Maximum, Sum
from cvxkernel.functions.epigraph import (
    EpigraphBuilder,
    add_expressions,
    scale_expression,
)
from cvxkernel.functions.plq import PLQ, convert_to_plq
from cvxkernel.functions.scalar import (
    BlockSeparableFunction,
    ConjugateDomain,
    Derivatives,
    ProxResult,
    ScalarFunction,
)

ABS = PLQ.from_vertices([0, 0], [-1, 1], [0, 0], [0, 0])
SQUARE = PLQ.from_vertices([0], [0], [0], [2, 2])
NONPOSITIVE = PLQ.from_vertices([0], [0], [0], [0, np.inf])
ZERO = make_line(0.0, 0.0)


def make_huber(threshold: RowData) -> PLQ:
    """The Huber function of cvxpy: z^2 up to the threshold, and linear beyond."""
    corners = np.array([-threshold, threshold])
    return PLQ.from_vertices(corners, 2 * corners, corners**2, [0, 0])


def add_functions(f: ScalarFunction, g: ScalarFunction) -> ScalarFunction:
    if get_line_coefficients(f) is not None:
        f, g = g, f
    if (line := get_line_coefficients(g)) is not None:
        if isinstance(f, PLQ | BlockSeparableFunction):
            return f.add_line(*line)
        f = f if isinstance(f, AffineComposition) else AffineComposition(f)
        return replace(
            f,
            tilt=collapse_constant_array(f.tilt + line[0]),
            offset=collapse_constant_array(f.offset + line[1]),
        )
    first, second = convert_to_plq(f), convert_to_plq(g)
    return plq_algebra.add_functions(first, second) if first and second else Sum(f, g)


def take_maximum(f: ScalarFunction, g: ScalarFunction) -> ScalarFunction:
    if (
        (a := get_line_coefficients(f)) and (b := get_line_coefficients(g)) and np.all(a[0] != b[0])
    ):  # as in every cp.pos
        x, slopes = (b[1] - a[1]) / (a[0] - b[0]), [np.minimum(a[0], b[0]), np.maximum(a[0], b[0])]
        value = np.where(np.abs(a[0]) < np.abs(b[0]), a[0] * x + a[1], b[0] * x + b[1])
        return PLQ.from_vertices([x, x], slopes, [value, value], [0, 0])
    first, second = convert_to_plq(f), convert_to_plq(g)
    if first and second:
        return plq_algebra.take_maximum(first, second)
    if get_line_coefficients(f) is not None:
        f, g = g, f
    line = get_line_coefficients(g)
    if line is not None and not np.any(line[0]):  # `Composition` lists the kinks; `Maximum` cannot
        return Composition(plq_algebra.take_maximum(make_line(1.0, 0.0), make_line(*line)), f)
    return Maximum(f, g)


def scale_function(weight: RowData, f: ScalarFunction) -> ScalarFunction:
    if (line := get_line_coefficients(f)) is not None:
        return make_line(weight * line[0], weight * line[1])
    return f if np.all(weight == 1) else compose_affine(f, weight)


def compose_functions(outer: ScalarFunction, inner: ScalarFunction) -> ScalarFunction:
    """outer(inner(z)), where inner is a line or outer increases on its range."""
    if (line := get_line_coefficients(inner)) is not None:
        return compose_affine(outer, 1.0, *line)
    first, second = convert_to_plq(outer), convert_to_plq(inner)
    if first and second and (first.is_linear or second.is_linear):
        return plq_algebra.compose_functions(first, second)
    if first:  # `Composition` requires an increasing outer function
        outer = extend_by_tangent(first, 0.0)
    return Composition(outer, second or inner)


def extend_by_tangent(f: ScalarFunction, slope: float) -> ScalarFunction:
    """f, continued to the left by its tangent of the given slope. With 0, its increasing part."""
    plq = convert_to_plq(f)
    if plq:
        return plq_algebra.add_functions(
            plq.transposed, PLQ.from_interval(slope, np.inf)
        ).transposed
    return f if np.all(f.conjugate_domain.lower >= slope) else TangentExtension(f, slope)


def make_conjugate(f: ScalarFunction) -> ScalarFunction:
    plq = convert_to_plq(f)
    return plq.transposed if plq else Conjugate(f)


def make_moreau_envelope(f: ScalarFunction, mu: RowData) -> ScalarFunction:
    """The Moreau envelope, z -> min over x of f(x) + (z - x)^2 / (2 mu)."""
    plq = convert_to_plq(f)
    if plq is None:
        return MoreauEnvelope(f, mu)
    x, s = plq.x + mu * plq.s, plq.s
    return PLQ.from_vertices(x, s, plq.f + 0.5 * mu * s**2, 1 / (plq.transposed.ends + mu))


@dataclass(frozen=True, eq=False)
class MoreauEnvelope(ScalarFunction):
    """The Moreau envelope of f, whose conjugate is f*(p) + mu p^2 / 2."""

    f: ScalarFunction
    mu: RowData

    def evaluate_derivatives(self, z: Array) -> Derivatives:
        x, slope, curvature = self.solve_prox(z, 0.0, np.inf)
        value = (
            self.f.evaluate_derivatives(self.f.project_onto_domain(x - self.mu * slope)).value
            + 0.5 * self.mu * slope**2
        )
        return Derivatives(value, slope, slope, curvature)

    def solve_prox(self, t: Array, p: RowData, inverse_step_size: RowData) -> ProxResult:
        # The subdifferential's graph is f's under (x, s) -> (x + mu s, s); invert that on the line.
        inner = self.f.solve_prox(
            t - self.mu * p, p, 1 / (self.mu + 1 / np.asarray(inverse_step_size))
        )
        x = inner.x + self.mu * inner.slope
        return ProxResult(x, inner.slope, 1 / (self.mu + 1 / inner.curvature))

    def evaluate_conjugate_in_domain(self, p: Array) -> Array:
        return self.f.evaluate_conjugate_in_domain(p) + 0.5 * self.mu * p**2

    def compute_domain(self) -> Interval:
        return -np.inf, np.inf

    def compute_conjugate_domain(self) -> ConjugateDomain:
        return self.f.conjugate_domain

    def list_kinks(self) -> list[RowData]:
        return self.f.list_kinks()

    def build_epigraph(self, x: Expression, builder: EpigraphBuilder) -> Expression:
        prox_point = builder.create_variable("x", x.shape)
        return self.f.build_epigraph(prox_point, builder) + scale_expression(
            0.5 / self.mu, builder.build_square(x - prox_point, None)
        )

    def build_conjugate_epigraph(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> Expression:
        return add_expressions(
            self.f.build_conjugate_epigraph(p, q, builder),
            scale_expression(0.5 * self.mu, builder.build_square(p, q)),
        )


@dataclass(frozen=True, eq=False)
class TangentExtension(ScalarFunction):
    """The function whose conjugate is f* on the slopes from `slope` up."""

    f: ScalarFunction
    slope: float

    @cached_property
    def _tangent_point(self) -> Array:
        return self.f.compute_prox(np.zeros(self.f.row_count), self.slope, 0.0).x

    def evaluate_derivatives(self, z: Array) -> Derivatives:
        x = np.maximum(z, self._tangent_point)
        derivatives, is_on_tangent = self.f.evaluate_derivatives(x), z < self._tangent_point
        return Derivatives(
            derivatives.value + self.slope * (z - x),
            np.where(z <= self._tangent_point, self.slope, derivatives.left),
            np.where(is_on_tangent, self.slope, derivatives.right),
            np.where(is_on_tangent, 0.0, derivatives.curvature),
        )

    def select_rows(self, rows: Rows) -> Self:
        return self if self.f.row_count == 1 else super().select_rows(rows)

    def evaluate_conjugate_in_domain(self, p: Array) -> Array:
        return self.f.evaluate_conjugate_in_domain(p)

    def compute_domain(self) -> Interval:
        return -np.inf, self.f.domain[1]

    def compute_conjugate_domain(self) -> ConjugateDomain:
        return self.f.conjugate_domain._replace(lower=self.slope, lower_open=False)

    def list_kinks(self) -> list[RowData]:
        return [collapse_constant_array(self._tangent_point), *self.f.list_kinks()]

    def build_epigraph(self, x: Expression, builder: EpigraphBuilder) -> Expression:
        step = builder.create_variable("s", x.shape, nonneg=True)
        return add_expressions(
            self.f.build_epigraph(x + step, builder), scale_expression(-self.slope, step)
        )

    def build_conjugate_epigraph(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> Expression:
        if self.slope or not p.is_nonneg():
            builder.require_bounds(p, self.slope, np.inf, q)
        return self.f.build_conjugate_epigraph(p, q, builder)


@dataclass(frozen=True, eq=False)
class Conjugate(ScalarFunction):
    """f*, whose slopes are the maximisers of p z - f(z)."""

    f: ScalarFunction

    def evaluate_derivatives(self, z: Array) -> Derivatives:
        x, _, curvature = self.f.solve_prox(np.zeros(z.shape), z, 0.0)
        return Derivatives(self.f.evaluate_conjugate_in_domain(z), x, x, 1 / curvature)

    def evaluate_conjugate_in_domain(self, p: Array) -> Array:
        return self.f.evaluate_derivatives(p).value

    def compute_domain(self) -> Interval:
        return self.f.conjugate_domain.lower, self.f.conjugate_domain.upper

    def compute_conjugate_domain(self) -> ConjugateDomain:
        return ConjugateDomain(*self.f.domain)

    def build_epigraph(self, x: Expression, builder: EpigraphBuilder) -> Expression:
        return self.f.build_conjugate_epigraph(x, None, builder)

    def build_conjugate_epigraph(
        self, p: Expression, q: Expression | None, builder: EpigraphBuilder
    ) -> Expression:
        if q is not None:
            raise NotImplementedError("the perspective of a conjugate's conjugate")
        return self.f.build_epigraph(p, builder)
