"""Compiled reads of the problems' blocks of K, which are stored one after the other."""

import numpy as np

from cvxkernel._arrays import Array
from cvxkernel._compiled import compile_loop

_MIRRORED_ROWS = 16  # their cache lines stay loaded while a column is read


@compile_loop
def gather_blocks(values: Array, starts: Array, rows: Array, offsets: Array, blocks: Array) -> None:
    """Store K[r][:, r] for each problem's rows r, from a `LowerTriangle` with unsigned indices."""
    position = 0
    for problem in range(offsets.size - 1):
        indices = rows[offsets[problem] : offsets[problem + 1]]
        size, is_increasing = indices.size, True
        block, position = (
            blocks[position : position + size**2].reshape(size, size),
            position + size**2,
        )
        for j in range(size):
            row, target = indices[j], block[j]
            is_increasing &= j == 0 or indices[j - 1] < row
            if is_increasing:
                source = values[starts[row] :]
                for i in range(j + 1):
                    target[i] = source[indices[i]]
            else:
                for i in range(j + 1):
                    target[i] = values[starts[max(row, indices[i])] + min(row, indices[i])]
        for first in range(0, size, _MIRRORED_ROWS):
            stop = np.uintp(min(first + _MIRRORED_ROWS, size))
            for i in range(stop):
                for j in range(np.uintp(max(first, i + 1)), stop):
                    block[i, j] = block[j, i]


@compile_loop
def multiply_blocks(blocks: Array, starts: Array, offsets: Array, c: Array, u: Array) -> None:
    """u = K c for each problem, whose block begins at `starts[problem]`.

    The sums are compensated, so their error does not depend on the order of the rows.
    """
    compensation = np.zeros(u.size)
    for problem in range(offsets.size - 1):
        start, stop = offsets[problem], offsets[problem + 1]
        totals, errors = u[start:stop], compensation[start:stop]
        for i in range(totals.size):
            totals[i] = 0.0
        for j in range(totals.size):
            weight, entries = c[start + j], blocks[starts[problem] + j * totals.size :]
            for i in range(totals.size if weight != 0 else 0):
                addend = weight * entries[i] - errors[i]
                total = totals[i] + addend
                errors[i], totals[i] = (total - totals[i]) - addend, total
