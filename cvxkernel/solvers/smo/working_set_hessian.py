"""The working set's block of Q, reused between iterations if that is faster than computing it."""

import numpy as np

from cvxkernel._arrays import Array
from cvxkernel._compiled import compile_loop
from cvxkernel._threads import make_slices, map_in_threads
from cvxkernel.operators.base import KernelOperator

# Both in the unit of `KernelOperator.entry_cost`: moving an entry, and an entry that is so costly
# that the block gets twice the capacity, since outgrowing the capacity recomputes every entry.
_MOVE_COST, _HIGH_ENTRY_COST = 50.0, 200.0
_CAPACITY_FACTOR, _COSTLY_CAPACITY_FACTOR = 1.2, 2.0  # the capacity, relative to the size
_TILE_SIZE = 256  # a square tile of float32 stays in the CPU cache while it is transposed
_CACHE_LINE_ENTRIES = 16


class WorkingSetHessian:
    """Slot k holds row `slot_rows[k]`, and Q's top left corner holds the slots' entries plus G G'.

    With `has_dummy`, slot 0 holds an extra row whose entries are 0, besides `max_size` others.
    """

    def __init__(self, operator: KernelOperator, G: Array, has_dummy: bool, max_size: int) -> None:
        self.operator, self.G, self.first_slot = operator, G.astype(np.float32), int(has_dummy)
        self.slot_rows = np.full(self.first_slot, len(G), dtype=np.intp)
        self.is_member = np.append(np.zeros(len(G), dtype=bool), has_dummy)
        self.max_slot_count = max_size + self.first_slot
        self._buffer, self.Q = np.zeros(0, np.float32), np.zeros((0, 0), np.float32)

    @property
    def rows(self) -> Array:
        """The working set, without the dummy."""
        return self.slot_rows[self.first_slot :]

    def update(self, new_rows: Array) -> None:
        """Remove the rows that `is_member` no longer marks, and add `new_rows`."""
        kept = self.slot_rows[self.is_member[self.slot_rows]]
        size, valid_count = kept.size + new_rows.size, 0
        move_count = new_rows.size + max(self.slot_rows.size - size, 0)
        if size > len(self.Q) or move_count * _MOVE_COST > kept.size * self.operator.entry_cost:
            self._allocate(size)
        else:
            targets, sources = np.empty((2, self.slot_rows.size), np.uint32)
            valid_count = _compact_slots(self.Q, self.slot_rows, self.is_member, targets, sources)
            kept = self.slot_rows[:valid_count]
        self.slot_rows = np.concatenate([kept, new_rows])
        if valid_count < size:
            self._compute_slots(valid_count)

    def _allocate(self, size: int) -> None:
        is_costly = self.operator.entry_cost >= _HIGH_ENTRY_COST
        factor = _COSTLY_CAPACITY_FACTOR if is_costly else _CAPACITY_FACTOR
        capacity = min(int(size * factor), self.max_slot_count)
        # An odd number of cache lines per row avoids cache conflicts along a column.
        stride = _CACHE_LINE_ENTRIES * ((capacity // _CACHE_LINE_ENTRIES + 1) | 1)
        if capacity * stride > self._buffer.size:
            # Grow the buffer 16-fold after its first allocation, to avoid repeated page faults.
            entry_count = capacity * stride * (16 if self._buffer.size else 2)
            max_entry_count = (self.max_slot_count + 2 * _CACHE_LINE_ENTRIES) ** 2
            self._buffer = np.empty(min(entry_count, max_entry_count), np.float32)
        self.Q = self._buffer[: capacity * stride].reshape(capacity, stride)

    def _compute_slots(self, first: int) -> None:
        """Compute the rows and columns of the slots from `first` on."""
        Q, size = self.Q, self.slot_rows.size
        # The dummy is computed as a copy of a real row, and then set to 0.
        indices = np.concatenate([self.rows[: self.first_slot], self.rows])

        def compute_strip(strip: slice) -> None:
            start, stop = first + strip.start, first + strip.stop
            rows, columns, block = indices[start:stop], indices[:stop], Q[start:stop]
            self.operator.compute_block(rows, columns, dtype=np.float32, out=block)
            if self.G.size:
                block[:, :stop] += np.dot(self.G[rows], self.G[columns].T)
            for tile in make_slices(start, _TILE_SIZE):
                Q[tile, start:stop] = block[:, tile].T

        map_in_threads(compute_strip, make_slices(size - first, _TILE_SIZE)[::-1])  # longest first
        Q[: self.first_slot, :size] = Q[:size, : self.first_slot] = 0


@compile_loop
def _compact_slots(Q: Array, rows: Array, is_member: Array, targets: Array, sources: Array) -> int:
    """Move the last members into the slots of removed rows, and return the member count."""
    size, slot, move_count = rows.size, 0, 0
    while slot < size:
        if is_member[rows[slot]]:
            slot += 1
            continue
        size -= 1
        if is_member[rows[size]]:
            targets[move_count], sources[move_count], rows[slot] = slot, size, rows[size]
            source, target, move_count = Q[size], Q[slot], move_count + 1
            for k in range(rows.size):
                target[k] = source[k]
    for slot in range(size):
        entries = Q[slot]
        for k in range(move_count):
            entries[targets[k]] = entries[sources[k]]
    return size
