"""The loader behind every source: it transforms, binds, limits and regroups raw batches."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from calib.data.batch import Batch
from calib.data.fields import Fields
from calib.data.loader import BatchedDataLoader, DataLoader
from calib.data.rebatch import first_samples, rebatch
from calib.data.sources.base import Annotated, Source
from calib.errors import CalibWarning, DataError
from calib.signature import TensorSpec


@dataclass(frozen=True, eq=False)
class Stream:
    """A source, and the steps that turn its raw batches into a model's."""

    source: Source
    transforms: tuple[Callable[[Any], Any], ...] = ()
    fields: Fields = field(default_factory=Fields)
    limit: int | None = None
    regroup_to: int | None = None

    @property
    def batch_size(self) -> int | None:
        return self.regroup_to or self.source.batch_size

    @property
    def repeatable(self) -> bool:
        """Whether drawing again is cheap and gives the same batches."""
        return self.source.repeatable and not self.transforms

    @property
    def num_samples(self) -> int | None:
        total = self.source.num_samples
        return None if total is None else min(total, self.limit or total)

    @property
    def num_batches(self) -> int | None:
        if self.num_samples is not None and self.batch_size is not None:
            return math.ceil(self.num_samples / self.batch_size)
        return None if self.limit or self.regroup_to else self.source.num_batches

    def for_model(self, specs: Sequence[TensorSpec]) -> "Stream":
        """The stream, once the model has settled whether the source holds samples or batches."""
        ranks = [len(spec.shape) for spec in specs if spec.shape is not None]
        source = self.source.by_model_rank.get(max(ranks, default=-1))
        if source is None or self.transforms:
            return self
        return replace(self, source=replace(source, labels=self.source.labels))

    def draw(self, specs: Sequence[TensorSpec] | None, *, quiet: bool = False) -> Iterator[Batch]:
        """One pass, bound to `specs` if those are given. Unless `quiet`, it reports unused keys."""
        batches = self._bound(specs, quiet)
        if self.source.labels is not None:
            batches = _with_labels(batches, self.source.labels)
        if self.limit is not None:
            batches = first_samples(batches, self.limit, specs)
        if self.regroup_to and self.regroup_to != self.source.batch_size:
            batches = rebatch(batches, self.regroup_to, specs)
        return batches

    def _bound(self, specs: Sequence[TensorSpec] | None, quiet: bool) -> Iterator[Batch]:
        empty = True
        for drawn in self.source.batches():
            raw, labels = drawn if isinstance(drawn, Annotated) else (drawn, None)
            for transform in self.transforms:
                raw = transform(raw)
            batch, unused = self.fields.bind(
                raw, specs, ends_with_labels=self.source.ends_with_labels
            )
            if labels is not None and batch.labels is None and len(labels) == batch.samples:
                batch = replace(batch, labels=labels)
            if unused and empty and not quiet:
                warnings.warn(
                    f"The model has no input for these keys, so they are unused: {unused}.",
                    CalibWarning,
                    stacklevel=2,
                )
            if batch.samples:
                empty = False
                yield batch
        if empty:
            raise DataError(self.source.why_empty)


def _with_labels(batches: Iterator[Batch], labels: np.ndarray) -> Iterator[Batch]:
    seen = 0
    for batch in batches:
        start, seen = seen, seen + batch.samples
        if seen > len(labels):
            raise DataError(f"There are {len(labels)} labels for at least {seen} samples.")
        yield replace(batch, labels=labels[start:seen])
    if seen < len(labels):
        raise DataError(f"There are {len(labels)} labels for {seen} samples.")


class StreamLoader(DataLoader):
    """The public face of a stream."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.num_batches = stream.num_batches

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        return (batch.inputs for batch in self.stream.draw(None))

    def labelled(self) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
        for batch in self.stream.draw(None):
            if batch.labels is None:
                raise DataError(
                    "The data has no labels. Give as_loader `labels`: an array, "
                    "or the key or position of the field that holds them."
                )
            yield batch.inputs, batch.labels


class BatchedStreamLoader(StreamLoader, BatchedDataLoader):
    """The public face of a stream that has a batch size."""

    def __init__(self, stream: Stream, batch_size: int) -> None:
        super().__init__(stream)
        self.batch_size = batch_size
        self.num_samples = stream.num_samples
