"""Operators whose large products are computed outside this process's CPU threads."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import DTypeLike

from cvxkernel._arrays import Array
from cvxkernel.operators.base import Index, KernelOperator
from cvxkernel.operators.pairwise import PairwiseOperator


class Backend(ABC):
    """Where kernel products are computed. A copy by pickle computes them locally."""

    @abstractmethod
    def offload(self, local: PairwiseOperator) -> KernelOperator:
        """The same matrix, with its large products on this back end."""

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> Backend:
        return self


class OffloadedOperator(KernelOperator):
    """Blocks and small products stay with `local`: computing them is faster than sending them.

    Attributes:
        min_offloaded_cost: The multiplications that take as long locally as one round trip does.
    """

    min_offloaded_cost: float

    def __init__(self, local: PairwiseOperator) -> None:
        self.local, self.shape = local, local.shape
        self.entry_error, self.entry_cost = local.entry_error, local.entry_cost
        self.has_relative_error = local.has_relative_error

    @property
    def diagonal(self) -> Array:  # type: ignore[override]
        return self.local.diagonal

    def compute_block(
        self, rows: Index, columns: Index, dtype: DTypeLike = np.float64, out: Array | None = None
    ) -> Array:
        return self.local.compute_block(rows, columns, dtype, out)

    def multiply_block(
        self, rows: Index, columns: Index, weights: Array, dtype: DTypeLike = np.float64
    ) -> Array:
        rows, columns = self._resolve_indices(rows, columns)
        if rows.size * columns.size * self.entry_cost <= self.min_offloaded_cost:
            return self.local.multiply_block(rows, columns, weights, dtype)
        return self.multiply_offloaded(rows, columns, weights, dtype)

    @abstractmethod
    def multiply_offloaded(
        self, rows: Array, columns: Array, weights: Array, dtype: DTypeLike
    ) -> Array:
        """`multiply_block`, for a block that is not empty."""
