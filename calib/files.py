"""Writing files so that a failure never leaves half of one."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from calib.errors import CalibError

PathLike = str | os.PathLike[str]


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
def atomic_write(path: PathLike) -> Iterator[Path]:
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


def data_file(model: Path) -> Path:
    """Where the weights lie of a model that is too large for one file."""
    return model.with_name(f"{model.name}.data")


def write_json(path: PathLike, kind: str, version: int, content: dict[str, Any]) -> None:
    """Write a result, which may hold dataclasses, under the name and version of its format."""
    head = {"format": kind, "format_version": version}
    text = json.dumps(head | content, indent=2, allow_nan=False, default=asdict)
    with atomic_write(path) as scratch:
        scratch.write_text(text + "\n", encoding="utf-8")


def read_json(path: PathLike, kind: str, version: int, noun: str) -> dict[str, Any]:
    """Read what `write_json` wrote, in this version of the format or an earlier one."""
    try:
        saved = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise CalibError(f"cannot read {path}: {error.strerror or error}") from error
    except ValueError as error:
        raise CalibError(f"{path} is not a {noun}, or is cut off: {error}") from error
    if not isinstance(saved, dict) or saved.get("format") != kind:
        raise CalibError(f"{path} is not a {noun} that calib wrote")
    if not isinstance(saved.get("format_version"), int):
        raise CalibError(f"{path} is a damaged {noun}: it has no format_version")
    if saved["format_version"] > version:
        raise CalibError(f"{path} is in a newer format than this calib reads; upgrade it")
    return saved


def _protect_other_weights(scratch: Path, target: Path) -> None:
    """A model that was renamed still reads its weights from a file with the old name."""
    weights = data_file(target)
    if data_file(scratch).exists() and weights.exists() and not target.exists():
        raise CalibError(
            f"cannot write {target}: {weights.name} exists and may hold another model's weights; "
            "choose another name, or delete it"
        )
