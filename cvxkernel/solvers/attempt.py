"""What one run of a solver gave."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from cvxkernel.duality.certificate import Assessment, Certificate

NATIVE = "NATIVE"


class Attempt(NamedTuple):
    """`reported` is the solver's status for the primal. `assessment` is None without a point."""

    solver: str
    form: str
    reported: str
    assessment: Assessment[Any] | None = None
    note: str = ""

    @property
    def certificate(self) -> Certificate | None:
        return None if self.assessment is None else self.assessment.certificate

    @property
    def ok(self) -> bool:
        return bool(self.certificate)

    @property
    def max_relative_residual(self) -> float:
        return np.inf if self.certificate is None else self.certificate.max_relative_residual


def select_best(attempts: Iterable[Attempt]) -> Attempt:
    return min(attempts, key=lambda a: (1,) if a.certificate is None else (0, *a.certificate.rank))
