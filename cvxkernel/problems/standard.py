"""The standard form, to which kernel models reduce."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cvxkernel._arrays import Array, Matrix, make_consecutive_slices
from cvxkernel.functions.affine_composition import SeparableSum
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.kernels.gram import Gram


class Point(NamedTuple):
    """The kernel's coefficients, the unpenalised variables, and one multiplier for each row."""

    c: Array
    beta: Array
    p: Array


class Block(NamedTuple):
    """A term of the standard form. `is_constraint` says that it holds a user's constraint."""

    name: str
    function: ScalarFunction
    size: int
    is_constraint: bool = False


@dataclass(frozen=True, eq=False)
class StandardForm:
    """min sum_i v_i(z_i) + q'beta + lam/2 c'Kc + constant, with z = A K c + Z beta.

    A is sparse, or None for the identity. `sense` is -1 if the user maximises the negative.
    """

    gram: Gram
    lam: float
    blocks: list[Block]
    A: Matrix | None
    Z: Array
    q: Array
    constant: float = 0.0
    sense: float = 1.0
    beta_name: str = "the bias"

    @cached_property
    def function(self) -> ScalarFunction:
        return SeparableSum.from_parts(
            [b.function for b in self.blocks], [b.size for b in self.blocks]
        )

    @cached_property
    def rows(self) -> list[slice]:
        """The rows of each block."""
        return make_consecutive_slices(block.size for block in self.blocks)

    @property
    def size(self) -> int:
        return len(self.Z)

    @property
    def origin(self) -> Point:
        return Point(np.zeros(self.gram.n), np.zeros(self.q.size), np.zeros(self.size))

    @cached_property
    def bias_columns(self) -> Array:
        """The unpenalised variables that are added to every row as they are."""
        return np.flatnonzero((self.Z == 1).all(axis=0))

    @property
    def has_bias_only(self) -> bool:
        return self.q.size == 1 == self.bias_columns.size

    def apply_row_map(self, Kc: Array) -> Array:
        """A K c."""
        return Kc if self.A is None else self.A @ Kc

    def apply_row_map_transpose(self, p: Array) -> Array:
        """P = A'p."""
        return p if self.A is None else self.A.T @ p

    def compute_rows(self, Kc: Array, beta: Array) -> Array:
        """z."""
        return self.apply_row_map(Kc) + self.Z @ beta

    def estimate_multipliers(self, c: Array, z: Array) -> Array:
        """A guess at p from the primal alone: -lam c where the rows are K's, else a subgradient."""
        if self.A is None:
            return -self.lam * c
        slopes = self.function.compute_subdifferential(self.function.project_onto_domain(z))
        return np.clip(0.0, slopes.left, slopes.right)

    def describe_row(self, row: int) -> str:
        """A row in the user's terms."""
        block, rows = next(
            pair for pair in zip(self.blocks, self.rows, strict=True) if row < pair[1].stop
        )
        return f"row {row - rows.start}" + (f" of {block.name}" if len(self.blocks) > 1 else "")
