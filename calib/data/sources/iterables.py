"""Lists, generators and users' own loaders: anything that yields batches."""

from collections.abc import Iterable, Iterator
from typing import Any

from calib.data.loader import BatchedDataLoader, DataLoader
from calib.data.sources.base import Request, Source, known_length
from calib.data.sources.epochs import unpack
from calib.data.tensors import is_tensor
from calib.errors import DataError


def is_loader(data: Any) -> bool:
    return isinstance(data, DataLoader)


def open_loader(loader: DataLoader, request: Request) -> Source:
    def batches() -> Iterable[Any]:
        if type(loader).labelled is DataLoader.labelled:
            return loader
        return (([x] if is_tensor(x) else x, labels) for x, labels in loader.labelled())

    if not isinstance(loader, BatchedDataLoader):
        return Source(batches, num_batches=loader.num_batches)
    batch_size = getattr(loader, "batch_size", None)
    return Source(batches, batch_size, loader.num_batches, loader.num_samples)


def is_iterable(data: Any) -> bool:
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def open_iterable(data: Any, request: Request) -> Source:
    if isinstance(data, Iterator):
        return Source(
            lambda: map(unpack, data),
            why_empty="The generator or iterator gave no batches: it is empty, or was already "
            "used up (exhausted) by an earlier pass. Make a new one.",
        )
    if isinstance(data, list | tuple):
        _refuse_columns(data)
    return Source(lambda: map(unpack, data), num_batches=known_length(data))


def _refuse_columns(items: list[Any] | tuple[Any, ...]) -> None:
    """Arrays of one length and different ranks, such as `(x, y)`, are hardly batches."""
    shapes = [tuple(getattr(item, "shape", ())) for item in items]
    if all(shapes) and len({s[0] for s in shapes}) == 1 and len(set(map(len, shapes))) > 1:
        raise DataError(
            f"A {type(items).__name__} holds batches, but these arrays have shapes {shapes}. "
            "For samples and their labels, use as_loader(x, labels=y); "
            "for several inputs, use a dict by input name, or [[a, b]] for one batch."
        )
