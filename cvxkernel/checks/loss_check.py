"""`ck.check_loss`: tests of a derived conjugate against its loss, and of a claimed conjugate."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike

from cvxkernel import _cvxpy
from cvxkernel._arrays import (
    Array,
    RowData,
    convert_to_array,
    flatten_column_major,
    require_signature,
    require_type,
)
from cvxkernel.checks.rowwise_check import find_conjugate_mismatch
from cvxkernel.errors import InputError, InputTypeError
from cvxkernel.functions.evaluator import ExpressionEvaluator
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.losses.arguments import convert_to_targets
from cvxkernel.losses.definition import Loss
from cvxkernel.losses.rowwise import RowwiseLoss

# Distances of the test points from each breakpoint, in units of 1 and of the argument's scale.
_PROBE_DISTANCES = np.array([0.0, 1e-3, 0.03, 0.2, 0.5, 0.9, 1.0, 1.3, 2.0, 5.0, 20.0])
_TOLERANCE = 1e-7  # relative; allows for the error of a conjugate that is computed by root finding
_ZERO_TOLERANCE = 1e-8  # relative to a typical product of a slope and an argument
_BOUNDARY_TOLERANCE = 1e-12  # this near the domain's boundary, a claim may be inf by rounding
_OVERFLOW_THRESHOLD = 1e200  # larger values count as inf


@dataclass(frozen=True, repr=False)
class LossCheck:
    """`ok`, or the point at which a test failed: `p` for the target `y` in row `row`."""

    ok: bool
    message: str
    row: int | None = None
    y: RowData | None = None
    p: RowData | None = None
    claimed: float | None = None
    derived: float | None = None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.message


@np.errstate(all="ignore")
def check_loss(
    loss: Loss, y: ArrayLike, conjugate: Callable[..., Any] | None = None, **params: Any
) -> LossCheck:
    """Test a loss at the targets y, and any conjugate that is claimed for it, domain included.

    The claim is `conjugate`, or else the one registered on the loss. It is a function
    `(p, y, **params)` in NumPy, with inf outside the domain, or in cvxpy, where it may return
    the pair (expression, constraints).

    Examples:
        >>> import cvxkernel as ck
        >>> ck.check_loss(ck.hinge, [1, -1], lambda p, y: np.where(p * y <= 0, p * y, np.inf)).ok
        False
    """
    if not isinstance(loss, Loss):
        raise InputTypeError("loss must be a Loss. Decorate your function with @ck.loss.")
    require_type("conjugate", conjugate, Callable | None, "a function of (p, y)")
    if isinstance(loss, RowwiseLoss):
        claim = conjugate or loss.closed_form
        if (mismatch := find_conjugate_mismatch(loss, y, claim, params)) is not None:
            return LossCheck(False, *mismatch)
        kind = "derived" if claim is None else "claimed"
        return LossCheck(True, f"The {kind} conjugate of {loss.name} holds at every test point.")
    z = cp.Variable(len(np.atleast_1d(convert_to_targets(y, loss.targets, loss.name))))
    atom = loss(z, y, **params)
    function, targets = atom.call.function(), atom.call.y
    points = list(_generate_points(function, z.size))
    slopes = list(_generate_slopes(function, points))
    zero_tolerance = (
        _ZERO_TOLERANCE
        * float(np.median(np.abs(slopes)))
        * function.estimate_argument_scale(points[0])
    )

    def report_failure(
        description: str, rows: Array, p: Array, claimed: Array, derived: Array
    ) -> LossCheck:
        row = int(np.flatnonzero(rows)[0])
        message = (
            f"{description} at p = {p[row]:.6g} for y = {targets[row]} (row {row}): "
            f"{claimed[row]:.9g}, but the conjugate derived for {loss.name} is {derived[row]:.9g}."
        )
        return LossCheck(
            False,
            message,
            row,
            targets[row],
            float(p[row]),
            float(claimed[row]),
            float(derived[row]),
        )

    for x in points:  # Fenchel-Young must hold with equality at cvxpy's values
        p = np.nan_to_num(function.compute_subdifferential(x).right, posinf=np.nan, neginf=np.nan)
        expected = p * x - flatten_column_major(ExpressionEvaluator({z: x})(atom))
        derived = function.evaluate_conjugate(
            function.project_onto_conjugate_domain(np.nan_to_num(p))
        )
        if (
            is_wrong := np.isfinite(expected)
            & _find_mismatches(expected, derived, np.abs(p * x) + zero_tolerance)
        ).any():
            return report_failure("p z - v(z) at a slope of v", is_wrong, p, expected, derived)
    claim = conjugate or loss.closed_form
    if claim is None:
        return LossCheck(
            True, f"{loss.name} is convex and elementwise, and its derived conjugate fits it."
        )
    evaluate = _make_claim_evaluator(claim, targets, atom.call.params)
    for p in slopes:
        claimed, derived = evaluate(p), function.evaluate_conjugate(p)
        size = np.abs(p) * function.estimate_argument_scale(points[0]) + zero_tolerance
        at_lower, at_upper = (
            np.isclose(p, end, _BOUNDARY_TOLERANCE, 0) for end in function.conjugate_domain[:2]
        )
        if (
            is_wrong := _find_mismatches(claimed, derived, size)
            & ~((at_lower | at_upper) & ~np.isfinite(claimed))
        ).any():
            return report_failure("The claim is wrong", is_wrong, p, claimed, derived)
    return LossCheck(
        True, f"The claimed conjugate of {loss.name} holds at {len(slopes) * z.size} points."
    )


def _find_mismatches(a: Array, b: Array, magnitude: Array) -> Array:
    both_overflow = (np.nan_to_num(a, nan=np.inf) > _OVERFLOW_THRESHOLD) & (b > _OVERFLOW_THRESHOLD)
    return ~both_overflow & ~(
        np.abs(a - b) <= _TOLERANCE * (np.minimum(np.abs(a), np.abs(b)) + magnitude) + 1e-300
    )


def _generate_points(function: ScalarFunction, size: int) -> Iterator[Array]:
    """Points on both sides of each breakpoint, near and far."""
    for center in [x for x, _, _ in function.breakpoint_slopes] or [np.zeros(1)]:
        for unit in {1.0, function.estimate_argument_scale(np.zeros(size))}:
            for step in np.concatenate([_PROBE_DISTANCES, -_PROBE_DISTANCES[1:]]):
                yield function.project_onto_domain(np.broadcast_to(center + unit * step, size))


def _generate_slopes(function: ScalarFunction, points: list[Array]) -> Iterator[Array]:
    """Slopes inside the conjugate's domain, then on its ends and beyond them."""
    subdifferentials = [function.compute_subdifferential(x) for x in points]
    for derivatives in subdifferentials:
        left, right = (
            np.where(np.isfinite(side), side, 0.0) for side in (derivatives.left, derivatives.right)
        )
        yield from (
            left + fraction * (right - left)
            for fraction in ((0.3, 0.8) if np.any(left != right) else (0,))
        )
    for end in (function.conjugate_domain.lower, function.conjugate_domain.upper):
        end = np.broadcast_to(np.where(np.isfinite(end), end, 0.0), points[0].size)
        for step in (0.5, 10.0, 1e-2, 1e-5, 0.0):
            yield from (end + side * step * np.maximum(np.abs(end), 1.0) for side in (-1, 1))


