"""The general form in numbers: min constant + q'x + sum_k f_k(A_k x + b_k)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from cvxkernel._arrays import Array, Matrix, make_consecutive_slices
from cvxkernel._sparse import (
    compute_group_maxima,
    equilibrate,
    multiply_accurately,
    scale_matrix,
    solve_least_squares,
)
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.functions.sets import Box, ProductSet
from cvxkernel.functions.vector import ConeIndicator, VectorFunction

# A difference below this share of its operands is taken to be their rounding error.
_CANCELLATION = 1e-13
_CENTERING_STEPS = 3
_CENTERING_DAMPING = 1e-8  # without it, the rounding in a singular matrix sends the center far away
# In lengths. At about ten times this, EPS^-1/2, a hyperbola is within rounding of its asymptote.
_MAX_EXTENT = 1e6
_OUTLIER_RATIO = 10.0  # a distance counts as at most this many times the median one
_OUTLIER_GAP = 1e3  # the ratio of neighbouring distances that separates outliers from the rest
_ACTIVE_SHARE = 1e-6  # a row this near its reference, in base lengths, is at a kink or a bound
_MIN_LENGTH_SHARE = 1e-3  # of the largest connected one: a decaying trajectory keeps its scale


class GeneralPoint(NamedTuple):
    """The variables, and one multiplier for each row."""

    x: Array
    p: Array


@dataclass(frozen=True, eq=False)
class GeneralTerm:
    """A function of `size` consecutive rows. A constraint's function is an indicator."""

    function: ScalarFunction | VectorFunction
    size: int
    is_constraint: bool


