"""Resize, one axis at a time, from tables of the inputs that each output weighs.

The tables are written as nodes, so sizes may be free. Where they are fixed, the tables fold into
constants. They are in float32, so that a position between two inputs falls as in ONNX Runtime.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.rules import rewrites
from calib.backends.rewrites.values import UnsupportedError, array_of, attribute, operand, rank
from calib.graph.editing import input_at

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_TIE = 1e-6  # A position this near to a half counts as a tie, to allow for float32 rounding.


class _Axis(NamedTuple):
    number: int
    # Float scalars.
    length: ir.Value
    size: ir.Value  # Of the output.
    scale: ir.Value


@rewrites("Resize")
def resize_by_tables(node: ir.Node, build: Builder) -> ir.Value:
    x = operand(node)
    dtype, is_nearest = x.dtype, attribute(node, "mode", "nearest") == "nearest"
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    is_widened = not is_nearest and dtype is not None and not dtype.is_floating_point()
    x = build.cast(x, _FLOAT) if is_widened else x
    axes, outside = _axes(node, build), []
    for order, axis in enumerate(axes):
        if _is_kept(node, axis):
            continue
        if crops:
            positions = _cropped(node, build, axis, order, len(axes))
            beyond = build.Greater(positions, build.Sub(axis.length, 1))
            outside.append(_along(build, build.Or(build.Less(positions, 0), beyond), x, axis))
        else:
            positions = _positions(node, build, axis)
        if is_nearest:
            x = _gather(build, x, axis, _nearest(node, build, positions))
        else:
            x = _interpolate(node, build, x, axis, positions)
    if outside:
        x = build.Where(reduce(build.Or, outside), attribute(node, "extrapolation_value", 0.0), x)
    if is_widened:
        x = build.cast(build.Round(x) if attribute(node, "antialias") else x, dtype)
    return x


def _axes(node: ir.Node, build: Builder) -> list[_Axis]:
    x, sizes = operand(node), input_at(node, 3)
    indices = [axis % rank(x) for axis in attribute(node, "axes", range(rank(x)))]
    lengths = [build.cast(build.size(x, index), _FLOAT) for index in indices]
    if sizes is None or (sizes.shape is not None and sizes.shape[0] == 0):
        scales = [_item(build, operand(node, 2), order) for order in range(len(indices))]
        outputs = list(map(build.Floor, map(build.Mul, scales, lengths)))
        return list(map(_Axis, indices, lengths, outputs, scales))
    policy = attribute(node, "keep_aspect_ratio_policy", "stretch")
    outputs = [_item(build, sizes, order) for order in range(len(indices))]
    if policy == "stretch" and (shape := node.outputs[0].shape) is not None:
        # Exporters compute `sizes` from a free batch size, though the other sizes are fixed.
        for order, index in enumerate(indices):
            if isinstance(shape[index], int):
                outputs[order] = build.constant(np.float32(shape[index]))
    scales = list(map(build.Div, outputs, lengths))
    if policy != "stretch":
        scales = [reduce(build.Min if policy == "not_larger" else build.Max, scales)] * len(scales)
        outputs = [build.Floor(build.Add(build.Mul(scales[0], each), 0.5)) for each in lengths]
    return list(map(_Axis, indices, lengths, outputs, scales))


def _item(build: Builder, vector: ir.Value, index: int) -> ir.Value:
    return build.cast(build.Gather(vector, np.int64(index)), _FLOAT)


def _is_kept(node: ir.Node, axis: _Axis) -> bool:
    if (scale := array_of(axis.scale)) is not None:
        return bool(scale == 1)
    before, after = operand(node).shape, node.outputs[0].shape
    if before is None or after is None:
        return False
    return not before.is_unknown_dim(axis.number) and before[axis.number] == after[axis.number]


def _positions(node: ir.Node, build: Builder, axis: _Axis) -> ir.Value:
    """Where each output lies among the inputs."""
    mode = attribute(node, "coordinate_transformation_mode", "half_pixel")
    outputs = build.Range(0, axis.size, 1)
    if mode == "asymmetric":
        return build.Div(outputs, axis.scale)
    if mode == "align_corners":
        steps = build.Max(build.Sub(axis.size, 1), 1)
        return build.Div(build.Mul(outputs, build.Sub(axis.length, 1)), steps)
    centres = build.Div(build.Add(outputs, 0.5), axis.scale)
    if mode == "tf_half_pixel_for_nn":
        return centres
    if mode == "half_pixel":
        return build.Sub(centres, 0.5)
    if mode == "pytorch_half_pixel":
        return build.Where(build.Greater(axis.size, 1), build.Sub(centres, 0.5), 0)
    if mode == "half_pixel_symmetric":
        covered = build.Div(axis.size, build.Mul(axis.scale, axis.length))
        offset = build.Mul(build.Div(axis.length, 2), build.Sub(1, covered))
        return build.Sub(build.Add(offset, centres), 0.5)
    raise UnsupportedError(f"coordinate_transformation_mode={mode!r} is not supported")


def _cropped(node: ir.Node, build: Builder, axis: _Axis, order: int, axes: int) -> ir.Value:
    start, end = (_item(build, operand(node, 1), index) for index in (order, order + axes))
    last, steps = build.Sub(axis.length, 1), build.Sub(axis.size, 1)
    outputs = build.Range(0, axis.size, 1)
    spans = build.Mul(build.Mul(outputs, build.Sub(end, start)), last)
    spread = build.Add(build.Mul(start, last), build.Div(spans, build.Max(steps, 1)))
    middle = build.Mul(build.Mul(build.Add(start, end), 0.5), last)
    positions = build.Where(build.Greater(steps, 0), spread, middle)
    # ONNX Runtime, on which the model was calibrated, does not crop an axis that keeps its size.
    return build.Where(build.Equal(axis.scale, 1), outputs, positions)


def _nearest(node: ir.Node, build: Builder, positions: ir.Value) -> ir.Value:
    mode = attribute(node, "nearest_mode", "round_prefer_floor")
    if mode == "round_prefer_floor":
        return build.Ceil(build.Sub(positions, 0.5 + _TIE))
    if mode == "round_prefer_ceil":
        return build.Floor(build.Add(positions, 0.5 + _TIE))
    return build.op(mode.capitalize(), positions)


def _interpolate(
    node: ir.Node, build: Builder, x: ir.Value, axis: _Axis, positions: ir.Value
) -> ir.Value:
    taps, weights = _table(node, build, axis, positions)
    weights = build.cast(weights, x.dtype)
    if array_of(taps) is None:
        terms = build.Mul(_gather(build, x, axis, taps), _along(build, weights, x, axis))
        return build.reduce("ReduceSum", terms, [axis.number], keepdims=0)
    # Compilers fuse this sum into one loop, and never store its terms.
    rows = zip(array_of(taps), array_of(weights), strict=True)  # type: ignore[arg-type]
    products = [
        build.Mul(_gather(build, x, axis, row), _along(build, weight, x, axis))
        for row, weight in rows
    ]
    return reduce(build.Add, products)


def _table(
    node: ir.Node, build: Builder, axis: _Axis, positions: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """The inputs around each position and their weights, both as [tap, output]."""
    is_cubic = attribute(node, "mode") == "cubic"
    stretch = build.constant(np.float32(1))
    if attribute(node, "antialias"):
        stretch = build.Max(build.Div(1, axis.scale), 1)
    reach = build.Ceil(build.Mul(stretch, 2 if is_cubic else 1))
    offsets = build.Range(build.Sub(1, reach), build.Add(reach, 1), 1)
    taps = build.Add(build.Floor(positions), build.Unsqueeze(offsets, [1]))
    distance = build.Div(build.Abs(build.Sub(taps, positions)), stretch)
    if is_cubic:
        weights = _cubic(build, distance, attribute(node, "cubic_coeff_a", -0.75))
    else:
        weights = build.Relu(build.Sub(1, distance))
    if attribute(node, "exclude_outside"):
        inside = build.And(build.Greater(taps, -1), build.Less(taps, axis.length))
        weights = build.Where(inside, weights, 0)
    return taps, build.Div(weights, build.reduce("ReduceSum", weights, [0]))


def _cubic(build: Builder, distance: ir.Value, a: float) -> ir.Value:
    slope = build.Sub(build.Mul(distance, a + 2), a + 3)
    near = build.Add(build.Mul(slope, build.Mul(distance, distance)), 1)
    rest = build.Relu(build.Sub(2, distance))
    far = build.Mul(build.Mul(build.Sub(distance, 1), a), build.Mul(rest, rest))
    return build.Where(build.Greater(distance, 1), far, near)


def _gather(build: Builder, x: ir.Value, axis: _Axis, places: ir.Value | np.ndarray) -> ir.Value:
    within = build.Min(build.Relu(places), build.Sub(axis.length, 1))
    return build.Gather(x, build.cast(within, _INT64), axis=axis.number)


def _along(build: Builder, table: ir.Value | np.ndarray, x: ir.Value, axis: _Axis) -> ir.Value:
    """The table, shaped so that its last axis meets that axis of `x`."""
    table = table if isinstance(table, ir.Value) else build.constant(table)
    trailing = rank(x) - 1 - axis.number
    return build.Unsqueeze(table, list(range(-trailing, 0))) if trailing else table
