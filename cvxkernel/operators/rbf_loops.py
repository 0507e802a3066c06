"""The compiled tiles of the RBF kernel. NumPy's exp alone would cost several times as much."""

import math
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from cvxkernel._arrays import Array
from cvxkernel._compiled import compile_loop, compile_subroutine

OUTER_BATCH_SIZE = 128  # outer points per BLAS call, and addends per partial sum


def _fit_exp2_polynomial(degree: int) -> list[float]:
    """2^r on [-1/2, 1/2] as 1 + r q(r), by Chebyshev economisation of its Taylor series."""
    series = np.polynomial.Polynomial([math.log(2) ** k / math.factorial(k) for k in range(1, 22)])
    truncated = series.convert(kind=np.polynomial.Chebyshev, domain=[-0.5, 0.5]).truncate(degree)
    return [1.0, *truncated.convert(kind=np.polynomial.Polynomial).coef]


# By bit width: the fraction's bits, an exponent far above the subnormals, and the polynomial.
_FORMATS = {32: (23, -60.0, _fit_exp2_polynomial(6)), 64: (52, -500.0, _fit_exp2_polynomial(11))}


@intrinsic
def compute_exp2(typing_context: Any, x: Any) -> Any:
    """2^x for x <= 0, in arithmetic that vectorises: a polynomial, then the exponent's bits."""
    fraction_bits, min_exponent, coefficients = _FORMATS[x.bitwidth]

    def generate_code(
        context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]
    ) -> ir.Value:
        real, integer = args[0].type, ir.IntType(x.bitwidth)
        power = builder.select(
            builder.fcmp_ordered(">", args[0], real(min_exponent)), args[0], real(min_exponent)
        )
        rounder = real(1.5 * 2.0**fraction_bits)
        shifted = builder.fadd(power, rounder)  # its low bits now hold the nearest integer
        remainder = builder.fsub(power, builder.fsub(shifted, rounder))

        def multiply_add(a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
            return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

        # Even and odd powers make two truncated chains, which the processor runs in parallel.
        square = builder.fmul(remainder, remainder)
        even, odd = (
            reduce(
                lambda total, k: multiply_add(total, square, k),
                map(real, coefficients[start::2][::-1]),
            )
            for start in (0, 1)
        )
        value = multiply_add(odd, remainder, even)
        exponent = builder.shl(builder.bitcast(shifted, integer), integer(fraction_bits))
        return builder.bitcast(builder.add(builder.bitcast(value, integer), exponent), real)

    return x(x), generate_code


@intrinsic
def add_reassociable(typing_context: Any, total: Any, addend: Any) -> Any:
    """An addition that may be reordered, so that a sum of them vectorises."""

    def generate_code(
        context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]
    ) -> ir.Value:
        return builder.fadd(*args, flags=["fast"])

    return total(total, total), generate_code


