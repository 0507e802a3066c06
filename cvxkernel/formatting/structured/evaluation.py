"""The numerical value of a formula."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
import sympy
from scipy.special import huber, logsumexp, rel_entr

from cvxkernel._arrays import Array, to_dense
from cvxkernel.formatting.structured import algebra
from cvxkernel.formatting.structured.algebra import Formula, NamedArray, Role, read_shape

_ENTRYWISE: dict[type, Callable[..., Any]] = {
    sympy.Add: lambda *args: sum(args),
    sympy.Mul: lambda *args: math.prod(args),
    sympy.Pow: np.power,
    sympy.Abs: np.abs,
    sympy.exp: np.exp,
    sympy.log: np.log,
    algebra.Column: lambda x: x[..., None],
    algebra.Maximum: lambda *args: np.max(np.broadcast_arrays(*args), axis=0),
    algebra.RelativeEntropy: rel_entr,
}
_SPECTRAL: dict[type, Callable[[Array], Any]] = {
    algebra.LogDet: lambda x: np.log(np.linalg.eigvalsh(x)).sum(),
    algebra.LambdaMax: lambda x: np.linalg.eigvalsh(x)[-1],
    algebra.SigmaMax: lambda x: np.linalg.norm(x, 2),
    algebra.NuclearNorm: lambda x: np.linalg.norm(x, "nuc"),
}


@np.errstate(all="ignore")
def evaluate_formula(formula: Formula, values: Mapping[Formula, Array]) -> Array:
    """NaN if an unknown has no entry in `values`, or a function is known only by its name.

    `values` may also hold subformulas, such as a product with K.
    """

    def evaluate(x: Formula, shape: Formula = None) -> Array:
        result = evaluate_formula(x, values)
        return result if shape is None else np.broadcast_to(result, read_shape(shape))

    def multiply(matrix: Formula, shape: Formula, x: Array) -> Array:
        if getattr(matrix, "role", None) is Role.KERNEL:
            return matrix.origin @ x
        is_transposed = isinstance(matrix, algebra.Transpose)
        value: Any = getattr(matrix.args[0] if is_transposed else matrix, "value", None)
        if sp.issparse(value):  # it may be too large to be dense
            return (value.T if is_transposed else value) @ x
        return evaluate(matrix, shape) @ x

    args = formula.args
    if formula in values:
        return np.asarray(values[formula])
    if formula.is_number:
        return np.array(float(formula))
    if isinstance(formula, NamedArray):
        if formula.role is Role.FUNCTION:
            return evaluate(formula.context)
        return np.asarray(np.nan if formula.value is None else to_dense(formula.value))
    if type(formula) in _ENTRYWISE:
        return np.asarray(_ENTRYWISE[type(formula)](*map(evaluate, args)))
    if isinstance(formula, algebra.Call) and args[0].stem == "huber" and len(args) == 3:
        return 2 * huber(evaluate(args[2]), evaluate(args[1]))
    if isinstance(formula, algebra.Transpose):
        return evaluate(*args).T
    if isinstance(formula, algebra.Symmetric):
        return ((x := evaluate(*args)) + x.T) / 2
    if type(formula) in _SPECTRAL and np.isfinite(x := evaluate(*args)).all():
        return np.asarray(_SPECTRAL[type(formula)](x))
    if isinstance(formula, algebra.Reduction):
        return _reduce_operand(formula, evaluate(*args[:2]))
    if type(formula) is algebra.Apply:
        x = evaluate(args[1], args[0].input_dims)
        return to_dense(args[0].origin.apply(cp.Constant(x)).value)
    if isinstance(formula, algebra.Product | algebra.Quadratic):
        x = evaluate(args[1], args[-1])
        if np.isfinite(x).all():
            if isinstance(formula, algebra.Product):
                return multiply(args[0], args[2], x)
            return np.maximum(np.sum(x * multiply(args[0], None, x)), 0.0)
    return np.array(np.nan)


def _reduce_operand(reduction: algebra.Reduction, x: Array) -> Array:
    x, axis = (x.ravel(), 0) if reduction.axis == algebra.ALL_AXES else (x, reduction.axis)
    if isinstance(reduction, algebra.Total):
        return x.sum(axis)
    if isinstance(reduction, algebra.LogSumExp):
        return logsumexp(x, axis)
    option = float(reduction.args[3])
    if isinstance(reduction, algebra.Norm):
        return np.linalg.norm(x, option, axis)
    shares = np.clip(option - np.arange(x.shape[axis]), 0, 1)
    return np.tensordot(shares, -np.sort(-x, axis), (0, axis))


def evaluate_constant(formula: Formula) -> Array:
    """The current value of a formula in data; NaN for any other."""
    return np.array(np.nan) if algebra.has_unknowns(formula) else evaluate_formula(formula, {})


def get_constant_sign(formula: Formula) -> int:
    """1 or -1 if every entry of a formula in data has that sign, and otherwise 0."""
    values = evaluate_constant(formula)
    return 1 if (values > 0).all() else -1 if (values < 0).all() else 0
