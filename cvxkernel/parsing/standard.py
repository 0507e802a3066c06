"""Reducing a statement to the standard form."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import (
    Array,
    Matrix,
    collapse_constant_array,
    compute_max_abs,
    flatten_column_major,
    to_dense,
)
from cvxkernel.errors import InputError
from cvxkernel.functions import calculus
from cvxkernel.functions.affine_composition import compose_affine, make_line
from cvxkernel.functions.affine_map import (
    AffineMap,
    add_maps,
    get_leaf_key,
    linearize,
    linearize_combination,
    materialize_block,
)
from cvxkernel.functions.compositions import find_sublevel_interval
from cvxkernel.functions.elementwise import NotElementwiseError, parse_elementwise
from cvxkernel.functions.expression_utils import (
    WeightedNode,
    are_structurally_equal,
    format_expression,
)
from cvxkernel.functions.plq import PLQ
from cvxkernel.functions.rowwise_parsing import try_parse_rowwise
from cvxkernel.kernels import dot
from cvxkernel.kernels.gram import Gram
from cvxkernel.parsing.equilibration import equilibrate_constraints
from cvxkernel.parsing.penalised import CoefficientLayout, PenalisedVariable
from cvxkernel.parsing.regularisers import (
    MAX_UNPENALISED,
    Regulariser,
    add_linear_kernel,
    extract_large_ridges,
    find_regularisers,
    has_variable,
)
from cvxkernel.parsing.slack import eliminate_slack
from cvxkernel.parsing.standard_recovery import NotStandardError, ParsedBlock, StandardRecovery
from cvxkernel.parsing.statement import (
    Constraint,
    ObjectiveTerm,
    Statement,
    list_implied_constraints,
)
from cvxkernel.parsing.substitution import Substitution, find_definitions, substitute_definitions
from cvxkernel.parsing.term_rewriting import rewrite_terms, suggest_rewrite
from cvxkernel.problems.standard import Block, StandardForm


def parse_standard_form(declared: Statement) -> StandardRecovery:
    statement = rewrite_terms(declared)
    regularisers, terms = find_regularisers(statement)
    constraints = statement.normalized_constraints + [
        k for x in statement.variables for k in list_implied_constraints(x)
    ]
    slack_blocks, terms, constraints, cost = _eliminate_slacks(
        statement, regularisers, terms, constraints, linearize_cost(statement)
    )
    definitions = find_definitions(constraints, [r.variable for r in regularisers])
    constraints = [k for k in constraints if all(k is not d.constraint for d in definitions)]
    ridges, terms = extract_large_ridges(statement, regularisers, terms, definitions, cost)
    parsed = [*map(_parse_loss, terms), *slack_blocks, *map(parse_constraint, constraints)]
    arguments = [linearize_combination(base, np.zeros(block.size)) for block, base in parsed]
    substitution = Substitution(definitions, arguments, cost) if definitions else Substitution()
    *arguments, cost = (substitute_definitions(x, definitions) for x in [*arguments, cost])
    for w, lam in ridges:
        arguments, regulariser = add_linear_kernel(w, lam, arguments)
        regularisers.append(regulariser)
    blocks = [_shift_block(b, x.offset) for (b, _), x in zip(parsed, arguments, strict=True)]
    costs_by_leaf = {
        key: (leaf, flatten_column_major(row)) for key, (leaf, row) in cost.blocks.items()
    }
    penalised = [r.leaf for r in regularisers]
    kernel_costs = [costs_by_leaf.pop(get_leaf_key(x), (x, np.zeros(x.size)))[1] for x in penalised]
    unpenalised = _find_unpenalised(
        penalised, arguments, [leaf for leaf, _ in costs_by_leaf.values()]
    )
    Z = _build_columns(arguments, unpenalised)
    q = np.concatenate(
        [[], *(costs_by_leaf.get(x.id, (x, np.zeros(x.size)))[1] for x in unpenalised)]
    )
    maps = [_join_columns(argument, penalised) for argument in arguments]
    blocks, maps, Z = equilibrate_constraints(blocks, maps, Z, penalised)
    kernel_cost: Array | None = np.concatenate(kernel_costs)
    parts = [
        PenalisedVariable(r.variable, r.gram, r.lam, r.variable is not r.leaf.args[0])
        for r in regularisers
        if r.gram
    ]
    if not parts:
        w, _, lam, _ = regularisers[0]
        blocks, maps, Z, gram, kernel_cost = _convert_to_linear_kernel(
            w, blocks, maps, Z, kernel_cost
        )
        parts = [PenalisedVariable(w, gram, lam, is_linear=True)]
    layout = CoefficientLayout(parts)
    gram, lam = layout.gram, layout.lam
    if kernel_cost is not None and kernel_cost.any():
        blocks, maps, Z, q = _add_kernel_cost(kernel_cost, blocks, maps, Z, q)
    if all(block is None for block in maps):
        raise NotStandardError("no term depends on the kernel's function")
    _require_nonzero_weight(terms, blocks)
    A = None if len(maps) == 1 and _is_identity(maps[0]) else _stack_row_maps(maps, blocks, gram.n)
    constant = statement.constant + float(cost.offset[0])
    # A name is slow to format, and needed only to tell several blocks apart.
    numeric = [
        Block(b.name if len(blocks) > 1 else "", b.function, b.size, bool(b.duals)) for b in blocks
    ]
    beta_name = ", ".join(x.name() for x in unpenalised)
    form = StandardForm(gram, lam, numeric, A, Z, q, constant, statement.sense, beta_name)
    is_rewritten = statement is not declared or bool(definitions or ridges)
    return StandardRecovery(declared, form, blocks, layout, unpenalised, substitution, is_rewritten)


def linearize_cost(statement: Statement) -> AffineMap:
    """The objective's linear terms, as one row."""
    costs = [
        linearize(node).left_multiply(np.broadcast_to(w, (1, node.size)))
        for w, node in statement.linear_terms
    ]
    return add_maps(costs, np.zeros(1))


