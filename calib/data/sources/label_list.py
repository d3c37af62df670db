"""Read a list of image files and their class indices."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from calib.errors import DataError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".jp2", ".pbm", ".pgm", ".pnm", ".ppm"),
)

_PADDING = " \t,;|\u00a0"
_SEPARATOR = r"[\s,;|]+"
_LABEL = r"""["']?(?P<label>\d+(?:\.\d+)?(?:[eE]\+?\d+)?)["']?"""
# The class is the last field or the first, so a file name may itself hold spaces and commas.
_ROWS = (
    re.compile(f"(?P<name>.+?){_SEPARATOR}{_LABEL}"),
    re.compile(f"{_LABEL}{_SEPARATOR}(?P<name>.+)"),
)


class _Finder:
    """Finds the files that a list means, though it was written on another system."""

    def __init__(self, folder: Path, files: list[Path]) -> None:
        self._folder, self._files = folder, files

    def matches(self, name: str) -> list[Path]:
        # Path.is_file would raise for a heading that is too long to be a file name.
        if os.path.isfile(exact := self._folder / name):  # noqa: PTH113
            return [exact]
        return self._by_ending.get(_folded(Path(name).parts), [])

    @cached_property
    def _by_ending(self) -> dict[str, list[Path]]:
        """Each file under its name and its longer paths, with its suffix and without."""
        found = defaultdict(list)
        base = self._folder.absolute().parts
        for path in self._files:
            parts = (*base, *path.parts[len(self._folder.parts) :])
            for start in range(len(base) - 1, len(parts)):
                found[_folded(parts[start:])].append(path)
                found[_folded((*parts[start:-1], path.stem))].append(path)
        return found


def read_label_list(path: Path, folder: Path, files: list[Path]) -> dict[Path, int]:
    """Each listed file and its class, in the order of the list. `files` are those of `folder`.

    Blank lines, `#` comments and headings above the first file are skipped.
    """
    labels: dict[Path, int] = {}
    finder = _Finder(folder, files)
    for number, line in enumerate(_read_lines(path), start=1):
        text = line.strip(_PADDING)
        readings = _readings(text)
        found = [(file, label) for name, label in readings for file in finder.matches(name)]
        if len(set(found)) > 1:
            raise DataError(
                f"{path}, line {number}: {text!r} could mean {found[0][0]} or {found[-1][0]}. "
                "Give the file's exact path."
            )
        if found:
            image, label = found[0]
            if labels.setdefault(image, label) != label:
                raise DataError(
                    f"{path}, line {number}: {image.name} has class {label} here, "
                    f"but class {labels[image]} on an earlier line."
                )
        elif text and not text.startswith("#") and (labels or _names_a_sample(text)):
            cause = "expected a file and a class index"
            if readings:
                cause = f"there is no file {folder / readings[0][0]}"
            raise DataError(f"{path}, line {number}: {cause}. The line is {text!r}.")
    if not labels:
        raise DataError(
            f"{path} lists no image of {folder}. Each line needs a file name and a class index, "
            "as in 'cat.jpg 281'."
        )
    return labels


def _read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise DataError(f"Cannot read the label list {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise DataError(f"The label list {path} is not UTF-8 text. Save it as UTF-8.") from error


def _readings(text: str) -> list[tuple[str, int]]:
    """The file names and classes that a line could mean."""
    rows = filter(None, (pattern.fullmatch(text) for pattern in _ROWS))
    # NumPy and spreadsheets write whole numbers as floats.
    numbers = ((row["name"], float(row["label"])) for row in rows)
    return [(_unquoted(name), int(n)) for name, n in numbers if n.is_integer() and n < 2**53]


def _folded(parts: tuple[str, ...]) -> str:
    return unicodedata.normalize("NFKC", "/".join(parts)).casefold()


def _unquoted(name: str) -> str:
    if len(name) > 1 and name[0] == name[-1] and name[0] in "\"'":
        name = name[1:-1].replace(name[0] * 2, name[0])
    return name.replace("\\", "/")


def _names_a_sample(text: str) -> bool:
    """Tells a faulty first row, which must not be lost, from a heading."""
    return any(suffix in text.lower() for suffix in (*IMAGE_SUFFIXES, ".npy", ".npz"))
