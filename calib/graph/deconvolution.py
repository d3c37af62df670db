"""The weights of a grouped ConvTranspose, with an axis that holds all of its output channels.

ONNX's layout is [inputs, outputs of a group, *window], where a scale for each output channel would
lie along two axes. So such weights are stored `by_output`, and regrouped once dequantized.
"""

import numpy as np
import onnx_ir as ir

from calib.graph.editing import Editor, made_by, operator, sole_reader

_REGROUPING = ("Reshape", "Transpose", "Reshape")


def by_output(weights: np.ndarray, groups: int) -> np.ndarray:
    """From ONNX's layout to [inputs of a group, outputs, *window]."""
    inputs, outputs, *window = weights.shape
    grouped = weights.reshape(groups, inputs // groups, -1).swapaxes(0, 1)
    return grouped.reshape(inputs // groups, groups * outputs, *window)


def write_regrouping(editor: Editor, name: str, weights: ir.Value, groups: int) -> ir.Value:
    """Add the nodes that undo `by_output`."""
    assert weights.shape is not None
    inputs, outputs, *window = weights.shape.numpy()

    def reshaped(x: ir.Value, *sizes: int) -> ir.Value:
        shape = editor.constant(f"{name}_shape", np.array(sizes, np.int64))
        return editor.node("Reshape", name, [x, shape])

    swapped = editor.node(
        "Transpose", name, [reshaped(weights, inputs, groups, -1)], perm=[1, 0, 2]
    )
    shape = (groups * inputs, outputs // groups, *window)
    result = reshaped(swapped, *shape)
    result.type, result.shape = weights.type, ir.Shape(shape)
    return result


def regrouping_of(layer: ir.Node) -> list[ir.Node]:
    """The nodes that `write_regrouping` put before a layer, first to last. Most have none."""
    nodes, value = [], layer.inputs[1]
    for name in _REGROUPING:
        if operator(layer) != "ConvTranspose" or (node := made_by(value, name)) is None:
            return []
        nodes.append(node)
        value = node.inputs[0]
    return nodes[::-1]


def is_regrouping(node: ir.Node) -> bool:
    reader: ir.Node | None = node
    while reader is not None and operator(reader) in _REGROUPING:
        reader = sole_reader(reader.outputs[0])
    return (
        reader is not None and operator(reader) == "ConvTranspose" and node in regrouping_of(reader)
    )
