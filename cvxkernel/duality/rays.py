"""Rays that prove a general form infeasible or unbounded, and the problems that find them.

A ray meets the standard of a dual bound: it satisfies its equations to rounding, entry by entry.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import EPS, Array, Matrix
from cvxkernel.duality.general_certificate import compute_dual_value, estimate_rounding_error
from cvxkernel.duality.repair import list_feasible_multipliers, list_repairs
from cvxkernel.functions.cones import PowerCone
from cvxkernel.functions.plq import PLQ
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.functions.sets import Box, ProductSet
from cvxkernel.functions.vector import ConeIndicator, VectorFunction
from cvxkernel.problems.general import GeneralForm, GeneralPoint, GeneralTerm

_ROUNDING_MULTIPLE = 8.0  # a ray's value must have its sign by this many rounding errors
_RESOLVED_SHARE = 1e-6  # the square of a smaller share of a cone's height is lost in rounding


def drop_objective(problem: GeneralForm) -> GeneralForm:
    """The problem with each term replaced by the indicator of its domain."""

    def make_indicator(term: GeneralTerm) -> GeneralTerm:
        f = term.function
        if isinstance(f, ConeIndicator):
            return term
        ends = f.domain if isinstance(f, ScalarFunction) else (-np.inf, np.inf)
        return GeneralTerm(PLQ.from_interval(*ends), term.size, True)

    terms = list(map(make_indicator, problem.terms))
    return replace(problem, terms=terms, cost=0 * problem.cost, constant=0.0)


def build_phase_one(problem: GeneralForm, gains: Array) -> tuple[GeneralForm, Matrix]:
    """min -t over t <= 1 and x, where row i stays t gains[i] inside its domain.

    The variables are (x, t). The matrix takes the new rows' multipliers to the problem's own.
    """
    selected, shifts, terms = [np.zeros(0, int)], [np.zeros(0)], []
    for f, span in drop_objective(problem).functions:
        rows = np.arange(span.start, span.stop)
        if isinstance(f, ScalarFunction):
            sides = list(_list_sides(f, rows, gains[rows]))
        else:
            sides = [(rows, -f.domain.interior_direction, f)]  # type: ignore[attr-defined]
        for own, direction, function in sides:
            selected.append(own)
            shifts.append(direction * gains[own])
            terms.append(GeneralTerm(function, own.size, True))
    selection = sp.eye_array(problem.offset.size, format="csr")[np.concatenate(selected)]
    selection = sp.vstack([selection, sp.csr_array((1, problem.offset.size))], format="csr")
    column = sp.csr_array(np.append(np.concatenate(shifts), 1.0)[:, None])
    offset = selection @ problem.offset
    offset[-1] = -1.0
    phase_one = GeneralForm(
        sp.hstack([selection @ problem.matrix, column], format="csr"),
        offset,
        np.append(0 * problem.cost, -1.0),
        [*terms, GeneralTerm(PLQ.from_interval(-np.inf, 0.0), 1, True)],
    )
    return phase_one, selection.T


def _list_sides(
    f: ScalarFunction, rows: Array, gains: Array
) -> Iterator[tuple[Array, float, ScalarFunction | VectorFunction]]:
    """The rows with an upper bound, with a lower one, and those that stay equations."""
    lower, upper = (np.broadcast_to(end, rows.size) for end in f.domain)
    is_equation = (lower == upper) & (gains == 0)
    for direction, mask in [
        (1.0, np.isfinite(upper) & ~is_equation),
        (-1.0, np.isfinite(lower) & ~is_equation),
        (0.0, is_equation),
    ]:
        if mask.any():
            ends = (
                -np.inf if direction > 0 else lower[mask],
                np.inf if direction < 0 else upper[mask],
            )
            yield rows[mask], direction, PLQ.from_interval(*ends)


@np.errstate(all="ignore")
def verify_farkas_ray(problem: GeneralForm, x: Array, p: Array) -> Array | None:
    """Multipliers near p by which the constraints add up to a contradiction, if there are such."""
    constraints = drop_objective(problem)
    for ray in list_feasible_multipliers(constraints, p):
        rounding = estimate_rounding_error(constraints, x, ray)
        is_contradiction = compute_dual_value(constraints, x, ray) > _ROUNDING_MULTIPLE * rounding
        if is_contradiction and _is_resolved(constraints.conjugate_domain, ray):
            return ray
    return None


def build_recession_problem(problem: GeneralForm) -> GeneralForm:
    """The objective's slope at infinity, as a function of the direction."""

    def make_recession_term(term: GeneralTerm) -> GeneralTerm:
        f = term.function
        if isinstance(f, ScalarFunction):
            return replace(term, function=PLQ.from_interval(*f.conjugate_domain[:2]).transposed)
        return replace(term, function=f.recession_function)

    terms = list(map(make_recession_term, problem.terms))
    return replace(problem, terms=terms, offset=0 * problem.offset, constant=0.0)


def bound_variables(problem: GeneralForm, bounds: Array) -> GeneralForm:
    """The problem with |x| <= bounds, as its last rows."""
    term = GeneralTerm(PLQ.from_interval(-1.0, 1.0), bounds.size, True)
    return problem.append_term(term, sp.diags_array(1 / bounds), 0 * bounds)


@np.errstate(all="ignore")
def verify_descent_ray(recession: GeneralForm, point: GeneralPoint) -> bool:
    """Whether the objective falls without bound along a direction near the point's x."""
    size, z = point.x.size, recession.compute_rows(point.x)
    for vector in list_repairs(
        sp.hstack([recession.matrix, -sp.eye_array(z.size)]),
        recession.offset,
        ProductSet.join([Box(size), *recession.domain.parts]),
        np.concatenate([point.x, z]),
        np.concatenate(recession.units[::-1]),
    ):
        direction, z = np.split(vector, [size])
        slopes = np.append(recession.evaluate_terms(z), recession.cost * direction)
        rounding = np.abs(slopes).sum() + np.abs(point.p) @ recession.magnitudes @ np.abs(direction)
        if slopes.sum() < -_ROUNDING_MULTIPLE * EPS * rounding and _is_resolved(
            recession.domain, z
        ):
            return True
    return False


def _is_resolved(domain: ProductSet, ray: Array) -> bool:
    """Whether the ray is in its second-order cones by more than rounding, or has no tiny entries.

    cvxpy writes x^2 <= u as a cone on (1 + u, 1 - u, 2x). Rounding there admits rays with x up to
    1e-8 u, which no rounding of the user's own constraint would.
    """
    for cone, v in domain.split(ray):
        if isinstance(cone, PowerCone) and cone.exponents.shape[1] == 1:
            height, tail = np.hsplit(np.abs(v[cone.indices]), [1])
            amplified = np.where(tail > 0, np.maximum(tail, _RESOLVED_SHARE * height), 0.0)
            if (np.linalg.norm(amplified, axis=1) > (1 + 16 * EPS) * height[:, 0]).any():
                return False
    return True
