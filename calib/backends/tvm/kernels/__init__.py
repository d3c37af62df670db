"""Convolution and dense kernels, written as TIR that is already tiled, vectorised and threaded."""

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.kernels.direct import build_direct
from calib.backends.tvm.kernels.instructions import FLOAT_DOTS, INTEGER_DOTS
from calib.backends.tvm.kernels.layer import Grid, Kernel, Layer

__all__ = ["Grid", "Kernel", "Layer", "build_kernel"]


def build_kernel(layer: Layer, cpu: Cpu) -> Kernel:
    """The layer's PrimFunc, which depends on shapes and types only, and its packed constants."""
    dot = (INTEGER_DOTS if layer.input_grid else FLOAT_DOTS)[cpu.name]
    return build_direct(layer, dot)
