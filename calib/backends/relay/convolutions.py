"""The convolutions that Relay has no kernel for, in terms of those that it has."""

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites import Builder, attribute, rank, rewrites
from calib.backends.rewrites.indexing import lengths
from calib.backends.rewrites.values import operand
from calib.graph.editing import input_at


@rewrites("ConvTranspose")
def deconvolution_by_spreading(node: ir.Node, build: Builder) -> ir.Value | None:
    """A Conv with mirrored weights, over the input with zeros between its values."""
    x, weights = operand(node), operand(node, 1)
    inputs, outputs, *kernel = lengths(weights)
    axes, groups = len(kernel), attribute(node, "group", 1)
    strides, dilations = (attribute(node, name, [1] * axes) for name in ("strides", "dilations"))
    crops = np.reshape(attribute(node, "pads", [0] * 2 * axes), (2, axes))
    pads = (np.array(kernel) - 1) * dilations - crops
    if axes == 2 and groups == 1 and max(dilations) == 1 and pads.min() >= 0:
        return None
    pads[1] += np.array(attribute(node, "output_padding", 0)) - np.array(strides) + 1
    padded = build.Pad(_spread(build, x, strides), np.pad(pads, [(0, 0), (2, 0)]).ravel())

    grouped = build.Reshape(weights, [groups, inputs // groups, outputs, -1])
    mirrored = build.Gather(grouped, np.arange(np.prod(kernel))[::-1].copy(), axis=3)
    swapped = build.Transpose(mirrored, perm=[0, 2, 1, 3])
    filters = build.Reshape(swapped, [groups * outputs, -1, *kernel])
    return build.Conv(padded, filters, *node.inputs[2:], dilations=dilations, group=groups)


def _spread(build: Builder, x: ir.Value, strides: list[int]) -> ir.Value:
    """Put `stride - 1` zeros after each value."""
    for axis, stride in enumerate(strides, start=2):
        if stride > 1:
            shape, pads = lengths(x), [0] * 2 * (rank(x) + 1)
            pads[len(shape) + 2 + axis] = stride - 1
            shape[axis] *= stride
            x = build.Reshape(build.Pad(build.Unsqueeze(x, [axis + 1]), pads), shape)
    return x


@rewrites("Conv")
def volumes_group_by_group(node: ir.Node, build: Builder) -> ir.Value | None:
    groups = attribute(node, "group", 1)
    if groups == 1 or rank(operand(node, 1)) != 5:
        return None

    def part(index: int, axis: int, group: int) -> ir.Value:
        size = lengths(operand(node, index))[axis] // groups
        return build.slice(operand(node, index), axis, group * size, (group + 1) * size)

    operands = [(0, 1), (1, 0), *([] if input_at(node, 2) is None else [(2, 0)])]
    options = {**node.attributes, "group": 1}
    parts = [
        build.Conv(*(part(index, axis, group) for index, axis in operands), **options)
        for group in range(groups)
    ]
    return build.Concat(*parts, axis=1)
