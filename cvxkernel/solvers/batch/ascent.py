"""The working-set method on stored blocks of K, for many problems in one compiled call.

A problem's block is Q in float32, and also K in float64 unless that array is empty. Its u is
-K p / lam. The loops only propose points, which `batch_certificate` then judges.
"""

import numpy as np

from cvxkernel._arrays import Array
from cvxkernel._compiled import compile_loop, compile_subroutine
from cvxkernel.operators.dense_loops import add_rows, gather_entries
from cvxkernel.solvers.batch.multipliers import (
    integrate_slopes,
    restore_feasibility,
    take_newton_step,
)
from cvxkernel.solvers.smo.pair_updates import (
    INFINITY,
    MAX_DIRECTION_SIZE,
    compute_kkt_violations,
    run_pair_updates,
)
from cvxkernel.solvers.smo.selection import BIN_COUNT, select_working_set

# A working set has 5 sqrt(rows) slots, and at least 1.25 per free row and 64 more. One of over 0.6
# of the rows is not worth its copy of Q, and neither is any in a problem of up to 128 rows.
_SLOTS_PER_SQRT_ROW, _SLOTS_PER_FREE_ROW, _EXTRA_SLOTS = 5.0, 1.25, 64
_MAX_WORKING_SET_FRACTION, _MAX_WHOLE_SIZE = 0.6, 128
# Pair updates stop at a fraction of the largest violation, which is lower if no row is left out.
_MIN_WHOLE_TOLERANCE, _MIN_BLOCK_TOLERANCE, _MAX_BLOCK_TOLERANCE = 0.003, 0.1, 0.7
_MAX_STEPS_PER_SLOT = 10  # after that many pair updates, a new working set gains more
_STEP_OVERHEAD = 300.0  # the scalar part of a pair update costs as much as this many slots
# Beyond these limits a problem is ill-conditioned, and the general solver is faster.
_MAX_ITERATIONS, _MAX_STEPS_PER_ROW = 200, 100
_NEWTON_GAP = 0.02  # above this relative gap, the free rows change too fast for a Newton step
# A converged point gets a few Newton steps, which usually give the optimum to this gap.
_MAX_POLISH_COUNT, _ROUNDING_GAP = 3, 1e-13
_FLOAT64_RIDGE, _FLOAT32_RIDGE = 1e-11, 3e-6  # relative; they cover the rounding of the block
_BIAS_TOLERANCE = 0.1  # of the largest violation; a smaller error in the bias barely raises the gap


@compile_subroutine
def _update_products(K: Array, Q: Array, lam: float, p: Array, previous_p: Array, u: Array) -> None:
    """Add the effect of p - previous_p to u, and set previous_p = p."""
    rows, weights, count = np.empty(p.size, np.intp), np.empty(p.size), 0
    for k in range(p.size):
        rows[count], weights[count] = k, (previous_p[k] - p[k]) / lam
        count, previous_p[k] = count + (previous_p[k] != p[k]), p[k]
    if K.size:
        add_rows(K, rows[:count], weights[:count], u)
    else:
        add_rows(Q, rows[:count], weights[:count], u)


@compile_subroutine
def _measure_optimality(
    table: Array, rows: Array, ones: Array, p: Array, u: Array, bias: Array, violations: Array
) -> tuple[float, float, int]:
    """The gap, the largest violation of a pair, and the number of free rows.

    The bias is first moved to the free rows' mean, or else to the centre of its interval.
    """
    gap, max_up, max_down, free_count = np.inf, 0.0, 0.0, 0
    for attempt in range(2):
        gap, _, free_count, _ = compute_kkt_violations(
            table, rows, p, u, ones, bias, INFINITY, violations
        )
        max_up, max_down, free_sum = -INFINITY, -INFINITY, 0.0
        for k in range(p.size):
            max_up, max_down = max(max_up, violations[0, k]), max(max_down, violations[1, k])
            free_sum += violations[0, k] if violations[0, k] == -violations[1, k] else 0.0
        shift = free_sum / free_count if free_count else 0.5 * (max_up - max_down)
        if not abs(shift) < 0.1 * INFINITY:  # the interval is unbounded
            return np.inf, 0.0, 0
        if attempt == 1 or abs(shift) <= _BIAS_TOLERANCE * (max_up + max_down):
            break
        bias[0] -= shift
    return gap, max_up + max_down, free_count


@compile_subroutine
def _estimate_scale(table: Array, max_excess: Array, p: Array, u: Array, bias: float) -> float:
    """The certificate's scale, if each Fenchel-Young term were 0."""
    scale = 0.0
    for k in range(p.size):
        if p[k] != 0:
            excess = p[k] * (u[k] + bias) - integrate_slopes(table, k, p[k])
            scale += min(excess, max_excess[k]) - 0.5 * p[k] * u[k]
    return scale


@compile_subroutine
def _improve_block(
    Q: Array, table: Array, members: Array, lam: float, tolerance: float, p: Array, u: Array,
    bias: Array, buffer: Array,
) -> float:  # fmt: skip
    """Run pair updates on the rows `members`, and return their cost in slots."""
    size, block = members.size, Q
    if size < p.size:
        block = buffer[: size * size].reshape(size, size)
        gather_entries(Q, members, members.view(np.uintp), block)
    block_p, block_z = np.empty(size), np.empty(size)
    for k in range(size):
        block_p[k], block_z[k] = p[members[k]], u[members[k]] + bias[0]
    step_count, max_up, min_down = run_pair_updates(
        block, table, members, block_p, block_z, lam, tolerance, _MAX_STEPS_PER_SLOT * size,
        np.zeros((5, size), np.float32), np.zeros(MAX_DIRECTION_SIZE + 1, np.intp),
        np.zeros((3, MAX_DIRECTION_SIZE + 1)),
    )  # fmt: skip
    for k in range(size):
        p[members[k]] = block_p[k]
    if abs(max_up + min_down) < 0.1 * INFINITY:
        bias[0] -= 0.5 * (max_up + min_down)
    return step_count * (size + _STEP_OVERHEAD)


