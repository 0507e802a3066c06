"""Solving a batch for a sequence of lam, with a certified verdict for each problem."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np

from cvxkernel._arrays import Array
from cvxkernel._threads import map_in_threads, use_serial_blas
from cvxkernel.duality.batch_certificate import (
    BatchCertificate,
    BatchPoint,
    certify_batch,
    is_certifiable,
)
from cvxkernel.duality.certificate import (
    SUMMED_FIELDS,
    Certificate,
    summarize_certificates,
)
from cvxkernel.functions.plq import convert_to_plq
from cvxkernel.functions.scalar import ScalarFunction, select_rows
from cvxkernel.operators.cache_policy import get_active_policy
from cvxkernel.operators.triangle import LowerTriangle
from cvxkernel.problems.batch import Batch
from cvxkernel.problems.standard import Point, StandardForm
from cvxkernel.solvers.solution import Solution

Fallback = Callable[[StandardForm, Point | None], Solution]
# Up to this many rows, computing a whole block costs less than the general solver's
# overhead. A larger block is in float32, and must serve several values of lam.
MAX_FLOAT64_ROWS, _MIN_PATH_LENGTH = 1200, 3
_CHUNK_BLOCK_ENTRIES = 2**18  # the blocks of one compiled call stay in the processor's cache
_CERTIFIED_ENTRIES = 2**14  # and so do the temporaries of one certificate
_MAX_UNCOMPILED_PROBLEMS = 64  # solving so many small problems takes as long as loading numba


@dataclass
class CompilationPolicy:
    """Small problems use compiled code once those of this process would have repaid loading it.

    It counts problems and not seconds, so that a program gives the same results on each run.
    """

    problem_count: int = 0

    def record_problems(self, count: int, is_small: bool) -> None:
        """Count problems that are about to be solved. A large one always repays the loading."""
        self.problem_count += count if is_small else _MAX_UNCOMPILED_PROBLEMS + 1

    @property
    def allows_compilation(self) -> bool:
        return self.problem_count > _MAX_UNCOMPILED_PROBLEMS


COMPILATION_POLICY = CompilationPolicy()


@dataclass(eq=False)
class BatchSolution:
    """The result for one lam. `point.u` is unspecified for the problems in `fallbacks`.

    Attributes:
        certificates: For consecutive ranges of problems.
        fallbacks: The general solver's solutions of the problems that those do not certify.
    """

    point: BatchPoint
    c: Array
    iteration_counts: Array
    certificates: list[BatchCertificate]
    fallbacks: dict[int, Solution] = field(default_factory=dict)

    def build_certificate(self) -> Certificate:
        """The certificate of all the problems together."""
        candidates, sums, first = {}, dict.fromkeys(SUMMED_FIELDS, 0.0), 0
        for part in self.certificates:
            numbers, certified = part.numbers._asdict(), np.flatnonzero(part.ok)
            if certified.size:
                errors = (numbers["error"] + numbers["rounding"])[certified]
                worst = int(certified[np.argmax(errors / numbers["scale"][certified])])
                candidates[first + worst] = part.build_certificate(worst)
            sums = {name: sums[name] + float(numbers[name][certified].sum()) for name in sums}
            first += part.ok.size
        for index, solution in self.fallbacks.items():
            assert solution.certificate is not None
            candidates[index] = solution.certificate
            sums = {name: sums[name] + getattr(solution.certificate, name) for name in sums}
        return summarize_certificates(candidates, first, sums)


def is_batchable(batch: Batch, lam_count: int) -> bool:
    """Whether `solve_batch` applies, and is faster than solving each problem separately."""
    gram, function, max_size = batch.gram, batch.function, int(batch.sizes.max())
    if not (COMPILATION_POLICY.allows_compilation and batch.has_bias) or gram.has_few_features:
        return False
    fits = max_size <= MAX_FLOAT64_ROWS or (
        lam_count >= _MIN_PATH_LENGTH
        and get_active_policy().limit_to_available(8 * max_size**2).can_store(max_size, itemsize=4)
    )
    return fits and is_sparse_plq(function)


def is_sparse_plq(function: ScalarFunction) -> bool:
    """Whether the loss suits pair updates and the batch's certificate."""
    plq = convert_to_plq(function)
    return plq is not None and plq.has_sparse_conjugate and is_certifiable(function)