def _make_claim_evaluator(
    claim: Callable[..., Any], y: Array, params: dict[str, Any]
) -> Callable[[Array], Array]:
    try:
        accepted = inspect.signature(claim).parameters
    except ValueError as error:
        raise InputTypeError(f"The claim must be a Python function of (p, y): {error}.") from error
    accepts_any_keyword = any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()
    )
    params = {
        name: value for name, value in params.items() if accepts_any_keyword or name in accepted
    }
    require_signature("The claim f(p, y)", claim, 2, **params)

    def evaluate_in_cvxpy(p: cp.Expression, y: Array) -> cp.Expression:
        result = claim(p, y, **params)
        if isinstance(result, tuple):
            return cp.promote(_cvxpy.Indicator(list(result[1])), p.shape) + result[0]
        return result

    def evaluate_in_numpy(p: Array) -> Array:
        result = claim(p, y, **params)
        values = convert_to_array(
            result.value if isinstance(result, cp.Expression) else result, "The claim"
        )
        if values.shape != p.shape or values.dtype.kind not in "biuf":
            raise InputError(
                f"The claim must give one value for each p, not the shape {values.shape} of "
                f"{values.dtype}."
            )
        return values.astype(float)

    try:
        with warnings.catch_warnings(action="error"):  # cvxpy warns of NumPy's p * y
            return Loss(evaluate_in_cvxpy).build_function((len(y),), y).evaluate
    except Exception:  # NumPy code fails on a cvxpy variable in many ways, some a bare Exception
        return evaluate_in_numpy
