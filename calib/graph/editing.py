"""Small helpers for reading and changing an onnx-ir graph."""

from typing import Any

import numpy as np
import onnx_ir as ir

QDQ = ("QuantizeLinear", "DequantizeLinear")


def name_of(item: ir.Node | ir.Value) -> str:
    """The name of a node or value in a simplified graph, where every one has a name."""
    assert item.name is not None
    return item.name


def constant(value: ir.Value | None) -> np.ndarray | None:
    """The value's array, if it is known before the model runs."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    """The node's input at this index, or `None` if it is omitted."""
    return node.inputs[index] if index < len(node.inputs) else None


def operator(node: ir.Node) -> str:
    """The operator's name, with its domain unless that is ONNX's own."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def made_by(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """The node that makes the value, if it is one of these operators."""
    node = None if value is None else value.producer()
    return node if node is not None and operator(node) in operators else None


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The value's only consumer, if it has just one and is not a model output."""
    uses = list(value.uses())
    if len(uses) == 1 and not value.is_graph_output() and uses[0].node.graph is value.graph:
        return uses[0].node
    return None


def bodies(node: ir.Node) -> list[ir.Graph]:
    """The subgraphs of an If, a Loop or the like."""
    attributes = [each for each in node.attributes.values() if not each.is_ref()]
    single = [each.value for each in attributes if each.type == ir.AttributeType.GRAPH]
    lists = [each.value for each in attributes if each.type == ir.AttributeType.GRAPHS]
    return [*single, *(graph for graphs in lists for graph in graphs)]


def read_by(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the results of its subgraphs."""
    results = [value for body in bodies(node) for value in body.outputs]
    return [value for value in (*node.inputs, *results) if value is not None]


def prune(graph: ir.Graph) -> None:
    """Drop the nodes and weights that no output needs.

    onnx-ir's pass also edits the nodes that stay, and takes a BatchNorm out of training mode.
    """
    for node in reversed(graph):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            for inner in (each for body in bodies(node) for each in body.all_nodes()):
                inner.resize_inputs(0)
            graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
            del graph.initializers[name]


class Editor:
    """Adds nodes and constants to a graph under names that collide with nothing in it."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self._taken = {node.name for node in graph.all_nodes()}
        self._taken.update(ir.convenience.create_value_mapping(graph))

    def name(self, wanted: str) -> str:
        name, suffix = wanted, 1
        while name in self._taken:
            suffix += 1
            name = f"{wanted}_{suffix}"
        self._taken.add(name)
        return name

    def constant(self, name: str, array: np.ndarray) -> ir.Value:
        name = self.name(name)
        tensor = ir.Tensor(array, name=name)
        value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def node(self, op_type: str, name: str, inputs: list[ir.Value], **attributes: Any) -> ir.Value:
        """Append a node and return its output. Sort the graph when all are added."""
        output = ir.Value(name=self.name(name))
        node_name = self.name(f"{name}_{op_type}")
        self.graph.append(ir.node(op_type, inputs, attributes, outputs=[output], name=node_name))
        return output

    def follow(self, value: ir.Value, op_type: str, hint: str, *operands: ir.Value) -> ir.Value:
        """Add a node that keeps a value's type and shape, and give its result to all readers."""
        readers = list(value.uses())
        result = self.node(op_type, hint, [value, *operands])
        result.type, result.shape = value.type, value.shape
        for reader, index in readers:
            reader.replace_input_with(index, result)
        self.replace_output(value, result)
        return result

    def replace_output(self, old: ir.Value, new: ir.Value) -> None:
        """Let `new` be the graph output that `old` was, under the same name."""
        names = [self.name(f"{old.name}_inner"), name_of(old)]
        ir.convenience.rename_values([old, new], names)
        for index, output in enumerate(self.graph.outputs):
            if output is old:
                self.graph.outputs[index] = new
