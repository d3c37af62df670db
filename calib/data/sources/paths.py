"""Open a file or a folder as the kind of data that it holds."""

from pathlib import Path
from typing import Any

from calib.data.sources import numpy_files, numpy_folder, paddle
from calib.data.sources.base import Request, Source, is_path
from calib.data.sources.images import idx, tfrecords
from calib.data.sources.images.collection import Images
from calib.data.sources.images.pipeline import Pipeline
from calib.data.sources.listing import label_files
from calib.data.sources.survey import Found, Kind, survey
from calib.errors import DataError, OptionError

__all__ = ["is_path", "open_found", "open_images", "open_path"]


def open_path(data: Any, request: Request) -> Source:
    return open_found(survey(Path(data)), request)


def open_found(found: Found, request: Request, seed: int = 0) -> Source:
    if found.kind.holds_images:
        images = open_images(found, request.label_list)
        return Pipeline(images, images.preprocess, request.batch_size, seed=seed).source()
    if found.kind is Kind.PADDLE:
        _refuse_list(found, request.label_list)
        return paddle.open_file(_only(found.files), request.batch_size, seed)
    if found.folder is None:
        return numpy_files.open_file(found.files[0], request)
    return numpy_folder.open_folder(found.folder, found.files, request, seed)


def open_images(found: Found, labels: Path | None, label_offset: int | None = None) -> Images:
    """`label_offset` is added to the labels, in place of what the format's custom adds."""
    if found.kind is Kind.RECORDS:
        _refuse_list(found, labels)
        return tfrecords.open_shards(found.files, label_offset)
    if found.kind is Kind.IDX:
        images = idx.open_images(_only(idx.without_packed_copies(found.files)), labels)
    elif found.kind is Kind.IMAGES and found.folder is not None:
        images = Images.of_files(*label_files(found.folder, found.files, labels))
    else:
        raise DataError(
            f"{found.folder or found.files[0]} holds arrays, which are fed to the model as they "
            "are. Read them with as_loader."
        )
    return images.shifted(label_offset or 0)


def _only(files: list[Path]) -> Path:
    if len(files) > 1:
        raise DataError(f"{files[0]} and {files[1]} are separate sets of samples. Give one file.")
    return files[0]


def _refuse_list(found: Found, label_list: Path | None) -> None:
    if label_list is not None:
        raise OptionError(f"{found.kind.value} hold their own labels, so {label_list} has no use.")
