"""The rows that a fitted function needs, and the side of the margin on which each lies."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from cvxkernel._arrays import Array, compute_max_abs, find_nonzero_rows
from cvxkernel.duality.certificate import Assessment
from cvxkernel.functions.scalar import ProxResult
from cvxkernel.kernels.gram import Gram
from cvxkernel.operators.base import scatter_rows
from cvxkernel.operators.factors import Factor
from cvxkernel.parsing.penalised import CoefficientLayout
from cvxkernel.problems.standard import Point, StandardForm

# The relative error, in the kernel's norm, within which other coefficients rebuild the function.
# It lets an interior-point solver's nearly zero multipliers be dropped.
_REBUILD_TOLERANCE = 1e-6
_MAX_CG_ITERATIONS = 100  # each is a product with K on the support


@np.errstate(all="ignore")
def project_onto_subdifferential(form: StandardForm, z: Array, p: Array) -> ProxResult:
    """The nearest point of the subdifferential's graph, with z and p each on its own scale.

    An interior-point solver leaves no multiplier at exactly zero and no z exactly at a kink. This
    decides which of the two is meant, where a threshold on either alone would not.
    """
    z_scale = form.function.estimate_argument_scale(z)
    if not form.function.has_scale:  # every z may be at the kink, where it is only rounding
        z_scale = max(
            z_scale,
            compute_max_abs(form.apply_row_map_transpose(p) * form.gram.diagonal) / form.lam,
        )
    return form.function.compute_prox(z, p, (compute_max_abs(p) or 1.0) / z_scale)


@np.errstate(all="ignore")
def find_support(form: StandardForm, assessment: Assessment[Point]) -> tuple[Array, Array, Array]:
    """`Solution.support`, `Solution.margin` and `Solution.support_coefficients`."""
    (c, _, p), is_zero_optimum = assessment.point, assessment.is_zero_optimum
    _, slope, curvature = project_onto_subdifferential(
        form, assessment.z, 0 * p if is_zero_optimum else p
    )
    is_active = (slope != 0) & (p != 0) & (not is_zero_optimum)
    is_used = is_active if form.A is None else abs(form.A).T @ is_active > 0
    from_multipliers = form.apply_row_map_transpose(p) / -form.lam
    max_distance = _REBUILD_TOLERANCE * (2 * assessment.certificate.scale / form.lam) ** 0.5
    candidates = _generate_sparse_coefficients(form.gram, c, from_multipliers, is_used)
    if (
        not assessment.certificate.ok
        and np.array_equal(c != 0, from_multipliers != 0)
        and not c.all()
    ):
        candidates = iter(())  # c is sparse already, and a stopped solve has no active set to find
    coefficients = next((x for x in candidates if _is_within(form.gram, x - c, max_distance)), c)
    support = np.flatnonzero(coefficients)
    margin = np.where(np.isinf(curvature), 0, np.where(is_active, -1, 1))
    return support, margin, coefficients[support]


def find_declared_support(
    layout: CoefficientLayout, form: StandardForm, assessment: Assessment[Point]
) -> tuple[Any, Array, Any]:
    """`find_support` by the user's kernels. Kernels with equally many rows share one support."""
    entries, margin, values = find_support(form, assessment)
    c = layout.scales * scatter_rows(values, entries, form.gram.n)
    by_variable = {
        x.variable: c[span].reshape(x.shape, order="F") for x, span in layout.reported_parts
    }
    supports = {x: find_nonzero_rows(own) for x, own in by_variable.items()}
    if len({len(own) for own in by_variable.values()}) > 1:
        return supports, margin, {x: own[supports[x]] for x, own in by_variable.items()}
    support = np.unique(np.concatenate([*supports.values()]))
    weights = {x: own[support] for x, own in by_variable.items()}
    return support, margin, weights if len(weights) > 1 else next(iter(weights.values()))


def _generate_sparse_coefficients(
    gram: Gram, c: Array, from_multipliers: Array, is_used: Array
) -> Iterator[Array]:
    """Coefficients that may give the same function as c, on increasing sets of rows."""
    for rows in map(np.flatnonzero, (is_used & (from_multipliers != 0), from_multipliers)):
        coefficients = np.zeros(c.size)
        coefficients[rows] = from_multipliers[rows]
        yield coefficients
        if rows.size:  # c and -P / lam agree only to the square root of the gap
            coefficients[rows] += _project_onto_rows(gram, c - coefficients, rows)
            yield coefficients


def _project_onto_rows(gram: Gram, c: Array, rows: Array) -> Array:
    """The coefficients on `rows` whose function is nearest to that of c."""
    if gram.has_few_features and (F := gram.features) is not None:
        return Factor(F[rows]).compute_coefficients(F.T @ c)
    block = LinearOperator((rows.size,) * 2, gram.select_submatrix(rows).multiply, dtype=float)
    return cg(block, gram.multiply(c)[rows], maxiter=_MAX_CG_ITERATIONS)[0]


def _is_within(gram: Gram, c: Array, max_norm: float) -> bool:
    """Whether sqrt(c'Kc) <= max_norm. The triangle inequality usually saves the product."""
    bound = float(np.sqrt(gram.diagonal) @ np.abs(c))
    return bound <= max_norm or gram.operator.compute_quadratic_form(c)[0] <= max_norm**2
