"""Recurrent layers on ONNX Runtime, whose LSTM, GRU and RNN compute only in float."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.cells import Cell
from calib.backends.rewrites.recurrent import as_scans
from calib.backends.rewrites.rules import apply_rules, rewrites
from calib.backends.rewrites.stored_recurrence import (
    has_integer_weights,
    input_product,
    integer_weights,
    unrounded_input,
)
from calib.graph.editing import input_at
from calib.graph.recurrent import BIAS, PEEPHOLES, RECURRENCE, RECURRENT, WEIGHTS

_OWN_DOMAIN = "com.microsoft"


def use_integer_products(model: ir.Model, float_nodes: Collection[str]) -> None:
    """Rewrite quantized recurrent layers in place. `float_nodes` keep float arithmetic."""
    rules = (_restore_at_load.when(lambda node: node.name in float_nodes), _fused_lstm, _scans)
    if any(node.op_type in RECURRENT for node in model.graph):
        apply_rules(model, [rule.when(has_integer_weights) for rule in rules], "ONNX Runtime")


@rewrites(*RECURRENT)
def _restore_at_load(node: ir.Node, build: Builder) -> None:
    """Dequantize with Cast and Mul, which fold at load. DequantizeLinear would run every call."""
    for position in (WEIGHTS, RECURRENCE):
        levels, scales = integer_weights(node, position)
        [steps] = build.unfolded(1, "Cast", levels, to=int(ir.DataType.FLOAT)).outputs
        node.replace_input_with(position, build.Mul(steps, scales[..., None]))


@rewrites("LSTM")
def _fused_lstm(node: ir.Node, build: Builder) -> list[ir.Value] | None:
    """Use DynamicQuantizeLSTM, which quantizes the input itself with one scale for the call."""
    if (x := unrounded_input(node)) is None:
        return None
    stored = [integer_weights(node, position) for position in (WEIGHTS, RECURRENCE)]
    matrices = [np.ascontiguousarray(each.levels.swapaxes(1, 2)) for each in stored]
    others = [input_at(node, position) for position in range(BIAS, PEEPHOLES + 1)]
    grids = [y for each in stored for y in (each.scales, np.zeros(each.scales.shape, np.int8))]
    attributes = {name: each for name, each in node.attributes.items() if name != "layout"}
    fused = build.unfolded(
        len(node.outputs), "DynamicQuantizeLSTM", x, *matrices, *others, *grids, **attributes
    )
    assert fused.graph is not None
    fused.graph.opset_imports.setdefault(_OWN_DOMAIN, 1)
    fused.domain = _OWN_DOMAIN
    return list(fused.outputs)


@rewrites(*RECURRENT)
def _scans(node: ir.Node, build: Builder) -> list[ir.Value]:
    return as_scans(node, build, _IntegerCell)


class _IntegerCell(Cell):
    """A cell whose matrix products ONNX Runtime fuses into integer kernels."""

    def multiply_input(self, x: ir.Value) -> ir.Value:
        weights = integer_weights(self.node, WEIGHTS).part(self.index)
        return input_product(self.node, self.build, weights)

    def multiply_hidden(self, build: Builder, hidden: ir.Value, first: int, gates: int) -> ir.Value:
        outputs = slice(first * self.width, (first + gates) * self.width)
        [levels], [scales] = integer_weights(self.node, RECURRENCE).part(self.index, outputs)
        integers, scale, zero_point = build.several(3, "DynamicQuantizeLinear", hidden)
        sums = build.MatMulInteger(integers, np.ascontiguousarray(levels.T), zero_point, np.int8(0))
        return build.Mul(build.Cast(sums, to=int(ir.DataType.FLOAT)), build.Mul(scale, scales))
