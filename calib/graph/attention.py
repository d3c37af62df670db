"""Recognising attention: MatMul, a scale and a mask if any, Softmax, and MatMul again."""

from dataclasses import dataclass

import onnx_ir as ir

from calib.graph.editing import constant, operator, sole_reader

MASKING = ("Add", "Where")


@dataclass(frozen=True)
class Attention:
    scores: ir.Node  # Queries times keys.
    scaling: ir.Node | None  # Multiplies the scores by `factor`.
    factor: float
    mixing: ir.Node  # The Softmax's output times the values.


def as_attention(scores: ir.Node) -> Attention | None:
    """The attention that starts at this node, if one does."""
    if not _multiplies_activations(scores):
        return None
    node = sole_reader(scores.outputs[0])
    factor = _factor(node) if node else None
    scaling = node if factor else None
    if scaling:
        node = sole_reader(scaling.outputs[0])
    while node and operator(node) in MASKING:
        node = sole_reader(node.outputs[0])
    if node is None or operator(node) != "Softmax":
        return None
    # Exporters guard rows that are wholly masked with IsNaN and Where.
    weights = node.outputs[0]
    guards = [each.outputs[0] for each in weights.consumers() if operator(each) == "Where"]
    for value in (weights, *guards):
        for mixing in value.consumers():
            if _multiplies_activations(mixing):
                return Attention(scores, scaling, factor or 1.0, mixing)
    return None


def _multiplies_activations(node: ir.Node) -> bool:
    return operator(node) == "MatMul" and all(constant(value) is None for value in node.inputs)


def _factor(node: ir.Node) -> float | None:
    """The positive number that the node multiplies by."""
    first, second = ([*map(constant, node.inputs), None])[:2]
    number = second if operator(node) == "Div" or first is None else first
    if operator(node) not in ("Mul", "Div") or number is None or number.ndim or not number > 0:
        return None
    return 1 / float(number) if operator(node) == "Div" else float(number)
