"""Certifying a candidate for a standard form, with its missing parts derived most favourably."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike

from cvxkernel._arrays import (
    Array,
    compute_max_abs,
    convert_to_floats,
    convert_to_vector,
    flatten_column_major,
)
from cvxkernel.duality.certificate import Assessment, Note, NoteKind, measure_given_multipliers
from cvxkernel.duality.declared import DeclaredValue, evaluate_declared_problem
from cvxkernel.duality.dual_projection import compute_optimal_bias
from cvxkernel.duality.programs import sum_rows
from cvxkernel.duality.recession import find_recession_direction
from cvxkernel.duality.standard_certificate import certify_standard_point
from cvxkernel.errors import InputError
from cvxkernel.functions.affine_composition import compose_affine
from cvxkernel.functions.calculus import SQUARE
from cvxkernel.functions.epigraph import EpigraphBuilder
from cvxkernel.kernels.dot import Linear
from cvxkernel.kernels.gram import Gram
from cvxkernel.parsing.decision_function import find_decision_expression
from cvxkernel.parsing.parser import Model
from cvxkernel.parsing.predictor import build_predictor
from cvxkernel.parsing.standard_recovery import StandardRecovery
from cvxkernel.problems.standard import Block, Point, StandardForm
from cvxkernel.solvers.conic.interface import COMPLETION_ACCURACY, ConicSolver
from cvxkernel.solvers.formulation import Candidate, Values
from cvxkernel.solvers.monitor import Monitor
from cvxkernel.solvers.native import solve_native

_SOLVE_SHARE = 1e-2  # of tol: the accuracy of a part that is derived by a solve
_LENGTH_SHARE = 1e-2  # a variable that is 0 is judged on this share of the largest one
_FAR_FROM_OPTIMAL = 1e-3  # with a larger gap, P may be in another convention
_SAMPLE_SIZE = 64  # rows on which a convention is tried before a whole certificate is
_PENALTY = 100.0  # on missing the given P; above the slopes of the scaled conjugates


def certify_standard_candidate(
    model: Model, recovery: StandardRecovery, candidate: Candidate, tol: float
) -> Assessment[Point]:
    form, values, layout = recovery.form, candidate.values, recovery.layout
    c, P = _collect_coefficients(recovery, candidate), _collect_multipliers(recovery, candidate.P)
    beta = _collect_unpenalised(model, recovery, values, candidate.b)
    if c is None and P is None:
        raise InputError("Give c or P: the rest of a point can be derived from either.")
    # The form has eliminated these variables, whose given values may be worse than it assumes.
    is_declared = (
        recovery.is_rewritten
        or any(term.slack and term.slack[0] in values for term in recovery.terms)
        or (recovery.is_linear and layout.parts[0].variable in values)
    )
    evaluate_declared = partial(evaluate_declared_point, recovery, values) if is_declared else None
    if P is not None and np.isnan(P).any():  # `Solution.P` omits the kernels of ridge penalties
        if c is None:
            raise InputError(
                "P does not determine the variables with a ridge penalty. Add values=."
            )
        P = np.where(np.isnan(P), -form.lam * c, P)
    assessment = certify_partial_point(form, c, beta, P, tol, evaluate_declared)
    certificate = assessment.certificate
    is_far = not certificate.ok and certificate.max_relative_residual > _FAR_FROM_OPTIMAL
    if (
        is_far
        and P is not None
        and P.size == form.size
        and (note := _find_convention(form, c, beta, P, assessment))
    ):
        return replace(
            assessment, certificate=replace(certificate, notes=(*certificate.notes, note))
        )
    return assessment


def _collect_coefficients(recovery: StandardRecovery, candidate: Candidate) -> Array | None:
    """The form's c; None if the candidate has no part of it."""
    layout, values = recovery.layout, candidate.values
    c = layout.extract_coefficients(values)
    if candidate.c is not None:
        variable, gram = layout.parts[0].variable, layout.parts[0].gram
        if any(part.variable in values for part, _ in layout.reported_parts):
            raise InputError(f"Give {variable.name()} either as c= or in values=, not both.")
        if recovery.is_linear and np.size(candidate.c) == variable.size != gram.n:
            raise InputError("c has one entry per sample. Pass a weight vector as values={w: ...}.")
        c = np.where(np.isnan(c), layout.join_kernels(candidate.c, "c") / layout.scales, c)
    if np.isnan(c).all():
        return None
    for part, span in zip(layout.parts, layout.spans, strict=True):
        if np.isnan(c[span]).any():
            raise InputError(f"values lacks {part.variable.name()}. Give every penalised variable.")
    return c


