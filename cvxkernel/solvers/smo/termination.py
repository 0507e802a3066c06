"""When a stage of the working-set method ends, judged from the active rows in float32."""

from typing import NamedTuple

import numpy as np

from cvxkernel.duality.standard_certificate import compute_gap_scale
from cvxkernel.problems.standard import StandardForm
from cvxkernel.solvers.settings import MIN_GAP_SCALE
from cvxkernel.solvers.smo.block import Iterate
from cvxkernel.solvers.termination import Status, TerminationCriterion

_GAP_MARGIN = 0.8  # the rest of tol is for the difference between the estimate and the certificate
_PROGRESS_RATIO = 0.8  # smaller changes are within the estimate's fluctuation
_COARSE_GAP = 3e-4  # about the gap at which float32 and shrinking make the estimate unreliable
_MAX_INDEFINITENESS = 10.0  # the largest -p'Qp / lam that rounding explains, relative to the scale
# Evaluating the scale is a pass over all rows. It changes fast at first, and slowly after that.
_EARLY_SCALE_UPDATES, _SCALE_UPDATE_PERIOD = (0, 1, 4), 12
# While the support is being found, the gap need not decrease. Stalls count only below this gap, or
# after this multiple of sqrt(rows) iterations.
_MAX_STALL_GAP, _GRACE_ITERATIONS = 0.1, 50


class KktSummary(NamedTuple):
    """The optimality of the active rows. `flat_count` free rows are within `max_curvature`."""

    gap: float
    infeasibility: float  # relative to the argument scale
    flat_count: int
    max_curvature: float


class StageCriterion:
    """After `check`, `relative_gap` is the larger of the relative gap and the infeasibility."""

    def __init__(self, form: StandardForm, tol: float, max_stall_count: int) -> None:
        self.form, self.tol = form, tol
        self.iteration, self.scale, self.relative_gap = -1, np.inf, np.inf
        self._criterion = TerminationCriterion(max_stall_count, _PROGRESS_RATIO)

    def check(self, iterate: Iterate, kkt: KktSummary, stops_early: bool) -> Status:
        """With `stops_early`, the stage ends at `_COARSE_GAP` if tol is well below that."""
        form, (p, u, beta) = self.form, iterate
        self.iteration += 1
        # Each iteration raises the dual, unless rounding has made the float32 block indefinite.
        if not np.isfinite(kkt.gap) or p @ u > _MAX_INDEFINITENESS * self.scale:
            return Status.DIVERGED
        is_coarse = stops_early and self.tol < 0.2 * _COARSE_GAP
        target_gap = _COARSE_GAP if is_coarse else _GAP_MARGIN * self.tol
        is_due = (
            self.iteration in _EARLY_SCALE_UPDATES or self.iteration % _SCALE_UPDATE_PERIOD == 0
        )
        if is_due or kkt.gap <= target_gap * self.scale:
            z = form.function.project_onto_domain(u + form.Z @ beta)
            values, linear_cost = form.function.evaluate(z), float(form.q @ beta)
            scale = compute_gap_scale(form.function, values, z, p, -0.5 * (p @ u), linear_cost)
            self.scale = max(scale, MIN_GAP_SCALE)
        gap = self.relative_gap = max(kkt.gap / self.scale, kkt.infeasibility)
        may_stall = gap < _MAX_STALL_GAP or self.iteration > _GRACE_ITERATIONS * form.size**0.5
        return self._criterion.check(gap, target_gap, may_stall)
