"""Where data comes from. A source is one module and one row of `SOURCES`."""

from collections.abc import Callable
from typing import Any

from calib.data.sources import arrays, epochs, huggingface, iterables, paths, pytorch, tf_data
from calib.data.sources.base import Request, Source
from calib.errors import DataError

# Each row recognises its data and opens it. The first match wins.
SOURCES: list[tuple[Callable[[Any], bool], Callable[[Any, Request], Source]]] = [
    (iterables.is_loader, iterables.open_loader),
    (paths.is_path, paths.open_path),
    (huggingface.is_dataset, huggingface.open_dataset),
    (tf_data.is_dataset, tf_data.open_dataset),
    (pytorch.is_loader, pytorch.open_loader),
    (pytorch.is_dataset, pytorch.open_dataset),
    (arrays.is_arrays, arrays.open_arrays),
    (epochs.is_resettable, epochs.open_resettable),
    (iterables.is_iterable, iterables.open_iterable),
]


def open_source(data: Any, request: Request) -> Source:
    """The source that reads `data`."""
    for recognises, opens in SOURCES:
        if recognises(data):
            return opens(data, request)
    advice = " Call it, and pass what it returns." if callable(data) else ""
    raise DataError(
        f"Cannot read data from a {type(data).__name__}.{advice} Data is an array, a dict of "
        "arrays, a path, a torch, tf.data or Hugging Face dataset, or an iterable of batches."
    )
