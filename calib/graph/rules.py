"""What calib knows about operators: the one table, and the questions asked of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from calib.graph.editing import bodies, constant, input_at, operator, sole_reader


class Role(Enum):
    LAYER = auto()  # Multiplies input 0 by the weights in input 1.
    CLAMP = auto()  # Bounds its input, so it folds into the operator before it.
    MOVE = auto()  # Only rearranges values, so input and output share a scale.
    SELECT = auto()  # Picks among values in a way that commutes with rounding: a shared scale too.
    COMBINE = auto()  # Computes new values, which need a scale of their own.


@dataclass(frozen=True)
class Rule:
    role: Role
    channel_axis: Callable[[ir.Node], int] = lambda node: 0  # Of the weights' output channels.


RULES = {
    "Conv": Rule(Role.LAYER),
    "ConvTranspose": Rule(Role.LAYER, lambda node: 1),
    "Gemm": Rule(Role.LAYER, lambda node: 0 if node.attributes.get_int("transB", 0) else 1),
    "MatMul": Rule(Role.LAYER, lambda node: 1),
    "Clip": Rule(Role.CLAMP),
    "Relu": Rule(Role.CLAMP),
    "Flatten": Rule(Role.MOVE),
    "Reshape": Rule(Role.MOVE),
    "Squeeze": Rule(Role.MOVE),
    "Transpose": Rule(Role.MOVE),
    "Unsqueeze": Rule(Role.MOVE),
    "MaxPool": Rule(Role.SELECT),
    "Add": Rule(Role.COMBINE),
    "AveragePool": Rule(Role.COMBINE),
    "Concat": Rule(Role.COMBINE),
    "GlobalAveragePool": Rule(Role.COMBINE),
    "ReduceMean": Rule(Role.COMBINE),
}
_RANDOM = ("Bernoulli", "Multinomial", "Random")
_SHAPE_READERS = ("Shape", "Size")


def role(node: ir.Node) -> Role | None:
    rule = RULES.get(operator(node))
    return rule.role if rule else None


@dataclass(frozen=True)
class Layer:
    """A node with constant weights."""

    node: ir.Node
    input: ir.Value
    weights: np.ndarray
    channel_axis: int
    bias: ir.Value | None

    @property
    def channels(self) -> int:
        return int(self.weights.shape[self.channel_axis])

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def bias_add(self) -> ir.Node | None:
        """A MatMul has no bias of its own; kernels take the vector that is added next."""
        reader = sole_reader(self.output)
        if self.node.op_type != "MatMul" or reader is None or operator(reader) != "Add":
            return None
        shapes = [array.shape for array in map(constant, reader.inputs) if array is not None]
        return reader if shapes == [(self.channels,)] else None

    def multiply_adds(self, size_of: Callable[[ir.Value], float]) -> float:
        """The work of one run, given the number of values in a tensor."""
        # Each value on the side of the weights' axis 0 meets one slice of them.
        if self.node.op_type == "ConvTranspose":
            return size_of(self.input) * self.weights[0].size
        return size_of(self.output) * self.weights.size / self.channels


def as_layer(node: ir.Node) -> Layer | None:
    """The node as a layer, if it multiplies an activation by constant weights."""
    if role(node) is not Role.LAYER:
        return None
    data, weights = node.inputs[0], constant(node.inputs[1])
    if data is None or weights is None or weights.ndim < 2 or not weights.size:
        return None
    if node.op_type == "MatMul" and weights.ndim != 2:
        return None
    return Layer(node, data, weights, RULES[node.op_type].channel_axis(node), input_at(node, 2))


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
    return operator(node).startswith(_RANDOM)


def varying_values(graph: ir.Graph) -> set[ir.Value]:
    """The tensors that depend on the values of the inputs, and not just on their shapes."""
    varying = set(graph.inputs)
    for node in graph.all_nodes():
        reads_values = operator(node) not in _SHAPE_READERS and not varying.isdisjoint(node.inputs)
        if reads_values or is_random(node) or bodies(node):
            varying.update(node.outputs, *(body.inputs for body in bodies(node)))
    return varying
