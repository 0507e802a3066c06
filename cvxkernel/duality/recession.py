"""Directions of the unpenalised variables along which a standard form has no minimiser."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import EPS, Array, Matrix, compute_max_abs
from cvxkernel.duality.conditioning import Coordinates, get_coordinates
from cvxkernel.duality.dual_projection import project_multipliers
from cvxkernel.duality.linear_programs import (
    LP_TOLERANCE,
    ROUNDING_TOLERANCE,
    project_onto_null_space,
    solve_linear_program,
)
from cvxkernel.functions.rowwise import RowwiseFunction, collect_sum_ranges, list_parts
from cvxkernel.functions.scalar import ConjugateDomain
from cvxkernel.problems.standard import StandardForm

_INTERIOR_SHARE = 1e-6  # of max |p|: a multiplier this far from its bounds is interior
_MAX_SEPARATION_STEPS = 200  # each costs one evaluation of the losses


class RecessionDirection(NamedTuple):
    """A direction of the unpenalised variables along which the objective decreases without end."""

    direction: Array
    is_unbounded: bool

    def explain(self, form: StandardForm) -> str:
        direction = np.array2string(
            self.direction / compute_max_abs(self.direction), precision=3, threshold=8
        )
        if self.is_unbounded:
            return f"The objective falls without bound as {form.beta_name} moves along {direction}."
        return (
            f"The problem has no minimiser: the objective keeps falling as {form.beta_name} moves "
            f"along {direction}, as it does when only one class is present or these variables "
            f"separate the classes. Penalise them, or fix them."
        )


class _Slopes(NamedTuple):
    """The dual's feasible set, relaxed to Z'p + q = 0 with p in the box `domain`.

    Each group of a row-wise term whose sum is restricted adds a column, and that sum as a row.
    `Z` and `q` are for the user's variables, and `coordinates` are well conditioned.
    """

    Z: Matrix
    q: Array
    domain: ConjugateDomain
    coordinates: Coordinates


def _collect_slopes(form: StandardForm) -> _Slopes:
    domain = ConjugateDomain(
        *(np.broadcast_to(x, form.size) for x in form.function.conjugate_domain)
    )
    coordinates = get_coordinates(form)
    if form.function.is_separable:
        return _Slopes(form.Z, form.q, domain, coordinates)
    E, sums = collect_sum_ranges(form.function, form.size)
    identity, zeros = sp.eye_array(E.shape[0]), np.zeros(E.shape[0])

    def append_groups(Z: Array) -> sp.csr_array:
        return sp.block_array([[sp.csr_array(Z), -E.T], [None, identity]], format="csr")

    coordinates = coordinates._replace(
        transform=sp.block_diag([sp.csr_array(coordinates.transform), identity], format="csr"),
        Z=append_groups(coordinates.Z),
        q=np.append(coordinates.q, zeros),
    )
    domain = ConjugateDomain(*map(np.append, domain, sums))
    return _Slopes(append_groups(form.Z), np.append(form.q, zeros), domain, coordinates)


def _is_coercive(form: StandardForm, p: Array) -> bool:
    """Whether each direction that changes the objective moves a row whose p is interior."""
    lower, upper = form.function.conjugate_domain[:2]
    min_slack, Z = _INTERIOR_SHARE * compute_max_abs(p), get_coordinates(form).Z
    is_interior = np.minimum(p - lower, upper - p) > min_slack
    moves = Z
    if not form.function.is_separable:  # a group whose sum is at a bound absorbs a common shift
        E, sums = collect_sum_ranges(form.function, form.size)
        E = E[np.minimum(E @ p - sums.lower, sums.upper - E @ p) <= min_slack]
        moves = Z - E.T @ (E @ (is_interior[:, None] * Z) / np.maximum(E @ is_interior, 1)[:, None])
    if not is_interior.any():
        return False
    tolerance = None if moves is Z else max(Z.shape) * EPS * float(np.linalg.norm(Z))
    return bool(np.linalg.matrix_rank(moves[is_interior], tolerance) == np.linalg.matrix_rank(Z))


@np.errstate(all="ignore")
def find_recession_direction(
    form: StandardForm, p: Array | None = None, deadline: float = np.inf
) -> RecessionDirection | None:
    """Why there is no minimiser, if there is none. A feasible p may prove that there is one."""
    function, column_count = form.function, get_coordinates(form).q.size
    if column_count == 0:
        return None
    has_one_column = column_count == 1 and function.is_separable
    is_zero_feasible = not (form.q.any() or np.any(function.project_onto_conjugate_domain(0.0)))
    if p is None and not has_one_column and not (is_zero_feasible and function.is_separable):
        # This is far cheaper than the linear programs.
        p = project_multipliers(form, function.compute_subdifferential(np.zeros(form.size)).right)
    is_bounded = p is not None or is_zero_feasible
    if is_bounded and not function.has_open_conjugate_domain:
        return None
    if p is not None and not has_one_column and _is_coercive(form, p):
        return None
    slopes = _collect_slopes(form)
    Z, q, (lower, upper, lower_open, upper_open), _ = slopes
    for direction in (
        [np.ones(1), -np.ones(1)]
        if has_one_column
        else _list_candidate_directions(slopes, deadline)
    ):
        change = Z @ direction
        change[np.abs(change) <= ROUNDING_TOLERANCE * (abs(Z) @ np.abs(direction))] = 0.0
        rates = np.where(change > 0, change * upper, np.where(change < 0, change * lower, 0.0))
        rate = rates.sum() + q @ direction
        rounding = ROUNDING_TOLERANCE * (np.abs(rates).sum() + np.abs(q) @ np.abs(direction))
        if rate < -rounding:
            return RecessionDirection(direction[: form.q.size], True)
        if (
            rate <= rounding < np.inf
            and ((change > 0) & upper_open | (change < 0) & lower_open).any()
        ):
            return RecessionDirection(direction[: form.q.size], False)
    return None if p is not None or function.is_separable else _find_separating_direction(form)


def _find_separating_direction(form: StandardForm) -> RecessionDirection | None:
    """A descent ray that the box of a row-wise norm hides, by Frank-Wolfe steps on |Z'p + q|."""
    function = form.function
    lower, upper = (np.broadcast_to(end, form.size) for end in function.conjugate_domain[:2])
    start = function.project_onto_conjugate_domain(np.zeros(form.size))
    residual = form.Z.T @ start + form.q
    for _ in range(_MAX_SEPARATION_STEPS):
        change = form.Z @ -residual
        slopes = np.where(change > 0, upper, np.where(change < 0, lower, start))
        for part, rows in list_parts(function, form.size):
            if isinstance(part, RowwiseFunction):
                slopes[rows] = part.maximize_over_conjugate_domain(change[rows])
        vertex = form.Z.T @ slopes + form.q  # the objective's rate is -vertex'residual
        magnitude = (np.abs(form.Z.T) @ np.abs(slopes) + np.abs(form.q)) @ np.abs(residual)
        if not np.isfinite(magnitude):
            break
        if vertex @ residual > ROUNDING_TOLERANCE * form.size * magnitude:
            return RecessionDirection(-residual, True)
        step = vertex - residual
        residual = residual + np.clip(-(residual @ step) / (step @ step), 0.0, 1.0) * step
    return None


