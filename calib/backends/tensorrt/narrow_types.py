"""FP8 and INT4, which TensorRT reads from version 10 on, and only in a strongly typed network."""

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites import Builder, attribute, known, rewrites
from calib.backends.rewrites.values import operand
from calib.graph.editing import QDQ, made_by, operator

_FORMATS = {ir.DataType.FLOAT8E4M3FN: "fp8", ir.DataType.INT4: "w4"}


def narrow_format(model: ir.Model) -> str | None:
    """The name of such a format, if the graph has one."""
    values = (value for node in model.graph if operator(node) in QDQ for value in node.inputs)
    return next((_FORMATS[x.dtype] for x in values if x and x.dtype in _FORMATS), None)


@rewrites("Gemm", "MatMul")
def fill_the_last_block(node: ir.Node, build: Builder) -> None:
    """Pad the weights and the input with zeros, since the parser refuses a short last block."""
    restoring = made_by(node.inputs[1], "DequantizeLinear")
    if restoring is None or not (size := attribute(restoring, "block_size")):
        return
    levels, axis = known(restoring, 0), attribute(restoring, "axis")
    if missing := -levels.shape[axis] % size:
        whole = np.pad(levels, [(0, missing * (each == axis)) for each in range(2)])
        weights = build.DequantizeLinear(whole, restoring.inputs[1], **restoring.attributes)
        node.replace_input_with(0, build.Pad(operand(node), [0, missing], None, [-1]))
        node.replace_input_with(1, weights)
