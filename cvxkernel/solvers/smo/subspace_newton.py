"""One Newton step on the free rows, for ill-conditioned blocks on which pair updates are slow."""

from contextlib import nullcontext

import numpy as np
from scipy.linalg.lapack import spotrf, spotrs

from cvxkernel._arrays import Array
from cvxkernel._threads import use_threaded_blas

_MAX_PASSES = 12  # each fixes more rows at a bound; few are left after the first ones
_MIN_THREADED_SIZE = 1500  # for smaller matrices, waking BLAS's threads costs more than it saves


def estimate_step_cost(size: int) -> float:
    """Factorisation, solves and overhead, in units of one slot of one pair update."""
    return size**3 / 120 + 12 * size**2 + 1e6


def compute_subspace_step(
    H: Array, gradient: Array, lower: Array, upper: Array, preserves_sum: bool, ridge: float
) -> tuple[Array, float]:
    """A step d that increases gradient'd - d'Hd / 2, and the fraction of it within the bounds.

    H is overwritten by its factor. Rows that exceed a bound are fixed at it by equality
    constraints, as is sum(d) = 0 if `preserves_sum`, and these enter through a Schur complement.
    """
    size = gradient.size
    H.flat[:: size + 1] *= 1 + ridge
    with use_threaded_blas() if size > _MIN_THREADED_SIZE else nullcontext():
        factor, error_code = spotrf(H.T, lower=True, overwrite_a=True, clean=False)
        if error_code:
            return np.zeros(size), 0.0

        def solve(rhs: Array) -> Array:
            return spotrs(factor, np.asfortranarray(rhs, np.float32), lower=True)[0].astype(float)

        scale = np.abs(gradient).max()
        solution = solve(np.column_stack([gradient / scale, np.ones(size)]))
        step = unconstrained = scale * solution[:, 0]
        # H^-1 times the normal of each constraint, that of the sum first.
        responses = solution[:, 1:] if preserves_sum else solution[:, :0]
        fixed, fixed_values = np.zeros(0, np.intp), np.zeros(0)
        max_fixed_count = min(size - 2, 100 + size // 4)  # more would cost a second factorisation
        for _ in range(_MAX_PASSES):
            if responses.size:
                schur, residuals = responses[fixed], unconstrained[fixed] - fixed_values
                if preserves_sum:
                    schur = np.vstack([responses.sum(axis=0), schur])
                    residuals = np.append(unconstrained.sum(), residuals)
                step = unconstrained - responses @ np.linalg.solve(schur, residuals)
                step[fixed] = fixed_values
            violated = np.flatnonzero((step < lower) | (step > upper))
            if violated.size == 0 or fixed.size + violated.size > max_fixed_count:
                break
            normals = np.zeros((size, violated.size), np.float32, "F")
            normals[violated, np.arange(violated.size)] = 1
            responses, fixed = np.hstack([responses, solve(normals)]), np.append(fixed, violated)
            fixed_values = np.append(fixed_values, np.clip(step, lower, upper)[violated])
    max_lengths = np.where(step > 0, upper / step, np.where(step < 0, lower / step, np.inf))
    return step, min(1.0, float(max_lengths.min()))