@compile_loop
def evaluate_tiles(
    block: Array, sums: Array, weights: Array, transposed: Array,
    workspace: Array, tile: Array, products: Array, spans: Array, uses_minimum: bool,
    inner: Array, inner_biases: Array, inner_indices: Array, inner_indptr: Array, inner_rows: Array,
    outer: Array, outer_biases: Array, outer_indices: Array, outer_indptr: Array, outer_rows: Array,
) -> None:  # fmt: skip
    """With T[j, i] = k(outer[outer_rows[j]], inner[inner_rows[i]]): block = T or sums += T'weights.

    If `outer_indptr` is not empty, each set of points is the data of a CSR matrix, as one row.
    Otherwise `outer` holds only the points `outer_rows`. Inner points are copied to `tile`, and
    the innermost loops run over them. With `transposed`, also transposed[0] += T transposed[1].

    Sparse points have sorted indices. Their features beyond the rows of `tile` go into an inverted
    index instead, for which `spans` is a buffer of zeros. `uses_minimum` replaces their products.
    """
    is_sparse, is_symmetric = outer_indptr.size > 0, transposed.size > 0
    output_count, (dimension, tile_size) = sums.shape[1], tile.shape
    # The rows of `workspace` between these hold the partial sums of each output.
    biases, scratch, inner_weights = workspace[0], workspace[1], workspace[-1]
    positions, entries = np.empty(0, np.uint32), np.empty(0, tile.dtype)
    dense_points = tile.reshape(tile_size, dimension)  # BLAS transposes them faster than a loop
    for start in range(0, inner_rows.size, tile_size):
        row_count = min(tile_size, inner_rows.size - start)
        if is_sparse:
            positions, entries = _index_tile(
                tile, spans, inner[0], inner_indices, inner_indptr,
                inner_rows[start : start + row_count],
            )  # fmt: skip
        for i in range(row_count):
            row = inner_rows[start + i]
            biases[i] = inner_biases[row]
            inner_weights[i] = transposed[1, start + i] if is_symmetric else 0
            for k in range(0 if is_sparse else dimension):
                dense_points[i, k] = inner[row, k]
        for j in range(outer_rows.size):
            batch_index = j % OUTER_BATCH_SIZE
            dots, bias = products[0 if is_sparse else batch_index], outer_biases[outer_rows[j]]
            if is_sparse:
                first, stop = outer_indptr[outer_rows[j]], outer_indptr[outer_rows[j] + 1]
                split = first
                while split < stop and outer_indices[split] < dimension:
                    split += 1
                _combine_tile_rows(dots, tile, outer[0], outer_indices, first, split, uses_minimum)
                for k in range(split, stop):
                    feature, a = np.uintp(outer_indices[k]), outer[0, k]
                    for m in range(spans[feature, 0], spans[feature, 1]):
                        dots[positions[m]] += min(a, entries[m]) if uses_minimum else a * entries[m]
            elif batch_index == 0:
                size = min(OUTER_BATCH_SIZE, outer_rows.size - j)
                np.dot(outer[j : j + size], dense_points.T, products[:size])
            if is_symmetric:
                weight, total, transposed_sum = weights[j, 0], workspace[2], dots[0] - dots[0]
                for i in range(row_count):
                    value = compute_exp2(dots[i] + biases[i] + bias)
                    total[i] += weight * value
                    transposed_sum = add_reassociable(transposed_sum, inner_weights[i] * value)
                transposed[0, j] += transposed_sum
            elif output_count == 1:
                weight, total = weights[j, 0], workspace[2]
                for i in range(row_count):
                    total[i] += weight * compute_exp2(dots[i] + biases[i] + bias)
            else:
                values = scratch if output_count else block[j][start:]
                for i in range(row_count):
                    values[i] = compute_exp2(dots[i] + biases[i] + bias)
                for k in range(output_count):
                    weight, total = weights[j, k], workspace[2 + k]
                    for i in range(row_count if weight != 0 else 0):
                        total[i] += weight * values[i]
            if (
                batch_index == OUTER_BATCH_SIZE - 1 or j == outer_rows.size - 1
            ):  # truncated sums lose few digits
                for k in range(output_count):
                    total = workspace[2 + k]
                    for i in range(row_count):
                        sums[start + i, k] += total[i]
                        total[i] = 0
        if is_sparse and start + tile_size < inner_rows.size:
            for row in inner_rows[start : start + row_count]:
                for k in range(inner_indptr[row], inner_indptr[row + 1]):
                    spans[inner_indices[k], 0] = spans[inner_indices[k], 1] = 0


@compile_subroutine
def _index_tile(
    tile: Array, spans: Array, data: Array, indices: Array, indptr: Array, rows: Array
) -> tuple[Array, Array]:
    """Fill `tile` with the frequent features of `rows`, and index the others by a counting sort.

    Feature k is then nonzero at `positions[range(*spans[k])]` of `rows`, with those `entries`.
    """
    for k in range(tile.shape[0]):
        for i in range(tile.shape[1]):
            tile[k, i] = 0
    entry_count = 0
    for i, row in enumerate(rows):
        for k in range(indptr[row], indptr[row + 1]):
            if indices[k] < tile.shape[0]:
                tile[indices[k], i] = data[k]
            else:
                spans[indices[k], 0] += 1
                entry_count += 1
    positions, entries = np.empty(entry_count, np.uint32), np.empty(entry_count, data.dtype)
    end = 0
    for i, row in enumerate(rows):
        for k in range(indptr[row], indptr[row + 1]):
            feature = indices[k]
            if feature >= tile.shape[0]:
                if spans[feature, 1] == 0:  # its first entry: its span fills from the end
                    end += spans[feature, 0]
                    spans[feature, 0] = spans[feature, 1] = end
                spans[feature, 0] -= 1
                positions[spans[feature, 0]], entries[spans[feature, 0]] = i, data[k]
    return positions, entries


@compile_subroutine
def _combine_tile_rows(
    dots: Array, tile: Array, data: Array, indices: Array, start: int, stop: int, uses_minimum: bool
) -> None:
    """dots = the sum of data[k] tile[indices[k]], four at a time to save loads and stores."""
    for i in range(dots.size):
        dots[i] = 0
    for k in range(start, stop - 3, 4):
        a, b, c, d = (
            tile[indices[k]],
            tile[indices[k + 1]],
            tile[indices[k + 2]],
            tile[indices[k + 3]],
        )
        wa, wb, wc, wd = data[k], data[k + 1], data[k + 2], data[k + 3]
        if uses_minimum:
            for i in range(dots.size):
                dots[i] += min(wa, a[i]) + min(wb, b[i]) + min(wc, c[i]) + min(wd, d[i])
        else:
            for i in range(dots.size):
                dots[i] += wa * a[i] + wb * b[i] + wc * c[i] + wd * d[i]
    for k in range(stop - (stop - start) % 4, stop):
        a, wa = tile[indices[k]], data[k]
        for i in range(dots.size):
            dots[i] += min(wa, a[i]) if uses_minimum else wa * a[i]
