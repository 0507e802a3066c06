"""Newton's method on the optimality conditions of a general form whose terms are all elementwise.

A solver's point shows which rows rest at a kink or a bound. With those fixed, a few steps make a
linear or quadratic problem exact to rounding, and a smooth one converge quadratically.
"""

import numpy as np

from cvxkernel._arrays import Array, compute_max_abs
from cvxkernel._sparse import multiply_accurately, solve_saddle_point
from cvxkernel.functions.affine_composition import SeparableSum
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.problems.general import GeneralForm, GeneralPoint

_MAX_STEPS = 6
_MIN_CURVATURE = 1e-14  # a row with less is linear, and its multiplier is its slope


@np.errstate(all="ignore")
def polish_point(problem: GeneralForm, point: GeneralPoint) -> GeneralPoint | None:
    """The iterate with the least residual, for a problem whose numbers are near 1."""
    functions = [f for f, _ in problem.functions if isinstance(f, ScalarFunction)]
    if not (problem.matrix.nnz and len(functions) == len(problem.terms)):
        return None
    function = SeparableSum.from_parts(functions, [term.size for term in problem.terms])
    transposed, (x, p) = problem.matrix.T.tocsr(), point
    best, least_residual = None, np.inf
    for step in range(_MAX_STEPS + 1):
        z = problem.compute_rows(x)
        nearest, p, curvature = function.compute_prox(z, p, 1.0)
        gradient: Array = multiply_accurately(transposed, p, problem.cost)
        residual = compute_max_abs(np.append(gradient, z - nearest))
        if not (np.isfinite(gradient).all() and np.isfinite(z).all()):
            break
        if step and residual < least_residual:
            best, least_residual = GeneralPoint(x, p), residual
        rows = np.flatnonzero(curvature > _MIN_CURVATURE)
        if step == _MAX_STEPS or residual == 0 or rows.size == 0:
            break
        dx, dp = solve_saddle_point(
            problem.matrix[rows],
            np.zeros(x.size),
            1 / curvature[rows],
            -gradient,
            (nearest - z)[rows],
        )
        x, p = x + dx, p.copy()
        p[rows] += dp
    return best or GeneralPoint(x, p)