@dataclass(frozen=True, eq=False)
class GeneralForm:
    """min constant + cost'x + the terms' functions of z = matrix @ x + offset."""

    matrix: Matrix
    offset: Array
    cost: Array
    terms: list[GeneralTerm]
    constant: float = 0.0

    @cached_property
    def functions(self) -> list[tuple[ScalarFunction | VectorFunction, slice]]:
        """Each term's function, with its rows."""
        spans = make_consecutive_slices(term.size for term in self.terms)
        return [(term.function, rows) for term, rows in zip(self.terms, spans, strict=True)]

    @cached_property
    def magnitudes(self) -> Matrix:
        return abs(self.matrix)

    @cached_property
    def domain(self) -> ProductSet:
        """The closure of the set of z at which the objective is finite."""
        return ProductSet.join([
            Box(rows.stop - rows.start, *f.domain) if isinstance(f, ScalarFunction) else f.domain
            for f, rows in self.functions
        ])  # fmt: skip

    @cached_property
    def conjugate_domain(self) -> ProductSet:
        return ProductSet.join([
            Box(rows.stop - rows.start, *f.conjugate_domain[:2]) if isinstance(f, ScalarFunction)
            else f.conjugate_domain
            for f, rows in self.functions
        ])  # fmt: skip

    def compute_rows(self, x: Array) -> Array:
        """z, without cancellation error."""
        return multiply_accurately(self.matrix, x, self.offset)

    def evaluate_terms(self, z: Array) -> Array:
        """The value of each scalar row and each vector term, at a z in the domain."""
        values = (
            f.evaluate(z[rows]) if isinstance(f, ScalarFunction) else [f.evaluate(z[rows])]
            for f, rows in self.functions
        )
        return np.concatenate([[], *values])

    def evaluate_conjugates(self, p: Array) -> Array:
        """The same for the conjugates, at a p in their domain."""
        values = (
            f.evaluate_conjugate(p[rows])
            if isinstance(f, ScalarFunction)
            else [f.evaluate_conjugate(p[rows])]
            for f, rows in self.functions
        )
        return np.concatenate([[], *values])

    def append_term(self, term: GeneralTerm, matrix: Matrix, offset: Array) -> GeneralForm:
        matrix = sp.vstack([self.matrix, matrix], format="csr")
        return replace(
            self, matrix=matrix, offset=np.append(self.offset, offset), terms=[*self.terms, term]
        )

    def substitute(self, center: Array, basis: Matrix) -> GeneralForm:
        """The problem in d, where x = center + basis @ d."""
        return replace(
            self,
            matrix=(self.matrix @ basis).tocsr(),
            offset=self.compute_rows(center),
            cost=self.cost @ basis,
            constant=self.constant + float(self.cost @ center),
        )

    @cached_property
    def is_constraint_row(self) -> Array:
        flags = np.array([term.is_constraint for term in self.terms], dtype=bool)
        return np.repeat(flags, [term.size for term in self.terms])

    def compute_objective_slopes(self, p: Array) -> Array:
        """The magnitude of the objective's own derivative in each variable, given multipliers."""
        return (
            np.abs(self.cost) + np.where(self.is_constraint_row, 0.0, np.abs(p)) @ self.magnitudes
        )

    @cached_property
    def groups(self) -> Array:
        """A label for each row, shared by the rows that can only be scaled together."""
        labels = np.arange(self.offset.size)
        for f, rows in self.functions:
            if not isinstance(f, ScalarFunction):
                labels[rows] = rows.start + (f.domain.groups if isinstance(f, ConeIndicator) else 0)
        return labels

    @cached_property
    def reference(self) -> Array:
        """The z at which each row's function has its features: the mean of its breakpoints."""
        reference = np.zeros(self.offset.size)
        for f, rows in self.functions:
            if isinstance(f, ScalarFunction):
                corners = np.array(
                    [np.broadcast_to(x, reference[rows].size) for x in f.breakpoints]
                )
                is_finite = np.isfinite(corners)
                count = np.maximum(is_finite.sum(axis=0), 1)
                reference[rows] = corners.sum(axis=0, where=is_finite) / count
        return reference

    @cached_property
    def units(self) -> tuple[Array, Array]:
        """Units of z and of x in which the matrix has entries near 1."""
        return equilibrate(self.matrix, self.groups)

    @cached_property
    def equilibrated_matrix(self) -> Matrix:
        return scale_matrix(self.matrix, 1 / self.units[0], self.units[1])

    @cached_property
    def center(self) -> Array:
        """The x whose z is nearest to `reference`. It moves with any translation of the problem."""
        (row_units, column_units), x = self.units, np.zeros(self.cost.size)
        for _ in range(_CENTERING_STEPS):
            target = (self.reference - self.compute_rows(x)) / row_units
            x = x + column_units * solve_least_squares(
                self.equilibrated_matrix, target, _CENTERING_DAMPING
            )
        return x

    def measure_row_distances(self, x: Array) -> Array:
        """|z - reference| at x, as the largest of each cone; 0 where it is only rounding."""
        distances = np.abs(self.compute_rows(x) - self.reference)
        operands = self.magnitudes @ np.abs(x) + np.abs(self.offset)
        distances[distances <= _CANCELLATION * operands] = 0.0
        in_cones = np.zeros(distances.size, dtype=bool)
        for f, rows in self.functions:
            in_cones[rows] = isinstance(f, ConeIndicator)
        return np.where(in_cones, compute_group_maxima(distances, self.groups), distances)

    def _convert_to_lengths(self, distances: Array, find_limit: Callable[[Array], float]) -> Array:
        """For each variable, the change that moves its rows by about the given distances."""
        (row_units, column_units), weights = self.units, abs(self.equilibrated_matrix)
        totals = (distances > 0) @ weights.power(2)
        distances = distances / row_units
        lengths = np.minimum(distances, _OUTLIER_RATIO * find_limit(distances)) @ weights
        return column_units * lengths / np.where(totals > 0, totals, 1)

    @cached_property
    def _has_own_scale(self) -> bool:
        """False if one point puts all rows at their reference."""
        return bool(self.measure_row_distances(self.center).any())

    @cached_property
    def _central_lengths(self) -> Array:
        """The problem's own scale for each variable.

        That is how far the rows stay from their reference at the center. Where the problem has
        none, the magnitude of the data stands in.
        """
        distances, units = (
            self.measure_row_distances(self.center * self._has_own_scale),
            self.units[1],
        )
        lengths = self._convert_to_lengths(distances, _find_largest_inlier) / units
        if not lengths.any():
            return np.ones(units.size)
        graph = sp.block_array([[None, self.matrix.T], [self.matrix, None]])
        components = connected_components(graph, directed=False)[1][: units.size]
        least = _MIN_LENGTH_SHARE * compute_group_maxima(lengths, components)
        return units * np.maximum(
            np.where(lengths > 0, lengths, compute_lower_median(lengths)), least
        )

    @property
    def base_lengths(self) -> Array:
        """A change of each variable that is small on the problem's own scale, and at most 1."""
        return np.minimum(self._central_lengths, 1.0)

    @property
    def extents(self) -> Array:
        """The magnitudes up to which the rounding of x excuses a violation.

        Without this limit, a point far enough away would satisfy conflicting constraints.
        """
        return 2 * np.abs(self.center) + _MAX_EXTENT * self._central_lengths

    def estimate_lengths(self, x: Array) -> Array:
        """A positive unit for each variable near x."""
        return np.maximum(self.measure_lengths(x), self.base_lengths)

    def measure_lengths(self, x: Array) -> Array:
        """The change of each variable that moves its rows by their distances at x."""
        distances = self.measure_row_distances(x)
        distances[distances < _ACTIVE_SHARE * (self.magnitudes @ self.base_lengths)] = 0.0
        if not self._has_own_scale:  # a constraint's slack then depends only on the choice of x
            distances[self.is_constraint_row] = 0.0
        lengths = self._convert_to_lengths(distances, compute_lower_median)
        # A point far along a direction in which the objective is constant must not raise them.
        return np.minimum(lengths, _OUTLIER_RATIO * self._central_lengths)

    @cached_property
    def usual_magnitude(self) -> float:
        """The median over the terms of the median magnitude of their nonzero data."""
        data = (np.unique(np.abs(self.offset - self.reference)[rows]) for _, rows in self.functions)
        medians = [compute_lower_median(own) for own in data if own.any()]
        return compute_lower_median(np.array(medians)) or 1.0


def _find_largest_inlier(values: Array) -> float:
    """The last value before the first gap above the median. A decaying sequence has no gap."""
    upper = np.sort(values[values >= compute_lower_median(values)])
    is_last = np.append(upper[1:] > _OUTLIER_GAP * upper[:-1], True)
    return float(upper[is_last.argmax()]) if upper.size else 0.0


def compute_lower_median(values: Array) -> float:
    """Of the positive entries; 0 if there is none."""
    positive = values[values > 0]
    return float(np.quantile(positive, 0.5, method="lower")) if positive.size else 0.0
