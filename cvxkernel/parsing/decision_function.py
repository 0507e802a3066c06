"""Inference of a model's decision function when `expr` is not given. Ambiguity is an error."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from cvxkernel import _cvxpy
from cvxkernel._arrays import Array, RowData, collapse_constant_array, to_dense
from cvxkernel.errors import ModelError
from cvxkernel.functions.expression_utils import (
    WeightedNode,
    are_structurally_equal,
    expand_addends,
    get_constant_entries,
    get_constant_value,
    is_affine,
)
from cvxkernel.kernels.atoms import KernelNorm, KernelProduct, KernelQuad
from cvxkernel.kernels.derivative import DerivativeKernel
from cvxkernel.operators.derivative import find_value_rows
from cvxkernel.parsing.norms import NormRecovery
from cvxkernel.parsing.parser import Model
from cvxkernel.parsing.pattern_matching import has_proportional_rows
from cvxkernel.parsing.statement import Statement

_INDEXING = _cvxpy.Index | _cvxpy.FancyIndex


def find_linear_weights(*roots: _cvxpy.Node) -> cp.Variable | None:
    """The one variable w that appears as X @ w, if there is no kernel."""
    nodes = list(_cvxpy.iterate_nodes(*roots))
    products = [node for node in nodes if type(node) is _cvxpy.MatMul]
    if any(isinstance(node, KernelProduct) for node in nodes):
        return None
    variables = {x.id: x for node in products for x in node.args if isinstance(x, cp.Variable)}
    return next(iter(variables.values())) if len(variables) == 1 else None


def get_model_weights(model: Model) -> cp.Variable | None:
    if (recovery := model.standard) is not None:
        return recovery.layout.parts[0].variable if recovery.is_linear else None
    return find_linear_weights(model.statement.objective, *model.statement.constraints)


def is_source(node: cp.Expression, weights: cp.Variable | None) -> bool:
    """Whether the node is K @ c, or X @ w for the weights of a linear model."""
    if type(node) is _cvxpy.MatMul and any(arg is weights for arg in node.args):
        return any(arg.is_constant() for arg in node.args)
    return isinstance(node, KernelProduct)


def has_source(node: cp.Expression, weights: cp.Variable | None) -> bool:
    return any(is_source(part, weights) for part in _cvxpy.iterate_nodes(node))


def _has_derivative_rows(node: cp.Expression) -> bool:
    return isinstance(node, KernelProduct) and isinstance(node.gram.kernel, DerivativeKernel)


def _reads_only_derivatives(node: cp.Expression) -> bool:
    """Such a term says nothing about the bias, which derivatives do not depend on."""
    has_derivatives = any(map(_has_derivative_rows, _cvxpy.iterate_nodes(node)))
    return has_derivatives and not _find_value_entries(node).any()


def _find_value_entries(node: cp.Expression) -> Array:
    """A mask of the entries that may read the function's values, and not only its derivatives."""
    if _has_derivative_rows(node):
        return np.broadcast_to(find_value_rows(node.gram.X), node.shape[::-1]).T
    if isinstance(node, KernelProduct):
        return np.ones(node.shape, bool)
    masks = [_find_value_entries(arg) for arg in node.args]
    if isinstance(node, _INDEXING):
        return np.asarray(node.numeric(masks))
    is_elementwise = isinstance(node, _cvxpy.Add | _cvxpy.Negate | cp.multiply)
    result = np.zeros(node.shape, bool)
    for mask in masks:
        result |= mask if is_elementwise else mask.any()
    return result


class _Occurrence(NamedTuple):
    """A sum that contains K c: its addends by key, and a constant that may be a fixed bias."""

    parts: dict[Hashable, WeightedNode]
    offset: RowData = 0.0
    is_bias: bool = True


