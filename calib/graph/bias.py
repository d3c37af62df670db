"""Joining a MatMul with its bias.

onnxscript's rule takes any addend for a bias: a skip connection, which would keep the layer in
float, the product itself, or a tensor larger than a Gemm can add.
"""

import onnx_ir as ir
from onnxscript.rewriter.pattern import RewriteRule

from calib.graph.editing import constant


def _is_bias(_: object, x: ir.Value, weights: ir.Value, bias: ir.Value) -> bool:
    addend = constant(bias)
    if addend is None or x.shape is None or weights.shape is None:
        return False
    if len(x.shape) != 2 or len(weights.shape) != 2:
        return False
    return addend.shape in ((), (1,), (weights.shape[1],), (1, weights.shape[1]))


MATMUL_AND_BIAS_TO_GEMM = RewriteRule(
    lambda op, x, weights, bias: op.Add(op.MatMul(x, weights), bias),
    lambda op, x, weights, bias: op.Gemm(x, weights, bias),
    _is_bias,
)
