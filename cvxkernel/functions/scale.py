"""Estimates of the scale of a scalar function's argument, from its breakpoints.

The breakpoints of a loss lie at or near the targets, so they give the scale of the data.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cvxkernel._arrays import EPS, Array, RowData, compute_max_abs

# The fractions of the breakpoints that may be outliers. The next applies if the rest are all equal.
_OUTLIER_FRACTIONS = 0.2, 0.05, 0.01, 0.0
_MAX_SPREAD = 20.0  # in units of `inlier_range`; the whole range of light-tailed targets is less
_ROUNDING_TOLERANCE = 8 * EPS  # a smaller relative distance between breakpoints is rounding error


class _BreakpointStatistics(NamedTuple):
    """The spread of the finite breakpoints, and two order statistics of their nonzero |values|."""

    spread: float
    lower_quartile: float
    min_magnitude: float


class ArgumentScaleMixin(ABC):
    """Scale estimates for any class that has breakpoints."""

    @property
    @abstractmethod
    def breakpoints(self) -> list[RowData]: ...

    @property
    def has_scale(self) -> bool:
        """Whether some breakpoint is nonzero."""
        return self._statistics.spread > 0

    def estimate_argument_scale(self, z: Array) -> float:
        """The spread of the breakpoints, unless z is far smaller than that."""
        spread, lower_quartile, _ = self._statistics
        return min(spread, max(compute_max_abs(z), lower_quartile)) or compute_max_abs(z) or 1.0

    def compute_row_scales(
        self, z: Array, common_magnitude: float = 0.0, rounding_unit: RowData = 0.0
    ) -> Array:
        """The scale of each row's z. A large value in one row does not increase that of another.

        `common_magnitude` is the magnitude of an addend that all rows have. An offset in z raises
        the scale no further than `rounding_unit`, on which its rounding error is negligible.
        """
        min_scale = max(min(self._statistics.min_magnitude or 1.0, 1.0), common_magnitude)
        max_scale = max(_MAX_SPREAD * np.max(self.inlier_range) or np.inf, common_magnitude)
        scales = np.minimum(self.estimate_argument_scale(z), np.maximum(np.abs(z), min_scale))
        return np.minimum(scales, np.maximum(max_scale, rounding_unit))

    @cached_property
    def inlier_range(self) -> RowData:
        """The length of the shortest interval that contains most breakpoints.

        Neither a translation nor an outlier increases it. If all breakpoints are equal, it is
        their magnitude, up to 1.
        """
        points = np.sort(self._list_finite_breakpoints())
        count_per_row = sum(np.size(x) > 1 and np.isfinite(x).any() for x in self.breakpoints)
        for fraction in _OUTLIER_FRACTIONS if points.size else ():
            outlier_count = max(int(fraction * points.size), count_per_row)
            outlier_count = min(outlier_count, (points.size - 1) // 2)
            starts, ends = points[: outlier_count + 1], points[points.size - outlier_count - 1 :]
            shortest = np.argmin(ends - starts)
            length = ends[shortest] - starts[shortest]
            if length > _ROUNDING_TOLERANCE * abs(ends[shortest]):
                return float(length)
        return min(compute_max_abs(points), 1.0)

    @cached_property
    def _statistics(self) -> _BreakpointStatistics:
        points = self._list_finite_breakpoints()
        magnitudes = np.unique(np.abs(points[points != 0]))
        if magnitudes.size == 0:
            return _BreakpointStatistics(0.0, 0.0, 0.0)
        spread = min(float(np.ptp(points)), _MAX_SPREAD * float(np.max(self.inlier_range)))
        if spread <= _ROUNDING_TOLERANCE * magnitudes[-1]:
            spread = float(magnitudes[-1])
        return _BreakpointStatistics(spread, magnitudes[magnitudes.size // 4], magnitudes[0])

    def _list_finite_breakpoints(self) -> Array:
        points = np.concatenate([np.ravel(x) for x in self.breakpoints])
        return points[np.isfinite(points)]
