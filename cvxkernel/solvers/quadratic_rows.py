"""A method for forms with more quadratic rows than points, such as the edges of a graph penalty.

With the multipliers p of those rows fixed, the others are a small standard form. The dual's
maximum over them is a smooth, strongly concave function of p, which L-BFGS maximises. An iteration
costs one product with K, however many quadratic rows there are.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cvxkernel._arrays import Array
from cvxkernel.duality.certificate import Assessment
from cvxkernel.functions.affine_composition import compose_affine
from cvxkernel.functions.plq import convert_to_plq
from cvxkernel.operators.base import scatter_rows
from cvxkernel.problems.standard import Block, Point, StandardForm
from cvxkernel.solvers.monitor import Monitor

_MEMORY, _MAX_ITERATIONS = 20, 400  # the latter suffices for a condition number of about 1,000
_MAX_STALLED_ITERATIONS = 20  # without halving the gap; a bias can put kinks into the function
_MAX_OVERSHOOT = 0.9  # a step is shortened if the slope at its end is this share of the first
_FIRST_STEP = 0.1  # of the step that ignores K; later steps take their length from the curvature
_INNER_GAP_SHARE, _MAX_INNER_TOL = 1e-2, 1e-4  # of the outer gap, to which the inner form is solved
_TOL_SHARE = 0.3  # of tol, for each of the inner and the outer gap

InnerSolver = Callable[[StandardForm, float, Monitor, Point | None], Assessment[Point]]


def find_quadratic_rows(form: StandardForm) -> Array | None:
    """A mask of the rows of quadratic blocks that outnumber K's; None unless there are others."""
    if form.A is None or not form.function.is_separable:
        return None
    is_quadratic = [block.size > form.gram.n and _is_quadratic(block) for block in form.blocks]
    if all(is_quadratic) or not any(is_quadratic):
        return None
    mask = np.repeat(is_quadratic, [block.size for block in form.blocks])
    # The other rows must determine beta, or else the inner form has no solution.
    is_determined = not form.q.size or np.linalg.matrix_rank(form.Z[~mask]) == form.q.size
    reads_kernel = form.A[mask].nnz >= mask.sum() and form.A[~mask].nnz > 0
    return mask if is_determined and reads_kernel else None


def _is_quadratic(block: Block) -> bool:
    plq = convert_to_plq(block.function)
    return plq is not None and bool(
        ((plq.curvatures == plq.ends[0]) & (plq.ends[0] > 0) & (plq.ends[0] < np.inf)).all()
    )


def solve_by_quadratic_rows(
    form: StandardForm,
    mask: Array,
    tol: float,
    monitor: Monitor,
    start: Point | None,
    solve_inner: InnerSolver,
    certify: Callable[[Point], Assessment[Point]],
) -> None:
    """Pass points to `certify` until it accepts one, or an inner solve fails."""
    assert form.A is not None
    A, Z, inner_A = form.A[mask], form.Z[mask], form.A[~mask]
    points = np.unique(inner_A.indices).astype(np.intp)
    blocks = [
        (b, rows) for b, rows in zip(form.blocks, form.rows, strict=True) if not mask[rows][0]
    ]
    inner_form = replace(
        form, gram=form.gram.select_submatrix(points), A=inner_A[:, points], Z=form.Z[~mask]
    )
    # In the variables x, the rows' conjugates have unit curvature: p = origin + roots * x.
    derivatives = form.function.select_rows(np.flatnonzero(mask)).evaluate_derivatives(
        np.zeros(len(Z))
    )
    origin, roots = derivatives.right, np.sqrt(derivatives.curvature)
    x = ((start or form.origin).p[mask] - origin) / roots
    pairs: deque[tuple[Array, Array]] = deque(maxlen=_MEMORY)
    inner_point = start and Point(start.c[points], start.beta, start.p[~mask])
    previous, gap, reference_gap, stall_count = None, 1.0, np.inf, 0
    for _ in range(_MAX_ITERATIONS):
        monitor.begin_iteration()
        p = origin + roots * x
        c = A.T @ p / -form.lam
        offsets = form.apply_row_map(form.gram.multiply(c))
        shifted = [b._replace(function=compose_affine(b.function, b=offsets[r])) for b, r in blocks]
        inner_tol = max(min(_INNER_GAP_SHARE * gap, _MAX_INNER_TOL), _TOL_SHARE * tol)
        inner = solve_inner(
            replace(inner_form, blocks=shifted, q=form.q + Z.T @ p),
            inner_tol,
            Monitor(None if monitor.time_limit is None else monitor.time_limit - monitor.elapsed),
            inner_point,
        )
        inner_point = inner.point
        inner_c = scatter_rows(inner_point.c, points, c.size)
        z = offsets[mask] + A @ form.gram.multiply(inner_c) + Z @ inner_point.beta
        gradient, multipliers = x - roots * z, scatter_rows(p, mask, form.size)
        multipliers[~mask] = inner_point.p
        point = Point(c + inner_c, inner_point.beta, multipliers)
        gap = 0.5 * float(gradient @ gradient / np.float64(inner.certificate.scale + 0.5 * x @ x))
        monitor.record_progress("quadratic rows", gap, point._replace)
        if not inner.certificate.ok or not gap > _TOL_SHARE * tol:
            is_done = certify(point).certificate.ok or not inner.certificate.ok
            is_exhausted = inner_tol < tol and not gap > _INNER_GAP_SHARE * tol
            if is_done or is_exhausted:
                return
        reference_gap, stall_count = (
            (gap, 0) if 2 * gap < reference_gap else (reference_gap, stall_count + 1)
        )
        if stall_count > _MAX_STALLED_ITERATIONS:
            break
        if previous is not None:
            step, change = x - previous[0], gradient - previous[1]
            if step @ change > 0:
                pairs.append((step, change))
            if step @ gradient > -_MAX_OVERSHOOT * (step @ previous[1]) > 0:
                x = previous[0] - step * (step @ previous[1]) / (step @ change)  # the secant's root
                continue
        previous, x = (x, gradient), x - _apply_inverse_hessian(pairs, gradient)
    certify(point)


def _apply_inverse_hessian(pairs: deque[tuple[Array, Array]], gradient: Array) -> Array:
    """The two-loop recursion of L-BFGS, for pairs of a step and the change of the gradient."""
    if not pairs:
        return _FIRST_STEP * gradient
    direction, weights = gradient.copy(), []
    for step, change in reversed(pairs):
        weights.append(step @ direction / (step @ change))
        direction -= weights[-1] * change
    step, change = pairs[-1]
    direction *= min(step @ change / (change @ change), 1.0)
    for (step, change), weight in zip(pairs, reversed(weights), strict=True):
        direction += (weight - change @ direction / (step @ change)) * step
    return direction
