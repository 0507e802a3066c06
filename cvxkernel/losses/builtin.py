"""The built-in losses by name."""

from collections.abc import Callable
from functools import lru_cache, wraps

from cvxkernel.errors import InputError, InputTypeError
from cvxkernel.losses import insensitive, margin, multiclass, residual
from cvxkernel.losses.definition import Loss

LOSSES = {
    name: loss
    for module in (margin, insensitive, residual)
    for name, loss in vars(module).items()
    if isinstance(loss, Loss)
}
NAMED_LOSSES = LOSSES | {
    loss.name: loss for loss in (multiclass.multinomial, multiclass.crammer_singer)
}


def resolve_loss(loss: str | Loss) -> Loss:
    """The built-in loss with the name `loss`. A `Loss` is returned unchanged."""
    if isinstance(loss, Loss):
        return loss
    if not isinstance(loss, str):
        raise InputTypeError(
            f"loss must be a name or a Loss, not {loss!r}. Decorate a function with @ck.loss."
        )
    if loss not in NAMED_LOSSES:
        raise InputError(
            f"There is no built-in loss {loss!r}. The names are {', '.join(NAMED_LOSSES)}."
        )
    return NAMED_LOSSES[loss]


def cache_for_builtin_losses[Result](
    function: Callable[[Loss], Result],
) -> Callable[[Loss], Result]:
    """`function`, cached for the built-in losses. A user's loss may read mutable state."""
    cached = lru_cache(function)

    @wraps(function)
    def call(loss: Loss) -> Result:
        is_constant = loss is LOSSES.get(loss.name) and not loss.params
        return cached(loss) if is_constant else function(loss)

    return call
