"""Moving a vector until it satisfies linear equations to rounding, within a convex set.

A residual that is merely small proves nothing, because it multiplies the unknown optimum. One that
is at most a few roundings of its own addends makes the vector exactly feasible for data within
those roundings of the given data. The same iteration repairs multipliers, points and rays.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import EPS, Array, Matrix
from cvxkernel._sparse import (
    compute_row_maxima,
    multiply_accurately,
    scale_matrix,
    solve_least_squares,
)
from cvxkernel.functions.sets import Box, ConvexSet, ProductSet
from cvxkernel.problems.general import GeneralForm

MAX_RESIDUAL = 4 * EPS  # relative to the sum of the magnitudes in the equation
# On degenerate semidefinite faces, the residual rises for several steps before it falls again.
_MAX_STEPS, _MAX_STALLED_STEPS = 40, 8
# Entries that are this many residuals away from the boundary all move equally freely.
_FREE_DISTANCE = 1e4
_STEP_ACCURACY = 1e-7  # what is left of an entry below this share of its step is solve error
# An interior-point solver leaves no multiplier at 0, though the equations may require it.
_ZERO_THRESHOLDS = 0.0, 1e-9, 1e-6, 1e-3, np.inf


class Repaired(NamedTuple):
    vector: Array
    is_feasible: bool


@np.errstate(all="ignore")
def repair_vector(
    matrix: Matrix, offset: Array, domain: ConvexSet, v: Array, units: Array
) -> Repaired:
    """A vector near v, measured in `units`, in the domain and with matrix v + offset = 0."""
    matrix = sp.vstack([matrix, domain.equations[0]], format="csr")
    offset, magnitudes = np.concatenate([offset, domain.equations[1]]), abs(matrix)
    row_units, least_distance, stall_count = magnitudes @ units, np.inf, 0
    is_fixed = np.zeros(v.size, dtype=bool)
    for _ in range(_MAX_STEPS):
        if not np.isfinite(v).all():
            break
        v = domain.project(v)
        residual = multiply_accurately(matrix, v, offset)
        allowed = MAX_RESIDUAL * (magnitudes @ np.abs(v) + np.abs(offset))
        is_violated = ~(np.abs(residual) <= allowed) | np.isinf(allowed)
        if not is_violated.any():
            return Repaired(v, True)
        distance = np.max(np.abs(residual[is_violated]) / row_units[is_violated])
        stall_count = 0 if distance < 0.7 * least_distance else stall_count + 1
        least_distance = min(distance, least_distance)
        if stall_count == _MAX_STALLED_STEPS or not np.isfinite(distance):
            break
        # Rounding-level residuals of large rows would swamp the correction of much smaller rows.
        residual[~is_violated & (np.abs(residual) > distance * row_units)] = 0.0
        # An entry that a step has set to 0 stays there, or the next step's error would revive it.
        is_fixed &= stall_count == 0
        max_radii = np.where(is_fixed, 0.0, _FREE_DISTANCE * distance * units)
        v, is_zeroed = _step_onto_equations(matrix, residual, domain, v, max_radii)
        is_fixed |= is_zeroed
    return Repaired(v, False)


def _step_onto_equations(
    matrix: Matrix, residual: Array, domain: ConvexSet, v: Array, max_radii: Array
) -> tuple[Array, Array]:
    """v after the least step that cancels the residual, and the entries that this has set to 0.

    Each move is weighed against its slack.
    """
    radii, normals, slacks = domain.linearize(v)
    radii = np.minimum(radii, max_radii)
    tight = np.flatnonzero(slacks < abs(normals) @ radii)
    system = sp.block_array([[matrix, None], [normals[tight], sp.eye_array(tight.size)]])
    system = scale_matrix(system, np.ones(system.shape[0]), np.append(radii, slacks[tight]))
    maxima = compute_row_maxima(system)
    row_factors = np.where(maxima > 1e-300, 1 / maxima, 0.0)
    u = solve_least_squares(
        scale_matrix(system, row_factors, np.ones(system.shape[1])),
        -row_factors * np.append(residual, np.zeros(tight.size)),
    )[: v.size]
    moved = v + radii * u
    is_zeroed = np.abs(moved) < _STEP_ACCURACY * radii * np.abs(u).max(initial=0)
    return np.where(is_zeroed, 0.0, moved), is_zeroed


def list_repairs(
    matrix: Matrix, offset: Array, domain: ConvexSet, v: Array, units: Array
) -> Iterator[Array]:
    """The successful repairs of v, and of v with ever more of its small entries set to 0."""
    sizes, previous_count = np.abs(v) / units, -1
    for threshold in _ZERO_THRESHOLDS:
        is_kept = sizes / (sizes.max(initial=0.0) or 1.0) > threshold
        if is_kept.sum() != previous_count:
            previous_count = int(is_kept.sum())
            repaired = repair_vector(matrix, offset, domain, np.where(is_kept, v, 0.0), units)
            if repaired.is_feasible:
                yield repaired.vector


def list_feasible_multipliers(problem: GeneralForm, p: Array) -> Iterator[Array]:
    """Multipliers in the conjugates' domain with A'p + q = 0 to rounding, nearest to p first."""
    units = 1 / problem.units[0]
    return list_repairs(problem.matrix.T, problem.cost, problem.conjugate_domain, p, units)


def repair_point(problem: GeneralForm, x: Array) -> Repaired:
    """A point near x whose rows lie in the domain to rounding."""
    z = problem.compute_rows(x)
    # Starting as far inside as z is outside leaves a slack that later rounding cannot undo.
    z = 2 * problem.domain.project(z) - z
    vector, is_feasible = repair_vector(
        sp.hstack([problem.matrix, -sp.eye_array(z.size)]),
        problem.offset,
        ProductSet.join([Box(x.size), *problem.domain.parts]),
        np.concatenate([x, z]),
        np.concatenate(problem.units[::-1]),
    )
    return Repaired(vector[: x.size], is_feasible)
