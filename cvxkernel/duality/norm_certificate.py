"""The certificate of a model whose penalty is a convex function Omega of its kernel norms.

With r_m the norm of function m and s_m = sqrt(P_m' K_m P_m), weak duality reads

    sum v(z) + q'beta + Omega(r)  >=  -sum v*(p) - Omega*(s).

The standard form at any lam_m has the same rows, with Omega(r) = sum lam_m r_m^2 / 2. So its
certificate is computed first, and that Omega and its conjugate are then exchanged for the declared.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cvxkernel._arrays import EPS, Array
from cvxkernel.duality.certificate import Assessment, Condition, Gap, Residual, build_certificate
from cvxkernel.duality.declared import DeclaredValue, compute_excess
from cvxkernel.duality.standard_certificate import ROUNDING_REMEDY, certify_standard_point
from cvxkernel.parsing.norms import NormRecovery
from cvxkernel.parsing.penalised import CoefficientLayout
from cvxkernel.parsing.standard_recovery import StandardRecovery
from cvxkernel.problems.standard import Point

# A function this near its ball's boundary is scaled onto it, which leaves a second-order error.
_BOUNDARY_DISTANCE = 1e-4
_INSIDE = 1 - 8 * EPS  # scales a norm to just below its limit


class Norms(NamedTuple):
    """K x, and the norm of each part of x with its rounding error."""

    product: Array
    values: Array
    errors: Array


@dataclass(frozen=True, eq=False)
class NormCertifier:
    """Certifies points of the standard form whose lam_m are `problem.fixed_lams + added_lams`."""

    problem: NormRecovery
    added_lams: Array

    @property
    def lams(self) -> Array:
        return self.problem.fixed_lams + self.added_lams

    @cached_property
    def recovery(self) -> StandardRecovery:
        inner = self.problem.inner
        pairs = zip(inner.layout.parts, self.lams, strict=True)
        layout = CoefficientLayout([replace(part, lam=float(lam)) for part, lam in pairs])
        form = replace(inner.form, gram=layout.gram, lam=layout.lam)
        return replace(inner, form=form, layout=layout)

    def compute_norms(self, c: Array) -> Norms:
        """The norms of the functions with the form's coefficients c."""
        layout = self.recovery.layout
        product, c, squares = layout.gram.multiply(c), layout.scales * c, []
        for part, span in zip(layout.parts, layout.spans, strict=True):
            outputs = zip(
                *(x[span].reshape(part.output_count, -1) for x in (c, product)), strict=True
            )
            squares.append(
                np.sum([part.gram.operator.compute_quadratic_form(*x) for x in outputs], 0)
            )
        values, errors = np.sqrt(np.maximum(squares, 0.0)).T
        return Norms(product, values, np.hypot(values, errors) - values)

    def _compute_dual_norms(self, p: Array) -> Norms:
        """s, from the form's coefficients P / lam, whose functions have the norms s_m / lam_m."""
        form = self.recovery.form
        product, values, errors = self.compute_norms(form.apply_row_map_transpose(p) / form.lam)
        return Norms(product, self.lams * values, self.lams * errors)

    def _split_dual_norms(self, s: Array) -> Array:
        """The share of s that goes to the groups. Any split of s gives a bound."""
        shares = s * self.added_lams / self.lams
        for group, members in self.problem.groups:
            if group.is_linear and self.problem.fixed_lams[members].all():
                excess = group.compute_dual_norm(shares[members]) / group.weight
                shares[members] *= min(_INSIDE / (excess or EPS), 1.0)
        return shares

    def _make_feasible(self, point: Point, r: Norms) -> tuple[Point, Norms]:
        """The point with c scaled into the balls, and p into the domain of Omega*."""
        c_factors, p_factor = np.ones(self.lams.size), 1.0
        if any(group.is_linear for group, _ in self.problem.groups):
            s = self._compute_dual_norms(point.p)
            shares = self._split_dual_norms(s.values + 4 * s.errors)
        for group, members in self.problem.groups:
            if group.is_linear:
                limit = _INSIDE * group.weight / (group.compute_dual_norm(shares[members]) or EPS)
                p_factor = min(p_factor, limit)
            elif (rho := group.compute_norm(r.values[members])) > (
                1 - _BOUNDARY_DISTANCE
            ) * group.radius:
                c_factors[members] = _INSIDE * group.radius / rho
        factors = np.repeat(c_factors, [x.stop - x.start for x in self.recovery.layout.spans])
        scaled = Norms(factors * r.product, c_factors * r.values, c_factors * r.errors)
        return Point(factors * point.c, point.beta, p_factor * point.p), scaled

    @np.errstate(all="ignore")
    def certify(
        self,
        point: Point,
        r: Norms,
        tol: float,
        evaluate_declared: Callable[[Point, Array], DeclaredValue] | None = None,
    ) -> Assessment[Point]:
        """`r` is `compute_norms(point.c)`. Without `evaluate_declared`, no certificate is final."""
        form, lams, fixed = self.recovery.form, self.lams, self.problem.fixed_lams
        point, r = self._make_feasible(point, r)
        inner = certify_standard_point(form, point, tol, r.product)
        own, s = inner.certificate, self._compute_dual_norms(inner.point.p)
        shares = self._split_dual_norms(s.values)
        penalty = float(fixed @ r.values**2 / 2)
        conjugate = float(np.sum((s.values - shares) ** 2 / (2 * fixed), where=fixed > 0))
        for group, members in self.problem.groups:
            penalty += group.evaluate(r.values[members])
            conjugate += group.evaluate_conjugate(shares[members])
        inner_penalty, inner_conjugate = lams @ r.values**2 / 2, s.values**2 @ (0.5 / lams)
        primal = form.sense * own.primal - inner_penalty + penalty
        bound = form.sense * own.dual + inner_conjugate - conjugate
        scale = max(own.scale - inner_penalty, 0.0) + penalty

        violation, excess = own.get_residual(Condition.PRIMAL_FEASIBILITY), 0.0
        if evaluate_declared is not None:
            declared = evaluate_declared(inner.point, inner.z)
            excess = compute_excess(declared, primal, own.scale + abs(primal))
            violation = max(violation, declared.violation)
        row_gap = own.get_residual(Condition.FENCHEL_YOUNG) * own.scale
        norm_gap = abs(primal - bound - row_gap)
        # A violated hard constraint lowers the gap by its multiplier times the violation.
        violations = form.function.project_onto_domain(inner.z) - inner.z
        error = row_gap + norm_gap + 2 * np.abs(inner.point.p * violations).sum() + abs(excess)
        rounding = own.rounding + 2 * (s.values @ r.errors + r.values @ s.errors)
        rounding += EPS * (inner_penalty + inner_conjugate + penalty + min(conjugate, own.scale))
        unit = scale or np.finfo(float).tiny
        dual_residual = 0.0 if np.isfinite(bound) else np.inf
        residuals = [
            Residual.measure(Condition.FENCHEL_YOUNG, "v(z) + v*(P) = P z", row_gap / unit, tol),
            Residual.measure(
                Condition.DUAL_FEASIBILITY, "v*(P), Omega*(s) finite", dual_residual, tol
            ),
            Residual.measure(
                Condition.STATIONARITY,
                "Omega(r) + Omega*(s) = -P'Kc",
                (norm_gap + abs(excess)) / unit,
                tol,
            ),
            Residual.measure(Condition.PRIMAL_FEASIBILITY, "the constraints hold", violation, tol),
        ]
        numbers = Gap(primal + excess, bound, primal + excess - bound, error, rounding, scale)
        notes = list(form.gram.notes)
        certificate = build_certificate(form.sense, numbers, tol, residuals, notes, ROUNDING_REMEDY)
        return replace(inner, certificate=certificate)
