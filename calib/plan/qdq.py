"""The one writer of Q/DQ models."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from calib.graph.editing import Editor, constant, name_of
from calib.graph.rules import Layer
from calib.plan.placement import Placement
from calib.plan.schemes import QParams, make_room_for_bias, round_weights, weight_scales
from calib.plan.sites import Sites


def write_qdq(model: ir.Model, sites: Sites, placement: Placement) -> None:
    """Turn the model in which `sites` were found into its Q/DQ form."""
    editor = Editor(model.graph)
    for layer in sites.layers:
        _write_weights(editor, layer, sites.grids[layer.input], placement)
        if placement.row_bias:
            _write_row_bias(editor, layer)
    integer = {*(layer.node for layer in sites.layers), *sites.bridges}
    for value, grid in sites.grids.items():
        stored = value in sites.stored
        uses = [use for use in value.uses() if stored or use.node in integer]
        rounded = _write_pair(editor, value, grid.unsigned())
        for node, index in uses:
            node.replace_input_with(index, rounded)
        if stored and value.is_graph_output():
            editor.replace_output(value, rounded)
    model.graph.sort()
    RemoveUnusedNodesPass()(model)


def _write_pair(editor: Editor, value: ir.Value, grid: QParams) -> ir.Value:
    name = name_of(value)
    scale = editor.constant(f"{name}_scale", np.array(grid.scale, np.float32))
    zero_point = editor.constant(f"{name}_zero_point", np.array(grid.zero_point, grid.dtype))
    integers = editor.node("QuantizeLinear", f"{name}_quantized", [value, scale, zero_point])
    rounded = editor.node("DequantizeLinear", f"{name}_rounded", [integers, scale, zero_point])
    rounded.dtype, rounded.shape = ir.DataType.FLOAT, value.shape
    return rounded


def _write_weights(editor: Editor, layer: Layer, input_grid: QParams, placement: Placement) -> None:
    """Each layer gets its own copy: shared weights may be read along different axes."""
    node, axis, bias = layer.node, layer.channel_axis, constant(layer.bias)
    scales = weight_scales(layer.weights, axis)
    if placement.integer_bias and bias is not None:
        scales = make_room_for_bias(scales, bias, input_grid.scale)
        bias_scales = scales * np.float32(input_grid.scale)
        integers = np.rint(bias.astype(np.float64) / bias_scales).astype(np.int32)
        node.replace_input_with(2, _dequantized(editor, f"{node.name}_bias", integers, bias_scales))
    weights, zero_point = round_weights(layer.weights, scales, axis), 0
    if placement.unsigned_weights:
        weights, zero_point = weights.view(np.uint8) ^ np.uint8(128), 128
    name = f"{node.name}_weight"
    node.replace_input_with(1, _dequantized(editor, name, weights, scales, axis, zero_point))


def _write_row_bias(editor: Editor, layer: Layer) -> None:
    def fixed(value: ir.Value) -> bool:
        return value.shape is not None and value.shape.is_static()

    add = layer.bias_add
    is_vector = layer.input.shape is not None and len(layer.input.shape) == 1
    if (
        add is not None
        and not is_vector
        and (fixed(layer.input) or all(map(fixed, editor.graph.inputs)))
    ):
        for index, bias in enumerate(map(constant, add.inputs)):
            if bias is not None:
                add.replace_input_with(index, editor.constant(f"{add.name}_bias", bias[None]))


def _dequantized(
    editor: Editor,
    name: str,
    integers: np.ndarray,
    scales: np.ndarray,
    axis: int = 0,
    zero_point: int = 0,
) -> ir.Value:
    inputs = [
        editor.constant(f"{name}_quantized", integers),
        editor.constant(f"{name}_scale", scales),
        editor.constant(f"{name}_zero_point", np.full(scales.shape, zero_point, integers.dtype)),
    ]
    return editor.node("DequantizeLinear", f"{name}_rounded", inputs, axis=axis)
