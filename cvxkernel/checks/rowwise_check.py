"""The tests of `ck.check_loss` for a row-wise loss."""

import inspect
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike

from cvxkernel._arrays import Array, convert_to_array, convert_to_floats, require_signature
from cvxkernel.errors import InputError
from cvxkernel.losses.rowwise import RowwiseLoss

_PROBE_SCALES = 1e-2, 0.3, 1.0, 3.0, 10.0  # of the random points, in units of the argument's scale
_TOLERANCE = 1e-7  # relative; allows for the error of a conjugate that is computed by root finding


class Mismatch(NamedTuple):
    """The fields of a failed `LossCheck`."""

    message: str
    row: int
    y: Array
    p: Array
    claimed: float
    derived: float


def find_conjugate_mismatch(
    loss: RowwiseLoss, y: ArrayLike, claim: Callable[..., Any] | None, params: dict[str, Any]
) -> Mismatch | None:
    """A point where the derived conjugate differs from the loss or from the NumPy `claim`."""
    Y, rng = convert_to_floats(y, "y"), np.random.default_rng(0)
    function = loss.build_function(Y.shape, Y, **params)
    unit = function.estimate_argument_scale(np.zeros(Y.size))
    centre = np.reshape(np.broadcast_to(-function.b / function.a, Y.size), Y.shape, order="F")
    points = [centre + scale * unit * rng.normal(size=Y.shape) for scale in _PROBE_SCALES]
    slopes = [
        function.compute_subdifferential(Z.ravel(order="F")).right.reshape(Y.shape, order="F")
        for Z in points
    ]
    tests = [
        ("P Z - v(Z) at a slope of v", P, (P * Z).sum(axis=1) - loss(Z, Y, **params).value)
        for Z, P in zip(points, slopes, strict=True)
    ]
    if claim is not None:
        accepted = inspect.signature(claim).parameters
        takes_all = any(x.kind is x.VAR_KEYWORD for x in accepted.values())
        keywords = {k: v for k, v in (loss.params | params).items() if takes_all or k in accepted}
        require_signature("The claim f(P, Y)", claim, 2, **keywords)
        # Convex combinations are in the domain, and extrapolated or perturbed slopes mostly not.
        probes = [a + weight * (b - a) for a, b in pairwise(slopes) for weight in (0.3, 1.7, -4.1)]
        probes += [P + 0.1 * np.abs(P).max() * rng.normal(size=Y.shape) for P in slopes]
        for P in probes:
            values = claim(P, Y, **keywords)
            values = values.value if isinstance(values, cp.Expression) else values
            if (values := convert_to_array(values, "The claim")).shape != Y.shape[:1]:
                raise InputError(f"The claim must give one value per row, not {values.shape}.")
            tests.append(("The claim is wrong", P, values))
    for description, P, claimed in tests:
        derived = loss.conjugate(P, Y, **params).value
        magnitude = np.abs(P).sum(axis=1) * _PROBE_SCALES[-1] * unit + np.abs(slopes).mean() * unit
        is_equal = np.isclose(claimed, derived, _TOLERANCE, _TOLERANCE * magnitude)
        if (rows := np.flatnonzero(~is_equal)).size:
            row = int(rows[0])
            message = (
                f"{description} at p = {P[row].round(6)} for y = {Y[row]} (row {row}): "
                f"{claimed[row]:.9g}, but the conjugate derived for {loss.name} is "
                f"{derived[row]:.9g}."
            )
            return Mismatch(message, row, Y[row], P[row], float(claimed[row]), float(derived[row]))
    return None