def _collect_multipliers(recovery: StandardRecovery, P: ArrayLike | None) -> Array | None:
    """P as a vector with one entry per row of the form, or per row of K."""
    if P is None:
        return None
    if not isinstance(P, Mapping):
        P = convert_to_floats(P, "P")
        if P.size == recovery.form.size == max(P.shape, default=1):
            return convert_to_vector(P, "P", P.size)
    return recovery.layout.join_kernels(P, "P")


def _collect_unpenalised(
    model: Model, recovery: StandardRecovery, values: Values, b: ArrayLike | None
) -> Array:
    """beta, with NaN where it is not given."""
    parts = [
        flatten_column_major(values.get(x, np.full(x.size, np.nan))) for x in recovery.unpenalised
    ]
    beta = np.concatenate([[], *parts])
    if b is None:
        return beta
    declared_ids = {x.id for x in recovery.statement.variables}
    is_declared = [x.id in declared_ids for x in recovery.unpenalised]
    if sum(is_declared) == 1:
        entries = np.flatnonzero(np.repeat(is_declared, [part.size for part in parts]))
        beta[entries] = convert_to_vector(b, "b", entries.size)
        return beta
    if recovery.bias_columns.size:
        beta[recovery.bias_columns[0]] = convert_to_vector(b, "b", 1)[0]
        return beta
    if any(is_declared):
        raise InputError("It is not clear which variable b is. Pass values={variable: value}.")
    zeros = {x: np.zeros(x.shape) for x in model.statement.variables}
    fixed = build_predictor(model, find_decision_expression(model), zeros).intercept
    if not np.allclose(convert_to_floats(b, "b"), fixed, rtol=1e-12, atol=0):
        raise InputError(
            f"The problem has no free bias: b is fixed at {fixed.item():g}, not {b!s}."
        )
    return beta


def evaluate_declared_point(
    recovery: StandardRecovery, given: Values, point: Point, z: Array
) -> DeclaredValue:
    """The user's problem at the point's variables, with `given` ones in place of those."""
    values, scale = (
        recovery.recover_variables(point, z) | given,
        recovery.form.function.estimate_argument_scale(z),
    )
    floor = min(_LENGTH_SHARE * max(scale, *map(compute_max_abs, values.values())), 1.0)
    lengths = {x: np.clip(np.abs(value), floor, max(scale, 1.0)) for x, value in values.items()}
    return evaluate_declared_problem(recovery.statement, values, lengths)


def certify_partial_point(
    form: StandardForm,
    c: Array | None,
    beta: Array,
    P: Array | None,
    tol: float,
    evaluate_declared: Callable[[Point, Array], DeclaredValue] | None = None,
) -> Assessment[Point]:
    """Certify c, P or both; beta is NaN where it is to be derived."""
    is_per_row = (
        P is not None and P.size == form.size and (form.A is None or form.size != form.gram.n)
    )
    if c is None:
        assert P is not None
        c = -(form.apply_row_map_transpose(P) if is_per_row else P) / form.lam
    Kc = form.gram.multiply(c)
    beta = _complete_unpenalised(
        form, form.apply_row_map(Kc), 0.5 * form.lam * float(c @ Kc), beta, tol
    )
    z = form.compute_rows(Kc, beta)
    declared = evaluate_declared(Point(c, beta, z), z) if evaluate_declared else None

    def certify_with(p: Array) -> Assessment[Point]:
        return certify_standard_point(form, Point(c, beta, p), tol, Kc, declared)

    if P is not None and is_per_row:
        return certify_with(P)
    if P is not None:
        assessment = certify_with(_distribute_over_rows(form, z, P))
        match = measure_given_multipliers(form.apply_row_map_transpose(assessment.point.p), P, tol)
        return replace(assessment, certificate=assessment.certificate.add_condition(match))
    assessment = certify_with(form.estimate_multipliers(c, z))
    if assessment.certificate.ok or find_recession_direction(form) is not None:
        return assessment
    # Any optimal P certifies any optimal c, and no P gives a tighter bound on a c that is not.
    optimal_p = solve_native(form, _SOLVE_SHARE * tol, Monitor(), assessment.point).point.p
    return min(
        assessment, certify_with(optimal_p), key=lambda a: (not a.certificate.ok, a.certificate.gap)
    )


