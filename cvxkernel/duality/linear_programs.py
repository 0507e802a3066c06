"""Linear programs that a time limit and Ctrl-C can stop, and the repair of their rays."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import EPS, Array, Matrix, to_dense

# A sum counts as zero to rounding if it is at most this times the sum of its addends' magnitudes.
ROUNDING_TOLERANCE = 16 * EPS
LP_TOLERANCE = 1e-10  # the tightest feasibility tolerance that HiGHS accepts
_POLL_SECONDS = 0.05  # a wait without a timeout ignores Ctrl-C on Windows
_MAX_REPAIR_STEPS = 4
_MAX_REPAIR_ENTRIES = 10**7  # the repair is a dense least-squares solve


class LinearProgramResult(NamedTuple):
    """The minimiser, and the nonnegative multiplier of each row."""

    x: Array
    multipliers: Array


def solve_linear_program(
    cost: Array, matrix: Matrix, limits: Array, bounds: Array, deadline: float = np.inf
) -> LinearProgramResult | None:
    """min cost'x with matrix x <= limits and bounds[0] <= x <= bounds[1]; None if not solved.

    `deadline` is a value of `time.perf_counter`.
    """
    import highspy

    remaining_seconds = deadline - time.perf_counter()
    if remaining_seconds <= 0:
        return None
    columns, program, solver = sp.csc_array(matrix), highspy.HighsLp(), highspy.Highs()
    program.num_row_, program.num_col_ = columns.shape
    program.col_cost_, program.col_lower_, program.col_upper_ = cost, bounds[0], bounds[1]
    program.row_lower_, program.row_upper_ = np.full(limits.size, -np.inf), limits
    entries = program.a_matrix_
    entries.start_, entries.index_, entries.value_ = columns.indptr, columns.indices, columns.data
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("time_limit", float(remaining_seconds))
    solver.setOptionValue("primal_feasibility_tolerance", LP_TOLERANCE)
    solver.setOptionValue("dual_feasibility_tolerance", LP_TOLERANCE)
    solver.passModel(program)
    # Python handles signals only between bytecodes, so HiGHS runs on another thread.
    is_cancelled = threading.Event()
    solver.cbSimplexInterrupt.subscribe(lambda event: event.interrupt(is_cancelled.is_set()))
    with ThreadPoolExecutor(1) as executor:
        try:
            future = executor.submit(solver.run)
            while not future.done():
                wait([future], _POLL_SECONDS)
        finally:
            is_cancelled.set()
    if solver.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        return None
    solution = solver.getSolution()
    return LinearProgramResult(np.array(solution.col_value), -np.array(solution.row_dual))


def project_onto_null_space(matrix: Matrix, x: Array) -> Array | None:
    """A vector with x's signs and matrix @ x = 0 to rounding in each row; None if none is found.

    The corrections are relative to x's entries, and each row is scaled by its own magnitude.
    """
    matrix, x = sp.csr_array(matrix), x.copy()
    for _ in range(_MAX_REPAIR_STEPS):
        residual, magnitude = matrix @ x, abs(matrix) @ np.abs(x)
        if (np.abs(residual) <= ROUNDING_TOLERANCE * magnitude).all():
            return x if x.any() else None
        rows, columns = np.flatnonzero(magnitude), np.flatnonzero(x)
        if rows.size * columns.size > _MAX_REPAIR_ENTRIES or not np.isfinite(magnitude).all():
            break
        scaled = to_dense(matrix[rows][:, columns]) * x[columns] / magnitude[rows, None]
        factors = 1 - np.linalg.lstsq(scaled, residual[rows] / magnitude[rows])[0]
        x[columns] *= np.where(factors > LP_TOLERANCE, factors, 0.0)
    return None
