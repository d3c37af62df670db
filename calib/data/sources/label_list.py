"""Read a list of image files and their class indices."""

import os
import re
from pathlib import Path

from calib.errors import DataError

IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")

_PADDING = " \t,;|\u00a0"
_SEPARATOR = r"[\s,;|]+"
_LABEL = r"""["']?(?P<label>\d+(?:\.\d+)?(?:[eE]\+?\d+)?)["']?"""
# The class is the last field or the first, so a file name may itself hold spaces and commas.
_ROWS = (
    re.compile(f"(?P<name>.+?){_SEPARATOR}{_LABEL}"),
    re.compile(f"{_LABEL}{_SEPARATOR}(?P<name>.+)"),
)


def read_label_list(path: Path, folder: Path) -> dict[Path, int]:
    """Each image under `folder` and its class, in the order of the list.

    Blank lines, `#` comments and headings above the first image are skipped.
    """
    labels: dict[Path, int] = {}
    for number, line in enumerate(_read_lines(path), start=1):
        text = line.strip(_PADDING)
        image, label = _parse_row(text, folder) or (None, 0)
        # Path.is_file would raise for a heading that is too long to be a file name.
        if image and os.path.isfile(image):  # noqa: PTH113
            if labels.setdefault(image, label) != label:
                raise DataError(
                    f"{path}, line {number}: {image.name} has class {label} here, "
                    f"but class {labels[image]} on an earlier line."
                )
        elif text and not text.startswith("#") and (labels or _names_an_image(text)):
            cause = f"there is no file {image}" if image else "expected a file and a class index"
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


def _parse_row(text: str, folder: Path) -> tuple[Path, int] | None:
    for pattern in _ROWS:
        row = pattern.fullmatch(text)
        # NumPy and spreadsheets write whole numbers as floats.
        if row and (label := float(row["label"])).is_integer() and label < 2**53:
            return _image_path(folder, row["name"]), int(label)
    return None


def _image_path(folder: Path, name: str) -> Path:
    if len(name) > 1 and name[0] == name[-1] and name[0] in "\"'":
        name = name[1:-1].replace(name[0] * 2, name[0])
    return folder / name.replace("\\", "/")


def _names_an_image(text: str) -> bool:
    """Tells a faulty first row, which must not be lost, from a heading."""
    return any(suffix in text.lower() for suffix in IMAGE_SUFFIXES)
