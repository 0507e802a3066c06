"""When a native loop should stop for a certificate. Only the certificate can declare optimality."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from cvxkernel.duality.certificate import Certificate

_MAX_RELATIVE_ROUNDING = 0.1  # of the scale: with more, a point has no correct digit
Status = Enum("Status", ["RUNNING", "CONVERGED", "STALLED", "DIVERGED"])


def is_beyond_precision(certificate: Certificate) -> bool:
    """Whether float64 cannot hold a point that meets the constraints.

    The point violates them although it is already so large that rounding dominates, and the dual
    bound proves that a feasible one is far larger.
    """
    rounding, scale = certificate.rounding, certificate.scale
    return (
        not certificate.feasible
        and rounding > _MAX_RELATIVE_ROUNDING * scale
        and -certificate.gap > scale + rounding
    )


def is_final(certificate: Certificate) -> bool:
    """Whether further iterations are useless."""
    return certificate.ok or is_beyond_precision(certificate)


@dataclass
class TerminationCriterion:
    """Converged at a target gap; stalled after `max_stall_count` iterations without progress."""

    max_stall_count: int
    progress_ratio: float  # progress is a gap below this fraction of `reference_gap`
    reference_gap: float = np.inf
    stall_count: int = 0

    def check(self, gap: float, target_gap: float, may_stall: bool) -> Status:
        """Record one iteration's relative gap. It counts as a stall only if `may_stall`."""
        if gap < self.progress_ratio * self.reference_gap:
            self.reference_gap, self.stall_count = gap, 0
        elif may_stall:
            self.stall_count += 1
        if self.stall_count >= self.max_stall_count:
            return Status.STALLED
        return Status.CONVERGED if gap <= target_gap else Status.RUNNING
