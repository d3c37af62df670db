"""Streams: tensors whose channels can be rescaled together, leaving the outputs unchanged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from calib.graph.editing import constant, input_at, made_by, name_of, operator, sole_reader
from calib.graph.operators import Trait, has
from calib.graph.rules import Layer, as_layer
from calib.graph.work import dims
from calib.refine import clips, matrices
from calib.refine.absorption import layer_behind
from calib.refine.adjustments import Scaling
from calib.refine.constants import MASK


@dataclass(eq=False)
class Stream:
    """One set of channels, from all the nodes that write it to all the layers that read it."""

    channels: int
    tensors: dict[ir.Value, int] = field(default_factory=dict)  # To the number of spatial axes.
    writers: list[Layer] = field(default_factory=list)
    # Biases and norms to scale along with it.
    constants: list[Scaling] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    divisors: list[Scaling] = field(default_factory=list)  # Constants of the Muls that read it.
    has_clip: bool = False

    def scalings(self, gains: np.ndarray) -> Iterator[Scaling]:
        """The changes to constants that amplify the stream."""
        for layer in self.writers:
            yield Scaling(name_of(layer.node), 1, matrices.along_outputs(layer, gains))
        for each in self.constants:
            yield replace(each, factors=gains.reshape(each.factors.shape))
        for each in self.divisors:
            yield replace(each, factors=1 / gains.reshape(each.factors.shape))
        for layer in self.readers:
            yield Scaling(name_of(layer.node), 1, matrices.along_inputs(layer, 1 / gains))


def find_stream(layer: Layer) -> Stream | None:
    """The stream that a layer reads, unless some of it comes from or goes to anything else."""
    stream = Stream(matrices.input_channels(layer))
    pending = [(layer.input, layer.spatial_axes)]
    while pending:
        value, axes = pending.pop()
        if value in stream.tensors and stream.tensors[value] == axes:
            continue
        producer = value.producer()
        if value in stream.tensors or producer is None or value.is_graph_output():
            return None
        stream.tensors[value] = axes
        sources = _follow_up(stream, producer, axes) if value.index() == 0 else None
        if sources is None:
            return None
        pending += sources
        for node, index in value.uses():
            results = _follow_down(stream, node, index, axes) if node.graph is value.graph else None
            if results is None:
                return None
            pending += results
    return stream


def find_gate(layers: Sequence[Layer]) -> tuple[ir.Node, int] | None:
    """If only these layers read a gated tensor: the Mul, and which of its inputs is the gate.

    A squeeze-and-excite gate has one value per channel, so it is cheaper to rescale.
    """
    value, shape = layers[0].input, matrices.channel_shape(layers[0])
    product = made_by(value, "Mul")
    if product is None or value.is_graph_output() or len(value.uses()) > len(layers):
        return None
    sizes = [dims(operand)[1:] for operand in product.inputs]
    gates = [x[-len(shape) :] == list(shape) and set(x[: -len(shape)]) <= {1} for x in sizes]
    return (product, gates.index(True)) if gates.count(True) == 1 and all(sizes) else None


def _follow_down(
    stream: Stream, node: ir.Node, index: int, axes: int
) -> list[tuple[ir.Value, int]] | None:
    """The tensors that a reader adds to the stream. Each is checked when it is followed back up."""
    if layer := as_layer(node):
        fits = matrices.is_product(layer) and layer.spatial_axes == axes
        stream.readers.append(layer)
        return [] if index == 0 and fits else None
    if operator(node) == "Shape":
        return []
    if has(node, Trait.RESHAPES):
        return [(node.outputs[0], 0)]
    if operator(node) == "Mul" and not axes and _gated_operand(node) == index:
        return [(node.outputs[0], 0)]
    if operator(node) == "Mul":  # Such as a LayerScale, whose constant can take the gains out.
        return [] if _take(stream, node, [1 - index], axes, stream.divisors) else None
    passes_on = has(node, Trait.KEEPS_GAIN) or operator(node) in ("Add", "Clip")
    return [(node.outputs[0], axes)] if passes_on else None


def _follow_up(stream: Stream, node: ir.Node, axes: int) -> list[tuple[ir.Value, int]] | None:
    """The tensors that a producer adds to the stream; none if the stream starts there."""
    kind, source = operator(node), input_at(node, 0)
    if source is None:
        return None
    if layer := as_layer(node):
        stream.writers.append(layer)
        fits = (layer.channels, layer.spatial_axes) == (stream.channels, axes)
        return [] if fits and matrices.is_product(layer) and _take(stream, node, [2], 0) else None
    if kind in ("LayerNormalization", "RMSNormalization") and axes == 0:
        return [] if _take(stream, node, [1, 2], 0) else None
    if kind == "BatchNormalization" and source.shape is not None and len(source.shape) == axes + 2:
        return [] if _take(stream, node, [1, 2], 0) else None
    if kind == "Mul" and not axes and (side := _gated_operand(node)) is not None:
        return [(value, 0) for value in node.inputs[side : side + 1] if value]
    if kind in ("Add", "Mul"):
        fixed = [index for index, value in enumerate(node.inputs) if constant(value) is not None]
        if not _take(stream, node, fixed, axes):
            return None
        if kind == "Mul":
            return [] if len(fixed) == 1 else None
        return [(value, axes) for value in node.inputs if value and constant(value) is None]
    if has(node, Trait.RESHAPES) and axes == 0 and source.shape is not None:
        sizes, result = tuple(source.shape)[1:], node.outputs[0].shape
        only_channels = sizes[:1] == (stream.channels,) and set(sizes[1:]) <= {1}
        keeps_them = result is not None and tuple(result)[-1:] == (stream.channels,)
        if keeps_them and sizes[-1:] == (stream.channels,):  # It only regroups the tokens.
            return [(source, 0)]
        return [(source, len(sizes) - 1)] if only_channels and keeps_them else None
    if clips.upper_bound(node) is not None:
        # Gains keep the layers' own inputs within the bound, but not what is pooled for them.
        stream.has_clip = True
        return [(source, axes)] if all(map(as_layer, node.outputs[0].consumers())) else None
    if has(node, Trait.POOLS):
        return [(source, axes)] if len(source.shape or ()) == axes + 2 else None
    return [(source, axes)] if has(node, Trait.KEEPS_GAIN) else None


def _gated_operand(product: ir.Node) -> int | None:
    """In SwiGLU and its like, which side of the Mul is a dense layer's result, read only there."""
    if any(value is None or value.const_value is not None for value in product.inputs):
        return None
    for index, value in enumerate(product.inputs):
        layer = value and sole_reader(value) and layer_behind(value)
        if layer and not layer.spatial_axes:
            return index
    return None


def _take(
    stream: Stream, node: ir.Node, inputs: list[int], axes: int, into: list[Scaling] | None = None
) -> bool:
    """Add the node's given inputs to the stream's constants. False unless all are per channel."""
    into = stream.constants if into is None else into
    for index in inputs:
        if input_at(node, index) is None:
            continue
        array = constant(node.inputs[index])
        if array is None or array.size != stream.channels or array.dtype != np.float32:
            return False
        if array.shape[-1 - axes :] != (stream.channels, *[1] * axes) or abs(array).max() > MASK:
            return False
        into.append(Scaling(name_of(node), index, np.ones_like(array)))
    return True
