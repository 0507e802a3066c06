"""The certificate of a point in the standard form.

primal - dual = sum_i [v_i(z_i) + v_i*(p_i) - p_i z_i] + |lam c + P|_K^2 / (2 lam) + beta'(Z'p + q)

These are the Fenchel-Young terms, the stationarity term, and a term that is 0 once p is feasible.
"""

from dataclasses import replace

import numpy as np

from cvxkernel._arrays import EPS, Array, compute_max_abs
from cvxkernel.duality.certificate import (
    Assessment,
    Condition,
    Gap,
    Residual,
    build_certificate,
    measure_slackness,
)
from cvxkernel.duality.declared import DeclaredValue, compute_excess
from cvxkernel.duality.dual_projection import project_multipliers
from cvxkernel.duality.recession import find_recession_direction
from cvxkernel.duality.zero_optimum import ZERO_TOLERANCE, estimate_zero_optimum_scale
from cvxkernel.functions.scalar import ScalarFunction, multiply_extended, select_rows
from cvxkernel.kernels.extended_precision import refine_quadratic_form
from cvxkernel.problems.standard import Point, StandardForm

_SLOPE_TOLERANCE = EPS**0.5  # the relative error of a multiplier that a solver has converged on
_NEGLIGIBLE_SHARE = 1e-3  # of tol: a smaller part of the gap is bounded, and not computed
# A few errors are several times the usual one, and beyond a steep kink one of them is enough. These
# are multiples of the usual error, and the weights of their effects.
_ERROR_TAIL = {8.0: 0.03, 3.0: 0.2, 1.0: 1.0}
ROUNDING_REMEDY = "A larger lam, or data on a smaller scale, would help."
_ZERO_OPTIMUM = "The optimum is the terms' infimum, so the gap is on the scale of the data."


