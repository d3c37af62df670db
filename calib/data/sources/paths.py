"""Open a file or a folder as the kind of data that it holds."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from calib.data.sources import numpy_files, numpy_folder, paddle
from calib.data.sources.annotations.search import find_annotations, named_annotations
from calib.data.sources.base import Request, Source, is_path
from calib.data.sources.images import idx, tfrecords
from calib.data.sources.images.collection import Images
from calib.data.sources.images.pipeline import Pipeline
from calib.data.sources.labels.folder import label_files, locate
from calib.data.sources.labels.ordered import annotates, read_labels
from calib.data.sources.survey import Found, Kind, survey
from calib.errors import CalibWarning, DataError
from calib.text import counted

__all__ = ["is_path", "open_found", "open_images", "open_path"]


def open_path(data: Any, request: Request) -> Source:
    return open_found(survey(Path(data)), request)


def open_found(found: Found, request: Request, seed: int = 0) -> Source:
    if found.kind.holds_images:
        images = open_images(found, request.label_list)
        return Pipeline(images, images.preprocess, request.batch_size, seed=seed).source()
    found, labels = _set_apart(found, request.label_list)
    if found.kind is Kind.PADDLE:
        source = paddle.open_file(_only(found.files), request.batch_size, seed)
        return replace(source, labels=read_labels(labels, source.num_samples)) if labels else source
    if found.folder is None:
        return numpy_files.open_file(found.files[0], request)
    return numpy_folder.open_folder(
        found.folder, found.files, replace(request, label_list=labels), seed
    )


def open_images(found: Found, labels: Path | None, label_offset: int | None = None) -> Images:
    """`label_offset` is added to the labels, in place of what the format's custom adds."""
    found, labels = _set_apart(found, labels)
    if found.kind is Kind.RECORDS:
        if labels is None:
            return tfrecords.open_shards(found.files, label_offset)
        images = tfrecords.open_shards(found.files, 0)
        images = replace(images, labels=read_labels(labels, images.count))
    elif found.kind is Kind.IDX:
        images = idx.open_images(_only(idx.without_packed_copies(found.files)), labels)
    elif found.kind is Kind.IMAGES and found.folder is not None:
        images = _labelled_images(found.folder, found.files, labels)
    else:
        raise DataError(
            f"{found.folder or found.files[0]} holds arrays, which are fed to the model as they "
            "are. Read them with as_loader."
        )
    return images.shifted(label_offset or 0)


def _labelled_images(folder: Path, files: list[Path], labels: Path | None) -> Images:
    if labels is None:
        annotations = find_annotations(folder, files)
    else:
        annotations = named_annotations(labels, folder, files) if annotates(labels) else None
    if annotations is None:
        return Images.of_files(*label_files(folder, files, labels))
    return replace(Images.of_files(annotations.files, None), annotate=annotations.read)


def _set_apart(found: Found, labels: Path | None) -> tuple[Found, Path | None]:
    """Find the label file, which is no sample though it may lie among them."""
    if found.folder is None:
        return found, labels
    labels = labels and locate(labels, found.folder)

    def is_sample(path: Path) -> bool:
        return not (labels and path.name == labels.name and path.resolve() == labels.resolve())

    if left_out := list(filter(is_sample, found.left_out)):
        warnings.warn(
            f"{found.folder} is read for its {found.kind.value}, which leaves out "
            f"{counted(len(left_out), 'file')} in other formats, such as {left_out[0]}.",
            CalibWarning,
            stacklevel=2,
        )
    if not (files := list(filter(is_sample, found.files))):
        raise DataError(f"{found.folder} holds labels, but no samples.")
    return replace(found, files=files), labels


def _only(files: list[Path]) -> Path:
    if len(files) > 1:
        raise DataError(f"{files[0]} and {files[1]} are separate sets of samples. Give one file.")
    return files[0]
