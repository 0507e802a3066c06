"""Convex functions h that reduce a short vector to a number, applied to many vectors at once.

Arrays have one column per vector, which makes NumPy's reductions fast. The slopes of h form a
bounded set C, the domain of h*, and those of tau h form tau C.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import cvxpy as cp
import numpy as np
from cvxpy import Expression
from scipy.special import rel_entr, softmax, wrightomega

from cvxkernel._arrays import EPS, Array, RowData
from cvxkernel.functions.epigraph import EpigraphBuilder
from cvxkernel.functions.root_finding import find_root


class Inner(Enum):
    """The function that is applied to each entry before the reduction."""

    IDENTITY = auto()
    POS = auto()
    ABS = auto()


class Downdate(NamedTuple):
    """The positive semidefinite matrix diag(diagonal) - vector vector', for each column."""

    diagonal: Array
    vector: Array

    def multiply(self, x: Array) -> Array:
        return self.diagonal * x - self.vector * (self.vector * x).sum(axis=0)


def make_sum_preserving(weights: Array, signs: RowData = 1.0) -> Downdate:
    """The diagonal metric `weights`, restricted to the directions that keep sum(signs * x)."""
    weights = weights * (np.count_nonzero(weights, axis=0) > 1)
    return Downdate(weights, signs * divide_or_zero(weights, np.sqrt(weights.sum(axis=0))))


def divide_or_zero(numerator: RowData, denominator: RowData) -> Array:
    return np.where(denominator != 0, numerator / np.where(denominator != 0, denominator, 1.0), 0.0)


class Reduction(ABC):
    """h. If `slope_sum` is not None, each slope sums to it, so h(x + t) = h(x) + slope_sum t."""

    inner: Inner = Inner.IDENTITY
    is_smooth = False

    @property
    def slope_sum(self) -> float | None:
        return None

    @abstractmethod
    def evaluate(self, x: Array) -> Array: ...

    @abstractmethod
    def solve_prox(self, t: Array, step: Array) -> tuple[Array, Downdate]:
        """The slope at x = t - step * slope, and the Jacobian of t - x. A step may be 0."""

    @abstractmethod
    def compute_gauge(self, s: Array) -> Array:
        """The least tau with s in tau C, if there is one."""

    @abstractmethod
    def project_slopes(self, s: Array) -> Array:
        """The nearest point of C."""

    @abstractmethod
    def build_tangent_metric(self, s: Array) -> Downdate:
        """A metric for steps from s in C that keep its gauge, to first order, and its zeros."""

    def evaluate_conjugate(self, s: Array) -> Array:
        """h*(s), for s in C."""
        return np.zeros(s.shape[1])

    @abstractmethod
    def build_expression(self, X: Expression) -> Expression:
        """h of each row of X."""

    @abstractmethod
    def build_conjugate(
        self, S: Expression, tau: Expression, builder: EpigraphBuilder
    ) -> Expression:
        """A matrix whose row sums are (tau h)*(S[i]), or 0. `tau` is a scalar or one per row."""

    def _apply_inner(self, x: Array) -> Array:
        if self.inner is Inner.IDENTITY:
            return x
        return np.maximum(x, 0.0) if self.inner is Inner.POS else np.abs(x)


def _repeat_columns(tau: Expression, width: int) -> Expression:
    return tau if tau.ndim == 0 else cp.reshape(tau, (tau.size, 1), "F") @ np.ones((1, width))


