"""The questions that are asked of a graph's nodes, answered from the table of operators."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calib.formats import Encoding, Format
from calib.graph.deconvolution import by_output
from calib.graph.editing import bodies, constant, input_at, operator, sole_reader
from calib.graph.operators import Role, Trait, has, role, rule_of


@dataclass(frozen=True)
class Layer:
    """A node with constant weights."""

    node: ir.Node
    input: ir.Value
    tensor: ir.TensorProtocol  # The weights. Those of a grouped ConvTranspose are `by_output`.
    channel_axis: int
    bias: ir.Value | None

    @property
    def weights(self) -> np.ndarray:
        """The weights as an array. It may be computed on each use, so that layers hold no copy."""
        return self.tensor.numpy()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weights."""
        return tuple(self.tensor.shape.numpy())

    @property
    def channels(self) -> int:
        return int(self.shape[self.channel_axis])

    @property
    def spatial_axes(self) -> int:
        """How many axes follow the channels, in its input and output."""
        return len(self.shape) - 2

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def is_depthwise(self) -> bool:
        """Whether each output channel reads exactly one input channel, which no other reads."""
        return self.groups == self.channels > 1 and self.shape[1 - self.channel_axis] == 1

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def bias_add(self) -> ir.Node | None:
        """The Add of a constant vector after a MatMul, which kernels treat as its bias."""
        reader = sole_reader(self.output)
        if self.node.op_type != "MatMul" or reader is None or operator(reader) != "Add":
            return None
        shapes = [array.shape for array in map(constant, reader.inputs) if array is not None]
        return reader if shapes == [(self.channels,)] else None

    def encoding(self, format: Format) -> Encoding:
        """The encoding of the weights in this format."""
        return Encoding.of_weights(format, self.weights, self.channel_axis)


def as_layer(node: ir.Node) -> Layer | None:
    """The node as a layer, if it multiplies an activation by constant weights."""
    if role(node) is not Role.LAYER:
        return None
    data, weights = node.inputs[0], node.inputs[1].const_value if node.inputs[1] else None
    if data is None or weights is None or len(weights.shape) < 2 or not weights.size:
        return None
    if node.op_type == "MatMul" and len(weights.shape) != 2:
        return None
    if node.op_type == "ConvTranspose":
        weights = _with_all_outputs(weights, node.attributes.get_int("group", 1))
    return Layer(node, data, weights, rule_of(node).channel_axis(node), input_at(node, 2))


def _with_all_outputs(weights: ir.TensorProtocol, groups: int) -> ir.TensorProtocol:
    inputs, outputs, *window = weights.shape.numpy()
    if groups <= 1 or inputs % groups:
        return weights
    shape = ir.Shape([inputs // groups, groups * outputs, *window])
    return ir.LazyTensor(
        lambda: ir.tensor(by_output(weights.numpy(), groups)), weights.dtype, shape
    )


def clamp_bounds(node: ir.Node) -> tuple[float, float] | None:
    """The bounds of a Relu, or of a Clip whose bounds are constant."""
    if role(node) is not Role.CLAMP:
        return None
    if node.op_type == "Relu":
        return 0.0, math.inf
    bounds = []
    for index, unbounded in ((1, -math.inf), (2, math.inf)):
        value = input_at(node, index)
        array = np.array(unbounded) if value is None else constant(value)
        if array is None:
            return None
        bounds.append(float(array.item()))
    return bounds[0], bounds[1]


def arrives_in_float(value: ir.Value) -> bool:
    """Whether the tensor, reshaping aside, is an input or the result of a float-only node."""
    node = value.producer()
    while node is not None and role(node) is Role.MOVE and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return node is None or role(node) is None or (role(node) is Role.LAYER and not as_layer(node))


def is_random(node: ir.Node) -> bool:
    """Whether two runs of the node may differ."""
    if operator(node) == "Dropout" and (training := input_at(node, 2)):
        mode = ir.convenience.get_const_tensor(training)
        return mode is not None and bool(mode.numpy().any())
    return has(node, Trait.RANDOM)


def varying_values(graph: ir.Graph) -> set[ir.Value]:
    """The tensors that depend on the values of the inputs, and not just on their shapes."""
    varying = set(graph.inputs)
    for node in graph.all_nodes():
        reads_values = not has(node, Trait.READS_SHAPE) and not varying.isdisjoint(node.inputs)
        if reads_values or is_random(node) or bodies(node):
            varying.update(node.outputs, *(body.inputs for body in bodies(node)))
    return varying
