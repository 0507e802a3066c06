"""Row-wise losses for one score per class, and a one-hot Y."""

import cvxpy as cp

from cvxkernel._arrays import Array
from cvxkernel.losses.decorator import loss


@loss(rowwise=True, targets="one_hot")
def multinomial(Z: cp.Expression, Y: Array) -> cp.Expression:
    """log(sum_k exp(z_k)) - z_y, the negative log-likelihood of the softmax."""
    return cp.log_sum_exp(Z, axis=1) - cp.sum(cp.multiply(Y, Z), axis=1)


@loss(rowwise=True, targets="one_hot")
def crammer_singer(Z: cp.Expression, Y: Array) -> cp.Expression:
    """max_k(z_k + [k != y]) - z_y, the hinge of the margin over the best other class."""
    return cp.max(Z + (1 - Y), axis=1) - cp.sum(cp.multiply(Y, Z), axis=1)
