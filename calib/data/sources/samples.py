"""Single samples, stacked into batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from calib.data.fields import LABEL_KEYS
from calib.data.targets import is_record, label_array, per_sample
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
        return {
            key: _collate_field([sample[key] for sample in samples], key in LABEL_KEYS)
            for key in first
        }
    if isinstance(first, list | tuple):
        fields = enumerate(zip(*samples, strict=True), 1)
        return [_collate_field(list(field), 1 < number == len(first)) for number, field in fields]
    return _collate_field(samples)


def _collate_field(values: list[Any], may_be_labels: bool = False) -> Any:
    first = values[0]
    if any(map(_is_target, values)):
        return per_sample(values)
    if isinstance(first, Mapping) or (
        isinstance(first, list | tuple) and any(is_tensor(item) for item in first)
    ):
        return _collate(values)
    arrays = [to_array(value, "A sample") for value in values]
    if len(shapes := {array.shape for array in arrays}) > 1:
        if may_be_labels:  # Masks may each have the size of their own image.
            return label_array(arrays)
        raise DataError(
            f"Samples of shapes {sorted(shapes)} cannot share a batch. "
            "Resize or pad them in the dataset, or use batch_size=1."
        )
    return np.stack(arrays)


def _is_target(value: Any) -> bool:
    """Whether this lists an image's objects, of which the next image has another number."""
    if isinstance(value, Mapping):
        return not {"boxes", "bbox", "image_id", "annotation"}.isdisjoint(value)
    return is_record(value)
