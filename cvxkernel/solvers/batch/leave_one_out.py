"""The value at each row of the fit without that row, with a certificate for each of those fits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import LinAlgError

from cvxkernel._arrays import Array, compute_max_abs
from cvxkernel._threads import make_slices, map_in_threads, use_serial_blas, use_threaded_blas
from cvxkernel.duality.batch_certificate import BatchPoint, certify_batch, is_certifiable
from cvxkernel.functions.plq import convert_to_plq
from cvxkernel.operators.cache_policy import get_active_policy
from cvxkernel.problems.batch import Batch
from cvxkernel.problems.standard import Point, StandardForm
from cvxkernel.solvers.batch.solver import COMPILATION_POLICY, Fallback, is_sparse_plq
from cvxkernel.solvers.newton.smoothing import is_smooth

# Given the rows to leave out, a refitter proposes p and u with a row for each, and their biases.
Refitter = Callable[[Array], BatchPoint]
_MIN_TOLERANCE = 1e-9  # float64 certifies this gap for all but ill-conditioned problems
_CERTIFIED_ENTRIES = 2**15  # the temporaries of so many entries stay in the processor's cache
_REFIT_COUNT = 128  # of one task; enough columns for an efficient matrix product
_SLOPE_TOLERANCE = 1e-11  # relative; a p this near to a linear piece's slope is on that piece
_MAX_CHORD_STEPS = 25  # each gains about a digit; slower problems go to the general solver
_STORED_MATRIX_COUNT = 2  # K, and its float32 copy or the Jacobian's inverse


def get_refit_tolerance(tol: float, row_count: int) -> float:
    """`tol` of one row's share of the scale, so that keeping a left-out row cannot pass."""
    return min(tol, max(tol / row_count, _MIN_TOLERANCE))


@np.errstate(all="ignore")
@use_serial_blas()
def compute_left_out_values(
    form: StandardForm, point: Point, tol: float, fallback: Fallback
) -> Array:
    """z[i] of the optimum without row i, for each i. `point` is the optimum with all rows.

    The form must have A = I, q = 0 and at most a bias. A row with p = 0 needs no refit, unless
    it may bound an interval of optimal biases.
    """
    size, (c, beta, p) = form.size, point
    values = form.compute_rows(form.gram.multiply(c), beta)
    rows = np.flatnonzero((p != 0) | (not _is_bias_unique(form, p)))
    policy = get_active_policy().limit_to_available(8 * _STORED_MATRIX_COUNT * size**2)
    is_stored = policy.can_store(size, itemsize=8 * _STORED_MATRIX_COUNT)
    if is_stored and (refit := _make_refitter(form, point, tol, rows.size)):
        parts = [rows[part] for part in make_slices(rows.size, _REFIT_COUNT)]
        certify = partial(_refit_and_certify, form, *refit, float(np.linalg.norm(p)), tol, values)
        is_done = map_in_threads(certify, parts)
        rows = rows[~np.concatenate([np.zeros(0, bool), *is_done])]
    for row in rows:
        batch = _build_batch(form, np.array([row]))
        start = Point(c[batch.rows], beta, p[batch.rows])
        solution = fallback(batch.build_form(0, form.lam), start)
        coefficients = np.insert(solution.c, row, 0.0)
        product = form.gram.operator.multiply_coefficients(coefficients, np.array([row]))
        values[row] = product[0] + (solution.bias or 0.0)
    return values


def _is_bias_unique(form: StandardForm, p: Array) -> bool:
    """Whether some multiplier determines its z, since it is not the slope of a linear piece."""
    plq = convert_to_plq(form.function)
    if form.q.size == 0 or plq is None:
        return form.q.size == 0 or bool(p.any())
    return bool((np.abs(plq.s - p) > _SLOPE_TOLERANCE * compute_max_abs(p)).all(axis=0).any())


def _build_batch(form: StandardForm, left_out: Array) -> Batch:
    """One problem for each row in `left_out`."""
    others = np.arange(form.size - 1)
    rows, offsets = (others + (others >= left_out[:, None])).ravel(), np.arange(left_out.size + 1)
    return Batch(form.gram, form.function, rows, rows, offsets * others.size, form.q.size > 0)


