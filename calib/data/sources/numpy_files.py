"""`.npy` and `.npz` files, mapped a batch at a time and never unpickled."""

import math
import re
import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from calib.data.sources.arrays import open_arrays, wanted_keys
from calib.data.sources.base import Request, Source, is_path
from calib.errors import DataError

# A zip member's own header ends with the lengths of the name and the extra field that follow it.
_MEMBER_HEADER = struct.Struct("<26xHH")


class StoredArray:
    """An array in a file. Each read maps it anew, so pages already read do not stay resident."""

    def __init__(self, file: IO[bytes], start: int, name: str) -> None:
        """Takes over `file`, in which the array's header begins at `start`."""
        weakref.finalize(self, file.close)
        file.seek(start)
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self.shape, self._fortran, self._dtype = read_header(file)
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


def is_file(data: Any) -> bool:
    """Every path that no earlier source took, so that a wrong one is explained here."""
    return is_path(data)


def open_file(data: Any, request: Request) -> Source:
    path = Path(data)
    if not path.exists():
        raise DataError(f"There is no file or folder {path}.")
    if path.suffix.lower() == ".npy":
        return open_arrays(open_npy(path), request)
    if path.suffix.lower() != ".npz":
        raise DataError(f"Cannot read {path}: expected a .npy or .npz file, or an image folder.")
    arrays = _open_npz(path, request)
    source = open_arrays(arrays, request)
    if request.keys is None and all(re.fullmatch(r"arr_\d+", name) for name in arrays):
        # np.savez made these names up, so only their order means anything.
        return replace(source, batches=lambda: (list(b.values()) for b in source.batches()))
    return source


def open_npy(path: Path) -> StoredArray:
    with _reading(path):
        return StoredArray(path.open("rb"), 0, str(path))


def _open_npz(path: Path, request: Request) -> dict[str, StoredArray]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        names = wanted_keys(list(members), request)
        return {name: _open_member(path, archive, members[name]) for name in names}


def _open_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> StoredArray:
    name = f"{member.filename} in {path}"
    if member.compress_type != zipfile.ZIP_STORED:
        unpacked = tempfile.TemporaryFile(prefix="calib-")  # noqa: SIM115
        with archive.open(member) as packed:
            shutil.copyfileobj(packed, unpacked)
        return StoredArray(unpacked, 0, name)
    file = path.open("rb")
    file.seek(member.header_offset)
    skipped = sum(_MEMBER_HEADER.unpack(file.read(_MEMBER_HEADER.size)))
    return StoredArray(file, file.tell() + skipped, name)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, EOFError, struct.error, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path} is damaged, or is not a {path.suffix} file: {error}") from error
