"""Subtracting the mean from some layers' input, and making up for it in their biases."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calib.graph.editing import Editor, constant, input_at, name_of
from calib.graph.rules import Layer, as_layer
from calib.refine.constants import bias_slot, find_node, misfit, set_constant


@dataclass(frozen=True, eq=False)
class Centring:
    """Puts an Add, whose result is `output`, between dense layers and the input that they share."""

    layers: tuple[str, ...]
    output: str
    factors: np.ndarray  # What it adds to each channel.

    def apply(self, nodes: Mapping[str, ir.Node], editor: Editor) -> None:
        layers = [layer for name in self.layers if (layer := as_layer(find_node(nodes, name)))]
        fits = (self.factors.shape == (x.shape[1 - x.channel_axis],) for x in layers)
        if len(layers) < len(self.layers) or not all(fits):
            raise misfit(self.layers[0])
        source, offsets = layers[0].input, editor.constant(f"{self.output}_offsets", self.factors)
        centred = editor.node("Add", self.output, [source, offsets])
        centred.type, centred.shape = source.type, source.shape
        for layer in layers:
            weights = layer.weights if layer.channel_axis else layer.weights.T
            # Not through BLAS, whose last digits differ between machines, and so would the files.
            _add_to_bias(editor, layer, -np.einsum("t,to->o", self.factors, weights))
            layer.node.replace_input_with(0, centred)


def _add_to_bias(editor: Editor, layer: Layer, shift: np.ndarray) -> None:
    if slot := bias_slot(layer):
        bias = constant(input_at(*slot))
        set_constant(editor, *slot, shift if bias is None else shift + bias)
        return
    product, readers = layer.output, list(layer.output.uses())
    bias_value = editor.constant(f"{layer.node.name}_bias", shift)
    result = editor.node("Add", f"{name_of(product)}_biased", [product, bias_value])
    result.type, result.shape = product.type, product.shape
    for reader, index in readers:
        reader.replace_input_with(index, result)
    editor.replace_output(product, result)
