"""G' diag(weights) G for a tall matrix G, dense or sparse."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import Array, Matrix, to_dense
from cvxkernel._threads import make_slices, map_in_threads

TASK_COUNT = 4  # independent of the thread count, so that sums are the same on every machine
_CHUNK_ROWS = 1024  # the scaled copy of so many rows stays in the processor's cache
_MIN_TASK_MULTIPLICATIONS = 10**7  # a smaller task does not repay its dispatch to a thread
_MAX_SPARSE_DENSITY = 0.2  # a scalar multiplication takes as long as 25 of BLAS's
_MIN_SPARSE_ENTRIES = 400_000  # a smaller matrix does not repay loading the compiled loop


def is_faster_as_sparse(G: Matrix) -> bool:
    """Whether G is large, with so few nonzeros that skipping its zeros beats BLAS."""
    entry_count = G.shape[0] * G.shape[1]
    if entry_count < _MIN_SPARSE_ENTRIES:
        return False
    sample = G if sp.issparse(G) else G[:: 1 + len(G) // _CHUNK_ROWS]
    nonzero_count = sample.nnz if sp.issparse(G) else np.count_nonzero(sample)
    return bool(nonzero_count < _MAX_SPARSE_DENSITY * sample.shape[0] * sample.shape[1])


def compute_weighted_gram(blocks: list[Matrix], weights: Array, rows: Array | None = None) -> Array:
    """G[rows]' diag(weights) G[rows], where G has the `blocks` side by side.

    Only the first block may be sparse.
    """
    rows, width = np.arange(weights.size) if rows is None else rows, sum(b.shape[1] for b in blocks)
    first, *others = blocks
    if not (sp.issparse(first) and is_faster_as_sparse(first)):
        return _sum_tasks(
            lambda part: _multiply_dense(blocks, weights[part], rows[part]), rows, width
        )
    from cvxkernel.operators.sparse_loops import add_outer_products

    first, dense = first.tocsr(), np.column_stack([np.zeros((first.shape[0], 0)), *others])

    def multiply_sparse(part: slice) -> Array:
        total, arrays = np.zeros((width, width)), (first.data, first.indices, first.indptr)
        add_outer_products(*arrays, dense, rows[part], weights[part], total)
        return total

    half = _sum_tasks(multiply_sparse, rows, width)
    return half + half.T - np.diag(np.diagonal(half))


def _sum_tasks(multiply: Callable[[slice], Array], rows: Array, width: int) -> Array:
    step = max(rows.size // TASK_COUNT + 1, _MIN_TASK_MULTIPLICATIONS // width**2)
    return sum(map_in_threads(multiply, make_slices(rows.size, step)), np.zeros((width, width)))


def _multiply_dense(blocks: list[Matrix], weights: Array, rows: Array) -> Array:
    total = np.zeros((sum(block.shape[1] for block in blocks),) * 2)
    for chunk in make_slices(rows.size, max(_CHUNK_ROWS, len(total))):
        scaled = np.hstack([to_dense(block[rows[chunk]]) for block in blocks])
        scaled *= np.sqrt(weights[chunk])[:, None]
        total += scaled.T @ scaled
    return total
