"""The latest products K c of one solve, which recovering and checking its point need again."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from cvxkernel._arrays import Array

_MAX_PRODUCT_COUNT = 8  # the final point's, for several kernels, and a few made to check it
_PRODUCTS: ContextVar[deque[tuple[object, Array, Array]]] = ContextVar("products")


@contextmanager
def reuse_products() -> Iterator[None]:
    """Within this context, a product that was recently recorded is not computed again."""
    token = _PRODUCTS.set(deque(maxlen=_MAX_PRODUCT_COUNT))
    try:
        yield
    finally:
        _PRODUCTS.reset(token)


def record_product(operator: object, c: Array, product: Array) -> None:
    if (products := _PRODUCTS.get(None)) is not None:
        products.appendleft((operator, c.copy(), product.copy()))


def find_known_product(operator: object, c: Array) -> Array | None:
    """The recorded product with exactly this c, which the caller must not modify."""
    matches = (x for key, own, x in _PRODUCTS.get(()) if key is operator and np.array_equal(own, c))
    return next(matches, None)
