"""From one tensor's values to its statistics."""

import math
from dataclasses import dataclass, field

import numpy as np

from calib.stats.histogram import Histogram
from calib.stats.tensor import TensorStatistics

# Feature maps are large and alike from place to place, so the histogram takes an even sample of
# about this many values from each. The extremes always come from every value.
_VALUES_PER_MAP = 16384


@dataclass
class BatchReduction:
    """One tensor over one of the loader's batches, which may take several runs of the model."""

    subsampled_from: int = 4  # The lowest rank at which the histogram may skip values.
    low: float = math.inf
    high: float = -math.inf
    histogram: Histogram = field(default_factory=Histogram)
    size: float = 0.0
    has_infinity: bool = False
    has_nan: bool = False

    def add(self, values: np.ndarray, weight: float = 1.0) -> None:
        """Count the values `weight` times; a negative weight takes values back out."""
        values = np.atleast_1d(values).astype(np.float32, copy=False)
        self.size += weight * values.size
        low, high = _extremes(values)
        self.has_nan |= math.isnan(low)
        if math.isnan(low) or low == -math.inf or high == math.inf:
            self.has_infinity = True
            values = values[np.isfinite(values)]
            low, high = _extremes(values)
        if weight > 0:
            self.low, self.high = min(self.low, low), max(self.high, high)
        stride = _stride(values.shape) if values.ndim >= self.subsampled_from else 1
        if stride > 1:
            values = values.reshape(len(values), -1)[:, stride // 2 :: stride]
        self.histogram += Histogram.of(values, weight * stride)

    def statistics(self, batch_weight: float) -> TensorStatistics:
        result = TensorStatistics(
            histogram=self.histogram, size=self.size, has_infinity=self.has_infinity
        )
        if self.low <= self.high:
            result.batch_lows.append(self.low)
            result.batch_highs.append(self.high)
            result.batch_weights.append(batch_weight)
        return result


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
