"""From one tensor's values to its statistics."""

import math
from typing import NamedTuple

import numpy as np

from calib.stats.histogram import Counts, Tally, count
from calib.stats.tensor import TensorStatistics

# Feature maps are large and alike from place to place, so the histogram takes an even sample of
# about this many values from each. The extremes always come from every value.
_VALUES_PER_MAP = 16384


class Summary(NamedTuple):
    """What is kept of one tensor from one run of the model."""

    low: float
    high: float
    size: float
    counts: Counts
    has_infinity: bool
    has_nan: bool

    @classmethod
    def of(cls, values: np.ndarray, weight: float, subsampled_from: int) -> "Summary":
        """Count the values `weight` times; a negative weight takes values back out.

        `subsampled_from` is the lowest rank at which the histogram may skip values.
        """
        values = np.atleast_1d(values).astype(np.float32, copy=False)
        size, (low, high) = weight * values.size, _extremes(values)
        has_nan = math.isnan(low)
        if has_infinity := has_nan or low == -math.inf or high == math.inf:
            values = values[np.isfinite(values)]
            low, high = _extremes(values)
        if weight < 0:
            low, high = math.inf, -math.inf
        stride = _stride(values.shape) if values.ndim >= subsampled_from else 1
        if stride > 1:
            values = values.reshape(len(values), -1)[:, stride // 2 :: stride]
        return cls(low, high, size, count(values, weight * stride), has_infinity, has_nan)


class Reduction:
    """One tensor over some of the loader's batches, each of which may take several runs."""

    def __init__(self) -> None:
        self._statistics, self._tally = TensorStatistics(), Tally()
        self._low, self._high = math.inf, -math.inf  # Of the current batch.

    def add(self, summary: Summary) -> None:
        self._low, self._high = min(self._low, summary.low), max(self._high, summary.high)
        self._statistics.size += summary.size
        self._statistics.has_infinity |= summary.has_infinity
        self._tally.add(summary.counts)

    def end_batch(self, weight: float) -> None:
        if self._low <= self._high:
            self._statistics.batch_lows.append(self._low)
            self._statistics.batch_highs.append(self._high)
            self._statistics.batch_weights.append(weight)
        self._low, self._high = math.inf, -math.inf

    def statistics(self) -> TensorStatistics:
        self._statistics.histogram = self._tally.histogram()
        return self._statistics


def _extremes(values: np.ndarray) -> tuple[float, float]:
    return float(values.min(initial=np.inf)), float(values.max(initial=-np.inf))


def _stride(shape: tuple[int, ...]) -> int:
    """A step that visits every row, column and channel alike, whatever the batch size."""
    if 0 in shape:
        return 1
    per_sample = math.prod(shape[1:])
    stride = max(per_sample // _VALUES_PER_MAP, 1)
    while math.gcd(stride, per_sample) > 1:
        stride += 1
    return stride
