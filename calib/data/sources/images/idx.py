"""MNIST's idx files, plain or gzipped."""

import math
import re
import struct
from pathlib import Path

import numpy as np

from calib.data.preprocess import Preprocess
from calib.data.sources.images.collection import Images
from calib.data.sources.labels.ordered import LIST_SUFFIXES, read_labels
from calib.data.sources.unpacking import check_expansion, is_gzipped, opened
from calib.errors import DataError
from calib.files import note_inputs

_UNSIGNED_BYTES = b"\0\0\x08"
_ZERO_TO_ONE = Preprocess(resize=None, crop=None, mean=(0,), std=(1,))


def is_images(path: Path) -> bool:
    if not path.is_file():
        return False
    if "idx3-ubyte" in path.name.lower():
        return True
    try:
        with opened(path) as file:
            return file.read(4) == _UNSIGNED_BYTES + b"\3"
    except DataError:
        return False


def without_packed_copies(files: list[Path]) -> list[Path]:
    """torchvision keeps each download beside what it unpacked."""
    return [path for path in files if path.suffix != ".gz" or path.with_suffix("") not in files]


def open_images(path: Path, label_file: Path | None) -> Images:
    pixels = _read(path, axes=3)
    labels = None
    if label_file := label_file or _labels_beside(path):
        if label_file.suffix.lower() in (".npy", *LIST_SUFFIXES):
            labels = read_labels(label_file, len(pixels))
        else:
            labels = _read(label_file, axes=1).astype(np.int64)
        if len(labels) != len(pixels):
            raise DataError(
                f"There are {len(labels)} labels in {label_file} for {len(pixels)} images."
            )
    return Images(
        len(pixels), pixels.__getitem__, lambda row: f"{row + 1} of {path}", labels, _ZERO_TO_ONE
    )


def _labels_beside(path: Path) -> Path | None:
    name = re.sub(r"\.gz$", "", path.name.lower())
    wanted = name.replace("images", "labels").replace("idx3", "idx1")
    matches = (p for p in path.parent.iterdir() if p.name.lower() in (wanted, f"{wanted}.gz"))
    return min(filter(Path.is_file, matches), default=None) if wanted != name else None


def _read(path: Path, axes: int) -> np.ndarray:
    note_inputs([path])
    with opened(path) as file:
        header = file.read(4 + 4 * axes)
        if header[:4] != _UNSIGNED_BYTES + bytes([axes]) or len(header) < 4 + 4 * axes:
            raise DataError(f"{path} is not an idx file of {'images' if axes == 3 else 'labels'}.")
        shape = struct.unpack(f">{axes}I", header[4:])
        size = math.prod(shape)
        if not size:
            raise DataError(f"{path} is empty: its shape is {list(shape)}.")
        if is_gzipped(path):
            check_expansion(path, size)
            values = np.frombuffer(file.read(size + 1), np.uint8)
        else:
            values = np.memmap(path, np.uint8, "r")[len(header) :]
    if len(values) != size:
        raise DataError(f"{path} is cut off or damaged: it does not hold {list(shape)} values.")
    return values.reshape(shape)
