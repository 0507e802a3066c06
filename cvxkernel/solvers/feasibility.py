"""Searching for proofs that a problem is feasible, infeasible or unbounded.

Both forms maximise the margin by which their constraints hold. The standard form does so in a
linear program, and the general form on a conic solver. Either result is verified to rounding.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import Array, Matrix, compute_max_abs
from cvxkernel._sparse import compute_row_maxima
from cvxkernel.duality import rays
from cvxkernel.duality.conditioning import get_coordinates
from cvxkernel.duality.general_certificate import find_dual_bound, find_primal_bound
from cvxkernel.duality.linear_programs import solve_linear_program
from cvxkernel.duality.repair import repair_point
from cvxkernel.functions.plq import PLQ
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.parsing.general_recovery import GeneralRecovery
from cvxkernel.problems.general import GeneralForm, GeneralPoint, GeneralTerm
from cvxkernel.problems.standard import StandardForm
from cvxkernel.solvers.conic.frames import make_frame
from cvxkernel.solvers.conic.interface import ConicSolver
from cvxkernel.solvers.conic.retry import list_frame_answers
from cvxkernel.solvers.monitor import Monitor

UNATTAINED = "unattained"  # the status of a finite infimum without a minimiser
_TOL = 1e-8  # of the auxiliary conic problems
_MIN_LINEAR_MARGIN, _MIN_CONIC_MARGIN = 1e-9, 1e-7  # of the data's scale; a smaller one counts as 0
_NAMED_SHARE = 1e-6  # a constraint with a smaller share of a ray is not named in the conflict
_MAX_NAMES = 4
_MAX_QUICK_FEATURE_ENTRIES = 10**5
_MAX_FACTOR_ROWS = 5000
_SINGULAR = "K is singular to rounding, so float64 cannot tell whether the constraints can be met."
_UNPROVED = (
    "The constraints conflict within the solver's tolerance, but no ray proves it to rounding. "
    "Loosen the constraints, or remove nearly parallel ones."
)


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """What is proved about a problem itself.

    Attributes:
        status: The status that this implies, with "_inaccurate" if it is only suspected; or empty.
        is_bounded: Whether the objective is known to have a lower bound.
        point: A feasible x; in the standard form, K c followed by beta.
        margin: The distance that `point` keeps from the bounds; negative if infeasible.
        conflict: A Farkas ray, with one multiplier for each row.
    """

    status: str = ""
    reason: str = ""
    is_feasible: bool = False
    is_bounded: bool = False
    point: Array | None = None
    margin: float = np.nan
    conflict: Array | None = None


@np.errstate(all="ignore")
def check_standard_feasibility(
    form: StandardForm,
    is_strict: Array | None = None,
    is_quick: bool = False,
    deadline: float = np.inf,
    to_rounding: bool = False,
) -> Diagnosis:
    """Whether the true kernel's functions can meet the constraints.

    `is_strict` marks the rows that need a margin. With `is_quick`, it leaves undecided what would
    take more than a look at equal points. With `to_rounding`, feasibility needs a point that meets
    each row to rounding, as infeasibility always needs such a ray.
    """

    def search_span(basis: Matrix) -> Diagnosis:
        return _search_span(form, basis, is_strict, deadline, to_rounding)

    gram = form.gram
    if form.function.is_finite:
        return Diagnosis(is_feasible=True, point=np.zeros(gram.n + form.q.size), margin=np.inf)
    if (is_empty := np.broadcast_to(np.greater(*form.function.domain), form.size)).any():
        reason = f"No value at all is allowed in {form.describe_row(int(is_empty.argmax()))}."
        return Diagnosis(cp.INFEASIBLE, reason, margin=-np.inf, conflict=1.0 * is_empty)
    if gram.features is not None and not (
        is_quick and gram.features.size > _MAX_QUICK_FEATURE_ENTRIES
    ):
        return search_span(gram.features)
    # Equal points get equal values from every kernel, so a conflict among them is a proof.
    labels = gram.row_labels
    diagnosis = search_span(sp.csr_array((np.ones(gram.n), (np.arange(gram.n), labels))))
    if not diagnosis.is_feasible or gram.is_strictly_positive_definite:
        return diagnosis
    if (
        not is_quick
        and gram.n <= _MAX_FACTOR_ROWS
        and (diagnosis := search_span(gram.factor.F)).is_feasible
    ):
        has_full_rank = gram.factor.F.shape[1] > labels.max()
        if diagnosis.margin > 0 or has_full_rank or is_strict is None:
            return diagnosis
    return Diagnosis(cp.INFEASIBLE_INACCURATE, _SINGULAR)


def _search_span(
    form: StandardForm, basis: Matrix, is_strict: Array | None, deadline: float, to_rounding: bool
) -> Diagnosis:
    """The largest margin when K c ranges over the span of the basis."""
    lower, upper = (np.broadcast_to(end, form.size) for end in form.function.domain)
    rows = np.append(np.flatnonzero(np.isfinite(upper)), np.flatnonzero(np.isfinite(lower)))
    signs = np.where(np.arange(rows.size) < np.isfinite(upper).sum(), 1.0, -1.0)
    limits = np.where(signs > 0, upper[rows], -lower[rows])
    kernel_part, coordinates = sp.csr_array(form.apply_row_map(basis))[rows], get_coordinates(form)

    def build_inequalities(Z: Array) -> Matrix:
        return sp.diags_array(signs) @ sp.hstack([kernel_part, sp.csr_array(Z[rows])], format="csr")

    def build_constraints() -> GeneralForm:
        matrix, term = (
            build_inequalities(form.Z),
            GeneralTerm(PLQ.from_interval(-np.inf, 0.0), rows.size, True),
        )
        return GeneralForm(matrix, -limits, np.zeros(matrix.shape[1]), [term])

    # The linear program gets scaled columns. Its results are verified on the original ones.
    matrix = build_inequalities(coordinates.Z)
    column_sizes = compute_row_maxima(matrix.T)
    column_sizes[column_sizes == 0] = 1.0
    matrix, unit = (
        matrix @ sp.diags_array(1 / column_sizes),
        form.function.estimate_argument_scale(np.zeros(1)),
    )
    margin, x, weights = _maximize_margin(matrix, limits / unit, np.ones(limits.size), deadline)
    if margin < -_MIN_LINEAR_MARGIN:
        if (ray := rays.verify_farkas_ray(build_constraints(), np.zeros(x.size), weights)) is None:
            return Diagnosis(cp.INFEASIBLE_INACCURATE, _UNPROVED)
        conflict = np.bincount(rows, signs * ray, form.size)
        names = " and ".join(map(form.describe_row, _select_largest(np.abs(conflict))))
        reason = f"No function of this kernel meets the constraints: {names} conflict."
        return Diagnosis(cp.INFEASIBLE, reason, margin=margin * unit, conflict=conflict)
    if is_strict is not None and np.isfinite(margin):
        gains = 1.0 * (is_strict & (lower < upper))[rows]
        margin, x, _ = _maximize_margin(matrix, limits / unit - min(margin, 0.0), gains, deadline)
        margin = margin if gains.any() else np.inf
    if not np.isfinite(x).all():
        return Diagnosis(
            cp.INFEASIBLE_INACCURATE, "The linear program for the constraints could not be solved."
        )
    w, y = np.split(unit * x / column_sizes, [basis.shape[1]])
    beta = coordinates.transform @ y
    if to_rounding and not repair_point(build_constraints(), np.append(w, beta)).is_feasible:
        return Diagnosis(cp.INFEASIBLE_INACCURATE, _UNPROVED)
    margin = unit * margin if margin > _MIN_LINEAR_MARGIN else 0.0
    return Diagnosis(is_feasible=True, point=np.append(basis @ w, beta), margin=margin)


def _maximize_margin(
    matrix: Matrix, limits: Array, gains: Array, deadline: float
) -> tuple[float, Array, Array]:
    """max t <= 1 with matrix x + t gains <= limits: t, x and the rows' multipliers."""
    size = matrix.shape[1]
    result = solve_linear_program(
        np.append(np.zeros(size), -1.0),
        sp.hstack([matrix, sp.csr_array(gains[:, None])]),
        limits,
        np.array([np.full(size + 1, -np.inf), np.append(np.full(size, np.inf), 1.0)]),
        deadline,
    )
    if result is None:
        return np.nan, np.full(size, np.nan), np.zeros(limits.size)
    return float(result.x[-1]), result.x[:-1], result.multipliers


