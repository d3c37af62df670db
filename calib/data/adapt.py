"""The functions that make loaders."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from calib.data.fields import Fields, Key
from calib.data.loader import BatchedDataLoader, DataLoader
from calib.data.sources import open_source, synthetic
from calib.data.sources.base import DEFAULT_BATCH_SIZE, Request, Source, is_path
from calib.data.sources.labels.ordered import LIST_SUFFIXES, check_file_order, read_labels
from calib.data.sources.sampling import limited
from calib.data.sources.survey import survey
from calib.data.stream import BatchedStreamLoader, Stream, StreamLoader
from calib.data.targets import label_array
from calib.errors import DataError, OptionError, check_count
from calib.signature import TensorSpec

Inputs = Key | Sequence[Key] | Mapping[str, Key]


def as_loader(
    data: Any,
    *,
    batch_size: int | None = None,
    labels: Any = None,
    inputs: Inputs | None = None,
    transform: Callable[[Any], Any] | None = None,
    limit: int | None = None,
) -> DataLoader:
    """Wrap arrays, a path, a framework's dataset or loader, or any iterable of batches.

    Args:
        data: Arrays, `.npy` and `.npz` files, image folders and datasets hold samples. Lists and
            other iterables hold batches.
        batch_size: Samples per batch: by default 8 for samples, and unchanged for batches.
        labels: The key or position of the labels in a batch, an array of all labels, a `.npy`
            or text file of them, or a folder's label list, class list, COCO file, or folder of
            YOLO files or masks.
        inputs: The keys or positions of the inputs in a batch, or `{input name: key}`.
        transform: Applied to each batch as the source gives it, before its fields are picked.
        limit: The most samples to draw: the first, or from a folder or a data set's own files, a
            seeded sample that is spread over the classes.
    """
    options = (batch_size, labels, inputs, transform, limit)
    if isinstance(data, DataLoader) and all(option is None for option in options):
        return data
    stream = open_stream(
        data, batch_size=batch_size, labels=labels, inputs=inputs, transform=transform, limit=limit
    )
    if stream.batch_size is None:
        return StreamLoader(stream)
    return BatchedStreamLoader(stream, stream.batch_size)


def random_loader(
    inputs: Mapping[str, Any] | Sequence[TensorSpec],
    *,
    samples: int = 64,
    batch_size: int = DEFAULT_BATCH_SIZE,
    seed: int = 0,
) -> BatchedDataLoader:
    """Seeded noise, for timing and smoke tests: standard normal floats, and integers of 0 and 1.

    `inputs` is a model's input specs, or `{name: shape}` or `{name: (shape, dtype)}`. A shape is
    that of the model's input, so it starts with the batch axis, whose size is replaced.
    """
    check_count("samples", samples)
    check_count("batch_size", batch_size)
    source = synthetic.random_source(inputs, samples, batch_size, seed)
    return BatchedStreamLoader(Stream(source), batch_size)


def open_stream(
    data: Any,
    *,
    batch_size: int | None = None,
    labels: Any = None,
    inputs: Inputs | None = None,
    transform: Callable[[Any], Any] | None = None,
    limit: int | None = None,
) -> Stream:
    """The stream that `as_loader` wraps. Options add to those that `data` already has."""
    check_count("batch_size", batch_size, optional=True)
    check_count("limit", limit, optional=True)
    batch_size, limit = (None if n is None else int(n) for n in (batch_size, limit))  # For JSON.
    picked = [inputs] if isinstance(inputs, str | int) else inputs
    label_file = Path(labels) if is_label_file(labels, data) else None
    label_key = labels if isinstance(labels, str | int) and not label_file else None
    label_list = None
    if label_file and is_path(data) and Path(data).is_dir():
        label_list, labels = label_file, None

    if isinstance(data, StreamLoader):
        stream = data.stream
    else:
        keys = None if transform else _named_keys(picked, label_key)
        stream = Stream(
            open_source(data, Request(batch_size or DEFAULT_BATCH_SIZE, keys, label_list))
        )
    source = stream.source
    if label_key is not None:
        source = replace(source, labels=None)
    elif labels is not None:
        source = _relabel(source, label_file or label_array(labels))
    return Stream(
        limited(source, limit),
        transforms=(*stream.transforms, transform) if transform else stream.transforms,
        fields=Fields(
            stream.fields.inputs if picked is None else picked,
            stream.fields.labels if label_key is None else label_key,
        ),
        limit=min(filter(None, (limit, stream.limit)), default=None),
        regroup_to=batch_size or stream.regroup_to,
    )


def is_label_file(labels: Any, data: Any) -> bool:
    """Whether `labels` is a file, and not the key of a field, which is also a string."""
    if not isinstance(labels, str):
        return is_path(labels)
    if isinstance(data, Mapping) and labels in data:
        return False
    file = Path(labels)
    if is_path(data) and Path(data).is_dir():
        if file.is_dir() or (data / file).is_dir():  # Beside NumPy files, it is a key all the same.
            return survey(Path(data)).kind.holds_images
        return bool(file.suffix) or len(file.parts) > 1 or file.is_file() or (data / file).is_file()
    return file.suffix.lower() in (".npy", ".json", *LIST_SUFFIXES) or (
        bool(file.suffix) and file.is_file()
    )


def _named_keys(
    inputs: Sequence[Key] | Mapping[str, Key] | None, labels: Key | None
) -> list[str] | None:
    """The only fields that need reading, if the user named them."""
    if inputs is None:
        return None
    keys = list(inputs.values() if isinstance(inputs, Mapping) else inputs)
    keys += [] if labels is None else [labels]
    names = [key for key in keys if isinstance(key, str)]
    return names if names == keys else None


def _relabel(source: Source, given: Path | np.ndarray) -> Source:
    if source.shuffled:
        raise DataError(
            "The loader shuffles, so a separate array of labels would not match its samples. "
            "Put the labels in the dataset, or turn shuffling off."
        )
    count = None if source.by_model_rank else source.num_samples
    labels = read_labels(given, count) if isinstance(given, Path) else given
    if labels.ndim == 0:
        raise OptionError(f"`labels` must be a key, a position or an array, not {labels}.")
    if count not in (None, len(labels)):
        raise DataError(f"There are {len(labels)} labels for {count} samples.")
    check_file_order(labels, source.files, "the labels")
    return replace(source, labels=labels)
