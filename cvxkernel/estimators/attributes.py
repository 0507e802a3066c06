"""Attributes and conditional methods in the form that scikit-learn's SVMs give them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn import get_config

from cvxkernel._arrays import Array, Matrix
from cvxkernel.kernels.dot import Linear
from cvxkernel.kernels.expansion import ExpansionSum


def match_sparsity(matrix: Matrix, template: Matrix | None) -> Matrix:
    """`matrix`, as scikit-learn's configured sparse type if `template` is sparse."""
    if not sp.issparse(template):
        return matrix
    return (sp.csr_array if get_config()["sparse_interface"] == "sparray" else sp.csr_matrix)(
        matrix
    )


def compute_linear_weights(function: ExpansionSum, kernel: Linear) -> Array:
    """W such that function(X) = X W'."""
    weights = np.zeros((function.output_count, function.parts[0][0].column_count))
    for expansion, outputs in function.parts:
        weights[outputs] += (expansion.centres.T @ expansion.weights).T
    if kernel.columns is not None:  # the kernel reads each column as often as it is listed
        weights *= np.bincount(np.array(kernel.columns), minlength=weights.shape[1])
    return weights


def expose_after_check(check: Callable[[Any], None]) -> Callable[[Callable[..., Any]], Any]:
    """Decorates a method that exists only while `check(self)` raises no AttributeError.

    scikit-learn's `available_if` does the same, but replaces the error's message.
    """

    def decorate(method: Callable[..., Any]) -> property:
        def bind_method(instance: Any) -> Any:
            check(instance)
            return method.__get__(instance)

        return property(bind_method, doc=method.__doc__)

    return decorate