def _eliminate_slacks(
    statement: Statement,
    regularisers: list[Regulariser],
    terms: list[ObjectiveTerm],
    constraints: list[Constraint],
    cost: AffineMap,
) -> tuple[
    list[tuple[ParsedBlock, list[WeightedNode]]], list[ObjectiveTerm], list[Constraint], AffineMap
]:
    """The blocks that replace slack variables, and the terms, constraints and cost that remain."""
    min_kernel_size = min(r.gram.n if r.gram else np.inf for r in regularisers)
    parsed, costs = [], dict(cost.blocks)
    for variable in statement.variables:
        if (
            any(variable is r.variable for r in regularisers)
            or variable.size == 1 < min_kernel_size
        ):
            continue
        own = [k for k in constraints if has_variable(k.expression, variable)]
        own_terms = [term for term in terms if has_variable(term.expression, variable)]
        linear_cost = collapse_constant_array(
            flatten_column_major(costs.get(variable.id, (variable, 0.0))[1])
        )
        if own and (elimination := eliminate_slack(variable, linear_cost, own_terms, own)):
            parsed.append((elimination.block, elimination.base))
            costs.pop(variable.id, None)
            terms = [term for term in terms if term not in own_terms]
            constraints = [k for k in constraints if k not in own]
    return parsed, terms, constraints, AffineMap(costs, cost.offset)


def _parse_loss(term: ObjectiveTerm) -> tuple[ParsedBlock, list[WeightedNode]]:
    if term.elementwise_form is None:
        if (rowwise := try_parse_rowwise(term.expression, term.weight)) is None:
            raise NotStandardError(
                f"{format_expression(term.expression)} is not elementwise or row-wise"
                + suggest_rewrite(term.expression)
            )
        function, base = rowwise
        return ParsedBlock(term.source, function, function.row_count, objective_term=term), base
    block = ParsedBlock(
        term.source, term.elementwise_form.functions[0], term.expression.size, objective_term=term
    )
    return block, term.elementwise_form.base


