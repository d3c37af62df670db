"""A transposed convolution as a plain one, with no multiplications by inserted zeros.

Output pixels that are a stride apart use the same taps. So one plain convolution computes every
phase of the stride as its own set of channels, and its reader interleaves them.
"""

import numpy as np
from tvm import relax, te, tirx

from calib.backends.tvm.expressions import constant, dtype_of, known_shape, shape_of
from calib.backends.tvm.kernels.program import ceil_div
from calib.backends.tvm.passes.rules import Block


def deconvolve_by_phase(block: Block, call: relax.Call) -> relax.Expr | None:
    """The result of a `conv2d_transpose`, or `None` unless it has constant float32 weights."""
    attributes, (x, kernel) = call.attrs, call.args
    layouts = (attributes.data_layout, attributes.kernel_layout, attributes.out_layout)
    if layouts != ("NCHW", "IOHW", "NCHW") or known_shape(x) is None:
        return None
    if not block.is_constant(kernel) or set(map(dtype_of, (x, kernel, call))) != {"float32"}:
        return None
    weights = block.array(kernel)
    groups, channels = attributes.groups, weights.shape[1]
    strides, before = np.array(list(attributes.strides)), np.array(list(attributes.padding)[:2])
    taps = _taps_by_phase(weights, groups, strides, np.array(list(attributes.dilation)))
    top, left = (extent - 1 for extent in taps.shape[2:])
    axes = zip(before.tolist(), strides.tolist(), shape_of(call)[2:], shape_of(x)[2:], strict=True)
    bottom, right = (max(ceil_div(skip + size, step) - had, 0) for skip, step, size, had in axes)
    pads = (top, left, bottom, right)
    phases = block.emit(relax.op.nn.conv2d(x, constant(taps), padding=pads, groups=groups))
    (stride_y, stride_x), (skip_y, skip_x) = strides.tolist(), before.tolist()

    def interleave(source: te.Tensor, shape: list[tirx.Expr]) -> te.Tensor:
        def element(n: tirx.Var, c: tirx.Var, y: tirx.Var, x: tirx.Var) -> tirx.Expr:
            y, x = y + skip_y, x + skip_x
            phase = (c // channels * stride_y + y % stride_y) * stride_x + x % stride_x
            return source[n, phase * channels + c % channels, y // stride_y, x // stride_x]

        return te.compute(shape, element, name="interleave")

    return block.builder.call_te(interleave, phases, call.ty.shape)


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
