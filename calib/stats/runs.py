"""Splitting or padding the loader's batches into runs of the model."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from calib.data import Batch
from calib.data.batch import batch_dimension, holds_samples
from calib.data.rebatch import fit_batch, rebatch
from calib.signature import TensorSpec

BYTES_PER_RUN = 3 * 2**29  # The most bytes of activations, of all runs that go on at once.
BYTES_PER_SMALL_RUN = 2**27  # For models whose weights take most of the memory.

Run = Callable[[list[np.ndarray]], dict[str, np.ndarray]]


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