def _select_largest(shares: Array) -> Array:
    """The indices to name in a conflict, in their own order."""
    largest = np.argsort(-shares)[:_MAX_NAMES]
    return np.sort(largest[shares[largest] > _NAMED_SHARE * shares.max()])


def check_general_feasibility(recovery: GeneralRecovery, monitor: Monitor) -> Diagnosis:
    """A feasible point, or a Farkas ray, from the problem that relaxes all constraints at once."""
    form = recovery.form

    def describe_conflict(ray: Array, shares: Array, margin: float) -> Diagnosis:
        term_shares = np.array(
            [compute_max_abs(part) for part in recovery.split_multipliers(shares)]
        )
        names = " and ".join(recovery.terms[index].name for index in _select_largest(term_shares))
        reason = f"The constraints cannot all be met; the conflict involves {names}."
        conflict = np.where(shares > _NAMED_SHARE * shares.max(), ray, 0.0)
        return Diagnosis(cp.INFEASIBLE, reason, margin=margin, conflict=conflict)

    is_empty = np.zeros(form.offset.size)
    for function, rows in form.functions:
        is_empty[rows] = isinstance(function, ScalarFunction) and np.greater(*function.domain)
    if is_empty.any():
        return describe_conflict(is_empty, is_empty, -np.inf)
    gains = make_frame(form, form.center).row_units
    phase_one, row_map = rays.build_phase_one(form, gains)
    for point in _list_points(phase_one, monitor):
        x, t = point.x[:-1], point.x[-1]
        # Far enough away, the rounding of the data alone makes conflicting constraints meet.
        if (np.abs(x) <= form.extents).all() and find_primal_bound(recovery, x) < np.inf:
            return Diagnosis(is_feasible=True, point=repair_point(form, x).vector)
        if (ray := rays.verify_farkas_ray(form, x, row_map @ point.p)) is not None:
            if recovery.has_truncated_factor:
                return Diagnosis(cp.INFEASIBLE_INACCURATE, _SINGULAR)
            shares = np.abs(ray) * gains
            return describe_conflict(ray, shares, -abs(t) * float(gains[shares.argmax()]))
    return Diagnosis()


