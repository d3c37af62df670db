"""Pooling. Runtimes disagree on where the last window lies, and on what an average divides by."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.rules import rewrites
from calib.backends.rewrites.values import attribute, length, operand

_POOLS = ("AveragePool", "LpPool", "MaxPool")


@dataclass(frozen=True)
class Windows:
    """How the windows move along one axis of the input."""

    axis: int
    later_axes: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    # Set once the input's size is known. With `ceil_mode` the last window may hang over the
    # padding, and that part never counts towards an average.
    count: int = 0
    overhang: int = 0

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def tap(self, build: Builder, padded: ir.Value, index: int) -> ir.Value:
        """The value at one place of every window."""
        start = index * self.dilation
        stop = start + (self.count - 1) * self.stride + 1
        return build.slice(padded, self.axis, start, stop, self.stride)


@rewrites("AveragePool")
def average_without_padding(node: ir.Node, build: Builder) -> ir.Value | None:
    """Replace `count_include_pad` with a correction factor. Sizes may be dynamic."""
    if not attribute(node, "count_include_pad"):
        return None
    del node.attributes["count_include_pad"]
    if _is_same(node):  # Those windows never hang over, so each counts in full.
        return _count_whole_windows(node, build)
    return _count_padding(node, build, _declared(node))


@rewrites(*_POOLS)
def no_window_in_the_padding(node: ir.Node, build: Builder) -> None:
    """Replace `ceil_mode` with padding, for kernels that keep a window that starts past the input.

    That gives the right windows at any size, unless an average counts the padding.
    """
    axes = _declared(node)
    if not attribute(node, "ceil_mode") or attribute(node, "count_include_pad") or _is_same(node):
        return
    if any(each.after + each.stride > each.extent for each in axes):
        pad_for_the_last_window.rewrite(node, build)


@rewrites(*_POOLS)
def pad_for_the_last_window(node: ir.Node, build: Builder) -> None:
    """Replace `ceil_mode` with more padding, for nodes that do not count their padding."""
    if attribute(node, "ceil_mode"):
        axes = _declared(node)
        after = [min(each.after + each.stride, each.extent) - 1 for each in axes]
        node.attributes["pads"] = ir.AttrInt64s("pads", [each.before for each in axes] + after)
        node.attributes.pop("auto_pad", None)
        del node.attributes["ceil_mode"]


@rewrites(*_POOLS)
def explicit_pooling(node: ir.Node, build: Builder) -> ir.Value | None:
    """The same pooling with plain `pads`, and neither `auto_pad` nor `ceil_mode`."""
    if attribute(node, "auto_pad", "NOTSET") == "NOTSET" and not attribute(node, "ceil_mode"):
        return None
    axes = _placed(node)
    pads = [each.before for each in axes] + [each.after + each.overhang for each in axes]
    node.attributes.pop("auto_pad", None)
    node.attributes.pop("ceil_mode", None)
    node.attributes["pads"] = ir.AttrInt64s("pads", pads)
    if attribute(node, "count_include_pad") and any(each.overhang for each in axes):
        del node.attributes["count_include_pad"]
        return _count_padding(node, build, axes)
    return None


@rewrites(*_POOLS)
def pooling_in_two_axes(node: ir.Node, build: Builder) -> list[ir.Value] | None:
    """Pooling along one axis, as that of an image one pixel high."""
    if len(attribute(node, "kernel_shape")) != 1:
        return None
    attributes = dict(node.attributes) | {
        name: [1, *attribute(node, name, [1])]
        for name in ("kernel_shape", "strides", "dilations")
        if name in node.attributes
    }
    if pads := attribute(node, "pads"):
        attributes["pads"] = [0, pads[0], 0, pads[1]]
    image = build.Unsqueeze(operand(node), [2])
    pooled = build.several(len(node.outputs), node.op_type, image, **attributes)
    return [build.Squeeze(each, [2]) for each in pooled]


@rewrites(*_POOLS)
def pooling_by_slices(node: ir.Node, build: Builder) -> ir.Value | list[ir.Value]:
    """Any pooling, in Pad, Slice and arithmetic."""
    x, axes = operand(node), _placed(node)
    if node.op_type == "MaxPool":
        assert x.dtype is not None
        padded = _pad(
            build, x, axes, -math.inf if x.dtype.is_floating_point() else int(x.dtype.min)
        )
        if len(node.outputs) > 1:
            return _maxima_and_indices(node, build, padded, axes)
        return _combine(build, "Max", padded, axes)
    if node.op_type == "LpPool":
        power = attribute(node, "p", 2)
        sums = _combine(build, "Add", _pad(build, build.Pow(build.Abs(x), power), axes, 0), axes)
        return build.Pow(sums, 1 / power)
    sums = _combine(build, "Add", _pad(build, x, axes, 0), axes)
    with_padding = bool(attribute(node, "count_include_pad"))
    return build.Div(sums, _counted(build, x, sums, axes, with_padding))


def _is_same(node: ir.Node) -> bool:
    return attribute(node, "auto_pad", "").startswith("SAME")


def _declared(node: ir.Node) -> list[Windows]:
    kernel = attribute(node, "kernel_shape")
    axes = len(kernel)
    strides, dilations = (attribute(node, name, [1] * axes) for name in ("strides", "dilations"))
    pads = attribute(node, "pads", [0] * 2 * axes)
    places = range(2, 2 + axes), reversed(range(axes))
    return list(map(Windows, *places, kernel, strides, dilations, pads, pads[axes:]))


def _placed(node: ir.Node) -> list[Windows]:
    return [_place(node, each, length(operand(node), each.axis)) for each in _declared(node)]


def _place(node: ir.Node, windows: Windows, size: int) -> Windows:
    stride, extent = windows.stride, windows.extent
    if _is_same(node):
        count = math.ceil(size / stride)
        total = max((count - 1) * stride + extent - size, 0)
        before = total // 2 if attribute(node, "auto_pad") == "SAME_UPPER" else total - total // 2
        return replace(windows, before=before, after=total - before, count=count)
    room = windows.before + size + windows.after - extent
    count = room // stride + 1
    # One more window takes what is left over, unless it would start beyond the input.
    if attribute(node, "ceil_mode") and room % stride and count * stride < windows.before + size:
        return replace(windows, count=count + 1, overhang=count * stride - room)
    return replace(windows, count=count)


def _count_padding(node: ir.Node, build: Builder, axes: list[Windows]) -> ir.Value | None:
    """Turn the node's average, which leaves the padding out, into one that counts it."""
    if not any(each.before or each.after for each in axes):
        return None
    x = operand(node)
    pooled = build.AveragePool(x, **node.attributes)
    counts = (_counted(build, x, pooled, axes, with_padding) for with_padding in (False, True))
    return build.Mul(pooled, build.Div(*counts))