@np.errstate(all="ignore")
def _refit_and_certify(
    form: StandardForm,
    refit: Refitter,
    growth: float,
    full_norm: float,
    tol: float,
    values: Array,
    rows: Array,
) -> Array:
    """Set `values` for those of `rows` whose refit is certified, and return which they are."""
    (p, u, bias), ok = refit(rows), np.zeros(rows.size, bool)
    is_kept, entry_error = np.arange(form.size) != rows[:, None], form.gram.operator.entry_error
    # An update of the full fit's product keeps that product's error, however small p becomes.
    errors = growth * entry_error * np.maximum(full_norm / np.linalg.norm(p, axis=1), 1.0)
    for part in make_slices(rows.size, 1 + _CERTIFIED_ENTRIES // form.size):
        point = BatchPoint(p[part][is_kept[part]], u[part][is_kept[part]], bias[part])
        batch = _build_batch(form, rows[part])
        ok[part] = certify_batch(batch, form.lam, point, errors[part], tol).ok
    ok &= p[~is_kept] == 0  # so that u is the product with the other rows' coefficients alone
    values[rows[ok]] = (u[~is_kept] + bias)[ok]
    return ok


def _make_refitter(
    form: StandardForm, point: Point, tol: float, refit_count: int
) -> tuple[Refitter, float] | None:
    """The method that suits the loss, and its products' error as a multiple of the entries'."""
    if refit_count == 0 or not is_certifiable(form.function):
        return None
    if form.q.size and COMPILATION_POLICY.allows_compilation and is_sparse_plq(form.function):
        return _make_pair_refitter(form, point, tol), 2.0  # u is the sum of two products
    if is_smooth(form.function, form.size):
        try:
            return _ChordRefitter(form, point, tol), form.size**0.5  # the sums are not compensated
        except LinAlgError:
            return None
    return None


def _make_pair_refitter(form: StandardForm, point: Point, tol: float) -> Refitter:
    """The batch's loops on one shared block, with the left-out row's p fixed at 0."""
    from cvxkernel.solvers.batch.blocks import Blocks, build_term_tables, fix_at_zero

    size, lam, all_rows = form.size, form.lam, np.arange(form.size)
    whole = Batch(form.gram, form.function, all_rows, all_rows, np.array([0, size]))
    blocks = Blocks.from_batch(whole, build_term_tables(form.function, size), True)
    full_p, full_u = form.function.project_onto_conjugate_domain(point.p), np.empty(size)
    blocks.multiply(full_p / -lam, full_u)

    def refit(rows: Array) -> BatchPoint:
        p, u, bias = (
            np.tile(full_p, (rows.size, 1)),
            np.empty((rows.size, size)),
            np.empty(rows.size),
        )
        private = replace(blocks, table=blocks.table.copy(), buffer=np.empty_like(blocks.buffer))
        for index, row in enumerate(rows):
            p[index, row], u[index], bias[index] = 0.0, full_u, point.beta[0]
            fix_at_zero(private.table, row)
            start = BatchPoint(p[index], u[index], bias[index : index + 1])
            private.improve(lam, tol, start, full_p.copy())
            private.table[row] = blocks.table[row]
            blocks.multiply((full_p - p[index]) / lam, u[index])
        return BatchPoint(p, u + full_u, bias)

    return refit


class _ChordRefitter:
    """Newton's method on lam c + v'(z) = 0 and sum(c) = 0, with the Jacobian at the full optimum.

    Leaving out a row changes the Jacobian by rank one, so one inverse serves all rows. With a
    squared loss the first step is exact.
    """

    def __init__(self, form: StandardForm, point: Point, tol: float) -> None:
        self.form, self.tol, size = form, tol, form.size
        self.x = np.append(point.p / -form.lam, point.beta)
        self.K = form.gram.operator.to_array()
        self.z = self._compute_rows(self.x[None])[0]
        derivatives = form.function.evaluate_derivatives(self.z)
        self.slopes, self.curvatures = (
            derivatives.right,
            np.broadcast_to(derivatives.curvature, size),
        )
        jacobian = np.zeros((self.x.size, self.x.size))
        np.multiply(self.curvatures[:, None], self.K, out=jacobian[:size, :size])
        jacobian[:size, size:], jacobian[size:, :size] = self.curvatures[:, None], 1.0
        jacobian[np.arange(size), np.arange(size)] += form.lam
        with use_threaded_blas():
            self.inverse = np.linalg.inv(jacobian.T)  # row i is the response to residual i

    def _compute_rows(self, x: Array) -> Array:
        size = self.form.size
        return x[:, :size] @ self.K + x[:, size:].sum(axis=1, keepdims=True)

    def __call__(self, rows: Array) -> BatchPoint:
        form, size, lam = self.form, self.form.size, self.form.lam
        function = form.function.select_rows(np.tile(np.arange(size), rows.size))
        indices, responses = (np.arange(rows.size), rows), self.inverse[rows]
        # The row of the Jacobian that goes, and the Sherman-Morrison factor of its removal.
        removed = self.curvatures[rows, None] * np.hstack([self.K[rows], form.Z[rows]])
        factors = 1 / (1 - np.einsum("ij,ij->i", removed, responses))
        x = self.x + (factors * self.slopes[rows])[:, None] * responses
        for step_count in range(_MAX_CHORD_STEPS + 1):
            x[:, :size] = self._project(-lam * x[:, :size], indices) / -lam
            z = self._compute_rows(x)
            derivatives = function.evaluate_derivatives(z.ravel())
            residuals = lam * x[:, :size] + derivatives.right.reshape(z.shape)
            residuals[indices] = 0.0
            # To second order, a row's Fenchel-Young term is residual^2 / (2 curvature).
            curvatures = np.broadcast_to(derivatives.curvature, z.size).reshape(z.shape)
            gaps = np.nan_to_num(residuals**2 / np.fmax(curvatures, self.curvatures)).sum(axis=1)
            penalties = 0.5 * lam * np.einsum("ij,ij->i", x[:, :size], z)
            if not (gaps > self.tol * penalties).any() or step_count == _MAX_CHORD_STEPS:
                break
            steps = residuals @ self.inverse[:size]
            x -= steps + (factors * np.einsum("ij,ij->i", removed, steps))[:, None] * responses
        bias = x[:, size:].sum(axis=1)
        return BatchPoint(-lam * x[:, :size], z - bias[:, None], bias)

    def _project(self, p: Array, left_out: tuple[Array, Array]) -> Array:
        """Each row of p within its bounds, with 0 for its left-out row and the sum of a bias."""
        lower, upper = self.form.function.conjugate_domain[:2]
        p = np.clip(p, lower, upper)
        p[left_out] = 0.0
        if self.form.q.size:
            slack = np.minimum(np.minimum(p - lower, upper - p), np.abs(p))
            p -= slack * (p.sum(axis=1) / slack.sum(axis=1))[:, None]
        return p
