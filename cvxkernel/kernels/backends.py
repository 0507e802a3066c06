"""The back end that `device=` and `client=` select."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, cast

import scipy.sparse as sp

from cvxkernel._arrays import Matrix, require_choice, to_dense
from cvxkernel.errors import InputError, InputTypeError, SolverError
from cvxkernel.kernels.base import Kernel
from cvxkernel.kernels.tiles import make_tile
from cvxkernel.operators.base import KernelOperator
from cvxkernel.operators.device import DeviceOperator
from cvxkernel.operators.offloaded import Backend
from cvxkernel.operators.pairwise import PairwiseOperator
from cvxkernel.operators.sharded import ClusterBackend

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True, eq=False)
class DeviceBackend(Backend):
    xp: ModuleType

    def offload(self, local: PairwiseOperator) -> KernelOperator:
        tile = make_tile(cast(Kernel, local.kernel), to_dense(local.A), local.B)
        return DeviceOperator(local, tile, self.xp)


def make_backend(device: str, client: Client | None, kernel: Kernel, X: Matrix) -> Backend | None:
    """None for this process's CPU. An error if the back end cannot compute k(X, X)."""
    require_choice("device", device, ("cpu", "cuda"))
    if client is not None:
        if not all(hasattr(client, name) for name in ("scatter", "submit", "nthreads")):
            raise InputTypeError(f"client must be a dask.distributed.Client, not {client!r}.")
        if device != "cpu":
            raise InputError("Pass either client= or device=, not both.")
        return ClusterBackend(client)
    if device == "cpu":
        return None
    if sp.issparse(X):
        raise InputError("device= needs dense points. Pass X.toarray(), or use client=.")
    make_tile(kernel, X[:1], X[:1])  # refuses an unsupported kernel whatever the size of X
    return DeviceBackend(import_cuda_namespace())


def import_cuda_namespace() -> ModuleType:
    try:
        cupy = importlib.import_module("cupy")
        cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        raise SolverError(
            f'device="cuda" needs an NVIDIA GPU, its driver and CuPy. In a clone of cvxkernel, '
            f'run: pip install ".[cuda]". The cause was: {error}'
        ) from error
    return cupy
