"""The dual's equations Z'p + q = 0: projection onto them, and the optimal bias."""

import numpy as np

from cvxkernel._arrays import EPS, Array, compute_max_abs
from cvxkernel.duality.conditioning import get_coordinates
from cvxkernel.duality.linear_programs import ROUNDING_TOLERANCE
from cvxkernel.functions.block_diagonal import BlockDiagonal
from cvxkernel.functions.root_finding import HUGE, find_root
from cvxkernel.functions.rowwise import RowwiseFunction, list_parts
from cvxkernel.problems.standard import StandardForm

# Each step clips to the bounds, and so removes only a share of the imbalance.
_MAX_INTERIOR_STEPS, _MAX_STEPS = 12, 60
_MAX_BLOCKING_ROUNDS = 8  # each fixes the rows that the step would push past their bounds
_ROWWISE_RANK_TOLERANCE = 1e-12  # above the rounding of the metric's null directions


@np.errstate(all="ignore")
def project_multipliers(form: StandardForm, p: Array) -> Array | None:
    """p moved a short way into the dual's feasible set; None if that set seems empty."""
    Z, q = form.Z, form.q
    p = form.function.project_onto_conjugate_domain(p)

    def is_balanced(p: Array) -> bool:
        magnitude = np.abs(Z.T) @ np.abs(p) + np.abs(q)
        return bool((np.abs(Z.T @ p + q) <= ROUNDING_TOLERANCE * magnitude).all())

    if not np.isfinite(p).all():
        return None
    if is_balanced(p):
        return p
    # Moving a row off its bound raises the gap to first order, so interior rows move first.
    if not form.function.is_separable:
        projected = p
        for _ in range(_MAX_INTERIOR_STEPS):
            if is_balanced(projected := _take_rowwise_step(form, projected)):
                return projected
    slack = _compute_slack(form, p)
    for weights in (slack, np.ones(p.size)):
        projected = p
        for _ in range(_MAX_INTERIOR_STEPS if weights is slack else _MAX_STEPS):
            projected, has_changed = _take_projection_step(form, projected, weights)
            if is_balanced(projected):
                return projected
            if not has_changed:
                break
    zero = np.zeros(p.size)
    return (
        zero
        if not q.any() and not form.function.project_onto_conjugate_domain(zero).any()
        else None
    )


def _compute_slack(form: StandardForm, p: Array) -> Array:
    domain = form.function.conjugate_domain
    return np.minimum(np.minimum(p - domain.lower, domain.upper - p), np.abs(p))


def _take_rowwise_step(form: StandardForm, p: Array) -> Array:
    """Cancel the imbalance by least squares, in a metric that respects each group's domain."""
    coordinates, slack = get_coordinates(form), np.maximum(_compute_slack(form, p), 0.0)
    metric = BlockDiagonal.concatenate(
        [
            part.build_interior_metric(p[rows])
            if isinstance(part, RowwiseFunction)
            else BlockDiagonal(slack[rows])
            for part, rows in list_parts(form.function, form.size)
        ]
    )
    directions = metric.multiply(coordinates.Z)
    if not np.isfinite(normal_matrix := coordinates.Z.T @ directions).all():
        return p
    imbalance = (form.Z.T @ p + form.q) @ coordinates.transform
    shift = np.linalg.lstsq(normal_matrix, imbalance, rcond=_ROWWISE_RANK_TOLERANCE)[0]
    return form.function.project_onto_conjugate_domain(p - directions @ shift)


def _take_projection_step(form: StandardForm, p: Array, weights: Array) -> tuple[Array, bool]:
    """Cancel the imbalance by least squares among the rows that no bound blocks."""
    coordinates, domain = get_coordinates(form), form.function.conjugate_domain
    Z, imbalance = coordinates.Z, (form.Z.T @ p + form.q) @ coordinates.transform
    for _ in range(_MAX_BLOCKING_ROUNDS):
        normal_matrix = (Z.T * weights) @ Z
        if not np.isfinite(normal_matrix).all():
            return p, False
        shift = np.linalg.lstsq(normal_matrix, imbalance, rcond=1e-14)[0]
        step = -weights * (Z @ shift)
        is_blocked = (step > 0) & (p >= domain.upper) | (step < 0) & (p <= domain.lower)
        if not is_blocked.any():
            break
        weights = np.where(is_blocked, 0.0, weights)
    projected = form.function.project_onto_conjugate_domain(p + step)
    projected = np.where(
        np.abs(projected) <= 4 * EPS * np.abs(p),
        form.function.project_onto_conjugate_domain(0 * p),
        projected,
    )
    return projected, not np.array_equal(projected, p)


@np.errstate(all="ignore")
def compute_optimal_bias(form: StandardForm, u: Array) -> float:
    """For one unpenalised variable: the middle of its best values when z = u + Z beta."""
    function, column, cost = form.function, form.Z[:, 0], form.q[0]
    is_used = column != 0
    ends = np.array([(end - u) / column for end in function.domain])
    ends = np.where(column > 0, ends, ends[::-1])[:, is_used]
    lowest, highest = ends[0].max(initial=-np.inf), ends[1].min(initial=np.inf)
    if lowest >= highest or not is_used.any():
        return float(0.5 * (lowest + highest)) if is_used.any() else 0.0

    def find_interval_end(side: float) -> float:
        """The end of the best interval: a slope within rounding of zero counts as still inside."""

        def evaluate_slope(beta: Array, rows: Array) -> tuple[Array, Array, Array, Array]:
            derivatives = function.evaluate_derivatives(
                function.project_onto_domain(u + column * beta)
            )
            slopes = (
                column[is_used] * derivatives.left[is_used],
                column[is_used] * derivatives.right[is_used],
            )
            left, right = np.minimum(*slopes), np.maximum(*slopes)
            rounding = 8 * EPS * (compute_max_abs(left) * left.size**0.5 + abs(cost))
            curvature = (column**2 * derivatives.curvature)[is_used].sum()
            parts = left.sum() + cost - side * rounding, right.sum() + cost - side * rounding
            return *np.atleast_1d(*parts, curvature), np.full(1, 0.5 * rounding * (curvature > 0))  # type: ignore[return-value]

        return float(
            find_root(evaluate_slope, np.zeros(1), np.array([lowest]), np.array([highest]))[0]
        )

    low, high = find_interval_end(-1.0), find_interval_end(1.0)
    finite = [end for end in (low, high) if abs(end) < 1e-30 * HUGE]
    return float(np.mean(finite)) if finite else 0.0
