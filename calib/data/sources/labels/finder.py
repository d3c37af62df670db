"""Find the files that a list means, though it was written on another system."""

import os
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from calib.data.sources.labels.splits import is_training
from calib.data.sources.labels.table import class_index
from calib.data.sources.listing import MAX_DEPTH, SAMPLE_SUFFIXES


class Finder:
    """Looks names up among `files`, the samples of `folder`."""

    def __init__(self, folder: Path, files: list[Path]) -> None:
        self.folder, self._files = folder, files
        self._depth = len(folder.parts)
        self._is_training = is_training(folder.absolute().parts)

    def matches(self, name: str) -> list[Path]:
        """The files that the name fits: exactly, or else in another case or spelled shorter."""
        if not name:
            return []
        name = name.replace("\\", "/")
        if exact := self.exactly(name):
            return [exact]
        if found := self._by_ending(name):
            return found
        # A spreadsheet saves the name 007 as the number 7.
        return self._numbered.get(class_index(name), [])

    def exactly(self, name: str) -> Path | None:
        # Path.is_file would raise for a heading that is too long to be a file name.
        if not os.path.isfile(path := self.folder / name):  # noqa: PTH113
            return None
        is_roundabout = name.startswith(("/", ".."))
        return self._resolved.get(path.resolve(), path) if is_roundabout else path

    def _by_ending(self, name: str) -> list[Path]:
        bare, suffix = _without_suffix(folded(name))
        parts = [part for part in bare.split("/") if part not in ("", ".")]
        for start in range(max(len(parts) - MAX_DEPTH, 0), len(parts)):
            files = self._endings.get("/".join(parts[start:]), [])
            files = [file for file in files if suffix in ("", file.suffix.lower())]
            if start:
                # The rest must be a file's whole path, or cat/1.jpg would be taken for dog/1.jpg.
                depth = self._depth + len(parts) - start
                files = [file for file in files if len(file.parts) == depth]
            if files:
                # Training and validation sets often use the same names for other images.
                clash = {is_training(parts[:start]), self._is_training} == {True, False}
                return [] if clash else files
        return []

    @cached_property
    def _endings(self) -> dict[str, list[Path]]:
        """Each file under its name and its longer paths, without its suffix."""
        found = defaultdict(list)
        for file in self._files:
            parts = _without_suffix(folded("/".join(file.parts[self._depth :])))[0].split("/")
            for start in range(len(parts)):
                found["/".join(parts[start:])].append(file)
        return found

    @cached_property
    def _numbered(self) -> dict[int | None, list[Path]]:
        found: dict[int | None, list[Path]] = defaultdict(list)
        for file in self._files:
            if file.stem.isdecimal():
                found[int(file.stem)].append(file)
        return found

    @cached_property
    def _resolved(self) -> dict[Path, Path]:
        root = self.folder.resolve()
        return {root.joinpath(*file.parts[self._depth :]): file for file in self._files}


def folded(name: str) -> str:
    """The same for names that differ only in letter case, or in how accents are stored."""
    return unicodedata.normalize("NFKC", name).casefold()


def _without_suffix(name: str) -> tuple[str, str]:
    cut = name.rfind(".") if name.endswith(SAMPLE_SUFFIXES) else len(name)
    return name[:cut], name[cut:]
