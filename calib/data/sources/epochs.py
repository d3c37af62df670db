"""Iterators that `reset()` between epochs, as those of DALI and MXNet do."""

import re
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from calib.data.sources.base import Request, Source, known_length
from calib.data.tensors import to_array
from calib.errors import DataError

# DALI iterators that a `limit` left within an epoch.
_CUT_SHORT: weakref.WeakSet[Any] = weakref.WeakSet()


def is_resettable(data: Any) -> bool:
    return isinstance(data, Iterable) and callable(getattr(data, "reset", None))


def open_resettable(iterator: Any, request: Request) -> Source:
    def batches() -> Iterator[Any]:
        for step in _dali_epoch(iterator) if _is_dali(iterator) else _epoch(iterator):
            for batch in _per_pipeline(step):
                yield unpack(batch, iterator)

    return Source(batches)


def unpack(batch: Any, iterator: Any = None) -> Any:
    """An MXNet `DataBatch` as plain fields, less the rows that pad it. Others stay as they are."""
    if not _is_data_batch(batch):
        return batch
    real = slice(-batch.pad if batch.pad else None)
    inputs = [to_array(x, "An input")[real] for x in batch.data]
    labels = [to_array(y, "The field of labels")[real] for y in batch.label or ()]
    names = _names(batch, iterator, "provide_data")
    if len(labels) > 1:
        label_names = _names(batch, iterator, "provide_label")
        if len(names) + len(label_names) == len(inputs) + len(labels):
            return dict(zip(names + label_names, inputs + labels, strict=True))
        return inputs + labels
    # MXNet sorts named inputs, so their order means nothing. It makes up names such as `_0_data`.
    named = len(names) == len(inputs) > 1 and not re.fullmatch(r"_\d+_data", names[0])
    fields = dict(zip(names, inputs, strict=True)) if named else inputs
    return (fields, labels[0]) if labels else fields


def _epoch(iterator: Any) -> Iterable[Any]:
    iterator.reset()
    return iterator


def _is_dali(iterator: Any) -> bool:
    return any("DALI" in base.__name__ for base in type(iterator).__mro__)


def _dali_epoch(iterator: Any) -> Iterator[Any]:
    """DALI resets only at the end of an epoch, and complains of a request at any other time."""
    _refuse_filling(iterator)
    length = _dali_length(iterator)
    if length and iterator in _CUT_SHORT:  # One without a length may never end.
        deque(_rest(iterator), maxlen=0)
    rest = _rest(iterator)
    if not (head := list(islice(rest, 1))):
        rest = iter(_epoch(iterator))
    _CUT_SHORT.add(iterator)
    count = 0
    for step in chain(head, rest):
        count += 1
        yield step
    _CUT_SHORT.discard(iterator)
    if 0 < count < (length or 0):
        raise DataError(
            f"The DALI iterator gave {count} of its {length} batches, since it was part of the "
            "way through an epoch. That epoch is over now, so try again."
        )


def _rest(iterator: Any) -> Iterator[Any]:
    """A bare iterator, since iterating DALI's own again asks for a reset."""
    steps = iter(iterator)
    return iter(lambda: next(steps, None), None)


def _refuse_filling(iterator: Any) -> None:
    """DALI's default fills the last batch with repeats, which nothing tells from other samples."""
    policy = getattr(iterator, "_last_batch_policy", None)
    if getattr(policy, "name", None) != "FILL" or _dali_length(iterator) is None:
        return
    samples = getattr(iterator, "_size_no_pad", iterator.size)
    if samples % (iterator.batch_size * getattr(iterator, "_shards_num", 1)):
        raise DataError(
            f"The DALI iterator repeats some of its {samples} samples to fill its last batch. "
            "Give it last_batch_policy=LastBatchPolicy.PARTIAL."
        )


def _dali_length(iterator: Any) -> int | None:
    return known_length(iterator) if getattr(iterator, "size", 0) > 0 else None


def _per_pipeline(step: Any) -> Sequence[Any]:
    """DALI gives a list with one batch for each of its pipelines."""
    if isinstance(step, list) and all(isinstance(b, Mapping) or _is_data_batch(b) for b in step):
        return step
    return [step]


def _is_data_batch(value: Any) -> bool:
    return all(hasattr(value, name) for name in ("data", "label", "pad"))


def _names(batch: Any, iterator: Any, attribute: str) -> list[str]:
    described = getattr(batch, attribute, None) or getattr(iterator, attribute, None) or ()
    return [name for name, *_ in described]
