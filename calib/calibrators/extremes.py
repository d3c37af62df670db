"""Methods that look only at each batch's minimum and maximum, or at nothing."""

import math

import numpy as np

from calib.calibrators.base import Calibrator, Range
from calib.errors import OptionError
from calib.stats import TensorStatistics


class MinMax(Calibrator):
    """The smallest and largest value seen: nothing is clipped."""

    def range(self, statistics: TensorStatistics) -> Range:
        return statistics.low, statistics.high


class AverageMax(Calibrator):
    """The mean of the batches' minima, and of their maxima."""

    def range(self, statistics: TensorStatistics) -> Range:
        return _weighted_extremes(statistics, np.asarray(statistics.batch_weights, np.float64))


class MovingAverage(Calibrator):
    """The first batch's extremes, which each later batch moves towards its own by `rate`."""

    def __init__(self, rate: float = 0.1) -> None:
        if not 0 < rate <= 1:
            raise OptionError(f"the rate must be above 0 and at most 1, not {rate}")
        self.rate = rate

    def range(self, statistics: TensorStatistics) -> Range:
        later_batches = np.arange(len(statistics.batch_lows))[::-1]
        weights = (1.0 - self.rate) ** later_batches
        weights[1:] *= self.rate
        return _weighted_extremes(statistics, weights)


class Global(Calibrator):
    """One fixed range for every tensor: `Global(low, high)`, or `Global(8)` for -8 to 8."""

    def __init__(self, low: float = -8.0, high: float | None = None) -> None:
        self.low, self.high = (-abs(low), abs(low)) if high is None else (low, high)
        if not -math.inf < self.low < self.high < math.inf:
            raise OptionError(f"{self.low} to {self.high} is not a finite, rising range")

    def range(self, statistics: TensorStatistics) -> Range:
        return self.low, self.high


def _weighted_extremes(statistics: TensorStatistics, weights: np.ndarray) -> Range:
    if not weights.size:
        return 0.0, 0.0
    low, high = np.average([statistics.batch_lows, statistics.batch_highs], 1, weights)
    return float(low), float(high)
