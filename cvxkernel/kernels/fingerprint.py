"""Detecting that a user's kernel function has changed since a model was fitted with it."""

from dataclasses import dataclass

import numpy as np

from cvxkernel._arrays import Array, Matrix, compute_max_abs
from cvxkernel.errors import KernelError
from cvxkernel.kernels.base import Kernel

_ROW_COUNT, _COLUMN_COUNT = 4, 128  # each prediction evaluates this block again
_TOLERANCE = 1e-6  # a float32 kernel may round differently on another machine


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """A kernel's values on a few pairs of points."""

    kernel: Kernel
    A: Matrix
    B: Matrix
    values: Array

    def require_unchanged(self) -> None:
        difference = compute_max_abs(self.kernel.compute_matrix(self.A, self.B) - self.values)
        if difference > _TOLERANCE * compute_max_abs(self.values):
            raise KernelError(
                f"The kernel function has changed since K was computed: its values differ by "
                f"{difference:.3g}. Restore the variables that it reads, or declare and fit the "
                f"model again. functools.partial binds a parameter's current value."
            )


def compute_fingerprint(kernel: Kernel, points: Matrix) -> Fingerprint | None:
    """None for a built-in kernel, which is immutable, and for no points."""
    count = points.shape[0]
    if kernel.is_builtin or count == 0:
        return None
    A, B = (
        points[np.linspace(0, count - 1, min(size, count)).astype(int)]
        for size in (_ROW_COUNT, _COLUMN_COUNT)
    )
    return Fingerprint(kernel, A, B, kernel.compute_matrix(A, B).copy())
