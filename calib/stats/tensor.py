"""All that a calibrator may know about one tensor."""

import math
from array import array
from dataclasses import dataclass, field

import numpy as np

from calib.stats.histogram import Histogram


@dataclass(eq=False)
class TensorStatistics:
    """The finite values that one tensor took, without the values themselves."""

    # One entry for each of the loader's batches, in order.
    batch_lows: array = field(default_factory=lambda: array("f"))
    batch_highs: array = field(default_factory=lambda: array("f"))
    batch_weights: array = field(default_factory=lambda: array("f"))
    histogram: Histogram = field(default_factory=Histogram)
    size: float = 0.0  # How many values there were.
    has_infinity: bool = False  # NaN counts too. Either way, 8 bits cannot hold the tensor.

    @property
    def low(self) -> float:
        """The exact minimum."""
        return min(self.batch_lows, default=0.0)

    @property
    def high(self) -> float:
        """The exact maximum."""
        return max(self.batch_highs, default=0.0)

    def merge(self, later: "TensorStatistics") -> None:
        """Take in the statistics of the batches that follow these."""
        self.batch_lows.extend(later.batch_lows)
        self.batch_highs.extend(later.batch_highs)
        self.batch_weights.extend(later.batch_weights)
        self.histogram += later.histogram
        self.size += later.size
        self.has_infinity |= later.has_infinity

    def rectified(self, ceiling: float = math.inf) -> "TensorStatistics":
        """The statistics after a Relu, or a Clip from zero, which need not be measured."""
        return TensorStatistics(
            array("f", np.clip(self.batch_lows, 0, ceiling)),
            array("f", np.clip(self.batch_highs, 0, ceiling)),
            self.batch_weights[:],
            self.histogram.rectified(ceiling),
            self.size,
            self.has_infinity,
        )

    def bins(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The histogram's lower edges, upper edges and counts, within the exact extremes."""
        lower, upper, counts = self.histogram.bins()
        low, high = self.low, self.high
        return lower.clip(low, high), upper.clip(low, high), counts

    def quantile(self, share: float) -> float:
        """The value below which this share of all values lies."""
        lower, upper, counts = self.bins()
        if share <= 0 or share >= 1 or not counts.size:
            return self.low if share < 0.5 else self.high
        below = np.cumsum(counts)
        wanted = share * below[-1]
        index = int(np.searchsorted(below, wanted))
        unused = (below[index] - wanted) / counts[index]
        return float(upper[index] - unused * (upper[index] - lower[index]))
