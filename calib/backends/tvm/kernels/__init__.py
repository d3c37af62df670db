"""Convolution and dense kernels, written as TIR that is already tiled, vectorised and threaded."""

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.kernels.depthwise import build_depthwise, is_depthwise
from calib.backends.tvm.kernels.direct import build_direct, weight_matrices
from calib.backends.tvm.kernels.instructions import FLOAT_DOTS, INTEGER_DOTS, WIDE_DOTS
from calib.backends.tvm.kernels.layer import Kernel, Layer
from calib.backends.tvm.kernels.pairing import PairedPanels
from calib.backends.tvm.kernels.panels import PlainPanels
from calib.backends.tvm.kernels.winograd import build_winograd, choose_transform

__all__ = ["Kernel", "Layer", "build_kernel"]


def build_kernel(layer: Layer, cpu: Cpu) -> Kernel:
    """The layer's PrimFunc, which holds no weight or scale, and the constants that do."""
    dot = (INTEGER_DOTS if layer.input_grid else FLOAT_DOTS)[cpu.name]
    if is_depthwise(layer):
        return build_depthwise(layer, dot)
    if layer.input_grid and cpu.name in WIDE_DOTS:
        wide, direct_cost = WIDE_DOTS[cpu.name]
        if transform := choose_transform(layer, direct_cost):
            return build_winograd(layer, wide, transform)
    matrices = weight_matrices(layer)
    if layer.input_grid and cpu.name == "avx2" and (paired := PairedPanels(matrices)).pays:
        return build_direct(layer, paired)
    return build_direct(layer, PlainPanels(matrices, dot))
