"""Rewrites for the nodes that only Relay's importer gets wrong, in one release or another.

It reads each operator by the newest definition that it knows, whatever the model's opset.
"""

from functools import reduce

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites import Builder, UnsupportedError, attribute, differs, known, rewrites
from calib.backends.rewrites.indexing import lengths
from calib.backends.rewrites.resize import resize_by_tables
from calib.backends.rewrites.rules import Replacement
from calib.backends.rewrites.values import array_of, operand, rank
from calib.graph.editing import input_at

_REDUCTIONS = tuple(
    f"Reduce{kind}"
    for kind in (
        "L1",
        "L2",
        "LogSum",
        "LogSumExp",
        "Max",
        "Mean",
        "Min",
        "Prod",
        "Sum",
        "SumSquare",
    )
)
_SOUND_LINEAR_COORDINATES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")


@rewrites(*_REDUCTIONS)
def scalar_has_no_axes(node: ir.Node, build: Builder) -> None:
    """Make reducing a scalar a no-op, since Relay would give the result an axis."""
    if operand(node).shape == ():
        node.attributes["noop_with_empty_axes"] = ir.AttrInt64("noop_with_empty_axes", 1)


@rewrites(*_REDUCTIONS)
def axes_as_attribute(node: ir.Node, build: Builder) -> None:
    """Move the axes to an attribute. From an input, Relay reduces only the first."""
    if (axes := known(node, 1)) is not None:
        node.attributes["axes"] = ir.AttrInt64s("axes", axes.ravel().tolist())
    node.resize_inputs(1)


@rewrites("Clip")
def clip_by_comparing(node: ir.Node, build: Builder) -> ir.Value | None:
    """Use Max and Min. Relay drops a Clip with one bound, and mishandles bounds that cross."""
    x, bounds = operand(node), [input_at(node, 1), input_at(node, 2)]
    low, high = map(array_of, bounds)
    if low is not None and high is not None and low <= high:
        return None
    for op_type, bound in zip(("Max", "Min"), bounds, strict=True):
        x = x if bound is None else build.op(op_type, x, bound)
    return x


@rewrites("MatMul")
def product_of_matrices(node: ir.Node, build: Builder) -> ir.Value | None:
    """Reshape to two matrices, which alone become `nn.dense` in every release. Vectors fail."""
    left, right = operand(node), operand(node, 1)
    left_rank, right_rank = (each.shape and len(each.shape) for each in (left, right))
    if right_rank == 1:
        return build.Squeeze(_product(build, left, build.Unsqueeze(right, [1])), [-1])
    if right_rank == 2 and left_rank != 2:
        return _product(build, left, right)
    if left_rank == 1:
        return build.Squeeze(build.MatMul(build.Unsqueeze(left, [0]), right), [-2])
    return None


def _product(build: Builder, left: ir.Value, matrix: ir.Value) -> ir.Value:
    depth, channels = (build.slice(build.Shape(matrix), 0, axis, axis + 1) for axis in (0, 1))
    rows = build.Reshape(left, build.Concat([-1], depth, axis=0))
    shape = build.Concat(build.slice(build.Shape(left), 0, 0, -1), channels, axis=0)
    return build.Reshape(build.MatMul(rows, matrix), shape)


@rewrites("Unsqueeze")
def nonnegative_new_axes(node: ir.Node, build: Builder) -> None:
    """Make the axes non-negative. Relay counts each negative one in a different tensor."""
    axes = known(node, 1)
    if axes.size > 1 and axes.min() < 0:
        node.replace_input_with(1, build.constant(axes % (rank(operand(node)) + axes.size)))


@rewrites("Slice")
def slice_of_stated_axes(node: ir.Node, build: Builder) -> None:
    """State the axes, without which Relay expects a step for every axis."""
    if input_at(node, 3) is None and (starts := array_of(node.inputs[1])) is not None:
        node.resize_inputs(max(len(node.inputs), 4))
        node.replace_input_with(3, build.constant(np.arange(starts.size, dtype=starts.dtype)))


@rewrites("GridSample")
def older_names_of_modes(node: ir.Node, build: Builder) -> None:
    if rank(operand(node)) != 4:
        raise UnsupportedError("it samples only images of two axes")
    if (mode := attribute(node, "mode")) in ("linear", "cubic"):
        node.attributes["mode"] = ir.AttrString("mode", f"bi{mode}")


