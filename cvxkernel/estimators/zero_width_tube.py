"""A warm start for nu-regression where C is so large that the optimal tube has zero width.

Both tube constraints are then active in every row, so the dual is degenerate and converges slowly.
The equivalent model with an absolute loss converges quickly.
"""

import numpy as np

from cvxkernel._arrays import Array
from cvxkernel.functions.calculus import add_functions
from cvxkernel.problems.standard import Block, Point, StandardForm
from cvxkernel.solvers.monitor import Monitor
from cvxkernel.solvers.standard import solve_standard

_INITIAL_SAMPLE_SIZE = 512
# A subsample only decides whether to continue, which a rough solution shows.
_SAMPLE_TOLERANCE = 1e-2


def solve_zero_width_tube(form: StandardForm, tol: float, monitor: Monitor) -> Point | None:
    """The optimum of a nu-regression form if it has eps = 0, and otherwise None."""
    row_count, absolute = form.gram.n, add_functions(*(block.function for block in form.blocks))
    bounds, multiplier_sum = np.broadcast_to(absolute.conjugate_domain.upper, row_count), form.q[-1]
    order, sample_size = np.random.default_rng(0).permutation(row_count), _INITIAL_SAMPLE_SIZE

    def solve_subset(rows: Array, tol: float) -> Point | None:
        """The fit to `rows`, or None if sum(|p|) exceeds their fraction of `multiplier_sum`."""
        block = Block("the loss", absolute.select_rows(rows), rows.size)
        subproblem = StandardForm(
            form.gram.select_submatrix(rows),
            form.lam,
            [block],
            None,
            form.Z[rows, :-1],
            form.q[:-1],
        )
        solved = solve_standard(subproblem, tol, monitor.spawn(), None).standard
        weight_fraction = bounds[rows].sum() / bounds.sum()
        return (
            solved[1]
            if solved and np.abs(solved[1].p).sum() <= weight_fraction * multiplier_sum
            else None
        )

    while 2 * sample_size < row_count:  # subsamples detect a positive width at a lower cost
        if solve_subset(np.sort(order[:sample_size]), _SAMPLE_TOLERANCE) is None:
            return None
        sample_size *= 3
    if (point := solve_subset(np.arange(row_count), 0.5 * tol)) is None:
        return None
    c, beta, p = point
    # Add the rest of `multiplier_sum` equally to both constraints, where it cancels in P.
    slack = bounds - np.abs(p)
    common_part = slack * (multiplier_sum - np.abs(p).sum()) / (2 * slack.sum() or 1.0)
    multipliers = np.concatenate([np.maximum(p, 0) + common_part, np.minimum(p, 0) - common_part])
    return Point(c, np.append(beta, 0.0), multipliers)
