"""`ck.cross_check`: several solvers on (P) and (D), each judged by the certificates of all."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import flatten_column_major, require_type
from cvxkernel._cvxpy_solvers import is_installed
from cvxkernel.checks.certify import certify_candidate
from cvxkernel.checks.report import CrossCheck, Row
from cvxkernel.duality.certificate import Assessment, Condition, Note, Residual
from cvxkernel.duality.standard_certificate import certify_standard_point
from cvxkernel.errors import CvxKernelError, InputError, InputTypeError, SolverError
from cvxkernel.parsing.parser import Model, parse_problem
from cvxkernel.solvers.attempt import NATIVE, Attempt, select_best
from cvxkernel.solvers.conic.interface import ConicSolver
from cvxkernel.solvers.explanation import FailureExplainer
from cvxkernel.solvers.feasibility import UNATTAINED, Diagnosis
from cvxkernel.solvers.formulation import Formulation, list_conic_attempts
from cvxkernel.solvers.monitor import Monitor
from cvxkernel.solvers.native import solve_native
from cvxkernel.solvers.solution import Solution
from cvxkernel.solvers.solve import (
    make_formulation,
    make_indirect_solver,
    normalize_solver_name,
    require_tolerance,
)
from cvxkernel.solvers.standard import StandardFormulation

_NATIVE_TOL_SHARE = 1e-2  # the native row is the reference for the others' multipliers
_CANDIDATE_KEYS = ("c", "b", "P", "values")
_CONES_WITHOUT_ECOS = cp.PSD | cp.PowCone3D | cp.PowConeND | cp.normNuc | cp.sigma_max


def cross_check(
    problem: cp.Problem,
    solvers: Sequence[Any] | None = None,
    candidates: Mapping[str, Any] | None = None,
    tol: float = 1e-6,
) -> CrossCheck:
    """Solve (P) and (D) on each solver, and compare their multipliers with the paper's P.

    Three things are obtained independently: a solver's own dual variables for (P), its solution
    of the generated (D), and the subdifferentials at z = K c + b. The problem is left as it is.

    Args:
        problem: cp.Problem DCP problem.
        solvers: Names, or (name, options) pairs. The default is Clarabel, ECOS and, where it
            applies, the native solver. SCS stands in if ECOS is missing or lacks a cone.
        candidates: Outside answers by name, each a dict of `certify`'s arguments or a `Solution`.
        tol: The relative gap that counts as optimal.
    """
    require_tolerance(tol)
    require_type("candidates", candidates, Mapping | None, "a dict by name")
    if solvers is not None and not np.iterable(solvers):
        raise InputTypeError(f"solvers must be a list of names, not {type(solvers).__name__}.")
    model = parse_problem(problem)
    if solvers is None:
        solvers = [cp.CLARABEL, _choose_second_solver(model)] + [NATIVE] * model.is_native
    formulation, explainer, rows = make_formulation(model), FailureExplainer(problem, model), []
    for entry in [solvers] if isinstance(solvers, str) else solvers:
        name, options = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, {})
        require_type("A solver's options", options, Mapping, "a dict")
        name = normalize_solver_name(name)
        rows += [
            _run_solver(explainer, formulation, Row(name, form), options, tol)
            for form in ("primal", "dual")[name == NATIVE :]
        ]
    rows += [
        _certify_answer(explainer, name, answer, tol) for name, answer in (candidates or {}).items()
    ]
    rows = _revoke_disproved(rows, model.statement.sense, tol)
    diagnosis = _diagnose_problem(formulation, rows)
    rows = [_judge_row(row, rows, diagnosis, formulation.sense, tol) for row in rows]
    return CrossCheck(
        tuple(rows),
        tol,
        diagnosis.reason if diagnosis.status else "",
        model.standard.form if model.standard else None,
    )


def _choose_second_solver(model: Model) -> str:
    terms = [] if model.standard else model.general.terms
    cones = [
        getattr(term.function, "constraint", getattr(term.function, "atom", None)) for term in terms
    ]
    needs_other_cones = any(isinstance(cone, _CONES_WITHOUT_ECOS) for cone in cones)
    return cp.ECOS if is_installed(cp.ECOS) and not needs_other_cones else cp.SCS


def _run_solver(
    explainer: FailureExplainer,
    formulation: Formulation[Any],
    row: Row,
    options: dict[str, Any],
    tol: float,
) -> Row:
    """The row of a solver's own answer, which our methods do not improve."""
    model = explainer.model
    try:
        if row.solver != NATIVE:
            attempt = select_best(
                list_conic_attempts(formulation, ConicSolver(row.solver, options), row.form, tol)
            )
        elif model.indirect is not None:
            return _run_indirect_solver(explainer, row, tol)
        elif not isinstance(formulation, StandardFormulation):
            raise SolverError(f"It cannot take the problem: {model.unsupported_reason}.")
        elif (diagnosis := formulation.presolve(Monitor())).status:
            reported = "" if diagnosis.status == UNATTAINED else diagnosis.status
            return replace(row, reported=reported, reason=diagnosis.reason)
        else:
            point = solve_native(formulation.form, _NATIVE_TOL_SHARE * tol, Monitor()).point
            assessment = certify_standard_point(formulation.form, point, tol)
            assessment = formulation.certify_declared(assessment, tol)
            attempt = Attempt(
                NATIVE,
                row.form,
                cp.OPTIMAL if assessment.certificate else cp.OPTIMAL_INACCURATE,
                assessment,
            )
    except CvxKernelError as error:
        return replace(row, reason=str(error))
    if attempt.assessment is None:
        return replace(row, reported=attempt.reported, reason=f"It reported {attempt.reported}.")
    certificate = explainer.explain_certificate(formulation, attempt.assessment)
    assessment = replace(attempt.assessment, certificate=certificate)
    return _add_point(replace(row, reported=attempt.reported), formulation, assessment)


