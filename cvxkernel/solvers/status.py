"""Running methods on a formulation, and deciding the status of what they give."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import cvxpy as cp

from cvxkernel.solvers.attempt import Attempt, select_best
from cvxkernel.solvers.conic.interface import ConicSolver
from cvxkernel.solvers.feasibility import Diagnosis
from cvxkernel.solvers.formulation import Formulation, list_conic_attempts
from cvxkernel.solvers.monitor import LimitReached, Monitor

# Given the attempts so far, a method makes further ones.
Method = Callable[[Sequence[Attempt]], Iterable[Attempt]]
_UNDECIDED = (
    cp.OPTIMAL_INACCURATE,
    cp.INFEASIBLE_INACCURATE,
    cp.UNBOUNDED_INACCURATE,
    cp.SOLVER_ERROR,
)


class Outcome(NamedTuple):
    """The status, the attempt whose point goes with it if any does, and the reason."""

    status: str
    attempt: Attempt | None = None
    reason: str = ""
    is_interrupted: bool = False


def run_methods(
    formulation: Formulation[Any], methods: Iterable[Method], tol: float, monitor: Monitor
) -> Outcome:
    """Run one method after the other, until the status is proved or a limit is reached."""
    attempts: list[Attempt] = []
    try:
        diagnosis = formulation.presolve(monitor)
        outcome = Outcome(diagnosis.status or cp.SOLVER_ERROR, None, diagnosis.reason)
        for method in methods:
            if outcome.status not in _UNDECIDED:
                break
            attempt_count = len(attempts)
            attempts.extend(method(tuple(attempts)))
            if len(attempts) > attempt_count:
                outcome = decide_status(formulation, attempts, tol, monitor)
        return outcome
    except (LimitReached, KeyboardInterrupt) as stop:
        is_interrupted = isinstance(stop, KeyboardInterrupt)
        latest = Attempt(
            "", "", cp.USER_LIMIT, formulation.find_fallback(Diagnosis(), tol, monitor)
        )
        best = select_best([*attempts, latest])
        reason = f"It stopped because {'it was interrupted' if is_interrupted else stop}."
        return Outcome(cp.OPTIMAL if best.ok else cp.USER_LIMIT, best, reason, is_interrupted)


def decide_status(
    formulation: Formulation[Any], attempts: Sequence[Attempt], tol: float, monitor: Monitor
) -> Outcome:
    """A plain status needs a certificate or a ray. A solver's own word only marks a suspicion."""
    best = select_best(attempts)
    if best.ok:
        return Outcome(cp.OPTIMAL, best)
    if [attempt.reported for attempt in attempts] == [cp.USER_LIMIT]:  # one of the user's options
        return Outcome(cp.USER_LIMIT, best, "The solver reached its limit.")
    diagnosis = formulation.diagnose(best.assessment, monitor)
    if diagnosis.status:
        return Outcome(diagnosis.status, None, diagnosis.reason)
    claims = {attempt.reported.removesuffix("_inaccurate") for attempt in attempts}
    for claim, is_disproved in [
        (cp.INFEASIBLE, diagnosis.is_feasible),
        (cp.UNBOUNDED, diagnosis.is_bounded),
    ]:
        if claim in claims and not is_disproved:
            reason = (
                f"{best.solver} reported '{claim}', but no ray confirms that to rounding. "
                f"Center and rescale the data, or see ck.regularity."
            )
            return Outcome(f"{claim}_inaccurate", None, reason)
    if diagnosis.point is not None and (
        best.certificate is None or (cp.INFEASIBLE in claims and not best.certificate.feasible)
    ):
        best = best._replace(assessment=formulation.find_fallback(diagnosis, tol, monitor))
    if best.certificate is None:
        advice = "Try another solver, or rescale the data."
        reason = f"{best.solver} reported {best.reported}. {diagnosis.reason or advice}"
        return Outcome(cp.SOLVER_ERROR, None, reason)
    if best.ok:
        return Outcome(cp.OPTIMAL, best)
    advice = "Try a larger tol, stronger regularisation or another solver."
    return Outcome(
        cp.OPTIMAL_INACCURATE,
        best,
        " ".join([diagnosis.reason, *best.certificate.notes, advice]).strip(),
    )


def make_conic_methods(
    formulation: Formulation[Any], solver: ConicSolver, side: str | None, tol: float
) -> list[Method]:
    """The solver on the given side; by default on the better one, and then on the other."""

    def solve_side(side: str, earlier: Sequence[Attempt]) -> Iterator[Attempt]:
        attempts = []
        for attempt in list_conic_attempts(
            formulation, solver, side, tol, formulation.handover_gap
        ):
            attempts.append(attempt)
            yield attempt
        if not (solver.is_customized or (best := select_best(attempts)).ok):
            yield formulation.finish(best, tol, solver.monitor)

    sides = [side] if side else formulation.conic_sides[: 1 if solver.is_customized else 2]
    return [partial(solve_side, side) for side in sides]
