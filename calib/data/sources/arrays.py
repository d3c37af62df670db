"""An array, or a dict of arrays, with samples along axis 0."""

from collections.abc import Iterator, Mapping
from typing import Any

from calib.data.fields import LABEL_KEYS
from calib.data.sources.base import Request, Source, known_length
from calib.data.tensors import is_tensor, note_mapped, to_array
from calib.errors import DataError


def is_arrays(data: Any) -> bool:
    return isinstance(data, Mapping) or is_tensor(data)


def open_arrays(data: Any, request: Request) -> Source:
    """Slices are taken as they are needed, so an array on disk is never read whole."""
    named = isinstance(data, Mapping)
    columns = _columns(data, request) if named else {"data": _sliceable(data, "The data")}
    lengths = {key: shape[0] for key, column in columns.items() if (shape := _shape(column))}
    if not lengths:
        raise DataError("The data holds no array with samples along axis 0.")
    if len(set(lengths.values())) > 1:
        raise DataError(
            f"The arrays hold different numbers of samples: {lengths}. "
            "If some are not needed, pick the others with `inputs` and `labels`. "
            "If some hold their samples along a later axis, give a list of batches."
        )
    samples = max(lengths.values())

    def batches() -> Iterator[Any]:
        for start in range(0, samples, request.batch_size):
            rows = slice(start, start + request.batch_size)
            batch = {key: x[rows if key in lengths else ...] for key, x in columns.items()}
            yield batch if named else batch["data"]

    return Source(batches, request.batch_size, num_samples=samples, repeatable=True)


def wanted_keys(available: list[str], request: Request) -> list[str]:
    """The fields worth reading. A file may hold others, such as another split."""
    if request.keys is None:
        return available
    for key in request.keys:
        if key not in available:
            raise DataError(f"The data has no field {key!r}; its fields are {available}.")
    return [key for key in available if key in (*request.keys, *LABEL_KEYS)]


def _columns(data: Mapping[str, Any], request: Request) -> dict[str, Any]:
    keys = wanted_keys(list(data), request)
    return {key: _sliceable(data[key], f"Field {key!r}") for key in keys}


def _sliceable(column: Any, what: str) -> Any:
    note_mapped(column)
    if hasattr(column, "shape") and hasattr(column, "__getitem__"):
        return column
    if isinstance(column, list) and _is_text_or_ragged(column):
        return column  # As a tokenizer wants it, or its `pad`.
    return to_array(column, what)


def _is_text_or_ragged(rows: list[Any]) -> bool:
    lengths = {known_length(row) for row in rows}
    return len(lengths) > 1 or any(isinstance(row, str) for row in rows)


def _shape(column: Any) -> tuple[int, ...]:
    return (len(column),) if isinstance(column, list) else tuple(column.shape)
