"""Q = A K A', the kernel between the rows of the standard form."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from cvxkernel._arrays import EPS, Array
from cvxkernel.kernels.gram import Gram
from cvxkernel.operators.base import KernelOperator
from cvxkernel.operators.cache_policy import CachePolicy
from cvxkernel.operators.composite import make_row_operator
from cvxkernel.operators.congruence import is_selection
from cvxkernel.operators.product_memo import record_product
from cvxkernel.operators.products import CachedProduct, update_product
from cvxkernel.problems.standard import StandardForm

_SAMPLE_SIZE = 128  # enough rows to estimate a quantile
_CANCELLATION_RATIO = 1e-2  # a row's squared norm, relative to that of unrelated points
_CANCELLED_FRACTION = 0.2  # working sets are still faster than Newton with fewer such rows
_ZERO_RATIO = 100 * EPS  # a smaller ratio is that of a difference of equal points
# The latest product with each K, which the next warm-started solve updates. It changes no result
# beyond rounding error.
_LATEST_PRODUCTS: WeakKeyDictionary[Gram, CachedProduct] = WeakKeyDictionary()


class DualHessian:
    """Q's operator and diagonal, and float64 products with K that update the previous one."""

    def __init__(self, form: StandardForm, is_warm: bool) -> None:
        self.form = form
        self._set_kernel(form.gram.operator)
        self._product = _LATEST_PRODUCTS.get(form.gram) if is_warm else None

    def _set_kernel(self, kernel: KernelOperator) -> None:
        self._kernel, self.operator = kernel, make_row_operator(kernel, self.form.A)

    @contextmanager
    def cache_support(self, policy: CachePolicy) -> Iterator[CachePolicy]:
        """Cache the rows of K that products use in this context. Gives the remaining budget."""
        kernel = self._kernel
        self._set_kernel(policy.cache_support(kernel))
        try:
            yield policy if self._kernel is kernel else policy.subtract_cache(self._kernel)
        finally:
            self._set_kernel(kernel)

    @cached_property
    def diagonal(self) -> Array:
        """Q's diagonal, as if the points that a row combines were unrelated."""
        A, diagonal = self.form.A, self.form.gram.diagonal
        return diagonal if A is None else A.power(2) @ diagonal

    @cached_property
    def cancellation(self) -> float:
        """A low quantile of Q's true diagonal divided by `diagonal`, from a sample of the rows."""
        if self.form.A is None or is_selection(self.form.A):
            return 1.0
        rows = np.random.default_rng(0).integers(self.operator.shape[0], size=_SAMPLE_SIZE)
        ratios = np.diagonal(self.operator.compute_block(rows, rows)) / self.diagonal[rows]
        ratios = ratios[ratios > _ZERO_RATIO]
        return min(float(np.quantile(ratios, _CANCELLED_FRACTION)), 1.0) if ratios.size else 1.0

    @property
    def has_cancellation(self) -> bool:
        """Whether many rows are differences of nearby points, of which float32 keeps few digits."""
        return self.cancellation < _CANCELLATION_RATIO

    def multiply_gram(self, c: Array) -> Array:
        """K c in float64."""
        gram = self.form.gram
        product = update_product(self._kernel, c, None if gram.is_small else self._product)
        self._product = _LATEST_PRODUCTS[gram] = product
        record_product(gram.operator, c, product.Kc)
        return product.Kc.copy()
