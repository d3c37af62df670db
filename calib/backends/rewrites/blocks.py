"""Reading 4-bit weights out of a Q/DQ graph, for runtimes that have their own form for them."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.tables import stored_weights
from calib.backends.rewrites.values import attribute, known, length, operand
from calib.graph.editing import made_by, sole_reader


class Blocks(NamedTuple):
    """The DequantizeLinear of a matrix in blocks. Tied nodes have the same one."""

    node: ir.Node
    axis: int
    size: int

    @property
    def width(self) -> int:
        """How many weights each output has, or each row of a table."""
        return length(operand(self.node), self.axis)

    @property
    def outputs(self) -> int:
        return length(operand(self.node), 1 - self.axis)

    @property
    def padding(self) -> int:
        """How many weights the last block is short of a whole one."""
        return -self.width % self.size

    def integers(self) -> np.ndarray:
        """The weights as int8 of [outputs, blocks, size], with zeros after a short last block."""
        padded = np.zeros((self.outputs, self.width + self.padding), np.int8)
        padded[:, : self.width] = self._by_output(known(self.node, 0))
        return padded.reshape(self.outputs, -1, self.size)

    def scales(self) -> np.ndarray:
        """The scales as [outputs, blocks]."""
        return np.ascontiguousarray(self._by_output(known(self.node, 1)))

    def _by_output(self, matrix: np.ndarray) -> np.ndarray:
        return matrix if self.axis else matrix.T


def blocks_of(node: ir.Node) -> Blocks | None:
    """The weights of a dense layer or of a table, if they are in blocks as calib writes them."""
    value = node.inputs[0 if node.op_type == "Gather" else 1]
    if node.op_type == "Gather":
        summed, is_plain = 1, attribute(node, "axis", 0) in (0, -2)
    else:
        summed = attribute(node, "transB", 0)
        is_plain = not attribute(node, "transA") and attribute(node, "alpha", 1) == 1
    if transposing := made_by(value, "Transpose"):
        value, summed = transposing.inputs[0], 1 - summed
    source = stored_weights(value)
    if source is None or not is_plain or len(source.inputs) > 2:
        return None
    integers, size = operand(source), attribute(source, "block_size")
    is_matrix = integers.dtype == ir.DataType.INT4 and len(integers.shape or ()) == 2
    fits = is_matrix and size and attribute(source, "axis", 1) == summed
    return Blocks(source, summed, size) if fits else None


def leave_rounding_to_the_kernel(layer: ir.Node) -> bool:
    """Bypass the dynamic quantization of a layer's input, and return whether it had any."""
    restoring = made_by(layer.inputs[0], "DequantizeLinear")
    rounding = restoring and made_by(restoring.inputs[0], "QuantizeLinear")
    dividing = rounding and made_by(rounding.inputs[0], "Div")
    product, reader = layer.outputs[0], sole_reader(layer.outputs[0])
    if not dividing or not reader or reader.op_type != "Mul" or not reader.graph:
        return False
    if tuple(reader.inputs) != (product, dividing.inputs[1]):
        return False
    layer.replace_input_with(0, dividing.inputs[0])
    reader.outputs[0].replace_all_uses_with(product, replace_graph_outputs=True)
    reader.graph.remove(reader, safe=True)
    product.name = reader.outputs[0].name
    return True


def with_bias(build: Builder, layer: ir.Node, product: ir.Value) -> ir.Value:
    """The product plus the Gemm's bias, if it has one."""
    if len(layer.inputs) < 3 or (bias := layer.inputs[2]) is None:
        return product
    beta = attribute(layer, "beta", 1)
    return build.Add(product, bias if beta == 1 else build.Mul(bias, beta))
