"""`ck.regularity`: whether the conditions hold under which a multiplier must exist."""

from dataclasses import dataclass
from typing import Any

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import Array, make_consecutive_slices
from cvxkernel._reports import format_html_report, format_text_report
from cvxkernel.functions.plq import convert_to_plq
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.parsing.parser import parse_problem
from cvxkernel.solvers.solve import make_formulation

_STRICT = "The regularity condition holds, so there is no duality gap and a multiplier exists."
_BOUNDARY = "The problem is feasible, but not strictly, so a multiplier need not exist."
_UNREPRESENTABLE = (
    " K is positive definite on distinct points, so it reaches the witness's values, though "
    "float64 cannot hold the c."
)
_POLYHEDRAL = (
    "The problem is feasible, but not strictly, so (CQ) fails. Its constraints are polyhedral, "
    "so with terms that are finite on them a multiplier exists all the same."
)


@dataclass(frozen=True, eq=False, repr=False)
class Regularity:
    """The verdict on (CQ) and Slater's condition.

    Attributes:
        verdict: "strict", "boundary", "infeasible" or "undecided".
        margin: The witness's distance from the bounds; inf if none is needed, < 0 if infeasible.
            It is not sought beyond the scale of the data.
        witness: If feasible, a value for each variable, or under "Kc" the values that K c can
            take where float64 cannot hold such a c. If infeasible, the multipliers by which the
            constraints add up to a contradiction, under each constraint's name.
        reason: The verdict in words.
    """

    verdict: str
    margin: float
    witness: dict[Any, Array] | None
    reason: str

    def _list_lines(self) -> list[str]:
        margin = f"; the constraints leave a margin of {self.margin:.6g}"
        return [
            f"Regularity: {self.verdict}" + margin * bool(np.isfinite(self.margin)),
            self.reason,
        ]

    def __repr__(self) -> str:
        return format_text_report(self._list_lines(), [], [])

    def _repr_html_(self) -> str:
        return format_html_report(self._list_lines(), [], [])


def regularity(problem: cp.Problem) -> Regularity:
    """Test (CQ) for the terms, and Slater's condition for the constraints that are not affine.

    Examples:
        >>> import cvxpy as cp
        >>> x = cp.Variable()
        >>> regularity(cp.Problem(cp.Minimize(x), [x**2 <= 0])).verdict
        'boundary'
    """
    formulation = make_formulation(parse_problem(problem))
    diagnosis, terms = formulation.maximize_margin(), formulation.recovery.terms
    if diagnosis.conflict is not None:
        spans = make_consecutive_slices(term.size for term in terms)
        rays = [diagnosis.conflict[rows] for rows in spans]
        conflict = {term.name: ray for term, ray in zip(terms, rays, strict=True) if ray.any()}
        return Regularity("infeasible", diagnosis.margin, conflict, diagnosis.reason)
    if not diagnosis.is_feasible:
        return Regularity("undecided", np.nan, None, diagnosis.reason)
    witness = formulation.make_witness(diagnosis)
    note = _UNREPRESENTABLE * any(isinstance(key, str) for key in witness)
    if diagnosis.margin > 0:
        return Regularity("strict", diagnosis.margin, witness, _STRICT + note)
    is_polyhedral = all(
        isinstance(t.function, ScalarFunction) and convert_to_plq(t.function) for t in terms
    )
    return Regularity(
        "boundary", 0.0, witness, (_POLYHEDRAL if is_polyhedral else _BOUNDARY) + note
    )
