"""Draw data once, so that every pass and every backend sees the same samples."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from calib import progress
from calib.data.adapt import open_stream
from calib.data.batch import Batch
from calib.data.conform import conform_batch
from calib.data.rebatch import fit_batch
from calib.data.spool import Spool
from calib.data.stream import Stream
from calib.errors import DataError
from calib.signature import Shape, ShapeRange, TensorSpec, range_around


def record(data: Any, specs: Sequence[TensorSpec], *, limit: int | None = None) -> "Recording":
    """Draw and check anything that `as_loader` takes, for a model with these inputs."""
    return Recording(open_stream(data, limit=limit), specs)


class Recording:
    """A loader's batches, bound to a model's inputs. Use it in a `with` block, or close it.

    Attributes:
        num_batches: The batches in one pass.
        num_samples: The samples in one pass.
        batched: Whether the data came from a `BatchedDataLoader`.
        batch_size: If so, its batch size.
        labelled: Whether the batches have labels.
        preprocess: How the samples were made from images, if calib made them.
        shapes: For each input, the shapes that the model is fed, after `fit_batch`.
    """

    def __init__(self, stream: Stream, specs: Sequence[TensorSpec]) -> None:
        stream = stream.for_model(specs)
        self.num_batches = 0
        self.num_samples = 0
        self.batch_size = stream.batch_size
        self.batched = stream.batch_size is not None
        self.labelled = False
        self.preprocess = stream.source.preprocess
        self._stream = stream
        self._specs = list(specs)
        bounded = any((stream.limit, stream.source.num_batches, stream.source.num_samples))
        self._spool = None if stream.repeatable else Spool(bounded=bounded)
        try:
            self.shapes = self._draw()
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[Batch]:
        if self._spool is not None:
            return iter(self._spool)
        batches = self._stream.draw(self._specs, quiet=True)
        return (conform_batch(batch, self._specs) for batch in batches)

    def __enter__(self) -> "Recording":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Give back the disk space."""
        if self._spool is not None:
            self._spool.close()

    def _draw(self) -> dict[str, ShapeRange]:
        seen: dict[str, Counter[Shape]] = {spec.name: Counter() for spec in self._specs}
        with progress.task("Reading data", total=self._stream.num_batches) as task:
            for drawn in self._stream.draw(self._specs):
                batch = self._check(drawn, self.num_batches + 1)
                if self._spool is not None:
                    self._spool.append(batch)
                self.num_batches += 1
                self.num_samples += batch.samples
                self.labelled = batch.labels is not None
                for piece in fit_batch(batch, self._specs):
                    for counts, array in zip(seen.values(), piece.inputs, strict=True):
                        counts[array.shape] += 1
                task.advance()
        return {name: range_around(_commonest(counts), counts) for name, counts in seen.items()}

    def _check(self, batch: Batch, number: int) -> Batch:
        try:
            batch = conform_batch(batch, self._specs)
        except DataError as error:
            raise DataError(f"In batch {number}: {error}") from None
        for spec, array in zip(self._specs, batch.inputs, strict=True):
            if array.dtype.kind == "f" and np.isnan(array).any():
                index = [int(i) for i in np.unravel_index(np.isnan(array).argmax(), array.shape)]
                raise DataError(f"Input {spec.name!r} holds NaN in batch {number}, at {index}.")
        if number > 1 and self.labelled != (batch.labels is not None):
            raise DataError(f"Only one of batch 1 and batch {number} has labels.")
        return batch


def _commonest(counts: Counter[Shape]) -> Shape:
    [(shape, _)] = counts.most_common(1)
    return shape
