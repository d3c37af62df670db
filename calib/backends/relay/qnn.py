"""Turning a module with Q/DQ pairs into one with QNN's integer operators.

Each rule moves a `qnn.dequantize` past the operator that reads it, which then works on integers.
What is left between two layers (scale, bias, skip connection, clamp, rounding) is elementwise,
and Relay fuses it into the first one's kernel.

`FakeQuantizationToInteger` is not used: it leaves a last layer float, takes any two tiny scales
for equal, and rounds the input of a global pooling onto the narrower grid of its output.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import tvm
from tvm import relay

from calib.backends.relay.expressions import attributes, op_name, rewrite, shape_of, value_of

# Operators that commute with dequantizing.
_MOVES = {"expand_dims", "nn.batch_flatten", "reshape", "squeeze", "transpose"}
_MOVES |= {"nn.max_pool1d", "nn.max_pool2d", "nn.max_pool3d"}
AVERAGES = {f"nn.{kind}_pool{rank}d" for kind in ("avg", "adaptive_avg") for rank in (1, 2, 3)}
_LARGEST_SUM = 2**31 - 1


@dataclass(frozen=True)
class _Quantized:
    """The operands of a `qnn.dequantize`."""

    integers: relay.Expr
    scale: np.ndarray
    zero_point: int
    axis: int = -1

    def real(self) -> relay.Expr:
        scale, zero_point = relay.const(self.scale, "float32"), relay.const(self.zero_point)
        return relay.qnn.op.dequantize(self.integers, scale, zero_point, axis=self.axis)

    def centred(self) -> relay.Expr:
        return relay.cast(self.integers, "int32") - relay.const(self.zero_point)


def to_integer(mod: tvm.IRModule) -> tvm.IRModule:
    """The same computation, with every operator that reads dequantized tensors on integers."""
    return rewrite(mod, _rule)


def _rule(call: relay.Call, typed: relay.Call) -> relay.Expr | None:
    op = op_name(call)
    if op == "qnn.quantize":
        return _quantize(call)
    data = _quantized(call.args[0]) if call.args else None
    if data is None:
        return None
    if data.scale.ndim:
        return _transposed_weights(call, data) if op == "transpose" else None
    if not _was_rounded(typed.args[0]):
        return None
    if op in ("nn.conv1d", "nn.conv2d", "nn.dense"):
        return _layer(call, typed, data)
    if op in _MOVES:
        return replace(data, integers=relay.Call(call.op, [data.integers], call.attrs)).real()
    if op == "nn.pad" and value_of(call.args[1]) == 0:
        zero = relay.const(data.zero_point)
        return replace(data, integers=relay.Call(call.op, [data.integers, zero], call.attrs)).real()
    if op in ("mean", "nn.global_avg_pool2d"):
        return _mean(call, typed, data)
    return _average_pool(call, typed, data) if op in AVERAGES else None


def _quantized(expr: relay.Expr) -> _Quantized | None:
    if op_name(expr) != "qnn.dequantize":
        return None
    scale, zero_points = value_of(expr.args[1]), value_of(expr.args[2])
    if scale is None or zero_points is None or np.unique(zero_points).size != 1:
        return None
    return _Quantized(expr.args[0], scale, int(zero_points.flat[0]), int(expr.attrs.axis))


def _quantize(call: relay.Call) -> relay.Expr | None:
    source, scale, zero_point = call.args
    if op_name(source) == "concatenate" and isinstance(source.args[0], relay.Tuple):
        if value_of(scale) is None or scale.data.shape:
            return None
        parts = [relay.Call(call.op, [x, scale, zero_point], call.attrs) for x in source.args[0]]
        return relay.Call(source.op, [relay.Tuple(parts)], source.attrs)
    return None


def _transposed_weights(call: relay.Call, weights: _Quantized) -> relay.Expr | None:
    array = value_of(weights.integers)
    if array is None or call.attrs.axes is None:
        return None
    axes = [int(axis) % array.ndim for axis in call.attrs.axes]
    integers = relay.const(np.ascontiguousarray(array.transpose(axes)))
    return replace(weights, integers=integers, axis=axes.index(weights.axis % array.ndim)).real()


def _layer(call: relay.Call, typed: relay.Call, data: _Quantized) -> relay.Expr | None:
    weights = _quantized(call.args[1])
    if weights is None or (weights.scale.ndim and weights.axis != 0):
        return None
    channels, _, *window = shape_of(typed.args[1])
    grids = (
        relay.const(data.zero_point),
        relay.const(weights.zero_point),
        relay.const(data.scale, "float32"),
        relay.const(weights.scale, "float32"),
    )
    if not window:
        sums = relay.qnn.op.dense(data.integers, weights.integers, *grids, channels)
    else:
        options = attributes(call) | {"channels": channels, "kernel_size": window}
        sums = _convolution(data.integers, weights.integers, grids, options)
    return _Quantized(sums, data.scale * weights.scale, 0, axis=1).real()


def _convolution(
    data: relay.Expr, weights: relay.Expr, grids: tuple[relay.Expr, ...], options: dict
) -> relay.Expr:
    if len(options["kernel_size"]) == 2:
        return relay.qnn.op.conv2d(data, weights, *grids, **options | {"out_dtype": "int32"})
    # QNN has no 1-D convolution, so this one works on an image of one row.
    flat = {name: (1, *options[name]) for name in ("kernel_size", "strides", "dilation")}
    padding = list(options["padding"])
    flat["padding"] = (0, padding[0], 0, padding[-1])
    rows = map(_as_one_row, (data, weights))
    sums = relay.qnn.op.conv2d(
        *rows, *grids, channels=options["channels"], groups=options["groups"], **flat
    )
    return relay.squeeze(sums, [2])


def _as_one_row(operand: relay.Expr) -> relay.Expr:
    """Add an axis of height 1. A constant stays constant, which the 8-bit kernel needs."""
    array = value_of(operand)
    return relay.expand_dims(operand, 2) if array is None else relay.const(array[:, :, None])


def _mean(call: relay.Call, typed: relay.Call, data: _Quantized) -> relay.Expr | None:
    """A mean as an exact integer sum, with the division folded into its scale."""
    count = math.prod(shape_of(typed.args[0])) // math.prod(shape_of(typed))
    if count * 255 > _LARGEST_SUM:
        return None
    if op_name(call) == "mean":
        total = relay.Call(relay.op.get("sum"), [data.centred()], call.attrs)
    else:
        total = relay.sum(data.centred(), axis=[2, 3], keepdims=True)
    return _Quantized(total, data.scale / count, 0).real()


def _average_pool(call: relay.Call, typed: relay.Call, data: _Quantized) -> relay.Expr | None:
    """An integer average pooling, with values scaled up first so that truncation loses little."""
    window = getattr(call.attrs, "pool_size", shape_of(typed.args[0])[2:])
    gain = _LARGEST_SUM // (255 * math.prod(map(int, window)))
    if gain < 16:
        return None
    means = relay.Call(call.op, [data.centred() * relay.const(gain)], call.attrs)
    return _Quantized(means, data.scale / gain, 0).real()


def _was_rounded(typed: relay.Expr) -> bool:
    """Whether the tensor has 8 bits, unlike the sums that an earlier rule dequantized."""
    while op_name(typed) in (*_MOVES, "nn.pad"):
        typed = typed.args[0]
    return op_name(typed) == "qnn.dequantize" and "int8" in typed.args[0].checked_type.dtype