def _count_whole_windows(node: ir.Node, build: Builder) -> ir.Value:
    """Like `_count_padding`, for `SAME` padding, which depends on the size."""
    x, shares = operand(node), []
    pooled = build.AveragePool(x, **node.attributes)
    for each in _declared(node):
        size, count = build.size(x, each.axis), build.size(pooled, each.axis)
        covered = build.Add(build.Mul(count, each.stride), each.extent - each.stride)
        total = build.Max(build.Sub(covered, size), 0)
        before = build.Div(build.Add(total, attribute(node, "auto_pad") == "SAME_LOWER"), 2)
        inside = _taps_within(build, pooled, each, before, build.Add(before, size))
        shares.append(build.Div(inside, each.kernel))
    return build.Mul(pooled, reduce(build.Mul, shares))


def _counted(
    build: Builder, x: ir.Value, pooled: ir.Value, axes: list[Windows], with_padding: bool
) -> ir.Value:
    """How many values each window averages."""
    counts = []
    for each in axes:
        start, beyond = (0, each.after) if with_padding else (each.before, 0)
        stop = build.Add(build.size(x, each.axis), each.before + beyond)
        counts.append(_taps_within(build, pooled, each, start, stop))
    return reduce(build.Mul, counts)


def _taps_within(
    build: Builder, pooled: ir.Value, windows: Windows, start: ir.Value | int, stop: ir.Value
) -> ir.Value:
    """How many places of each window lie in a span of the padded axis, shaped to meet `pooled`."""
    firsts = build.Mul(build.Range(0, build.size(pooled, windows.axis), 1), windows.stride)
    offsets = list(range(0, windows.extent, windows.dilation))
    places = build.Add(build.Unsqueeze(firsts, [1]), offsets)
    inside = build.And(build.GreaterOrEqual(places, start), build.Less(places, stop))
    count = build.reduce("ReduceSum", build.cast(inside, pooled.dtype), [1])
    return build.Reshape(count, [-1] + [1] * windows.later_axes)


def _pad(build: Builder, x: ir.Value, axes: list[Windows], value: float) -> ir.Value:
    before, after = [each.before for each in axes], [each.after + each.overhang for each in axes]
    return build.Pad(x, [0, 0, *before, 0, 0, *after], value) if any(before + after) else x


def _combine(build: Builder, op_type: str, x: ir.Value, axes: list[Windows]) -> ir.Value:
    for each in axes:
        taps = [each.tap(build, x, index) for index in range(each.kernel)]
        x = reduce(getattr(build, op_type), taps)
    return x


def _maxima_and_indices(
    node: ir.Node, build: Builder, padded: ir.Value, axes: list[Windows]
) -> list[ir.Value]:
    shape = [length(operand(node), axis) for axis in range(2 + len(axes))]
    indices = np.arange(math.prod(shape), dtype=np.int64).reshape(shape)
    if attribute(node, "storage_order"):
        backwards = indices.reshape(*shape[:2], *shape[:1:-1])
        indices = backwards.transpose(0, 1, *range(len(shape) - 1, 1, -1))
    both, best = [padded, _pad(build, build.constant(indices), axes, -1)], None
    for place in product(*(range(each.kernel) for each in axes)):
        found = both
        for each, index in zip(axes, place, strict=True):
            found = [each.tap(build, tensor, index) for tensor in found]
        if best is not None:
            is_better = build.Or(build.Greater(found[0], best[0]), build.Less(best[1], 0))
            found = [build.Where(is_better, *pair) for pair in zip(found, best, strict=True)]
        best = found
    assert best is not None
    return best
