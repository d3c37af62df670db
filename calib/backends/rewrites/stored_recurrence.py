"""Reading back how the Q/DQ graph stores a recurrent layer."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.values import known, operand
from calib.graph.editing import made_by
from calib.graph.recurrent import WEIGHTS, directions


class Matrices(NamedTuple):
    """Symmetric int8 weights of [direction, output, input], with a scale for each output."""

    levels: np.ndarray
    scales: np.ndarray

    def restored(self, build: Builder) -> ir.Value:
        """As one matrix of [input, output], with the directions side by side."""
        levels, scales = self.levels.reshape(self.scales.size, -1), self.scales.ravel()
        zero_points = np.zeros(scales.shape, np.int8)
        return build.DequantizeLinear(np.ascontiguousarray(levels.T), scales, zero_points, axis=1)

    def part(self, direction: int, outputs: slice = slice(None)) -> "Matrices":
        return Matrices(*(each[direction, None, outputs] for each in self))


def has_integer_weights(node: ir.Node) -> bool:
    reshaping = made_by(node.inputs[WEIGHTS], "Reshape")
    return bool(reshaping and made_by(reshaping.inputs[0], "DequantizeLinear"))


def integer_weights(node: ir.Node, position: int) -> Matrices:
    """The input weights or the recurrent ones, of a node that has them in integers."""
    reshaping = made_by(node.inputs[position], "Reshape")
    restoring = made_by(operand(reshaping), "DequantizeLinear") if reshaping else None
    assert restoring is not None
    scales = known(restoring, 1).reshape(len(directions(node)), -1)
    return Matrices(known(restoring, 0).reshape(*scales.shape, -1), scales)


def input_product(node: ir.Node, build: Builder, weights: Matrices) -> ir.Value:
    """The quantized input times the weights, written as a dense layer, any token scale last."""
    if (scaling := made_by(node.inputs[0], "Mul")) is None:
        return build.MatMul(operand(node), weights.restored(build))
    return build.Mul(build.MatMul(operand(scaling), weights.restored(build)), operand(scaling, 1))


def unrounded_input(node: ir.Node) -> ir.Value | None:
    """The float input behind the dynamic quantization, if the node has that."""
    value = operand(node)
    for operator in ("Mul", "DequantizeLinear", "QuantizeLinear", "Div"):
        if (maker := made_by(value, operator)) is None:
            return None
        value = operand(maker)
    return value