def _complete_unpenalised(
    form: StandardForm, kernel_part: Array, penalty: float, beta: Array, tol: float
) -> Array:
    """beta, with the best values in place of NaN."""
    is_missing = np.isnan(beta)
    if not is_missing.any():
        return beta
    offset = kernel_part + form.Z[:, ~is_missing] @ beta[~is_missing]
    rest, beta = replace(form, Z=form.Z[:, is_missing], q=form.q[is_missing]), beta.copy()
    if is_missing.sum() == 1:
        beta[is_missing] = compute_optimal_bias(rest, offset)
    else:
        blocks, Z = [Block("", compose_affine(form.function, b=offset), form.size)], rest.Z
        if penalty > 0 and np.isinf(form.function.infimum).any():
            # Terms without an infimum give the gap no scale, so the penalty stays, as a constant.
            blocks.append(Block("", compose_affine(SQUARE, penalty, b=1.0), 1))
            Z = np.vstack([Z, np.zeros(rest.q.size)])
        rest = replace(rest, gram=Gram(np.zeros(len(Z)), Linear()), A=None, blocks=blocks, Z=Z)
        beta[is_missing] = solve_native(rest, _SOLVE_SHARE * tol, Monitor()).point.beta
    return beta


def _distribute_over_rows(form: StandardForm, z: Array, P: Array) -> Array:
    """The rows' multipliers with A'p = P that leave the least gap at z."""
    p_unit, z_unit = compute_max_abs(P) or 1.0, form.function.estimate_argument_scale(z)
    builder, p = EpigraphBuilder(), cp.Variable(form.size)
    scaled = compose_affine(form.function, 1 / (p_unit * z_unit), z_unit, z)
    cost = sum_rows(scaled.build_conjugate_epigraph(p, None, builder), form.size)
    cost += _PENALTY * cp.norm1(form.apply_row_map_transpose(p) - P / p_unit)
    if form.q.size:
        cost += _PENALTY * cp.norm1(form.Z.T @ p + form.q / p_unit)
    return p_unit * ConicSolver().solve(cost, builder.constraints, COMPLETION_ACCURACY).get_value(p)


def _find_convention(
    form: StandardForm, c: Array | None, beta: Array, P: Array, assessment: Assessment[Point]
) -> Note | None:
    """A note if P would pass in another of the usual signs and scalings."""
    function, lam, tol = form.function, form.lam, assessment.certificate.tol
    factors: dict[str, Array | float] = (
        {"": 1.0} if lam == 1 else {"": 1.0, "lam ": lam, "(1 / lam) ": 1 / lam}
    )
    if form.A is None and c is not None and P @ P > 0:
        ratio = abs(lam * c @ P) / (P @ P)
        factors[f"{ratio:.6g} "] = ratio
    slopes = function.conjugate_domain
    labels = np.sign(
        np.broadcast_to(np.clip(slopes.lower, -1, 1) + np.clip(slopes.upper, -1, 1), P.shape)
    )
    if labels.min() < 0 < labels.max():
        factors |= {f"{name}y ": -labels * factor for name, factor in factors.items()}
    variants = {
        sign + name: side * factor * P
        for name, factor in factors.items()
        for sign, side in [("-", -1), ("", 1)]
    }
    sample, sampled = np.arange(P.size), function
    if function.is_separable:
        sample = np.linspace(0, P.size - 1, min(P.size, _SAMPLE_SIZE)).astype(int)
        sampled = function.select_rows(sample)
    for name, variant in variants.items():
        violation = compute_max_abs(function.project_onto_conjugate_domain(variant) - variant)
        if not name or violation > tol * compute_max_abs(variant):
            continue
        sample_gaps = sampled.compute_fenchel_young_gap(assessment.z[sample], variant[sample])
        is_plausible = c is None or sample_gaps[:, 0].sum() <= tol * assessment.certificate.scale
        if is_plausible and certify_partial_point(form, c, beta, variant, tol).certificate.ok:
            text = f"{name}P would pass. Here P is a slope of v, and K(lam c + P) = 0."
            return Note(text, NoteKind.CONVENTION)
    return None
