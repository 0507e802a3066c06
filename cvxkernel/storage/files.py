"""`ck.save` and `ck.load`."""

import io
import json
import os
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import cvxpy as cp
import numpy as np

from cvxkernel._arrays import Array, require_type
from cvxkernel.errors import (
    CvxKernelError,
    FileError,
    InputError,
    InputTypeError,
    MissingFileError,
    StorageError,
    TooLargeError,
)
from cvxkernel.kernels.base import require_positive
from cvxkernel.losses.definition import Loss
from cvxkernel.storage.archive import (
    MAX_EXPANSION,
    ArchiveReader,
    replace_file,
    require_regular_file,
)
from cvxkernel.storage.codec import decode_value, encode_value
from cvxkernel.storage.composite import TrustedNames
from cvxkernel.storage.models import describe_model, restore_model
from cvxkernel.storage.schema import FORMAT_NAME, MAX_VERSION

_CORRUPTION_ERRORS = (
    zipfile.BadZipFile, zlib.error, OSError, EOFError, LookupError, ValueError, TypeError,
    AttributeError, RuntimeError, OverflowError, SyntaxError, struct.error, tokenize.TokenError,
    CvxKernelError,
)  # fmt: skip


def save(
    model: object, file: Any, expr: cp.Expression | None = None, *, trusted: TrustedNames = ()
) -> None:
    """Write a `Solution`, or a fitted estimator, Pipeline or search, to a path or a binary file.

    A solution keeps one function: `expr`, as `predict` takes it, or else the model's own.
    If the save fails, a file that was at the path before is left intact. A path that is not a
    regular file, such as a device or a FIFO, is refused. So is a model that `load` would refuse
    with the same `trusted`.
    """
    path = _convert_to_path(file, "write")
    _require_names(trusted)
    contents, version = describe_model(model, expr, trusted)
    arrays: list[Array] = []
    document = {"format": FORMAT_NAME, "version": version, "model": encode_value(contents, arrays)}

    def write_archive(target: IO[bytes]) -> None:
        with zipfile.ZipFile(target, "w") as archive:
            archive.writestr("model.json", json.dumps(document, allow_nan=False))
            for index, array in enumerate(arrays):
                with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)

    try:
        write_archive(file) if path is None else replace_file(path, write_archive)
    except OSError as error:
        raise FileError(
            f"The model could not be saved to {file}: {error.strerror or error}."
        ) from error


def _require_names(trusted: TrustedNames) -> None:
    require_type("trusted", trusted, list | tuple, "a list of qualified names")
    for name in trusted:
        require_type("Each entry of trusted", name, str, "a name such as 'module.Class'")


def _convert_to_path(file: Any, method: str) -> Path | None:
    """The path, or None for an open binary file that has the method."""
    if isinstance(file, str | bytes | os.PathLike):
        if "\0" in (name := os.fsdecode(file)):
            raise InputError(f"The path {name!r} has a null character.")
        return Path(name)
    if not hasattr(file, method) or isinstance(file, io.TextIOBase):
        raise InputTypeError(
            f"file must be a path or a file open in binary mode, not {type(file).__name__}."
        )
    if getattr(file, "closed", False):
        raise FileError("file is closed.")
    return None


def load(
    file: Any,
    loss: Loss | Sequence[Loss] | None = None,
    *,
    trusted: TrustedNames = (),
    max_expansion: float = MAX_EXPANSION,
) -> Any:
    """Read what `save` wrote. No code in the file is run.

    A file is refused if its contents exceed its own size by more than `max_expansion` bytes,
    256 MiB by default. `save` does not compress, so its files are always within that limit.

    An estimator with a loss of your own predicts without it. To fit it again, or for
    `predict_proba`, pass that loss, or a list of several, as `loss`; it gets the saved parameters.

    `trusted` lists the qualified names of further classes and functions that a Pipeline or search
    may import, such as a transformer of your own.
    """
    path = _convert_to_path(file, "read")
    losses: list[Any] = (
        [] if loss is None else list(loss) if isinstance(loss, list | tuple) else [loss]
    )
    for entry in losses:
        require_type("loss", entry, Loss, "a Loss or a list of them")
    _require_names(trusted)
    require_positive("max_expansion", max_expansion, or_zero=True)
    try:
        if path is not None:
            require_regular_file(path)
        with nullcontext(file) if path is None else path.open("rb") as source:
            archive = ArchiveReader(source, max_expansion)
            document = json.loads(archive.read_bytes("model.json"))
            if document["format"] != FORMAT_NAME:
                raise ValueError("it is in another format")
            if not isinstance(document["version"], int):
                raise ValueError(f"its version, {document['version']!r}, is not an integer")
            if document["version"] > MAX_VERSION:
                raise StorageError(
                    f"{file} has format version {document['version']}, and this cvxkernel reads up "
                    f"to version {MAX_VERSION}. Upgrade cvxkernel."
                )
            return restore_model(decode_value(document["model"], archive, losses), archive, trusted)
    except (StorageError, TooLargeError, ImportError):
        raise
    except (FileNotFoundError, PermissionError, FileError, io.UnsupportedOperation) as error:
        raise (MissingFileError if isinstance(error, FileNotFoundError) else FileError)(
            f"{file} could not be read: {error.strerror or error}."
        ) from error
    except _CORRUPTION_ERRORS as error:
        cause = f"the key {error} is missing or unknown" if isinstance(error, KeyError) else error
        raise StorageError(f"{file} is damaged, or is no saved cvxkernel model: {cause}") from error
