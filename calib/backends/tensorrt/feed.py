"""Calibration batches of one shape, which is all that TensorRT's calibrators take."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from calib.data import Recording
from calib.data.batch import batch_dimension
from calib.data.conform import conform_inputs
from calib.data.rebatch import fit_batch, rebatch
from calib.errors import DataError
from calib.signature import TensorSpec

Batches = Iterable[list[np.ndarray]]


class EvenBatches:
    """A recording, regrouped to its commonest batch size. A short last batch is padded."""

    def __init__(self, recording: Recording, inputs: Sequence[TensorSpec]) -> None:
        for name, shapes in recording.shapes.items():
            if shapes.min[1:] != shapes.max[1:]:
                raise DataError(
                    f"TensorRT calibrates at one shape, but input {name!r} ranges from "
                    f"{list(shapes.min)} to {list(shapes.max)}. Pad or resize the data, or use "
                    "the scales of calib.calibrate, which takes any shapes."
                )
        self._recording = recording
        self._inputs = inputs
        self._even = [replace(spec, shape=recording.shapes[spec.name].opt) for spec in inputs]

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        size = batch_dimension(self._even)
        for batch in rebatch(self._recording, size if isinstance(size, int) else 1, self._inputs):
            for piece in fit_batch(batch, self._even):
                yield conform_inputs(piece.inputs, self._even)


class SavedBatches:
    """Batches in a folder, where another process can read them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, batches: Batches) -> None:
        self._folder.mkdir()
        for number, arrays in enumerate(batches):
            np.savez(self._folder / f"{number:09}.npz", *arrays)

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        for path in sorted(self._folder.iterdir()):
            with np.load(path) as file:
                arrays = list(file.values())
            yield arrays
