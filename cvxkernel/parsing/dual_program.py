"""A quadratic program in alpha, read as the dual of a standard form.

    min  weight (M alpha + offset)'K(M alpha + offset) + sum g_j(alpha_j) + sum h_k(b_k'alpha)

is the dual of the form with A = M', lam = 1 / (2 weight), v = g* and one column b_k of Z for each
h_k. Unless h_k is an equality, the value of b_k'alpha is one more multiplier, with v = h_k*.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import Array, compute_max_abs, flatten_column_major, make_consecutive_slices
from cvxkernel._cvxpy import MatMul, iterate_nodes
from cvxkernel.functions import calculus
from cvxkernel.functions.affine_composition import compose_affine, make_line
from cvxkernel.functions.affine_map import AffineMap, linearize, linearize_combination
from cvxkernel.functions.expression_utils import format_expression
from cvxkernel.functions.plq import PLQ, convert_to_plq
from cvxkernel.functions.scalar import ScalarFunction, multiply_extended
from cvxkernel.kernels.atoms import KernelProduct, KernelQuad
from cvxkernel.kernels.stacked import GramBlock, stack_grams
from cvxkernel.parsing.regularisers import MAX_UNPENALISED
from cvxkernel.parsing.standard import linearize_cost, parse_constraint
from cvxkernel.parsing.standard_recovery import NotStandardError, ParsedBlock
from cvxkernel.parsing.statement import Constraint, Statement, list_implied_constraints
from cvxkernel.parsing.substitution import extract_columns
from cvxkernel.problems.standard import Block, Point, StandardForm

_WIDENING = 2.0  # an implied bound is moved out by this factor, so that it is never active


class _Term(NamedTuple):
    """block.function(matrix @ alpha + offset)."""

    block: ParsedBlock
    matrix: sp.csr_array
    offset: Array

    @property
    def is_separable(self) -> bool:
        """Whether each row reads one entry of alpha, and no two rows read the same."""
        is_single = (np.diff(self.matrix.indptr) == 1).all()
        return bool(is_single and np.unique(self.matrix.indices).size == self.matrix.nnz)

    def get_limits(self) -> Array:
        """The two ends of the domain of matrix @ alpha."""
        return np.array([end - self.offset for end in self.block.function.domain])

    def get_bounds(self) -> Array:
        """For a separable term, the lower and upper bound on the entries that it reads."""
        ends = self.get_limits() / self.matrix.data
        return np.where(self.matrix.data > 0, ends, ends[::-1])


@dataclass(frozen=True, eq=False)
class DualRecovery:
    """The first rows of `form` have p = factors * alpha, for the concatenated variables alpha.

    Attributes:
        quad: The term c'Kc, whose factor is 1 / (2 form.lam).
        costs: For each variable, the objective's separable part.
        bounds: The separable constraints.
        couplings: The other terms, whose rows are the columns of Z.
        box: The lower and the upper bound on alpha.
    """

    statement: Statement
    form: StandardForm
    quad: KernelQuad
    factors: Array
    costs: list[ScalarFunction]
    bounds: list[_Term]
    couplings: list[_Term]
    box: Array

    @property
    def spans(self) -> list[slice]:
        return make_consecutive_slices(x.size for x in self.statement.variables)

    @property
    def is_primal_model(self) -> bool:
        """Whether a loss or an inequality reads X @ w, which is then the fitted function."""
        statement = self.statement
        roots = [t.expression for t in statement.terms if t.expression is not self.quad]
        roots += [k.expression for k in statement.normalized_constraints if k.kind != "=="]
        return any(
            type(node) is MatMul
            and any(x.is_constant() and x.ndim == 2 for x in node.args)
            and any(x is w for x in node.args for w in self.quad.variables())
            for node in iterate_nodes(*roots)
        )

    def recover_alpha(self, point: Point) -> Array:
        return np.clip(point.p[: self.factors.size] / self.factors, *self.box)

    def recover_variables(self, point: Point) -> dict[cp.Variable, Array]:
        alpha, pairs = (
            self.recover_alpha(point),
            zip(self.statement.variables, self.spans, strict=True),
        )
        return {x: alpha[span].reshape(x.shape, order="F") for x, span in pairs}

    def recover_constraint_duals(self, point: Point, z: Array) -> dict[Constraint, Array]:
        """The couplings have the multipliers -beta. What z has beyond g's slope is the bounds'."""
        alpha, normal = self.recover_alpha(point), self.factors * z[: self.factors.size]
        for cost, span in zip(self.costs, self.spans, strict=True):
            slopes = cost.compute_subdifferential(cost.project_onto_domain(alpha[span]))
            normal[span] -= np.clip(normal[span], slopes.left, slopes.right)
        spans = make_consecutive_slices(term.offset.size for term in self.couplings)
        multipliers = [-point.beta[span] for span in spans]
        for term in self.bounds:
            entries, own = term.matrix.indices, normal[term.matrix.indices]
            lower, upper = np.isfinite(ends := term.get_bounds()) & (ends == self.box[:, entries])
            own = np.where(np.where(own > 0, upper, lower), own, 0.0)
            normal[entries] -= own
            multipliers.append(own / term.matrix.data)
        duals = {}
        for term, p in zip([*self.couplings, *self.bounds], multipliers, strict=True):
            p = term.block.function.project_onto_conjugate_domain(p)
            for constraint, compute_dual in term.block.duals.items():
                duals[constraint] = compute_dual(term.matrix @ alpha + term.offset, p)
        return duals


def parse_dual_program(statement: Statement) -> DualRecovery | None:
    """None unless the problem has one term c'Kc, and no K c."""
    quads = [term for term in statement.terms if isinstance(term.expression, KernelQuad)]
    if len(quads) != 1 or not quads[0].weight > 0:
        return None
    nodes = iterate_nodes(statement.objective, *statement.constraints)
    if any(isinstance(node, KernelProduct) for node in nodes):
        return None
    (quad,) = quads
    variables, weight, c = statement.variables, float(quad.weight), quad.expression.args[0]
    spans = make_consecutive_slices(x.size for x in variables)
    gram = stack_grams([GramBlock(quad.expression.gram, c.size // quad.expression.gram.n)])
    (M, offset), cost = _split_map(linearize(c), variables), linearize_cost(statement)
    Ko = gram.multiply(offset) if offset.any() else offset
    slopes = flatten_column_major(_split_map(cost, variables)[0]) + 2 * weight * (M.T @ Ko)
    constant = statement.constant + float(cost.offset[0] + weight * offset @ Ko)

    costs: list[ScalarFunction] = [make_line(slopes[span], 0.0) for span in spans]
    bounds, couplings = [], []
    for term in _list_terms(statement):
        entries = term.matrix.indices
        owners = [
            k for k, s in enumerate(spans) if np.array_equal(entries, np.arange(s.start, s.stop))
        ]
        if term.is_separable and term.block.duals:
            bounds.append(term)
        elif term.is_separable and owners:
            function = compose_affine(term.block.function, 1.0, term.matrix.data, term.offset)
            costs[owners[0]] = calculus.add_functions(costs[owners[0]], function)
        else:
            couplings.append(term)
    if sum(term.offset.size for term in couplings) > MAX_UNPENALISED:
        name = max(couplings, key=lambda term: term.offset.size).block.name
        raise NotStandardError(f"{name} couples its variables in more than {MAX_UNPENALISED} rows")
    box = _compute_box(M.shape[1], bounds, couplings)
    functions = [
        calculus.add_functions(f, PLQ.from_interval(*box[:, span]))
        for f, span in zip(costs, spans, strict=True)
    ]
    names, sizes = [x.name() for x in variables], [x.size for x in variables]

    Z = np.hstack([np.zeros((M.shape[1], 0)), *(term.matrix.T.toarray() for term in couplings)])
    q, start = np.zeros(Z.shape[1]), 0
    for term in couplings:
        (lower, upper), size = term.get_limits(), term.offset.size
        if term.block.duals and np.array_equal(lower, upper):
            q[start : start + size] = -lower
        else:
            functions.append(_bound_coupling(term, box))
            names, sizes = [*names, term.block.name], [*sizes, size]
            Z = np.vstack([Z, -np.eye(size, q.size, start)])
        start += size
    if any(np.any(np.greater(*f.domain)) for f in functions) or (box[0] > box[1]).any():
        raise NotStandardError("its bounds allow no value at all")

    # A single column becomes one of ones, whose equation the solver's pair updates preserve.
    factors = Z[:, 0].copy() if q.size == 1 and Z.all() else np.ones(len(Z))
    blocks = [
        Block(name, calculus.make_conjugate(compose_affine(f, a=1 / factors[rows])), size)
        for name, f, size, rows in zip(
            names, functions, sizes, make_consecutive_slices(sizes), strict=True
        )
    ]
    for block in blocks:
        if np.any(np.isfinite(block.function.domain[0]) & np.isfinite(block.function.domain[1])):
            raise NotStandardError(f"{block.name} has neither a bound nor a quadratic penalty")
    A = sp.vstack([M.T, sp.csr_array((len(Z) - M.shape[1], gram.n))], format="csr")
    A = sp.csr_array(sp.diags_array(1 / factors) @ A)
    is_identity = A.shape == gram.shape and (sp.eye_array(gram.n) != A).nnz == 0
    form = StandardForm(
        gram, 0.5 / weight, blocks, None if is_identity else A, Z / factors[:, None], q, -constant
    )
    return DualRecovery(
        statement, form, quad.expression, factors[: M.shape[1]], costs, bounds, couplings, box
    )


def _split_map(affine_map: AffineMap, variables: list[cp.Variable]) -> tuple[sp.csr_array, Array]:
    for leaf, _ in affine_map.blocks.values():
        if not isinstance(leaf, cp.Variable):
            raise NotStandardError(f"it uses {format_expression(leaf)} in a dual problem")
    matrix = extract_columns(affine_map, variables)
    matrix.eliminate_zeros()
    return matrix, affine_map.offset


def _list_terms(statement: Statement) -> list[_Term]:
    """The objective's terms other than c'Kc, and the constraints."""
    parsed = []
    for term in statement.terms:
        if isinstance(term.expression, KernelQuad):
            continue
        if (form := term.elementwise_form) is None or convert_to_plq(form.functions[0]) is None:
            raise NotStandardError(
                f"{format_expression(term.expression)} is not elementwise and piecewise "
                "linear-quadratic, as the terms of a dual problem must be. Declare the primal"
            )
        parsed.append(
            (ParsedBlock(term.source, form.functions[0], term.expression.size), form.base)
        )
    implied = [k for x in statement.variables for k in list_implied_constraints(x)]
    parsed += map(parse_constraint, statement.normalized_constraints + implied)
    return [
        _Term(
            block,
            *_split_map(linearize_combination(base, np.zeros(block.size)), statement.variables),
        )
        for block, base in parsed
    ]


@np.errstate(all="ignore")
def _compute_box(size: int, bounds: list[_Term], couplings: list[_Term]) -> Array:
    """The declared bounds. Missing ones are filled in where a coupling implies them.

    Bounds make g* finite, so that every point of the standard form gives a valid dual value.
    """
    box = np.repeat([[-np.inf], [np.inf]], size, axis=1)
    for term in bounds:
        (lower, upper), entries = term.get_bounds(), term.matrix.indices
        box[:, entries] = np.maximum(box[0, entries], lower), np.minimum(box[1, entries], upper)
    for term in couplings:
        for row, (lower, upper) in zip(term.matrix.toarray(), term.get_limits().T, strict=True):
            for b, limit in ((row, upper), (-row, -lower)):
                slack = limit - multiply_extended(b, box).min(axis=0).sum()
                if 0 < slack < np.inf:
                    implied = box[::-1] + _WIDENING * slack / b
                    box = np.where(np.isinf(box) & np.array([b < 0, b > 0]), implied, box)
    return box


@np.errstate(all="ignore")
def _bound_coupling(term: _Term, box: Array) -> ScalarFunction:
    """h as a function of b'alpha, on a widened range of the values that `box` allows."""
    products = multiply_extended(term.matrix.toarray(), box[:, None])
    lower, upper = products.min(axis=0).sum(axis=1), products.max(axis=0).sum(axis=1)
    magnitude = np.abs(np.nan_to_num(products, posinf=0, neginf=0)).sum(axis=(0, 2))
    # Without a margin, an end of the range would take over the multipliers of alpha's bounds.
    margin = (_WIDENING - 1) * np.where(magnitude > 0, magnitude, compute_max_abs(term.offset) or 1)
    function = compose_affine(term.block.function, b=term.offset)
    return calculus.add_functions(function, PLQ.from_interval(lower - margin, upper + margin))