def find_decision_expression(model: Model) -> cp.Expression:
    """The common argument of the model's terms: K c and what all of them add to it."""
    statement, weights, recovery = model.statement, get_model_weights(model), model.standard
    recovery = model.indirect.inner if isinstance(model.indirect, NormRecovery) else recovery
    _require_unscaled_kernel(statement, weights)
    loss_arguments = [
        call.z
        for call in statement.loss_calls
        if has_source(call.z, weights) and not _reads_only_derivatives(call.z)
    ]
    loss_arguments = [next(iterate_compared_functions(z, weights), z) for z in loss_arguments]
    for candidates in (loss_arguments, [*map(_get_output_matrix, loss_arguments)]):
        if len({id(z) for z in candidates}) == 1:
            return candidates[0]
    occurrences = [
        _Occurrence(_group_addends(parts, weights), constant)
        for parts, constant in map(expand_addends, loss_arguments)
    ]
    occurrences = occurrences or list(_iterate_occurrences(statement.objective, weights))
    if all(
        has_source(node, weights)
        for occurrence in occurrences
        for _, node in occurrence.parts.values()
    ):
        in_constraints = [
            occurrence
            for k in statement.constraints
            for occurrence in _iterate_occurrences(k, weights)
        ]
        has_bias = any(
            not has_source(x, weights)
            for occurrence in in_constraints
            for _, x in occurrence.parts.values()
        )
        occurrences += in_constraints if has_bias or not occurrences else []
    if not occurrences:
        nodes = _cvxpy.iterate_nodes(statement.objective, *statement.constraints)
        sources = {_get_origin(x, weights)[0]: x for x in nodes if isinstance(x, KernelProduct)}
        if len(sources) == 1:  # the model reads only derivatives
            return sources.popitem()[1]
        if sources:
            raise _make_ambiguity_error("The terms apply to several functions")
        raise ModelError("The problem has no K @ c or X @ w, so it has no function to evaluate.")
    slack_ids = (
        {block.slack[0].id for block in recovery.terms if block.slack} if recovery else set()
    )
    slack_ids |= {d.variable.id for d in recovery.substitution.definitions} if recovery else set()
    first, *others = (
        {
            k: part
            for k, part in occurrence.parts.items()
            if not _depends_only_on(part[1], slack_ids)
        }
        for occurrence in occurrences
    )
    for parts in others:
        if parts.keys() != first.keys() or any(
            not np.array_equal(parts[k][0], first[k][0]) for k in first
        ):
            raise _make_ambiguity_error("The terms apply to several functions")
    expression: cp.Expression = sum(
        cp.multiply(_reshape_like(w, node), node) for w, node in first.values()
    )
    variable_ids = {x.id for x in expression.variables()}
    has_bias_only = recovery and recovery.form.has_bias_only and recovery.bias_columns.size
    if recovery and has_bias_only and recovery.unpenalised[0].id not in variable_ids:
        raise _make_ambiguity_error("It is not clear how the bias enters the function")
    has_free_bias = not all(has_source(node, weights) for _, node in first.values())
    has_defining_equality = any(
        k.kind == "==" and has_source(k.expression, weights)
        for k in statement.normalized_constraints
    )
    if (
        has_defining_equality
        and not loss_arguments
        and not has_free_bias
        and any(x.size == 1 for x in statement.variables)
    ):
        raise _make_ambiguity_error("It is not clear how the bias enters the function")
    has_outputs = expression.ndim == 2 and expression.shape[1] > 1
    if has_outputs and not all(np.any(occurrence.offset) for occurrence in occurrences):
        return expression  # a number that only some terms add to the scores is a class margin
    return expression + _reshape_like(_infer_fixed_bias(occurrences, has_free_bias), expression)


def _get_output_matrix(z: cp.Expression) -> cp.Expression:
    """F, if z is F[:, k]; otherwise z."""
    is_column = isinstance(z, _cvxpy.Index) and z.args[0].ndim == 2
    return z.args[0] if is_column and z.shape == z.args[0].shape[:1] else z


