"""Outputs that are written into rather than replaced: pipes, devices and `/dev/stdout`."""

import errno
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from calib.errors import CalibError
from calib.files.paths import PathLike


def is_stream(path: PathLike) -> bool:
    with suppress(OSError):
        mode = Path(path).stat().st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode) or _standard_stream(path) is not None
    return False


def pour(file: Path, path: PathLike) -> None:
    """Copy a finished file into the stream at `path`."""
    with os.fdopen(_open(path), "wb") as stream, file.open("rb") as finished:
        shutil.copyfileobj(finished, stream)


def _open(path: PathLike) -> int:
    if (standard := _standard_stream(path)) is not None:
        return os.dup(standard)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        if error.errno == errno.ENXIO:  # A plain `open` would wait for a reader for ever.
            raise CalibError(f"cannot write {path}: nothing is reading from it") from error
        raise
    os.set_blocking(descriptor, True)
    return descriptor


def _standard_stream(path: PathLike) -> int | None:
    """The descriptor of stdout or stderr if `path` is one. A redirected log must be appended to."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), Path(path).stat()):
                return descriptor
    return None
