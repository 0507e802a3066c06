"""A problem in normalised form: a sum of weighted terms and a list of constraints."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxkernel import _cvxpy
from cvxkernel._arrays import (
    Array,
    RowData,
    collapse_constant_array,
    flatten_column_major,
    require,
    to_dense,
)
from cvxkernel.errors import InputError, ModelError, NotConvexError
from cvxkernel.functions.affine_map import compute_jacobians
from cvxkernel.functions.atoms import PartialMinimizationAtom
from cvxkernel.functions.elementwise import (
    ElementwiseForm,
    find_non_dcp_subexpression,
    require_convex,
    try_parse_elementwise,
)
from cvxkernel.functions.expression_utils import (
    WeightedNode,
    expand_addends,
    format_expression,
    get_constant_entries,
    get_constant_value,
    is_affine,
)
from cvxkernel.kernels.atoms import KernelNorm, KernelProduct, KernelQuad
from cvxkernel.kernels.definiteness import ASSUMED
from cvxkernel.kernels.gram import Gram
from cvxkernel.losses.atom import LossAtom, LossCall
from cvxkernel.parsing import vectorization
from cvxkernel.parsing.pattern_matching import KernelAtomRewriter


@dataclass(frozen=True, eq=False)
class ObjectiveTerm:
    """sum(weight * expression), which combines `count` of the user's terms."""

    weight: RowData
    expression: cp.Expression
    elementwise_form: ElementwiseForm | None
    source: cp.Expression
    count: int = 1


@dataclass(frozen=True, eq=False)
class Constraint:
    """`expression <= 0`, `expression == 0` or a cone, and the user's constraints that it merges."""

    kind: str
    expression: cp.Expression
    sources: list[cp.Constraint]

    @property
    def constraint(self) -> cp.Constraint:
        if self.kind == "cone":
            return self.expression
        return (
            _cvxpy.Zero(self.expression) if self.kind == "==" else _cvxpy.NonNeg(-self.expression)
        )

    @property
    def sign(self) -> float:
        """The ratio of cvxpy's `dual_value` to the multiplier of the constraint's indicator."""
        return -1.0 if self.kind == "cone" else 1.0

    def split_by_source(self, values: Any) -> dict[cp.Constraint, list[Any]]:
        """Each source's part of a flat array or expression, as one segment per argument."""
        segments: dict[cp.Constraint, list[Any]] = {}
        start = 0
        for source in self.sources:
            shapes = [arg.shape for arg in source.args] if self.kind == "cone" else [source.shape]
            segments[source] = []
            for shape in shapes:
                size = int(np.prod(shape))
                segment = values if size == values.size else values[start : start + size]
                segments[source].append(
                    segment if segment.shape == shape else segment.reshape(shape, order="F")
                )
                start += size
        return segments

    @property
    def name(self) -> str:
        suffix = f" and {len(self.sources) - 1} like it" if len(self.sources) > 1 else ""
        return format_expression(self.sources[0] if self.sources else self.expression) + suffix


def get_source_name(source: _cvxpy.Node | Constraint | str) -> str:
    """A term's name from its expression, its `Constraint`, or the name itself."""
    if isinstance(source, Constraint):
        return source.name
    return source if isinstance(source, str) else format_expression(source)


@dataclass(frozen=True, eq=False)
class ParsedTerm:
    """A term of either numerical form, with what the user wrote for it."""

    source: cp.Expression | Constraint | str
    objective_term: ObjectiveTerm | None = field(default=None, kw_only=True)

    @property
    def name(self) -> str:
        return get_source_name(self.source)


