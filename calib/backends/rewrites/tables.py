"""Rewriting 8-bit tables so that only the gathered rows are dequantized."""

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.rules import rewrites
from calib.backends.rewrites.values import array_of, attribute, known, operand
from calib.graph.editing import made_by


def stored_weights(value: ir.Value | None) -> ir.Node | None:
    """The DequantizeLinear that makes the value out of a constant, if one does."""
    node = made_by(value, "DequantizeLinear")
    return node if node is not None and operand(node).const_value is not None else None


def layer_weights(layer: ir.Node) -> ir.Node | None:
    """The DequantizeLinear of a layer's weights, looking through a tied table's Transpose."""
    transposing = made_by(layer.inputs[1], "Transpose")
    return stored_weights(transposing.inputs[0] if transposing else layer.inputs[1])


@rewrites("Gather")
def restore_gathered_rows(node: ir.Node, build: Builder) -> ir.Value | None:
    table = stored_weights(node.inputs[0])
    if (
        table is None
        or attribute(table, "block_size")
        or not _has_a_scale_for_each_row(table, node)
    ):
        return None
    ids, scales, zero_point = operand(node, 1), known(table, 1), known(table, 2, np.zeros(1))
    steps = build.Cast(build.Gather(operand(table), ids), to=int(ir.DataType.FLOAT))
    if zero_point.any():
        steps = build.Sub(steps, float(zero_point.flat[0]))
    return build.Mul(steps, build.Gather(scales[:, None], ids))


def _has_a_scale_for_each_row(table: ir.Node, gather: ir.Node) -> bool:
    scales, zero_point = array_of(table.inputs[1]), known(table, 2, np.zeros(1))
    is_by_row = scales is not None and scales.ndim == 1 and attribute(table, "axis", 1) == 0
    is_matrix = len(operand(table).shape or ()) == 2 and attribute(gather, "axis", 0) in (0, -2)
    return is_by_row and is_matrix and bool(zero_point.min() == zero_point.max())


@rewrites("Transpose")
def transpose_the_integers(node: ir.Node, build: Builder) -> ir.Value | None:
    """Transpose before dequantizing, so that a tied layer looks like any other once folded.

    The Transpose is left for the runtime to fold, so the file holds the integers once.
    """
    table = stored_weights(node.inputs[0])
    if table is None or attribute(table, "block_size") or attribute(node, "perm") != [1, 0]:
        return None
    columns = build.unfolded(1, "Transpose", operand(table), perm=[1, 0]).outputs[0]
    return build.DequantizeLinear(columns, *table.inputs[1:], axis=1 - attribute(table, "axis", 1))


RULES = (restore_gathered_rows, transpose_the_integers)
