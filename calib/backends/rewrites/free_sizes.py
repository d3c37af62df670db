"""Rewrites for operators whose attributes would depend on a dynamic size."""

from itertools import accumulate, pairwise

import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.rules import rewrites
from calib.backends.rewrites.values import array_of, attribute, length, operand, rank
from calib.graph.editing import input_at


@rewrites("Split")
def split_by_slicing(node: ir.Node, build: Builder) -> list[ir.Value] | None:
    x, axis, count = operand(node), attribute(node, "axis", 0), len(node.outputs)
    if (sizes := input_at(node, 1)) is not None and array_of(sizes) is None:
        parts = [build.slice(sizes, 0, index, index + 1) for index in range(count)]
    elif sizes is None and _is_free(x, axis):
        total = build.Unsqueeze(build.size(x, axis), [0])
        parts = [build.Div(build.Add(total, count - 1), count)] * count
    else:
        return None
    bounds = [[0], *accumulate(parts, build.Add)]
    return [build.Slice(x, start, stop, [axis]) for start, stop in pairwise(bounds)]


@rewrites("Conv")
def pad_before_striding(node: ir.Node, build: Builder) -> None:
    """Replace strided `SAME` padding, which depends on the size, with a run-time Pad."""
    x, mode = operand(node), attribute(node, "auto_pad", "NOTSET")
    if not mode.startswith("SAME") or max(strides := attribute(node, "strides", [1])) == 1:
        return
    if not any(_is_free(x, axis) for axis in range(2, rank(x))):
        return
    before, after = [], []
    dilations = attribute(node, "dilations", [1] * len(strides))
    for axis, (stride, dilation) in enumerate(zip(strides, dilations, strict=True), start=2):
        window = (length(node.inputs[1], axis) - 1) * dilation + 1
        last = build.Sub(build.Unsqueeze(build.size(x, axis), [0]), 1)
        total = build.Max(build.Sub(window - 1, build.Mod(last, stride)), 0)
        before.append(build.Div(build.Add(total, int(mode == "SAME_LOWER")), 2))
        after.append(build.Sub(total, before[-1]))
    pads = build.Concat([0, 0], *before, [0, 0], *after, axis=0)
    node.replace_input_with(0, _padded(build, x, pads))
    del node.attributes["auto_pad"]


def _padded(build: Builder, x: ir.Value, pads: ir.Value) -> ir.Value:
    """Pad a tensor. A quantized one is padded as integers, so that its layer still reads those."""
    source = x.producer()
    if source is None or source.op_type != "DequantizeLinear":
        return build.Pad(x, pads)
    integers, scale, zero_point = (input_at(source, index) for index in range(3))
    if (zero := array_of(zero_point)) is None or zero.ndim or source.domain:
        return build.Pad(x, pads)
    return build.DequantizeLinear(build.Pad(integers, pads, zero), scale, zero_point)


def _is_free(x: ir.Value, axis: int) -> bool:
    return x.shape is not None and not isinstance(x.shape[axis], int)
