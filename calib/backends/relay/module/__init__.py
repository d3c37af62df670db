"""The `relay.quantize` route: symmetric and per-tensor. Importing this package needs Relay."""

from calib.backends.relay.module.from_onnx import quantize_onnx
from calib.backends.relay.module.storage import load_program

__all__ = ["load_program", "quantize_onnx"]
