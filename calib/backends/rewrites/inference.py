"""Working out one node's types and shapes, and its values where they are constant."""

import math
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper, shape_inference

from calib.backends.rewrites.values import array_of, attribute, operand
from calib.graph.editing import QDQ, bodies, name_of
from calib.graph.operators import Trait, has
from calib.graph.rules import is_random

_SHAPE_SIZED = 64  # Only tensors this small hold the shapes and axes that inference reads.
# onnx 1.17 infers these only through their function bodies, which it cannot do for a lone node.
_INFERRED_AS = {"GreaterOrEqual": "Greater", "LessOrEqual": "Less"}


def infer(node: ir.Node, opset: int) -> None:
    """Set the types and shapes of the outputs, as far as ONNX can tell them."""
    inputs = {name_of(value): value for value in node.inputs if value is not None}
    if node.domain and node.op_type in QDQ:  # 16-bit Q/DQ, from `com.microsoft`.
        node.outputs[0].shape = _merged(operand(node).shape, node.outputs[0].shape)
    if node.domain or bodies(node) or any(v.type is None for v in inputs.values()):
        return
    types = {name: ir.serde.serialize_value(value).type for name, value in inputs.items()}
    data = {
        name: numpy_helper.from_array(array, name)
        for name, value in inputs.items()
        if _is_small(value) and (array := array_of(value)) is not None
    }
    # What ONNX cannot infer stays unknown, and the backend judges the node for itself.
    with suppress(
        shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError
    ):
        proto = ir.serde.serialize_node(node)
        proto.op_type = _INFERRED_AS.get(node.op_type, node.op_type)
        schema = onnx.defs.get_schema(proto.op_type, opset)
        found = shape_inference.infer_node_outputs(schema, proto, types, data)
        for output in node.outputs:
            if (result := found.get(output.name or "")) is not None:
                output.type = ir.serde.deserialize_type_proto_for_type(result) or output.type
                shape = ir.serde.deserialize_type_proto_for_shape(result)
                output.shape = _merged(shape, output.shape)
    if node.attributes.get_int("ceil_mode"):
        _drop_windows_beyond_the_input(node)


def evaluate(node: ir.Node, opset: int) -> list[np.ndarray] | None:
    """The outputs' values, if they follow from constants and fixed shapes."""
    from onnx.reference import ReferenceEvaluator

    # Integer weights must stay integers, and random numbers must be drawn at each run.
    if node.domain or bodies(node) or node.op_type in QDQ or is_random(node):
        return None
    inputs = [value for value in node.inputs if value is not None]
    if has(node, Trait.READS_SHAPE):
        return _measure(node, inputs[0])
    if any(ir.convenience.get_const_tensor(value) is None for value in inputs) or not all(
        isinstance(output.type, ir.TensorType) for output in node.outputs
    ):
        return None
    feed = {name_of(value): array_of(value) for value in inputs}
    graph = onnx.helper.make_graph(
        [ir.serde.serialize_node(node)],
        "folded",
        [onnx.ValueInfoProto(name=name) for name in feed],
        [onnx.ValueInfoProto(name=output.name) for output in node.outputs],
    )
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feed)
    except Exception:  # The reference lacks some forms, and says so in many ways. They stay nodes.
        return None
    return [
        np.asarray(result, output.dtype.numpy() if output.dtype else None)
        for result, output in zip(results, node.outputs, strict=True)
    ]


def _measure(node: ir.Node, value: ir.Value) -> list[np.ndarray] | None:
    if value.shape is None:
        return None
    sizes = list(value.shape)[node.attributes.get_int("start") : node.attributes.get_int("end")]
    if not all(isinstance(size, int) for size in sizes):
        return None
    shape = np.array(sizes, np.int64)
    return [shape if node.op_type == "Shape" else np.array(shape.prod())]


def _drop_windows_beyond_the_input(node: ir.Node) -> None:
    """Correct a pooling's shape: runtimes drop a last window that starts in the padding."""
    given, pooled = operand(node).shape, node.outputs[0].shape
    if given is None or pooled is None or attribute(node, "auto_pad", "").startswith("SAME"):
        return
    sizes, axes = list(pooled), len(pooled) - 2
    strides, pads = attribute(node, "strides", [1] * axes), attribute(node, "pads", [0] * axes)
    for axis, stride, before in zip(range(2, 2 + axes), strides, pads, strict=False):
        if isinstance(size := given[axis], int) and isinstance(count := sizes[axis], int):
            sizes[axis] = min(count, math.ceil((before + size) / stride))
    for output in node.outputs:
        output.shape = ir.Shape(sizes)


def _merged(new: ir.Shape | None, old: ir.Shape | None) -> ir.Shape | None:
    if new is None or old is None or len(new) != len(old):
        return old if new is None else new
    return ir.Shape([a if isinstance(a, int) else b for a, b in zip(new, old, strict=True)])


def _is_small(value: ir.Value) -> bool:
    return value.const_value is None or value.const_value.size <= _SHAPE_SIZED
