"""Finding the quadratic penalties that give a model its kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import collapse_constant_array
from cvxkernel._cvxpy import MatMul, iterate_nodes
from cvxkernel.errors import InputError
from cvxkernel.functions.affine_map import AffineMap
from cvxkernel.functions.expression_utils import format_expression
from cvxkernel.functions.plq import convert_to_plq
from cvxkernel.kernels.atoms import KernelProduct, KernelQuad
from cvxkernel.kernels.dot import Linear
from cvxkernel.kernels.gram import Gram
from cvxkernel.parsing.standard_recovery import NotStandardError
from cvxkernel.parsing.statement import ObjectiveTerm, Statement
from cvxkernel.parsing.substitution import Definition, extract_columns, substitute_definitions

MAX_UNPENALISED = 200  # each is a dense column of Z, and an equation of the dual
_MIN_DENSE_FRACTION = 0.25  # with more nonzeros, dense features are faster than sparse ones


def has_variable(expression: cp.Expression, variable: cp.Variable) -> bool:
    return any(x is variable for x in expression.variables())


class Regulariser(NamedTuple):
    """lam/2 c'Kc, or without `gram` lam/2 |w|^2."""

    variable: cp.Variable
    gram: Gram | None
    lam: float
    leaf: cp.Expression  # what the other terms may use: K @ c, or w


def find_regularisers(statement: Statement) -> tuple[list[Regulariser], list[ObjectiveTerm]]:
    """The penalised variables, and the other terms."""
    quads = [p for p in statement.terms if isinstance(p.expression, KernelQuad)]
    by_variable: dict[int, Regulariser] = {}
    for term in quads:
        c, gram = term.expression.args[0], term.expression.gram
        if not isinstance(c, cp.Variable):
            raise NotStandardError(
                f"the argument of {format_expression(term.expression)} is not a variable. Give "
                "the kernel a variable c of its own, and use K @ c in the other terms"
            )
        known = by_variable.get(c.id, Regulariser(c, gram, 0.0, KernelProduct(c, gram)))
        if known.gram is not gram:
            raise NotStandardError(
                f"{c.name()} is penalised with several kernels, where each needs its own variable"
            )
        by_variable[c.id] = known._replace(lam=known.lam + 2 * float(term.weight))
    lams = [regulariser.lam for regulariser in by_variable.values()]
    if lams and min(lams) > 0:
        return list(by_variable.values()), [term for term in statement.terms if term not in quads]
    if lams == [0] and any(isinstance(x, KernelProduct) for x in _iterate_statement(statement)):
        raise InputError("lam must be positive, but it is 0.")
    ridges = [(term, ridge) for term in statement.terms if (ridge := _match_ridge(term))]
    free = [(p, r) for p, r in ridges if not _is_slack(r[0], statement)] or ridges
    if quads or not free:
        raise NotStandardError(_explain_missing_penalty(statement))
    term, (w, lam) = max(free, key=lambda pair: pair[1][0].size > 1)
    return [Regulariser(w, None, lam, w)], [other for other in statement.terms if other is not term]


def _explain_missing_penalty(statement: Statement) -> str:
    products = (x for x in _iterate_statement(statement) if isinstance(x, KernelProduct))
    for product in products:
        for term in statement.terms:
            nodes = list(iterate_nodes(term.expression))
            uses_product = any(isinstance(node, KernelProduct) for node in nodes)
            if not uses_product and any(node is product.args[0] for node in nodes):
                return (
                    f"its penalty is {format_expression(term.source)}, where "
                    f"kernel_quad({product.args[0].name()}, K) or kernel_norm is needed"
                )
    return "it has no term lam/2 c'Kc or lam/2 |w|^2"


def _iterate_statement(statement: Statement) -> Any:
    return iterate_nodes(statement.objective, *statement.constraints)


def _is_slack(variable: cp.Variable, statement: Statement) -> bool:
    """Whether the variable is never multiplied by a matrix, as the weights of a model are."""
    return not any(
        type(node) is MatMul and any(arg is variable for arg in node.args)
        for node in _iterate_statement(statement)
    )


def _match_ridge(term: ObjectiveTerm) -> tuple[cp.Variable, float] | None:
    """(w, lam) if the term is lam/2 |w|^2."""
    if term.elementwise_form is None or len(term.elementwise_form.base) > 1:
        return None
    (weight, w), plq = (
        term.elementwise_form.base[0],
        convert_to_plq(term.elementwise_form.functions[0]),
    )
    if not isinstance(w, cp.Variable) or plq is None:
        return None
    lam = collapse_constant_array(plq.curvatures)
    is_centred = not (plq.x.any() or plq.s.any() or plq.f.any())
    return (
        (w, float(lam))
        if is_centred and np.ndim(lam) == 0 and 0 < lam < np.inf and np.all(weight == 1)
        else None
    )


def extract_large_ridges(
    statement: Statement,
    regularisers: list[Regulariser],
    terms: list[ObjectiveTerm],
    definitions: Sequence[Definition],
    cost: AffineMap,
) -> tuple[list[tuple[cp.Variable, float]], list[ObjectiveTerm]]:
    """Each (w, lam) that is to become one more linear kernel, and the other terms.

    That is done only if the model would otherwise have too many unpenalised variables.
    """
    taken = {r.variable.id for r in regularisers} | {d.variable.id for d in definitions}
    free_count = sum(x.size for x in statement.variables if x.id not in taken)
    if regularisers[0].gram is None or free_count <= MAX_UNPENALISED:
        return [], terms
    cost = substitute_definitions(cost, definitions)
    used = {x.id for term in terms if not _match_ridge(term) for x in term.expression.variables()}
    ridges, others = [], []
    for term in terms:
        ridge = _match_ridge(term)
        if ridge and ridge[0].size > 1 and ridge[0].id in used - taken - cost.blocks.keys():
            ridges.append(ridge)
            taken.add(ridge[0].id)
        else:
            others.append(term)
    return ridges, others


def add_linear_kernel(
    w: cp.Variable, lam: float, arguments: list[AffineMap]
) -> tuple[list[AffineMap], Regulariser]:
    """The arguments with each X w replaced by rows of K c, where K = XX' over all those X."""
    matrices = {k: extract_columns(x, [w]) for k, x in enumerate(arguments) if w.id in x.blocks}
    if not matrices:
        raise NotStandardError(f"{w.name()} has a ridge penalty, but is not used as X @ {w.name()}")
    X = sp.vstack(list(matrices.values()), format="csr")
    gram = Gram(X.toarray() if X.nnz > _MIN_DENSE_FRACTION * np.prod(X.shape) else X, Linear())
    leaf, start, arguments = KernelProduct(cp.Variable(gram.n), gram), 0, [*arguments]
    for index in matrices:
        blocks, size = dict(arguments[index].blocks), arguments[index].size
        del blocks[w.id]
        blocks[leaf.key] = leaf, sp.eye_array(size, gram.n, k=start, format="csr")
        arguments[index], start = AffineMap(blocks, arguments[index].offset), start + size
    return arguments, Regulariser(w, gram, lam, leaf)
