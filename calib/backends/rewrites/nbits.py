"""4-bit weights for ONNX Runtime, whose kernel for them is the operator `MatMulNBits`."""

import numpy as np
import onnx_ir as ir

from calib.backends.rewrites.blocks import (
    Blocks,
    blocks_of,
    leave_rounding_to_the_kernel,
    with_bias,
)
from calib.backends.rewrites.builder import Builder
from calib.backends.rewrites.rules import apply_rules, rewrites
from calib.backends.rewrites.values import operand

_DOMAIN = "com.microsoft"
_ZERO = 8  # The kernel's integers are unsigned.
_FLOAT_INPUT, _INT8_INPUT = 1, 4  # Its accuracy levels.
_LEVEL, _PACKED = "calib.accuracy_level", "calib.packed"  # Keys of notes on nodes.


def use_nbits_kernels(model: ir.Model) -> None:
    """Rewrite 4-bit layers and tables in place. Tied weights are still stored once."""
    holders = [x for x in model.graph if x.op_type in ("Gather", "Gemm", "MatMul") and blocks_of(x)]
    for layer in (node for node in holders if node.op_type != "Gather"):
        layer.meta[_LEVEL] = _INT8_INPUT if leave_rounding_to_the_kernel(layer) else _FLOAT_INPUT
        model.opset_imports.setdefault(_DOMAIN, 1)
    if holders:
        apply_rules(model, (_multiply, _look_up), "ONNX Runtime")


@rewrites("Gemm", "MatMul")
def _multiply(node: ir.Node, build: Builder) -> ir.Value | None:
    if _LEVEL not in node.meta or (blocks := blocks_of(node)) is None:
        return None
    pairs, scales = _packed(blocks, build)
    product = build.MatMulNBits(
        operand(node),
        pairs,
        scales,
        K=blocks.width,
        N=blocks.outputs,
        bits=4,
        block_size=blocks.size,
        accuracy_level=node.meta[_LEVEL],
    )
    build.nodes[-1].domain = _DOMAIN
    product.type, product.shape = ir.TensorType(ir.DataType.FLOAT), node.outputs[0].shape
    return with_bias(build, node, product)


@rewrites("Gather")
def _look_up(node: ir.Node, build: Builder) -> ir.Value | None:
    """Gather rows of packed bytes, and unpack each byte through a table of all 256."""
    if (blocks := blocks_of(node)) is None:
        return None
    (pairs, scales), ids = _packed(blocks, build), operand(node, 1)
    high, low = np.divmod(np.arange(256), 16)
    levels = (np.stack([low, high], axis=1) - _ZERO).astype(np.float32)
    steps = build.Gather(levels, build.cast(build.Gather(pairs, ids), ir.DataType.INT32))
    weights = build.Mul(steps, build.Unsqueeze(build.Gather(scales, ids), [-2, -1]))
    shape = build.Concat(build.Shape(ids), [blocks.width + blocks.padding], axis=0)
    rows = build.Reshape(weights, shape, allowzero=1)
    return build.slice(rows, -1, 0, blocks.width) if blocks.padding else rows


def _packed(blocks: Blocks, build: Builder) -> tuple[ir.Value, ir.Value]:
    """The weights as bytes of [outputs, blocks, size / 2], low half first, and their scales.

    The scales stay float32: behind a Cast, with the optimiser off, the kernel would give zeros.
    """
    if _PACKED not in blocks.node.meta:
        integers = blocks.integers()
        integers += _ZERO
        pairs = integers[..., 1::2].view(np.uint8) << 4
        pairs |= integers[..., ::2].view(np.uint8)
        blocks.node.meta[_PACKED] = build.constant(pairs), build.constant(blocks.scales())
    return blocks.node.meta[_PACKED]
