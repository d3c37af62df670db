"""Convolution and dense kernels, written as TIR that is already tiled, vectorised and threaded."""

import math
from dataclasses import replace

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.kernels.dense import Dense, build_dense
from calib.backends.tvm.kernels.depthwise import build_depthwise, is_depthwise
from calib.backends.tvm.kernels.direct import build_direct, weight_matrices
from calib.backends.tvm.kernels.image import element_type
from calib.backends.tvm.kernels.instructions import (
    FLOAT_DOTS,
    INTEGER_DOTS,
    MOST_WIDE_TERMS,
    W8_DOTS,
    W8A16_DOTS,
    WIDE_DOTS,
    Dot,
)
from calib.backends.tvm.kernels.layer import Kernel, Layer
from calib.backends.tvm.kernels.pairing import PairedPanels
from calib.backends.tvm.kernels.panels import PlainPanels
from calib.backends.tvm.kernels.winograd import build_winograd, choose_transform
from calib.backends.tvm.sizes import usual

__all__ = ["Kernel", "Layer", "build_kernel"]

# For shorter sums, padding and loop overhead cancel the gain from pairing.
_LEAST_PAIRED_DEPTH = 128


def build_kernel(layer: Layer, cpu: Cpu) -> Kernel:
    """The layer's PrimFunc, which holds no weight or scale, and the constants that do."""
    if isinstance(layer, Dense):
        return build_dense(layer, cpu)
    if element_type(layer.input_grid) == "uint8":
        return _build_w8a8(layer, cpu)
    dot = _dot_for(layer, cpu)
    if is_depthwise(layer):
        return build_depthwise(layer, dot)
    return build_direct(layer, PlainPanels(weight_matrices(layer), dot))


def _build_w8a8(layer: Layer, cpu: Cpu) -> Kernel:
    dot = INTEGER_DOTS[cpu.name]
    if is_depthwise(layer):
        return build_depthwise(layer, dot)
    if cpu.name in WIDE_DOTS:
        wide, direct_cost = WIDE_DOTS[cpu.name]
        if transform := choose_transform(layer, direct_cost):
            return build_winograd(layer, wide, transform)
    matrices = weight_matrices(layer)
    if usual(math.prod(layer.output_shape[:3])) <= dot.max_rows:
        # One tile reads each weight once, so the time goes into fetching them.
        return build_direct(layer, PlainPanels(matrices, replace(dot, keeps_bytes=True)))
    is_deep = matrices.shape[2] >= _LEAST_PAIRED_DEPTH
    if cpu.name == "avx2" and is_deep and (paired := PairedPanels(matrices)).pays:
        return build_direct(layer, paired)
    return build_direct(layer, PlainPanels(matrices, dot))


def _dot_for(layer: Layer, cpu: Cpu) -> Dot:
    """The dot-product instruction for an input in int16 or float32."""
    if layer.weight_scales is None:
        return FLOAT_DOTS[cpu.name]
    # The depthwise kernel keeps one sum for a whole window, so a huge window is summed in float32.
    is_huge = is_depthwise(layer) and layer.weights[0].size > MOST_WIDE_TERMS
    return (W8A16_DOTS if layer.input_grid and not is_huge else W8_DOTS)[cpu.name]
