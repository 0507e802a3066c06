"""Which kernel entries are kept in memory. Every such decision is made here, under one budget."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from cvxkernel._memory import limit_cache_size
from cvxkernel.operators.base import ALL, KernelOperator
from cvxkernel.operators.cached import CachedOperator, RowCache
from cvxkernel.operators.dense import READ_COST, DenseOperator, store_matrix
from cvxkernel.operators.support_cache import SupportCache

DEFAULT_MEMORY = 2.0**30
MAX_SMALL_ROWS = 500  # such a matrix takes 2 MB, so it is always stored, and nothing is compiled
_ALWAYS_STORED_COST = 150.0  # above this `entry_cost`, reading beats computing for any request
_MIN_REUSE_COUNT = 20  # so many problems amortise storing even the cheapest entries
_MAX_LAZY_WIDTH = 40  # with more input columns, rows cost far more in small batches than at once
_MAX_NEWTON_STORED_ROWS = 2500  # up to this size, a BLAS product beats even the cheapest entries
_MIN_CACHED_FRACTION = 0.1  # of the rows; a smaller cache fills up before the support is found
_MIN_WORKING_SET_SIZE = 64  # its block takes 16 kB


@dataclass(frozen=True)
class CachePolicy:
    """How `budget` bytes are divided. A stored matrix gets up to half, and a solver the rest."""

    budget: float = DEFAULT_MEMORY

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Apply this policy to each `Gram` that is first evaluated within the context."""
        token = _ACTIVE_POLICY.set(self)  # a token is a context manager only from Python 3.14
        try:
            yield
        finally:
            _ACTIVE_POLICY.reset(token)

    def subtract_cache(self, operator: KernelOperator) -> CachePolicy:
        """The policy for the bytes that `operator` leaves.

        A cache of over half the budget was stored under another policy, and counts as half.
        """
        return CachePolicy(self.budget - min(operator.cache_bytes, self.budget / 2))

    def limit_to_available(self, needed_bytes: float) -> CachePolicy:
        """The policy within the system's available memory, for a job that could use so much."""
        return CachePolicy(limit_cache_size(self.budget, needed_bytes))

    def can_store(self, row_count: int, itemsize: int = 8) -> bool:
        """Whether a square matrix fits, with as much again for its factorisation or a solver."""
        return row_count <= MAX_SMALL_ROWS or itemsize * row_count**2 <= self.budget / 2

    def can_store_factor(self, row_count: int) -> bool:
        """Whether the four float64 arrays of a pivoted Cholesky factorisation of K fit."""
        return row_count <= MAX_SMALL_ROWS or 4 * 8 * row_count**2 <= self.budget

    @property
    def max_factorized_rows(self) -> int:
        """The order of the largest float64 linear system, which takes half the budget."""
        return int(math.sqrt(self.budget / 2 / 8))

    @property
    def max_working_set_size(self) -> int:
        """The order at which three float32 blocks fit: Q, its free rows and their factor."""
        return max(int(math.sqrt(self.budget / 3 / 4)), _MIN_WORKING_SET_SIZE)

    def get_max_rank(self, row_count: int) -> int:
        """The columns of the largest float64 low-rank factor, which takes half the budget."""
        return int(self.budget / 2 / (8 * row_count))

    def cache_for_reuse(
        self, operator: KernelOperator, problem_count: int, input_width: int
    ) -> KernelOperator:
        """`operator`, cached if it fits and is worth it for `problem_count` problems."""
        size = operator.shape[0]
        is_stored = operator.is_dense or operator.cache_bytes > 0
        if is_stored or not self.limit_to_available(8 * size**2).can_store(size):
            return operator
        if operator.entry_cost > _ALWAYS_STORED_COST:
            return self.cache_as_matrix(operator)
        if operator.entry_cost <= READ_COST and problem_count < _MIN_REUSE_COUNT:
            return operator
        cache, indices = RowCache(operator), np.arange(size)
        if input_width > _MAX_LAZY_WIDTH:
            cache.load_rows(indices)
        return CachedOperator(operator, cache, indices)

    def cache_support(self, operator: KernelOperator) -> KernelOperator:
        """`operator` for one solve, with a cache of the rows that it uses if they are costly."""
        size = operator.shape[0]
        capacity = min(self.get_max_rank(size), size)
        is_worthwhile = operator.entry_cost > _ALWAYS_STORED_COST and operator.can_cache_rows
        if is_worthwhile and capacity >= _MIN_CACHED_FRACTION * size:
            return SupportCache(operator, capacity)
        return operator

    def should_store_together(self, operators: Sequence[KernelOperator]) -> bool:
        """Whether several solves are faster on stored matrices, and all of those fit."""
        sizes = [operator.shape[0] for operator in operators]
        has_features = any(operator.features is not None for operator in operators)
        fits = self.can_store(math.ceil(math.hypot(*sizes)))
        return fits and max(sizes) <= _MAX_NEWTON_STORED_ROWS and not has_features

    def cache_as_matrix(self, operator: KernelOperator) -> KernelOperator:
        """`operator` as one float64 array, if that fits."""
        size = operator.shape[0]
        if operator.is_dense or not self.limit_to_available(8 * size**2).can_store(size):
            return operator
        return store_matrix(operator, operator.compute_block(ALL, ALL))

    def cache_for_newton(
        self, operator: KernelOperator, output_count: int = 1
    ) -> tuple[KernelOperator, KernelOperator]:
        """The operators for float64 products, and for products that may be in float32."""
        size = operator.shape[0]
        is_cheap = size > _MAX_NEWTON_STORED_ROWS and operator.entry_cost <= READ_COST
        is_cheap &= output_count == 1  # a product with several columns cannot use K's symmetry
        if operator.is_dense or is_cheap or not self.can_store(size, itemsize=4):
            return operator, operator
        if self.can_store(size):
            stored = DenseOperator(operator.compute_block(ALL, ALL))
            return stored, stored
        return operator, DenseOperator(operator.compute_block(ALL, ALL, np.float32))


_ACTIVE_POLICY: ContextVar[CachePolicy] = ContextVar("cache_policy")


def get_active_policy() -> CachePolicy:
    """The policy of the enclosing `ck.solve`, or else the default."""
    return _ACTIVE_POLICY.get(CachePolicy())
