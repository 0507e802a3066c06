"""The scores of several candidates on each fold. Each candidate starts from the one before."""

import threading
from concurrent.futures import CancelledError, Future
from itertools import product

from cvxkernel._arrays import Array
from cvxkernel._progress import AdvanceProgress, ignore_progress
from cvxkernel._threads import map_in_threads
from cvxkernel.estimators.cross_validation import CrossValidation, WarmStart
from cvxkernel.estimators.folds import Fold

FoldResult = tuple[list[Array], WarmStart]  # each candidate's scores, and the next warm start


def score_fold(
    group: list[CrossValidation], fold: Fold, start: WarmStart, keeps_start: bool
) -> FoldResult:
    """One fold as a single job, for a joblib back end."""
    rows = []
    for validation in group:
        scores, start = validation.score_fold(fold, start, ignore_progress)
        rows.append(scores)
    return rows, start if keeps_start else None


def score_folds_in_threads(
    group: list[CrossValidation],
    folds: list[Fold],
    starts: list[WarmStart],
    keeps_start: bool,
    advance: AdvanceProgress,
) -> list[FoldResult]:
    """`score_fold` for each fold, with a task per candidate so that the threads finish together.

    After an error or Ctrl-C, the other tasks stop at their next C.
    """
    has_failed, starts = threading.Event(), list(starts)
    scores = [[Future[Array]() for _ in group] for _ in folds]

    def advance_or_cancel(increment: float, status: str) -> None:
        if has_failed.is_set():
            raise CancelledError
        advance(increment, status)

    def score_candidate(task: tuple[int, int]) -> None:
        candidate, fold = task
        try:
            if candidate:  # tasks begin in order, so the previous candidate's is running or done
                scores[fold][candidate - 1].result()
            row, start = group[candidate].score_fold(folds[fold], starts[fold], advance_or_cancel)
            starts[fold] = start if keeps_start else None
            scores[fold][candidate].set_result(row)
        except BaseException:
            is_first_error = not has_failed.is_set()
            has_failed.set()
            scores[fold][candidate].cancel()
            if is_first_error:
                raise

    map_in_threads(score_candidate, list(product(range(len(group)), range(len(folds)))))
    return [([x.result() for x in row], start) for row, start in zip(scores, starts, strict=True)]
