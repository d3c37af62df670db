"""Operators that cut, pad or rearrange a tensor, and tensors with no elements."""

import numpy as np
import onnx
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.indexing import lengths
from calib.backends.rewrites.rules import Rule, rewrites
from calib.backends.rewrites.values import array_of, attribute, known, length, operand, rank
from calib.graph.editing import input_at

_EVERY_OPERATOR = tuple(schema.name for schema in onnx.defs.get_all_schemas())


def _is_empty(value: ir.Value | None) -> bool:
    if value is None or not isinstance(value.type, ir.TensorType) or value.shape is None:
        return False
    return value.shape.is_static() and 0 in value.shape


def _without_empty_tensors(node: ir.Node, build: Builder) -> list[ir.Value] | None:
    def nothing(value: ir.Value | None) -> ir.Value:
        return build.constant(np.zeros(lengths(value)), like=value)

    if all(map(_is_empty, node.outputs)):
        return list(map(nothing, node.outputs))
    if node.op_type == "Concat":
        full = [value for value in node.inputs if not _is_empty(value)]
        return [build.Concat(*full, **node.attributes)]
    if node.op_type in ("Gather", "GatherElements", "GatherND") or not any(
        _is_empty(value) and array_of(value) is None for value in node.inputs
    ):
        return None
    inputs = [nothing(value) if _is_empty(value) else value for value in node.inputs]
    return build.several(len(node.outputs), node.op_type, *inputs, **node.attributes)


# An empty tensor is a constant, and so is whatever follows from such tensors alone.
fold_empty_tensors = Rule(_EVERY_OPERATOR, _without_empty_tensors).when(
    lambda node: any(map(_is_empty, (*node.inputs, *node.outputs)))
)


@rewrites("Split")
def explicit_split(node: ir.Node, build: Builder) -> list[ir.Value] | None:
    """A Split into several parts of stated sizes, none of them empty."""
    x, axis, count = operand(node), attribute(node, "axis", 0), len(node.outputs)
    sizes = known(node, 1)
    if sizes is None:
        total = length(x, axis)
        sizes = np.diff(np.minimum(np.arange(count + 1) * -(-total // count), total))
    if count == 1 or not sizes.all():
        ends = np.cumsum(sizes).tolist()
        return [build.slice(x, axis, *span) for span in zip([0, *ends], ends, strict=False)]
    node.attributes.pop("num_outputs", None)
    node.resize_inputs(2)
    node.replace_input_with(1, build.constant(sizes.astype(np.int64)))
    return None


@rewrites("Slice")
def slice_within_bounds(node: ir.Node, build: Builder) -> None:
    """Clamp a backward Slice's start to the first element, so that it does not come out empty."""
    x, starts, axes, steps = node.inputs[0], *(array_of(input_at(node, i)) for i in (1, 3, 4))
    if starts is None or steps is None or (axes is None and input_at(node, 3) is not None):
        return
    starts = starts.copy()
    for index, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        if steps[index] < 0 and starts[index] < -1:
            starts[index] = max(starts[index], -length(x, axis))
    node.replace_input_with(1, build.constant(starts))


@rewrites("Pad")
def plain_pad(node: ir.Node, build: Builder) -> ir.Value | None:
    """Reduce a Pad to its plain form: no cropping or `axes`, and a constant, edge or one
    reflection.
    """
    x, mode, filler = operand(node), attribute(node, "mode", "constant"), input_at(node, 2)
    pads = np.zeros((2, rank(x)), np.int64)
    pads[:, known(node, 3, slice(None))] = known(node, 1).reshape(2, -1)
    added, cropped = np.maximum(pads, 0), np.maximum(-pads, 0)
    if mode == "constant" and filler is not None and array_of(filler) is None:
        inside = np.pad(np.ones(lengths(x), bool), added.T)
        y = build.Where(inside, build.Pad(x, added.ravel()), build.Reshape(filler, []))
        return _crop(build, y, cropped)
    if mode == "constant" and cropped.any():  # A crop may reach into the other side's padding.
        return _crop(build, build.Pad(x, added.ravel(), filler) if added.any() else x, cropped)
    x, axes = _crop(build, x, cropped), np.flatnonzero(added.any(axis=0)).tolist()
    if mode == "wrap":
        for axis in axes:
            size, (before, after) = build.size(x, axis), added[:, axis].tolist()
            places = build.Range(-before, build.Add(size, after), 1)
            x = build.Gather(x, build.Mod(places, size), axis=axis)
        return x
    if mode == "reflect" and any(_is_within(x, axis, added[:, axis].max()) for axis in axes):
        for axis in axes:
            x = build.Gather(x, np.pad(np.arange(length(x, axis)), added[:, axis], mode), axis=axis)
        return x
    node.resize_inputs(3 if mode == "constant" and filler is not None else 2)
    node.replace_input_with(0, x)
    node.replace_input_with(1, build.constant(added.ravel()))
    return None


def _crop(build: Builder, x: ir.Value, widths: np.ndarray) -> ir.Value:
    for axis in np.flatnonzero(widths.any(axis=0)).tolist():
        before, after = widths[:, axis].tolist()
        x = build.slice(x, axis, before, -after or np.iinfo(np.int64).max)
    return x


def _is_within(x: ir.Value, axis: int, size: int) -> bool:
    """Whether the axis is known to be no longer than this."""
    return x.shape is not None and x.shape.is_static(axis) and length(x, axis) <= size


@rewrites("Expand")
def expand_to_whole_shape(node: ir.Node, build: Builder) -> None:
    """Replace each 1 in a run-time shape, which means "keep this axis", with the real size."""
    x, shape = operand(node), operand(node, 1)
    if array_of(shape) is not None or x.shape is None or not x.shape.is_static():
        return
    sizes, missing = lengths(x), rank(x) - length(shape, 0)
    if missing > 0 or any(size != 1 for size in sizes):
        wanted = build.Concat([1] * missing, shape, axis=0) if missing > 0 else shape
        own = np.array([1] * -missing + sizes, np.int64)
        node.replace_input_with(1, build.Where(own == 1, wanted, own))


@rewrites("ConstantOfShape")
def fill_by_expanding(node: ir.Node, build: Builder) -> ir.Value:
    filler = attribute(node, "value", ir.tensor(np.zeros(1, np.float32)))
    return build.Expand(filler.numpy().reshape(()), node.inputs[0])


@rewrites("Unique")
def flatten_before_unique(node: ir.Node, build: Builder) -> None:
    """Flatten the input, or NumPy, which TVM calls, would shape the inverse indices like it."""
    if "axis" not in node.attributes:
        node.replace_input_with(0, build.Reshape(node.inputs[0], [-1]))


@rewrites("SpaceToDepth")
def space_to_depth_by_transposing(node: ir.Node, build: Builder) -> ir.Value:
    x, size = node.inputs[0], attribute(node, "blocksize")
    batch, channels, height, width = lengths(x)
    blocks = build.Reshape(x, [batch, channels, height // size, size, width // size, size])
    order = [0, 1, 3, 5, 2, 4] if attribute(node, "mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    shape = [batch, -1, height // size, width // size]
    return build.Reshape(build.Transpose(blocks, perm=order), shape)


@rewrites("EyeLike")
def constant_eye(node: ir.Node, build: Builder) -> ir.Value:
    rows, columns = lengths(node.inputs[0])
    return build.constant(np.eye(rows, columns, attribute(node, "k", 0)), like=node.outputs[0])
