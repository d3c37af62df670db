"""Compiled models kept on disk. Whatever goes wrong with it only costs a compilation.

A library's name is the digest of all that went into it, and then the digest of its own bytes. So a
damaged file is never loaded, and processes that write at once leave whole, equivalent files.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import tvm

from calib.backends.tvm.coverage import Coverage
from calib.backends.tvm.cpu import Cpu
from calib.errors import BackendError
from calib.files import data_file

_LARGEST_GRAPH = 2**30  # A library cannot hold much more.
_KEPT_BYTES = 4 * 2**30
_CHECKED = (".checked", ".checked-unusual")


class LinkError(BackendError):
    """The model may be fine, but no library could be made of it."""


class Cache:
    """The libraries of one graph. `CALIB_CACHE_DIR` says where; if it is empty, there are none."""

    def __init__(self, graph: Path, cpu: Cpu) -> None:
        self._folder, self._choices = _folder(), sorted(cpu.choices.items())
        files = [file for file in (graph, data_file(graph)) if file.exists()]
        if sum(file.stat().st_size for file in files) > _LARGEST_GRAPH:
            self._folder = None
        if self._folder is not None:
            self._identity = (
                _graph_digest(tuple(map(_stamp, files))),
                str(cpu.target),
                tvm.__version__,
                _own_sources(),
            )

    def library(self, coverage: Coverage, write: Callable[[Path], None]) -> Any | None:
        """The library for these shapes, made by `write` if need be; `None` without a cache."""
        if self._folder is None:
            return None
        key = self._key(coverage)
        try:
            path = _find(self._folder, key) or _add(self._folder, key, write)
            return tvm.runtime.load_module(str(path))
        except (OSError, RuntimeError, ValueError, LinkError):
            return None

    def check_mark(self, coverage: Coverage, unusual: bool = False) -> Path | None:
        """The file that records that the library passed its check, at opt or other shapes."""
        if self._folder is None:
            return None
        key = self._key(coverage)
        mark = self._folder / f"{key}{_CHECKED[unusual]}"
        try:
            if mark.exists() and _find(self._folder, key) is None:
                mark.unlink()
        except OSError:
            return None
        return mark

    @property
    def choices_file(self) -> Path | None:
        """Where tuning keeps its choices."""
        return self._folder and self._folder / f"{_text_digest(self._identity)}.choices"

    def _key(self, coverage: Coverage) -> str:
        return _text_digest((self._identity, coverage, self._choices))


def _find(folder: Path, key: str) -> Path | None:
    for path in folder.glob(f"{key}-*.so"):
        is_whole = path.stem == f"{key}-{_digest([path])}"
        with contextlib.suppress(OSError):  # The cache may be read-only.
            path.touch() if is_whole else path.unlink()
        if is_whole:
            return path
    return None


def _add(folder: Path, key: str, write: Callable[[Path], None]) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".calib-", dir=folder) as scratch:
        written = Path(scratch, "model.so")
        write(written)
        with contextlib.suppress(OSError):  # Another process may be making room too.
            _make_room(folder, written.stat().st_size)
        return written.replace(folder / f"{key}-{_digest([written])}.so")


def _make_room(folder: Path, size: int) -> None:
    ours = folder.glob(f"{'[0-9a-f]' * 32}-*.so")
    for path in sorted(ours, key=lambda path: -path.stat().st_mtime):
        size += path.stat().st_size
        if size > _KEPT_BYTES:
            path.unlink()
            for suffix in _CHECKED:
                path.with_name(path.name.partition("-")[0] + suffix).unlink(missing_ok=True)


def _folder() -> Path | None:
    if (chosen := os.environ.get("CALIB_CACHE_DIR")) is not None:
        return Path(chosen, "tvm") if chosen else None
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "calib", "tvm")
    except RuntimeError:  # A container's user may have no home.
        return None


@functools.cache
def _own_sources() -> str:
    """A digest of the compiler's sources, so that editing a kernel invalidates the cache."""
    folders = (Path(__file__).parent, Path(__file__).parents[1] / "rewrites")
    files = (file for folder in folders for file in folder.rglob("*"))
    return _digest(sorted(file for file in files if file.suffix in (".py", ".cc")))


def _stamp(path: Path) -> tuple[Path, int, int]:
    status = path.stat()
    return path, status.st_size, status.st_mtime_ns


@functools.lru_cache(maxsize=16)
def _graph_digest(stamps: tuple[tuple[Path, int, int], ...]) -> str:
    """A digest of the graph's files, cached while they are unchanged, as weights are large."""
    return _digest(path for path, _, _ in stamps)


def _text_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _digest(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
    return digest.hexdigest()[:32]
