"""Paddle's `val.bin`: an int64 count, that many float32 images, and their int64 labels."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from calib.data.sources.base import Source
from calib.data.sources.sampling import indexed_source
from calib.data.sources.unpacking import opened
from calib.errors import DataError

_SHAPE = (3, 224, 224)
_IMAGE_BYTES = 4 * math.prod(_SHAPE)


def open_file(path: Path, batch_size: int, seed: int) -> Source:
    with opened(path) as file:
        count = int.from_bytes(file.read(8), "little")
    size, expected = path.stat().st_size, 8 + count * (_IMAGE_BYTES + 8)
    if size != expected:
        raise DataError(
            f"{path} is cut off, or is not in the format of Paddle's val.bin: it begins with a "
            f"count of {count:,} images, which take {expected:,} bytes, but it has {size:,}."
        )
    labels = np.fromfile(path, "<i8", count, offset=8 + count * _IMAGE_BYTES)

    def read(rows: np.ndarray) -> Iterator[np.ndarray]:
        for start in range(0, len(rows), batch_size):
            # Mapped anew for each batch, so that pages already read do not stay resident.
            images = np.memmap(path, "<f4", "r", 8, (count, *_SHAPE))
            yield np.asarray(images[rows[start : start + batch_size]])

    return indexed_source(read, count, labels, batch_size, seed=seed, repeatable=True)