@np.errstate(all="ignore")
def parse_constraint(constraint: Constraint) -> tuple[ParsedBlock, list[WeightedNode]]:
    """The indicator of the interval to which the constraint confines each row."""
    try:
        if constraint.kind == "cone":
            raise NotElementwiseError(constraint.expression)
        (function,), (constant,), base = parse_elementwise([constraint.expression])
    except (NotElementwiseError, InputError):
        raise NotStandardError(f"the constraint {constraint.name} is not elementwise") from None
    size = constraint.expression.size
    lower, upper = find_sublevel_interval(function, -constant)
    if constraint.kind == "==":
        other = find_sublevel_interval(calculus.scale_function(-1.0, function), constant)
        lower, upper = np.maximum(lower, other[0]), np.minimum(upper, other[1])
    ends = [np.broadcast_to(np.where(np.isfinite(end), end, 0.0), size) for end in (lower, upper)]
    lower_slope, upper_slope = (
        function.compute_subdifferential(ends[0]).left,
        function.compute_subdifferential(ends[1]).right,
    )
    if constraint.kind == "<=" and np.any(
        np.isfinite(lower) & (lower_slope >= 0) & (lower <= upper)
        | np.isfinite(upper) & (upper_slope <= 0) & (lower <= upper)
    ):
        raise NotStandardError(f"the constraint {constraint.name} holds only on its boundary")
    dual = partial(_compute_multiplier, lower_slope, upper_slope)
    return ParsedBlock(
        constraint, PLQ.from_interval(lower, upper), size, duals={constraint: dual}
    ), base


@np.errstate(all="ignore")
def _compute_multiplier(lower_slope: Array, upper_slope: Array, z: Array, p: Array) -> Array:
    """p = multiplier * slope, at the end of the interval that p's sign selects."""
    slope = np.where(p > 0, upper_slope, lower_slope)
    return np.where((p != 0) & (slope != 0), p / slope, 0.0)


def _shift_block(block: ParsedBlock, offset: Array) -> ParsedBlock:
    """The block as a function of its argument less the offset."""
    if not offset.any():
        return block
    duals = {k: partial(lambda dual, z, p: dual(z + offset, p), d) for k, d in block.duals.items()}
    slack = block.slack and (block.slack[0], compose_affine(block.slack[1], b=offset))
    return replace(
        block, function=compose_affine(block.function, b=offset), duals=duals, slack=slack
    )


def _join_columns(argument: AffineMap, leaves: list[cp.Expression]) -> Matrix:
    """The coefficients of the concatenated leaves: a matrix, a number, or None for zero."""
    matrices = [argument.blocks.get(get_leaf_key(leaf), (leaf, None))[1] for leaf in leaves]
    if len(leaves) == 1 or all(matrix is None for matrix in matrices):
        return matrices[0]
    parts = [
        sp.csr_array((argument.size, x.size) if m is None else materialize_block(m, x.size))
        for m, x in zip(matrices, leaves, strict=True)
    ]
    return sp.hstack(parts, format="csr")


def _find_unpenalised(
    penalised: list[cp.Expression], arguments: list[AffineMap], cost_leaves: list[cp.Expression]
) -> list[cp.Variable]:
    leaves = [leaf for argument in arguments for leaf, _ in argument.blocks.values()] + cost_leaves
    keys = {*map(get_leaf_key, penalised)}
    others = {get_leaf_key(leaf): leaf for leaf in leaves if get_leaf_key(leaf) not in keys}
    for leaf in others.values():
        if not isinstance(leaf, cp.Variable) or any(has_variable(x, leaf) for x in penalised):
            raise NotStandardError(
                f"it uses {format_expression(leaf)} besides the kernel's function. Each variable "
                "c of a kernel may appear only as K @ c and in kernel_quad(c, K), and needs both"
            )
    if sum(leaf.size for leaf in others.values()) > MAX_UNPENALISED:
        raise NotStandardError(
            f"it has more than {MAX_UNPENALISED} unpenalised variables, the most in "
            f"{max(others.values(), key=lambda x: x.size).name()}. A penalty cp.sum_squares on "
            "that variable would make it a linear kernel"
        )
    return list(others.values())


def _build_columns(arguments: list[AffineMap], variables: list[cp.Variable]) -> Array:
    def build_block(argument: AffineMap, x: cp.Variable) -> Array:
        if x.id not in argument.blocks:
            return np.zeros((argument.size, x.size))
        return to_dense(materialize_block(argument.blocks[x.id][1], argument.size))

    rows = [
        np.hstack([np.zeros((a.size, 0)), *(build_block(a, x) for x in variables)])
        for a in arguments
    ]
    return np.vstack(rows) if rows else np.zeros((0, sum(x.size for x in variables)))


