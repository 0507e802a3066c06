"""A thread pool with BLAS's thread count, so that threadpoolctl and joblib limit both."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache

_THREAD_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"
_BUDGET_CREATION_LOCK = threading.Lock()


@cache
def _get_cpu_count(process_id: int) -> int:
    """The CPUs that the process's affinity and its container's quota allow."""
    from joblib import cpu_count

    return cpu_count()


class _ThreadBudget:
    """Limits BLAS to one thread, and makes its original thread count available to `executor`.

    The first thread to acquire the limit lowers BLAS's count, and the last to release it restores
    the count. Some builds of BLAS keep a count per thread. That is detected when a later thread
    finds its count above 1, and each thread then restores its own.
    """

    def __init__(self) -> None:
        from threadpoolctl import ThreadpoolController

        controller = ThreadpoolController()
        self.blas = controller.select(user_api="blas")
        self.openmp = controller.select(user_api="openmp")
        self.lock = threading.Lock()
        self.saved_counts: dict[int, list[int]] = {}  # by the id of each thread holding the limit
        self.original_counts: list[int] = []
        self.is_per_thread = False
        self.busy_thread_ids: list[int] = []  # one entry for each nested map that a thread is in
        self.executor = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="cvxkernel")

    @property
    def max_thread_count(self) -> int:
        count = min(self.original_counts, default=sys.maxsize)
        return count if count == 1 else min(count, _get_cpu_count(os.getpid()))

    @property
    def idle_thread_count(self) -> int:
        """The allowed threads that are neither busy nor the calling one."""
        return self.max_thread_count - len({*self.busy_thread_ids, threading.get_ident()})

    def acquire(self) -> None:
        with self.lock:
            counts = [library.num_threads for library in self.blas.lib_controllers]
            if not self.saved_counts:
                self.original_counts = counts or self._read_limits_without_blas()
            if max(counts, default=1) > 1:
                self.is_per_thread |= bool(self.saved_counts)
                self._set_blas_counts([1] * len(counts))
            self.saved_counts[threading.get_ident()] = counts

    def release(self) -> None:
        with self.lock:
            counts = self.saved_counts.pop(threading.get_ident())
            if not self.saved_counts:
                self._set_blas_counts(self.original_counts)
                self.is_per_thread = False
            elif self.is_per_thread:
                self._set_blas_counts(counts)

    def _read_limits_without_blas(self) -> list[int]:
        """The limits that threadpoolctl and joblib set if they cannot see BLAS, as on macOS."""
        values = (os.environ.get(name, "").partition(",")[0] for name in _THREAD_VARIABLES)
        limits = [int(value) for value in values if value.isdecimal() and int(value) > 0]
        return limits + [library.num_threads for library in self.openmp.lib_controllers]

    def _set_blas_counts(self, counts: list[int]) -> None:
        for library, count in zip(self.blas.lib_controllers, counts, strict=False):
            library.set_num_threads(count)
        with self.blas.limit():  # until such a block ends, threadpoolctl ignores other threads
            pass


@cache
def _create_budget(process_id: int) -> _ThreadBudget:
    """One per process, because a forked child inherits no running threads."""
    return _ThreadBudget()


def _get_budget() -> _ThreadBudget:
    with _BUDGET_CREATION_LOCK:
        return _create_budget(os.getpid())


@contextmanager
def use_serial_blas() -> Iterator[None]:
    """Run BLAS on one thread, which leaves its threads to `map_in_threads`."""
    budget = _get_budget()
    if threading.get_ident() in budget.saved_counts:
        yield
        return
    budget.acquire()
    try:
        yield
    finally:
        budget.release()


@contextmanager
def use_threaded_blas() -> Iterator[None]:
    """Let BLAS use the idle threads in this block, for one large call."""
    with use_serial_blas():
        budget = _get_budget()
        idle_count = budget.idle_thread_count
        with budget.blas.limit(limits=idle_count + 1) if idle_count > 0 else nullcontext():
            yield


@contextmanager
def _mark_thread_busy() -> Iterator[None]:
    """Count this thread against the budget of the maps that other threads start."""
    busy_thread_ids = _get_budget().busy_thread_ids
    with use_serial_blas():
        busy_thread_ids.append(threading.get_ident())
        try:
            yield
        finally:
            busy_thread_ids.remove(threading.get_ident())


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """`[function(item) for item in items]`, on the calling thread and the idle ones.

    Maps nest: a fold maps over kernel tiles. With `Executor.map`, the outer tasks would occupy
    every thread and deadlock waiting for the inner ones, so here the caller runs tasks too.
    """
    if len(items) <= 1:
        return [function(item) for item in items]
    results: dict[int, Result] = {}
    queue, budget = deque(range(len(items))), _get_budget()

    @_mark_thread_busy()
    def drain_queue() -> None:
        while True:
            try:
                index = queue.popleft()
            except IndexError:
                return
            results[index] = function(items[index])

    with use_serial_blas():
        worker_count = min(budget.idle_thread_count, len(items) - 1)
        futures = [budget.executor.submit(drain_queue) for _ in range(worker_count)]
        try:
            drain_queue()
        finally:
            queue.clear()
            for future in futures:
                if not future.cancel():
                    future.result()
    return [results[index] for index in range(len(items))]


def make_slices(size: int, step: int) -> list[slice]:
    """Consecutive slices of at most `step` that cover range(size)."""
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]
