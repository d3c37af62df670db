"""Labels of any kind. Those that make no rectangular array are kept as one object a sample."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from calib.data.tensors import is_tensor, to_array
from calib.errors import DataError

_WHAT = "The field of labels"


def label_array(labels: Any) -> np.ndarray:
    """An array with the samples along axis 0: of numbers or text if possible, else of objects."""
    if isinstance(labels, Mapping):
        return per_sample(_rows(labels))
    if isinstance(labels, np.ndarray) and labels.dtype.hasobject:
        labels = labels.tolist()
    if isinstance(labels, list | tuple) and _is_irregular(labels):
        return per_sample(labels)
    array = to_array(labels, _WHAT)
    if array.dtype.hasobject:
        array = to_array(array.tolist(), _WHAT)
    if array.dtype.hasobject and (array.ndim == 0 or any(x is None for x in array.flat)):
        raise DataError(
            "Labels must be an array of numbers or text, or a list with a label for each sample. "
            "Convert them with `transform`, or leave them out by picking `inputs`."
        )
    return array


def per_sample(labels: Sequence[Any]) -> np.ndarray:
    """A vector of objects, which is sliced and joined like any other array of labels."""
    return np.fromiter(map(_without_tensors, labels), object, len(labels))


def is_record(label: Any) -> bool:
    """Whether this is one sample's dict, such as a detector's target, or its list of dicts."""
    if isinstance(label, list | tuple):
        return all(isinstance(item, Mapping) for item in label)
    return isinstance(label, Mapping)


def _is_irregular(labels: Sequence[Any]) -> bool:
    if any(map(is_record, labels)):
        return True
    shapes = {len(x) if isinstance(x, list | tuple) else _shape(x) for x in labels}
    return len(shapes) > 1 and () not in shapes


def _shape(label: Any) -> tuple[int, ...]:
    if hasattr(label, "getbands"):  # A Pillow image.
        return label.size
    return tuple(getattr(label, "shape", ()))


def _rows(columns: Mapping[Any, Any]) -> list[dict[Any, Any]]:
    """torch's loader turns the samples' dicts into one dict of stacked tensors."""
    try:
        rows = list(zip(*columns.values(), strict=True))
    except (TypeError, ValueError):
        raise DataError(
            f"The labels are a dict whose fields {list(columns)} do not all have a row for each "
            "sample. Give a list with a dict for each sample, or leave the labels out by picking "
            "`inputs`."
        ) from None
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _without_tensors(label: Any) -> Any:
    """The same label with NumPy arrays of its own, since a loader may use its buffers again."""
    if isinstance(label, Mapping):
        return {key: _without_tensors(value) for key, value in label.items()}
    if isinstance(label, list | tuple):
        return [_without_tensors(item) for item in label]
    if hasattr(label, "canvas_size"):  # torchvision's BoundingBoxes, whose format would be lost.
        from torchvision.transforms.v2.functional import convert_bounding_box_format

        label = convert_bounding_box_format(label, new_format="XYXY")
    is_array = is_tensor(label) or hasattr(label, "getbands")
    return to_array(label, _WHAT).copy() if is_array else label