def _is_identity(block: Matrix) -> bool:
    if block is None or np.isscalar(block):
        return block == 1
    return (
        block.shape[0] == block.shape[1]
        and (sp.csr_array(block) - sp.eye_array(block.shape[0])).count_nonzero() == 0
    )


def _stack_row_maps(maps: list[Matrix], blocks: list[ParsedBlock], n: int) -> Matrix:
    parts = [
        sp.csr_array((block.size, n))
        if matrix is None
        else sp.csr_array(materialize_block(matrix, n))
        for matrix, block in zip(maps, blocks, strict=True)
    ]
    A = sp.vstack(parts, format="csr")
    A.eliminate_zeros()
    return A


def _convert_to_linear_kernel(
    w: cp.Variable,
    blocks: list[ParsedBlock],
    maps: list[Matrix],
    Z: Array,
    linear_cost: Array | None,
) -> tuple[list[ParsedBlock], list[Matrix], Array, Gram, None]:
    """A linear model's distinct feature matrices as the points of one linear kernel."""
    if any(np.isscalar(matrix) for matrix in maps) or all(matrix is None for matrix in maps):
        raise NotStandardError(f"{w.name()} is used otherwise than in X @ {w.name()}")
    if linear_cost is not None and linear_cost.any():
        factor = compute_max_abs(linear_cost) / (
            max(abs(m).max() for m in maps if m is not None) or 1.0
        )
        blocks = [*blocks, ParsedBlock("the linear cost", make_line(factor, 0.0), 1)]
        maps = [*maps, linear_cost[None] / factor]
        Z = np.vstack([Z, np.zeros((1, Z.shape[1]))])
    distinct: list[Matrix] = []
    for matrix in maps:
        if matrix is not None and not any(
            are_structurally_equal(matrix, known) for known in distinct
        ):
            distinct.append(matrix)
    stack = sp.vstack if any(map(sp.issparse, distinct)) else np.vstack
    X = distinct[0] if len(distinct) == 1 else stack(distinct)
    starts = np.cumsum([0] + [matrix.shape[0] for matrix in distinct])

    def build_selection(matrix: Matrix) -> Any:
        start = next(
            s
            for s, known in zip(starts, distinct, strict=False)
            if are_structurally_equal(matrix, known)
        )
        return 1.0 if len(distinct) == 1 else sp.eye_array(matrix.shape[0], X.shape[0], k=start)

    return (
        blocks,
        [m if m is None else build_selection(m) for m in maps],
        Z,
        Gram(X, dot.Linear()),
        None,
    )


def _add_kernel_cost(
    linear_cost: Array, blocks: list[ParsedBlock], maps: list[Matrix], Z: Array, q: Array
) -> tuple[list[ParsedBlock], list[Matrix], Array, Array]:
    """Make a linear cost on K c part of a loss on all the rows, or else a term of its own."""
    start = 0
    for index, (block, matrix) in enumerate(zip(blocks, maps, strict=True)):
        if _is_identity(matrix) and not block.duals:
            with_cost = replace(
                block,
                function=calculus.add_functions(block.function, make_line(linear_cost, 0.0)),
                added_slope=linear_cost,
            )
            rows = Z[start : start + block.size]
            rest = q - rows.T @ linear_cost
            rest[np.abs(rest) <= 1e-14 * (np.abs(rows.T) @ np.abs(linear_cost))] = 0.0
            return [*blocks[:index], with_cost, *blocks[index + 1 :]], maps, Z, rest
        start += block.size
    block = ParsedBlock("the linear cost", make_line(linear_cost, 0.0), linear_cost.size)
    return (
        [*blocks, block],
        [*maps, 1.0],
        np.vstack([Z, np.zeros((linear_cost.size, Z.shape[1]))]),
        q,
    )


def _require_nonzero_weight(terms: list[ObjectiveTerm], blocks: list[ParsedBlock]) -> None:
    domains = [block.function.conjugate_domain for block in blocks]
    if terms and not any(np.any(end.lower) or np.any(end.upper) for end in domains):
        raise InputError("All the weights are zero, so the model has no data to fit.")
