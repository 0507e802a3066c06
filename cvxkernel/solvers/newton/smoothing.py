"""The smooth approximations of the losses that Newton's method minimises."""

from collections.abc import Callable

import numpy as np

from cvxkernel._arrays import EPS, Array
from cvxkernel.functions.block_diagonal import BlockDiagonal
from cvxkernel.functions.plq import PLQ, convert_to_plq
from cvxkernel.functions.rowwise import RowwiseFunction, list_parts
from cvxkernel.functions.scalar import ScalarFunction

SmoothLoss = Callable[[Array], tuple[Array, BlockDiagonal]]  # z -> first and second derivatives
_MAX_RAMP_ENTRIES = 2**18  # larger arrays leave the CPU cache, and the prox is then as fast
# f'' is unbounded at a breakpoint if its mean over the first of these relative distances exceeds
# that over a distance the second times larger by the third.
_NEAR_DISTANCE, _DISTANCE_RATIO, _MAX_CURVATURE_RATIO = 1e-9, 1e6, 30.0


def is_smooth(function: ScalarFunction, size: int) -> bool:
    """Whether f is finite, with a moderate second derivative even next to its breakpoints."""
    if not function.is_finite:
        return False
    if isinstance(function, RowwiseFunction):
        return function.reduction.is_smooth and is_smooth(function.outer, function.shape[0])
    if (plq := convert_to_plq(function)) is not None:
        return bool(np.isfinite(plq.curvatures).all())
    scale = function.estimate_argument_scale(np.zeros(size))

    def estimate_curvature(x: Array, distance: Array) -> Array:
        """The mean f'' around x. Rounding may hide a kink from the slopes at x itself."""
        above, below = (function.compute_subdifferential(x + side * distance) for side in (1, -1))
        return (above.right - below.left - 8 * EPS * np.abs(above.right)) / distance

    for x, _, _ in function.breakpoint_slopes:
        x = np.broadcast_to(x, size)
        distance = np.maximum(_NEAR_DISTANCE * scale, 8 * EPS * np.abs(x))
        far_curvature = np.maximum(estimate_curvature(x, _DISTANCE_RATIO * distance), 0.0)
        if np.any(estimate_curvature(x, distance) > _MAX_CURVATURE_RATIO * far_curvature):
            return False
    return not function.has_unlisted_kinks


class Smoother:
    """Elementwise losses are smoothed together; next to row-wise ones, each term by itself."""

    def __init__(self, function: ScalarFunction, size: int) -> None:
        parts = list_parts(function, size)
        self._terms = [(_TermSmoother(f, rows.stop - rows.start), rows) for f, rows in parts]
        self.is_smooth = all(term.is_smooth for term, _ in self._terms)

    def build_envelope(self, p: Array, penalty_parameter: float) -> SmoothLoss:
        losses = [(f.build_envelope(p[rows], penalty_parameter), rows) for f, rows in self._terms]

        def differentiate(z: Array) -> tuple[Array, BlockDiagonal]:
            slopes, curvatures = zip(*(loss(z[rows]) for loss, rows in losses), strict=True)
            return np.concatenate(slopes), BlockDiagonal.concatenate(curvatures)

        return losses[0][0] if len(losses) == 1 else differentiate


class _TermSmoother:
    def __init__(self, function: ScalarFunction, size: int) -> None:
        self.function, self.is_smooth = function, is_smooth(function, size)
        plq = convert_to_plq(function)
        self._ramps = _RampSum(plq) if plq and len(plq.x) * size <= _MAX_RAMP_ENTRIES else None

    def build_envelope(self, p: Array, penalty_parameter: float) -> SmoothLoss:
        """The Moreau envelope of each loss around the multipliers p; a smooth loss as it is."""
        if self._ramps and not self.is_smooth:
            return self._ramps.build_envelope(p, penalty_parameter)
        if isinstance(function := self.function, RowwiseFunction):
            if self.is_smooth:
                return function.compute_hessian
            return lambda z: function.differentiate_envelope(z, p, penalty_parameter)

        def differentiate(z: Array) -> tuple[Array, BlockDiagonal]:
            if self.is_smooth:
                derivatives = self.function.compute_subdifferential(z)
                return derivatives.right, BlockDiagonal(derivatives.curvature)
            _, slope, curvature = self.function.compute_prox(z, p, penalty_parameter)
            return slope, BlockDiagonal(1 / (1 / penalty_parameter + 1 / curvature))

        return differentiate


class _RampSum:
    """A PLQ's slope as a sum of clipped lines, which takes a tenth of the prox's NumPy calls.

    Each line passes through its point (x, s) with s nearest to 0, so that small multipliers keep
    their relative precision.
    """

    def __init__(self, plq: PLQ) -> None:
        rising = np.flatnonzero(plq.curvatures.any(axis=1))
        curvatures, infinity = plq.curvatures[rising], np.full_like(plq.s[:1], np.inf)
        ends = np.concatenate([-infinity, plq.s, infinity])
        lower, upper, vertex = ends[rising], ends[rising + 1], np.maximum(rising - 1, 0)
        self.base_slope = plq.project_onto_conjugate_domain(0.0)
        self.inverse_curvatures, self.s = 1 / curvatures, np.clip(0.0, lower, upper)
        dx = np.where(curvatures > 0, (self.s - plq.s[vertex]) * self.inverse_curvatures, 0.0)
        self.x, self.lower, self.upper = plq.x[vertex] + dx, lower - self.s, upper - self.s

    def build_envelope(self, p: Array, penalty_parameter: float) -> SmoothLoss:
        curvatures = 1 / (1 / penalty_parameter + self.inverse_curvatures)
        shift = (p - self.s) / penalty_parameter

        def differentiate(z: Array) -> tuple[Array, BlockDiagonal]:
            lines = curvatures * (z - self.x + shift)
            ramps = np.minimum(np.maximum(lines, self.lower), self.upper)
            curvature = (curvatures * (ramps == lines)).max(axis=0, initial=0.0)
            return self.base_slope + ramps.sum(axis=0), BlockDiagonal(curvature)

        return differentiate
