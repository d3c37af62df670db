"""Finding a function's inputs in data, before there is a model signature to bind them to."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from calib.data.fields import LABEL_KEYS
from calib.data.sources.base import Annotated
from calib.data.stream import Stream
from calib.errors import DataError
from calib.signature import TensorSpec


def peek(stream: Stream, parameters: Mapping[str, bool]) -> tuple[dict[str, np.ndarray], Stream]:
    """The first batch by parameter name, and a stream that still starts with it.

    `parameters` are the function's, in order, each with whether it is required.
    """
    raw, stream = _first(stream)

    def bind(specs: list[TensorSpec] | None) -> list[np.ndarray]:
        labelled = stream.source.ends_with_labels
        return stream.fields.bind(raw, specs, ends_with_labels=labelled)[0].inputs

    names = _named(stream.fields.inputs or raw, parameters)
    if not names:
        count = max(len(bind(None)), sum(parameters.values()))
        names = list(parameters)[:count] or [f"input_{index}" for index in range(count)]
        if isinstance(raw, Mapping) and len(arrays := bind(None)) == len(names) == 1:
            # One field for one parameter needs no matching names.
            return {str(next(iter(stream.fields.inputs or _input_keys(raw)))): arrays[0]}, stream
    specs = [TensorSpec(name, np.dtype(np.float32), None) for name in names]
    return dict(zip(names, bind(specs), strict=True)), stream


def peek_names(stream: Stream, names: Iterable[str]) -> tuple[list[str], Stream]:
    """Those of the names that the data has a field for, and a stream that still starts anew."""
    raw, stream = _first(stream)
    picked = stream.fields.inputs
    fields = raw if picked is None else dict.fromkeys(picked)
    return _named(fields, names), stream


def _first(stream: Stream) -> tuple[Any, Stream]:
    """The first batch after its transforms, and a stream that has not lost it."""
    batches = iter(stream.source.batches())
    head = list(islice(batches, 1))
    if not head:
        raise DataError(stream.source.why_empty)
    if not stream.source.repeatable:
        stream = replace(
            stream, source=replace(stream.source, batches=lambda: chain(head, batches))
        )
    # A transform may change its batch in place, and will get this one again.
    raw = head[0].raw if isinstance(head[0], Annotated) else head[0]
    raw = copy.deepcopy(raw) if stream.transforms else raw
    for transform in stream.transforms:
        raw = transform(raw)
    return raw, stream


def _named(fields: Any, parameters: Iterable[str]) -> list[str]:
    """The parameters that a batch has fields for, if it has names at all."""
    if hasattr(fields, "_asdict"):
        fields = fields._asdict()
    if isinstance(fields, list | tuple) and fields and isinstance(fields[0], Mapping):
        fields = fields[0]
    if not isinstance(fields, Mapping):
        return []
    return [name for name in parameters if name in _input_keys(fields)]


def _input_keys(fields: Mapping[Any, Any]) -> list[Any]:
    return [key for key in fields if key not in LABEL_KEYS]
