"""An array, or a dict of arrays, with samples along axis 0."""

from collections.abc import Iterator, Mapping
from typing import Any

from calib.data.conform import to_array
from calib.data.fields import LABEL_KEYS
from calib.data.sources.base import Request, Source
from calib.errors import DataError


def is_arrays(data: Any) -> bool:
    return isinstance(data, Mapping) or hasattr(data, "shape")


def open_arrays(data: Any, request: Request) -> Source:
    """Slices are taken as they are needed, so an array on disk is never read whole."""
    named = isinstance(data, Mapping)
    columns = _columns(data, request) if named else {"data": data}
    lengths = {key: column.shape[0] for key, column in columns.items() if column.shape}
    if not lengths:
        raise DataError("The data holds no array with samples along axis 0.")
    if len(set(lengths.values())) > 1:
        raise DataError(
            f"The arrays hold different numbers of samples: {lengths}. "
            "If some are not needed, pick the others with `inputs` and `labels`."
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
    columns = {key: data[key] for key in wanted_keys(list(data), request)}
    return {
        key: column if hasattr(column, "shape") else to_array(column, f"Field {key!r}")
        for key, column in columns.items()
    }
