"""Split, join and pad batches."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from calib.data.batch import Batch, batch_dimension, holds_samples
from calib.errors import OptionError
from calib.signature import TensorSpec


def fit_batch(batch: Batch, specs: Sequence[TensorSpec]) -> Iterator[Batch]:
    """The batch in pieces of the model's fixed batch size, or as it is if the size is free.

    A short piece is padded with its first sample, which moves no minimum or maximum. Its
    `samples` and `labels` cover the real rows only.
    """
    size = batch_dimension(specs)
    if not isinstance(size, int) or size == batch.samples:
        yield batch
        return
    per_sample = holds_samples(batch, specs)
    for start in range(0, batch.samples, size):
        piece = _rows(batch, per_sample, start, start + size)
        if piece.samples < size:
            order = [*range(piece.samples)] + [0] * (size - piece.samples)
            padded = [
                x[order] if rows else x for x, rows in zip(piece.inputs, per_sample, strict=True)
            ]
            piece = Batch(padded, piece.labels, piece.samples)
        yield piece


def rebatch(
    batches: Iterable[Batch], size: int, specs: Sequence[TensorSpec] | None = None
) -> Iterator[Batch]:
    """The same samples in batches of `size`; a batch ends early where the next does not match.

    `specs` tell an input such as a `[2]` size from one that has a row for each of two samples.
    """
    if size < 1:
        raise OptionError(f"The batch size must be at least 1, not {size}.")
    held: list[Batch] = []
    held_layout: list[bool] = []
    room = size
    for batch in batches:
        per_sample = holds_samples(batch, specs)
        if held and not (per_sample == held_layout and _joinable(held[0], batch, per_sample)):
            yield _join(held, held_layout)
            held, room = [], size
        held_layout = per_sample
        start = 0
        while batch.samples - start >= room:
            yield _join([*held, _rows(batch, per_sample, start, start + room)], per_sample)
            held, start, room = [], start + room, size
        if start < batch.samples:
            # A loader may fill the same buffer again for its next batch.
            held.append(_copy(_rows(batch, per_sample, start, batch.samples)))
            room -= batch.samples - start
    if held:
        yield _join(held, held_layout)


def first_samples(
    batches: Iterable[Batch], limit: int, specs: Sequence[TensorSpec] | None
) -> Iterator[Batch]:
    """The first `limit` samples, drawing no batch beyond them."""
    for batch in batches:
        if batch.samples >= limit:
            yield _rows(batch, holds_samples(batch, specs), 0, limit)
            return
        limit -= batch.samples
        yield batch


def _rows(batch: Batch, per_sample: list[bool], start: int, stop: int) -> Batch:
    return Batch(
        [x[start:stop] if rows else x for x, rows in zip(batch.inputs, per_sample, strict=True)],
        None if batch.labels is None else batch.labels[start:stop],
        min(stop, batch.samples) - start,
    )


def _copy(batch: Batch) -> Batch:
    labels = None if batch.labels is None else batch.labels.copy()
    return Batch([array.copy() for array in batch.inputs], labels, batch.samples)


def _joinable(first: Batch, second: Batch, per_sample: list[bool]) -> bool:
    if first.labels is None or second.labels is None:
        labels_match = first.labels is second.labels
    else:
        labels_match = first.labels.shape[1:] == second.labels.shape[1:]
    return labels_match and all(
        a.shape[1:] == b.shape[1:] if rows else np.array_equal(a, b)
        for a, b, rows in zip(first.inputs, second.inputs, per_sample, strict=True)
    )


def _join(pieces: list[Batch], per_sample: list[bool]) -> Batch:
    if len(pieces) == 1:
        return pieces[0]
    columns = zip(*(piece.inputs for piece in pieces), strict=True)
    labels = [piece.labels for piece in pieces if piece.labels is not None]
    return Batch(
        [np.concatenate(c) if rows else c[0] for c, rows in zip(columns, per_sample, strict=True)],
        np.concatenate(labels) if labels else None,
        sum(piece.samples for piece in pieces),
    )
