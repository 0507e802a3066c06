"""The class probability that a margin loss implies."""

import numpy as np

from cvxkernel._arrays import Array
from cvxkernel.errors import InputError
from cvxkernel.losses.builtin import cache_for_builtin_losses
from cvxkernel.losses.definition import Loss

_PROBE_POINTS = np.array([-1e-3, 1e-3, 2e-3])  # well inside the margin |z| < 1 of any loss


@np.errstate(all="ignore")
def compute_probability(loss: Loss, z: Array) -> Array:
    """The probability of the label +1 for which z minimises the expected loss."""
    positive_slope, negative_slope = (
        loss.build_function((1,), label).compute_subdifferential(z.ravel()).right.reshape(z.shape)
        for label in (1, -1)
    )
    negative_weight, positive_weight = (
        np.maximum(negative_slope, 0.0),
        np.maximum(-positive_slope, 0.0),
    )
    return np.where(
        np.isinf(negative_weight),
        1.0,
        np.nan_to_num(negative_weight / (negative_weight + positive_weight), nan=0.5),
    )


@cache_for_builtin_losses
def has_probabilities(loss: Loss) -> bool:
    """Whether the probability is strictly increasing in z near 0. For the hinge it is constant."""
    try:
        probabilities = compute_probability(loss, _PROBE_POINTS)
    except InputError:  # parameters that vary by sample
        return False
    return bool(probabilities[0] < 0.5 < probabilities[1] < probabilities[2])
