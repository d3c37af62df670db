"""`.npy` and `.npz` files, mapped a batch at a time and never unpickled."""

import math
import re
import shutil
import struct
import tempfile
import tokenize
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from calib.data.sources.arrays import open_arrays, wanted_keys
from calib.data.sources.base import Request, Source
from calib.data.sources.unpacking import check_expansion, check_space
from calib.errors import DataError
from calib.files import note_inputs

# A zip member's own header ends with the lengths of the name and the extra field that follow it.
_MEMBER_HEADER = struct.Struct("<26xHH")
_DAMAGE = (
    *(ValueError, EOFError, SyntaxError),
    *(struct.error, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)
_ENCRYPTED = 1
_MAX_HEADER_BYTES = 10_000
_NUMPY_COMPRESSIONS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


class StoredArray:
    """An array in a file. Each read maps it anew, so pages already read do not stay resident."""

    def __init__(self, file: IO[bytes], start: int, name: str) -> None:
        """Takes over `file`, in which the array's header begins at `start`."""
        weakref.finalize(self, file.close)
        file.seek(start)
        is_first_version = npy.read_magic(file) == (1, 0)
        stated = file.read(2 if is_first_version else 4)
        if int.from_bytes(stated, "little") > _MAX_HEADER_BYTES:  # NumPy would read it all first.
            raise ValueError("its header is too long")
        file.seek(-len(stated), 1)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        try:
            self.shape, self._fortran, self._dtype = read_header(file)
        except (MemoryError, RecursionError):  # From Python's parser.
            raise ValueError("its header nests too deep") from None
        self._file, self._offset = file, file.tell()
        if self._dtype.hasobject:
            raise DataError(
                f"{name} holds pickled Python objects, which are unsafe to load. "
                "Save plain arrays: np.save(path, array) or np.savez(path, name=array)."
            )
        if file.seek(0, 2) < self._offset + math.prod(self.shape) * self._dtype.itemsize:
            raise DataError(f"{name} is cut off: it is too short for {list(self.shape)} values.")

    def __getitem__(self, rows: Any) -> np.ndarray:
        if 0 in self.shape:
            return np.empty(self.shape, self._dtype)[rows]
        flat = np.memmap(self._file, self._dtype, "r", self._offset, (math.prod(self.shape),))
        return np.array(flat.reshape(self.shape, order="F" if self._fortran else "C")[rows])


def open_file(path: Path, request: Request) -> Source:
    if path.suffix.lower() == ".npy":
        return open_arrays(open_npy(path), request)
    arrays = open_npz(path, request)
    source = open_arrays(arrays, request)
    if request.keys is None and is_unnamed(arrays):
        return replace(source, batches=lambda: (list(b.values()) for b in source.batches()))
    return source


def is_unnamed(names: Iterable[str]) -> bool:
    """Whether np.savez made these names up, so that only their order means anything."""
    return all(re.fullmatch(r"arr_\d+", name) for name in names)


def open_npy(path: Path) -> StoredArray:
    with _reading(path):
        return StoredArray(path.open("rb"), 0, str(path))


def open_npz(path: Path, request: Request) -> dict[str, StoredArray]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        names = wanted_keys(list(members), request)
        packed = [members[name] for name in names if members[name].compress_type]
        # zipfile reads no more than a member declares.
        unpacked_size = sum(member.file_size for member in packed)
        check_expansion(path, unpacked_size)
        check_space(path, unpacked_size)
        return {name: _open_member(path, archive, members[name]) for name in names}


def _open_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> StoredArray:
    name = f"{member.filename} in {path}"
    if member.flag_bits & _ENCRYPTED or member.compress_type not in _NUMPY_COMPRESSIONS:
        raise DataError(f"{name} is encrypted, or not compressed as np.savez_compressed does it.")
    if member.compress_type != zipfile.ZIP_STORED:
        unpacked = tempfile.TemporaryFile(prefix="calib-")  # noqa: SIM115
        with archive.open(member) as packed:
            shutil.copyfileobj(packed, unpacked)
        return StoredArray(unpacked, 0, name)
    with archive.open(member) as stored:
        while stored.read(2**22):
            pass  # zipfile compares the checksum at the end, and mapping the array would not.
    file = path.open("rb")
    file.seek(member.header_offset)
    skipped = sum(_MEMBER_HEADER.unpack(file.read(_MEMBER_HEADER.size)))
    return StoredArray(file, file.tell() + skipped, name)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    note_inputs([path])
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from error
    except _DAMAGE as error:
        raise DataError(f"{path} is damaged, or is not a {path.suffix} file: {error}") from error
