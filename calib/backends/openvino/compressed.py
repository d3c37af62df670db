"""4-bit weights in the form that OpenVINO keeps compressed, and unpacks inside its kernels."""

import ml_dtypes
import onnx_ir as ir

from calib.backends.rewrites import Builder, apply_rules, rewrites
from calib.backends.rewrites.blocks import (
    Blocks,
    blocks_of,
    leave_rounding_to_the_kernel,
    with_bias,
)
from calib.backends.rewrites.tables import layer_weights
from calib.backends.rewrites.values import operand
from calib.formats.blocks import smallest_exact
from calib.graph.editing import made_by

_LARGEST_GROUP = 32  # Inputs per dynamic scale. It is OpenVINO's own default.
_STORED = "calib.compressed"  # Under this key, a DequantizeLinear notes its constants.


def compress_blocks(model: ir.Model) -> int | None:
    """Rewrite block weights in place. Returns the dynamic group size, or `None` without blocks.

    That is how many inputs OpenVINO quantizes with one scale. It does so for all layers with
    compressed weights or for none, so the size is 0 if any of them must keep a float input.
    """
    dense = [node for node in model.graph if node.op_type in ("Gemm", "MatMul")]
    tables = [node for node in model.graph if node.op_type == "Gather"]
    if not any(map(blocks_of, (*dense, *tables))):
        return None
    sizes = []
    for node in dense:
        if blocks := blocks_of(node):
            sizes.append(min(blocks.size, _LARGEST_GROUP) * leave_rounding_to_the_kernel(node))
        elif layer_weights(node) and not made_by(node.inputs[0], "DequantizeLinear"):
            sizes.append(0)
    apply_rules(model, (_multiply, _look_up), "OpenVINO")
    return min(sizes, default=0)


@rewrites("Gemm", "MatMul")
def _multiply(node: ir.Node, build: Builder) -> ir.Value | None:
    if (blocks := blocks_of(node)) is None:
        return None
    x = operand(node)
    if blocks.padding:
        x = build.Pad(x, [0, blocks.padding], None, [-1])
    columns = build.Transpose(_restored(blocks, build), perm=[1, 0])
    return with_bias(build, node, build.MatMul(x, columns))


@rewrites("Gather")
def _look_up(node: ir.Node, build: Builder) -> ir.Value | None:
    if (blocks := blocks_of(node)) is None:
        return None
    rows = build.Gather(_restored(blocks, build), operand(node, 1))
    return build.slice(rows, -1, 0, blocks.width) if blocks.padding else rows


def _restored(blocks: Blocks, build: Builder) -> ir.Value:
    """The dequantized weights, a row per output. Tied nodes share constants but not these nodes."""
    if _STORED not in blocks.node.meta:
        integers = build.constant(blocks.integers().astype(ml_dtypes.int4))
        scales = build.constant(smallest_exact(blocks.scales())[..., None])
        blocks.node.meta[_STORED] = integers, scales
    steps, scales = (
        build.unfolded(1, "Cast", each, to=int(ir.DataType.FLOAT)).outputs[0]
        for each in blocks.node.meta[_STORED]
    )
    return build.Reshape(build.Mul(steps, scales), [blocks.outputs, blocks.width + blocks.padding])
