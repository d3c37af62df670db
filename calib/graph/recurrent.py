"""LSTM, GRU and RNN nodes, as layers with two matrices of weights."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calib.graph.editing import constant, input_at, operator
from calib.graph.rules import Layer, as_layer

# The positions of their inputs after the first.
WEIGHTS, RECURRENCE, BIAS, LENGTHS, HIDDEN, CELL, PEEPHOLES = range(1, 8)
USUAL_ACTIVATIONS = {
    "GRU": ("Sigmoid", "Tanh"),
    "LSTM": ("Sigmoid", "Tanh", "Tanh"),
    "RNN": ("Tanh",),
}
RECURRENT = tuple(USUAL_ACTIVATIONS)


@dataclass(frozen=True)
class Recurrence(Layer):
    """Both matrices have a row for each unit of each gate of each direction.

    `weights` multiply the input, and `recurrent_weights` the hidden state.
    """

    recurrent_weights: np.ndarray

    @property
    def output(self) -> ir.Value:
        """The first output that is used: the whole sequence, or else a final state."""
        read = (x for x in self.node.outputs if x.uses() or x.is_graph_output())
        return next(read, self.node.outputs[0])

    @property
    def width(self) -> int:
        """The size of the hidden state."""
        return int(self.recurrent_weights.shape[1])

    @property
    def flaw(self) -> str | None:
        """Why no integer kernel can take the layer, if that is so."""
        if self.weights.dtype != np.float32:
            return f"it computes in {self.weights.dtype}"
        if not (np.isfinite(self.weights).all() and np.isfinite(self.recurrent_weights).all()):
            return "its weights are not finite"
        return unusual_part(self.node)


def as_recurrence(node: ir.Node) -> Recurrence | None:
    """The node as a layer, if it is recurrent and its weights are constant."""
    if operator(node) not in RECURRENT:
        return None
    x, weights, recurrent = node.inputs[0], *map(constant, node.inputs[WEIGHTS:BIAS])
    if x is None or weights is None or recurrent is None or not weights.size:
        return None
    weights, recurrent = (each.reshape(-1, each.shape[-1]) for each in (weights, recurrent))
    return Recurrence(node, x, ir.tensor(weights), 0, None, recurrent)


def as_any_layer(node: ir.Node) -> Layer | None:
    """The node as a layer of a plan. Refinement knows only those that `as_layer` gives."""
    return as_layer(node) or as_recurrence(node)


def directions(node: ir.Node) -> list[bool]:
    """For each pass over the sequence, whether it goes backwards."""
    direction = node.attributes.get_string("direction", "forward")
    return [False, True] if direction == "bidirectional" else [direction == "reverse"]


def unusual_part(node: ir.Node) -> str | None:
    """How the node differs from the standard cell, if it does."""
    usual = [name.lower() for name in USUAL_ACTIVATIONS[node.op_type]] * len(directions(node))
    given = node.attributes.get_strings("activations", usual)
    if [name.lower() for name in given][: len(usual)] != usual:
        return f"it has the activations {', '.join(given)}"
    if input_at(node, PEEPHOLES) is not None:
        return "it has peepholes"
    if node.attributes.get_int("input_forget", 0):
        return "it couples its input and forget gates"
    if "clip" in node.attributes:
        return "it clips its gates"
    if (bias := input_at(node, BIAS)) is not None and constant(bias) is None:
        return "its bias is not constant"
    return None
