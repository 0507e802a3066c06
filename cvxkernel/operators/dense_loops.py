"""Compiled reads of a large matrix in memory. NumPy would first copy each row that it needs."""

from cvxkernel._arrays import Array
from cvxkernel._compiled import compile_loop

_SEGMENT_LENGTH = 1024  # four segments of float64 fit in the first-level cache


@compile_loop
def gather_entries(matrix: Array, rows: Array, columns: Array, out: Array) -> None:
    """The first columns of out = matrix[rows][:, columns]. Unsigned `columns` index faster."""
    for j in range(rows.size):
        source, target = matrix[rows[j]], out[j]
        for i in range(columns.size):
            target[i] = source[columns[i]]


@compile_loop
def add_rows(matrix: Array, rows: Array, weights: Array, total: Array) -> None:
    """total += weights @ matrix[rows], four rows at a time to overlap their loads."""
    unrolled_count = rows.size - rows.size % 4
    for k in range(0, unrolled_count, 4):
        a, b, c, d = matrix[rows[k]], matrix[rows[k + 1]], matrix[rows[k + 2]], matrix[rows[k + 3]]
        wa, wb, wc, wd = weights[k], weights[k + 1], weights[k + 2], weights[k + 3]
        for i in range(total.size):
            total[i] += (wa * a[i] + wb * b[i]) + (wc * c[i] + wd * d[i])
    for k in range(unrolled_count, rows.size):
        a, wa = matrix[rows[k]], weights[k]
        for i in range(total.size):
            total[i] += wa * a[i]


@compile_loop
def add_rows_to_each(matrix: Array, rows: Array, weights: Array, totals: Array) -> None:
    """totals += weights.T @ matrix[rows]. Each segment of four rows is read from memory once."""
    size = totals.shape[1]
    for k in range(0, rows.size - rows.size % 4, 4):
        for start in range(0, size, _SEGMENT_LENGTH):
            stop = min(start + _SEGMENT_LENGTH, size)
            a, b = matrix[rows[k], start:stop], matrix[rows[k + 1], start:stop]
            c, d = matrix[rows[k + 2], start:stop], matrix[rows[k + 3], start:stop]
            for j in range(len(totals)):
                wa, wb, wc = weights[k, j], weights[k + 1, j], weights[k + 2, j]
                wd, total = weights[k + 3, j], totals[j, start:stop]
                for i in range(total.size):
                    total[i] += (wa * a[i] + wb * b[i]) + (wc * c[i] + wd * d[i])
    for k in range(rows.size - rows.size % 4, rows.size):
        for j in range(len(totals)):
            totals[j] += weights[k, j] * matrix[rows[k]]


@compile_loop
def complete_rows(
    cache: Array, rows: Array, computed: Array, columns: Array, cached_rows: Array, out: Array
) -> None:
    """out = K[rows], from K[rows][:, columns] in `computed` and from K[cached_rows] in `cache`."""
    for i in range(rows.size):
        source, target = computed[i], out[i]
        for j in range(columns.size):
            target[columns[j]] = source[j]
    for j in range(cached_rows.size):
        source, column = cache[j], cached_rows[j]
        for i in range(rows.size):
            out[i, column] = source[rows[i]]
