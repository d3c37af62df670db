"""Holding samples out, so that the quantized model is judged on data it was not fitted to."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from calib.calibrators import Range
from calib.data import Batch, Recording
from calib.data.batch import can_regroup
from calib.data.rebatch import first_samples, rebatch
from calib.refine import Workspace
from calib.refine.sampler import count_tokens
from calib.signature import TensorSpec

_FEWEST_SAMPLES = 8  # With fewer, all are needed to calibrate.
_MOST_ASIDE = 64
_ONE_IN = 4
_MOST_TOKENS, _ONE_TOKEN_IN = 1024, 6  # Each token is judged, so a few texts are enough.
# In a smaller tensor, a held-out sample may hold the largest value by mere chance.
_FEWEST_VALUES = 2048


class Split:
    """A recording minus its held-out samples, about a quarter, which `aside` gives.

    Whole batches are held out, spread over the data. If there are few, part of each one is.
    """

    def __init__(
        self, recording: Recording, specs: Sequence[TensorSpec], by_tokens: bool = False
    ) -> None:
        self._recording, self._specs = recording, specs
        batches, samples = recording.num_batches, recording.num_samples
        self.batches_aside: list[int] = []
        self.cuts_batches = False
        if samples >= _FEWEST_SAMPLES or (by_tokens and batches >= _ONE_IN):
            is_few = batches < _ONE_IN
            self.cuts_batches = is_few and all(self._can_cut(batch) for batch in recording)
            count = max(round(batches * min(1 / _ONE_IN, _MOST_ASIDE / samples)), 1)
            if batches > 1 and not self.cuts_batches:
                evenly = [int(x) for x in (np.arange(count) + 0.5) * batches / count]
                self.batches_aside = _among_tokens(recording) if by_tokens else evenly
        self.num_batches = batches - len(self.batches_aside)
        kept = 1 - 1 / _ONE_IN if self.cuts_batches else self.num_batches / batches
        self.num_samples = round(samples * kept)  # Roughly, if batches differ in size.

    @property
    def has_aside(self) -> bool:
        return self.cuts_batches or bool(self.batches_aside)

    def __iter__(self) -> Iterator[Batch]:
        for number, batch in enumerate(self._recording):
            if number not in self.batches_aside:
                yield self._cut(batch)[0] if self.cuts_batches else batch

    def aside(self) -> Iterator[Batch]:
        """The samples to judge on: those held out, or all if there were too few to hold any out."""
        whole = (x for n, x in enumerate(self._recording) if n in self.batches_aside)
        parts = (self._cut(batch)[1] for batch in self._recording)
        batches = parts if self.cuts_batches else whole if self.has_aside else self._recording
        return first_samples(batches, _MOST_ASIDE, self._specs)

    def _can_cut(self, batch: Batch) -> bool:
        return batch.samples >= _ONE_IN and can_regroup(batch, self._specs)

    def _cut(self, batch: Batch) -> list[Batch]:
        kept = batch.samples - min(batch.samples // _ONE_IN, _MOST_ASIDE)
        return list(rebatch([batch], kept, self._specs))


def _among_tokens(recording: Recording) -> list[int]:
    """The batches to hold out for a language model: evenly spread, and not decoding steps."""
    sizes = np.array([count_tokens(batch) for batch in recording])
    total, usual = sizes.sum(), np.average(sizes, weights=sizes)
    count = max(round(min(total / _ONE_TOKEN_IN, _MOST_TOKENS) / usual), 1)
    ends = np.cumsum(sizes * (sizes >= usual / _ONE_IN))
    return np.unique(np.searchsorted(ends, (np.arange(count) + 0.5) * ends[-1] / count)).tolist()


def unseen_bounds(workspace: Workspace, split: Split) -> dict[str, Range]:
    """The extremes of each tensor without the held-out samples.

    Ranges come from every sample, so held-out ones would never be clipped, as new data is.
    Narrowing the ranges to these bounds makes the check realistic.
    """
    extremes: dict[str, Any] = {}
    if split.cuts_batches:
        for tensors in workspace.run(_measured_tensors(workspace), "Setting samples aside"):
            for name, values in tensors.items():
                low, high = extremes.get(name, (0.0, 0.0))
                extremes[name] = (values.min(initial=low), values.max(initial=high))
    for name, tensor in workspace.statistics.items() if split.batches_aside else ():
        if len(tensor.batch_lows) == split.num_batches + len(split.batches_aside):
            lows, highs = np.delete([tensor.batch_lows, tensor.batch_highs], split.batches_aside, 1)
            extremes[name] = (min(lows.min(), 0), max(highs.max(), 0))
    return {
        name: (float(low), float(high))
        for name, (low, high) in extremes.items()
        if low < high and name not in workspace.overridden and _follows_data(workspace, name)
    }


def _measured_tensors(workspace: Workspace) -> list[str]:
    return [name for layer in workspace.layers if (name := layer.input.name) in workspace.ranges]


def _follows_data(workspace: Workspace, name: str) -> bool:
    """Whether the tensor's range came from its data, unlike a wider one from `Global`."""
    (low, high), tensor = workspace.ranges[name], workspace.statistics[name]
    is_within = max(-low, high) <= 1.001 * max(-tensor.low, tensor.high)
    return is_within and tensor.size >= _FEWEST_VALUES
