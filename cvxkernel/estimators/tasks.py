"""The problems that one fit solves, and their results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import numpy as np

from cvxkernel._arrays import Array, collapse_constant_array
from cvxkernel.duality.certificate import Certificate, combine_certificates
from cvxkernel.functions.affine_composition import compose_affine
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.kernels.gram import Gram
from cvxkernel.problems.batch import Batch
from cvxkernel.problems.standard import StandardForm
from cvxkernel.problems.svm_formulations import build_weighted_loss_form
from cvxkernel.solvers.batch.solver import BatchSolution
from cvxkernel.solvers.solution import Solution

# A classifier's function has two terms, so the cache is small. It keeps what they have derived.
_scale_cached = lru_cache(compose_affine)


class Task(NamedTuple):
    """One problem: the training rows that it covers, and its form for a given C."""

    rows: Array
    build_form: Callable[[float], StandardForm]


@dataclass(frozen=True, eq=False)
class LossTasks(Sequence[Task]):
    """Tasks of the form C sum(weights * v), which are built on demand or solved as one `Batch`.

    `weights` has one entry for each term of `function`. The other fields are those of `Batch`.
    """

    gram: Gram
    function: ScalarFunction
    weights: Array
    rows: Array
    terms: Array
    offsets: Array
    has_bias: bool

    def __len__(self) -> int:
        return self.offsets.size - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        entries = slice(self.offsets[index], self.offsets[index + 1])
        rows, terms = self.rows[entries], self.terms[entries]
        loss = self.function.select_rows(terms), self.weights[terms], self.has_bias
        return Task(
            rows, partial(build_weighted_loss_form, self.gram.select_submatrix(rows), *loss)
        )

    def build_batch(self, C: float) -> Batch:
        weights = collapse_constant_array(C * self.weights)
        is_reusable = self.weights.size <= 2 and np.ndim(weights) == 0
        function = (_scale_cached if is_reusable else compose_affine)(self.function, weights)
        return Batch(self.gram, function, self.rows, self.terms, self.offsets, self.has_bias)


class TaskResult(NamedTuple):
    """A task's solution, and the divisor that gives the estimator's own normalisation."""

    rows: Array
    solution: Solution
    normalizer: float


def _get_intercepts(solution: Solution, output_count: int) -> Array:
    if output_count > 1 and solution.standard and solution.standard[1].beta.size:
        return solution.standard[1].beta
    return np.full(output_count, solution.bias or 0.0)


@dataclass(frozen=True, eq=False)
class FitResults:
    """The results of all tasks. Task k has the entries `offsets[k]:offsets[k + 1]` of `rows` and c.

    Attributes:
        c: The coefficients, divided by the task's normalizer, as are the `intercepts`.
        p: The multipliers of K c.
        solutions: Those of the tasks that were solved separately, by task index.
        output_count: The tasks that one solution covers: the outputs of a row-wise loss.
    """

    rows: Array
    offsets: Array
    c: Array
    p: Array
    intercepts: Array
    normalizers: Array
    iteration_counts: Array
    solutions: dict[int, Solution]
    build_certificate: Callable[[], Certificate]
    output_count: int = 1

    @classmethod
    def from_tasks(cls, results: list[TaskResult]) -> Self:
        solutions = [result.solution for result in results]
        certificates = [s.certificate for s in solutions if s.certificate is not None]
        count = results[0].solution.c.size // results[0].rows.size
        rows = [result.rows for result in results for _ in range(count)]
        normalizers = np.repeat([result.normalizer for result in results], count)
        return cls(
            np.concatenate(rows),
            np.cumsum([0, *map(len, rows)]),
            np.concatenate([result.solution.c / result.normalizer for result in results]),
            np.concatenate([solution.P for solution in solutions]),
            np.concatenate([_get_intercepts(s, count) for s in solutions]) / normalizers,
            normalizers,
            np.array([solution.iterations or 0 for solution in solutions]),
            dict(enumerate(solutions)),
            partial(combine_certificates, certificates),
            count,
        )

    @classmethod
    def from_batch(cls, batch: Batch, solution: BatchSolution) -> Self:
        return cls(
            batch.rows,
            batch.offsets,
            solution.c,
            solution.point.p,
            solution.point.bias,
            np.ones(batch.problem_count),
            solution.iteration_counts,
            solution.fallbacks,
            solution.build_certificate,
        )

    @property
    def task_count(self) -> int:
        return self.offsets.size - 1

    @property
    def task_indices(self) -> Array:
        """The task of each entry."""
        return np.repeat(np.arange(self.task_count), np.diff(self.offsets))

    def get_entries(self, index: int) -> slice:
        return slice(self.offsets[index], self.offsets[index + 1])

    def compute_dual_coef(self) -> Array:
        """-P for each entry. In a batch that is c itself."""
        dual_coef = self.c.copy()
        for index, solution in self.solutions.items():
            start, stop = self.offsets[self.output_count * np.array([index, index + 1])]
            values = dual_coef[start:stop]
            values[:] = 0.0
            values[solution.support] = solution.support_coefficients / self.normalizers[index]
        return dual_coef

    def stack_by_task(self, values: Array, row_count: int) -> Array:
        """The entries' values in a matrix, with a row for each row and a column for each task."""
        matrix = np.zeros((row_count, self.task_count))
        matrix[self.rows, self.task_indices] = values
        return matrix
