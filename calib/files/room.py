"""Checking disk space for writers that cannot report running out of it."""

import errno
import shutil
import tempfile

from calib.errors import BackendError
from calib.files.reading import MIB

_CODE_BYTES = 8 * MIB


def require_room_to_link(weight_bytes: int) -> None:
    """LLVM ends the whole process if it cannot write an object file to the temporary folder."""
    folder, size = tempfile.gettempdir(), weight_bytes + _CODE_BYTES
    try:
        if shutil.disk_usage(folder).free < size:
            raise OSError(errno.ENOSPC, "No space left on device")
        with tempfile.TemporaryFile(buffering=0) as file:
            file.truncate(size)  # Takes no space, but meets any limit on the size of a file.
    except OSError as error:
        raise BackendError(
            f"linking needs {size // MIB:,} MiB in {folder}: {error.strerror}. "
            "TMPDIR can name another folder"
        ) from error
