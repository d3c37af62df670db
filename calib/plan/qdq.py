"""Writing a plan's decisions into a model as Q/DQ nodes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from calib.formats import Encoding, Stored
from calib.graph.deconvolution import write_regrouping
from calib.graph.editing import Editor, constant, name_of, prune
from calib.graph.recurrent import RECURRENCE, WEIGHTS, Recurrence, as_any_layer
from calib.graph.rules import Layer
from calib.graph.tables import Table, as_table
from calib.plan import dynamic
from calib.plan.decisions import Decisions, PlannedLayer
from calib.plan.lookups import write_tables, write_tied
from calib.plan.nodes import write_pair, write_stored
from calib.plan.opset import BLOCKS_OPSET, FLOAT8_OPSET, raise_opset
from calib.plan.outline import AttentionSteps
from calib.plan.sites import Site


def write_qdq(
    model: ir.Model,
    decisions: Decisions,
    float_weights: bool = False,
    refined: Mapping[str, Stored] | None = None,
) -> None:
    """Turn the planned model into its Q/DQ form, in place.

    `refined` has weights by layer name, to use instead of rounding to nearest.
    """
    formats = [x.weights.format for x in decisions.layers.values() if x.weights]
    for format in {*formats, *(x.weights for x in decisions.tables.values() if x.weights)}:
        if format.block_size or not format.is_integer:
            raise_opset(model, BLOCKS_OPSET if format.block_size else FLOAT8_OPSET)
    editor = Editor(model.graph)
    nodes = {name_of(node): node for node in model.graph}
    layers = {name_of(layer.node): layer for layer in map(as_any_layer, model.graph) if layer}
    for name, planned in decisions.layers.items():
        if planned.weights and isinstance(layer := layers[name], Recurrence):
            _write_recurrence(editor, layer, planned.weights)
        elif planned.kernel:
            tied = (as_table(nodes[x.name]) for x in decisions.tables.values() if x.tied_to == name)
            stored, tables = (refined or {}).get(name), list(filter(None, tied))
            _write_layer(editor, layers[name], planned, float_weights, stored, tables)
    write_tables(editor, decisions.tables)
    sites = list(decisions.sites)
    for attention in decisions.attentions:
        sites += _scale_queries_first(editor, attention, nodes, sites)
    _write_sites(editor, sites, layers)
    model.graph.sort()
    prune(model.graph)


def _write_sites(
    editor: Editor, sites: Iterable[Site], layers_by_name: Mapping[str, Layer]
) -> None:
    values = ir.convenience.create_value_mapping(editor.graph, include_subgraphs=False)
    scaled_back: list[tuple[Layer, ir.Value]] = []
    for site in sites:
        value, for_all = values[site.tensor], site.readers is None
        if site.encoding.format.dynamic:
            layers = [layers_by_name[name] for name in site.readers or ()]
            scaled_back += _write_dynamic(editor, value, site.encoding, layers)
            continue
        uses = [use for use in value.uses() if for_all or use.node.name in (site.readers or ())]
        rounded = write_pair(editor, site.tensor, value, site.encoding)
        for node, index in uses:
            node.replace_input_with(index, rounded)
        if for_all:
            values[site.tensor] = rounded
            if value.is_graph_output():
                editor.replace_output(value, rounded)
    for layer, peaks in scaled_back:
        dynamic.multiply_back(editor, layer, peaks)


def _write_dynamic(
    editor: Editor, value: ir.Value, encoding: Encoding, layers: list[Layer]
) -> Iterator[tuple[Layer, ir.Value]]:
    """Quantize a value dynamically, once for all layers with the same number of spatial axes.

    Yields each layer with the magnitudes that its output must still be multiplied by.
    """
    for axes in sorted({layer.spatial_axes for layer in layers}):
        normalised, peaks = dynamic.normalise(editor, value, axes)
        rounded = write_pair(editor, name_of(normalised), normalised, encoding)
        for layer in (each for each in layers if each.spatial_axes == axes):
            if isinstance(layer, Recurrence):  # It is not linear, so rescale its input instead.
                layer.node.replace_input_with(0, dynamic.restore(editor, rounded, peaks))
            else:
                layer.node.replace_input_with(0, rounded)
                yield layer, peaks


def _write_layer(
    editor: Editor,
    layer: Layer,
    planned: PlannedLayer,
    float_weights: bool,
    refined: Stored | None,
    tables: list[Table],
) -> None:
    """Quantize a layer's weights and bias. Only its tied tables share the quantized weights."""
    node, bias, name = layer.node, constant(layer.bias), f"{layer.node.name}_weight"
    if planned.bias and bias is not None:
        stored = Stored.nearest(planned.bias, bias.astype(np.float64))
        node.replace_input_with(2, write_stored(editor, f"{node.name}_bias", stored))
    if (encoding := planned.weights) and (weights := node.inputs[1]):
        if node.op_type == "ConvTranspose" and layer.groups > 1:
            weights = _write_grouped(editor, name, layer, encoding, float_weights)
        elif float_weights and not encoding.format.block_size:
            weights = write_pair(editor, name, weights, encoding)
        elif tables:
            stored = refined or Stored.nearest(encoding, layer.weights)
            weights = write_tied(editor, layer, stored, tables)
        else:
            weights = write_stored(editor, name, refined or Stored.nearest(encoding, layer.weights))
        node.replace_input_with(1, weights)
    if planned.kernel and planned.kernel.bias == "row":
        _write_row_bias(editor, layer)


