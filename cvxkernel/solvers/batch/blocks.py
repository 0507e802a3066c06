"""Consecutive problems of a batch with their blocks of K, on which the compiled loops run."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cvxkernel._arrays import Array
from cvxkernel.duality.batch_certificate import BatchPoint
from cvxkernel.functions.plq import convert_to_plq
from cvxkernel.functions.scalar import ScalarFunction
from cvxkernel.operators.triangle import LowerTriangle
from cvxkernel.problems.batch import Batch
from cvxkernel.solvers.batch import ascent, block_loops
from cvxkernel.solvers.smo.block import build_piece_table
from cvxkernel.solvers.smo.pair_updates import CURVATURE, INFINITY, LOWER, UPPER

_GAP_MARGIN = 0.8  # the rest of tol is for the difference between the estimate and the certificate
_RESUMED_GAP_MARGIN = 0.95  # so that float32's error alone rarely causes another stage
_MAX_STAGES = 4  # each corrects the float32 products of the one before; one is usual
_MAX_UPDATE_RATIO = 0.1  # a larger change of p gets a new product, since an update could cancel
_MAX_POLISHED_TOL = 1e-5  # a larger tol asks for speed, and not for the last digits


def build_term_tables(function: ScalarFunction, term_count: int) -> tuple[Array, Array]:
    """The pieces of each term's conjugate, and the limit on each term's share of the scale."""
    plq = convert_to_plq(function)
    assert plq is not None
    max_excess = np.full(term_count, function.max_inlier_excess, float)
    return build_piece_table(plq.transposed, term_count), max_excess


def fix_at_zero(table: Array, row: int) -> None:
    """Give `row` the loss 0, whose conjugate's domain is the single point 0."""
    table[row] = 0.0
    table[row, :, CURVATURE] = INFINITY
    table[row, 0, LOWER], table[row, -1, UPPER] = -INFINITY, INFINITY


@dataclass(frozen=True, eq=False)
class Blocks:
    """The arguments of `ascent.solve_problems` that do not depend on the point."""

    K: Array
    Q: Array
    starts: Array
    offsets: Array
    table: Array
    max_excess: Array
    buffer: Array  # for a working set's block; reused, since fresh pages are slow

    @classmethod
    def from_batch(
        cls,
        batch: Batch,
        tables: tuple[Array, Array],
        has_float64: bool,
        triangle: LowerTriangle | None = None,
    ) -> Self:
        """`triangle` holds the entries of the batch's K, if they are stored."""
        operator, ends = batch.gram.operator, np.cumsum(batch.sizes**2)
        starts, dtype = ends - batch.sizes**2, np.float64 if has_float64 else np.float32
        blocks = np.empty(ends[-1], dtype)
        if triangle is not None:
            indices = (x.astype(np.uintp) for x in (triangle.starts, batch.rows))
            block_loops.gather_blocks(triangle.values, *indices, batch.offsets, blocks)
        else:
            for index, size in enumerate(batch.sizes):
                rows = batch.rows[batch.get_entries(index, index + 1)]
                block = blocks[starts[index] : ends[index]].reshape(size, size)
                operator.compute_block(rows, rows, dtype, block)
        K, Q = (blocks, blocks.astype(np.float32)) if has_float64 else (np.zeros(0), blocks)
        table, max_excess = (values[batch.terms] for values in tables)
        buffer = np.empty(batch.sizes.max() ** 2, np.float32)
        return cls(K, Q, starts, batch.offsets, table, max_excess, buffer)

    def improve(
        self, lam: float, tol: float, point: BatchPoint, previous_p: Array, is_resumed: bool = False
    ) -> Array:
        """Improve the point, whose u is that of `previous_p`. Returns the iteration counts."""
        iteration_counts = np.zeros(point.bias.size, np.intp)
        margin = _RESUMED_GAP_MARGIN if is_resumed else _GAP_MARGIN
        ascent.solve_problems(
            self.K, self.Q, self.starts, self.offsets, self.table, self.max_excess, float(lam),
            margin * float(tol), bool(tol <= _MAX_POLISHED_TOL), point.p, previous_p, point.u,
            point.bias, iteration_counts, self.buffer,
        )  # fmt: skip
        return iteration_counts

    def multiply(self, c: Array, out: Array) -> None:
        """out = K c for each problem, from the float64 blocks."""
        block_loops.multiply_blocks(self.K, self.starts, self.offsets, c, out)


def solve_chunk(
    batch: Batch,
    tables: tuple[Array, Array],
    has_float64: bool,
    triangle: LowerTriangle | None,
    lams: Array,
    tol: float,
    points: list[BatchPoint],
) -> Array:
    """Fill `points`, one for each lam, starting from `points[0].p` with u = 0.

    Without float64 blocks, the batch must be one problem. Returns the iteration counts.
    """
    blocks, counts = Blocks.from_batch(batch, tables, has_float64, triangle), []
    for index, (lam, point) in enumerate(zip(lams, points, strict=True)):
        if index:
            for target, source in zip(point, points[index - 1], strict=True):
                target[:] = source
            ascent.rescale_starts(batch.offsets, blocks.table, lam / lams[index - 1], *point[:2])
        previous_p = point.p.copy() if index else np.zeros(point.p.size)
        counts.append(blocks.improve(lam, tol, point, previous_p))
        if has_float64:
            blocks.multiply(point.p / -lam, point.u)
    if not has_float64:
        _refine_in_float64(batch, blocks, lams, tol, points, counts)
    return np.array(counts)


def _refine_in_float64(
    batch: Batch,
    blocks: Blocks,
    lams: Array,
    tol: float,
    points: list[BatchPoint],
    counts: list[Array],
) -> None:
    """Replace each point's u by a float64 product, and resume where that shows a larger gap."""
    operator, pending = batch.gram.operator.select_submatrix(batch.rows), list(range(lams.size))
    exact_p, exact_u = np.zeros((2, lams.size, batch.rows.size))
    for stage in range(_MAX_STAGES):
        # One pass over the kernel serves all values of lam. Later stages change few columns.
        p = np.array([points[index].p for index in pending])
        changes, norms = (np.linalg.norm(x, axis=1) for x in (p - exact_p[pending], p))
        restarted = np.array(pending)[~(changes <= _MAX_UPDATE_RATIO * norms)]
        exact_p[restarted] = exact_u[restarted] = 0.0
        exact_u[pending] += operator.multiply_coefficients(
            (exact_p[pending] - p).T / lams[pending]
        ).T
        exact_p[pending] = p
        for index in pending if stage < _MAX_STAGES - 1 else ():
            points[index].u[:] = exact_u[index]
            counts[index] += blocks.improve(
                lams[index], tol, points[index], exact_p[index].copy(), True
            )
        pending = [index for index in pending if (points[index].p != exact_p[index]).any()]
        if not pending:
            break
    for point, p, u in zip(points, exact_p, exact_u, strict=True):
        point.p[:], point.u[:] = p, u
