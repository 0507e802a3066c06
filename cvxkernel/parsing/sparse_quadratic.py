"""L = B'B with two entries per row of B, for graph Laplacians and other H-matrices."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import cg

from cvxkernel._arrays import EPS, Array, Matrix

_DIAGONAL_TOLERANCE = 1e-12  # relative rounding error of a degree, which is a sum of weights
_MAX_CG_ITERATIONS = 2000  # each is one product with L
_MAX_EDGES_PER_ROW = 50  # with more, B has too many rows to be better than a dense factor


def compute_edge_factor(L: Matrix) -> sp.csr_array | None:
    """B with one row per edge and per excess on the diagonal; None if L has no such factor.

    It exists if a diagonal scaling makes L diagonally dominant, and proves L semidefinite.
    """
    entry_count = L.nnz if sp.issparse(L) else np.count_nonzero(L)
    if entry_count > 2 * _MAX_EDGES_PER_ROW * L.shape[0]:
        return None
    L = sp.csr_array(L, dtype=float)
    diagonal = L.diagonal()
    if not (diagonal.any() and abs(L - L.T).max() <= 4 * EPS * diagonal.max() < np.inf):
        return None
    upper = sp.triu((L + L.T) / 2, 1, format="csr")
    upper.eliminate_zeros()
    comparison = sp.csr_array(sp.diags_array(diagonal) - abs(upper) - abs(upper.T))
    tolerance, scaling = _DIAGONAL_TOLERANCE * diagonal, np.ones(diagonal.size)
    if not (comparison @ scaling >= -tolerance).all():
        scaling = _find_dominant_scaling(comparison)
    if not ((scaling > 0).all() and (comparison @ scaling >= -tolerance * scaling).all()):
        return None
    first, second, weights = sp.find(upper)
    ratios, roots = np.sqrt(scaling[second] / scaling[first]), np.sqrt(np.abs(weights))
    values = np.column_stack([roots * ratios, np.sign(weights) * roots / ratios]).ravel()
    edges = sp.csr_array(
        (values, np.column_stack([first, second]).ravel(), 2 * np.arange(weights.size + 1)),
        (weights.size, diagonal.size),
    )
    excess = comparison @ scaling / scaling
    singles = sp.diags_array(np.sqrt(np.abs(excess)), format="csr")[excess > tolerance]
    return sp.vstack([edges, singles], format="csr")


@np.errstate(all="ignore")
def _find_dominant_scaling(comparison: sp.csr_array) -> Array:
    """v with comparison @ v = 0, except at one row of each component, where v is 1."""
    labels = connected_components(comparison, directed=False)[1]
    scaling = np.zeros(labels.size)
    scaling[np.unique(labels, return_index=True)[1]] = 1.0
    rest = np.flatnonzero(scaling == 0)
    for _ in range(2):  # the second pass removes the drift of the first one's residual
        residual = -(comparison @ scaling)[rest]
        block = comparison[rest][:, rest]
        scaling[rest] += cg(block, residual, rtol=EPS**0.5, maxiter=_MAX_CG_ITERATIONS)[0]
    return scaling
