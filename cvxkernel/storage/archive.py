"""Reading a ZIP archive of NumPy arrays in bounded memory, and replacing a file atomically."""

import io
import math
import os
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np

from cvxkernel._arrays import Array, require_memory
from cvxkernel.errors import FileError, StorageError

# `save` does not compress, so this limits only an archive that another tool has recompressed.
MAX_EXPANSION = 2**28  # bytes
# zipfile bounds the output of each read for these methods only.
_COMPRESSION_METHODS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED
_ZIP_PREFIX = b"PK\x03\x04"
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}


class ArchiveReader:
    """Reads each member at most once. A malformed archive raises ValueError or zipfile's errors."""

    def __init__(self, source: IO[bytes], max_expansion: float) -> None:
        file_size = source.seek(0, io.SEEK_END)
        self._archive = zipfile.ZipFile(source)
        members = self._archive.infolist()
        if any(member.compress_type not in _COMPRESSION_METHODS for member in members):
            raise ValueError("it uses a compression method other than deflate")
        if any(m.compress_type == zipfile.ZIP_STORED and m.file_size > file_size for m in members):
            raise ValueError("it declares a member that is larger than the file")
        expanded_size = sum(member.file_size for member in members)
        if expanded_size > file_size + max_expansion:
            raise StorageError(
                f"The file has {file_size} bytes and would expand to {expanded_size}, which adds "
                f"more than max_expansion={max_expansion}. Raise that limit if you trust the file."
            )
        require_memory(2.0 * expanded_size, "Loading the model", "Free some memory.")
        self._remaining_expansion = max_expansion - max(expanded_size - file_size, 0)
        self._unread = {member.filename: member for member in members}

    def read_bytes(self, name: str) -> bytes:
        if name not in self._unread:
            raise ValueError(f"its member {name} is missing, or is used twice")
        member = self._unread.pop(name)
        with self._archive.open(member) as stream:
            return stream.read(member.file_size + 1)  # reaching the end verifies the checksum

    def read_array(self, name: str) -> Array:
        content = self.read_bytes(name)
        _validate_array_header(name, content)
        return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)

    def validate_nested_archive(self, content: bytes) -> None:
        """Apply the same limits to an archive that another library will read."""
        nested = ArchiveReader(io.BytesIO(content), self._remaining_expansion)
        for name in list(nested._unread):
            member = nested.read_bytes(name)
            if member.startswith(np.lib.format.MAGIC_PREFIX):
                _validate_array_header(name, member)
            elif member.startswith(_ZIP_PREFIX):  # as a sparse matrix is stored
                nested.validate_nested_archive(member)
        self._remaining_expansion = nested._remaining_expansion


def _validate_array_header(name: str, content: bytes) -> None:
    """NumPy allocates what a header declares, so compare that with the member's size first."""
    stream = io.BytesIO(content)
    shape, _, dtype = _HEADER_READERS[np.lib.format.read_magic(stream)](stream)
    data_size = len(content) - stream.tell()
    if dtype.itemsize == 0 or math.prod(shape) * dtype.itemsize != data_size:
        raise ValueError(
            f"the header of {name} declares the shape {shape} of {dtype}, but {data_size} "
            f"bytes follow it"
        )


def require_regular_file(path: Path) -> None:
    """Refuse a device, FIFO, socket or directory: renaming destroys it, and opening may block."""
    if path.exists() and not path.is_file():
        raise FileError("it is not a regular file")


def replace_file(path: Path, write: Callable[[IO[bytes]], None]) -> None:
    """Write to a temporary file and rename it, so a failure leaves the previous file intact."""
    require_regular_file(path)
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as directory:
        temporary_path = Path(directory) / "model"
        with temporary_path.open("wb") as target:
            write(target)
            target.flush()
            os.fsync(target.fileno())
        if path.exists():
            temporary_path.chmod(path.stat().st_mode)
        temporary_path.replace(path)
