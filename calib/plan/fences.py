"""Keeping float nodes float in a runtime that quantizes whatever it finds between Q/DQ pairs."""

from collections.abc import Collection

import onnx_ir as ir

from calib.graph.editing import Editor, constant, made_by, operator
from calib.graph.operators import Role, role


def fence_float_nodes(graph: ir.Graph, excluded: Collection[str]) -> None:
    """Put a Sum of one operand, which changes nothing, before float layers and excluded nodes.

    ONNX Runtime rounds a float layer's weights, with one scale for all, if a DequantizeLinear comes
    before it and a QuantizeLinear after. It removes an Identity, but a Sum hides the pair.
    """
    editor = Editor(graph)
    for node in list(graph):
        is_layer = role(node) is Role.LAYER and constant(node.inputs[1]) is not None
        source = node.inputs[0] if node.inputs else None
        if (is_layer or node.name in excluded) and source is not None and may_be_rounded(source):
            fenced = editor.node("Sum", f"{node.name}_float_input", [source])
            fenced.type, fenced.shape = source.type, source.shape
            node.replace_input_with(0, fenced)
    graph.sort()


def may_be_rounded(value: ir.Value | None) -> bool:
    """Whether ONNX Runtime's optimiser could put a DequantizeLinear right before this value.

    It moves them down past many operators, but never past a layer or a Sum.
    """
    while value is not None and value.dtype in (None, ir.DataType.FLOAT):
        node = value.producer()
        if node is None or not node.inputs or role(node) is Role.LAYER or operator(node) == "Sum":
            return False
        if made_by(value, "DequantizeLinear"):
            return True
        value = node.inputs[0]
    return False
