"""Maps of points under which log2 k(a, b) = a . b + bias(a) + bias(b).

For the Laplacian kernel, a . b stands for the sum of the minima of a[k] and b[k].
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from cvxkernel._arrays import Array, Matrix, RowData, to_dense
from cvxkernel.operators.features import compute_squared_norms
from cvxkernel.operators.sparse_distances import (
    convert_to_csr,
    find_used_columns,
    select_weights,
    sum_row_entries,
)

# A feature that is nonzero in this fraction of the points is faster in vectorised dense arithmetic.
_MIN_FREQUENCY = 0.1
# In multiplications of a dense product: a frequent nonzero, and a match in the inverted index.
_NONZERO_COST, _MATCH_COST = 3.0, 30.0


@dataclass(frozen=True, eq=False)
class DenseEmbedding:
    """x -> scale (x - centre)."""

    centre: Array
    scale: RowData

    @classmethod
    def fit(
        cls, points: Matrix, gamma: RowData, centre: Array
    ) -> tuple[DenseEmbedding, Matrix, Array]:
        """The embedding, and its result on `points`."""
        embedding = cls(centre, np.sqrt(2 * gamma / np.log(2)))
        return embedding, *embedding(points)

    @property
    def dense_count(self) -> int:
        return self.centre.size

    @property
    def product_cost(self) -> float:
        return self.centre.size

    @np.errstate(all="ignore")
    def __call__(self, points: Matrix) -> tuple[Matrix, Array]:
        """The embedded points and their biases."""
        centred = to_dense(points) - self.centre
        centred *= self.scale
        return centred, -0.5 * compute_squared_norms(centred)


@dataclass(frozen=True, eq=False)
class SparseEmbedding:
    """Scales the features that the fitted points use, and drops the others from the product.

    Attributes:
        centre: Subtracted from the points first, unless it is None.
        features: Their indices, in increasing order.
        new_indices: Their indices after the embedding, in which the frequent ones come first.
        dense_count: The number of frequent ones.
        product_cost: The time for one a . b, in the unit of `entry_cost`.
    """

    gamma: RowData
    power: int
    centre: Array | None
    features: Array
    new_indices: Array
    dense_count: int
    product_cost: float

    @classmethod
    def fit(
        cls, points: Matrix, gamma: RowData, power: int, centre: Array | None
    ) -> tuple[SparseEmbedding, Matrix, Array]:
        """The embedding, and its result on `points`."""
        points = _centre_points(points, centre)
        data, indices, biases = _scale_entries(points, gamma, power)
        features, positions = find_used_columns(indices, 2 * points.shape[1])
        frequencies = np.bincount(positions, minlength=features.size) / points.shape[0]
        is_frequent = frequencies >= _MIN_FREQUENCY
        dense_count = int(is_frequent.sum())
        new_indices = np.empty(features.size, np.intp)
        new_indices[is_frequent] = np.arange(dense_count)
        new_indices[~is_frequent] = np.arange(dense_count, features.size)
        cost = np.where(is_frequent, _NONZERO_COST, _MATCH_COST * frequencies) @ frequencies
        embedding = cls(gamma, power, centre, features, new_indices, dense_count, float(cost))
        return embedding, embedding._build_points(data, positions, points.indptr), biases

    def __call__(self, points: Matrix) -> tuple[Matrix, Array]:
        """The embedded points and their biases."""
        points = _centre_points(points, self.centre)
        data, indices, biases = _scale_entries(points, self.gamma, self.power)
        used, used_positions = find_used_columns(indices, 2 * points.shape[1])
        positions = np.searchsorted(self.features, used)
        is_known = positions < self.features.size
        is_known[is_known] = self.features[positions[is_known]] == used[is_known]
        kept = np.flatnonzero(is_known[used_positions])
        indptr = np.searchsorted(kept, points.indptr)
        return self._build_points(data[kept], positions[used_positions[kept]], indptr), biases

    def _build_points(self, data: Array, positions: Array, indptr: Array) -> sp.csr_array:
        shape = indptr.size - 1, self.features.size
        points = sp.csr_array((data, self.new_indices[positions], indptr), shape)
        points.sort_indices()
        return points


@np.errstate(all="ignore")
def _centre_points(points: Matrix, centre: Array | None) -> sp.csr_array:
    return convert_to_csr(points if centre is None else to_dense(points) - centre)


@np.errstate(all="ignore")
def _scale_entries(points: sp.csr_array, gamma: RowData, power: int) -> tuple[Array, Array, Array]:
    """The scaled nonzeros, their features, and each point's bias.

    For power 1, each sign of a column is a feature, so that all the entries are nonnegative.
    """
    weights = 2 * select_weights(gamma, points.indices) / np.log(2)
    if power == 2:
        data = np.sqrt(weights) * points.data
        return data, points.indices, -0.5 * sum_row_entries(points, data * data)
    data, features = weights * np.abs(points.data), 2 * points.indices.astype(np.intp)
    return data, features + (points.data < 0), -0.5 * sum_row_entries(points, data)
