"""The batches that passes look at, and where their tensors hold padding."""

import heapq
import math
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Protocol

from calib import progress
from calib.data import Batch, Recording, record
from calib.data.batch import batch_dimension
from calib.data.rebatch import first_samples, fit_batch, rebatch
from calib.graph import Model
from calib.stats import TensorStatistics
from calib.stats.collect import collect
from calib.stats.padding import Padding, find_padding, may_be_padded

# Stepping by the golden ratio cannot fall in step with a pattern in the data.
_GOLDEN = 0.6180339887
_TOKENS_IN_A_RUN = 512
_GLIMPSES, _GLIMPSED_TOKENS, _GLIMPSED_PARTS = 2, 32, 3


class Batches(Protocol):
    """A recording, or a part of one."""

    num_batches: int
    num_samples: int

    def __iter__(self) -> Iterator[Batch]: ...


class Sampler:
    """Serves the `fitted` batches to passes. If `only` names tensors, the model may be large."""

    def __init__(
        self, model: Model, recording: Recording, fitted: Batches, only: Sequence[str] | None
    ) -> None:
        self._model, self._recording, self._fitted, self.only = model, recording, fitted, only
        self.batches, self.samples = fitted.num_batches, fitted.num_samples

    def spread(self, share: float) -> set[int]:
        """The indices of about that share of the batches, spread over the data."""
        return {number for number in range(self.batches) if number * _GOLDEN % 1 < share}

    def pieces(self, numbers: Collection[int], activity: str) -> Iterator[Batch]:
        """The batches with these indices, split or padded to a size that the model takes."""
        specs = self._model.inputs
        may_split = self.only is not None and isinstance(batch_dimension(specs), str)
        with progress.task(activity, len(numbers)) as task:
            for batch in (x for number, x in enumerate(self._fitted) if number in numbers):
                most = max(batch.samples * _TOKENS_IN_A_RUN // count_tokens(batch), 1)
                is_large = may_split and most < batch.samples
                yield from rebatch([batch], most, specs) if is_large else fit_batch(batch, specs)
                task.advance()

    def glimpse(self) -> dict[str, TensorStatistics]:
        """Statistics of every tensor, from a few short samples.

        They are too few for ranges, but tell which tensors would overflow in half precision.
        """

        def oddness(batch: Batch) -> float:
            return abs(math.log(count_tokens(batch) / batch.samples / _GLIMPSED_TOKENS))

        specs = self._model.inputs
        singles = (next(first_samples([batch], 1, specs)) for batch in self._recording)
        chosen = heapq.nsmallest(_GLIMPSES, singles, key=oddness)
        feeds = [{x.name: y for x, y in zip(specs, each.inputs, strict=True)} for each in chosen]
        graph, found = self._model.onnx.graph, dict[str, TensorStatistics]()
        values = (*graph.inputs, *(value for node in graph for value in node.outputs))
        names = [value.name for value in values if value.name]
        with record(feeds, specs) as few:
            for part in range(_GLIMPSED_PARTS):  # In parts, to limit peak memory.
                some = [*names[part::_GLIMPSED_PARTS], *(self.only or ())[-1:]]
                found |= collect(self._model, few, Padding(), some)
        return found

    @cached_property
    def padding(self) -> Padding:
        # Finding it takes a dozen runs.
        if self.only is None or any(may_be_padded(self._model, x) for x in self._recording):
            return find_padding(self._model, self._recording, self.only)
        return Padding()


def count_tokens(batch: Batch) -> int:
    """The tokens in a batch: the size of its smallest integer matrix, as a mask covers the past
    too.
    """
    sizes = (x.size for x in batch.inputs if x.dtype.kind == "i" and x.ndim == 2)
    return max(min(sizes, default=batch.samples), 1)
