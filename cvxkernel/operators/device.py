"""Kernel products in an array library that follows the array API standard, such as CuPy."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from cvxkernel._arrays import Array, compute_max_abs
from cvxkernel._threads import make_slices
from cvxkernel.errors import TooLargeError
from cvxkernel.operators.offloaded import OffloadedOperator
from cvxkernel.operators.pairwise import PairwiseOperator

DeviceArray = Any
_TILE_ENTRY_COUNT = 2**27  # 1 GiB in float64: large enough to hide the launch of each operation
_MIN_TILE_ENTRY_COUNT = 2**12
# A GPU sums a row of this length in many short parts, so that its rounding is that of a short sum.
_MAX_TILE_COLUMNS = 4096


class Tile(NamedTuple):
    """k(A, B)[i, j] = evaluate(xp, left, right)[i, j], for any selection of their rows.

    `entry_error` is as for `KernelOperator`. `allows_float32` says that rounding `left` and `right`
    to float32 changes the entries by no more than that many of its own roundings.
    """

    left: Array
    right: Array
    evaluate: Callable[[ModuleType, DeviceArray, DeviceArray], DeviceArray]
    entry_error: float
    allows_float32: bool


class DeviceOperator(OffloadedOperator):
    """The points are copied to the device once. Only float32 products may use TF32."""

    min_offloaded_cost = 2e7  # about 0.2 ms

    def __init__(self, local: PairwiseOperator, tile: Tile, xp: ModuleType) -> None:
        super().__init__(local)
        self.tile, self.xp, self.tile_entry_count = tile, xp, _TILE_ENTRY_COUNT
        self.entry_error = max(local.entry_error, tile.entry_error)
        self._points: dict[str, tuple[DeviceArray, DeviceArray]] = {}

    def multiply_offloaded(
        self, rows: Array, columns: Array, weights: Array, dtype: DTypeLike
    ) -> Array:
        precision = np.dtype(dtype).name if self.tile.allows_float32 else "float64"
        scale = compute_max_abs(weights) or 1.0  # keeps the weights within float32's range
        while self.tile_entry_count >= _MIN_TILE_ENTRY_COUNT:
            try:
                return scale * self._multiply_tiles(
                    rows, columns, (weights / scale).astype(precision)
                )
            except MemoryError:
                self.tile_entry_count //= 4
        self.tile_entry_count = _TILE_ENTRY_COUNT
        raise TooLargeError("The device has too little free memory for the points and one tile.")

    def _multiply_tiles(self, rows: Array, columns: Array, weights: Array) -> Array:
        xp, precision = self.xp, weights.dtype.name
        if precision not in self._points:
            self._points[precision] = (
                xp.asarray(self.tile.left.astype(precision)),
                xp.asarray(self.tile.right.astype(precision)),
            )
        left, right = (
            xp.take(points, xp.asarray(indices), axis=0)
            for points, indices in zip(self._points[precision], (rows, columns), strict=True)
        )
        c, product = (
            xp.asarray(weights),
            xp.zeros((rows.size, *weights.shape[1:]), dtype=xp.float64),
        )
        tile_columns = min(columns.size, _MAX_TILE_COLUMNS)
        for part in make_slices(rows.size, max(self.tile_entry_count // tile_columns, 1)):
            for span in make_slices(columns.size, tile_columns):
                addend = self.tile.evaluate(xp, left[part, :], right[span, :]) @ c[span, ...]
                product[part, ...] += xp.astype(addend, xp.float64)
        return np.from_dlpack(product, device="cpu")
