"""A batch: independent problems on subsets of the rows of one kernel matrix."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from cvxkernel._arrays import Array
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.kernels.gram import Gram
from cvxkernel.problems.standard import Block, StandardForm


@dataclass(frozen=True, eq=False)
class Batch:
    """Each problem is min sum_e v_e(z_e) + lam/2 c'Kc, with z = K c + b; b = 0 unless `has_bias`.

    Problem k has the entries e in range(offsets[k], offsets[k + 1]). Entry e is row `rows[e]` of
    `gram`, and v_e is row `terms[e]` of `function`, so problems can share their terms.
    """

    gram: Gram
    function: ScalarFunction
    rows: Array
    terms: Array
    offsets: Array
    has_bias: bool = True

    @property
    def problem_count(self) -> int:
        return self.offsets.size - 1

    @cached_property
    def sizes(self) -> Array:
        return np.diff(self.offsets)

    def get_entries(self, start: int, stop: int) -> slice:
        """The entries of the problems in range(start, stop)."""
        return slice(self.offsets[start], self.offsets[stop])

    def select_problems(self, start: int, stop: int) -> Self:
        entries = self.get_entries(start, stop)
        offsets = self.offsets[start : stop + 1] - entries.start
        return replace(self, rows=self.rows[entries], terms=self.terms[entries], offsets=offsets)

    def sum_by_problem(self, values: Array) -> Array:
        """The sum of the entries' `values` in each problem."""
        return np.add.reduceat(values, self.offsets[:-1])

    def repeat_by_entry(self, values: Array) -> Array:
        """Each problem's value, for each of its entries."""
        return np.repeat(values, self.sizes)

    def build_form(self, index: int, lam: float) -> StandardForm:
        """Problem `index` alone."""
        entries = self.get_entries(index, index + 1)
        gram = self.gram.select_submatrix(self.rows[entries])
        block = Block("the loss", self.function.select_rows(self.terms[entries]), gram.n)
        Z = np.ones((gram.n, int(self.has_bias)))
        return StandardForm(gram, lam, [block], None, Z, np.zeros(Z.shape[1]))
