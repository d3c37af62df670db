"""Convolutions, matrix products and attention."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from calib.graph.relax.operators.layouts import from_onnx, to_onnx
from calib.graph.relax.operators.shapes import repeat
from calib.graph.relax.writer import UntranslatableError, Writer, fixed


def _widened(write: Writer, *operands: ir.Value) -> list[ir.Value]:
    """The operands in the type of the result, which `out_dtype` may make wider."""
    if write.dtype in (ir.DataType.INT8, ir.DataType.UINT8):
        raise UntranslatableError("is already quantized; give the float model")
    return [write.cast(x, write.result_dtype) for x in operands]


def _convolution(write: Writer, x: ir.Value, kernel: ir.Value, **given: Any) -> ir.Value:
    is_transposed = "output_padding" in given
    x, kernel = _widened(write, x, kernel)
    kernel = to_onnx(write, kernel, given["kernel_layout"], "IO" if is_transposed else "OI")
    result = write.node(
        "ConvTranspose" if is_transposed else "Conv",
        to_onnx(write, x, given["data_layout"]),
        kernel,
        kernel_shape=list(kernel.shape or ())[2:] if kernel.const_value is not None else None,
        strides=given["strides"],
        pads=given["padding"],
        dilations=given["dilation"],
        group=given["groups"],
        output_padding=given.get("output_padding"),
    )
    return from_onnx(write, result, given["out_layout"])


def _attention(
    write: Writer,
    queries: ir.Value,
    keys: ir.Value,
    values: ir.Value,
    bias: ir.Value | None = None,
    *,
    scale: float | None,
    causal_mask: str | None,
    window_size: int | None,
) -> ir.Value:
    """Decompose attention, whose operands are [batch, tokens, heads, channels]."""
    if window_size is not None or causal_mask not in (None, "TopLeft", "BottomRight"):
        raise UntranslatableError("has a sliding window or a mask of an unknown kind")
    _, tokens, heads, width = write.sizes(queries)
    _, key_tokens, key_heads, _ = write.sizes(keys)
    if heads != key_heads:
        share = fixed(heads) // fixed(key_heads)
        keys, values = (repeat(write, x, repeats=share, axis=2) for x in (keys, values))
    by_head = [0, 2, 1, 3]
    scores = write.MatMul(write.transpose(queries, by_head), write.transpose(keys, [0, 2, 3, 1]))
    scores = write.Mul(scores, fixed(width) ** -0.5 if scale is None else scale)
    if bias is not None:
        scores = write.Add(scores, bias)
    if causal_mask:
        last_seen = write.Unsqueeze(write.positions(tokens), [1])
        if causal_mask == "BottomRight":
            last_seen = write.Add(last_seen, write.Abs(write.Sub([key_tokens], [tokens])))
        is_seen = write.LessOrEqual(write.positions(key_tokens), last_seen)
        scores = write.Add(scores, write.Where(is_seen, 0, -np.inf))
    mixed = write.MatMul(write.Softmax(scores, axis=-1), write.transpose(values, by_head))
    return write.transpose(mixed, by_head)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{f"nn.conv{n}d{kind}": _convolution for n in (1, 2, 3) for kind in ("", "_transpose")},
    "matmul": lambda write, a, b, **_: write.MatMul(*_widened(write, a, b)),
    "outer": lambda write, a, b: write.Mul(write.Unsqueeze(a, [1]), b),
    "einsum": lambda write, operands, subscripts: write.Einsum(*operands, equation=subscripts),
    "nn.attention": _attention,
    "nn.attention_bias": _attention,
}
