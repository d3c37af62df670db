"""Find the files in a folder."""

import os
from pathlib import Path

from calib.errors import DataError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".jp2", ".pbm", ".pgm", ".pnm", ".ppm"),
)
SAMPLE_SUFFIXES = (*IMAGE_SUFFIXES, ".npy", ".npz")
LABEL_FILES = ("labels.txt", "labels.csv", "labels.tsv", "labels.npy")
MAX_DEPTH = 32

# Systems and notebooks keep copies and thumbnails under such names.
_HIDDEN = (".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def find_files(folder: Path) -> list[Path]:
    """Every file at any depth, sorted by path. Links are followed, unless they lead back up."""
    return _walk(folder, (folder.resolve(),))


def subfolders(folder: Path) -> list[str]:
    visible = (path for path in folder.iterdir() if not path.name.startswith(_HIDDEN))
    return sorted(path.name for path in visible if path.is_dir())


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> list[Path]:
    if len(ancestors) > MAX_DEPTH:
        raise DataError(f"{folder} is nested too deep: the limit is {MAX_DEPTH} folders.")
    try:
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
    except OSError as error:
        raise DataError(f"Cannot read the folder {folder}: {error.strerror}.") from error
    found = []
    for entry in entries:
        if entry.name.startswith(_HIDDEN):
            continue
        path = folder / entry.name
        if not entry.is_dir():
            found.append(path)
        elif (real := path.resolve()) not in ancestors:
            found += _walk(path, (*ancestors, real))
    return found
