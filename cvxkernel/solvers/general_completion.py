"""Certifying a candidate for a general form, with its missing parts derived by solves."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from weakref import WeakKeyDictionary

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import (
    Array,
    compute_max_abs,
    convert_to_floats,
    convert_to_shape,
    flatten_column_major,
)
from cvxkernel.duality.certificate import Assessment, measure_given_multipliers
from cvxkernel.duality.general_certificate import certify_general_point, find_trivial_bound
from cvxkernel.duality.programs import build_general_dual
from cvxkernel.errors import InputError, SolverError
from cvxkernel.functions.calculus import ABS, scale_function
from cvxkernel.parsing.general_recovery import GeneralRecovery
from cvxkernel.problems.general import GeneralPoint, GeneralTerm
from cvxkernel.solvers.attempt import select_best
from cvxkernel.solvers.conic.frames import make_frame
from cvxkernel.solvers.conic.interface import COMPLETION_ACCURACY, ConicSolver
from cvxkernel.solvers.conic.retry import list_frame_answers
from cvxkernel.solvers.formulation import Candidate, Formulation, Values, list_conic_attempts

_REFERENCE_TOL = 1e-8  # the same solve serves every larger tol, so that a larger one never fails
_PENALTY = 1e3  # on leaving a given value or multiplier, relative to the objective's own slopes
_TRUST_RADIUS = 10.0  # in magnitudes of the point
_MAX_COMPLETIONS = 4  # the answers of one frame
_REFERENCE_POINTS: WeakKeyDictionary[GeneralRecovery, dict[float, list[GeneralPoint]]] = (
    WeakKeyDictionary()
)


def certify_general_candidate(
    formulation: Formulation[GeneralPoint],
    recovery: GeneralRecovery,
    candidate: Candidate,
    tol: float,
) -> Assessment[GeneralPoint]:
    """The best certificate over the completions of the candidate."""
    if candidate.P is not None and len(recovery.kernel_variables) != 1:
        raise InputError("P is defined for a problem with one K @ c. Pass values= instead.")
    assessments = []
    for values in _list_completions(recovery, _assign_arguments(recovery, candidate)):
        for assessment in _list_assessments(formulation, recovery, candidate, values, tol):
            if assessment.certificate.ok:
                return assessment
            assessments.append(assessment)
    return min(assessments, key=lambda a: (not a.certificate.feasible, a.certificate.rank))


def _assign_arguments(recovery: GeneralRecovery, candidate: Candidate) -> Values:
    """The values, with c and b assigned where the problem leaves no doubt about them."""
    values, kernel_variables = dict(candidate.values), dict.fromkeys(recovery.kernel_variables)
    others = [x for x in recovery.statement.variables if x not in kernel_variables]
    for name, value, variables in [
        ("c", candidate.c, list(kernel_variables)),
        ("b", candidate.b, others),
    ]:
        if value is None:
            continue
        if len(variables) != 1:
            raise InputError(
                f"It is not clear which variable {name} is. Pass values={{variable: value}}."
            )
        values[variables[0]] = convert_to_shape(value, variables[0].name(), variables[0].shape)
    return values


def _list_completions(recovery: GeneralRecovery, known: Values) -> Iterator[Values]:
    """The known values, with ever more accurate best values of the other variables.

    The known ones are held by an exact penalty, since they meet their constraints only nearly.
    """
    if len(known) == len(recovery.statement.variables):
        yield known
        return
    form = recovery.form
    given = recovery.flatten_variables(known, np.full(form.cost.size, np.nan))
    columns = np.flatnonzero(~np.isnan(given))
    if columns.size:
        frame, lengths = make_frame(form, form.center), form.estimate_lengths(form.center)
        penalty = scale_function(_PENALTY * frame.objective_unit / lengths[columns], ABS)
        selection = sp.eye_array(given.size, format="csr")[columns]
        form = form.append_term(
            GeneralTerm(penalty, columns.size, False), selection, -given[columns]
        )
    answers = chain.from_iterable(list_frame_answers(form, ConicSolver(), False, _REFERENCE_TOL))
    points = islice((point for _, point in answers if point is not None), _MAX_COMPLETIONS)
    if (first := next(points, None)) is None:
        raise SolverError(
            "Clarabel found no values of the other variables that go with the given ones. Give "
            "every variable a value to see what is violated."
        )
    for point in chain([first], points):
        yield recovery.recover_variables(point.x) | known


def _list_assessments(
    formulation: Formulation[GeneralPoint],
    recovery: GeneralRecovery,
    candidate: Candidate,
    values: Values,
    tol: float,
) -> Iterator[Assessment[GeneralPoint]]:
    form, has_multipliers = recovery.form, bool(candidate.duals) or candidate.P is not None
    origin = GeneralPoint(recovery.flatten_variables(values, form.center), 0 * form.offset)
    if not has_multipliers and find_trivial_bound(form).value > -np.inf:
        assessment = certify_general_point(recovery, origin, tol, values, False)
        if assessment.certificate.gap == 0:  # each term is at its infimum, so no solve is needed
            yield assessment
    known, reference_tol = (
        _REFERENCE_POINTS.setdefault(recovery, {}),
        min(0.1 * tol, _REFERENCE_TOL),
    )
    if reference_tol not in known:
        known[reference_tol] = _solve_for_references(formulation, reference_tol)
    references = known[reference_tol] or [origin]
    if not has_multipliers:
        yield from (
            certify_general_point(recovery, point, tol, values, False) for point in references
        )
        return
    P = None if candidate.P is None else convert_to_floats(candidate.P, "P")
    p = _complete_multipliers(recovery, values, candidate.duals, P)
    assessment = certify_general_point(recovery, references[0]._replace(p=p), tol, values)
    if P is not None:
        (derived,) = recovery.compute_kernel_multipliers(p).values()
        certificate = assessment.certificate.add_condition(
            measure_given_multipliers(derived, P, tol)
        )
        assessment = replace(assessment, certificate=certificate)
    yield assessment


def _solve_for_references(formulation: Formulation[GeneralPoint], tol: float) -> list[GeneralPoint]:
    """Points whose multipliers and feasibility bound the optimum, the best first."""
    attempts = []
    for side in formulation.conic_sides:
        attempts.append(select_best(list_conic_attempts(formulation, ConicSolver(), side, tol)))
        if attempts[-1].ok or attempts[-1].reported in cp.settings.INF_OR_UNB:
            break
    assessments = [attempt.assessment for attempt in attempts if attempt.assessment is not None]
    return [a.point for a in sorted(assessments, key=lambda a: a.certificate.rank)]


def _complete_multipliers(
    recovery: GeneralRecovery, values: Values, duals: dict[cp.Constraint, Array], P: Array | None
) -> Array:
    """The multipliers that, with the given ones, make the values come closest to optimal.

    Given multipliers are never exact, so the dual's equations become penalties: that bounds the
    Lagrangian on a box around the values, and what is left over shows in the certificate.
    """
    program, x = (
        build_general_dual(recovery),
        recovery.flatten_variables(values, 0 * recovery.form.cost),
    )
    radius, p = _TRUST_RADIUS * (compute_max_abs(x) or 1.0), cp.hstack(program.multipliers)
    relaxed = {
        variable: program.balances[variable] for variable in recovery.columns if variable in values
    }
    cost = program.cost
    for variable, equation in relaxed.items():
        cost += radius * cp.norm1(equation.expr) - x[recovery.columns[variable]] @ equation.expr
    given = np.full(p.size, np.nan)
    for term, rows in zip(
        recovery.terms, recovery.split_multipliers(np.arange(p.size)), strict=True
    ):
        if term.constraint is None:
            continue
        for source, parts in term.constraint.split_by_source(rows).items():
            indices = np.concatenate([part.ravel(order="F") for part in parts])
            if source in duals and duals[source].size != indices.size:
                raise InputError(f"The multiplier of {term.name} must have {indices.size} entries.")
            given[indices] = term.constraint.sign * duals.get(source, np.nan)
    if (indices := np.flatnonzero(~np.isnan(given))).size:
        cost += _PENALTY * radius * cp.norm1(p[indices] - given[indices])
    if P is not None:
        (multiplier,) = program.P.values()
        if multiplier.size != P.size:
            raise InputError(f"P must have the shape {multiplier.shape}, not {P.shape}.")
        cost += (
            _PENALTY * radius * cp.norm1(cp.vec(multiplier, order="F") - flatten_column_major(P))
        )
    relaxed_ids = {equation.id for equation in relaxed.values()}
    constraints = [k for k in program.constraints if k.id not in relaxed_ids]
    solution = ConicSolver().solve(cost, constraints, COMPLETION_ACCURACY)
    return np.where(
        np.isnan(given), np.concatenate([*map(solution.get_value, program.multipliers)]), given
    )
