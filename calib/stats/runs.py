"""Splitting or padding the loader's batches into runs of the model."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from calib.data import Batch, Recording
from calib.data.batch import batch_dimension, holds_samples
from calib.data.rebatch import first_samples, fit_batch, rebatch
from calib.errors import ModelError
from calib.signature import TensorSpec

BYTES_PER_RUN = 3 * 2**29  # A batch with more bytes of activations is run in pieces.
BYTES_PER_SMALL_RUN = 2**27  # For models whose weights take most of the memory.

Run = Callable[[list[np.ndarray]], dict[str, np.ndarray]]


def samples_per_run(
    run: Run, specs: Sequence[TensorSpec], recording: Recording, most_bytes: int
) -> int | None:
    """How many samples' activations fit in memory, or `None` if batches cannot be split.

    A dynamic first axis may be time, so the second row must give the same result alone as in a
    pair.
    """
    pair = next(first_samples(recording, 2, specs))
    if not isinstance(batch_dimension(specs), str) or pair.samples < 2:
        return None
    *_, second = rebatch([pair], 1, specs)
    try:
        alone, together = run(second.inputs), run(pair.inputs)
    except ModelError:  # Some models fail on other sizes though they declare a dynamic batch.
        return None
    if not all(_ends_with(together[name], tensor) for name, tensor in alone.items()):
        return None
    return max(most_bytes // max(sum(tensor.nbytes for tensor in alone.values()), 1), 1)


def _ends_with(whole: np.ndarray, part: np.ndarray) -> bool:
    """Whether `part` matches the last rows of `whole`. True if they cannot be compared that way."""
    whole, part = np.atleast_1d(whole, part)
    if whole.shape[1:] != part.shape[1:] or not 0 < len(part) <= len(whole):
        return True
    return np.allclose(whole[-len(part) :], part, rtol=1e-2, atol=1e-2, equal_nan=True)


def runs(
    batch: Batch, specs: Sequence[TensorSpec], most: int | None
) -> Iterator[tuple[list[np.ndarray], float]]:
    """The runs of the model that a batch takes, and how much each counts.

    A short batch is padded with copies of its first sample. Which values of an activation come
    from them is unknown, so a run of nothing but copies is counted negatively, and cancels them.
    """
    if most is not None and batch.samples > most:
        pieces = -(-batch.samples // most)
        for piece in rebatch([batch], -(-batch.samples // pieces), specs):
            yield piece.inputs, 1.0
        return
    rows = batch_dimension(specs)
    for piece in fit_batch(batch, specs):
        yield piece.inputs, 1.0
        if isinstance(rows, int) and piece.samples < rows:
            per_sample = holds_samples(batch, specs)
            copies = [
                array[:1].repeat(rows, axis=0) if has_rows else array
                for array, has_rows in zip(piece.inputs, per_sample, strict=True)
            ]
            yield copies, (piece.samples - rows) / rows