def _run_indirect_solver(explainer: FailureExplainer, row: Row, tol: float) -> Row:
    """The native solver's row. Its multipliers belong to other rows than a conic solver's."""
    solver = make_indirect_solver(explainer.model)
    outcome = explainer.explain_outcome(solver, solver.run(tol, Monitor(), None))
    certificate = outcome.attempt.certificate if outcome.attempt else None
    reported = "" if outcome.status == UNATTAINED else outcome.status
    value = None if certificate is None else certificate.dual
    return replace(
        row, reported=reported, reason=outcome.reason, value=value, certificate=certificate
    )


def _add_point(row: Row, formulation: Formulation[Any], assessment: Assessment[Any]) -> Row:
    certificate, p, P = (
        assessment.certificate,
        assessment.point.p,
        formulation.describe_point(assessment)["P"],
    )
    P = np.concatenate([*map(flatten_column_major, P.values())]) if isinstance(P, dict) else P
    if isinstance(formulation, StandardFormulation):  # one entry per row of the form's K
        P = formulation.form.apply_row_map_transpose(p)
    value = certificate.dual if row.form == "dual" else certificate.primal
    return replace(
        row, value=value, certificate=certificate, P=p if P is None else P, p=p, z=assessment.z
    )


def _certify_answer(explainer: FailureExplainer, name: str, answer: Any, tol: float) -> Row:
    if isinstance(answer, Solution):
        answer = {"values": answer.values, "P": answer.P if explainer.model.standard else None}
    if not isinstance(answer, Mapping) or not answer or set(answer) - set(_CANDIDATE_KEYS):
        raise InputTypeError(
            f"The candidate {name!r} must be a Solution, or a dict with keys in {_CANDIDATE_KEYS}."
        )
    has_primal = any(answer.get(part) is not None for part in ("c", "values"))
    row = Row(
        str(name),
        "given",
        reported=cp.OPTIMAL,
        claims_primal=has_primal,
        claims_dual=answer.get("P") is not None,
    )
    try:
        formulation, assessment = certify_candidate(explainer, tol, **answer)
    except (InputError, SolverError) as error:
        return replace(row, reported="", reason=str(error))
    row = _add_point(row, formulation, assessment)
    if not (row.claims_dual and isinstance(formulation, StandardFormulation)):
        row = replace(row, P=None, p=None)  # these were derived, and are not the candidate's own
    elif np.size(answer["P"]) == np.size(row.P):
        P = flatten_column_major(answer["P"])  # as it was given, before it was made feasible
        row = replace(row, P=P, p=P if formulation.form.A is None else row.p)
    return row if has_primal else replace(row, value=assessment.certificate.dual)


