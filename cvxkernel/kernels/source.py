"""From a kernel and points, or from a precomputed matrix, to a checked operator."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from cvxkernel._arrays import Array, Matrix, convert_to_floats, require_memory, to_dense
from cvxkernel.errors import InputError
from cvxkernel.kernels import definiteness
from cvxkernel.kernels.base import Kernel, require_finite
from cvxkernel.kernels.fingerprint import Fingerprint, compute_fingerprint
from cvxkernel.kernels.objects import is_object_array
from cvxkernel.operators.base import ALL, KernelOperator
from cvxkernel.operators.cache_policy import MAX_SMALL_ROWS, get_active_policy
from cvxkernel.operators.dense import make_dense_operator, store_matrix
from cvxkernel.operators.factors import compute_randomly_pivoted_cholesky
from cvxkernel.operators.features import FeatureOperator
from cvxkernel.operators.offloaded import Backend
from cvxkernel.operators.pairwise import PairwiseOperator
from cvxkernel.operators.sparse_distances import convert_to_csr
from cvxkernel.operators.weighted_gram import is_faster_as_sparse

_COMPARED_ROWS = 50  # a repair changes every row, so the first few reveal it


class LowRankBasis(NamedTuple):
    """The points that a low-rank kernel is built on, and the Cholesky factor of K on them."""

    centres: Matrix
    lower: Array


@dataclass(frozen=True, eq=False)
class GramSource:
    """An evaluated Gram matrix.

    Attributes:
        notes: What a certificate must state about K.
        is_small: Whether K, or the matrix that it is a part of, is too small to repay compilation.
        fingerprint: The kernel's values at the time of the evaluation.
        unrepaired_matrix: A precomputed matrix as it was given, if it needed repair.
    """

    operator: KernelOperator
    notes: list[str]
    is_small: bool
    fingerprint: Fingerprint | None = None
    basis: LowRankBasis | None = None
    unrepaired_matrix: Array | None = None


def make_matrix_source(K: ArrayLike, assume_psd: bool) -> GramSource:
    matrix = convert_to_floats(K, "K")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.size == 0:
        raise InputError(f"K must be a square matrix with rows, but its shape is {matrix.shape}.")
    notes = definiteness.check_and_repair(matrix, assume_psd)
    first_rows = to_dense((sp.csr_array(K) if sp.issparse(K) else np.asarray(K))[:_COMPARED_ROWS])
    is_repaired = not np.array_equal(first_rows, matrix[:_COMPARED_ROWS])
    return GramSource(
        make_dense_operator(matrix, is_input=True),
        notes,
        len(matrix) <= MAX_SMALL_ROWS,
        unrepaired_matrix=convert_to_floats(K, "K") if is_repaired else None,
    )


def make_kernel_source(
    kernel: Kernel,
    X: Matrix,
    rank: int | None,
    seed: int,
    assume_psd: bool,
    backend: Backend | None,
) -> GramSource:
    row_count, fingerprint = X.shape[0], compute_fingerprint(kernel, X)
    operator, notes = _make_checked_operator(kernel, X, rank is not None, assume_psd)
    if backend is not None and isinstance(operator, PairwiseOperator):
        operator = backend.offload(operator)
    source = GramSource(operator, notes, row_count <= MAX_SMALL_ROWS, fingerprint)
    if rank is None or (operator.features is not None and operator.features.shape[1] <= rank):
        return source
    require_memory(8.0 * row_count * min(rank, row_count), "The low-rank kernel", "Lower rank=.")
    factor = compute_randomly_pivoted_cholesky(
        operator, require_finite(operator.diagonal), rank, seed
    )
    if factor.pivots is None:  # K is zero
        basis = LowRankBasis(X[:1], np.ones((1, 1)))
    else:
        basis = LowRankBasis(X[factor.pivots], factor.F[factor.pivots])
    note = f"This holds for the rank-{len(basis.lower)} approximation of the kernel."
    return replace(source, operator=FeatureOperator(factor.F), notes=[*notes, note], basis=basis)


def _make_checked_operator(
    kernel: Kernel, X: Matrix, is_low_rank: bool, assume_psd: bool
) -> tuple[KernelOperator, list[str]]:
    """The operator of k(X, X), and the notes on how its definiteness was checked."""
    features = kernel.compute_features(kernel.select_columns(X))
    if features is not None:
        is_sparse = is_faster_as_sparse(features)
        return FeatureOperator(convert_to_csr(features) if is_sparse else features), []
    row_count = X.shape[0]
    is_small = row_count <= MAX_SMALL_ROWS
    operator = kernel.make_operator(X, may_compile=not is_small)
    is_factorizable = row_count <= definiteness.MAX_FACTORIZED_ROWS
    needs_check = not (kernel.is_builtin or assume_psd)
    # A kernel on objects is Python code for each pair, so its values are computed only once.
    is_worth_storing = (needs_check and is_factorizable) or (
        is_object_array(X) and not needs_check and not is_low_rank
    )
    if is_small or (is_worth_storing and get_active_policy().can_store(row_count)):
        require_memory(8.0 * row_count**2, "Checking K", "If it is valid, pass assume_psd=True.")
        if not kernel.is_builtin:
            matrix = operator.compute_block(ALL, ALL)
        elif is_small and type(operator) is PairwiseOperator:
            matrix = operator.compute_untiled()  # in one call, a kernel can use the symmetry
        else:
            matrix = operator.to_array()
        notes = [] if kernel.is_builtin else definiteness.check_and_repair(matrix, assume_psd)
        return store_matrix(operator, matrix), notes
    if not needs_check:
        return operator, [] if kernel.is_builtin else [definiteness.ASSUMED]
    if not is_low_rank:
        return operator, definiteness.check_operator(operator)
    # The model's matrix is F F', which is semidefinite whatever the function is.
    rows = definiteness.sample_rows(row_count)
    definiteness.check_and_repair(operator.compute_block(rows, rows))
    return operator, []
