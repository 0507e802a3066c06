"""`@ck.loss`."""

from collections.abc import Callable
from functools import partial
from typing import Any, overload

from cvxkernel._arrays import require_flag
from cvxkernel.losses.arguments import Range
from cvxkernel.losses.definition import Loss
from cvxkernel.losses.rowwise import RowwiseLoss


@overload
def loss(definition: Callable[..., Any], /, *, targets: str = ..., rowwise: bool = ...) -> Loss: ...
@overload
def loss(
    *, targets: str = ..., rowwise: bool = ..., **ranges: Range
) -> Callable[[Callable[..., Any]], Loss]: ...
def loss(
    definition: Any = None, /, *, targets: str = "real", rowwise: bool = False, **ranges: Range
) -> Any:
    """Turn `def f(z, y, *, param=...)`, written in cvxpy, into a `Loss`.

    z is a cvxpy vector, and y an array with one entry or one row for each of its entries.
    `@loss(targets="labels")` refuses any y other than -1 and +1. With `rowwise=True`, z and y are
    matrices of one shape, and f returns one value per row.

    Examples:
        >>> import cvxpy as cp
        >>> @loss
        ... def tilted(z, y, *, slope=2.0):
        ...     return cp.maximum(z - y, slope * (y - z))
        >>> tilted([0.0, 3.0], [1.0, 1.0]).value
        array([2., 2.])
    """
    require_flag("rowwise", rowwise)
    create_loss = partial(RowwiseLoss if rowwise else Loss, targets=targets, ranges=ranges)
    return create_loss if definition is None else create_loss(definition)