def maximize_general_margin(
    recovery: GeneralRecovery, is_strict: Array, monitor: Monitor
) -> Diagnosis:
    """The diagnosis of feasibility, with the margin that the strict rows can keep, if proved."""
    diagnosis, unit = check_general_feasibility(recovery, monitor), recovery.form.usual_magnitude
    if diagnosis.conflict is not None:
        return diagnosis
    phase_one, _ = rays.build_phase_one(recovery.form, unit * is_strict)
    for point in _list_points(phase_one, monitor):
        vector, is_feasible = repair_point(phase_one, point.x)
        if is_feasible and vector[-1] > _MIN_CONIC_MARGIN:
            margin = vector[-1] * unit if is_strict.any() else np.inf
            return Diagnosis(is_feasible=True, point=vector[:-1], margin=margin)
        is_decidable = diagnosis.is_feasible and not recovery.has_truncated_factor
        if is_decidable and find_dual_bound(phase_one, point).value >= -_MIN_CONIC_MARGIN:
            return replace(diagnosis, margin=0.0)
    return Diagnosis(reason="The search for a witness ended without a proof.")


def has_descent_ray(form: GeneralForm, monitor: Monitor) -> bool:
    """Whether a ray proves that the objective has no lower bound on a nonempty feasible set."""
    recession = rays.build_recession_problem(form)
    return any(
        rays.verify_descent_ray(recession, point._replace(p=point.p[: form.offset.size]))
        for point in _list_points(rays.bound_variables(recession, form.units[1]), monitor)
    )


def _list_points(form: GeneralForm, monitor: Monitor) -> Iterator[GeneralPoint]:
    """Ever other approximate solutions of an auxiliary problem, from Clarabel."""
    for answers in list_frame_answers(form, ConicSolver(monitor=monitor), False, _TOL):
        yield from (point for _, point in answers if point is not None)