@rewrites("Constant")
def constant_as_initializer(node: ir.Node, build: Builder) -> ir.Value:
    """Make a Constant an initializer. Relay knows only one of the attributes for its value."""
    return build.constant(array_of(node.outputs[0]))


@rewrites("TopK")
def smallest_as_largest(node: ir.Node, build: Builder) -> list[ir.Value] | None:
    """Find the smallest values as the largest of their reverse, since Relay's own way overflows."""
    x, count = operand(node), node.inputs[1]
    if attribute(node, "largest", 1) or x.dtype is None:
        return None
    # Subtracting from this reverses the order, and no integer leaves its type's range.
    top = 0 if x.dtype.is_floating_point() else x.dtype.min + x.dtype.max
    axis = attribute(node, "axis", -1)
    values, indices = build.several(2, "TopK", build.Sub(top, x), count, axis=axis)
    return [build.Sub(top, values), indices]


@rewrites("Trilu")
def triangle_by_masking(node: ir.Node, build: Builder) -> ir.Value:
    """Write Trilu as a Where. Relay's kernel fails to build once an operator is fused after it."""
    x = operand(node)
    rows, columns = (build.Range(0, build.size(x, axis), 1) for axis in (-2, -1))
    diagonals = build.Sub(columns, build.Unsqueeze(rows, [1]))
    compare = build.GreaterOrEqual if attribute(node, "upper", 1) else build.LessOrEqual
    return build.Where(compare(diagonals, input_at(node, 1) or 0), x, 0)


@rewrites("Mean")
def mean_by_adding(node: ir.Node, build: Builder) -> ir.Value:
    return build.Div(reduce(build.Add, node.inputs), len(node.inputs))


@rewrites("GlobalLpPool")
def norm_of_each_channel(node: ir.Node, build: Builder) -> ir.Value:
    """Decompose GlobalLpPool, since Relay omits the absolute value."""
    x, power = operand(node), attribute(node, "p", 2)
    sums = build.reduce("ReduceSum", build.Pow(build.Abs(x), power), range(2, rank(x)))
    return build.Pow(sums, 1 / power)


@rewrites("Cast")
def refuse_narrow_types(node: ir.Node, build: Builder) -> None:
    """Refuse 4-bit integers and floats of 8 bits or fewer, which Relay would widen unrounded."""
    for dtype in (operand(node).dtype, ir.DataType(attribute(node, "to"))):
        if dtype not in (None, ir.DataType.BFLOAT16) and dtype.numpy().isbuiltin != 1:
            raise UnsupportedError(f"it has no type {dtype.name}")


@rewrites("Resize")
def sound_resize(node: ir.Node, build: Builder) -> Replacement:
    """Keep Relay's faster kernel for plain whole-factor upsampling, and decompose the rest."""
    sizes = _whole_enlargement(node)
    mode = attribute(node, "mode", "nearest")
    coordinates = attribute(node, "coordinate_transformation_mode", "half_pixel")
    if mode == "nearest":
        is_usual = (coordinates, attribute(node, "nearest_mode")) == ("asymmetric", "floor")
    else:
        is_usual = mode == "linear" and coordinates in _SOUND_LINEAR_COORDINATES
    if sizes is None or not is_usual:
        return resize_by_tables.rewrite(node, build)
    options = {"coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
    return build.Resize(operand(node), None, None, sizes, mode=mode, **options)


def _whole_enlargement(node: ir.Node) -> list[int] | None:
    """The output's shape, if it is that of float images whose sides grow by whole factors."""
    x, y, scales = operand(node), node.outputs[0], array_of(input_at(node, 2))
    if (
        x.dtype != ir.DataType.FLOAT
        or not all(each.shape is not None and each.shape.is_static() for each in (x, y))
        or differs(antialias=0, exclude_outside=0, keep_aspect_ratio_policy="stretch")(node)
        or (scales is not None and np.any(scales % 1))
    ):
        return None
    before, after = np.array(lengths(x)), np.array(lengths(y))
    is_whole = len(before) == 4 and not np.any(after % before) and after[2:].min() > 1
    return after.tolist() if is_whole and np.array_equal(before[:2], after[:2]) else None
