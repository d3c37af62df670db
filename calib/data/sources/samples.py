"""Single samples, stacked into batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from calib.data.tensors import is_tensor, to_array
from calib.errors import DataError


def in_batches(samples: Iterable[Any], size: int) -> Iterator[Any]:
    remaining = iter(samples)
    while group := list(islice(remaining, size)):
        yield _collate(group)


def stack(samples: Sequence[np.ndarray], names: Sequence[object], advice: str) -> np.ndarray:
    for sample, name in zip(samples, names, strict=True):
        if sample.shape != samples[0].shape:
            raise DataError(
                f"{names[0]} and {name} differ in size ({samples[0].shape} and {sample.shape}), "
                f"so they cannot share a batch. {advice}"
            )
    return np.stack(samples)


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
        isinstance(first, list | tuple) and any(is_tensor(item) for item in first)
    ):
        return _collate(values)
    arrays = [to_array(value, "A sample") for value in values]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise DataError(
            f"Samples of shapes {sorted(shapes)} cannot share a batch. "
            "Resize or pad them in the dataset, or use batch_size=1."
        )
    return np.stack(arrays)
