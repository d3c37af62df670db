"""What every calibrator is."""

from abc import ABC, abstractmethod

from calib.stats import TensorStatistics

Range = tuple[float, float]


class Calibrator(ABC):
    """Statistics in, range out. Its `repr` is recorded as the calibration's method."""

    @abstractmethod
    def range(self, statistics: TensorStatistics) -> Range:
        """The real interval that the integers should cover."""

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"
