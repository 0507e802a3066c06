"""Compiled operations on the multipliers of one problem, whose losses are a table of pieces."""

import numpy as np

from cvxkernel._arrays import EPS, Array
from cvxkernel._compiled import compile_subroutine
from cvxkernel.operators.rbf_loops import add_reassociable
from cvxkernel.solvers.smo.pair_updates import CURVATURE, INFINITY, LOWER, UPPER, P, Z, find_piece

_BOUND_TOLERANCE = 1e-13  # only rounding leaves a p this near to a bound, relative to max |p|


@compile_subroutine
def integrate_slopes(table: Array, row: int, p: float) -> float:
    """v*(p) - v*(0), for a p within the conjugate's domain."""
    total = 0.0
    for piece in range(table.shape[1]):
        lower, upper = table[row, piece, LOWER], table[row, piece, UPPER]
        start, stop = min(max(0.0, lower), upper), min(max(p, lower), upper)
        distance = 0.5 * (start + stop) - table[row, piece, P]
        total += (stop - start) * (table[row, piece, Z] + table[row, piece, CURVATURE] * distance)
    return total


@compile_subroutine
def restore_feasibility(table: Array, p: Array) -> None:
    """Round each p to a bound that it nearly meets, and make sum(p) = 0.

    Free rows move first, since that changes the gap only to second order. Others move towards 0.
    """
    max_magnitude = magnitude = excess = error = 0.0
    for k in range(p.size):
        max_magnitude = max(max_magnitude, abs(p[k]))
    for k in range(p.size):
        for piece in range(table.shape[1] - 1):
            if abs(p[k] - table[k, piece, UPPER]) <= _BOUND_TOLERANCE * max_magnitude:
                p[k] = table[k, piece, UPPER]
        addend = p[k] - error  # a compensated sum
        total = excess + addend
        excess, error, magnitude = total, (total - excess) - addend, magnitude + abs(p[k])
    for index in range(2 * p.size):
        if not abs(excess) > 2 * EPS * magnitude:
            return
        k, is_first_pass = index % p.size, index < p.size
        _, _, lower, upper = find_piece(table, k, p[k], 1.0)
        if not is_first_pass:
            lower, upper = min(p[k], 0.0), max(p[k], 0.0)
        if not is_first_pass or lower < p[k] < upper:
            moved = min(max(p[k] - excess, lower), upper)
            excess, p[k] = excess + (moved - p[k]), moved


@compile_subroutine
def _compute_dot(a: Array, b: Array, size: int) -> float:
    total = 0.0
    for i in range(size):
        total = add_reassociable(total, a[i] * b[i])
    return total


@compile_subroutine
def take_newton_step(
    K: Array, ridge: float, table: Array, lam: float, violations: Array, free_count: int, p: Array
) -> None:
    """Maximise the dual over the free rows, up to the first bound."""
    free, count = np.empty(free_count, np.intp), 0
    for k in range(p.size):
        if violations[0, k] == -violations[1, k] and count < free_count:
            free[count], count = k, count + 1
    # The Cholesky factor of H. Two more rows receive its inverse times the gradient, and times 1.
    factor = np.empty((count + 2, count))
    for i in range(count):
        for j in range(i):
            factor[i, j] = K[free[i], free[j]]
        factor[i, i] = (1 + ridge) * K[free[i], free[i]] + lam * violations[2, free[i]]
        factor[count, i], factor[count + 1, i] = lam * violations[0, free[i]], 1.0
    for i in range(count + 2):
        row = factor[i]
        for j in range(min(i, count)):
            row[j] = (row[j] - _compute_dot(row, factor[j], j)) / factor[j, j]
        if i < count:
            pivot = row[i] - _compute_dot(row, row, i)
            if not 0 < pivot < INFINITY:
                return
            row[i] = np.sqrt(pivot)
    step, ones = factor[count], factor[count + 1]
    shift, length = _compute_dot(step, ones, count) / _compute_dot(ones, ones, count), 1.0
    for i in range(count):
        step[i] -= shift * ones[i]
    for i in range(count - 1, -1, -1):
        row, component = factor[i], step[i] / factor[i, i]
        for j in range(i):
            step[j] -= component * row[j]
        _, _, lower, upper = find_piece(table, free[i], p[free[i]], 1.0)
        step[i], slack = component, (upper if component > 0 else lower) - p[free[i]]
        if not abs(component) < INFINITY:
            return
        if abs(slack) < length * abs(component):
            length = slack / component
    for i in range(count):
        _, _, lower, upper = find_piece(table, free[i], p[free[i]], 1.0)
        p[free[i]] = min(max(p[free[i]] + length * step[i], lower), upper)
