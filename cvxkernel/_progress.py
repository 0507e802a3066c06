"""Progress bars, which tqdm draws as text in a terminal and as widgets in a notebook."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

# advance(increment, detail): add to the completed work, and show `detail` beside the bar.
AdvanceProgress = Callable[[float, str], None]

_NESTED_DELAY_SECONDS = 1.0  # a bar for each short inner solve would only flicker
_FRACTION_FORMAT = "{l_bar}{bar}| [{elapsed}{postfix}]"  # a solve has no steady rate
_is_bar_open = ContextVar("is_bar_open", default=False)


def ignore_progress(increment: float, detail: str) -> None:
    """The `AdvanceProgress` that shows nothing."""


@contextmanager
def show_progress(
    is_enabled: bool, description: str, total: int | None = 1, unit: str | None = None
) -> Iterator[AdvanceProgress]:
    """A bar for `total` items of `unit`, or without a unit for a fraction from 0 to 1.

    A bar inside another appears only if its work is slow, and is removed when that ends.
    """
    if not is_enabled:
        yield ignore_progress
        return
    from tqdm.auto import tqdm  # on demand, since it imports the notebook's widgets

    is_nested, start_time = _is_bar_open.get(), time.perf_counter()
    open_bar = partial(
        tqdm,
        desc=description,
        total=total,
        unit=unit or "",
        bar_format=None if unit else _FRACTION_FORMAT,
        file=sys.stdout,
        leave=not is_nested,
        miniters=0,  # redraw on time alone, so that `detail` changes while the bar stalls
    )
    # tqdm's own `delay` would still create a notebook widget for each short solve.
    bar, completed = None if is_nested else open_bar(), 0.0

    def advance(increment: float, detail: str) -> None:
        nonlocal bar, completed
        with tqdm.get_lock():  # the folds of a search run in threads
            completed = min(completed + increment, total or float("inf"))
            if bar is None and time.perf_counter() - start_time >= _NESTED_DELAY_SECONDS:
                bar = open_bar()
            if bar is not None:
                bar.set_postfix_str(detail, refresh=False)
                bar.update((round(completed) if unit else completed) - bar.n)

    token = _is_bar_open.set(True)
    try:
        yield advance
    finally:
        _is_bar_open.reset(token)
        if bar is not None:
            bar.close()