@dataclass(eq=False)
class Statement:
    """Minimise constant + linear_terms + terms subject to normalized_constraints.

    `sense` is -1 if the user's problem maximises. `objective` and `constraints` are the user's,
    with kernel atoms substituted.
    """

    sense: float
    objective: cp.Expression
    constraints: list[cp.Constraint]
    variables: list[cp.Variable] = field(default_factory=list)
    loss_calls: list[LossCall] = field(default_factory=list)
    constant: float = 0.0
    linear_terms: list[WeightedNode] = field(default_factory=list)
    terms: list[ObjectiveTerm] = field(default_factory=list)
    normalized_constraints: list[Constraint] = field(default_factory=list)

    @cached_property
    def grams(self) -> list[Gram]:
        """Every kernel matrix in the problem."""
        nodes = _cvxpy.iterate_nodes(self.objective, *self.constraints)
        atoms = (x for x in nodes if isinstance(x, KernelProduct | KernelQuad | KernelNorm))
        return list(dict.fromkeys(atom.gram for atom in atoms))

    @property
    def assumptions(self) -> list[str]:
        """What the user declared in place of a check."""
        is_assumed = any(gram.assume_psd and ASSUMED in gram.notes for gram in self.grams)
        return [ASSUMED] if is_assumed else []

    @cached_property
    def symbols(self) -> dict[str, Array]:
        """The per-sample data that the user has named."""
        named_data: list[tuple[str, Any]] = [("y", call.y) for call in self.loss_calls]
        named_data += [item for call in self.loss_calls for item in call.params.items()]
        named_data += [("w", term.weight) for term in self.terms]
        if not self.loss_calls:  # without a loss call, only labels can be recognised
            expressions = [term.expression for term in self.terms] + [
                constraint.expression for constraint in self.normalized_constraints
            ]
            data = (
                x.value
                for x in _cvxpy.iterate_nodes(*expressions)
                if isinstance(x, cp.Constant) and x.ndim == 1
            )
            named_data += [("y", y) for y in data if (np.abs(y) == 1).all() and np.ptp(y)]
        symbols: dict[str, Array] = {}
        for name, value in named_data:
            value = value.value if isinstance(value, cp.Expression) else value
            if isinstance(value, np.ndarray) and value.ndim == 1:
                symbols.setdefault(name, value)
        return symbols

    def add_to_objective(
        self,
        weight: RowData,
        expression: cp.Expression,
        count: int = 1,
        source: cp.Expression | None = None,
    ) -> None:
        """Add sum(weight * expression) to the objective."""
        parts, constant = expand_addends(expression, weight)
        nonlinear_nodes = [node for _, node in parts if not is_affine(node)]
        source = expression if source is None else source
        is_one_term = (expression.size > 1 or len(parts) == 1) and not any(
            map(_is_affine_atom, nonlinear_nodes)
        )
        if (
            nonlinear_nodes
            and is_one_term
            and (elementwise_form := try_parse_elementwise([expression], weight))
        ):
            self.constant += _sum_constant(elementwise_form.constants[0], expression.size)
            self.terms.append(ObjectiveTerm(weight, expression, elementwise_form, source, count))
            return
        self.constant += _sum_constant(constant, expression.size)
        nodes = [node for _, node in parts]
        for group in (
            vectorization.group_by_structure(nodes)
            if expression.size == 1
            else [[k] for k in range(len(nodes))]
        ):
            if len(group) == 1:
                self._add_atom(*parts[group[0]], count)
            else:
                weights = collapse_constant_array([parts[k][0] for k in group])
                self.add_to_objective(
                    weights, vectorization.vectorize_group([nodes[k] for k in group]), len(group)
                )

    def _add_atom(self, weight: RowData, node: cp.Expression, count: int) -> None:
        if is_affine(node):
            self.linear_terms.append((weight, node))
        elif isinstance(node, _cvxpy.Indicator):
            require_convex(weight, node)
            self.normalized_constraints += [
                normalize_constraint(constraint, []) for constraint in node.args
            ]
        elif _is_affine_atom(node):
            self._add_affine_atom(weight, node, count)
        elif isinstance(node, cp.quad_over_lin) and node.args[1].is_constant():
            squares = cp.sum(cp.square(node.args[0]), axis=node.axis, keepdims=node.keepdims)
            self.add_to_objective(weight / get_constant_entries(node.args[1]), squares, count)
        elif (squares := _rewrite_squared_norm(node)) is not None:
            self.add_to_objective(weight, squares, count)
        elif isinstance(node, cp.norm1):
            self.add_to_objective(
                weight, cp.sum(cp.abs(node.args[0]), axis=node.axis, keepdims=node.keepdims), count
            )
        else:
            if not node.is_dcp():
                raise NotConvexError(
                    f"{format_expression(find_non_dcp_subexpression(node))} does not follow "
                    "the DCP rules."
                )
            if isinstance(node, KernelQuad) and weight < 0:
                raise NotConvexError(f"lam must be positive, but it is {2 * weight:g}.")
            if not node.is_affine():
                require_convex(weight if node.is_convex() else -weight, node)
            elementwise_form = try_parse_elementwise([node], weight)
            self.terms.append(ObjectiveTerm(weight, node, elementwise_form, node, count))

    def _add_affine_atom(self, weight: RowData, node: cp.Expression, count: int) -> None:
        """Apply the transpose of an affine atom to the weights, and add the atom's arguments."""
        factors = node.args[1:] if isinstance(node, _cvxpy.Divide) else node.args
        is_product = isinstance(node, _cvxpy.MatMul | _cvxpy.Divide | cp.kron)
        if is_product and not any(factor.is_constant() for factor in factors):
            raise NotConvexError(f"{format_expression(node)} does not follow the DCP rules.")
        for arg, matrix in zip(node.args, compute_jacobians(node), strict=True):
            if matrix is not None:
                weights = flatten_column_major(matrix.T @ np.broadcast_to(weight, node.size))
                require(np.isfinite(weights), weights, "Weights must be finite")
                self.add_to_objective(collapse_constant_array(weights), arg, count)


