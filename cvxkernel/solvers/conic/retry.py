"""The sequences of runs in which a conic solver gets a form: tighter, and scaled differently."""

from collections.abc import Iterator

import cvxpy as cp
import numpy as np

from cvxkernel.duality.general_certificate import certify_general_point
from cvxkernel.duality.repair import repair_point
from cvxkernel.duality.standard_certificate import certify_standard_point
from cvxkernel.parsing.general_recovery import GeneralRecovery
from cvxkernel.problems.general import GeneralForm, GeneralPoint
from cvxkernel.problems.standard import StandardForm
from cvxkernel.solvers.attempt import Attempt
from cvxkernel.solvers.conic import programs
from cvxkernel.solvers.conic.frames import Frame, list_frames, make_frame
from cvxkernel.solvers.conic.interface import ConicSolver
from cvxkernel.solvers.conic.polish import polish_point
from cvxkernel.solvers.conic.scaling import Scales, estimate_initial_scales, measure_scales

_MAX_STANDARD_ATTEMPTS = 5
_RELAXATION = 100  # a solver that stalls short of its tolerance gives no point, so it is raised


def _choose_accuracies(tol: float) -> tuple[float, float]:
    """The solver's tolerance for a first run, and for a run from what that one showed."""
    accuracy = min(0.1 * tol, 1e-8)
    return accuracy, max(1e-3 * accuracy, 1e-14)


def list_standard_attempts(
    form: StandardForm, solver: ConicSolver, side: str, tol: float
) -> Iterator[Attempt]:
    """Runs in guessed units, each followed by a tighter one in the units of its point."""
    accuracy, tighter = _choose_accuracies(tol)
    queue = [(scales, accuracy) for scales in [*estimate_initial_scales(form), Scales(1.0, 1.0)]]
    tried: list[tuple[Scales, float]] = []
    while queue and len(tried) < _MAX_STANDARD_ATTEMPTS:
        scales, target = queue.pop(0)
        if any(scales.is_close(old) and target == old_target for old, old_target in tried):
            continue
        tried.append((scales, target))
        status, point = programs.solve_standard_form(form, solver, side == "dual", scales, target)
        assessment = point and certify_standard_point(form, point, tol)
        yield Attempt(solver.name, side, status, assessment)
        if assessment is not None:
            measured = measure_scales(assessment.z, assessment.point.p, scales)
            queue = [(measured, tighter), *queue, (scales, tighter)]
        elif status == cp.SOLVER_ERROR and target == accuracy:
            queue.append((scales, _RELAXATION * accuracy))


def list_general_attempts(
    recovery: GeneralRecovery, solver: ConicSolver, side: str, tol: float
) -> Iterator[Attempt]:
    """The certificates of `list_frame_answers`.

    An optimum that seems to be 0 may only be small, so such a verdict waits for its frame's most
    accurate answer, which may prove that it is not.
    """
    for answers in list_frame_answers(recovery.form, solver, side == "dual", tol):
        provisional, least_gap = None, np.inf
        for status, point in answers:
            attempt = Attempt(solver.name, side, status)
            if point is None:
                yield attempt
                continue
            if (
                not solver.is_customized
                and (repaired := repair_point(recovery.form, point.x)).is_feasible
            ):
                point = point._replace(x=repaired.vector)
            assessment = certify_general_point(recovery, point, tol, None, solver.is_customized)
            attempt, gap = attempt._replace(assessment=assessment), abs(assessment.certificate.gap)
            is_provisional = (
                attempt.ok and assessment.is_zero_optimum and gap > 0 and not solver.is_customized
            )
            if gap <= least_gap:
                provisional, least_gap = attempt if is_provisional else None, gap
            if not is_provisional:
                yield attempt
        if provisional is not None:
            yield provisional


def list_frame_answers(
    form: GeneralForm, solver: ConicSolver, is_dual: bool, tol: float
) -> Iterator[Iterator[programs.Answer[GeneralPoint]]]:
    """For each frame: a solve, its polish, and both again in the frame around its point."""

    def solve_in_frame(frame: Frame, accuracy: float) -> programs.Answer[GeneralPoint]:
        status, point = programs.solve_general_form(
            frame.transform(form), solver, is_dual, accuracy
        )
        return status, point and frame.recover(point)

    def list_answers(frame: Frame) -> Iterator[programs.Answer[GeneralPoint]]:
        for accuracy in _choose_accuracies(tol):
            status, point = solve_in_frame(frame, accuracy)
            if status == cp.SOLVER_ERROR and not solver.is_customized:
                status, point = solve_in_frame(frame, _RELAXATION * accuracy)
            yield status, point
            if point is None:
                return
            frame = make_frame(form, point.x)
            start = GeneralPoint(0 * point.x, point.p * frame.row_units / frame.objective_unit)
            if polished := polish_point(frame.transform(form), start):
                yield status, frame.recover(polished)

    return map(list_answers, list_frames(form))
