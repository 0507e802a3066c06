"""A fitted kernel function, to evaluate at new points."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from cvxkernel._arrays import (
    Array,
    Matrix,
    convert_to_floats,
    convert_to_points,
    require_memory,
    to_dense,
)
from cvxkernel._tables import align_columns, restore_column_order
from cvxkernel._threads import make_slices, map_in_threads
from cvxkernel.errors import InputError, KernelError
from cvxkernel.kernels.base import Kernel, require_finite
from cvxkernel.kernels.derivative import DerivativeKernel, compute_expansion_gradient, tag_points
from cvxkernel.kernels.differentiation import require_gradient
from cvxkernel.kernels.dot import Linear
from cvxkernel.kernels.fingerprint import Fingerprint
from cvxkernel.kernels.objects import convert_to_objects, is_object_array
from cvxkernel.operators.base import ALL
from cvxkernel.operators.offloaded import Backend
from cvxkernel.operators.pairwise import PairwiseOperator

_MAX_BATCH_ENTRIES = 2**23  # bounds the copies of the points that an operator makes
_MIN_BATCH_SIZE = 1024  # fewer points would not amortise a pass over the centres
_MAX_CONCATENATED_POINTS = 4  # for so few points, a call costs more than its kernel values
_MAX_UNTILED_ENTRIES = 2**16  # so few kernel values fit in the processor's cache
_GRADIENT_TILE_CENTRES = 1024  # leaves enough points in a tile to amortise preparing the centres
# A model with few centres repays loading numba only for very many kernel values.
_MAX_UNCOMPILED_CENTRES, _MAX_UNCOMPILED_ENTRIES = 200, 2**24


@dataclass(frozen=True, eq=False)
class Expansion:
    """x -> sum_j weights[j] kernel(x, centres[j]).

    Without a kernel, new points come as rows of precomputed kernel values, and `centres` holds
    the indices to read. `column_count` and `column_names` describe the columns of new points.
    """

    kernel: Kernel | None
    centres: Matrix
    weights: Array
    column_count: int
    column_names: list[Hashable] | None = None
    fingerprint: Fingerprint | None = None
    backend: Backend | None = None

    def __call__(self, X: ArrayLike | Matrix) -> Array:
        if self.kernel is None:
            return self._convert_precomputed(X)[:, self.centres] @ self.weights
        points = self._convert_points(X)
        if self.centres.shape[0] == 0:
            return np.zeros((points.shape[0], *self.weights.shape[1:]))
        batch_size = max(
            _MIN_BATCH_SIZE, _MAX_BATCH_ENTRIES * points.shape[0] // (points.size or 1)
        )
        if points.shape[0] <= batch_size:  # slicing sparse points would copy them
            return self._evaluate_batch(self.kernel, points)
        parts = make_slices(points.shape[0], batch_size)
        return np.concatenate([self._evaluate_batch(self.kernel, points[rows]) for rows in parts])

    def compute_gradient(self, X: ArrayLike | Matrix) -> Array:
        """The gradient at each point: the values' shape, and a last axis for the columns of X."""
        kernel, width = self.kernel, self.column_count
        if kernel is None:
            raise KernelError("A precomputed kernel has no gradient. Fit with a built-in kernel.")
        require_gradient(kernel.base if isinstance(kernel, DerivativeKernel) else kernel)
        points, output_shape = self._convert_points(X), self.weights.shape[1:]
        weights = self.weights if output_shape else self.weights[:, None]
        shape = points.shape[0], weights.shape[1], width
        require_memory(8.0 * math.prod(shape), "The dense gradient", "Pass fewer rows at a time.")
        gradient = np.zeros(shape)

        @np.errstate(all="ignore")
        def add_tile(centres: Array, c: Array, rows: slice) -> None:
            tile = compute_expansion_gradient(kernel, to_dense(points[rows]), centres, c)
            gradient[rows] += tile.swapaxes(0, 1)

        max_rows = 1 + _MAX_BATCH_ENTRIES // width
        for span in make_slices(len(weights), min(_GRADIENT_TILE_CENTRES, max_rows)):
            centres, c = to_dense(self.centres[span]), weights[span]
            parts = make_slices(len(gradient), min(1 + _MAX_UNTILED_ENTRIES // len(c), max_rows))
            map_in_threads(partial(add_tile, centres, c), parts)
        gradient = restore_column_order(gradient, X, self.column_names)
        return require_finite(gradient).reshape(len(gradient), *output_shape, width)

    def _evaluate_batch(self, kernel: Kernel, points: Matrix) -> Array:
        points = tag_points(points) if isinstance(kernel, DerivativeKernel) else points
        if self._feature_weights is not None:
            return kernel.compute_features(kernel.select_columns(points)) @ self._feature_weights
        entry_count = points.shape[0] * len(self.weights)
        if entry_count <= _MAX_UNTILED_ENTRIES:
            return self._operator.with_query_points(points).compute_untiled() @ self.weights
        if len(self.weights) > _MAX_UNCOMPILED_CENTRES or entry_count > _MAX_UNCOMPILED_ENTRIES:
            operator = self._operator.with_query_points(points)
        else:
            operator = PairwiseOperator(kernel, points, self.centres)
        offloaded = operator if self.backend is None else self.backend.offload(operator)
        return offloaded.multiply_block(ALL, ALL, self.weights)

    @cached_property
    def _operator(self) -> PairwiseOperator:
        assert self.kernel is not None
        return self.kernel.make_operator(self.centres, may_compile=True)

    @cached_property
    def _feature_weights(self) -> Array | None:
        assert self.kernel is not None
        features = self.kernel.compute_features(self.kernel.select_columns(self.centres))
        return None if features is None else features.T @ self.weights

    def _convert_precomputed(self, X: ArrayLike | Matrix) -> Array:
        values = convert_to_floats(X, "The precomputed kernel")
        if values.ndim != 2 or values.shape[1] != self.column_count:
            raise InputError(
                f"With a precomputed kernel, pass k(new points, training points), of shape "
                f"(n_new, {self.column_count}). The shape given is {values.shape}."
            )
        return values

    def _convert_points(self, X: ArrayLike | Matrix) -> Matrix:
        if self.fingerprint is not None:
            self.fingerprint.require_unchanged()
        convert = convert_to_objects if is_object_array(self.centres) else convert_to_points
        points = convert(align_columns(X, self.column_names))
        if points.shape[1] != self.column_count:
            raise InputError(
                f"X must have one row per point and {self.column_count} columns, as in training, "
                f"but its shape is {np.shape(X)}."
            )
        return points


def make_linear_expansion(
    w: Array, kernel: Kernel | None = None, column_names: list[Hashable] | None = None
) -> Expansion:
    """x -> x @ w. Under a linear kernel one point, the weight vector, replaces all the others."""
    centres = np.ascontiguousarray(w.reshape(len(w), -1).T)
    weights = np.eye(len(centres)).reshape(len(centres), *w.shape[1:])
    return Expansion(kernel or Linear(), centres, weights, len(w), column_names)


@dataclass(eq=False)
class ExpansionSum:
    """Several expansions of one kernel, each of which adds to some of `output_count` columns."""

    parts: list[tuple[Expansion, Array]]
    output_count: int

    def __call__(self, X: Matrix) -> Array:
        first = self.parts[0][0]
        if (
            len(self.parts) > 1
            and X.shape[0] <= _MAX_CONCATENATED_POINTS
            and first.kernel is not None
        ):
            concatenation, weights = self._concatenation
            operator = concatenation._operator.with_query_points(first._convert_points(X))
            return (weights @ operator.compute_untiled().T).T
        values = np.zeros((X.shape[0], self.output_count))
        for expansion, columns in self.parts:
            values[:, columns] += expansion(X)
        return values

    def compute_gradient(self, X: Matrix) -> Array:
        """The gradients, with axes for the points, the outputs and the features."""
        gradient: Array | None = None
        for expansion, columns in self.parts:
            addend = expansion.compute_gradient(X)
            if gradient is None:
                gradient = np.zeros((len(addend), self.output_count, addend.shape[-1]))
            gradient[:, columns] += addend
        assert gradient is not None
        return gradient

    @cached_property
    def _concatenation(self) -> tuple[Expansion, Matrix]:
        """All the centres as one expansion, so that one call serves all parts."""
        centres = [part.centres for part, _ in self.parts]
        identity = sp.eye_array(self.output_count).tocsr()
        weights = sp.vstack(
            [sp.csr_array(part.weights) @ identity[columns] for part, columns in self.parts]
        )
        stack = sp.vstack if sp.issparse(centres[0]) else np.vstack
        return replace(self.parts[0][0], centres=stack(centres)), weights.T.tocsr()
