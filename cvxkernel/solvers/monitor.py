"""The limits on a solve, its progress, and the best point so far."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from cvxkernel._progress import show_progress
from cvxkernel.problems.standard import Point


class LimitReached(Exception):
    """A time or iteration limit has ended the solve."""


@dataclass(eq=False)
class Monitor:
    """`history` holds the seconds since the start and the relative gap that was estimated then."""

    time_limit: float | None = None
    max_iter: int | None = None
    verbose: bool = False
    iterations: int = 0
    history: list[tuple[float, float]] = field(default_factory=list)
    best: Callable[[], Point] | None = None  # builds the point with the smallest gap, on demand
    _best_gap: float = np.inf
    _start_time: float = field(default_factory=time.perf_counter)
    has_timed_out: bool = False
    _turn_deadline: float = np.inf
    _show_gap: Callable[[str, float], None] | None = None

    def spawn(self) -> "Monitor":
        """A monitor for another problem, with the same deadline and its own iteration count."""
        monitor = Monitor(self.time_limit, self.max_iter, self.verbose)
        monitor._start_time, monitor._turn_deadline = self._start_time, self._turn_deadline
        return monitor

    def schedule_problems(self, problem_count: int) -> Iterator[tuple[int, "Monitor"]]:
        """The index and monitor of each problem to solve next, under one `time_limit`.

        Each gets an equal share of the remaining time, so that none is left unsolved. One that
        times out is scheduled again if the others leave time.
        """
        pending = deque((index, self.spawn()) for index in range(problem_count))
        while pending:
            for remaining_count in range(len(pending), 0, -1):
                (index, monitor), now = pending.popleft(), time.perf_counter()
                monitor._turn_deadline = now + (self.deadline - now) / remaining_count
                monitor.has_timed_out = False
                yield index, monitor
                if monitor.has_timed_out:
                    pending.append((index, monitor))
            if time.perf_counter() >= self.deadline:
                return

    @contextmanager
    def show_progress(self, tol: float) -> Iterator[None]:
        """If `verbose`, a bar for the fraction of the digits of `tol` that the gap has reached."""
        with show_progress(self.verbose, "Solving") as advance:
            shown_fraction = 0.0

            def show_gap(stage: str, gap: float) -> None:
                nonlocal shown_fraction
                fraction = np.log(max(abs(gap), tol)) / np.log(tol)
                increment = fraction - shown_fraction if fraction > shown_fraction else 0.0
                shown_fraction += increment
                advance(increment, f"iteration {self.iterations}, gap {gap:.1e}, {stage}")

            self._show_gap = show_gap if self.verbose else None
            try:
                yield
            finally:
                self._show_gap = None

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._start_time

    @property
    def deadline(self) -> float:
        """The value of `time.perf_counter` at which `time_limit` or a share of it is reached."""
        time_limit = np.inf if self.time_limit is None else self.time_limit
        return min(self._start_time + time_limit, self._turn_deadline)

    def check_time(self) -> None:
        if time.perf_counter() >= self.deadline:
            self.has_timed_out = True
            raise LimitReached(f"the time limit of {self.time_limit:g} s was reached")

    @property
    def remaining_iterations(self) -> float:
        return np.inf if self.max_iter is None else np.ceil(self.max_iter) - self.iterations

    def check_limits(self) -> None:
        if self.remaining_iterations <= 0:
            raise LimitReached(f"the limit of {self.max_iter:g} iterations was reached")
        self.check_time()

    def begin_iteration(self) -> None:
        """Count an iteration, or raise `LimitReached`."""
        self.check_limits()
        self.iterations += 1

    def record_progress(
        self, stage: str, gap: float, point: Callable[[], Point] | None = None
    ) -> None:
        """Record an estimate of the relative gap, and keep the point if it is the best so far."""
        if point is not None and (gap <= self._best_gap or self.best is None):
            self.best, self._best_gap = point, gap if np.isfinite(gap) else np.inf
        self.history.append((self.elapsed, float(gap)))
        if self._show_gap is not None:
            self._show_gap(stage, gap)
