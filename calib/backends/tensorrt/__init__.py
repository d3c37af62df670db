"""TensorRT 8.6, 10 and 11, and TensorRT-RTX."""

from calib.backends.tensorrt.backend import TensorRTBackend

__all__ = ["TensorRTBackend"]
