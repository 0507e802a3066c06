"""The certificates of a batch, from one evaluation of the losses on all of its entries.

The gap, its rounding and its scale are those of `standard_certificate`, summed for each problem.
Nothing is repaired here, and no optimum of zero is recognised: a problem that needs either is not
certified, and the caller passes it to `certify_standard_point`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cvxkernel._arrays import EPS, Array, RowData
from cvxkernel.duality.certificate import (
    Certificate,
    Condition,
    Gap,
    Residual,
    build_certificate,
)
from cvxkernel.duality.linear_programs import ROUNDING_TOLERANCE
from cvxkernel.functions.scalar import ScalarFunction, select_rows
from cvxkernel.problems.batch import Batch

_ERROR_MULTIPLE = 8.0  # of the usual error of a z: the farthest at which a kink can matter
_NEGLIGIBLE_SHARE = 0.1  # of tol: a smaller bound on the effect of those errors is not refined


class BatchPoint(NamedTuple):
    """p and u = K c for each entry, with c = -p / lam, and the bias of each problem."""

    p: Array
    u: Array
    bias: Array


@dataclass(frozen=True, eq=False)
class BatchCertificate:
    """`ok` and each field of `numbers` have one value for each problem of `batch`."""

    batch: Batch
    ok: Array
    numbers: Gap
    row_gaps: Array
    stationarity: Array
    repairs: Array
    tol: float

    def build_certificate(self, index: int) -> Certificate:
        """The `Certificate` of problem `index`, which must be `ok`."""
        numbers, tol = Gap(*(np.asarray(field)[index] for field in self.numbers)), self.tol
        entries = self.batch.get_entries(index, index + 1)
        gaps, repairs = self.row_gaps[entries] / numbers.scale, self.repairs[entries]
        stationarity = self.stationarity[index] / numbers.scale
        feasibility = "v*(P) finite" + (", sum(P) = 0" if self.batch.has_bias else "")
        residuals = [
            Residual.measure(Condition.FENCHEL_YOUNG, "v(z) + v*(P) = P z", gaps.sum(), tol, gaps),
            Residual.measure(Condition.DUAL_FEASIBILITY, feasibility, repairs.max(), tol, repairs),
            Residual.measure(Condition.STATIONARITY, "K(lam c + P) = 0", stationarity, tol),
        ]
        return build_certificate(1.0, numbers, tol, residuals, list(self.batch.gram.notes), "")


def is_certifiable(function: ScalarFunction) -> bool:
    """Whether each loss is finite everywhere and bounded below."""
    return function.is_finite and bool(np.isfinite(function.infimum).all())


@np.errstate(all="ignore")
def certify_batch(
    batch: Batch, lam: float, point: BatchPoint, entry_error: RowData, tol: float
) -> BatchCertificate:
    """Certify each problem, for a function that `is_certifiable`.

    `point.u` must be a float64 product, whose error `KernelOperator.entry_error` describes.
    """
    (given_p, u, bias), terms, sum_by_problem = point, batch.terms, batch.sum_by_problem
    function, diagonal = batch.function.select_rows(terms), batch.gram.diagonal[batch.rows]
    lower, upper = (select_rows(end, terms) for end in batch.function.conjugate_domain[:2])
    c, entry_bias = given_p / -lam, batch.repeat_by_entry(bias)

    # The primal objective and its scale.
    z = u + entry_bias
    losses, penalty = function.evaluate(z), 0.5 * lam * sum_by_problem(c * u)
    excess = np.maximum(losses - select_rows(batch.function.infimum, terms), 0.0)
    excess = np.minimum(excess, select_rows(batch.function.max_inlier_excess, terms))
    primal = sum_by_problem(losses) + penalty
    scale = sum_by_problem(excess) + np.maximum(penalty, 0.0)

    # Feasibility of the multipliers.
    p = np.minimum(np.maximum(given_p, lower), upper)
    magnitudes, total = np.abs(p), sum_by_problem(p)
    is_balanced = np.abs(total) <= ROUNDING_TOLERANCE * sum_by_problem(magnitudes)
    if not batch.has_bias:
        is_balanced = bias == 0
    elif batch.function.has_open_conjugate_domain:  # no minimiser if all slopes have one sign
        ends = (sum_by_problem(np.broadcast_to(end, p.size)) for end in (-lower, upper))
        is_balanced &= np.minimum(*ends) > 0
    shifts, max_magnitude = np.abs(p - given_p), np.maximum.reduceat(magnitudes, batch.offsets[:-1])
    repairs = shifts / batch.repeat_by_entry(np.where(max_magnitude > 0, max_magnitude, 1.0))

    # The terms of the gap. The triangle inequality bounds the stationarity term.
    row_gaps, row_rounding = function.compute_fenchel_young_gap(z, p).T
    norms = np.sqrt(diagonal)
    stationarity = sum_by_problem(norms * (shifts + EPS * magnitudes)) ** 2 / (2 * lam)
    fenchel_young, imbalance = sum_by_problem(row_gaps), bias * total
    gap, error = fenchel_young + imbalance, fenchel_young + np.abs(imbalance)

    # Their rounding.
    product_errors = entry_error * np.sqrt(sum_by_problem(diagonal * c * c))
    z_errors = EPS * (norms * batch.repeat_by_entry(product_errors) + abs(z) + abs(entry_bias))
    effect = 0.5 * sum_by_problem((upper - lower) * z_errors)
    if not (effect <= _NEGLIGIBLE_SHARE * tol * scale).all():
        steps = _ERROR_MULTIPLE * z_errors
        above, below = (function.compute_subdifferential(z + step) for step in (steps, -steps))
        rates = np.maximum(np.maximum(above.right - p, p - below.left), 0.0)
        effect = np.fmin(effect, 0.5 * sum_by_problem(rates * z_errors))
    rounding = sum_by_problem(row_rounding) + stationarity + effect
    rounding += 0.25 * np.sqrt(sum_by_problem((p * z_errors) ** 2))

    ok = (error + rounding <= tol * scale) & (scale > 0) & np.isfinite(primal + scale)
    ok &= is_balanced & (np.maximum.reduceat(repairs, batch.offsets[:-1]) <= tol)
    numbers = Gap(primal, primal - gap, gap, error, rounding, scale)  # type: ignore[arg-type]
    return BatchCertificate(batch, ok, numbers, row_gaps, stationarity, repairs, tol)
