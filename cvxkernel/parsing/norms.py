"""Models whose kernel norms are bounded, or penalised otherwise than by their squares."""

from __future__ import annotations

from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np

from cvxkernel import _cvxpy
from cvxkernel._arrays import Array
from cvxkernel.errors import InputError
from cvxkernel.functions.expression_utils import format_expression
from cvxkernel.kernels.atoms import KernelNorm, KernelQuad
from cvxkernel.parsing.standard import parse_standard_form
from cvxkernel.parsing.standard_recovery import NotStandardError, StandardRecovery
from cvxkernel.parsing.statement import Constraint, ObjectiveTerm, Statement


@dataclass(frozen=True, eq=False)
class NormGroup:
    """weight * rho^exponent, where rho = |factors * r|_order for the kernel norms r of `atoms`.

    With a `constraint` it is not a term of the objective, and rho is at most `radius`.
    """

    atoms: list[KernelNorm | KernelQuad]
    factors: Array
    order: float = 1.0
    exponent: float = 1.0
    weight: float = 1.0
    constraint: Constraint | None = None
    radius: float = np.inf

    @property
    def is_linear(self) -> bool:
        """Whether the conjugate is the indicator of `compute_dual_norm(s) <= weight`."""
        return self.constraint is None and self.exponent == 1

    def compute_norm(self, r: Array) -> float:
        return float(np.linalg.norm(self.factors * r, self.order))

    def compute_dual_norm(self, s: Array) -> float:
        order = np.inf if self.order == 1 else self.order / (self.order - 1)
        return float(np.linalg.norm(s / self.factors, order))

    def compute_slope(self, rho: float) -> float:
        return self.weight * self.exponent * rho ** (self.exponent - 1)

    def evaluate(self, r: Array) -> float:
        """The group's part of the objective, at a feasible r."""
        return 0.0 if self.constraint else self.weight * self.compute_norm(r) ** self.exponent

    def evaluate_conjugate(self, s: Array) -> float:
        """The supremum of s'r - evaluate(r) over the feasible r."""
        t = np.float64(self.compute_dual_norm(s))
        if self.constraint:
            return float(self.radius * t)
        if self.exponent == 1:
            return 0.0 if t <= self.weight else np.inf
        maximizer = (t / (self.weight * self.exponent)) ** (1 / (self.exponent - 1))
        return float((1 - 1 / self.exponent) * t * maximizer)


@dataclass(frozen=True, eq=False)
class NormRecovery:
    """`inner` is the model with a quadratic penalty in place of each group.

    Attributes:
        groups: Each group, with the indices of its variables in `inner.layout.parts`.
        fixed_lams: For each of those parts, the lam of the declared quadratic penalty, or 0.
    """

    inner: StandardRecovery
    groups: list[tuple[NormGroup, Array]]
    fixed_lams: Array


def parse_norm_problem(statement: Statement) -> NormRecovery | None:
    """None if the statement has no group."""
    if not statement.grams:
        return None
    groups, terms, constraints = [], [], []
    for term in statement.terms:
        group = None if isinstance(term.expression, KernelQuad) else _match_term(term)
        if group is None:
            terms.append(term)
        else:
            groups.append(group)
    for constraint in statement.normalized_constraints:
        if (group := _match_constraint(constraint)) is None:
            constraints.append(constraint)
        else:
            groups.append(group)
    if not groups:
        return None
    atoms = [atom for group in groups for atom in group.atoms]
    for atom in atoms:
        if not isinstance(atom.args[0], cp.Variable):
            raise NotStandardError(f"the argument of {format_expression(atom)} is not a variable")
    if len({id(atom.args[0]) for atom in atoms}) < len(atoms):
        raise NotStandardError("one variable's kernel_norm is in several terms or constraints")
    quads = [KernelQuad(atom.args[0], atom.gram) for atom in atoms]
    placeholders = [ObjectiveTerm(0.5, quad, None, quad) for quad in quads]
    inner = parse_standard_form(
        replace(statement, terms=terms + placeholders, normalized_constraints=constraints)
    )
    indices = {part.variable.id: index for index, part in enumerate(inner.layout.parts)}
    fixed_lams = np.array([part.lam for part in inner.layout.parts])
    for atom in atoms:
        own = (t for t in terms if isinstance(t.expression, KernelQuad))
        weights = [t.weight for t in own if t.expression.args[0] is atom.args[0]]
        fixed_lams[indices[atom.args[0].id]] = 2 * sum(weights)
    members = [np.array([indices[atom.args[0].id] for atom in group.atoms]) for group in groups]
    return NormRecovery(
        replace(inner, statement=statement), list(zip(groups, members, strict=True)), fixed_lams
    )


