"""The fitted function: an affine expression in the model's kernels, evaluated at new points."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np

from cvxkernel import _cvxpy
from cvxkernel._arrays import Array, Matrix, to_dense
from cvxkernel.errors import InputError, ModelError
from cvxkernel.functions.evaluator import ExpressionEvaluator
from cvxkernel.functions.expression_utils import format_expression
from cvxkernel.kernels.atoms import KernelProduct
from cvxkernel.kernels.expansion import Expansion, make_linear_expansion
from cvxkernel.kernels.gram import Gram
from cvxkernel.parsing.decision_function import (
    find_linear_weights,
    get_model_weights,
    has_source,
    is_source,
    iterate_compared_functions,
)
from cvxkernel.parsing.parser import Model


@dataclass(frozen=True, eq=False)
class Predictor:
    """x -> the sum of the expansions at x, plus the intercept."""

    expansions: list[Expansion]
    intercept: Array

    def __call__(self, X: Matrix | tuple[Matrix, ...]) -> Array:
        return sum((f(x) for f, x in self._pair_with_inputs(X)), self.intercept)

    def compute_gradient(self, X: Matrix | tuple[Matrix, ...]) -> Any:
        """The gradient at each point. For a tuple of inputs, a tuple of the gradients in each."""
        gradients = tuple(f.compute_gradient(x) for f, x in self._pair_with_inputs(X))
        return gradients if isinstance(X, tuple) else sum(gradients)

    def _pair_with_inputs(self, X: Matrix | tuple[Matrix, ...]) -> list[tuple[Expansion, Matrix]]:
        inputs = X if isinstance(X, tuple) else (X,) * len(self.expansions)
        if len(inputs) != len(self.expansions):
            raise InputError(
                f"Pass one X, or a tuple with one for each of the {len(self.expansions)} kernels."
            )
        return list(zip(self.expansions, inputs, strict=True))


def build_predictor(
    model: Model, expression: cp.Expression, values: dict[cp.Variable, Array]
) -> Predictor:
    """The expression as a function of the point, at the given values of the variables."""
    if not isinstance(expression, cp.Expression):
        raise InputError("expr must be a cvxpy expression, such as K @ c + b.")
    weights, evaluate = get_model_weights(model), ExpressionEvaluator(values)
    if weights is None and model.standard is None:
        weights = find_linear_weights(expression)
    unknown_names = [x.name() for x in expression.variables() if x not in values]
    if unknown_names:
        raise InputError(f"expr holds {unknown_names[0]}, which is not a variable of the problem.")

    def extract_coefficients(node: cp.Expression) -> tuple[dict[Gram | None, Matrix], Any]:
        """Coefficients for each kernel, and the intercept. Axis 0, the samples, is left out."""
        if isinstance(node, KernelProduct):
            return {node.gram: evaluate(node.args[0])}, np.zeros(node.shape[1:])
        if is_source(node, weights):
            return {None: values[weights]}, np.zeros(node.shape[1:])
        if not has_source(node, weights):
            return {}, _get_common_row(node, evaluate)
        if isinstance(node, _cvxpy.Add):
            if next(iterate_compared_functions(node, weights), None) is not None:
                raise _make_per_sample_error(node)
            parts = [extract_coefficients(arg) for arg in node.args]
            grams = dict.fromkeys(gram for part, _ in parts for gram in part)
            summed = {g: sum(part[g] for part, _ in parts if g in part) for g in grams}
            return summed, sum(intercept for _, intercept in parts)
        operation, inner = _get_row_operation(node, evaluate)
        coefficients, intercept = extract_coefficients(inner)
        return {gram: operation(c) for gram, c in coefficients.items()}, operation(intercept[None])[
            0
        ]

    coefficients, intercept = extract_coefficients(expression)
    if not coefficients:
        raise InputError("expr holds no K @ c, so it is not a function of the point.")
    expansions = [
        gram.make_expansion(c) if gram else make_linear_expansion(c)
        for gram, c in coefficients.items()
    ]
    return Predictor(expansions, np.asarray(intercept, dtype=float))


def _get_common_row(node: cp.Expression, evaluate: ExpressionEvaluator) -> Array:
    value = np.atleast_1d(to_dense(evaluate(node)))
    source = node
    while isinstance(source, _cvxpy.Negate | _cvxpy.TransparentAtom):
        source = source.args[0]
    is_per_sample = isinstance(source, cp.Variable) and len(value) > 1
    if type(source) is _cvxpy.MatMul:
        is_per_sample = bool(np.ptp(to_dense(evaluate(source.args[0])), axis=0).any())
    if is_per_sample or np.ptp(value, axis=0).any():
        raise _make_per_sample_error(node)
    return value[0]


def _get_row_operation(
    node: cp.Expression, evaluate: ExpressionEvaluator
) -> tuple[Callable[[Array], Array], cp.Expression]:
    """The node as a function of each sample's value, and the argument of that function."""
    if isinstance(node, _cvxpy.Negate):
        return np.negative, node.args[0]
    if isinstance(node, cp.multiply | _cvxpy.Divide):
        inner, factor = node.args if node.args[1].is_constant() else node.args[::-1]
        if factor.is_constant():
            value = _get_common_row(factor, evaluate)
            return partial(
                np.multiply, value if isinstance(node, cp.multiply) else 1 / value
            ), inner
    if type(node) is _cvxpy.MatMul and node.args[1].is_constant() and node.args[0].ndim == 2:
        return lambda x: x @ to_dense(evaluate(node.args[1])), node.args[0]
    if isinstance(node, _cvxpy.Index | _cvxpy.FancyIndex):
        key = node.get_data()[-1] if isinstance(node, _cvxpy.Index) else node.key
        columns = key[1:] if isinstance(key, tuple) else ()
        if not columns or isinstance(key[0], slice):
            return lambda x: x[(slice(None), *columns)], node.args[0]
    if (
        isinstance(node, cp.reshape)
        and node.shape[:1] == node.args[0].shape[:1]
        and node.size == node.shape[0]
    ):
        return lambda x: x.reshape(len(x), *node.shape[1:]), node.args[0]
    raise _make_per_sample_error(node)


def _make_per_sample_error(node: cp.Expression) -> ModelError:
    return ModelError(
        f"{format_expression(node)} differs from sample to sample, so it is unknown at new points. "
        f"Predict the rest with predict(X, expr=K @ c + b), and add this part yourself."
    )
