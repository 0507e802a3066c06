"""Compilation with numba. Importing numba is slow, so import this only from lazy modules."""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core import caching, serialize

_OPTIONS = {
    "nogil": True,
    # Not "reassoc": the exponential depends on the order of its additions. Not "nnan" or "ninf":
    # they make a comparison with a diverged iterate undefined, and with it any index.
    "fastmath": {"contract", "nsz", "arcp"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}


class _ChecksummedFormat(caching.CompileResultCacheImpl):
    """Cache entries with a checksum, because loading corrupt machine code crashes the process."""

    def reduce(self, result: Any) -> tuple[int, bytes]:
        payload = serialize.dumps(super().reduce(result))
        return zlib.crc32(payload), payload

    def rebuild(self, target_context: Any, entry: tuple[int, bytes]) -> Any:
        checksum, payload = entry
        if zlib.crc32(payload) != checksum:
            raise OSError("The checksum of a numba cache entry does not match its payload.")
        return super().rebuild(target_context, pickle.loads(payload))


class _BestEffortCache(caching.FunctionCache):
    """A disk cache in which an unreadable entry is a cache miss and a failed write is ignored."""

    _impl_class = _ChecksummedFormat

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # unpickling a corrupt file can raise any type
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):  # saving reads the index first, which may still be corrupt
            super().save_overload(signature, result)


def compile_loop(function: Callable[..., Any]) -> Any:
    """The function in machine code that releases the GIL, cached on disk where that is possible."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # numba found no writable cache directory
        dispatcher._cache = _BestEffortCache(function)
    return dispatcher


def compile_subroutine(function: Callable[..., Any]) -> Any:
    """A function that only compiled code calls, and that is cached as a part of its callers."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)
