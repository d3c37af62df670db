"""The result of calibrating a model: making it, using it and storing it."""

from calib.calibration.calibrate import calibrate
from calib.calibration.result import Calibration

__all__ = ["Calibration", "calibrate"]