def _write_grouped(
    editor: Editor, name: str, layer: Layer, encoding: Encoding, float_weights: bool
) -> ir.Value:
    """A grouped ConvTranspose's weights. With one scale for all, they can keep ONNX's layout."""
    is_regrouped = encoding.axis is not None
    values = layer.weights if is_regrouped else constant(layer.node.inputs[1])
    assert values is not None
    if float_weights:
        weights = write_pair(editor, name, editor.constant(name, values), encoding)
    else:
        weights = write_stored(editor, name, Stored.nearest(encoding, values))
    return write_regrouping(editor, name, weights, layer.groups) if is_regrouped else weights


def _write_recurrence(editor: Editor, layer: Recurrence, encoding: Encoding) -> None:
    """Quantize a recurrent layer's weights and recurrent weights.

    Scales can lie along only one axis, so each is stored as a matrix and reshaped afterwards.
    """
    for position, matrix in ((WEIGHTS, layer.weights), (RECURRENCE, layer.recurrent_weights)):
        name, floats = f"{layer.node.name}_weight", constant(layer.node.inputs[position])
        assert floats is not None
        stored = Stored.nearest(Encoding.of_weights(encoding.format, matrix, 0), matrix)
        shape = editor.constant(f"{name}_shape", np.array(floats.shape, np.int64))
        weights = editor.node("Reshape", name, [write_stored(editor, name, stored), shape])
        weights.dtype, weights.shape = ir.DataType.FLOAT, ir.Shape(floats.shape)
        layer.node.replace_input_with(position, weights)


def _scale_queries_first(
    editor: Editor, attention: AttentionSteps, nodes: Mapping[str, ir.Node], sites: list[Site]
) -> list[Site]:
    """Move attention's scaling from the scores to the queries, and return the new site.

    Fused attention kernels allow only a mask between the scores and the Softmax.
    """
    scores = nodes[attention.scores]
    if attention.scaling is None or (queries := scores.inputs[0]) is None:
        return []
    factor = editor.constant(f"{attention.scaling}_factor", np.array(attention.factor, np.float32))
    scaled = editor.node("Mul", f"{queries.name}_scaled", [queries, factor])
    scores.replace_input_with(0, scaled)
    nodes[attention.scaling].outputs[0].replace_all_uses_with(scores.outputs[0])
    encoding = next(site.encoding for site in sites if site.tensor == queries.name)
    step = float(np.float32(encoding.scale * attention.factor))
    return [Site(name_of(scaled), replace(encoding, scale=step), (attention.scores,))]


def _write_row_bias(editor: Editor, layer: Layer) -> None:
    """Make the bias a 1 x N matrix, or ONNX Runtime fuses a static MatMul into a float Gemm."""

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
