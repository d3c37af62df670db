"""Respelling, or else refusing, the nodes that Relay's importer would silently get wrong.

It reads each operator by the newest definition that it knows, whatever the model's opset.
"""

import math
from typing import NoReturn

import numpy as np
import onnx_ir as ir

from calib.errors import ModelError
from calib.graph.editing import Editor, input_at, operator

# Attributes that it ignores, and the only values for which that does no harm.
_IGNORED: dict[str, dict[str, object]] = {
    "BatchNormalization": {"training_mode": 0},
    "DequantizeLinear": {"block_size": 0},
    "GRU": {"layout": 0},
    "LSTM": {"layout": 0},
    "QuantizeLinear": {"block_size": 0},
    "RNN": {"layout": 0},
    "Resize": {"antialias": 0, "axes": None, "keep_aspect_ratio_policy": "stretch"},
}
_IDENTITY_OF_ONE_VALUE = {"ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"}


def avoid_misreads(model: ir.Model) -> None:
    """Change the model in place. Every node and tensor keeps its name."""
    for graph in list(model.graphs()):
        editor = Editor(graph)
        for node in list(graph):
            _check(node)
            op = operator(node)
            if op.startswith("Reduce"):
                _axes_as_attribute(node)
            elif op == "Pad" and input_at(node, 3) is not None:
                _pad_every_axis(editor, node)
            elif op == "Gelu" and node.attributes.get_string("approximate") == "tanh":
                _spell_out_gelu(editor, node)
            elif op == "MatMul":
                _flatten_rows(editor, node)
    model.graph.sort()


def _check(node: ir.Node) -> None:
    op = operator(node)
    if op == "Attention":
        _refuse(node, "it takes it for Microsoft's operator of that name")
    if op == "DFT" and input_at(node, 2) is not None:
        _refuse(node, "it ignores the axis")
    for name, harmless in _IGNORED.get(op, {}).items():
        if name in node.attributes and node.attributes[name].value != harmless:
            _refuse(node, f"it ignores the attribute {name!r}")


def _refuse(node: ir.Node, reason: str) -> NoReturn:
    raise ModelError(f"Relay would misread the {node.op_type} node {node.name!r}: {reason}")


def _axes_as_attribute(node: ir.Node) -> None:
    """Of axes that come as an input, only the first would be reduced."""
    given = input_at(node, 1)
    axes = np.array(node.attributes.get_ints("axes", ())) if given is None else _constant(given)
    if axes is None:
        _refuse(node, "its axes are not constant")
    keeps_all = node.attributes.get_int("noop_with_empty_axes", 0)
    node.attributes.pop("noop_with_empty_axes", None)
    node.resize_inputs(1)
    if axes.size:
        node.attributes["axes"] = ir.AttrInt64s("axes", axes.ravel().tolist())
    elif keeps_all and node.op_type in _IDENTITY_OF_ONE_VALUE:
        node.op_type = "Identity"
        node.attributes.clear()
    elif keeps_all:
        _refuse(node, "it would skip a reduction over no axes altogether")


def _pad_every_axis(editor: Editor, node: ir.Node) -> None:
    pads, axes, rank = _constant(node.inputs[1]), _constant(node.inputs[3]), _rank(node.inputs[0])
    if pads is None or axes is None or rank is None:
        _refuse(node, "it ignores the axes, and the pads, axes or rank are not constant")
    widths = np.zeros((2, rank), np.int64)
    widths[:, axes] = pads.reshape(2, -1)
    node.replace_input_with(1, editor.constant(f"{node.name}_pads", widths.ravel()))
    node.resize_inputs(2 if input_at(node, 2) is None else 3)


def _spell_out_gelu(editor: Editor, node: ir.Node) -> None:
    """The tanh form would be computed with erf."""
    x, name = node.inputs[0], f"{node.name}_part"
    assert x is not None
    dtype = (x.dtype or ir.DataType.FLOAT).numpy()

    def apply(op: str, *operands: ir.Value | float) -> ir.Value:
        values = [
            each if isinstance(each, ir.Value) else editor.constant(name, np.array(each, dtype))
            for each in operands
        ]
        return editor.node(op, name, values)

    cubic = apply("Mul", x, apply("Add", apply("Mul", apply("Mul", x, x), 0.044715), 1.0))
    tanh = apply("Tanh", apply("Mul", cubic, math.sqrt(2 / math.pi)))
    node.op_type = "Mul"
    node.attributes.clear()
    node.resize_inputs(2)
    node.replace_input_with(1, apply("Mul", apply("Add", tanh, 1.0), 0.5))


def _flatten_rows(editor: Editor, node: ir.Node) -> None:
    """Only a product of two matrices becomes `nn.dense` in every release."""
    x, weights, name = node.inputs[0], _weights(node.inputs[1]), f"{node.name}_part"
    if x is None or weights is None or weights.ndim != 2 or _rank(x) == 2:
        return

    def integers(*values: int) -> ir.Value:
        return editor.constant(name, np.array(values, np.int64))

    depth, channels = weights.shape
    shape = integers(channels)
    if _rank(x) != 1:
        whole = editor.node("Shape", name, [x])
        leading = editor.node("Slice", name, [whole, integers(0), integers(-1)])
        shape = editor.node("Concat", name, [leading, shape], axis=0)
    node.replace_input_with(0, editor.node("Reshape", name, [x, integers(-1, depth)]))
    product = node.outputs[0]
    uses = list(product.uses())
    restored = editor.node("Reshape", name, [product, shape])
    restored.type, restored.shape, product.shape = product.type, product.shape, None
    for reader, index in uses:
        reader.replace_input_with(index, restored)
    editor.replace_output(product, restored)


def _weights(value: ir.Value | None) -> np.ndarray | None:
    producer = None if value is None else value.producer()
    if producer is not None and operator(producer) == "DequantizeLinear":
        return _constant(producer.inputs[0])
    return _constant(value)


def _constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)