def _revoke_disproved(rows: list[Row], sense: float, tol: float) -> list[Row]:
    """A point that is feasible to rounding disproves every bound that it beats."""
    points = [
        (sense * row.certificate.primal + row.certificate.rounding, row.label)
        for row in rows
        if row.certificate is not None
        and row.certificate.get_residual(Condition.PRIMAL_FEASIBILITY) == 0
    ]
    best, label = min((pair for pair in points if np.isfinite(pair[0])), default=(np.inf, ""))

    def revoke(row: Row) -> Row:
        own = row.certificate
        if own is None or not sense * own.dual > best + own.rounding + tol * own.scale:
            return row
        note = f"The feasible point of {label} beats this dual bound, so rounding has spoiled it."
        own = own.add_condition(
            Residual.measure(Condition.VALID_BOUND, "dual <= primal", np.inf, tol)
        )
        return replace(
            row, certificate=replace(own, dual=-sense * np.inf, notes=(*own.notes, note))
        )

    return list(map(revoke, rows))


def _diagnose_problem(formulation: Formulation[Any], rows: list[Row]) -> Diagnosis:
    """What is proved about the problem itself."""
    if any(row.certificate for row in rows):
        return Diagnosis(cp.OPTIMAL, is_feasible=True, is_bounded=True)
    diagnosis = formulation.presolve(Monitor())
    return diagnosis if diagnosis.status else formulation.diagnose(None, Monitor())


def _judge_row(row: Row, rows: list[Row], diagnosis: Diagnosis, sense: float, tol: float) -> Row:
    status, claim = diagnosis.status, row.reported.removesuffix("_inaccurate")
    if row.certificate or (claim in (cp.INFEASIBLE, cp.UNBOUNDED) and claim == status):
        return replace(row, status="certified", reason="")
    # The dual of an infeasible problem may be infeasible too, which is reported as unbounded.
    excludes_ray = status in (cp.OPTIMAL, UNATTAINED) or (
        status == cp.INFEASIBLE and row.form != "dual"
    )
    if (claim == cp.INFEASIBLE and diagnosis.is_feasible) or (
        claim == cp.UNBOUNDED and excludes_ray
    ):
        truth = {
            cp.OPTIMAL: "has an optimum",
            cp.INFEASIBLE: "is infeasible",
            cp.UNBOUNDED: "is unbounded",
        }
        reason = f"It reports {claim}, but the problem {truth.get(status, 'is feasible')}."
        return replace(row, status="refuted", reason=reason)
    if row.certificate is None:
        return row
    if row.reported == cp.OPTIMAL and status in (cp.INFEASIBLE, cp.UNBOUNDED):
        return replace(
            row, status="refuted", reason=f"It reports an optimum, but the problem is {status}."
        )
    hints = [note for note in row.certificate.notes if isinstance(note, Note)]
    contradiction = _find_contradiction(row, rows, sense, tol) if row.reported == cp.OPTIMAL else ""
    if contradiction:
        return replace(row, status="refuted", reason=" ".join([contradiction, *hints]))
    stopped = f"It reported {row.reported}. " * (row.reported != cp.OPTIMAL)
    reason = stopped + row.certificate.describe_worst_condition()
    return replace(row, status="inaccurate", reason=" ".join([reason, *hints]))


def _find_contradiction(row: Row, rows: list[Row], sense: float, tol: float) -> str:
    """How the certified bounds contradict the row's claim to be optimal, if they do."""
    proofs = [other.certificate for other in rows if other.certificate]
    own = row.certificate
    if not proofs or own is None:
        return ""
    allowance = max(tol * max(proof.scale, abs(proof.primal)) + proof.rounding for proof in proofs)
    allowance += own.rounding
    low, high = (
        max(sense * proof.dual for proof in proofs),
        min(sense * proof.primal for proof in proofs),
    )
    sides = [("objective", own.primal, Condition.PRIMAL_FEASIBILITY)] * (
        row.form == "primal" or row.claims_primal
    )
    sides += [("dual objective", own.dual, Condition.DUAL_FEASIBILITY)] * (
        row.form == "dual" or row.claims_dual
    )
    for name, value, feasibility in sides:
        # An infinite residual says only that no repair was found.
        if tol**0.5 < own.get_residual(feasibility, Condition.GIVEN_P) < np.inf:
            return f"Its answer violates {feasibility}."
        is_proved = np.isfinite(value) or name == "objective"
        if is_proved and not low - allowance <= sense * value <= high + allowance:
            return f"Its {name} is {value:.9g}, but the optimum is {sense * (low + high) / 2:.9g}."
    return ""
