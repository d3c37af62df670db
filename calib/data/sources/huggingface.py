"""Hugging Face `datasets`, which is never imported: its users already have."""

from typing import Any

from calib.data.sources.base import Request, Source, is_instance, known_length
from calib.errors import DataError

_SPLITS = ("DatasetDict", "IterableDatasetDict")


def is_dataset(data: Any) -> bool:
    return is_instance(data, "datasets", "Dataset", "IterableDataset", *_SPLITS)


def open_dataset(dataset: Any, request: Request) -> Source:
    """Batches are dicts of columns in the dataset's own format, as `map(batched=True)` gets."""
    if is_instance(dataset, "datasets", *_SPLITS):
        raise DataError(
            f"The dataset holds the splits {[str(name) for name in dataset]}. "
            "Pick one: dataset[name]."
        )
    return Source(
        lambda: dataset.iter(request.batch_size),
        request.batch_size,
        num_samples=known_length(dataset),
    )