def _require_unscaled_kernel(statement: Statement, weights: cp.Variable | None) -> None:
    """Reject (2 K) @ c with quad_form(c, K): it equals K @ c with quad_form(c, K / 2)."""
    if weights is None or weights.size == 1:
        return
    nodes = list(_cvxpy.iterate_nodes(statement.objective, *statement.constraints))
    penalties = [node for node in nodes if isinstance(node, KernelQuad | KernelNorm)]
    grams = [node.gram for node in penalties if node.args[0] is weights]
    for node in (node for node in nodes if grams and is_source(node, weights)):
        left, right = node.args
        matrix = (
            to_dense(get_constant_value(left))
            if right is weights
            else to_dense(get_constant_value(right)).T
        )
        if matrix.shape[1:] == weights.shape[:1] and any(
            has_proportional_rows(matrix, gram.matrix) for gram in grams
        ):
            raise ModelError(
                f"The matrix that multiplies {weights.name()} is a scaled copy of the matrix in "
                f"its penalty, so it is not clear which of them is the kernel. Pass expr= with "
                f"any factor outside the product, as in predict(K_new, expr=2 * (K @ c) + b)."
            )


def _make_ambiguity_error(reason: str) -> ModelError:
    return ModelError(f"{reason}. Say which function you want: predict(X, expr=K @ c + b).")


def _infer_fixed_bias(occurrences: list[_Occurrence], has_free_bias: bool) -> RowData:
    offsets = [occurrence.offset for occurrence in occurrences]
    if all(
        occurrence.is_bias and np.array_equal(occurrence.offset, offsets[0])
        for occurrence in occurrences
    ):
        return offsets[0]
    belongs_to_loss = has_free_bias and not any(
        occurrence.is_bias and np.any(occurrence.offset) for occurrence in occurrences
    )
    if belongs_to_loss or (not any(map(np.ndim, offsets)) and max(offsets) == -min(offsets)):
        return 0.0  # opposite constants are the two edges of a tube or margin
    raise _make_ambiguity_error("It is not clear whether the number added to K @ c is a fixed bias")


def _depends_only_on(node: cp.Expression, variables: set[int]) -> bool:
    return all(x.id in variables for x in node.variables())


def _reshape_like(values: RowData, node: cp.Expression) -> RowData:
    return np.reshape(values, node.shape, order="F") if np.ndim(values) else values


def _get_origin(node: cp.Expression, weights: cp.Variable | None) -> tuple[Hashable, cp.Expression]:
    """A key that is equal for all row selections of one expression, and that expression."""
    while isinstance(node, _INDEXING) and not isinstance(node.args[0], cp.Variable):
        columns = node.get_data()[-1] if node.args[0].ndim == 2 else None
        if isinstance(columns, tuple) and node.shape[1:] != node.args[0].shape[1:]:
            return (_get_origin(node.args[0], weights)[0], repr(columns[1:])), node
        node = node.args[0]
    if isinstance(node, KernelProduct):
        return (id(node.gram), id(node.args[0])), node
    return "X w" if is_source(node, weights) else id(node), node


def iterate_compared_functions(
    total: cp.Expression, weights: cp.Variable | None
) -> Iterator[cp.Expression]:
    """Each function of which the sum combines different rows, as a ranking pair does."""
    seen: dict[Hashable, Any] = {}
    for _, node in expand_addends(total).parts:
        key, function = _get_origin(node, weights)
        if has_source(node, weights) and not are_structurally_equal(
            seen.setdefault(key, node), node
        ):
            yield function


def _group_addends(
    parts: list[WeightedNode], weights: cp.Variable | None
) -> dict[Hashable, WeightedNode]:
    """The affine addends, with those that have the same `_get_origin` key merged."""
    addends: dict[Hashable, WeightedNode] = {}
    for weight, node in parts:
        is_scalar = (
            isinstance(node, _cvxpy.Promote)
            and np.ndim(weight := collapse_constant_array(weight)) == 0
        )
        inner = expand_addends(node.args[0], weight) if is_scalar else None
        for w, part in inner.parts if inner and not np.any(inner.constant) else [(weight, node)]:
            key = _get_origin(part, weights)[0]
            addends[key] = collapse_constant_array(addends.get(key, [0.0])[0] + w), part
    return addends


