"""The compiled loops of the working-set method, which read every loss as a table of pieces.

The subdifferential of row i's conjugate is a monotone polyline z(p). `table[i, piece]` holds the p
at the piece's two ends, one point (p, z) on it, and its curvature dz/dp, which is INFINITY on a
piece outside the domain. Row i is optimal when its z lies on that polyline at its p.

A row's KKT violation in a direction is the derivative of the dual as its p moves that way. It is
positive if the move is an improvement. A row is free if its p is strictly inside a piece, so that
its two violations are opposite.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from cvxkernel._arrays import Array
from cvxkernel._compiled import compile_loop, compile_subroutine

INFINITY = 1e30  # finite in float32, so that products with 0 are not NaN
LOWER, UPPER, P, Z, CURVATURE = range(5)  # the last axis of the table
MAX_WORKING_SET_SIZE = _INDEX_MASK = 0x3FFF  # an index must fit in the low bits of a sort key
MAX_DIRECTION_SIZE = 24  # a conjugate direction with more rows soon meets a bound
_MAX_SQUARED_COSINE = 0.999  # conjugating directions closer to parallel would cancel in float32
_CONVERGENCE_CHECK_PERIOD = 16  # the exact check is a scalar pass, slower than a whole step


@intrinsic
def _make_sort_key(typing_context: Any, value: Any, index: Any) -> Any:
    """An int32 that sorts as a nonnegative float32 does, with the index in its low bits.

    The maximum of the keys gives the argmax of the values, in a loop that LLVM vectorises.
    """

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        int32 = ir.IntType(32)
        bits = builder.and_(builder.bitcast(args[0], int32), int32(~_INDEX_MASK))
        return builder.or_(bits, builder.trunc(args[1], int32))

    return types.int32(types.float32, types.int64), generate_code


@compile_subroutine
def find_piece(table: Array, row: int, p: float, side: float) -> tuple[float, float, float, float]:
    """The piece above p (side 1) or below it (side -1): its z at p, its curvature, and its ends."""
    k, last = 0, table.shape[1] - 1
    while k < last and (table[row, k, UPPER] < p or (table[row, k, UPPER] == p and side > 0)):
        k += 1
    curvature = table[row, k, CURVATURE]
    if curvature >= INFINITY:
        return side * INFINITY, 0.0, p, p
    z = table[row, k, Z] + curvature * (p - table[row, k, P])
    return z, curvature, table[row, k, LOWER], table[row, k, UPPER]


@compile_loop
def compute_kkt_violations(
    table: Array, rows: Array, p: Array, u: Array, columns: Array, beta: Array,
    max_curvature: float, violations: Array,
) -> tuple[float, float, int, int]:  # fmt: skip
    """Set `violations[:, k]` to the upward and downward violation and the curvature of `rows[k]`.

    The rows are z = u + columns @ beta. Returns the duality gap, the largest distance of a z from
    its loss's domain, the number of free rows, and the number of those within `max_curvature`.
    A row's term of the gap is the area between its polyline and the level z, from p to where they
    meet. The gap is inf if some p or z is NaN or beyond INFINITY.
    """
    gap = infeasibility = 0.0
    free_count = flat_count = 0
    for k in range(rows.size):
        z, start = u[rows[k]], p[rows[k]]
        for j in range(beta.size):
            z += columns[rows[k], j] * beta[j]
        if not (abs(start) < INFINITY and abs(z) < INFINITY):
            gap = np.inf
        for direction in range(2):
            side, position = -1.0 if direction else 1.0, start
            for _ in range(table.shape[1]):
                piece_z, curvature, lower, upper = find_piece(table, rows[k], position, side)
                violation, end = side * (z - piece_z), lower if direction else upper
                if position == start:
                    violations[direction, k], violations[2, k] = violation, curvature
                length = side * (end - position)
                if violation <= 0 or violation <= curvature * length:  # they meet in this piece
                    gap += 0.5 * violation * violation / curvature if violation > 0 else 0.0
                    break
                if length >= 0.5 * INFINITY:  # they never meet: z is outside the domain
                    gap += violation * abs(position)
                    infeasibility = max(infeasibility, violation)
                    break
                gap, position = gap + length * (violation - 0.5 * curvature * length), end
        is_free = violations[0, k] == -violations[1, k]
        free_count += is_free
        flat_count += is_free & (violations[2, k] <= max_curvature)
    return gap, infeasibility, free_count, flat_count


@compile_subroutine
def _add_component(
    support: Array, direction: Array, size: int, slot: int, sign: float, lower: float, upper: float
) -> int:
    """Add `sign` to the direction's component for `slot`, and return the direction's new size."""
    for k in range(size):
        if support[k] == slot:
            direction[0, k] += sign
            return size
    support[size], direction[0, size] = slot, sign
    direction[1, size], direction[2, size] = lower, upper
    return size + 1


@compile_subroutine
def _take_step(
    p: Array, support: Array, direction: Array, size: int, length: float
) -> tuple[float, int]:
    """Move p by `length`, or to the first bound. Returns the length and the blocking slot or -1."""
    blocking = -1
    for k in range(size):
        slack = direction[2 if direction[0, k] > 0 else 1, k] - p[support[k]]
        if abs(slack) < length * abs(direction[0, k]):
            length, blocking = slack / direction[0, k], k
    for k in range(size):
        component, lower, upper = direction[0, k], direction[1, k], direction[2, k]
        moved = min(max(p[support[k]] + length * component, lower), upper)
        p[support[k]] = (upper if component > 0 else lower) if k == blocking else moved
    return length, support[blocking] if blocking >= 0 else -1


@compile_loop
def run_pair_updates(
    Q: Array, table: Array, rows: Array, p: Array, z: Array, lam: float, tolerance: float,
    max_steps: int, work: Array, support: Array, direction: Array,
) -> tuple[int, float, float]:  # fmt: skip
    """Conjugate SMO on one block, in place on p, until no pair's violation exceeds `tolerance`.

    A step raises the p with the largest gradient and lowers the one that gives the largest
    second-order gain, in a direction made Q-conjugate to the previous one.

    `work` (5 rows, zeroed) receives the change of z in row 0. `support` and `direction` are
    scratch space for the sparse direction: its slots, and their components and bounds.
    Returns the step count, the largest upward gradient and the smallest downward one.
    """
    size, f32 = rows.size, np.float32
    # The dual's gradient is up + dz for raising a p, and down + dz for lowering it.
    dz, up, down, diagonal, Q_direction = work[0], work[1], work[2], work[3], work[4]
    min_curvature, key_offset, conjugation, z_step = f32(1e-30), f32(0), f32(0), f32(0)
    i: Any = 0
    j: Any = 0
    step_count = direction_size = blocking = 0
    stale_count, direction_curvature, max_up, min_down = size, 1.0, 0.0, 0.0
    while size > 0 and step_count <= max_steps:  # each pass returns or increments step_count
        # Look up the pieces of all slots at first, and then of those that may have changed piece.
        for index in range(stale_count):
            k = index if step_count == 0 else (i, j, blocking)[index]
            up[k] = z[k] - find_piece(table, rows[k], p[k], 1.0)[0]
            piece_z, curvature, _, _ = find_piece(table, rows[k], p[k], -1.0)
            down[k], diagonal[k] = z[k] - piece_z, Q[k, k] + lam * curvature
            min_curvature = max(min_curvature, f32(1e-7) * Q[k, k])  # float32's rounding of Q

        # In one pass, apply the previous step to the gradient and select i.
        Q_i, Q_j, best_key = Q[i], Q[j], np.int32(0)
        for k in range(size):
            Q_direction[k] = Q_i[k] - Q_j[k] + conjugation * Q_direction[k]
            dz[k] -= z_step * Q_direction[k]
            best_key = max(best_key, _make_sort_key(up[k] + dz[k] - key_offset, k))
        i = best_key & _INDEX_MASK
        gradient_i, Q_i = up[i] + dz[i], Q[i]
        _, curvature_i, lower_i, upper_i = find_piece(table, rows[i], p[i], 1.0)

        # Select j by the second-order gain of the pair.
        diagonal_i, best_key = f32(Q_i[i] + lam * curvature_i), np.int32(0)
        for k in range(size):
            slope = gradient_i - down[k] - dz[k]
            second_derivative = max(diagonal_i + diagonal[k] - f32(2) * Q_i[k], min_curvature)
            best_key = max(best_key, _make_sort_key(slope * abs(slope) / second_derivative, k))
        j = best_key & _INDEX_MASK
        violation = gradient_i - down[j] - dz[j]

        has_no_pair = gradient_i <= key_offset or violation <= 0 or i == j
        is_check_due = violation <= tolerance and step_count % _CONVERGENCE_CHECK_PERIOD == 0
        if has_no_pair or is_check_due or step_count >= max_steps:
            max_up, min_down = -INFINITY, INFINITY
            for k in range(size):
                max_up, min_down = max(max_up, up[k] + dz[k]), min(min_down, down[k] + dz[k])
            is_finished = max_up - min_down <= tolerance or step_count >= max_steps
            if is_finished or (has_no_pair and key_offset == f32(min_down)):
                break
            if has_no_pair:  # every sort key was negative: select again with a lower offset
                key_offset, conjugation, z_step = f32(min_down), f32(0), f32(0)
                step_count, stale_count, direction_size = step_count + 1, 0, 0
                continue
        # Sort keys have 9 significant bits, so their origin is kept near the largest gradient.
        step_count, key_offset = step_count + 1, gradient_i - f32(4) * violation

        # The new direction is e_i - e_j + conjugation * (the previous direction).
        _, curvature_j, lower_j, upper_j = find_piece(table, rows[j], p[j], -1.0)
        pair_curvature = max(diagonal_i + diagonal[j] - 2.0 * Q_i[j], 1.0 * min_curvature)
        inner = 1.0 * (Q_direction[i] - Q_direction[j])
        is_linear = curvature_i == 0 and curvature_j == 0
        is_parallel = inner * inner > _MAX_SQUARED_COSINE * pair_curvature * direction_curvature
        if direction_size == 0 or not is_linear or is_parallel:
            direction_size, inner = 0, 0.0
        conjugation = f32(-inner / direction_curvature)
        direction_curvature = pair_curvature - inner * inner / direction_curvature
        for k in range(direction_size):
            direction[0, k] *= conjugation
        direction_size = _add_component(
            support, direction, direction_size, i, 1.0, lower_i, upper_i
        )
        direction_size = _add_component(
            support, direction, direction_size, j, -1.0, lower_j, upper_j
        )

        length = lam * violation / direction_curvature
        length, blocking = _take_step(p, support, direction, direction_size, length)
        z_step, stale_count = f32(length / lam), 3 if blocking >= 0 else 2
        if blocking >= 0 or direction_size >= MAX_DIRECTION_SIZE or not is_linear:
            direction_size = 0
    return step_count, max_up, min_down
