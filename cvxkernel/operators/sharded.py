"""Kernel products sharded by rows over a Dask cluster."""

from __future__ import annotations

import threading
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from cvxkernel._arrays import Array
from cvxkernel.operators.base import KernelOperator
from cvxkernel.operators.offloaded import Backend, OffloadedOperator
from cvxkernel.operators.pairwise import PairwiseOperator

if TYPE_CHECKING:
    from distributed import Client, Future

_MAX_DISTRIBUTION_COUNT = 3  # times in a row that all copies of the points may be lost


@dataclass(frozen=True, eq=False)
class ClusterBackend(Backend):
    client: Client

    def offload(self, local: PairwiseOperator) -> KernelOperator:
        return ShardedOperator(local, self.client)


class ShardedOperator(OffloadedOperator):
    """Every worker holds the points, so any of them can compute the shard of a lost one.

    Without a running client or a worker, products are computed locally.
    """

    min_offloaded_cost = 5e8  # about 15 ms

    def __init__(self, local: PairwiseOperator, client: Client) -> None:
        super().__init__(local)
        self.client, self._lock = client, threading.Lock()
        self._remote: Future | None = None

    def multiply_offloaded(
        self, rows: Array, columns: Array, weights: Array, dtype: DTypeLike
    ) -> Array:
        index_type = np.min_scalar_type(max(self.shape))
        arguments = columns.astype(index_type), weights, dtype
        for _ in range(_MAX_DISTRIBUTION_COUNT):
            thread_count = self.client.status == "running" and sum(self.client.nthreads().values())
            if not thread_count:
                break
            shards, remote = (
                np.array_split(rows.astype(index_type), thread_count),
                self._distribute(),
            )
            futures = [
                self.client.submit(_multiply_shard, remote, shard, *arguments, pure=False)
                for shard in shards
            ]
            try:
                return np.concatenate(self.client.gather(futures))
            except CancelledError:  # the last worker that held the points has gone
                self._remote = None
        return self.local.multiply_block(rows, columns, weights, dtype)

    def _distribute(self) -> Future:
        """The local operator on the workers. A worker that joins later gets it from its peers."""
        with self._lock:
            if self._remote is None or self._remote.status != "finished":
                self._remote = self.client.scatter(self.local, broadcast=True, hash=False)
            return self._remote


def _multiply_shard(
    operator: KernelOperator, rows: Array, columns: Array, weights: Array, dtype: DTypeLike
) -> Array:
    return operator.multiply_block(rows.astype(np.intp), columns.astype(np.intp), weights, dtype)
