"""Running the float model and reducing each batch to small statistics that merge."""

from calib.stats.histogram import Histogram
from calib.stats.tensor import TensorStatistics

__all__ = ["Histogram", "TensorStatistics"]