@dataclass(frozen=True)
class SumLargest(Reduction):
    """The sum of the `count` largest values: `max`, `norm1` and `norm_inf` are special cases."""

    count: float
    inner: Inner = Inner.IDENTITY

    @property
    def slope_sum(self) -> float | None:
        return self.count if self.inner is Inner.IDENTITY else None

    def evaluate(self, x: Array) -> Array:
        x = self._apply_inner(x)
        if self.count == 1:
            return x.max(axis=0)
        return np.clip(self.count - np.arange(len(x)), 0.0, 1.0)[::-1] @ np.sort(x, axis=0)

    def solve_prox(self, t: Array, step: Array) -> tuple[Array, Downdate]:
        signs = np.where(t < 0, -1.0, 1.0) if self.inner is Inner.ABS else 1.0
        t = signs * t
        slopes, is_sum_active = (
            _project_onto_capped_simplex(t, step, self.count),
            np.ones(step.size, dtype=bool),
        )
        if self.slope_sum is None:
            clipped = np.clip(np.nan_to_num(t / step), 0.0, 1.0)
            is_sum_active = clipped.sum(axis=0) > self.count
            slopes = np.where(is_sum_active, slopes, clipped)
        is_free = 1.0 * ((slopes > 0) & (slopes < 1) & (step > 0))
        diagonal, vector = make_sum_preserving(is_free, signs)
        jacobian = Downdate(np.where(is_sum_active, diagonal, is_free), is_sum_active * vector)
        return signs * slopes, jacobian

    def compute_gauge(self, s: Array) -> Array:
        if self.slope_sum is not None:
            return s.sum(axis=0) / self.count
        s = self._apply_inner(s)
        return np.maximum(s.sum(axis=0) / self.count, s.max(axis=0))

    def project_slopes(self, s: Array) -> Array:
        return self.solve_prox(s, np.ones(s.shape[1]))[0]

    def build_tangent_metric(self, s: Array) -> Downdate:
        sizes = np.abs(s)
        slack = sizes if self.count == 1 else np.maximum(np.minimum(sizes, 1 - sizes), 0.0)
        return make_sum_preserving(slack, np.sign(s))

    def build_expression(self, X: Expression) -> Expression:
        X = {Inner.POS: cp.pos, Inner.ABS: cp.abs}.get(self.inner, lambda X: X)(X)
        if self.count == X.shape[1]:
            return cp.sum(X, axis=1)
        return cp.max(X, axis=1) if self.count == 1 else cp.sum_largest(X, self.count, axis=1)

    def build_conjugate(
        self, S: Expression, tau: Expression, builder: EpigraphBuilder
    ) -> Expression:
        if self.inner is Inner.ABS:
            S = cp.abs(S)
        else:
            builder.require(S >= 0)
        if self.count > 1:
            builder.require(S <= _repeat_columns(tau, S.shape[1]))  # noqa: SIM300
        total, bound = cp.sum(S, axis=1), tau if self.count == 1 else self.count * tau
        builder.require(total <= bound if self.slope_sum is None else total == bound)
        return cp.Constant(0.0)


def _project_onto_capped_simplex(t: Array, step: Array, total: float) -> Array:
    """clip(t / step - threshold, 0, 1), with the threshold at which each column sums to `total`."""
    width, rank = len(t), int(np.ceil(total))
    # Relative to the last entry that must be nonzero, the threshold is in [-1, 0].
    pivot = t.max(axis=0) if rank == 1 else np.sort(t, axis=0)[-rank]
    t = np.clip(np.nan_to_num((t - pivot) / step), -1.0, 1.0)
    if total <= 1:  # no cap is active
        sums = np.cumsum(np.sort(t, axis=0)[::-1], axis=0)
        threshold = ((sums - total) / np.arange(1, width + 1)[:, None]).max(axis=0)
    else:  # the sum is linear between the thresholds at which an entry reaches 0 or 1
        knots = np.vstack([t, t - 1])
        order = np.argsort(-knots, axis=0, kind="stable")
        knots = np.take_along_axis(knots, order, axis=0)
        lengths = knots[:-1] - knots[1:]
        free_counts = np.cumsum(np.where(order < width, 1, -1), axis=0)[:-1]
        deficits = total - np.cumsum(free_counts * lengths, axis=0) + free_counts * lengths
        distances = np.where(deficits > 0, np.minimum(lengths, deficits / free_counts), 0.0)
        threshold = knots[0] - distances.sum(axis=0)
    slopes, rounding = t - threshold, 2 * width * EPS
    return np.where(slopes < rounding, 0.0, np.where(slopes > 1 - rounding, 1.0, slopes))


