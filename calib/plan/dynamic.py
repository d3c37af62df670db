"""Scales that are computed as the model runs, in standard operators.

Each token, or each sample of a convolution, is divided by its own largest magnitude. The result
lies within ±1, so one fixed scale rounds it, and any 8-bit kernel can multiply it. The layer's
output is then multiplied by that magnitude again, and only then gets its bias.
"""

import numpy as np
import onnx_ir as ir

from calib.graph.editing import Editor, constant, name_of
from calib.graph.rules import Layer

_SMALLEST_PEAK = 2.0**-60  # A token of zeros must not be divided by zero.
_AXES_AS_INPUT = 18  # From this opset, ReduceMax takes its axes as an input.


def normalise(editor: Editor, x: ir.Value, spatial_axes: int) -> tuple[ir.Value, ir.Value]:
    """The input divided by each token's or sample's largest magnitude, and those magnitudes."""
    name, axes = name_of(x), list(range(1, spatial_axes + 2)) if spatial_axes else [-1]
    inputs = [editor.node("Abs", f"{name}_size", [x])]
    takes_input = editor.graph.opset_imports[""] >= _AXES_AS_INPUT
    if takes_input:
        inputs.append(editor.constant(f"{name}_axes", np.array(axes, np.int64)))
    largest = editor.node("ReduceMax", f"{name}_largest", inputs)
    if not takes_input and (node := largest.producer()):
        node.attributes.add(ir.AttrInt64s("axes", axes))
    floor = editor.constant(f"{name}_smallest_peak", np.array(_SMALLEST_PEAK, np.float32))
    peaks = editor.node("Max", f"{name}_peaks", [largest, floor])
    normalised = editor.node("Div", f"{name}_normalised", [x, peaks])
    normalised.type, normalised.shape = x.type, x.shape
    return normalised, peaks


def restore(editor: Editor, rounded: ir.Value, peaks: ir.Value) -> ir.Value:
    """Undo `normalise`: multiply the quantized input by its largest magnitudes again."""
    restored = editor.node("Mul", f"{rounded.name}_restored", [rounded, peaks])
    restored.type, restored.shape = rounded.type, rounded.shape
    return restored


def multiply_back(editor: Editor, layer: Layer, peaks: ir.Value) -> None:
    """Multiply the layer's output by the input's largest magnitudes, then add its bias."""
    node, output, bias = layer.node, layer.output, constant(layer.bias)
    name, readers = name_of(output), list(output.uses())
    result = editor.node("Mul", f"{name}_unbiased", [output, peaks])
    if bias is not None:
        beta = np.float32(node.attributes.get_float("beta", 1.0))
        addend = (beta * bias).reshape(-1, *[1] * layer.spatial_axes)
        result = editor.node("Add", name, [result, editor.constant(f"{node.name}_bias", addend)])
        node.resize_inputs(2)
    result.type, result.shape = output.type, output.shape
    for reader, index in readers:
        reader.replace_input_with(index, result)
    editor.replace_output(output, result)
