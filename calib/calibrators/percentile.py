"""Clipping a fixed share of the values."""

from calib.calibrators.base import Calibrator, Range
from calib.errors import OptionError
from calib.stats import TensorStatistics


class Percentile(Calibrator):
    """Clips `100 - percentile` percent of the values from each tail, each on its own."""

    def __init__(self, percentile: float = 99.999) -> None:
        if not 50 < percentile <= 100:
            raise OptionError(
                f"the percentile must be above 50 and at most 100, such as 99.99, not {percentile}"
            )
        self.percentile = percentile

    def range(self, statistics: TensorStatistics) -> Range:
        share = self.percentile / 100
        return statistics.quantile(1 - share), statistics.quantile(share)
