"""Loaders of image folders."""

import os
from pathlib import Path

from calib.data.loader import BatchedDataLoader
from calib.data.preprocess import Preprocess
from calib.data.sources import images
from calib.data.sources.base import DEFAULT_BATCH_SIZE, check_count
from calib.data.stream import BatchedStreamLoader, Stream

_IMAGENET = Preprocess()


def image_folder(
    path: str | os.PathLike[str],
    *,
    labels: str | os.PathLike[str] | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    preprocess: Preprocess = _IMAGENET,
) -> BatchedDataLoader:
    """The images in a folder, labelled by `labels`, its `labels.txt` or its class subfolders."""
    check_count("batch_size", batch_size)
    label_list = None if labels is None else Path(labels)
    source = images.folder_source(Path(path), label_list, batch_size, preprocess)
    return BatchedStreamLoader(Stream(source), batch_size)
