"""`ck.check_calibration`: whether minimising a loss gives the Bayes classifier."""

import warnings
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cvxkernel._arrays import Array, convert_to_floats
from cvxkernel.errors import InputError, InputTypeError, ModelError
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.losses.definition import Loss
from cvxkernel.losses.probability import compute_probability, has_probabilities

_TOLERANCE = 1e-9  # slopes that differ by less than this fraction are equal
_LISTED_DECISION_VALUES = np.array([-1.0, 0.0, 0.5, 1.0, 2.0])
_LABELS = np.array([-1.0, 1.0])


class _Defect(Enum):
    INFINITE = auto()
    NO_DESCENT = auto()
    KINK = auto()
    SHIFTED_THRESHOLD = auto()


@dataclass(frozen=True, repr=False)
class Calibration:
    """Whether a loss is classification-calibrated.

    Attributes:
        ok: Whether the minimiser of the expected loss has the sign of P(y = 1) - 1/2.
        reason: Why, or why not.
        has_probabilities: Whether that minimiser determines P(y = 1).
    """

    ok: bool
    reason: str
    has_probabilities: bool
    _loss: Loss = field(compare=False)

    def compute_probability(self, z: ArrayLike) -> Array:
        """The link: the P(y = 1) for which the decision value z minimises the expected loss."""
        if not self.has_probabilities:
            raise ModelError(f"The minimiser of {self._loss.name} does not determine P(y = 1).")
        return compute_probability(self._loss, convert_to_floats(z, "z"))

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if not self.has_probabilities:
            return self.reason + self.ok * "\nIts minimiser does not determine P(y = 1)."
        probabilities = self.compute_probability(_LISTED_DECISION_VALUES)
        return (
            f"{self.reason}\nIts link is P(y = 1) = v'(z, -1) / (v'(z, -1) - v'(z, 1)): "
            f"{', '.join(f'{value:.3g}' for value in probabilities)} at z = "
            f"{', '.join(f'{z:g}' for z in _LISTED_DECISION_VALUES)}."
        )


def check_calibration(loss: Loss, **params: Any) -> Calibration:
    """Test whether a loss of the labels -1 and +1 is classification-calibrated.

    A convex function of the margin y z is, if and only if it is differentiable at 0 with a
    negative slope. Any other loss also needs opposite slopes there for the two labels.

    Examples:
        >>> import cvxkernel as ck
        >>> ck.check_calibration(ck.hinge)
        hinge is classification-calibrated: at the margin 0 it is differentiable, with slope -1.
        Its minimiser does not determine P(y = 1).
    """
    if not isinstance(loss, Loss):
        raise InputTypeError("loss must be a Loss. Decorate your function with @ck.loss.")
    if loss.rowwise:
        raise InputError(
            f"{loss.name} is row-wise, but calibration is tested for two classes only."
        )
    if loss.targets not in ("labels", "real"):
        raise InputError(f"{loss.name} takes {loss.targets} as y, and not the labels -1 and +1.")
    loss = loss.with_params(**params)
    for name, value in loss.params.items():
        if np.size(value) > 1:
            raise InputError(f"{name} varies by sample. Pass one value: {name}=...")
    defect, reason = _find_defect(loss.name, loss.build_function((2,), _LABELS))
    is_minimizer_signed = defect in (None, _Defect.SHIFTED_THRESHOLD)
    has_link = is_minimizer_signed and has_probabilities(loss)
    return Calibration(defect is None, reason, has_link, loss)


def require_classification_loss(name: str, function: ScalarFunction) -> None:
    """Raise if the loss cannot separate classes. Warn if it leaves some of them undecided.

    The function has a row for y = -1 and one for y = 1. A shifted threshold passes:
    that is how unequal costs are declared.
    """
    defect, reason = _find_defect(name, function)
    if defect is _Defect.NO_DESCENT:
        raise ModelError(reason)
    if defect is _Defect.KINK:
        warnings.warn(reason, stacklevel=2)


@lru_cache
def _find_defect(name: str, function: ScalarFunction) -> tuple[_Defect | None, str]:
    """Compare the slopes at the margin y z = 0. The function has a row for each of `_LABELS`."""
    derivatives = function.compute_subdifferential(np.zeros(2))
    prefix = f"{name} is not classification-calibrated:"
    if not np.isfinite([derivatives.left, derivatives.right]).all():
        return _Defect.INFINITE, f"{prefix} it is infinite at or next to z = 0."
    left, right = np.sort([_LABELS * derivatives.left, _LABELS * derivatives.right], axis=0) + 0.0
    if right.max() >= 0:
        row = int(right[1] >= 0)
        consequence = (
            "f = 0 is optimal for any data"
            if right.min() >= 0 >= left.max()
            else f"nothing favours predicting y = {_LABELS[row]:g}"
        )
        return _Defect.NO_DESCENT, (
            f"{prefix} for y = {_LABELS[row]:g} it does not decrease as the margin y z rises from "
            f"0 (its slope is {right[row]:g}), so {consequence}. It needs a negative slope there, "
            "as pos(1 - y z) has."
        )
    # z = 0 minimises the expected loss while P(y = 1) is between these two.
    lowest, highest = right[0] / (right[0] + left[1]), left[0] / (left[0] + right[1])
    if highest - lowest > _TOLERANCE:
        return _Defect.KINK, (
            f"{prefix} it has a kink at z = 0, so the best decision value is 0 wherever "
            f"{lowest:.3g} <= P(y = 1) <= {highest:.3g}, and the class is undecided there."
        )
    if abs(lowest - 0.5) > _TOLERANCE:
        return _Defect.SHIFTED_THRESHOLD, (
            f"{prefix} its slopes at z = 0 differ between the labels, so it predicts y = 1 where "
            f"P(y = 1) > {lowest:.3g}, and not 0.5. That is optimal for costs in that ratio."
        )
    return None, (
        f"{name} is classification-calibrated: at the margin 0 it is differentiable, with slope "
        f"{right.mean():g}."
    )