def _iterate_occurrences(root: _cvxpy.Node, weights: cp.Variable | None) -> Iterator[_Occurrence]:
    """The innermost sum around each K c, with the sign that makes K c's factor positive."""

    def is_indexed_kernel_sum(node: cp.Expression) -> bool:
        """Rows of K1 c1 + K2 c2, to which an enclosing sum may still add the bias."""
        if not (isinstance(node, _INDEXING) and isinstance(total := node.args[0], _cvxpy.Add)):
            return False
        is_sum = all(map(is_scaled_source, total.args))
        return is_sum and next(iterate_compared_functions(total, weights), None) is None

    def find_source(node: cp.Expression) -> cp.Expression | None:
        while isinstance(node, _cvxpy.Negate | cp.multiply | _cvxpy.Divide | _INDEXING):
            if is_indexed_kernel_sum(node):
                return node.args[0]
            node = node.args[-1] if node.args[0].is_constant() else node.args[0]
        return node if is_source(node, weights) else None

    def is_scaled_source(node: cp.Expression) -> bool:
        return find_source(node) is not None

    def make_single_occurrence(node: cp.Expression) -> _Occurrence:
        return _Occurrence(_group_addends([(1.0, find_source(node))], weights))

    subtracted = {
        id(arg)
        for node in _cvxpy.iterate_nodes(root)
        for arg in node.args
        if isinstance(node, _cvxpy.Add) and isinstance(arg, _cvxpy.Negate)
    }
    for parent in _cvxpy.iterate_nodes(root):
        for node in parent.args if not isinstance(parent, _cvxpy.PartialProblem) else ():
            if isinstance(node, _cvxpy.Add) and any(map(is_scaled_source, node.args)):
                if _reads_only_derivatives(node) or is_indexed_kernel_sum(parent):
                    continue
                if (function := next(iterate_compared_functions(node, weights), None)) is not None:
                    yield _Occurrence(_group_addends([(1.0, function)], weights))
                    continue
                parts = [(w, part) for w, part in expand_addends(node).parts if is_affine(part)]
                sign = collapse_constant_array(
                    next(w for w, part in parts if is_scaled_source(part))
                )
                if np.any(np.abs(sign) != 1):
                    raise _make_ambiguity_error(
                        "It is not clear whether the factor on K @ c is the loss's"
                    )
                addends = _group_addends([(w * sign, part) for w, part in parts], weights)
                is_grouped = id(parent) in subtracted or _is_label_product(parent)
                yield _Occurrence(addends, *_extract_offset(node, sign, is_grouped))
            elif (
                is_scaled_source(node)
                and not is_scaled_source(parent)
                and not isinstance(parent, _cvxpy.Add)
                and not _reads_only_derivatives(node)
            ):
                yield make_single_occurrence(node)


def _is_label_product(parent: _cvxpy.Node) -> bool:
    factors = (
        [arg for arg in parent.args if arg.is_constant()] if isinstance(parent, cp.multiply) else []
    )
    return any(np.all(np.abs(get_constant_entries(factor)) == 1) for factor in factors)


def _extract_offset(total: cp.Expression, sign: RowData, is_grouped: bool) -> tuple[float, bool]:
    """The constant of a sum, and whether it is certainly a fixed bias and not the loss's margin.

    It is if the whole sum is multiplied by labels or subtracted, or if targets follow it.
    """
    constants = [get_constant_entries(arg) for arg in total.args if arg.is_constant()]
    offsets = [k for k in constants if np.ndim(k) == 0]
    if np.ndim(sign):  # the product with the labels was expanded, so a bias has their signs
        signed = [collapse_constant_array(k * sign) for k in constants if np.ndim(k)]
        return float(sum(k for k in signed if np.ndim(k) == 0)), True
    offset, has_targets = float(sign * sum(offsets)), len(offsets) < len(constants)
    is_bias = np.ndim(constants[-1]) > 0 if has_targets else is_grouped and sign > 0
    return offset, bool(offset == 0 or is_bias)