def _list_candidate_directions(slopes: _Slopes, deadline: float) -> Iterator[Array]:
    """Candidate directions: the steepest descent at infinity, and the best one of slope 0."""
    transform, _, Z, q, _ = slopes.coordinates
    (row_count, column_count), identity = Z.shape, sp.eye_array(Z.shape[0])
    domain = slopes.domain
    lower, upper = domain[:2]
    rows = [
        sp.hstack(
            [
                sp.diags_array(np.where(np.isfinite(end), end, side)) @ sp.csr_array(Z),
                -identity * np.isfinite(end),
            ]
        )
        for end, side in ((lower, -1.0), (upper, 1.0))
    ]
    rate = np.concatenate([q, np.ones(row_count)])
    radius = np.append(
        np.ones(column_count), np.where(np.isfinite(lower) | np.isfinite(upper), np.inf, 0.0)
    )
    open_end_slopes = Z.T @ (
        1.0 * ((lower == 0) & domain.lower_open) - 1.0 * ((upper == 0) & domain.upper_open)
    )
    constraints, bounds = sp.vstack([*rows, rate[None]]), np.array([-radius, radius])
    for cost in (rate, np.concatenate([open_end_slopes, np.zeros(row_count)])):
        result = solve_linear_program(
            cost, constraints, np.zeros(2 * row_count + 1), bounds, deadline
        )
        if result is None or not (y := result.x[:column_count]).any():
            continue
        yield transform @ y
        # The linear program holds rows constant only to its tolerance; a ray needs rounding.
        is_constant = np.abs(Z @ y) <= 10 * LP_TOLERANCE * compute_max_abs(y)
        if (ray := project_onto_null_space(slopes.Z[is_constant], transform @ y)) is not None:
            yield ray