@np.errstate(all="ignore")
def certify_standard_point(
    form: StandardForm,
    point: Point,
    tol: float,
    Kc: Array | None = None,
    declared: DeclaredValue | None = None,
) -> Assessment[Point]:
    """Certify the point.

    `Kc` saves a pass over the kernel if it is at hand in float64. `declared` is the value of the
    user's own slack variables and linear weights, which can be worse than z implies.
    """
    function, gram, lam, (c, beta, given_p) = form.function, form.gram, form.lam, point

    # The primal objective, at the nearest z in the losses' domains.
    Kc = gram.multiply(c) if Kc is None else Kc
    z = form.compute_rows(Kc, beta)
    feasible_z = function.project_onto_domain(z)
    losses, squared_norm = (
        function.evaluate(feasible_z),
        gram.operator.compute_quadratic_form(c, Kc)[0],
    )
    penalty, linear_cost = 0.5 * lam * squared_norm, float(form.q @ beta)
    primal = float(losses.sum() + penalty + linear_cost + form.constant)

    # Feasible multipliers, without which there is no bound.
    outliers, outlier_slopes = find_outlier_slopes(function, losses, feasible_z, given_p)
    given_p = given_p.copy()
    given_p[outliers] = outlier_slopes
    feasible_p = project_multipliers(form, given_p)
    p = function.project_onto_conjugate_domain(given_p) if feasible_p is None else feasible_p
    scale = compute_gap_scale(function, losses, feasible_z, p, max(penalty, 0.0), linear_cost)
    negligible = _NEGLIGIBLE_SHARE * tol * scale

    # The terms of the gap.
    row_gaps = function.compute_fenchel_young_gap(feasible_z, p)
    is_exact = np.abs(p[outliers] - outlier_slopes) <= 4 * EPS * np.abs(outlier_slopes)
    row_gaps[outliers[is_exact]] = 0.0
    fenchel_young, fenchel_young_rounding = row_gaps.T
    mismatch = gram.operator.merge_duplicates(lam * c + form.apply_row_map_transpose(p))
    stationarity, stationarity_rounding = _compute_stationarity(form, mismatch, negligible)
    imbalance, violations = float(beta @ (form.Z.T @ p + form.q)), feasible_z - z
    gap = (
        np.inf
        if feasible_p is None
        else fenchel_young.sum() + stationarity + imbalance + p @ violations
    )
    magnitude = np.abs(losses).sum() + abs(linear_cost) + abs(form.constant)
    excess = 0.0 if declared is None else compute_excess(declared, primal, magnitude)
    error = (
        fenchel_young.sum()
        + abs(stationarity)
        + abs(imbalance)
        + np.abs(p * violations).sum()
        + abs(excess)
    )

    # Their rounding. The last part shifts primal and dual alike, and so the value.
    z_errors = estimate_row_errors(form, point, z)
    rounding = fenchel_young_rounding.sum() + stationarity_rounding
    rounding += _estimate_error_effect(function, feasible_z, p, z_errors, negligible)
    rounding += 0.25 * np.linalg.norm(p * z_errors)
    min_row_scales = 16 * z_errors / ZERO_TOLERANCE  # on a smaller scale, rounding would count

    notes, slope_scale, zero_scale = list(gram.notes), compute_max_abs(p), None
    if not (error + rounding <= tol * scale and compute_max_abs(p - given_p) <= tol * slope_scale):
        zero_scale = estimate_zero_optimum_scale(
            form, Point(c, beta, p), feasible_z, squared_norm, min_row_scales, tol
        )
    if zero_scale is not None:
        slope_scale, scale = max(slope_scale, zero_scale.slope), max(scale, zero_scale.objective)
        notes.append(_ZERO_OPTIMUM)

    # The conditions, each relative to its scale.
    unit = scale if scale > 0 else np.finfo(float).tiny
    fenchel_young = fenchel_young / unit
    repairs = np.abs(p - given_p) / (max(slope_scale, compute_max_abs(given_p)) or 1.0)
    balance = ", sum(P) = 0" if form.has_bias_only and not form.q.any() else ", Z'P + q = 0"
    misfits = np.abs(gram.multiply(mismatch)) / lam if stationarity > tol * scale else None
    residuals = [
        Residual.measure(
            Condition.FENCHEL_YOUNG, "v(z) + v*(P) = P z", fenchel_young.sum(), tol, fenchel_young
        ),
        Residual.measure(
            Condition.DUAL_FEASIBILITY,
            "v*(P) finite" + (balance if beta.size else ""),
            np.inf if feasible_p is None else repairs.max(),
            tol,
            repairs,
        ),
        Residual.measure(
            Condition.STATIONARITY,
            "K(lam c + P) = 0",
            (abs(stationarity) + abs(excess)) / unit,
            tol,
            misfits,
        ),
    ]
    has_constraints = any(block.is_constraint for block in form.blocks)
    if has_constraints or not function.is_finite or (declared and declared.violation):
        relative = np.abs(violations) / function.compute_row_scales(
            z, compute_max_abs(Kc), min_row_scales
        )
        worst = max(relative.max(), 0.0 if declared is None else declared.violation)
        residuals.append(
            Residual.measure(Condition.PRIMAL_FEASIBILITY, "v(z) finite", worst, tol, relative)
        )
    if has_constraints:
        residuals += _list_saddle_point_conditions(form, fenchel_young, stationarity / unit, tol)
    numbers = Gap(primal + excess, primal - gap, gap + excess, error, rounding, scale)
    certificate = build_certificate(form.sense, numbers, tol, residuals, notes, ROUNDING_REMEDY)
    if (direction := find_recession_direction(form, feasible_p)) is not None:
        certificate = replace(
            certificate, ok=False, notes=(*certificate.notes, direction.explain(form))
        )
    return Assessment(
        Point(c, beta, p), z, certificate, zero_scale is not None and not form.q.any()
    )


def compute_gap_scale(
    function: ScalarFunction, losses: Array, z: Array, p: Array, penalty: float, linear_cost: float
) -> float:
    """primal - L, limited so that neither an outlier nor a translation increases it.

    L is the sum of the terms' infima. Terms without one, and the linear cost, count as
    |sum of p z + q'beta|.
    """
    is_bounded = np.isfinite(function.infimum)
    excess = np.minimum(np.maximum(losses - function.infimum, 0.0), function.max_inlier_excess)
    if is_bounded.all() and linear_cost == 0:
        return float(excess.sum() + penalty)
    total_excess = np.where(is_bounded, excess, 0.0).sum()
    linear_part = abs(np.where(is_bounded, 0.0, p * z).sum() + linear_cost)
    # At an optimum, sum(p z) + q'beta = -2 penalty. More than this bound is an offset in z.
    bound = 2 * (penalty + total_excess + np.sum(np.abs(p) * function.inlier_range))
    return float(total_excess + penalty + min(linear_part, bound))


