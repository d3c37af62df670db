"""torch and torchvision datasets and loaders. torch is never imported: its users already have."""

from collections.abc import Iterator
from typing import Any

from calib.data.sources.base import Request, Source, is_instance, known_length
from calib.data.sources.samples import in_batches

_RANDOM_SAMPLERS = ("RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")


def is_loader(data: Any) -> bool:
    return _is_a(data, "DataLoader")


def open_loader(loader: Any, request: Request) -> Source:
    # Vendors' subclasses, such as Habana's, skip torch's constructor and so lack its attributes.
    dataset, sampler, batch_size = (
        getattr(loader, name, None) for name in ("dataset", "sampler", "batch_size")
    )
    # An iterable dataset's length is a hint only: each worker may yield all of it.
    counted = sampler is not None and not _is_a(dataset, "IterableDataset")
    samples = known_length(sampler) if counted and batch_size else None
    if samples and batch_size and getattr(loader, "drop_last", False):
        samples -= samples % batch_size
    samplers = (sampler, getattr(getattr(loader, "batch_sampler", None), "sampler", None))
    return Source(
        lambda: loader,
        batch_size,
        num_batches=known_length(loader) if counted else None,
        num_samples=samples,
        ends_with_labels=True,
        shuffled=getattr(loader, "shuffle", None) is True
        or any(_is_a(each, *_RANDOM_SAMPLERS) for each in samplers),
    )


def is_dataset(data: Any) -> bool:
    return _is_a(data, "Dataset")


def open_dataset(dataset: Any, request: Request) -> Source:
    count = None if _is_a(dataset, "IterableDataset") else known_length(dataset)

    def batches() -> Iterator[Any]:
        samples = dataset if count is None else (dataset[i] for i in range(count))
        return in_batches(samples, request.batch_size)

    return Source(batches, request.batch_size, num_samples=count, ends_with_labels=True)


def _is_a(value: Any, *class_names: str) -> bool:
    return is_instance(value, "torch.utils.data", *class_names)
