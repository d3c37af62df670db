"""Writing files so that a failure never leaves half of one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from calib.errors import CalibError
from calib.files.paths import PathLike, data_file


def check_writable(path: PathLike) -> None:
    """Refuse an output path now, rather than after the work that would fill it."""
    target = Path(path)
    if target.is_dir():
        raise CalibError(f"cannot write {target}: it is a folder")
    if not target.parent.is_dir():
        raise CalibError(f"cannot write {target}: there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK):
        raise CalibError(f"cannot write {target}: the folder {target.parent} is read-only")


@contextmanager
def atomic_write(path: PathLike, kind: str = "output") -> Iterator[Path]:
    """Give a scratch path to write to, which replaces `path` only if the block succeeds.

    Files written beside the scratch path, such as a model's external data, move too, and first.
    """
    check_writable(path)
    target = Path(path).resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".calib-", dir=target.parent) as folder:
            scratch = Path(folder, target.name)
            yield scratch
            _protect_other_weights(scratch, target)
            files = [*(set(scratch.parent.iterdir()) - {scratch}), scratch]
            for file in files:  # A full disk may show only now, so nothing has moved yet.
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
            for file in files:
                file.replace(target.with_name(file.name))
    except OSError as error:
        raise CalibError(f"cannot write {path}: {error.strerror or error}") from error


def _protect_other_weights(scratch: Path, target: Path) -> None:
    """A model that was renamed still reads its weights from a file with the old name."""
    weights = data_file(target)
    if data_file(scratch).exists() and weights.exists() and not target.exists():
        raise CalibError(
            f"cannot write {target}: {weights.name} exists and may hold another model's weights; "
            "choose another name, or delete it"
        )
