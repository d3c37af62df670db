"""Trying many ways to quantize, on one machine or several."""

from calib.sweeps.results import SweepResults
from calib.sweeps.run import sweep

__all__ = ["SweepResults", "sweep"]
