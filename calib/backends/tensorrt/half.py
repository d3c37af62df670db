"""Writing FP16 into a graph's types, which is where a strongly typed TensorRT looks for it."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.values import array_of
from calib.backends.tensorrt.float32 import is_float32
from calib.graph.editing import QDQ, Editor, operator, prune
from calib.graph.operators import Trait, has

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_SMALLEST_SCALE = np.finfo(np.float16).smallest_subnormal


def to_half(model: ir.Model, float32: Collection[str]) -> None:
    """Make every node FP16 but those named. Inputs, outputs and subgraphs keep their types."""
    graph, editor = model.graph, Editor(model.graph)
    halved = {node for node in graph if node.name not in float32}
    results = [value for node in graph for value in node.outputs]
    for value in filter(is_float32, [*graph.inputs, *graph.initializers.values(), *results]):
        node = value.producer()
        if node is not None and node in halved:
            value.type = ir.TensorType(_HALF)
            if operator(node) == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", _HALF)
        others = [
            use
            for use in value.uses()
            if not has(use.node, Trait.READS_SHAPE)
            and _takes_half(*use, halved) != (node in halved)
        ]
        is_half_output = node in halved and value.is_graph_output()
        if others or is_half_output:
            converted = _converted(editor, value)
            for reader, index in others:
                reader.replace_input_with(index, converted)
            if is_half_output:
                editor.replace_output(value, converted)
    graph.sort()
    prune(model.graph)


def cast(editor: Editor, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    result = editor.node("Cast", f"{value.name}_{dtype.name.lower()}", [value], to=dtype)
    result.dtype, result.shape = dtype, value.shape
    return result


def _takes_half(node: ir.Node, index: int, halved: Collection[ir.Node]) -> bool:
    return node in halved and not (operator(node) == "Resize" and index)  # Its scales are float32.


def _converted(editor: Editor, value: ir.Value) -> ir.Value:
    """The tensor in the other of the two types."""
    array = array_of(value)
    if array is None or value.dtype == _HALF:
        return cast(editor, value, _FLOAT if value.dtype == _HALF else _HALF)
    array = array.astype(np.float16)
    if any(operator(node) in QDQ and index == 1 for node, index in value.uses()):
        # A dead channel's scale would round to zero.
        array = np.asarray(np.maximum(array, _SMALLEST_SCALE))
    return editor.constant(f"{value.name}_float16", array)
