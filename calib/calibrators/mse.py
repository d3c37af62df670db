"""Clipping where the squared error is least."""

import numpy as np

from calib.calibrators.base import Calibrator, Range
from calib.stats import TensorStatistics

_STEPS = 255
_SHARES = np.linspace(1, 0.01, 100)  # Fractions of each extreme to try. The widest wins a tie.


class MSE(Calibrator):
    """The range with the least squared error from rounding to 256 levels and from clipping."""

    def range(self, statistics: TensorStatistics) -> Range:
        lower, upper, counts = statistics.bins()
        if statistics.low == statistics.high:
            return statistics.low, statistics.high
        values = (lower + upper) / 2
        lows = min(statistics.low, 0) * _SHARES[:, None]
        highs = max(statistics.high, 0) * _SHARES[None, :]
        step = (highs - lows) / _STEPS
        moments = [np.concatenate([[0], np.cumsum(counts * values**power)]) for power in range(3)]

        def between(start: np.ndarray | float, end: np.ndarray | float) -> list[np.ndarray]:
            """The count, sum and sum of squares of the values in an interval."""
            first, last = np.searchsorted(values, start), np.searchsorted(values, end)
            return [moment[last] - moment[first] for moment in moments]

        def clipping(tail: list[np.ndarray], bound: np.ndarray) -> np.ndarray:
            return tail[2] - 2 * bound * tail[1] + bound**2 * tail[0]

        # Values within half a step of zero round to it; the others' error is uniform over a step.
        near_zero = between(np.maximum(-step / 2, lows), np.minimum(step / 2, highs))
        above = np.nextafter(highs, np.inf)
        rounded = between(lows, above)[0] - near_zero[0]
        error = near_zero[2] + rounded * step**2 / 12
        error += clipping(between(-np.inf, lows), lows) + clipping(between(above, np.inf), highs)

        row, column = np.unravel_index(np.argmin(error), error.shape)
        low, high = np.clip([lows[row, 0], highs[0, column]], statistics.low, statistics.high)
        return float(low), float(high)
