"""The one writer of Q/DQ models."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from calib.graph.attention import Attention
from calib.graph.editing import Editor, constant, made_by, name_of, operator
from calib.graph.rules import Layer
from calib.plan.pairs import is_unsigned
from calib.plan.placement import Placement
from calib.plan.schemes import QParams, make_room_for_bias, round_weights
from calib.plan.sites import Sites


def write_qdq(model: ir.Model, sites: Sites, placement: Placement) -> None:
    """Turn the model in which `sites` were found into its Q/DQ form."""
    editor = Editor(model.graph)
    for layer in sites.layers:
        scales = sites.weight_scales[layer.node]
        _write_weights(editor, layer, scales, sites.grids[layer.input], placement)
        if placement.row_bias:
            _write_row_bias(editor, layer)
    grids, integer = dict(sites.grids), sites.readers
    for attention in sites.attentions:
        _scale_queries_first(editor, attention, grids)
    for value, grid in grids.items():
        stored = value in sites.stored
        uses = [use for use in value.uses() if stored or use.node in integer]
        rounded = _write_pair(
            editor, value, grid if placement.signed_activations else grid.unsigned()
        )
        for node, index in uses:
            node.replace_input_with(index, rounded)
        if stored and value.is_graph_output():
            editor.replace_output(value, rounded)
    model.graph.sort()
    RemoveUnusedNodesPass()(model)


def remove_rounding(model: ir.Model) -> None:
    """Let every reader of a Q/DQ pair read the pair's input."""
    for node in model.graph:
        pair = operator(node) == "DequantizeLinear" and made_by(node.inputs[0], "QuantizeLinear")
        if pair and (source := pair.inputs[0]):
            node.outputs[0].replace_all_uses_with(source, replace_graph_outputs=True)
    RemoveUnusedNodesPass()(model)


def _write_pair(editor: Editor, value: ir.Value, grid: QParams) -> ir.Value:
    name = name_of(value)
    scale, zero_point = np.array(grid.scale, np.float32), np.array(grid.zero_point, grid.dtype)
    rounded = _write_nodes(editor, name, value, scale, zero_point)
    rounded.dtype, rounded.shape = ir.DataType.FLOAT, value.shape
    return rounded


def _write_weights(
    editor: Editor, layer: Layer, scales: np.ndarray, input_grid: QParams, placement: Placement
) -> None:
    """Each layer gets its own copy: shared weights may be read along different axes."""
    node, axis, bias = layer.node, layer.channel_axis, constant(layer.bias)
    if node.op_type in placement.per_tensor_weights:
        scales = np.array(scales.max())
    if placement.integer_bias and bias is not None:
        scales = make_room_for_bias(scales, bias, input_grid.scale)
        steps = scales * np.float32(input_grid.scale)
        integers = np.rint(bias.astype(np.float64) / steps).astype(np.int32)
        zeros = np.zeros_like(integers)
        node.replace_input_with(
            2, _write_nodes(editor, f"{node.name}_bias", integers, steps, zeros)
        )

    source: ir.Value | np.ndarray | None = node.inputs[1]
    zero_points: np.ndarray = np.zeros(scales.shape, np.int8)
    if not placement.float_weights:
        source = round_weights(layer.weights, scales, axis)
        if is_unsigned(layer, placement):
            source, zero_points = (x.view(np.uint8) ^ np.uint8(128) for x in (source, zero_points))
    assert source is not None
    weights = _write_nodes(editor, f"{node.name}_weight", source, scales, zero_points, axis)
    node.replace_input_with(1, weights)


def _scale_queries_first(
    editor: Editor, attention: Attention, grids: dict[ir.Value, QParams]
) -> None:
    """Fused attention allows nothing but a mask between the scores and the Softmax."""
    queries, scaling = attention.scores.inputs[0], attention.scaling
    if scaling is None or queries is None:
        return
    factor = editor.constant(f"{scaling.name}_factor", np.array(attention.factor, np.float32))
    scaled = editor.node("Mul", f"{queries.name}_scaled", [queries, factor])
    step = float(np.float32(grids[queries].scale * attention.factor))
    grids[scaled] = replace(grids[queries], scale=step)
    attention.scores.replace_input_with(0, scaled)
    scaling.outputs[0].replace_all_uses_with(attention.scores.outputs[0])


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


def _write_nodes(
    editor: Editor,
    name: str,
    source: ir.Value | np.ndarray,
    scale: np.ndarray,
    zero_point: np.ndarray,
    axis: int = 0,
) -> ir.Value:
    """Q then DQ for a float value; DQ alone for an array of integers."""
    grid = [
        editor.constant(f"{name}_scale", scale),
        editor.constant(f"{name}_zero_point", zero_point),
    ]
    # Always written where it matters, since TensorRT's default is not ONNX's.
    attributes = {"axis": axis} if scale.ndim else {}
    if isinstance(source, ir.Value):
        integers = editor.node("QuantizeLinear", f"{name}_quantized", [source, *grid], **attributes)
    else:
        integers = editor.constant(f"{name}_quantized", source)
    return editor.node("DequantizeLinear", f"{name}_rounded", [integers, *grid], **attributes)
