"""Convolutions with explicit padding."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.indexing import lengths
from calib.backends.rewrites.rules import rewrites
from calib.backends.rewrites.values import UnsupportedError, attribute, length, rank
from calib.graph.editing import input_at


@rewrites("Conv")
def explicit_convolution(node: ir.Node, build: Builder) -> None:
    """Replace `auto_pad` with explicit `pads`."""
    mode = attribute(node, "auto_pad", "NOTSET")
    node.attributes.pop("auto_pad", None)
    if mode.startswith("SAME"):
        strides = np.array(attribute(node, "strides", 1))
        sizes = _sizes(node) if strides.max() > 1 else 1  # Without a stride, sizes may be dynamic.
        totals = np.maximum((sizes - 1) // strides * strides + _window(node) - sizes, 0)
        before = (totals + (mode == "SAME_LOWER")) // 2
        _set(node, "pads", [*before, *(totals - before)])


@rewrites("ConvTranspose")
def explicit_deconvolution(node: ir.Node, build: Builder) -> ir.Value | None:
    """Replace `auto_pad` and `output_shape`, and keep `output_padding` below the stride."""
    x, weights = node.inputs[:2]
    axes = rank(weights) - 2
    mode, wanted = attribute(node, "auto_pad", "NOTSET"), attribute(node, "output_shape")
    strides = np.array(attribute(node, "strides", [1] * axes))
    extra = np.array(attribute(node, "output_padding", [0] * axes))
    before, after = np.reshape(attribute(node, "pads", [0] * 2 * axes), (2, axes))
    if wanted is not None or mode.startswith("SAME"):
        # What SAME takes away does not depend on the size, which may be free.
        sizes = np.ones(axes, int) if wanted is None else _sizes(node)
        whole = (sizes - 1) * strides + _window(node) + extra
        outputs = np.minimum(sizes * strides, whole) if wanted is None else wanted[-axes:]
        totals = np.maximum(whole - outputs, 0)
        before = (totals + (mode != "SAME_UPPER")) // 2
        after, extra = totals - before, extra + np.maximum(outputs - whole, 0)
    for name in ("auto_pad", "output_shape"):
        node.attributes.pop(name, None)
    common = np.minimum(after, extra)  # What one adds at the end, the other takes away.
    _set(node, "pads", [*before, *(after - common)])
    extra = extra - common
    _set(node, "output_padding", extra * (extra < strides))
    if np.all(extra < strides):
        return None
    unbiased = build.ConvTranspose(x, weights, **node.attributes)
    y = build.Pad(unbiased, [*[0] * (axes + 4), *(extra * (extra >= strides))])
    return _with_bias(build, y, input_at(node, 2))


@rewrites("DeformConv")
def deformable_by_sampling(node: ir.Node, build: Builder) -> ir.Value:
    """In two axes: sample each tap where its offset puts it, then weigh the taps by a MatMul."""
    x, weights, offsets = node.inputs[:3]
    if rank(x) != 4:
        raise UnsupportedError("only images of two axes are supported")
    batch, channels, *sizes = lengths(x)
    kernel, outputs = lengths(weights)[2:], lengths(offsets)[2:]
    parts, groups = batch * attribute(node, "offset_group", 1), attribute(node, "group", 1)
    taps, pixels = (np.indices(each).reshape(2, -1).T for each in (kernel, outputs))
    corners = pixels * attribute(node, "strides", 1) - attribute(node, "pads", [0] * 4)[:2]
    regular = build.constant(corners + taps[:, None] * attribute(node, "dilations", 1), like=x)
    moves = build.Transpose(build.Reshape(offsets, [parts, len(taps), 2, -1]), perm=[0, 1, 3, 2])
    # GridSample wants x before y, each from -1 to 1 across the image.
    centres = build.Add(build.Add(moves, regular), 0.5)
    grid = build.Sub(build.Mul(centres, build.constant(2 / np.array(sizes), like=x)), 1)
    images = build.Reshape(x, [parts, -1, *sizes])
    samples = build.GridSample(images, build.Gather(grid, [1, 0], axis=3))
    if (mask := input_at(node, 4)) is not None:
        samples = build.Mul(samples, build.Reshape(mask, [parts, 1, len(taps), -1]))
    depth = channels // groups * len(taps)
    columns = build.Reshape(samples, [batch, groups, depth, -1])
    y = build.MatMul(build.Reshape(weights, [groups, -1, depth]), columns)
    return _with_bias(build, build.Reshape(y, [batch, -1, *outputs]), input_at(node, 3))


def _with_bias(build: Builder, y: ir.Value, bias: ir.Value | None) -> ir.Value:
    return y if bias is None else build.Add(y, build.Reshape(bias, [-1, *[1] * (rank(y) - 2)]))


def _sizes(node: ir.Node) -> np.ndarray:
    x = node.inputs[0]
    return np.array([length(x, axis) for axis in range(2, rank(x))])


def _window(node: ir.Node) -> np.ndarray:
    return (np.array(lengths(node.inputs[1])[2:]) - 1) * attribute(node, "dilations", 1) + 1


def _set(node: ir.Node, name: str, numbers: Sequence[int] | np.ndarray) -> None:
    node.attributes[name] = ir.AttrInt64s(name, list(map(int, numbers)))