def _expand_sum(expression: cp.Expression) -> Statement:
    expanded = Statement(1.0, expression, [])
    expanded.add_to_objective(1.0, expression)
    return expanded


def _match_term(term: ObjectiveTerm) -> NormGroup | None:
    node = term.expression
    if term.elementwise_form or node.size > 1 or not term.weight > 0:
        return None
    group = None
    if isinstance(node, KernelNorm):
        group = NormGroup([node], np.ones(1))
    elif isinstance(node, KernelQuad):
        group = NormGroup([node], np.ones(1), 2.0, 2.0)
    elif isinstance(node, _cvxpy.Power) and node.p.value >= 1:
        inner = _expand_sum(node.args[0])
        if inner.constant == 0 and (group := _match_sum(inner)):
            exponent = float(node.p.value)
            group = replace(
                group, exponent=group.exponent * exponent, weight=group.weight**exponent
            )
    elif isinstance(node, _cvxpy.Pnorm) and node.original_p > 1 and node.args[0].ndim == 1:
        # cp.hstack of norms: the sum over it finds each norm with its factor.
        inner = _expand_sum(node.args[0])
        is_stack = isinstance(node.args[0], _cvxpy.Hstack) and len(inner.terms) == node.args[0].size
        if (
            is_stack
            and all(map(_is_scaled_norm, node.args[0].args))
            and (group := _match_sum(inner))
        ):
            group = replace(group, order=float(node.p))
    return group and replace(group, weight=group.weight * float(term.weight))


def _is_scaled_norm(expression: cp.Expression) -> bool:
    inner = _expand_sum(expression)
    is_single = expression.size == 1 == len(inner.terms) and inner.constant == 0
    return is_single and isinstance(inner.terms[0].expression, KernelNorm)


def _match_sum(total: Statement) -> NormGroup | None:
    """The group that equals the statement's objective less its constant."""
    atoms = [term.expression for term in total.terms]
    if total.linear_terms or total.normalized_constraints or not atoms:
        return None
    if len(atoms) == 1:
        return _match_term(total.terms[0])
    for kind, order in ((KernelNorm, 1.0), (KernelQuad, 2.0)):
        if all(isinstance(t.expression, kind) and t.weight > 0 for t in total.terms):
            weights = np.array([float(term.weight) for term in total.terms])
            return NormGroup(atoms, weights ** (1 / order), order, order)
    return None


def _match_constraint(constraint: Constraint) -> NormGroup | None:
    if constraint.kind != "<=" or constraint.expression.size > 1:
        return None
    nodes = _cvxpy.iterate_nodes(constraint.expression)
    if not any(isinstance(node, KernelNorm | KernelQuad) for node in nodes):
        return None
    try:
        total = _expand_sum(constraint.expression)
    except InputError:  # an infinite bound, which a constraint may have and an objective may not
        raise NotStandardError(f"the constraint {constraint.name} has infinite data") from None
    if (group := _match_sum(total)) is None or not total.constant < 0:
        raise NotStandardError(
            f"the constraint {format_expression(constraint.expression)} <= 0 does not bound "
            "kernel norms by a positive number"
        )
    radius = (-total.constant / group.weight) ** (1 / group.exponent)
    return replace(group, constraint=constraint, radius=radius)
