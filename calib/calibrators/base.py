"""What every calibrator is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping

from calib.errors import OptionError
from calib.stats import TensorStatistics
from calib.text import as_call

Range = tuple[float, float]


class Calibrator(ABC):
    """Statistics in, range out. Its `repr` is recorded as the calibration's method."""

    @abstractmethod
    def range(self, statistics: TensorStatistics) -> Range:
        """The real interval that the integers should cover."""

    def __repr__(self) -> str:
        return as_call(self)


def choose_ranges(
    statistics: Mapping[str, TensorStatistics],
    default: Calibrator,
    overrides: Mapping[str, Calibrator] | None = None,
) -> dict[str, Range]:
    """Apply a calibrator, which may be the user's own, to every tensor."""
    ranges = {}
    for name, tensor in statistics.items():
        calibrator = (overrides or {}).get(name, default)
        low, high = map(float, calibrator.range(tensor))
        if not -math.inf < low <= high < math.inf:
            raise OptionError(f"{calibrator!r} gave tensor {name!r} the range {low} to {high}")
        ranges[name] = (low, high)
    return ranges
