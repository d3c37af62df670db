"""Writing embedding tables as `Gather(DequantizeLinear(integers), ids)`, tied weights once.

Each backend rewrites that so as to dequantize only the rows that are gathered.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from calib.formats import Encoding, Stored
from calib.graph.editing import Editor, name_of, prune
from calib.graph.rules import Layer, as_layer
from calib.graph.tables import Table, as_table
from calib.plan.nodes import write_stored
from calib.plan.tables import PlannedTable


def write_tables(editor: Editor, planned: Mapping[str, PlannedTable]) -> None:
    """Write the quantized tables that are not tied to a layer. Shared tables stay shared."""
    written: dict[tuple[ir.Value, str], ir.Value] = {}
    for table in _tables(editor.graph, planned):
        name = name_of(table.node)
        if (format := planned[name].weights) and not planned[name].tied_to:
            if (key := (table.source, planned[name].format)) not in written:
                weights = table.weights
                stored = Stored.nearest(Encoding.of_weights(format, weights, 0), weights)
                written[key] = write_stored(editor, f"{name}_table", stored)
            table.node.replace_input_with(0, written[key])


def write_tied(editor: Editor, layer: Layer, stored: Stored, tables: list[Table]) -> ir.Value:
    """Store a layer's integers once, for it and its tied tables. Returns the layer's weights."""
    name, (encoding, integers) = f"{layer.node.name}_weight", stored
    if layer.channel_axis:
        axis = None if encoding.axis is None else 1 - encoding.axis
        scale = (
            np.ascontiguousarray(encoding.scale.T) if np.ndim(encoding.scale) else encoding.scale
        )
        stored = Stored(replace(encoding, scale=scale, axis=axis), np.ascontiguousarray(integers.T))
    rows = write_stored(editor, name, stored)
    for table in tables:
        table.node.replace_input_with(0, rows)
    if not layer.channel_axis:
        return rows
    columns = editor.node("Transpose", f"{name}_transposed", [rows])
    _permute(columns, [1, 0])
    columns.dtype, columns.shape = ir.DataType.FLOAT, ir.Shape(layer.shape)
    return columns


def restore_gains(graph: ir.Graph, planned: Mapping[str, PlannedTable]) -> None:
    """Where a table will share a layer's rescaled weights, undo the rescaling after its Gather.

    This must come before the layer's weights are rounded.
    """
    for editor, table, layer in _ties(graph, {k: x for k, x in planned.items() if x.weights}):
        _multiply_by_gains(editor, table, layer)


def share_float_tables(graph: ir.Graph, planned: Mapping[str, PlannedTable]) -> None:
    """Let a table that is tied to a float layer gather from that layer's weights."""
    for editor, table, layer in _ties(graph, {k: x for k, x in planned.items() if not x.weights}):
        if (ids := table.node.inputs[1]) is None or ids.shape is None:
            continue
        table.node.replace_input_with(0, layer.node.inputs[1])
        _multiply_by_gains(editor, table, layer)
        if layer.channel_axis:
            table.node.attributes.add(ir.AttrInt64("axis", 1))
            _permute(_follow_with(editor, table, "Transpose"), [*range(1, len(ids.shape) + 1), 0])
            table.node.outputs[0].shape = ir.Shape([layer.shape[0], *ids.shape])
        prune(graph)


def _ties(
    graph: ir.Graph, planned: Mapping[str, PlannedTable]
) -> Iterator[tuple[Editor, Table, Layer]]:
    nodes = {node.name: node for node in graph}
    for table in _tables(graph, {name: x for name, x in planned.items() if x.tied_to}):
        if layer := as_layer(nodes[planned[name_of(table.node)].tied_to]):
            yield Editor(graph), table, layer


def _multiply_by_gains(editor: Editor, table: Table, layer: Layer) -> None:
    if (gains := table.gains_over(layer)) is not None:
        _follow_with(editor, table, "Mul", editor.constant(f"{table.node.name}_gains", gains))


def _tables(graph: ir.Graph, planned: Mapping[str, PlannedTable]) -> list[Table]:
    return [table for node in graph if node.name in planned and (table := as_table(node))]


def _follow_with(editor: Editor, table: Table, op_type: str, *operands: ir.Value) -> ir.Value:
    """Insert a node right after the Gather. It takes over the Gather's output name."""
    rows = table.node.outputs[0]
    result = editor.follow(rows, op_type, name_of(rows), *operands)
    editor.graph.sort()
    return result


def _permute(transposed: ir.Value, order: list[int]) -> None:
    if node := transposed.producer():
        node.attributes.add(ir.AttrInt64s("perm", order))
