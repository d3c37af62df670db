"""Unpack compressed data, within limits."""

import gzip
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from calib.errors import DataError

ALWAYS_ALLOWED = 256 * 2**20
MAX_RATIO = 100


def check_expansion(path: Path, size: int) -> None:
    """Refuse to unpack `size` bytes from `path`, if that is too many."""
    if size > max(ALWAYS_ALLOWED, MAX_RATIO * path.stat().st_size):
        raise DataError(
            f"{path} unpacks to {size:,} bytes or more. Beyond {ALWAYS_ALLOWED // 2**20} MiB, the "
            f"limit is {MAX_RATIO} times the file's size. If you trust it, save it uncompressed."
        )


def check_space(path: Path, size: int) -> None:
    if size > shutil.disk_usage(tempfile.gettempdir()).free:
        raise DataError(
            f"{path} unpacks to {size:,} bytes, more than {tempfile.gettempdir()} has free. "
            "Set TMPDIR to a larger disk."
        )


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(3) == b"\x1f\x8b\x08"


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """A file's bytes, whether or not it is gzipped."""
    try:
        with gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
            yield cast(IO[bytes], file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path} is damaged or cut off: {error}") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from error


def unpack(path: Path, into: IO[bytes]) -> None:
    """Append a gzipped file's contents to `into`."""
    size = 0
    with opened(path) as file:
        while chunk := file.read(2**22):
            check_expansion(path, size := size + len(chunk))
            into.write(chunk)
        into.flush()