@np.errstate(all="ignore")
@use_serial_blas()
def solve_batch(
    batch: Batch, lams: Array, tol: float, fallback: Fallback, start: Array | None = None
) -> list[BatchSolution]:
    """The solutions for each lam, each started from the one before, and the first from p = `start`.

    The batch must satisfy `is_batchable`. A problem that is not certified goes to `fallback`.
    """
    from cvxkernel.solvers.batch.blocks import build_term_tables, solve_chunk  # imports numba

    batch, triangle = _store_triangle(batch)
    tables = build_term_tables(batch.function, max(batch.function.row_count, batch.terms.max() + 1))
    p, u = np.zeros((2, lams.size, batch.rows.size))
    bias = np.zeros((lams.size, batch.problem_count))
    if start is not None:
        bounds = (select_rows(end, batch.terms) for end in batch.function.conjugate_domain[:2])
        p[0] = np.clip(np.nan_to_num(start), *bounds)

    # A float64 block pays if it is read from a stored K, or if several values of lam reuse it.
    is_reused = batch.gram.operator.is_dense or lams.size > 1 or batch.problem_count > 1
    has_float64 = is_reused & (batch.sizes <= MAX_FLOAT64_ROWS)

    def solve_range(problems: tuple[int, int]) -> Array:
        chunk, entries = batch.select_problems(*problems), batch.get_entries(*problems)
        points = list(map(BatchPoint, p[:, entries], u[:, entries], bias[:, slice(*problems)]))
        return solve_chunk(chunk, tables, has_float64[problems[0]], triangle, lams, tol, points)

    counts = np.hstack(map_in_threads(solve_range, _split(batch.sizes**2, _CHUNK_BLOCK_ENTRIES)))
    # Without float64 blocks the sums are not compensated, and partial sums can reach sum(|c|).
    growth = np.where(has_float64, 1.0, np.sqrt(batch.sizes))
    entry_errors, solutions = growth * batch.gram.operator.entry_error, []

    def certify_range(lam: float, point: BatchPoint, problems: tuple[int, int]) -> BatchCertificate:
        entries, indices = batch.get_entries(*problems), slice(*problems)
        part = BatchPoint(point.p[entries], point.u[entries], point.bias[indices])
        return certify_batch(
            batch.select_problems(*problems), lam, part, entry_errors[indices], tol
        )

    ranges = _split(batch.sizes, _CERTIFIED_ENTRIES)
    for lam, point, iteration_counts in zip(lams, map(BatchPoint, p, u, bias), counts, strict=True):
        certificates = map_in_threads(partial(certify_range, lam, point), ranges)
        solutions.append(BatchSolution(point, point.p / -lam, iteration_counts, certificates))
        solve_uncertified(batch, lam, solutions[-1], fallback)
    return solutions


def solve_uncertified(
    batch: Batch, lam: float, solution: BatchSolution, fallback: Fallback
) -> None:
    """Replace the point of each problem that is not certified by that of `fallback`."""
    (p, _, bias), c = solution.point, solution.c
    for index in np.flatnonzero(
        ~np.concatenate([part.ok for part in solution.certificates])
    ).tolist():
        entries = batch.get_entries(index, index + 1)
        start = Point(c[entries].copy(), bias[[index]][: batch.has_bias], p[entries].copy())
        is_finite = all(np.isfinite(values).all() for values in start)
        result = fallback(batch.build_form(index, lam), start if is_finite else None)
        c[entries], p[entries], bias[index] = result.c, result.P, result.bias or 0.0
        solution.iteration_counts[index] += result.iterations or 0
        solution.fallbacks[index] = result


def _store_triangle(batch: Batch) -> tuple[Batch, LowerTriangle | None]:
    """K's entries, if they are stored or worth storing, and the batch that indexes them.

    Its rows are in the order of first use, so that a block reads runs of consecutive entries.
    """
    gram, positions = batch.gram, np.arange(batch.rows.size)
    if gram.operator.is_dense:
        return batch, LowerTriangle.from_matrix(gram.operator.to_array())
    policy = get_active_policy().limit_to_available(4 * gram.n**2)
    if batch.problem_count == 1 or not policy.can_store(gram.n, itemsize=4):
        return batch, None
    first_positions = np.full(gram.n, positions.size)
    np.minimum.at(first_positions, batch.rows, positions)
    order = np.argsort(first_positions)
    batch = replace(batch, gram=gram.select_submatrix(order), rows=np.argsort(order)[batch.rows])
    return batch, LowerTriangle.from_operator(batch.gram.operator)


def _split(costs: Array, max_cost: int) -> list[tuple[int, int]]:
    """Consecutive ranges that cost less than twice `max_cost`, or that hold a single item."""
    groups = np.cumsum(costs) // max_cost
    is_boundary = (np.diff(groups) > 0) | (costs[:-1] > max_cost)
    return list(pairwise([0, *(np.flatnonzero(is_boundary) + 1).tolist(), costs.size]))