def _rewrite_squared_norm(node: cp.Expression) -> cp.Expression | None:
    """norm(x)^2 rewritten as a quadratic; None for any other node."""
    if not isinstance(node, _cvxpy.Power) or node.p.value != 2 or node.shape != ():
        return None
    norm = node.args[0]
    if isinstance(norm, KernelNorm):
        return KernelQuad(norm.args[0], norm.gram)
    is_euclidean = isinstance(norm, _cvxpy.Pnorm) and norm.p == 2
    return cp.sum(cp.square(norm.args[0])) if is_euclidean else None


def _is_affine_atom(node: cp.Expression) -> bool:
    return (
        isinstance(node, _cvxpy.AffAtom)
        and not isinstance(node, PartialMinimizationAtom)
        and not (isinstance(node, _cvxpy.Promote) and isinstance(node.args[0], _cvxpy.Indicator))
    )


def _sum_constant(constant: RowData, size: int) -> float:
    require(np.isfinite(constant), constant, "The objective's data must be finite")
    return float(np.sum(constant) if np.ndim(constant) else constant * size)


def normalize_constraint(constraint: cp.Constraint, sources: list[cp.Constraint]) -> Constraint:
    if isinstance(constraint, _cvxpy.Equality | _cvxpy.Zero):
        return Constraint("==", constraint.expr, sources)
    if isinstance(constraint, _cvxpy.Inequality | _cvxpy.NonPos):
        return Constraint("<=", constraint.expr, sources)
    if isinstance(constraint, _cvxpy.NonNeg):
        return Constraint("<=", -constraint.expr, sources)
    return Constraint("cone", constraint, sources)


def list_implied_constraints(variable: cp.Variable) -> list[Constraint]:
    """The constraints that a variable's attributes stand for."""
    attributes = variable.attributes
    constraints = [variable >= 0] if attributes["nonneg"] or attributes["pos"] else []
    constraints += [variable <= 0] if attributes["nonpos"] or attributes["neg"] else []
    if all(value is None or value is False for value in attributes.values()):
        return []
    vector = cp.vec(variable, order="F")
    for side, end in zip((-1.0, 1.0), variable.bounds or (), strict=False):
        end = get_constant_value(end) if isinstance(end, cp.Expression) else end
        end = flatten_column_major(np.broadcast_to(to_dense(end), variable.shape))
        rows = np.flatnonzero(np.isfinite(end))
        constraints += [side * vector[rows] <= side * end[rows]] if rows.size else []
    if (attributes["symmetric"] or attributes["PSD"] or attributes["NSD"]) and variable.shape[
        -1
    ] > 1:
        constraints.append(cp.upper_tri(variable) == cp.upper_tri(cp.swapaxes(variable, -1, -2)))
    constraints += (
        [variable >> 0] if attributes["PSD"] else [variable << 0] if attributes["NSD"] else []
    )
    if attributes["diag"] or variable.sparse_idx is not None:
        is_structural_zero = np.ones(variable.shape, dtype=bool)
        is_structural_zero[
            np.diag_indices(len(is_structural_zero)) if attributes["diag"] else variable.sparse_idx
        ] = False
        constraints += (
            [vector[np.flatnonzero(flatten_column_major(is_structural_zero))] == 0]
            if is_structural_zero.any()
            else []
        )
    return [normalize_constraint(constraint, []) for constraint in constraints]


