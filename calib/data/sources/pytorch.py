"""torch and torchvision datasets and loaders. torch is never imported: its users already have."""

import sys
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from calib.data.conform import to_array
from calib.data.sources.base import Request, Source, known_length
from calib.errors import DataError


def is_loader(data: Any) -> bool:
    return _is_a(data, "DataLoader")


def open_loader(loader: Any, request: Request) -> Source:
    # An iterable dataset's length is a hint only: each worker may yield all of it.
    counted = not _is_a(loader.dataset, "IterableDataset")
    samples = known_length(loader.sampler) if counted and loader.batch_size else None
    if samples is not None and loader.drop_last:
        samples -= samples % loader.batch_size
    random_samplers = ("RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")
    return Source(
        lambda: loader,
        loader.batch_size,
        num_batches=known_length(loader) if counted else None,
        num_samples=samples,
        ends_with_labels=True,
        shuffled=any(_is_a(loader.sampler, sampler) for sampler in random_samplers),
    )


def is_dataset(data: Any) -> bool:
    return _is_a(data, "Dataset")


def open_dataset(dataset: Any, request: Request) -> Source:
    count = None if _is_a(dataset, "IterableDataset") else known_length(dataset)

    def batches() -> Iterator[Any]:
        samples = iter(dataset) if count is None else (dataset[i] for i in range(count))
        while group := list(islice(samples, request.batch_size)):
            yield _collate(group)

    return Source(batches, request.batch_size, num_samples=count, ends_with_labels=True)


def _is_a(value: Any, class_name: str) -> bool:
    module = sys.modules.get("torch.utils.data")
    return module is not None and isinstance(value, getattr(module, class_name))


def _collate(samples: list[Any]) -> Any:
    """Stack each field. Unlike torch's own function, this takes PIL images and gives NumPy."""
    first = samples[0]
    if hasattr(first, "_asdict"):
        return _collate([sample._asdict() for sample in samples])
    if isinstance(first, Mapping):
        return {key: _collate_field([sample[key] for sample in samples]) for key in first}
    if isinstance(first, list | tuple):
        return [_collate_field(list(field)) for field in zip(*samples, strict=True)]
    return _collate_field(samples)


def _collate_field(values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, Mapping) or (
        isinstance(first, list | tuple) and any(hasattr(item, "shape") for item in first)
    ):
        return _collate(values)
    arrays = [to_array(value, "A sample") for value in values]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise DataError(
            f"Samples of shapes {sorted(shapes)} cannot share a batch. "
            "Resize or pad them in the dataset, or use batch_size=1."
        )
    return np.stack(arrays)
