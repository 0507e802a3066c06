"""c'Kc where a few large coefficients cancel, as the multipliers of constraints on slopes do."""

import numpy as np

from cvxkernel._arrays import EPS, Array, to_dense
from cvxkernel.kernels.gram import Gram
from cvxkernel.kernels.stationary import RBF

_MAX_EXTENDED_ROWS = 128  # long double arithmetic is not vectorised
_MAX_EXTENDED_COLUMNS = 100
_EXTENDED_EPS = float(np.finfo(np.longdouble).eps)  # equal to EPS on some platforms


def refine_quadratic_form(gram: Gram, c: Array, max_error: float) -> tuple[float, float]:
    """c'Kc and its rounding error.

    If that exceeds `max_error` for an RBF kernel, the entries between the largest coefficients
    are evaluated again in long double.
    """
    value, error = gram.operator.compute_quadratic_form(c)
    kernel = gram.kernel
    if error <= max_error or type(kernel) is not RBF or gram.X is None or gram.rank is not None:
        return value, error
    rows = np.argsort(-np.abs(c))[:_MAX_EXTENDED_ROWS]
    points = kernel.select_columns(gram.X[rows])
    if points.shape[1] > _MAX_EXTENDED_COLUMNS:
        return value, error
    large, remainder = c[rows].astype(np.longdouble), c.copy()
    remainder[rows] = 0.0
    columns = to_dense(points).T.astype(np.longdouble)
    gammas = np.broadcast_to(kernel.get_gamma(len(columns)), len(columns))
    exponents = sum(gamma * (x[:, None] - x) ** 2 for gamma, x in zip(gammas, columns, strict=True))
    large_part = large @ np.exp(-exponents) @ large
    other_factor = 2 * c - remainder  # c'Kc = large'K large + (2 large + remainder)'K remainder
    norms = np.linalg.norm(other_factor) * np.linalg.norm(remainder)
    new_error = 2 * (EPS * gram.operator.entry_error * norms + 2 * _EXTENDED_EPS * (large @ large))
    if not new_error < error:
        return value, error
    return float(large_part + other_factor @ gram.multiply(remainder)), float(new_error)
