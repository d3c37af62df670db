"""A folder of images, labelled by a list or by class subfolders."""

import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from calib.data.preprocess import Preprocess
from calib.data.sources.base import Request, Source, is_path
from calib.data.sources.label_list import IMAGE_SUFFIXES, read_label_list
from calib.errors import CalibWarning, DataError


def is_folder(data: Any) -> bool:
    return is_path(data) and Path(data).is_dir()


def open_folder(data: Any, request: Request) -> Source:
    return folder_source(Path(data), request.label_list, request.batch_size, Preprocess())


def folder_source(
    folder: Path, label_list: Path | None, batch_size: int, preprocess: Preprocess
) -> Source:
    """Images come in the order of the label list, or else sorted by path."""
    if not folder.is_dir():
        raise DataError(f"There is no folder {folder}.")
    if label_list is None and (folder / "labels.txt").is_file():
        label_list = folder / "labels.txt"
    files = _find_images(folder)
    if label_list is not None:
        files, labels = _listed(folder, files, label_list)
    elif files:
        labels = _subfolder_labels(folder, files)
    else:
        raise DataError(f"{folder} holds no images ({', '.join(IMAGE_SUFFIXES)}).")

    def batches() -> Iterator[np.ndarray]:
        # Pillow releases the GIL while it decodes and resizes.
        with ThreadPoolExecutor(min(batch_size, os.cpu_count() or 1)) as pool:
            for start in range(0, len(files), batch_size):
                group = files[start : start + batch_size]
                yield _stack(list(pool.map(partial(_load, preprocess), group)), group)

    return Source(batches, batch_size, num_samples=len(files), labels=labels)


def _find_images(folder: Path) -> list[Path]:
    """Hidden files and folders are left out: systems and notebooks keep copies in them."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(path for path in found if path.suffix.lower() in IMAGE_SUFFIXES)


def _listed(
    folder: Path, found: list[Path], label_list: Path
) -> tuple[list[Path], np.ndarray | None]:
    if not label_list.exists() and (folder / label_list).exists():
        label_list = folder / label_list
    labels = read_label_list(label_list, folder)
    if unlisted := [path for path in found if path not in labels]:
        warnings.warn(
            f"{len(unlisted)} image(s), such as {unlisted[0]}, are not in {label_list} "
            "and are left out.",
            CalibWarning,
            stacklevel=2,
        )
    return list(labels), np.array(list(labels.values()), np.int64)


def _subfolder_labels(folder: Path, files: list[Path]) -> np.ndarray | None:
    """Classes numbered by sorted subfolder name, as in torchvision's ImageFolder."""
    paths = [path.relative_to(folder).parts for path in files]
    classes = {name: index for index, name in enumerate(sorted({parts[0] for parts in paths}))}
    if len(classes) < 2 or any(len(parts) == 1 for parts in paths):
        return None
    if all(name.isdecimal() for name in classes):
        # Sorted as text, "10" would come before "2".
        classes = {name: int(name) for name in classes}
    return np.array([classes[parts[0]] for parts in paths], np.int64)


def _load(preprocess: Preprocess, path: Path) -> np.ndarray:
    from PIL import Image

    try:
        with Image.open(path) as image:
            return preprocess(image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"Cannot read the image {path}: {error}") from error


def _stack(samples: list[np.ndarray], files: list[Path]) -> np.ndarray:
    for sample, path in zip(samples, files, strict=True):
        if sample.shape != samples[0].shape:
            raise DataError(
                f"{files[0]} and {path} differ in size ({samples[0].shape} and {sample.shape}), "
                "so they cannot share a batch. Crop them, or use batch_size=1."
            )
    return np.stack(samples)
