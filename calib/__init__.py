"""Post-training INT8 calibration: calibrate once, run on any backend, compare side by side."""

__version__ = "0.1.0"
