"""Reading zip files of arrays, whose headers may claim any size."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from calib.files.paths import PathLike
from calib.files.reading import MIB, LimitError

# An archive may unpack to this much, plus so many times its own size.
FREE_MIB = 256
MAX_RATIO = 20


@contextmanager
def open_archive(path: PathLike) -> Iterator[zipfile.ZipFile]:
    """Open a zip file, or raise a `LimitError` if it would unpack to absurdly more than it is."""
    try:
        with zipfile.ZipFile(path) as archive:
            _check_sizes(archive.infolist(), Path(path).stat().st_size)
            yield archive
    except MemoryError:
        raise LimitError("it does not fit in memory") from None


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    with archive.open(name) as member:
        # Without a size, all is unpacked first, and only then cut to the size that was claimed.
        return member.read(archive.getinfo(name).file_size)


def read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Read a `.npy` member. NumPy would set memory aside for whatever shape its header claims."""
    with archive.open(name) as member:
        if np.lib.format.read_magic(member) != (1, 0):  # Later versions are for huge headers.
            raise ValueError(f"{name} is not a plain array")
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        if math.prod(shape) * max(dtype.itemsize, 1) > archive.getinfo(name).file_size:
            raise LimitError(f"{name} claims the shape {shape}, which is more than it holds")
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)


def _check_sizes(members: list[zipfile.ZipInfo], packed: int) -> None:
    # The other methods unpack a whole block at once, however large it turns out to be.
    if {member.compress_type for member in members} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        raise ValueError("it is compressed by another method than Deflate")
    unpacked, limit = sum(each.file_size for each in members), FREE_MIB * MIB + MAX_RATIO * packed
    if unpacked > limit:
        raise LimitError(
            f"it unpacks to {unpacked // MIB:,} MiB; the limit for its size is {limit // MIB:,} MiB"
        )
