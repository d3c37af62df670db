"""OpenVINO, on the CPU."""

from calib.backends.openvino.backend import OpenVinoBackend
from calib.backends.openvino.library import import_openvino

__all__ = ["OpenVinoBackend", "import_openvino"]
