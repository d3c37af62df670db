"""Lowering QNN's operators ourselves, where Relay's own way is inexact or slow."""

from collections.abc import Callable

import numpy as np
import tvm
from tvm import relay

from calib.backends.relay.expressions import attributes, op_name, rewrite, shape_of, value_of
from calib.backends.relay.library import has_vnni, is_x86

# Adding it to a small float32 leaves the nearest integer in the low bits.
_ROUNDER = 1.5 * 2**23


def lower(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """The same computation, in the form that Relay's stock schedules run fastest and exactly."""
    x86, vnni = is_x86(target), has_vnni(target)

    def rule(call: relay.Call, typed: relay.Call) -> relay.Expr | None:
        if op_name(call) == "qnn.quantize":
            return _round_to_even(call)
        return _x86_layer(_as_qnn(call, typed), vnni) if x86 else None

    return rewrite(mod, rule)


def without_overflow(call: relay.Call, typed: relay.Call) -> relay.Expr | None:
    """A rule for 8-bit layers that someone else will build for x86 without VNNI."""
    if op_name(call) not in ("nn.conv2d", "nn.dense", "nn.batch_matmul"):
        return None
    if not all("int8" in each.checked_type.dtype for each in typed.args):
        return None
    weights = value_of(call.args[1])
    layouts = [getattr(call.attrs, name, None) for name in ("data_layout", "kernel_layout")]
    if layouts == ["NCHW", "OIHW"] and call.attrs.groups == 1 and weights is not None:
        data, halves = _in_halves(call.args[0], weights)
        operands = [data, relay.const(halves)]
    else:
        operands = [relay.cast(each, "int16") for each in call.args]
    return relay.Call(call.op, operands, call.attrs, span=call.span)


def _as_qnn(call: relay.Call, typed: relay.Call) -> relay.Call:
    """Rewrite an int8 convolution of `relay.quantize` as QNN's, which ends in the same kernel."""
    if op_name(call) != "nn.conv2d" or call.attrs.kernel_layout != "OIHW":
        return call
    if [each.checked_type.dtype for each in (*typed.args, typed)] != ["int8", "int8", "int32"]:
        return call
    channels, _, *window = shape_of(typed.args[1])
    options = attributes(call) | {"channels": channels, "kernel_size": window}
    zero, one = relay.const(0), relay.const(1.0)
    return relay.qnn.op.conv2d(*call.args, zero, zero, one, one, **options)


def _x86_layer(call: relay.Call, vnni: bool) -> relay.Expr | None:
    op = op_name(call)
    if op not in ("qnn.conv2d", "qnn.dense") or not all(map(_is_one_value, call.args[2:4])):
        return None
    if op == "qnn.dense":
        return None if vnni else _in_16_bits(call, relay.nn.dense)
    is_plain = call.attrs.groups == 1 and all(step == 1 for step in call.attrs.dilation)
    # No other layer has an 8-bit kernel.
    if is_plain and call.attrs.kernel_layout == "OIHW" and _has_symmetric_weights(call):
        return _in_8_bits(call, vnni)
    return _in_16_bits(call, relay.nn.conv2d)


def _is_one_value(zero_point: relay.Expr) -> bool:
    values = value_of(zero_point)
    return values is not None and np.unique(values).size == 1


def _zero_points(call: relay.Call) -> list[int]:
    """The zero-points of a layer's data and of its weights."""
    return [int(each.data.numpy().flat[0]) for each in call.args[2:4]]


def _has_symmetric_weights(call: relay.Call) -> bool:
    weights = value_of(call.args[1])
    return weights is not None and weights.dtype == np.int8 and _zero_points(call)[1] == 0


def _round_to_even(call: relay.Call) -> relay.Expr | None:
    """Quantize with ties to even. Relay rounds them away from zero, and slowly."""
    scale, zero_point = map(value_of, call.args[1:])
    dtype = str(call.attrs.out_dtype)
    if scale is None or zero_point is None or scale.ndim or zero_point.ndim or "int8" not in dtype:
        return None
    limits, zero = np.iinfo(dtype), int(zero_point)
    steps = call.args[0] * relay.const(1 / scale, "float32")
    steps = relay.clip(steps, limits.min - zero, limits.max - zero)
    bits = relay.reinterpret(steps + relay.const(_ROUNDER), "int32")
    return relay.cast(bits + relay.const(zero), dtype)


def _in_16_bits(call: relay.Call, layer: Callable[..., relay.Expr]) -> relay.Expr:
    data, weights = (
        relay.cast(operand, "int16") - relay.const(zero_point, "int16")
        for operand, zero_point in zip(call.args[:2], _zero_points(call), strict=True)
    )
    return layer(data, weights, **attributes(call))


def _in_8_bits(call: relay.Call, vnni: bool) -> relay.Expr:
    data, weights = call.args[0], call.args[1].data.numpy()
    if not vnni:
        data, weights = _in_halves(data, weights)
    one = relay.const(1.0)  # Scales play no part in the sums.
    return relay.qnn.op.conv2d(
        data, relay.const(weights), call.args[2], relay.const(0), one, one, **attributes(call)
    )


def _in_halves(data: relay.Expr, weights: np.ndarray) -> tuple[relay.Expr, np.ndarray]:
    """Duplicate each input channel and split its weights in two, so that 16-bit sums are safe.

    Without VNNI, pairs of products are added in 16 bits, which full 8-bit weights overflow.
    """
    half = weights >> 1
    return relay.concatenate([data, data], axis=1), np.concatenate([half, weights - half], axis=1)
