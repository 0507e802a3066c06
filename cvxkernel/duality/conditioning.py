"""Well-conditioned coordinates for the unpenalised variables, such as a bias and a timestamp."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy.linalg import null_space

from cvxkernel._arrays import EPS, Array
from cvxkernel.functions.rowwise import collect_sum_ranges
from cvxkernel.problems.standard import StandardForm

# The solvers square Z's condition number, and the working-set method does so in float32.
_MAX_CONDITION_NUMBER = 100.0
_RANK_TOLERANCE = 64 * EPS  # a smaller relative singular value is the error of the factorisation


class Coordinates(NamedTuple):
    """beta = transform @ y and y = inverse @ beta. Z and q are those of y."""

    transform: Array
    inverse: Array
    Z: Array
    q: Array
    is_orthogonalised: bool


_COORDINATES: WeakKeyDictionary[StandardForm, Coordinates] = WeakKeyDictionary()


def get_coordinates(form: StandardForm) -> Coordinates:
    """Coordinates in which Z's columns have similar norms and are far from parallel."""
    if (coordinates := _COORDINATES.get(form)) is None:
        coordinates = _compute_coordinates(form.Z, form.q)
        if form.q.size and not form.function.is_separable:
            coordinates = _remove_invariant_directions(form, coordinates)
        _COORDINATES[form] = coordinates
    return coordinates


def _remove_invariant_directions(form: StandardForm, coordinates: Coordinates) -> Coordinates:
    """Without the directions that only add a constant to each group, at no cost.

    The multinomial loss has one: a common shift of the biases.
    """
    transform, inverse, Z, q, _ = coordinates
    E, sums = collect_sum_ranges(form.function, form.size)
    is_fixed = sums.lower == sums.upper
    E, totals = E[is_fixed], np.asarray(sums.lower)[is_fixed]
    means = E @ Z / E.sum(axis=1)[:, None]
    cost, cost_magnitude = q + totals @ means, np.abs(q) + np.abs(totals) @ np.abs(means)
    residual = np.linalg.qr(Z - E.T @ means, mode="r") / (np.linalg.norm(Z) or 1.0)
    _, singular_values, right = np.linalg.svd(residual)
    invariant = right[np.count_nonzero(singular_values > _RANK_TOLERANCE) :]
    is_free = np.abs(invariant @ cost) <= _RANK_TOLERANCE * (np.abs(invariant) @ cost_magnitude)
    if not (totals.size and invariant.size and is_free.all()):
        return coordinates
    basis = null_space(invariant)
    return Coordinates(transform @ basis, basis.T @ inverse, Z @ basis, q @ basis, True)


def _compute_coordinates(Z: Array, q: Array) -> Coordinates:
    sizes = np.abs(Z).max(axis=0, initial=0.0)
    sizes[sizes == 0] = 1.0
    if q.size > 1:
        _, singular_values, right = np.linalg.svd(np.linalg.qr(Z / sizes, mode="r"))
        nonzero = singular_values[singular_values > _RANK_TOLERANCE * singular_values[0]]
        if nonzero.size and nonzero[0] > _MAX_CONDITION_NUMBER * nonzero[-1]:
            gains = np.ones(q.size)
            gains[: nonzero.size] = len(Z) ** 0.5 / nonzero
            transform = right.T * gains / sizes[:, None]
            columns = Z @ transform
            columns[:, nonzero.size :] = 0.0
            cost = q @ transform
            cost[np.abs(cost) <= _RANK_TOLERANCE * (np.abs(q) @ np.abs(transform))] = 0.0
            return Coordinates(transform, right * sizes / gains[:, None], columns, cost, True)
    columns = Z if (sizes == 1).all() else Z / sizes
    return Coordinates(np.diag(1 / sizes), np.diag(sizes), columns, q / sizes, False)
