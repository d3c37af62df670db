"""Folding arithmetic with a per-channel constant into the weights of an adjacent layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calib.graph.editing import Editor, constant, input_at, made_by, name_of, operator, sole_reader
from calib.graph.rules import Layer, as_layer
from calib.graph.work import dims
from calib.refine import matrices
from calib.refine.constants import MASK, bias_slot, bypass, find_node, misfit, set_constant

_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}


@dataclass(frozen=True, eq=False)
class Absorption:
    """Folds a node into the layer before it, which takes over the name of the node's result."""

    node: str
    factors: np.ndarray  # The node's constant.

    def apply(self, nodes: Mapping[str, ir.Node], editor: Editor) -> None:
        node = find_node(nodes, self.node)
        if (found := find_absorber(node)) is None or found.operand.shape != self.factors.shape:
            raise misfit(self.node)
        layer, arithmetic = found.layer, _ARITHMETIC[node.op_type]
        scales = node.op_type in ("Mul", "Div")
        if scales:
            weights = arithmetic(layer.weights, matrices.along_outputs(layer, self.factors))
            set_constant(editor, layer.node, 1, weights)
        if slot := bias_slot(layer):
            bias = constant(input_at(*slot))
            if bias is not None or not scales:
                bias = np.zeros_like(self.factors) if bias is None else bias
                set_constant(editor, *slot, arithmetic(bias, self.factors))
        name = name_of(node.outputs[0])
        bypass(editor.graph, node, found.result)
        found.result.name = name


class Absorber(NamedTuple):
    layer: Layer
    result: ir.Value  # The layer's result, with its bias.
    operand: np.ndarray  # One number for each of its channels.


def find_absorber(node: ir.Node) -> Absorber | None:
    """The layer that can do this node's work, if there is one."""
    kind = operator(node)
    if kind not in _ARITHMETIC or node.outputs[0].is_graph_output():
        return None
    is_swapped = kind in ("Add", "Mul") and constant(node.inputs[0]) is not None
    result, other = node.inputs[::-1] if is_swapped else node.inputs
    operand = constant(other)
    if result is None or operand is None or sole_reader(result) is not node:
        return None
    if (layer := layer_behind(result)) is None or layer.bias_add is node:
        return None
    by_channel = (layer.channels, *[1] * layer.spatial_axes)
    fits = operand.shape[-len(by_channel) :] == by_channel and operand.size == layer.channels > 1
    keeps_rank = operand.ndim <= max(len(dims(result)), len(by_channel) + bool(layer.spatial_axes))
    needs_bias = layer.bias is not None or kind in ("Add", "Sub")
    is_tame = (abs(operand) < MASK).all() and (kind != "Div" or (abs(operand) > 1 / MASK).all())
    if fits and keeps_rank and is_tame and (bias_slot(layer) or not needs_bias):
        return Absorber(layer, result, operand.ravel())
    return None


def undo_multiplier(editor: Editor, product: ir.Value) -> None:
    """Fold a smoothing Mul back into its layers' weights if its result is not quantized."""
    node, readers = made_by(product, "Mul"), list(product.consumers())
    slots = [slot for slot in map(_weights_or_scales, readers) if slot]
    if node is None or product.is_graph_output() or len(slots) < len(readers):
        return
    source, gains = node.inputs[0], constant(node.inputs[1])
    assert source is not None and gains is not None
    for reader, (holder, array) in zip(readers, slots, strict=True):
        if layer := as_layer(reader):
            factors = matrices.along_inputs(layer, gains.ravel())
        else:
            factors = gains.ravel().repeat(array.size // gains.size)
        set_constant(editor, holder, 1, array * factors)
    bypass(editor.graph, node, source)


def _weights_or_scales(node: ir.Node) -> tuple[ir.Node, np.ndarray] | None:
    """The node whose weights or scales (input 1) can absorb per-channel factors, and those."""
    if layer := as_layer(node):
        return node, layer.weights
    stored = made_by(input_at(node, 1), "DequantizeLinear") if operator(node) == "Conv" else None
    if stored is None or dims(stored.inputs[0])[1:2] != [1]:
        return None
    scales = constant(stored.inputs[1])
    return (stored, scales) if scales is not None and scales.ndim == 1 else None


def layer_behind(result: ir.Value) -> Layer | None:
    node = result.producer()
    if node is not None and operator(node) == "Add":
        products = (made_by(value, "MatMul") for value in node.inputs)
        layers = [x for x in map(as_layer, filter(None, products)) if x and x.bias_add is node]
        layer = layers[0] if layers else None
    else:
        layer = as_layer(node) if node else None
    return layer if layer and matrices.is_product(layer) else None
