"""The tasks for several outputs: one joint problem for a row-wise loss, else one per column."""

from functools import partial

import numpy as np

from cvxkernel._arrays import Array
from cvxkernel.errors import CvxKernelError, InputError
from cvxkernel.estimators.tasks import LossTasks, Task
from cvxkernel.functions.affine_composition import compose_affine
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.kernels.gram import Gram
from cvxkernel.kernels.stacked import GramBlock, stack_grams
from cvxkernel.losses.definition import Loss
from cvxkernel.problems.standard import Block, StandardForm


def build_rowwise_task(gram: Gram, loss: Loss, Y: Array, weights: Array, has_bias: bool) -> Task:
    """C sum(weights * v(K c + b, Y)) + trace(c'Kc) / 2, with a column of c for each of Y."""
    function = loss.build_function(Y.shape, Y)
    return Task(np.arange(gram.n), partial(_build_form, gram, function, Y, weights, has_bias))


def _build_form(
    gram: Gram, function: ScalarFunction, Y: Array, weights: Array, has_bias: bool, C: float
) -> StandardForm:
    if np.isinf(C):
        raise InputError("C=inf needs an elementwise loss. Use a finite C.")
    count = Y.shape[1]
    block = Block("the loss", compose_affine(function, np.tile(C * weights, count)), Y.size)
    Z = np.repeat(np.eye(count, count * has_bias), gram.n, axis=0)
    stacked = stack_grams([GramBlock(gram, count)])
    return StandardForm(stacked, 1.0, [block], None, Z, np.zeros(Z.shape[1]))


def build_column_tasks(
    gram: Gram, loss: Loss, y: Array, weights: Array, has_bias: bool
) -> LossTasks:
    """One task if the elementwise loss reads all of a row of y, and otherwise one per column."""
    function, count = _build_elementwise_function(loss, y)
    terms = np.arange(count * gram.n)
    offsets = gram.n * np.arange(count + 1)
    return LossTasks(
        gram, function, np.tile(weights, count), terms % gram.n, terms, offsets, has_bias
    )


def _build_elementwise_function(loss: Loss, y: Array) -> tuple[ScalarFunction, int]:
    """The loss of the flattened outputs, and their number."""
    try:
        return loss.build_function(y.shape[:1], y), 1
    except (CvxKernelError, ValueError) as error:  # cvxpy cannot broadcast z against the columns
        if y.ndim != 2 or loss.targets == "bounds":
            raise
        try:
            return loss.build_function(y.shape, y), y.shape[1]
        except IndexError:  # the definition does read columns, so the first error is the cause
            raise error from None