@dataclass(frozen=True)
class EuclideanNorm(Reduction):
    """The 2-norm of x, or with `Inner.POS` that of its positive part."""

    inner: Inner = Inner.ABS

    def _select_entries(self, x: Array) -> Array:
        return np.maximum(x, 0.0) if self.inner is Inner.POS else x

    def evaluate(self, x: Array) -> Array:
        sizes = self._apply_inner(x)
        largest = np.maximum(sizes.max(axis=0), np.finfo(float).tiny)  # squares would underflow
        return largest * np.sqrt(((sizes / largest) ** 2).sum(axis=0))

    def solve_prox(self, t: Array, step: Array) -> tuple[Array, Downdate]:
        norms = self.evaluate(t)
        radii = np.maximum(norms, step)
        slopes, ratios = divide_or_zero(self._select_entries(t), radii), divide_or_zero(step, radii)
        is_used = t > 0 if self.inner is Inner.POS else np.ones(t.shape)
        return slopes, Downdate(is_used * ratios, slopes * np.sqrt(ratios) * (norms > step))

    def compute_gauge(self, s: Array) -> Array:
        return self.evaluate(s)

    def project_slopes(self, s: Array) -> Array:
        return self._select_entries(s) / np.maximum(self.evaluate(s), 1.0)

    def build_tangent_metric(self, s: Array) -> Downdate:
        norms = self.evaluate(s)
        return Downdate((s != 0) * norms, divide_or_zero(s, np.sqrt(norms)))

    def build_expression(self, X: Expression) -> Expression:
        return cp.norm(cp.pos(X) if self.inner is Inner.POS else X, 2, axis=1)

    def build_conjugate(
        self, S: Expression, tau: Expression, builder: EpigraphBuilder
    ) -> Expression:
        if self.inner is Inner.POS:
            builder.require(S >= 0)
        builder.require(cp.norm(S, 2, axis=1) <= tau)
        return cp.Constant(0.0)


@dataclass(frozen=True)
class LogSumExp(Reduction):
    """log(sum(exp(x))), whose conjugate is the negative entropy on the simplex."""

    is_smooth = True

    @property
    def slope_sum(self) -> float:
        return 1.0

    def evaluate(self, x: Array) -> Array:
        largest = x.max(axis=0)
        return largest + np.log(np.exp(x - largest).sum(axis=0))

    def solve_prox(self, t: Array, step: Array) -> tuple[Array, Downdate]:
        # With L = h(x), each slope solves log(slope) + step * slope = t - L.
        t = t - t.max(axis=0)

        def compute_slopes(value: Array, columns: Array) -> tuple[Array, Array]:
            excess = t[:, columns] - value
            moves = wrightomega(excess + np.log(step[columns]))
            return np.where(moves > 1, moves / step[columns], np.exp(excess - moves)), moves

        def compute_residual(value: Array, columns: Array) -> tuple[Array, Array, Array, Array]:
            slopes, moves = compute_slopes(value, columns)
            residual, rounding = 1 - slopes.sum(axis=0), np.full(columns.size, len(t) * EPS)
            return residual, residual, (slopes / (1 + moves)).sum(axis=0), rounding

        slopes = softmax(t, axis=0)
        if step.any():
            value = find_root(
                compute_residual, -step, -step, np.full(step.size, np.log(len(t)) + 1)
            )
            slopes = compute_slopes(value, np.arange(step.size))[0]
            slopes /= slopes.sum(axis=0)
        return slopes, make_sum_preserving(step * slopes / (1 + step * slopes))

    def compute_gauge(self, s: Array) -> Array:
        return s.sum(axis=0)

    def project_slopes(self, s: Array) -> Array:
        s = np.maximum(s, 0.0)  # scaling then keeps the relative precision of small probabilities
        return np.where(s.any(axis=0), divide_or_zero(s, s.sum(axis=0)), 1 / len(s))

    def build_tangent_metric(self, s: Array) -> Downdate:
        """It is also the Hessian of h, at the point whose slope is s."""
        return make_sum_preserving(s)

    def evaluate_conjugate(self, s: Array) -> Array:
        return rel_entr(s, 1.0).sum(axis=0)

    def build_expression(self, X: Expression) -> Expression:
        return cp.log_sum_exp(X, axis=1)

    def build_conjugate(
        self, S: Expression, tau: Expression, builder: EpigraphBuilder
    ) -> Expression:
        builder.require(cp.sum(S, axis=1) == tau)
        totals = _repeat_columns(tau, S.shape[1])
        if not totals.is_constant():
            return cp.rel_entr(S, totals)
        logarithms = np.log(np.where(totals.value > 0, totals.value, 1.0))
        return -cp.entr(S) - cp.multiply(logarithms, S) if logarithms.any() else -cp.entr(S)
