"""Find the samples in a folder, and their labels."""

import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from calib.data.sources.label_list import read_label_list
from calib.data.sources.numpy_files import open_npy
from calib.errors import CalibWarning, DataError
from calib.text import counted

LABEL_FILES = ("labels.txt", "labels.csv", "labels.tsv", "labels.npy")

# Systems and notebooks keep copies and thumbnails under such names.
_HIDDEN = (".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def find_files(folder: Path) -> list[Path]:
    """Every file at any depth, sorted by path. Links are followed, unless they lead back up."""
    return _walk(folder, (folder.resolve(),))


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> list[Path]:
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


def label_files(
    folder: Path, files: list[Path], label_list: Path | None
) -> tuple[list[Path], np.ndarray | None]:
    """The samples in order, labelled by the list, the folder's own list, or class subfolders."""
    if label_list is None:
        label_list = _own_list(folder)
    elif not label_list.exists() and (folder / label_list).exists():
        label_list = folder / label_list
    if label_list is None:
        return files, _subfolder_labels(folder, files)
    if label_list.suffix.lower() == ".npy":
        return files, _in_file_order(label_list, files)
    labels = read_label_list(label_list, folder, files)
    if unlisted := [path for path in files if path not in labels]:
        _warn(
            f"{label_list} does not list {counted(len(unlisted), 'file')}, such as {unlisted[0]}. "
            "Such files are left out."
        )
    return list(labels), np.array(list(labels.values()), np.int64)


def stack(samples: Sequence[np.ndarray], names: Sequence[object], advice: str) -> np.ndarray:
    for sample, name in zip(samples, names, strict=True):
        if sample.shape != samples[0].shape:
            raise DataError(
                f"{names[0]} and {name} differ in size ({samples[0].shape} and {sample.shape}), "
                f"so they cannot share a batch. {advice}"
            )
    return np.stack(samples)


def _own_list(folder: Path) -> Path | None:
    present = {path.name.lower(): path for path in folder.glob("[lL]*") if path.is_file()}
    return next((present[name] for name in LABEL_FILES if name in present), None)


def _in_file_order(path: Path, files: list[Path]) -> np.ndarray:
    labels = np.atleast_1d(open_npy(path)[...])
    if len(labels) != len(files):
        raise DataError(f"There are {len(labels)} labels in {path} for {len(files)} samples.")
    if files != sorted(files, key=_numeric_order):
        _warn(
            f"The labels in {path} go to the files as sorted by name, with 10 before 2. If they "
            "are in numeric order, pad the names with zeros or give a label list."
        )
    return labels


def _numeric_order(path: Path) -> list[str]:
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts]


def _subfolder_labels(folder: Path, files: list[Path]) -> np.ndarray | None:
    """Classes numbered by sorted subfolder name, as in torchvision's ImageFolder."""
    paths = [path.parts[len(folder.parts) :] for path in files]
    used = {parts[0] for parts in paths if len(parts) > 1}
    if len(used) < 2:
        return None
    if loose := [parts[0] for parts in paths if len(parts) == 1]:
        _warn(f"{folder / loose[0]} is in no subfolder, so the subfolders are not read as classes.")
        return None
    if all(name.isdecimal() for name in used):
        # Sorted as text, "10" would come before "2".
        return np.array([int(parts[0]) for parts in paths], np.int64)
    names = sorted(
        path.name
        for path in folder.iterdir()
        if path.is_dir() and not path.name.startswith(_HIDDEN)
    )
    if empty := [name for name in names if name not in used]:
        _warn(f"{folder / empty[0]} holds no samples, but is counted as a class.")
    classes = {name: index for index, name in enumerate(names)}
    return np.array([classes[parts[0]] for parts in paths], np.int64)


def _warn(message: str) -> None:
    warnings.warn(message, CalibWarning, stacklevel=3)
