"""Split, join and pad batches."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from calib.data.batch import Batch, batch_dimension, can_regroup, sample_axes
from calib.errors import OptionError
from calib.signature import TensorSpec

Axes = list[int | None]  # For each input, the axis of its samples, if it has one.


def fit_batch(batch: Batch, specs: Sequence[TensorSpec]) -> Iterator[Batch]:
    """The batch in pieces of the model's fixed batch size, or as it is if the size is free.

    A short piece is padded with its first sample, which moves no minimum or maximum. Its
    `samples` and `labels` cover the real rows only.
    """
    size = batch_dimension(specs)
    if not isinstance(size, int) or size == batch.samples:
        yield batch
        return
    axes = sample_axes(batch, specs)
    for start in range(0, batch.samples, size):
        piece = _rows(batch, axes, start, start + size)
        if piece.samples < size:
            order = [*range(piece.samples)] + [0] * (size - piece.samples)
            piece = Batch(_pick(piece.inputs, axes, order), piece.labels, piece.samples)
        yield piece


def rebatch(
    batches: Iterable[Batch], size: int, specs: Sequence[TensorSpec] | None = None
) -> Iterator[Batch]:
    """The same samples in batches of `size`; a batch ends early where the next does not match.

    `specs` tell an input such as a `[2]` size from one that has a row for each of two samples.
    A batch that cannot be regrouped keeps its own size.
    """
    if size < 1:
        raise OptionError(f"The batch size must be at least 1, not {size}.")
    held: list[Batch] = []
    held_axes: Axes = []
    room = size
    for batch in batches:
        axes, divisible = sample_axes(batch, specs), can_regroup(batch, specs)
        if held and not (divisible and axes == held_axes and _joinable(held[0], batch, axes)):
            yield _join(held, held_axes)
            held, room = [], size
        if not divisible:
            yield batch
            continue
        held_axes = axes
        start = 0
        while batch.samples - start >= room:
            yield _join([*held, _rows(batch, axes, start, start + room)], axes)
            held, start, room = [], start + room, size
        if start < batch.samples:
            # A loader may fill the same buffer again for its next batch.
            held.append(_copy(_rows(batch, axes, start, batch.samples)))
            room -= batch.samples - start
    if held:
        yield _join(held, held_axes)


def first_samples(
    batches: Iterable[Batch], limit: int, specs: Sequence[TensorSpec] | None
) -> Iterator[Batch]:
    """The first `limit` samples, drawing no batch beyond them. One that cannot be cut is whole."""
    for batch in batches:
        if batch.samples >= limit:
            divisible = can_regroup(batch, specs)
            yield _rows(batch, sample_axes(batch, specs), 0, limit) if divisible else batch
            return
        limit -= batch.samples
        yield batch


def _rows(batch: Batch, axes: Axes, start: int, stop: int) -> Batch:
    return Batch(
        _pick(batch.inputs, axes, slice(start, stop)),
        None if batch.labels is None else batch.labels[start:stop],
        min(stop, batch.samples) - start,
    )


def _pick(inputs: list[np.ndarray], axes: Axes, samples: slice | list[int]) -> list[np.ndarray]:
    return [
        x if axis is None else np.ascontiguousarray(x.swapaxes(0, axis)[samples].swapaxes(0, axis))
        for x, axis in zip(inputs, axes, strict=True)
    ]


def _copy(batch: Batch) -> Batch:
    labels = None if batch.labels is None else batch.labels.copy()
    return Batch([array.copy() for array in batch.inputs], labels, batch.samples)


def _joinable(first: Batch, second: Batch, axes: Axes) -> bool:
    if first.labels is None or second.labels is None:
        labels_match = first.labels is second.labels
    else:
        labels_match = first.labels.shape[1:] == second.labels.shape[1:]
    return labels_match and all(
        np.array_equal(a, b)
        if axis is None
        else a.swapaxes(0, axis).shape[1:] == b.swapaxes(0, axis).shape[1:]
        for a, b, axis in zip(first.inputs, second.inputs, axes, strict=True)
    )


def _join(pieces: list[Batch], axes: Axes) -> Batch:
    if len(pieces) == 1:
        return pieces[0]
    columns = zip(*(piece.inputs for piece in pieces), strict=True)
    labels = [piece.labels for piece in pieces if piece.labels is not None]
    return Batch(
        [
            column[0] if axis is None else np.concatenate(column, axis)
            for column, axis in zip(columns, axes, strict=True)
        ],
        np.concatenate(labels) if labels else None,
        sum(piece.samples for piece in pieces),
    )
