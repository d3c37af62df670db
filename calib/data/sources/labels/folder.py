"""The labels of a folder's samples: from a list, or from the subfolders that hold them."""

import warnings
from pathlib import Path

import numpy as np

from calib.data.sources.labels.classes import MAX_CHARACTERS, ClassList
from calib.data.sources.labels.finder import Finder
from calib.data.sources.labels.ordered import annotates, check_file_order, read_column, read_labels
from calib.data.sources.labels.pairs import LabelList
from calib.data.sources.labels.splits import refuse_splits
from calib.data.sources.labels.table import SPACED, ListFile, names_a_sample, number
from calib.data.sources.listing import LABEL_FILES, subfolders
from calib.errors import CalibWarning, DataError
from calib.files import note_inputs
from calib.text import counted

Labelled = tuple[list[Path], np.ndarray | None]  # The samples in order, and their labels.


def label_files(folder: Path, files: list[Path], given: Path | None) -> Labelled:
    """Label the samples by the given file, the folder's own, or their subfolders."""
    path = given or _own_list(folder)
    if path is None:
        return files, _by_sorted_subfolder(folder, files)
    if path.suffix.lower() == ".npy" or annotates(path):
        return _in_file_order(files, read_labels(path, len(files)), path)

    listed, homes = ListFile(path), _homes(folder, files)
    names = set(filter(None, homes))
    lists_files = any(names_a_sample(listed.text(row)) for row in listed.head(SPACED[-1])[-3:])
    may_list_classes = names and not lists_files and listed.size <= MAX_CHARACTERS
    classes = ClassList(listed, names) if may_list_classes else None
    if classes and classes.is_likely:
        return files, _by_class_list(classes, files, homes, path)
    if (labels := LabelList(listed, Finder(folder, files)).read()) is not None:
        return _listed(labels, files, path)
    if (column := read_column(listed, len(files), alone=True)) is not None:
        return _in_file_order(files, column, path)

    refuse_splits(folder, names)
    if classes and classes.names_any:
        return files, _by_class_list(classes, files, homes, path)
    # A model's class names are often kept under this name, whatever the folder holds.
    if given is None and all(map(str.isdecimal, names)) and _only_names_classes(listed):
        if not names:
            _warn(f"{path} names classes but no files, so the samples have no labels.")
        return files, _by_sorted_subfolder(folder, files)
    raise DataError(
        f"{path} lists no image or subfolder of {folder}. Each line needs a file name and a class "
        "index, as in 'cat.jpg 281', or the name of a class's subfolder."
    )


def locate(given: Path, folder: Path) -> Path:
    """A label file may be named from the working folder, or from that of the samples."""
    return folder / given if not given.exists() and (folder / given).exists() else given


def has_classes(folder: Path, files: list[Path]) -> bool:
    """Whether the folder's own list or its subfolders give each sample a class."""
    homes = set(_homes(folder, files))
    if len(homes) > 1 and "" not in homes:
        return True
    path = _own_list(folder)
    return path is not None and (path.suffix == ".npy" or not _only_names_classes(ListFile(path)))


def _own_list(folder: Path) -> Path | None:
    present = {path.name.lower(): path for path in folder.glob("[lL]*") if path.is_file()}
    return next((present[name] for name in LABEL_FILES if name in present), None)


def _homes(folder: Path, files: list[Path]) -> list[str]:
    """For each file, the name of its subfolder, or an empty one."""
    depth = len(folder.parts)
    return [file.parts[depth] if len(file.parts) > depth + 1 else "" for file in files]


def _in_file_order(files: list[Path], labels: np.ndarray, path: Path) -> Labelled:
    check_file_order(labels, files, f"the labels in {path}")
    return files, labels


def _listed(labels: dict[Path, float], files: list[Path], path: Path) -> Labelled:
    note_inputs(labels)  # A list may name files outside the folder.
    if unlisted := [file for file in files if file not in labels]:
        _warn(
            f"{path} does not list {counted(len(unlisted), 'file')}, such as {unlisted[0]}. "
            "Such files are left out."
        )
    return list(labels), np.array(list(labels.values()))


def _only_names_classes(listed: ListFile) -> bool:
    """Whether the lines have no numbers, but for those that count them from 0."""
    rows = [row for row in listed.head(SPACED[-1]) if not listed.is_comment(row)]
    cells = (cell for row in rows for cell in " ".join(row.cells).replace(",", " ").split())
    numbers = [value for cell in cells if (value := number(cell.rstrip(":"))) is not None]
    return bool(rows) and numbers in ([], list(range(len(rows))))


def _by_class_list(
    classes: ClassList, files: list[Path], homes: list[str], path: Path
) -> np.ndarray:
    indices = classes.indices()
    if "" in homes:
        raise DataError(
            f"{files[homes.index('')]} is in no subfolder, so {path} gives it no class. Move it."
        )
    return np.array([indices[home] for home in homes], np.int64)


def _by_sorted_subfolder(folder: Path, files: list[Path]) -> np.ndarray | None:
    """Classes numbered by sorted subfolder name, as in torchvision's ImageFolder."""
    homes = _homes(folder, files)
    used = set(filter(None, homes))
    refuse_splits(folder, used)
    if len(used) < 2:
        return None
    if "" in homes:
        loose = files[homes.index("")]
        _warn(f"{loose} is in no subfolder, so the subfolders are not read as classes.")
        return None
    if all(name.isdecimal() for name in used):
        # Sorted as text, "10" would come before "2".
        return np.array([int(home) for home in homes], np.int64)
    last = max(used)
    if empty := [name for name in subfolders(folder) if name < last and name not in used]:
        _warn(
            f"{folder / empty[0]} holds no samples. It may or may not count as a class, so the "
            "samples have no labels. Remove it, or list the classes in order in labels.txt."
        )
        return None
    classes = {name: index for index, name in enumerate(sorted(used))}
    return np.array([classes[home] for home in homes], np.int64)


def _warn(message: str) -> None:
    warnings.warn(message, CalibWarning, stacklevel=3)
