"""calib calibrate model.onnx --data x.npy -o model.calib --calibrator sigma:3"""

import numpy as np

import calib


class Sigma(calib.Calibrator):
    """Covers `width` standard deviations on each side of the mean."""

    def __init__(self, width: float = 4.0) -> None:
        self.width = width

    def range(self, statistics: calib.TensorStatistics) -> tuple[float, float]:
        lower, upper, counts = statistics.bins()
        if not counts.any():
            return statistics.low, statistics.high
        values = (lower.astype(float) + upper) / 2
        mean = np.average(values, weights=counts)
        reach = self.width * np.average((values - mean) ** 2, weights=counts) ** 0.5
        return max(mean - reach, statistics.low), min(mean + reach, statistics.high)
