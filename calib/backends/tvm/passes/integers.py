"""Rules that keep activations in uint8 until something computes with them."""

import numpy as np
from tvm import relax

from calib.backends.tvm.expressions import constant, dtype_of, operator_of, with_arguments
from calib.backends.tvm.passes.folding import RESHAPES
from calib.backends.tvm.passes.rules import Block, Rule

# These pick elements without changing them, so they can run on the integers.
_SELECTIONS = (
    *RESHAPES,
    *("max", "permute_dims", "strided_slice", "take"),
    *("nn.max_pool1d", "nn.max_pool2d", "nn.max_pool3d"),
)


def _select_before_dequantizing(block: Block, call: relax.Call) -> relax.Expr | None:
    restoring = block.call(call.args[0], "dequantize")
    if restoring is None or block.encoding(restoring) is None:
        return None
    # `dequantize` wants an axis, which a scalar lacks, and no integer stands for NaN.
    if call.ty.ndim < 1 or (operator_of(call) == "take" and call.attrs.mode == "nan"):
        return None
    integers = block.emit(with_arguments(call, [restoring.args[0], *call.args[1:]]))
    parameters = (constant(np.reshape(block.array(x), ())) for x in restoring.args[1:])
    return relax.op.dequantize(integers, *parameters)


def _quantize_unsigned(block: Block, call: relax.Call) -> relax.Expr | None:
    """Quantize to uint8, which kernels take, and drop requantization to the same encoding."""
    encoding, x = block.encoding(call), call.args[0]
    if encoding is None or block.is_constant(x):
        return None
    integers, earlier = block.unrounded(x, encoding.format.dtype)
    if earlier == encoding:
        return integers
    if encoding.format.dtype != "int8":
        return None
    zero_point = relax.const(encoding.unsigned().zero_point, "uint8")
    unsigned = relax.op.quantize(x, call.args[1], zero_point, call.attrs.axis, "uint8")
    return relax.op.astype(_flip_sign_bit(block, block.emit(unsigned)), "int8")


def _dequantize_unsigned(block: Block, call: relax.Call) -> relax.Expr | None:
    encoding, x = block.encoding(call), call.args[0]
    if encoding is None or encoding.format.dtype != "int8" or block.is_constant(x):
        return None
    cast = block.call(x, "astype")
    is_from_bytes = cast is not None and dtype_of(cast.args[0]) == "uint8"
    bits = cast.args[0] if cast is not None and is_from_bytes else relax.op.astype(x, "uint8")
    zero_point = relax.const(encoding.unsigned().zero_point, "uint8")
    unsigned = _flip_sign_bit(block, bits)
    return relax.op.dequantize(unsigned, call.args[1], zero_point, call.attrs.axis)


def _flip_sign_bit(block: Block, bits: relax.Expr) -> relax.Expr:
    flip = block.call(bits, "bitwise_xor")
    if flip is not None and flip.args[1].ty.ndim == 0 and block.number(flip.args[1]) == 128:
        return flip.args[0]
    return block.emit(relax.op.bitwise_xor(bits, relax.const(128, "uint8")))


RULES: dict[str, Rule] = {
    **dict.fromkeys(_SELECTIONS, _select_before_dequantizing),
    "dequantize": _dequantize_unsigned,
    "quantize": _quantize_unsigned,
}
