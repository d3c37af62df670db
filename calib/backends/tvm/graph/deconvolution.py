"""ConvTranspose on the convolution kernels, with no multiplications by inserted zeros.

Output pixels that are a stride apart use the same taps. So one plain convolution computes every
phase of the stride as its own set of channels, and its reader interleaves them.
"""

import numpy as np
import onnx_ir as ir
from tvm import te, tirx

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.graph.layers import OpenLayer
from calib.backends.tvm.graph.tensors import Tensor, channels_last
from calib.backends.tvm.kernels.layer import Layer


def emit_deconvolution(
    node: ir.Node, x: Tensor, weights: np.ndarray, bias: np.ndarray | None, cpu: Cpu
) -> Tensor | None:
    """The node's result, or `None` unless it is 2-D and float32."""
    attributes = node.attributes
    if x.rank != 4 or weights.dtype != np.float32:
        return None
    groups, channels = attributes.get_int("group", 1), weights.shape[1]
    strides = np.array(attributes.get_ints("strides", (1, 1)))
    dilations = np.array(attributes.get_ints("dilations", (1, 1)))
    before, after = np.reshape(attributes.get_ints("pads", (0, 0, 0, 0)), (2, 2))
    inputs = np.array(x.shape[2:])
    window = (np.array(weights.shape[2:]) - 1) * dilations + 1
    outputs = (inputs - 1) * strides + window - before - after
    outputs += attributes.get_ints("output_padding", (0, 0))

    taps = _taps_by_phase(weights, groups, strides, dilations)
    biases = np.zeros(groups * channels, np.float32) if bias is None else bias
    top, left = (extent - 1 for extent in taps.shape[2:])
    bottom, right = np.maximum(-(-(before + outputs) // strides) - inputs, 0).tolist()
    layer = Layer(
        input_shape=(x.shape[0], x.shape[2], x.shape[3], x.shape[1]),
        weights=taps,
        bias=np.tile(biases.reshape(groups, channels), strides.prod()).ravel(),
        pads=(top, left, bottom, right),
        groups=groups,
    )
    batch, *extents, depth = layer.output_shape
    order = channels_last(4)
    shape = (batch, depth, *extents)
    phases = OpenLayer(layer, x.dequantized(), order, shape, node.name or node.op_type).emit(cpu)
    (stride_y, stride_x), (skip_y, skip_x) = strides.tolist(), before.tolist()

    def interleave(source: te.Tensor) -> te.Tensor:
        def element(n: tirx.Var, c: tirx.Var, y: tirx.Var, x: tirx.Var) -> tirx.Expr:
            y, x = y + skip_y, x + skip_x
            phase = (c // channels * stride_y + y % stride_y) * stride_x + x % stride_x
            return source[n, phase * channels + c % channels, y // stride_y, x // stride_x]

        return te.compute((batch, groups * channels, *outputs.tolist()), element, name="interleave")

    return Tensor.computed(x.builder, x.builder.call_te(interleave, phases.values()), order)


def _taps_by_phase(
    weights: np.ndarray, groups: int, strides: np.ndarray, dilations: np.ndarray
) -> np.ndarray:
    """OIHW weights whose outputs are ordered by group, phase and channel."""
    inputs, channels, *kernel = weights.shape
    window = (np.array(kernel) - 1) * dilations + 1
    rows, columns = -(-window // strides)
    spread = np.zeros((inputs, channels, rows * strides[0], columns * strides[1]), np.float32)
    spread[:, :, : window[0] : dilations[0], : window[1] : dilations[1]] = weights
    split = spread.reshape(groups, -1, channels, rows, strides[0], columns, strides[1])
    taps = split.transpose(0, 4, 6, 2, 1, 3, 5)[..., ::-1, ::-1]
    return taps.reshape(-1, inputs // groups, rows, columns)
