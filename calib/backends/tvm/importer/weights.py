"""Quantized constants in plain Relax, written so that the passes can find their integers."""

import numpy as np
import onnx_ir as ir
from tvm import relax

from calib.backends.rewrites.values import operand
from calib.backends.tvm.expressions import constant
from calib.graph.editing import made_by


def is_in_blocks(node: ir.Node) -> bool:
    """Whether a DequantizeLinear has a scale for each block of weights."""
    return bool(node.attributes.get_int("block_size"))


def is_table(value: ir.Value) -> bool:
    """Whether it is dequantized from what the kernel for tables can read."""
    node = made_by(value, "DequantizeLinear")
    return node is not None and operand(node).dtype == (
        ir.DataType.INT4 if is_in_blocks(node) else ir.DataType.INT8
    )


def restore_blocks(
    builder: relax.BlockBuilder, node: ir.Node, arrays: list[np.ndarray]
) -> relax.Expr:
    """Dequantize block weights as `levels * take(scales)`, since `R.dequantize` has no blocks."""
    levels, scales, *zero_points = arrays
    axis, size = (
        node.attributes.get_int("axis", 1) % levels.ndim,
        node.attributes.get_int("block_size", 1),
    )
    blocks = np.arange(levels.shape[axis]) // size
    levels = levels.astype(
        np.int8 if levels.dtype.name in ("int4", "uint4", "int8") else np.float32
    )
    if zero_points and zero_points[0].astype(np.float32).any():
        levels = levels.astype(np.float32) - zero_points[0].astype(np.float32).take(blocks, axis)
    spread = relax.op.take(constant(scales), constant(blocks), axis, mode="clip")
    return builder.emit(
        relax.op.multiply(relax.op.astype(constant(levels), scales.dtype.name), spread)
    )
