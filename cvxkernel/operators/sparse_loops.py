"""The compiled product of a sparse matrix with its own transpose."""

import numpy as np

from cvxkernel._arrays import Array
from cvxkernel._compiled import compile_loop


@compile_loop
def add_outer_products(
    data: Array, indices: Array, indptr: Array, dense: Array, rows: Array, weights: Array,
    total: Array,
) -> None:  # fmt: skip
    """Add weights[k] g g' to `total`, where g is row `rows[k]` of a CSR matrix and then of `dense`.

    Each pair of different columns is added on one side of the diagonal only.
    """
    offset = total.shape[1] - dense.shape[1]
    for k in range(rows.size):
        start, stop, tail = np.uintp(indptr[rows[k]]), np.uintp(indptr[rows[k] + 1]), dense[rows[k]]
        for i in range(start, stop):
            target, factor = total[np.uintp(indices[i])], weights[k] * data[i]
            for j in range(i, stop):
                target[np.uintp(indices[j])] += factor * data[j]
            for m in range(tail.size):
                target[offset + m] += factor * tail[m]
        for m in range(tail.size):
            for n in range(m, tail.size if tail[m] != 0 else 0):
                total[offset + m, offset + n] += weights[k] * tail[m] * tail[n]
