"""The exceptions. Each derives from `CvxKernelError` and from the matching standard exception."""

from collections.abc import Iterator
from contextlib import contextmanager

import cvxpy.error


class CvxKernelError(Exception):
    """The base of every error that cvxkernel raises."""


class InputError(CvxKernelError, ValueError):
    """An argument has a wrong value or shape."""


class InputTypeError(InputError, TypeError):
    """An argument has a wrong type."""


class KernelError(InputError):
    """A kernel or matrix is not symmetric, positive semidefinite and finite."""


class ModelError(CvxKernelError, ValueError):
    """The requested operation is not defined for this problem."""


class NotConvexError(ModelError, cvxpy.error.DCPError):
    """An expression or problem does not follow the DCP rules."""


class IndefiniteError(KernelError, NotConvexError):
    """A kernel or matrix is not positive semidefinite."""


class ParameterError(ModelError, cvxpy.error.ParameterError):
    """A `cp.Parameter` has no value, or has changed since an object was built from it."""


class SolverError(CvxKernelError, cvxpy.error.SolverError):
    """A solver is missing, does not support the problem, or failed on it."""


class TooLargeError(SolverError, MemoryError):
    """The job would not fit in memory."""


class MissingExtraError(CvxKernelError, ImportError):
    """An optional dependency is not installed."""

    def __init__(self, package: str, extra: str) -> None:
        super().__init__(
            f'This needs {package}. In a clone of cvxkernel, run: pip install ".[{extra}]"'
        )


class StorageError(CvxKernelError, ValueError):
    """A model cannot be stored, or a file does not hold one that this version can read."""


class FileError(CvxKernelError, OSError):
    """A file cannot be written or read."""


class MissingFileError(FileError, FileNotFoundError):
    """There is no such file."""


@contextmanager
def translate_recursion_error() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ModelError("The expressions are nested too deeply to read.") from None