@compile_subroutine
def _solve_problem(
    K: Array, Q: Array, table: Array, max_excess: Array, lam: float, target_gap: float,
    polishes: bool, p: Array, previous_p: Array, u: Array, bias: Array, buffer: Array,
) -> int:  # fmt: skip
    """Improve p, u and the bias in place, and return the number of iterations."""
    size = p.size
    rows, ones, violations = np.arange(size), np.ones((size, 1)), np.empty((3, size))
    members, member_count, is_member = np.empty(size, np.intp), 0, np.zeros(size, np.bool_)
    bins, new_rows = np.empty((3, size), np.int16), np.empty(size + 1, np.intp)
    histogram = np.zeros(BIN_COUNT if size > _MAX_WHOLE_SIZE else 0, np.int32)
    cost = cost_since_newton = 0.0
    polish_count = _MAX_POLISH_COUNT if polishes and K.size else 0
    for iteration in range(_MAX_ITERATIONS):
        restore_feasibility(table, p)
        _update_products(K, Q, lam, p, previous_p, u)
        gap, violation, free_count = _measure_optimality(table, rows, ones, p, u, bias, violations)
        scale = _estimate_scale(table, max_excess, p, u, bias[0])
        is_converged = gap <= target_gap * scale or violation <= 0
        if not gap < INFINITY or cost > _MAX_STEPS_PER_ROW * (size + _STEP_OVERHEAD) ** 2:
            return iteration

        # Alternating at equal cost is at most twice as slow as the better method.
        newton_cost = free_count**2 * (free_count / 20 + 10)
        is_due = (
            polish_count and cost > newton_cost if is_converged else cost_since_newton > newton_cost
        )
        is_due = is_due and (polishes or K.size > 0)  # on a large block it pays only near the end
        if free_count > 1 and is_due and _ROUNDING_GAP < gap / scale < _NEWTON_GAP:
            if K.size:
                take_newton_step(K, _FLOAT64_RIDGE, table, lam, violations, free_count, p)
            else:
                take_newton_step(Q, _FLOAT32_RIDGE, table, lam, violations, free_count, p)
            cost_since_newton, polish_count = 0.0, polish_count - is_converged
            continue
        if is_converged:
            return iteration

        slot_count = int(
            max(_SLOTS_PER_SQRT_ROW * size**0.5, _SLOTS_PER_FREE_ROW * free_count + _EXTRA_SLOTS)
        )
        is_whole = size <= _MAX_WHOLE_SIZE or slot_count > _MAX_WORKING_SET_FRACTION * size
        if not is_whole:
            select_working_set(
                rows, violations, slot_count, INFINITY, iteration, members[:member_count],
                is_member, new_rows, bins, histogram,
            )  # fmt: skip
        member_count = 0
        for k in range(size):
            members[member_count], is_member[k] = k, is_member[k] or is_whole
            member_count += is_member[k]
        min_fraction = _MIN_WHOLE_TOLERANCE if is_whole else _MIN_BLOCK_TOLERANCE
        fraction = min(max(0.5 * target_gap * scale / gap, min_fraction), _MAX_BLOCK_TOLERANCE)
        block_cost = _improve_block(
            Q, table, members[:member_count], lam, fraction * violation, p, u, bias, buffer
        )
        cost, cost_since_newton = cost + block_cost, cost_since_newton + block_cost
    return _MAX_ITERATIONS


@compile_loop
def solve_problems(
    K: Array, Q: Array, starts: Array, offsets: Array, table: Array, max_excess: Array,
    lam: float, target_gap: float, polishes: bool, p: Array, previous_p: Array, u: Array,
    bias: Array, iteration_counts: Array, buffer: Array,
) -> None:  # fmt: skip
    """Improve each problem in place, and add its iterations to `iteration_counts`.

    Its block begins at `starts[problem]` of the flat K and Q. u must belong to `previous_p`, and p
    must be within its bounds. `buffer` needs as many entries as the largest block.
    """
    for problem in range(bias.size):
        entries, start = slice(offsets[problem], offsets[problem + 1]), starts[problem]
        size = offsets[problem + 1] - offsets[problem]
        exact_size = size if K.size else 0
        iteration_counts[problem] += _solve_problem(
            K[start : start + exact_size**2].reshape(exact_size, exact_size),
            Q[start : start + size**2].reshape(size, size),
            table[entries], max_excess[entries], lam, target_gap, polishes, p[entries],
            previous_p[entries], u[entries], bias[problem : problem + 1], buffer,
        )  # fmt: skip


@compile_loop
def rescale_starts(offsets: Array, table: Array, ratio: float, p: Array, u: Array) -> None:
    """After lam is multiplied by `ratio`, keep each problem's p or c, whichever dual is higher."""
    for problem in range(offsets.size - 1):
        gain = 0.0  # of keeping c
        for k in range(offsets[problem], offsets[problem + 1]):
            if p[k] != 0:
                gain += integrate_slopes(table, k, p[k]) - integrate_slopes(table, k, ratio * p[k])
                gain += 0.5 * p[k] * u[k] * (ratio - 1 / ratio)
        keeps_c = ratio < 1 and gain > 0
        for k in range(offsets[problem], offsets[problem + 1]):
            p[k], u[k] = (ratio * p[k], u[k]) if keeps_c else (p[k], u[k] / ratio)