def find_outlier_slopes(
    function: ScalarFunction, losses: Array, z: Array, p: Array
) -> tuple[Array, Array]:
    """The outlier rows whose multiplier approximates the slope at z, and those slopes.

    With the slope as its multiplier, a row's Fenchel-Young term is exactly 0. Evaluating the term
    would instead multiply the error in p by the outlier's distance.
    """
    is_outlier = losses - function.infimum > function.max_inlier_excess
    rows = np.flatnonzero(is_outlier & np.logical_not(function.is_coupled))
    if rows.size == 0:
        return rows, p[rows]
    ends = (select_rows(end, rows) for end in function.conjugate_domain[:2])
    slopes = np.clip(function.select_rows(rows).evaluate_derivatives(z[rows]).right, *ends)
    is_close = np.abs(p[rows] - slopes) < _SLOPE_TOLERANCE * np.abs(slopes)
    return rows[is_close], slopes[is_close]


def estimate_row_errors(form: StandardForm, point: Point, z: Array) -> Array:
    """An estimate of the rounding error in each z."""
    errors = form.gram.operator.estimate_product_error(point.c)
    errors = errors if form.A is None else abs(form.A) @ errors
    return errors + EPS * (np.abs(z) + np.abs(form.Z) @ np.abs(point.beta))


def _compute_stationarity(
    form: StandardForm, mismatch: Array, negligible: float
) -> tuple[float, float]:
    """|mismatch|_K^2 / (2 lam) and its error. Negligible entries are only bounded."""
    norms = np.sqrt(form.gram.diagonal) * np.abs(mismatch)
    negligible_norm = np.sqrt(2 * form.lam * negligible)
    if norms.sum() <= negligible_norm:
        return 0.0, float(norms.sum()) ** 2 / (2 * form.lam)
    is_omitted = norms <= _NEGLIGIBLE_SHARE * negligible_norm / norms.size
    omitted_norm = norms[is_omitted].sum()
    max_error = 100 * negligible_norm**2  # a tenth of tol, as a value of |mismatch|_K^2
    value, error = refine_quadratic_form(form.gram, np.where(is_omitted, 0.0, mismatch), max_error)
    error += omitted_norm * (2 * abs(value) ** 0.5 + omitted_norm)
    return value / (2 * form.lam), error / (2 * form.lam)


def _estimate_error_effect(
    function: ScalarFunction, z: Array, p: Array, z_errors: Array, negligible: float
) -> float:
    """By how much the Fenchel-Young terms could rise if each z were off by its error."""
    slopes = function.conjugate_domain
    # An error falls on the costlier side of z only half of the time.
    bound = 0.5 * float(np.sum((slopes.upper - slopes.lower) * z_errors))
    if bound <= negligible:
        return bound
    weighted: list[Array] = []
    for multiple, weight in _ERROR_TAIL.items():
        above, below = (
            function.compute_subdifferential(function.project_onto_domain(z + step * z_errors))
            for step in (multiple, -multiple)
        )
        rates = np.maximum(
            np.where(above.right < np.inf, above.right - p, np.abs(p)),
            np.where(below.left > -np.inf, p - below.left, np.abs(p)),
        )
        effects = 0.5 * multiply_extended(np.maximum(rates, 0.0), z_errors)
        if not weighted and effects.sum() <= negligible:
            return float(effects.sum())
        weighted.append(weight * effects)
    return float(np.max(weighted, axis=0).sum())


def _list_saddle_point_conditions(
    form: StandardForm, row_gaps: Array, stationarity: float, tol: float
) -> list[Residual]:
    """The same relative gap, split as in the saddle-point theorem for problems with constraints."""
    is_constraint = np.repeat([b.is_constraint for b in form.blocks], [b.size for b in form.blocks])
    slackness, others = (
        np.where(is_constraint, row_gaps, 0.0),
        np.where(is_constraint, 0.0, row_gaps),
    )
    return [
        Residual.measure(
            Condition.LAGRANGIAN_OPTIMALITY,
            "x minimises L",
            others.sum() + stationarity,
            tol,
            others,
        ),
        measure_slackness(slackness, tol),
    ]
