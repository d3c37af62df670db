"""Tell a batch's inputs from its labels, and bind the inputs to a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calib.data.batch import Batch, count_samples
from calib.data.conform import order_inputs
from calib.data.targets import is_record, label_array
from calib.data.tensors import is_tensor, to_array
from calib.errors import DataError
from calib.signature import TensorSpec
from calib.text import counted

Key = str | int
LABEL_KEYS = ("labels", "label")
# DALI's classification iterator has these keys whatever the model calls its input.
_STOCK_KEYS = {"data", "label"}


@dataclass(frozen=True)
class Fields:
    """The fields of a batch that the user picked. What is `None` follows from the batch."""

    inputs: Sequence[Key] | Mapping[str, Key] | None = None
    labels: Key | None = None

    def bind(
        self, raw: Any, specs: Sequence[TensorSpec] | None, *, ends_with_labels: bool
    ) -> tuple[Batch, list[str]]:
        """The batch in the model's order (its own, without `specs`), and the keys left unused."""
        if isinstance(raw, Batch):
            raw = raw.inputs if raw.labels is None else (raw.inputs, raw.labels)
        if _is_unstacked(raw):
            raw = (_stacked(raw[0]), raw[1])
        inputs, labels = self._split_labels(raw, specs, ends_with_labels)
        if self.inputs is not None:
            inputs = self._pick_inputs(inputs if _is_pair(raw) else raw, specs)
        if specs is None:
            values = inputs.values() if isinstance(inputs, Mapping) else inputs
            return _batch([to_array(value, "An input") for value in values], labels, None), []
        names = [spec.name for spec in specs]
        if len(specs) == 1 and self.inputs is None and set(_fields(raw)) == _STOCK_KEYS:
            inputs = list(_fields(inputs).values()) if len(inputs) == 1 else inputs
        if isinstance(inputs, Mapping):
            unused = [str(key) for key in inputs if key not in names]
            return _batch(order_inputs(inputs, specs), labels, specs), unused
        if len(inputs) == len(specs) + 1 and labels is None and self.inputs is None:
            raise DataError(
                f"A batch has {len(inputs)} items, but the model takes {len(specs)}: {names}. "
                f"If the last holds labels, use as_loader(data, labels={len(specs)}); "
                f"to ignore it, use as_loader(data, inputs={list(range(len(specs)))})."
            )
        return _batch(order_inputs(inputs, specs), labels, specs), []

    def _split_labels(
        self, raw: Any, specs: Sequence[TensorSpec] | None, ends_with_labels: bool
    ) -> tuple[Mapping[Any, Any] | list[Any], Any]:
        fields = _fields(raw)
        key = self.labels
        if key is None:
            key = self._default_labels(raw, specs, ends_with_labels)
        label_key = None if key is None else _locate(fields, key)
        rest = {name: value for name, value in fields.items() if name != label_key}
        labels = None if label_key is None else fields[label_key]
        if _is_pair(raw) and list(rest) == [0]:
            return (rest[0] if isinstance(rest[0], Mapping) else list(rest[0])), labels
        return (rest if _is_named(raw) else list(rest.values())), labels

    def _default_labels(
        self, raw: Any, specs: Sequence[TensorSpec] | None, ends_with_labels: bool
    ) -> Key | None:
        if _is_pair(raw):
            return 1
        fields = _fields(raw)
        picked = self.inputs.values() if isinstance(self.inputs, Mapping) else self.inputs
        taken = [_locate(fields, key) for key in picked or ()]
        if _is_named(raw):
            taken += [spec.name for spec in specs or ()]
            return next((key for key in LABEL_KEYS if key in fields and key not in taken), None)
        last = len(fields) - 1
        if last < 1 or picked is not None:
            return None
        # A torch loader's batches remain such when they pass through list() or islice().
        ends_with_labels = ends_with_labels or hasattr(fields[0], "detach")
        if specs is not None:
            return last if last == len(specs) and (ends_with_labels or type(raw) is tuple) else None
        is_labelled_tuple = type(raw) is tuple and label_array(fields[last]).ndim <= 1
        return last if ends_with_labels or is_labelled_tuple else None

    def _pick_inputs(
        self, raw: Any, specs: Sequence[TensorSpec] | None
    ) -> Mapping[Any, Any] | list[Any]:
        fields = _fields(raw)
        if isinstance(self.inputs, Mapping):
            return {name: fields[_locate(fields, key)] for name, key in self.inputs.items()}
        keys = [_locate(fields, key) for key in self.inputs or ()]
        if specs is not None and len(keys) == len(specs):
            # A field named like an input goes to that input; the others fill the gaps in order.
            names = [spec.name for spec in specs]
            others = iter([key for key in keys if key not in names] + keys)
            keys = [name if name in keys else next(others) for name in names]
        return [fields[key] for key in keys]


def _is_named(raw: Any) -> bool:
    return isinstance(raw, Mapping) or hasattr(raw, "_asdict")


def _is_pair(raw: Any) -> bool:
    """Whether this is `(inputs, labels)` with the inputs in a list or dict of their own."""
    if _is_named(raw) or not isinstance(raw, list | tuple) or len(raw) != 2:
        return False
    return isinstance(raw[0], Mapping) or (
        isinstance(raw[0], list | tuple) and all(is_tensor(item) for item in raw[0])
    )


def _is_unstacked(raw: Any) -> bool:
    """Whether this is `(images, targets)` with an item for each sample, as detectors are fed."""
    if not _is_pair(raw) or isinstance(raw[0], Mapping) or not isinstance(raw[1], list | tuple):
        return False
    are_images = all(len(getattr(image, "shape", ())) == 3 for image in raw[0])
    return are_images and len(raw[0]) == len(raw[1]) > 0 and all(map(is_record, raw[1]))


def _stacked(images: Sequence[Any]) -> np.ndarray:
    return to_array([to_array(image, "An image") for image in images], "A batch of images")


def _fields(raw: Any) -> Mapping[Any, Any]:
    if _is_named(raw):
        return raw if isinstance(raw, Mapping) else raw._asdict()
    return dict(enumerate(raw)) if isinstance(raw, list | tuple) else {0: raw}


def _locate(fields: Mapping[Any, Any], key: Key) -> Key:
    if key in fields:
        return key
    if isinstance(key, int) and -len(fields) <= key < len(fields):
        return list(fields)[key]
    raise DataError(f"A batch has no field {key!r}; its fields are {list(fields)}.")


def _batch(inputs: list[np.ndarray], labels: Any, specs: Sequence[TensorSpec] | None) -> Batch:
    if not inputs:
        raise DataError("A batch holds no inputs.")
    samples = count_samples(inputs, specs)
    if labels is None:
        return Batch(inputs, None, samples)
    labels = np.atleast_1d(label_array(labels))
    if len(labels) != samples:
        raise DataError(
            f"A batch of {counted(samples, 'sample')} came with {counted(len(labels), 'label')}. "
            "Inputs and labels both hold their samples along axis 0."
        )
    return Batch(inputs, labels, samples)
