"""Comparison of a formula with the numerical conjugate, which shares no code with it."""

from itertools import pairwise

import numpy as np
import sympy as sp

from cvxkernel._arrays import Array
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.symbolic.case import Case
from cvxkernel.symbolic.nodes import MP, Number, Supremum, evaluate
from cvxkernel.symbolic.region import list_interior_points
from cvxkernel.symbolic.sampling import Sample

SLOPE, MAXIMIZER = sp.symbols("p z")
_TOLERANCE = 1e-7  # relative; allows for a conjugate that is computed by root finding
_END_DISTANCE = 1e-5  # relative; nearer to an end, float64 cannot tell the two sides apart
_OVERFLOW_THRESHOLD = 1e150  # larger values count as inf
_MAX_MAXIMIZER = 1e12  # a maximiser beyond this stands for one at infinity
_MAXIMIZER_STEP = 0.01  # relative; the objective must not be higher this far to either side
_PROBE_ARGUMENTS = np.array([-7.3, -1.9, -0.6, 0.1, 0.8, 1.4, 3.1, 8.7])
_END_ROUNDING = MP.mpf("1e-44")  # an argument this close to an end, relatively, is that end
_LIMIT_DISTANCES = MP.mpf("1e-15"), MP.mpf("1e-30")
_CONVERGENCE_RATIO = 0.9  # of the distances from a finite limit at those two points
_MIN_DIVERGENCE = 1e-3  # the least increase between them towards an infinite limit
_SEARCHED_POINT_COUNT = 3  # a search takes 100 times as long as an evaluation


@np.errstate(all="ignore")
def verify_case(case: Case, sample: Sample) -> bool:
    """Whether the case is right at a sample: inside each row, beside each end, and at each end."""
    verifier, function = _Verifier(case, sample), sample.function
    ends = _list_ends(case, sample)
    if not all(map(MP.isfinite, ends)):
        return False
    slopes = _list_slopes(ends, function)
    prox = function.compute_prox(0 * slopes, function.project_onto_conjugate_domain(slopes), 0.0)
    expected, maximizers = np.broadcast_arrays(function.evaluate_conjugate(slopes), prox.x)
    indices = np.arange(slopes.size)
    if requires_search(case.expression):
        is_slow = np.array([requires_search(verifier.select_branch(p)) for p in slopes])
        slow_indices = indices[is_slow & np.isfinite(expected)]
        stride = slow_indices.size // _SEARCHED_POINT_COUNT + 1
        indices = np.concatenate([indices[~is_slow], slow_indices[stride // 2 :: stride]])
    return all(
        verifier.verify_value(slopes[k], expected[k], maximizers[k]) for k in indices
    ) and all(map(verifier.verify_end, ends))


def requires_search(expression: sp.Expr) -> bool:
    """Whether there is a supremum over another variable than z, whose maximiser is known."""
    return any(node.args[2] != MAXIMIZER for node in expression.atoms(Supremum))


def _list_ends(case: Case, sample: Sample) -> list[Number]:
    """The values of p at which the row changes."""
    scale = evaluate(case.argument, sample.point | {SLOPE: 1})
    signs = (1, -1) if case.argument.has(sp.Abs) else (1,)
    ends = {end for row in case.rows for end in (row.lower, row.upper)} - {sp.oo, -sp.oo}
    return sorted(sign * evaluate(end, sample.point) / scale for end in ends for sign in signs)


def _list_slopes(ends: list[Number], function: ScalarFunction) -> Array:
    """Test values of p, from the formula's rows and from the loss."""
    arguments = function.project_onto_domain(_PROBE_ARGUMENTS)
    slopes = list(function.compute_subdifferential(arguments).right)
    numerical_ends = [float(np.ravel(end)[0]) for end in function.conjugate_domain[:2]]
    all_ends = np.array([end for end in [*map(float, ends), *numerical_ends] if np.isfinite(end)])
    for lower, upper in pairwise([-MP.inf, *ends, MP.inf]):
        slopes += map(float, list_interior_points(lower, upper))
    distances = _END_DISTANCE * (np.abs(all_ends) + _END_DISTANCE)
    points = np.concatenate([slopes, all_ends - 2 * distances, all_ends + 2 * distances])
    is_near_end = (np.abs(points[:, None] - all_ends) < distances).any(axis=1)
    return np.unique(points[(np.abs(points) < _MAX_MAXIMIZER) & ~is_near_end])


class _Verifier:
    """A case at one sample."""

    def __init__(self, case: Case, sample: Sample) -> None:
        self.case, self.point, self.function = case, sample.point, sample.function
        self.row_ends = [
            (evaluate(row.lower, self.point), evaluate(row.upper, self.point)) for row in case.rows
        ]

    def evaluate(self, expression: sp.Expr, p: Number, z: Number | None = None) -> Number:
        return evaluate(expression, self.point | {SLOPE: p} | ({} if z is None else {MAXIMIZER: z}))

    def select_branch(self, p: Number) -> sp.Expr:
        argument = self.evaluate(self.case.argument, p)
        below, above = (argument + side * _END_ROUNDING * abs(argument) for side in (-1, 1))
        for row, (lower, upper) in zip(self.case.rows, self.row_ends, strict=True):
            if (below <= upper if row.includes_upper else above < upper) and (
                above >= lower if row.includes_lower else below > lower
            ):
                return row.value
        return sp.oo

    def verify_value(self, p: float, expected: float, maximizer: float) -> bool:
        branch = self.select_branch(p)
        is_attained = abs(maximizer) < _MAX_MAXIMIZER and expected < _OVERFLOW_THRESHOLD
        tolerance = _TOLERANCE * (1 + abs(expected) + (abs(p * maximizer) if is_attained else 0))
        if branch.has(Supremum) and not requires_search(branch):
            # A concave objective has its supremum at a local maximum, which saves the search.
            z = self.evaluate(self.case.variable, p, maximizer)
            steps = (k * _MAXIMIZER_STEP * (1 + abs(z)) for k in (0, -1, 1))
            values = (self.evaluate(branch, p, z + step) for step in steps)
            return not is_attained or (
                abs(next(values) - expected) <= tolerance
                and all(value <= expected + tolerance for value in values)
            )
        value = self.evaluate(branch, p)
        if expected > _OVERFLOW_THRESHOLD:
            return bool(value > _OVERFLOW_THRESHOLD)
        return bool(abs(value - expected) <= tolerance)

    def verify_end(self, end: Number) -> bool:
        """A conjugate is closed, so its value at an end is its limit from inside the domain."""
        if (branch := self.select_branch(end)).has(Supremum):
            return True
        value, is_isolated = self.evaluate(branch, end), True
        for side in (-1, 1):
            neighbors = [end + side * step for step in _LIMIT_DISTANCES]
            branch = self.select_branch(neighbors[1])
            is_isolated &= branch == sp.oo
            if branch == sp.oo or branch.has(Supremum):
                continue
            far, near = (self.evaluate(branch, p) for p in neighbors)
            if value == MP.inf:
                if not near - far > _MIN_DIVERGENCE:
                    return False
            elif not abs(value - near) <= _CONVERGENCE_RATIO * abs(value - far) + _TOLERANCE:
                return False
        if is_isolated:
            p = self.function.project_onto_conjugate_domain(np.array([float(end)]))
            return bool(
                np.isclose(float(value), self.function.evaluate_conjugate(p)[0], _TOLERANCE)
            )
        return True
