"""The user's penalised variables, and their layout in the standard form's one vector c."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike

from cvxkernel._arrays import (
    Array,
    convert_to_shape,
    convert_to_vector,
    flatten_column_major,
    make_consecutive_slices,
)
from cvxkernel.errors import InputError
from cvxkernel.kernels.gram import Gram
from cvxkernel.kernels.stacked import GramBlock, stack_grams
from cvxkernel.operators.factors import Factor
from cvxkernel.operators.features import FeatureOperator

ByKernel = Array | dict[cp.Variable, Array]  # an array, or with several kernels one per variable


@dataclass(frozen=True, eq=False)
class PenalisedVariable:
    """A variable c with the penalty lam/2 trace(c'Kc).

    With `is_linear` it is w = X'c instead, with the penalty lam/2 |w|^2, and K = XX'.
    """

    variable: cp.Variable
    gram: Gram
    lam: float
    is_linear: bool = False

    @property
    def output_count(self) -> int:
        return 1 if self.is_linear else self.variable.size // self.gram.n

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of c."""
        return (self.gram.n,) if self.output_count == 1 else self.variable.shape


@dataclass(frozen=True, eq=False)
class CoefficientLayout:
    """One K and one lam for all `parts`.

    With s = lam / part.lam, K is block diagonal with blocks s (I x part.gram), and the form's c
    holds vec(part's c) / s in `spans`. So K c is the concatenation of the user's products.
    """

    parts: Sequence[PenalisedVariable]

    @property
    def lam(self) -> float:
        return self.parts[0].lam

    @cached_property
    def gram(self) -> Gram:
        return stack_grams(
            [GramBlock(x.gram, x.output_count, self.lam / x.lam) for x in self.parts]
        )

    @cached_property
    def spans(self) -> list[slice]:
        return make_consecutive_slices(x.output_count * x.gram.n for x in self.parts)

    @cached_property
    def scales(self) -> Array:
        """s for each entry of c."""
        sizes = [span.stop - span.start for span in self.spans]
        return np.repeat([self.lam / x.lam for x in self.parts], sizes)

    @cached_property
    def reported_parts(self) -> list[tuple[PenalisedVariable, slice]]:
        """The parts that `Solution.c` and `Solution.P` cover: the user's kernels, if any."""
        pairs = list(zip(self.parts, self.spans, strict=True))
        return [pair for pair in pairs if not pair[0].is_linear] or pairs[:1]

    def split_by_kernel(self, vector: Array | cp.Expression) -> ByKernel:
        """A vector with one entry per row of K, in the shapes of the user's coefficients."""
        if len(self.parts) == 1 == self.parts[0].output_count:
            return vector
        arrays = {
            part.variable: vector[span].reshape(part.shape, order="F")
            for part, span in self.reported_parts
        }
        return arrays if len(arrays) > 1 else next(iter(arrays.values()))

    def join_kernels(self, value: ArrayLike | Mapping[cp.Variable, ArrayLike], name: str) -> Array:
        """The inverse of `split_by_kernel`, with NaN for the parts that are not reported."""
        if len(self.parts) == 1 == self.parts[0].output_count and not isinstance(value, Mapping):
            return convert_to_vector(value, name, self.gram.n)
        variables = [part.variable for part, _ in self.reported_parts]
        arrays = value if isinstance(value, Mapping) else {variables[0]: value}
        if set(arrays) != set(variables):
            names = ", ".join(x.name() for x in variables)
            raise InputError(f"{name} must be a dict with an array for each of {names}.")
        vector = np.full(self.gram.n, np.nan)
        for part, span in self.reported_parts:
            array = convert_to_shape(arrays[part.variable], name, part.shape)
            vector[span] = flatten_column_major(array)
        return vector

    def recover_variables(self, c: Array) -> dict[cp.Variable, Array]:
        """The flat values of the user's variables."""
        c, values = self.scales * c, {}
        for part, span in zip(self.parts, self.spans, strict=True):
            values[part.variable] = (
                FeatureOperator(part.gram.X).project_coefficients(c[span])
                if part.is_linear
                else c[span]
            )
        return values

    def extract_coefficients(self, values: Mapping[cp.Variable, Array | None]) -> Array:
        """The form's c, with NaN for the variables that have no value."""
        c = np.full(self.gram.n, np.nan)
        for part, span in zip(self.parts, self.spans, strict=True):
            if (value := values.get(part.variable)) is not None:
                value = flatten_column_major(value)
                c[span] = (
                    Factor(part.gram.X).compute_coefficients(value) if part.is_linear else value
                )
        return c / self.scales
