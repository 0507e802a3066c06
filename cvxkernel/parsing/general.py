"""Reducing a statement to the general form, with constraints as indicator terms."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxkernel import _cvxpy
from cvxkernel._arrays import (
    Matrix,
    RowData,
    flatten_column_major,
    require,
)
from cvxkernel.errors import ModelError
from cvxkernel.functions.affine_map import (
    AffineMap,
    add_maps,
    get_leaf_key,
    linearize,
    linearize_combination,
    materialize_block,
    stack_maps,
)
from cvxkernel.functions.atoms import (
    LinearOperatorAtom,
    PartialMinimizationAtom,
    expand_to_columns,
    restore_exact_powers,
)
from cvxkernel.functions.expression_utils import format_expression, is_affine
from cvxkernel.functions.plq import PLQ
from cvxkernel.functions.vector import (
    AxisAtomFunction,
    ConeIndicator,
    has_conjugate_rule,
)
from cvxkernel.kernels.atoms import KernelProduct, get_conic_factor
from cvxkernel.kernels.gram import Gram
from cvxkernel.parsing.general_recovery import GeneralRecovery, Term
from cvxkernel.parsing.statement import (
    Constraint,
    ObjectiveTerm,
    Statement,
    get_source_name,
    list_implied_constraints,
    normalize_constraint,
)

_MAX_UNSHARED_USES = 1.5  # dense rows per row of K; a shared variable costs one, and sparse ones


def parse_general_form(statement: Statement) -> GeneralRecovery:
    return _GeneralParser(statement).build_recovery()


class _GeneralParser:
    """Collects terms. An atom without a rule becomes its cone form, which is more terms."""

    def __init__(self, statement: Statement) -> None:
        self.statement = statement
        self.collected: list[tuple[Any, Any, AffineMap, dict[str, Any]]] = []
        self.costs = [
            _linearize_weighted_sum(weight, node) for weight, node in statement.linear_terms
        ]
        self.substitutes: dict[int, tuple[Any, Any]] = {}
        self.owner: dict[str, Any] = {}
        for objective_term in statement.terms:
            self.owner = {"objective_term": objective_term}
            self._add_objective_term(objective_term)
        self.owner = {}
        for constraint in statement.normalized_constraints:
            self._add_constraint(constraint)
        for variable in {**dict.fromkeys(statement.variables), **self._find_uses()}:
            for constraint in list_implied_constraints(variable):
                self._add_constraint(constraint)

    def _add_objective_term(self, objective_term: ObjectiveTerm) -> None:
        node, source = objective_term.expression, objective_term.source
        if objective_term.elementwise_form is not None:
            argument = linearize_combination(
                objective_term.elementwise_form.base, np.zeros(node.size)
            )
            self.collected.append(
                (source, objective_term.elementwise_form.functions[0], argument, self.owner)
            )
            return
        weight = objective_term.weight
        if isinstance(node, _cvxpy.RewrittenAtom) and node.shape == ():
            inner = Statement(1.0, None, [])
            inner.add_to_objective(weight, node.rewrite(node.args[0], True)[0])
            for part in inner.terms:
                self._add_objective_term(
                    ObjectiveTerm(
                        part.weight, part.expression, part.elementwise_form, objective_term.source
                    )
                )
            return
        if isinstance(node, cp.min):
            node, weight = cp.max(-node.args[0], axis=node.axis, keepdims=node.keepdims), -weight
        if has_conjugate_rule(node) and is_affine(node.args[0]):
            self.collected.append(
                (source, AxisAtomFunction(node, weight), linearize(node.args[0]), self.owner)
            )
        else:
            self.costs.append(_linearize_weighted_sum(weight, self._make_affine(node)))

    def _add_constraint(self, constraint: Constraint) -> None:
        owner = {"constraint": constraint} if constraint.sources else self.owner
        if constraint.kind != "cone":
            argument = linearize(self._make_affine(constraint.expression))
            # An infinite bound is no constraint.
            is_free = (argument.offset == -np.inf) & (constraint.kind == "<=")
            argument = AffineMap(argument.blocks, np.where(is_free, 0.0, argument.offset))
            lower = -np.inf if constraint.kind == "<=" else 0.0
            function = PLQ.from_interval(
                lower, np.where(is_free, np.inf, 0.0) if is_free.any() else 0.0
            )
            self.collected.append((constraint, function, argument, owner))
        elif (approximation := _cvxpy.approximate_cone(constraint.expression)) is not None:
            self._add_constraints(approximation)
        else:
            argument = stack_maps(
                [linearize(self._make_affine(arg)) for arg in constraint.expression.args]
            )
            self.collected.append(
                (constraint, ConeIndicator(constraint.expression), argument, owner)
            )

    def _add_constraints(self, constraints: list[cp.Constraint]) -> None:
        for constraint in constraints:
            self._add_constraint(normalize_constraint(constraint, []))

    def _make_affine(self, node: cp.Expression) -> cp.Expression:
        """An affine substitute for the node, under the constraints that this adds."""
        if id(node) not in self.substitutes:
            self.substitutes[id(node)] = (
                node,
                node if is_affine(node) else self._build_cone_form(node),
            )
        return self.substitutes[id(node)][1]

    def _build_cone_form(self, node: cp.Expression) -> cp.Expression:
        if isinstance(node, PartialMinimizationAtom):
            result, constraints = node.definition.build(node.args[1])
        elif isinstance(node, _cvxpy.PartialProblem):
            result, constraints = node.args[0].objective.expr, node.args[0].constraints
        elif isinstance(node, _cvxpy.Indicator):
            result, constraints = cp.Constant(0.0), node.args
        elif isinstance(node, _cvxpy.AffAtom):
            return node.copy([self._make_affine(arg) for arg in node.args])
        elif type(node) is _cvxpy.PowerApprox and (exact := restore_exact_powers(node)) is not node:
            return (
                self._make_affine(exact)
                if type(exact) is not type(node)
                else self._canonicalize(exact)
            )
        elif _cvxpy.has_cone_form(node):
            return self._canonicalize(node)
        else:
            raise ModelError(
                f"{format_expression(node)} has no cone form in cvxpy, and so no dual."
            )
        self._add_constraints(constraints)
        return self._make_affine(result)

    def _canonicalize(self, node: cp.Expression) -> cp.Expression:
        result, constraints = _cvxpy.canonicalize_atom(
            node, [self._make_affine(arg) for arg in node.args]
        )
        self._add_constraints(constraints)
        result = self._make_affine(
            result if isinstance(result, cp.Expression) else cp.Constant(result)
        )
        return result if result.shape == node.shape else cp.reshape(result, node.shape, "F")

    def _find_uses(self) -> dict[cp.Variable, set[Gram | None]]:
        """For each variable, the kernels through which it is used; None stands for directly."""
        uses: dict[cp.Variable, set[Gram | None]] = {}
        for form in self.costs + [argument for _, _, argument, _ in self.collected]:
            for leaf, _ in form.blocks.values():
                is_operator = isinstance(leaf, LinearOperatorAtom)
                uses.setdefault(leaf.args[0] if is_operator else leaf, set()).add(
                    leaf.gram if is_operator else None
                )
        return uses

    def _share_kernel_products(self) -> None:
        """Give each K c whose rows the terms read several times over one variable f == K c.

        Every use of a row would otherwise put another dense row of K into the solver's matrix.
        """
        leaves, row_counts = {}, Counter[Hashable]()
        for _, _, argument, _ in self.collected:
            for key, (leaf, block) in argument.blocks.items():
                if isinstance(leaf, KernelProduct):
                    rows = sp.find(materialize_block(block, argument.size))[0]
                    leaves[key] = leaf
                    row_counts[key] += np.unique(rows).size
        shared = {
            key: cp.Variable(leaf.size, name="f")
            for key, leaf in leaves.items()
            if row_counts[key] > _MAX_UNSHARED_USES * leaf.size
        }

        def substitute_leaves(argument: AffineMap) -> AffineMap:
            pairs = (
                (shared.get(key, leaf), block) for key, (leaf, block) in argument.blocks.items()
            )
            return AffineMap(
                {get_leaf_key(leaf): (leaf, block) for leaf, block in pairs}, argument.offset
            )

        self.collected = [(s, f, substitute_leaves(x), owner) for s, f, x, owner in self.collected]
        for key, f in shared.items():
            link = AffineMap({key: (leaves[key], 1.0), f.id: (f, -1.0)}, np.zeros(f.size))
            self.collected.append(
                (f"f == {leaves[key].name()}", PLQ.from_interval(0.0, 0.0), link, {})
            )

    def build_recovery(self) -> GeneralRecovery:
        self._share_kernel_products()
        uses = self._find_uses()
        kernels = {c: gram for c, (gram, *others) in uses.items() if gram and not others}
        terms = []
        get_leaf_matrix = partial(_get_leaf_matrix, kernels=kernels)
        for source, function, argument, owner in self.collected:
            if not (finite := np.isfinite(argument.offset)).all():
                require(
                    finite, argument.offset, f"The data of {get_source_name(source)} must be finite"
                )
            blocks, on_kernel = (
                _build_blocks(argument, get_leaf_matrix),
                _build_blocks(argument, _get_kernel_leaf_matrix),
            )
            terms.append(
                Term(source, function, blocks, argument.offset, on_kernel=on_kernel, **owner)
            )
        total = add_maps(self.costs, np.zeros(1))
        cost, kernel_cost = (
            {x: flatten_column_major(row) for x, row in _build_blocks(total, get_matrix).items()}
            for get_matrix in (get_leaf_matrix, _get_kernel_leaf_matrix)
        )
        constant = self.statement.constant + float(total.offset[0])
        return GeneralRecovery(
            self.statement, list(uses), kernels, terms, cost, constant, kernel_cost
        )


def _linearize_weighted_sum(weight: RowData, node: cp.Expression) -> AffineMap:
    return linearize(node).left_multiply(np.broadcast_to(weight, (1, node.size)))


def _get_leaf_matrix(leaf: cp.Expression, kernels: dict[cp.Variable, Gram]) -> Any:
    """The matrix that takes a variable of the general form to this leaf."""
    if not isinstance(leaf, LinearOperatorAtom):
        return 1.0
    if leaf.args[0] not in kernels:
        return expand_to_columns(leaf.build_matrix(), leaf.args[0])
    return (
        expand_to_columns(get_conic_factor(leaf.gram), leaf.args[0])
        if isinstance(leaf, KernelProduct)
        else 1.0
    )


def _get_kernel_leaf_matrix(leaf: cp.Expression) -> Any:
    return 1.0 if isinstance(leaf, KernelProduct) else None


def _build_blocks(
    argument: AffineMap, get_matrix: Callable[[Any], Any]
) -> dict[cp.Variable, Matrix]:
    blocks: dict[cp.Variable, Matrix] = {}
    for leaf, block in argument.blocks.values():
        if (inner := get_matrix(leaf)) is not None:
            block = materialize_block(block, argument.size)
            block = block if np.isscalar(inner) else block @ inner
            block = sp.csr_array(block) if sp.issparse(block) else block
            variable = leaf.args[0] if isinstance(leaf, LinearOperatorAtom) else leaf
            blocks[variable] = blocks[variable] + block if variable in blocks else block
    return blocks