def parse_statement(problem: cp.Problem, grams: dict[int, Gram]) -> Statement:
    """The problem at its Parameters' current values. `grams` caches validated matrices."""
    constraints = problem.constraints
    nodes = list(_cvxpy.iterate_nodes(problem.objective.expr, *constraints))
    calls = [node.call for node in nodes if isinstance(node, LossAtom)]
    for call in calls:
        call.check()
    variables = problem.variables()
    _require_real(nodes, variables)
    rewrite = KernelAtomRewriter(nodes, grams)
    sense = 1.0 if isinstance(problem.objective, cp.Minimize) else -1.0
    objective = rewrite(problem.objective.expr)
    statement = Statement(sense, objective, list(map(rewrite, constraints)), variables, calls)
    statement.add_to_objective(sense, objective)
    normalized_constraints = [
        normalize_constraint(new, [old])
        for new, old in zip(statement.constraints, constraints, strict=True)
    ]
    elementwise_constraints = [
        normalized for normalized in normalized_constraints if normalized.kind != "cone"
    ]
    for group in vectorization.group_by_structure(
        [constraint.expression for constraint in elementwise_constraints],
        [constraint.kind for constraint in elementwise_constraints],
    ):
        first, members = (
            elementwise_constraints[group[0]],
            [elementwise_constraints[k] for k in group],
        )
        if len(group) > 1:
            expression = vectorization.vectorize_group([member.expression for member in members])
            first = Constraint(first.kind, expression, [member.sources[0] for member in members])
        statement.normalized_constraints.append(first)
    statement.normalized_constraints += [
        normalized for normalized in normalized_constraints if normalized.kind == "cone"
    ]
    for normalized in statement.normalized_constraints:
        _require_dcp(normalized)
    return statement


def _require_real(nodes: list[_cvxpy.Node], variables: list[cp.Variable]) -> None:
    for variable in variables:
        if variable.attributes["boolean"] or variable.attributes["integer"]:
            raise ModelError(
                f"{variable.name()} is an integer variable: the problem is not convex."
            )
    for node in nodes:
        if isinstance(node, cp.FiniteSet):
            raise ModelError("A FiniteSet constraint makes the problem integer, and not convex.")
        if (
            isinstance(node, _cvxpy.Leaf)
            and not isinstance(node, cp.Constant)
            and node.is_complex()
        ):
            raise ModelError(f"{node.name()} is complex; only real problems are supported.")
        if isinstance(node, cp.Constant):
            value = node.value.data if sp.issparse(node.value) else node.value
            if np.iscomplexobj(value):
                raise ModelError("The problem has complex data; only real problems are supported.")
            if node.size > 1 and np.isnan(value).any():
                row = np.argwhere(np.isnan(to_dense(node.value)))[0][0]
                raise InputError(f"The problem's data or weights hold NaN, in row {row}.")


def _require_dcp(normalized: Constraint) -> None:
    expression = normalized.expression
    if normalized.kind == "cone":
        is_dcp = expression.is_dcp()
    else:
        is_dcp = expression.is_convex() if normalized.kind == "<=" else expression.is_affine()
    if not is_dcp:
        raise NotConvexError(f"The constraint {normalized.name} does not follow the DCP rules.")
