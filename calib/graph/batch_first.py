"""Rewriting recurrent nodes with `layout=1`, which ONNX Runtime cannot run, with time first."""

import onnx_ir as ir

from calib.graph.editing import Editor, input_at, operator
from calib.graph.recurrent import CELL, HIDDEN, RECURRENT

_SWAPPED = [1, 0, 2]


def put_time_first(graph: ir.Graph) -> None:
    """Put Transposes around each batch-first node. Nodes and tensors keep their names."""
    recurrent = (node for node in graph.all_nodes() if operator(node) in RECURRENT)
    for node in [node for node in recurrent if node.attributes.get_int("layout", 0)]:
        editor = Editor(graph)
        del node.attributes["layout"]
        for position in (0, HIDDEN, CELL):
            if (value := input_at(node, position)) is not None:
                node.prepend(before := _transpose(editor, value, _SWAPPED))
                node.replace_input_with(position, before.outputs[0])
        for value, order in zip(node.outputs, ([2, 0, 1, 3], _SWAPPED, _SWAPPED), strict=False):
            if value.name:
                after = _transpose(editor, None, order, value.name)
                [result] = after.outputs
                result.type, result.shape, value.shape = value.type, value.shape, None
                value.replace_all_uses_with(result, replace_graph_outputs=True)
                after.replace_input_with(0, value)
                value.name, result.name = result.name, value.name
                node.append(after)


def _transpose(editor: Editor, x: ir.Value | None, order: list[int], name: str = "") -> ir.Node:
    name = editor.name(f"{x.name if x else name}_time_first")
    return ir.node("Transpose", [x], {"perm": order}, outputs=[ir.Value(name=name)], name=name)
