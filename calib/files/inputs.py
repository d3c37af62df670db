"""The files that this process has read, and whether a write may replace one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from calib.files.paths import PathLike

# Each absolute path that was read, with the kind of write that may still replace it.
_inputs: dict[str, str | None] = {}
# Each file that was written, by its `_version`, with the kind of that write.
_outputs: dict[tuple[int, ...], str] = {}


def note_inputs(paths: Iterable[PathLike], *, replaceable_by: str | None = None) -> None:
    """Protect these files from every later write. The disk is not touched: there may be millions.

    `replaceable_by` lets through an `atomic_write` of that `kind`, for a result that users load,
    change and save again.
    """
    here = ""
    with suppress(FileNotFoundError):  # A deleted working folder holds no input.
        here = str(Path.cwd())
    absolute = (os.path.join(here, path) for path in paths)  # noqa: PTH118 (Path is far slower)
    _inputs.update(dict.fromkeys(absolute, replaceable_by))


def note_output(path: Path, kind: str) -> None:
    _outputs[_version(path.stat())] = kind


def input_at(target: Path, kind: str | None) -> str | None:
    """The input that a write of this kind would replace, under whatever name it was read."""
    try:
        existing = target.stat()
    except OSError:
        return None
    if kind and _outputs.get(_version(existing)) == kind:
        return None  # The same save made it, as when a notebook's cell is run again.
    for path, replaceable_by in _inputs.copy().items():
        if kind is None or replaceable_by != kind:
            with suppress(OSError, ValueError):
                if os.path.samestat(os.stat(path), existing):  # noqa: PTH116
                    return path
    return None


@contextmanager
def separate_inputs() -> Iterator[None]:
    """Keep what is read in the block apart, as if it ran in a process of its own."""
    earlier = _inputs.copy()
    _inputs.clear()
    try:
        yield
    finally:
        _inputs.clear()
        _inputs.update(earlier)


def _version(status: os.stat_result) -> tuple[int, ...]:
    """What changes when a file is replaced or edited."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
