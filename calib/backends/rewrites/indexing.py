"""Rewrites for operators that gather or scatter, with no negative indices left."""

import math

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.rules import rewrites
from calib.backends.rewrites.values import (
    UnsupportedError,
    array_of,
    attribute,
    known,
    length,
    operand,
    rank,
)
from calib.graph.editing import input_at

INDEXED = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")


def lengths(value: ir.Value | None) -> list[int]:
    """The value's shape, which must be fixed."""
    return [length(value, axis) for axis in range(rank(value))]


def index_limits(node: ir.Node, build: Builder) -> ir.Value:
    """The lengths of the axes that an `INDEXED` node's indices count along, in their type."""
    data, indices = node.inputs[:2]
    assert indices is not None
    if node.op_type.endswith("ND"):
        first = attribute(node, "batch_dims", 0)
        limits = build.Shape(data, start=first, end=first + length(indices, -1))
    else:
        axis = attribute(node, "axis", 0)
        limits = build.Shape(data, start=axis, end=axis + 1 or None)
    limits = build.Cast(limits, to=int(indices.dtype or ir.DataType.INT64))
    return limits if node.op_type.endswith("ND") else build.Squeeze(limits, [0])


@rewrites(*INDEXED)
def nonnegative_indices(node: ir.Node, build: Builder) -> None:
    """Make the indices and the axis non-negative. Constant indices out of range are refused."""
    data, indices = node.inputs[:2]
    assert data is not None
    if attribute(node, "axis", 0) < 0 and data.shape is not None:
        node.attributes["axis"] = ir.AttrInt64("axis", attribute(node, "axis") + rank(data))
    limits = index_limits(node, build)
    given, sizes = array_of(indices), array_of(limits)
    if given is not None and sizes is not None and np.any((given < -sizes) | (given >= sizes)):
        raise UnsupportedError(f"an index is out of range for the size {sizes}")
    if given is None or np.any(given < 0):
        from_end = build.Add(indices, limits)
        node.replace_input_with(1, build.Where(build.Less(indices, 0), from_end, indices))


@rewrites("OneHot")
def one_hot_by_comparing(node: ir.Node, build: Builder) -> ir.Value:
    indices, _, values = node.inputs
    depth, axes = int(known(node, 1).item()), rank(indices) + 1
    axis = attribute(node, "axis", -1) % axes
    classes = np.arange(depth).reshape(-1, *[1] * (axes - axis - 1))
    chosen = build.Unsqueeze(build.Cast(indices, to=int(ir.DataType.INT64)), [axis])
    is_hot = build.Or(build.Equal(chosen, classes), build.Equal(chosen, classes - depth))
    return build.Where(is_hot, build.Gather(values, np.int64(1)), build.Gather(values, np.int64(0)))


@rewrites("Compress")
def compress_by_gathering(node: ir.Node, build: Builder) -> ir.Value:
    x, axis = operand(node), attribute(node, "axis")
    places = build.Squeeze(build.NonZero(node.inputs[1]), [0])
    return build.Gather(build.Reshape(x, [-1]) if axis is None else x, places, axis=axis or 0)


@rewrites("ReverseSequence")
def reverse_by_gathering(node: ir.Node, build: Builder) -> ir.Value:
    x, counts = node.inputs
    shape, time = lengths(x), attribute(node, "time_axis", 0)
    steps = np.arange(shape[time]).reshape(-1, *[1] * (len(shape) - time - 1))
    counts = build.Reshape(counts, [-1, *[1] * (len(shape) - 2 + time)])
    mirrored = build.Sub(build.Sub(counts, 1), steps)
    sources = build.Where(build.Less(steps, counts), mirrored, steps)
    return build.GatherElements(x, build.Expand(sources, shape), axis=time)


@rewrites("MaxUnpool")
def unpool_by_scattering(node: ir.Node, build: Builder) -> ir.Value:
    x, indices = node.inputs[:2]
    shape, kernel = lengths(x), np.array(attribute(node, "kernel_shape"))
    pads = np.reshape(attribute(node, "pads", [0] * 2 * len(kernel)), (2, -1)).sum(axis=0)
    sizes = (np.array(shape[2:]) - 1) * attribute(node, "strides", 1) + kernel - pads
    whole = known(node, 2, np.array([*shape[:2], *sizes])).tolist()
    zeros = build.constant(np.zeros(math.prod(whole)), like=x)
    flat = build.ScatterElements(zeros, build.Reshape(indices, [-1]), build.Reshape(x, [-1]))
    return build.Reshape(flat, whole)


@rewrites("Col2Im")
def fold_by_scattering(node: ir.Node, build: Builder) -> ir.Value:
    x, image, block = node.inputs[0], known(node, 1), known(node, 2)
    before, after = np.reshape(attribute(node, "pads", [0] * 2 * len(image)), (2, -1))
    steps, gaps = (np.array(attribute(node, name, [1] * len(image))) for name in _SPACINGS)
    padded = image + before + after
    blocks = (padded - (block - 1) * gaps - 1) // steps + 1
    within, corners = (np.indices(sizes).reshape(len(image), -1) for sizes in (block, blocks))
    places = (within * gaps[:, None])[:, :, None] + (corners * steps[:, None])[:, None, :]
    targets = np.ravel_multi_index(tuple(places), padded).ravel()
    batch, channels = length(x, 0), length(x, 1) // int(block.prod())
    # With the pixels first, one row of indices serves every sample and channel.
    columns = build.Transpose(build.Reshape(x, [batch * channels, -1]))
    zeros = build.constant(np.zeros((padded.prod(), batch * channels)), like=x)
    sums = build.ScatterND(zeros, targets[:, None], columns, reduction="add")
    whole = build.Reshape(build.Transpose(sums), [batch, channels, *padded])
    return build.Slice(whole, list(before), list(before + image), list(range(2, 2 + len(image))))


_SPACINGS = ("strides", "dilations")


@rewrites("TensorScatter")
def cache_update_by_scattering(node: ir.Node, build: Builder) -> ir.Value:
    cache, update = node.inputs[:2]
    shape = lengths(update)
    axis = attribute(node, "axis", -2) % len(shape)
    places = build.constant(np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1)))
    if (starts := input_at(node, 2)) is not None:
        places = build.Add(places, build.Reshape(starts, [-1, *[1] * (len(shape) - 1)]))
    if attribute(node, "mode") == "circular":
        places = build.Mod(places, length(cache, axis))
    return build.ScatterElements(cache, build.Expand(places, shape), update, axis=axis)
