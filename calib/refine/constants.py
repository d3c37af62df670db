"""Editing a graph's constants, to apply a calibration's adjustments."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import onnx_ir as ir

from calib.errors import CalibrationError
from calib.graph.editing import Editor, constant, input_at, name_of
from calib.graph.rules import Layer

MASK = 1e30  # A constant this large stands for infinity, and arithmetic on it could overflow.
_LARGE_MATRIX = 2**16  # In values.


def bias_slot(layer: Layer) -> tuple[ir.Node, int] | None:
    """The node and input that hold the layer's bias, or could at no cost."""
    if layer.node.op_type != "MatMul":
        bias = constant(layer.bias)
        is_vector = bias is not None and bias.shape == (layer.channels,)
        return (layer.node, 2) if layer.bias is None or is_vector else None
    add = layer.bias_add
    return None if add is None else (add, int(add.inputs[0] is layer.output))


def set_constant(
    editor: Editor, node: ir.Node, index: int, array: np.ndarray | ir.LazyTensor
) -> None:
    """Set a node's constant input. Other nodes that shared the old constant keep it."""
    value = old = input_at(node, index)
    tensor = array if isinstance(array, ir.LazyTensor) else ir.Tensor(array)
    if value is None or len(value.uses()) > 1 or value.is_graph_output():
        name = editor.name(f"{node.name}_adjusted")
        value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        editor.graph.register_initializer(value)
        node.resize_inputs(max(len(node.inputs), index + 1))
        node.replace_input_with(index, value)
        drop_unused(editor.graph, [old])
    tensor.name, value.const_value = value.name, tensor


def on_demand(
    make: Callable[[], np.ndarray], like: ir.TensorProtocol
) -> np.ndarray | ir.LazyTensor:
    """`make()`, or for a large matrix a lazy tensor, so that no second model is in memory."""
    if len(like.shape) != 2 or like.size < _LARGE_MATRIX or like.dtype != ir.DataType.FLOAT:
        return make()
    return ir.LazyTensor(lambda: ir.Tensor(make()), like.dtype, ir.Shape(like.shape.numpy()))


def bypass(graph: ir.Graph, node: ir.Node, source: ir.Value) -> None:
    """Remove the node, and let its readers read one of its inputs."""
    inputs = list(node.inputs)
    node.outputs[0].replace_all_uses_with(source)
    graph.remove(node, safe=True)
    drop_unused(graph, inputs)


def drop_unused(graph: ir.Graph, values: Iterable[ir.Value | None]) -> None:
    for value in values:
        if value is not None and not value.uses() and not value.is_graph_output():
            graph.initializers.pop(name_of(value), None)


def find_node(nodes: Mapping[str, ir.Node], name: str) -> ir.Node:
    if name not in nodes:
        raise misfit(name)
    return nodes[name]


def misfit(node: str) -> CalibrationError:
    return CalibrationError(
        f"the calibration's refinement does not fit node {node!r}; calibrate again, or drop the "
        "refinement with `with_calibrator`"
    )
