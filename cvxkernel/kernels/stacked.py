"""The block-diagonal Gram matrix of a model with several outputs or several kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cvxkernel._arrays import Array, make_consecutive_slices, to_dense
from cvxkernel.kernels.gram import Gram
from cvxkernel.kernels.source import GramSource
from cvxkernel.operators.composite import BlockDiagonalOperator, DiagonalBlock
from cvxkernel.operators.factors import Factor


class GramBlock(NamedTuple):
    """scale * (I x K), with one copy of K = `gram` for each of `output_count` outputs."""

    gram: Gram
    output_count: int = 1
    scale: float = 1.0


class StackedGram(Gram):
    """The `blocks` along a diagonal. It has no points or kernel of its own."""

    blocks: Sequence[GramBlock]
    operator: BlockDiagonalOperator

    def __init__(self, blocks: Sequence[GramBlock]) -> None:
        grams = [block.gram for block in blocks]
        source = GramSource(
            BlockDiagonalOperator([DiagonalBlock(b.gram.operator, *b[1:]) for b in blocks]),
            list(dict.fromkeys(note for gram in grams for note in gram.notes)),
            all(gram.is_small for gram in grams),
        )
        super().__init__(None, None, _known_source=source)
        object.__setattr__(self, "blocks", blocks)

    @property
    def is_strictly_positive_definite(self) -> bool:
        return all(block.gram.is_strictly_positive_definite for block in self.blocks)

    @cached_property
    def factor(self) -> Factor:
        F = self.operator.stack_factors([block.gram.factor.F for block in self.blocks])
        return _StackedFactor(F if self.features is not None else to_dense(F), None, self.blocks)

    @cached_property
    def row_labels(self) -> Array:
        copies = [b.gram.row_labels for b in self.blocks for _ in range(b.output_count)]
        starts = np.cumsum([0] + [labels.max() + 1 for labels in copies[:-1]])
        return np.concatenate([x + start for x, start in zip(copies, starts, strict=True)])

    def select_submatrix(self, rows: Array) -> Gram:
        source = GramSource(self.operator.select_submatrix(rows), self.notes, self.is_small)
        return Gram(None, None, _known_source=source)


@dataclass(frozen=True, eq=False)
class _StackedFactor(Factor):
    blocks: Sequence[GramBlock] = ()

    def compute_coefficients(self, w: Array) -> Array:
        widths = (b.output_count * b.gram.factor.F.shape[1] for b in self.blocks)
        parts = []
        for block, span in zip(self.blocks, make_consecutive_slices(widths), strict=True):
            own = w[span].reshape(-1, block.output_count, order="F") / block.scale**0.5
            parts.append(block.gram.factor.compute_coefficients(own).ravel(order="F"))
        return np.concatenate(parts)


def stack_grams(blocks: Sequence[GramBlock]) -> Gram:
    """The block-diagonal matrix; a single unscaled K is returned as it is."""
    is_single = len(blocks) == 1 and blocks[0][1:] == (1, 1.0)
    return blocks[0].gram if is_single else StackedGram(blocks)
