"""Spelling out QNN's operators where Relay's own way is inexact or slow."""

from collections.abc import Callable
from functools import partial

import numpy as np
import tvm
from tvm import relay

from calib.backends.relay.expressions import attributes, op_name, rewrite, value_of

# Adding it to a small float32 leaves the nearest integer in the low bits.
_ROUNDER = 1.5 * 2**23
_VNNI_CPUS = {"cascadelake", "cooperlake", "icelake-client", "icelake-server", "tigerlake"}
_VNNI_CPUS |= {"rocketlake", "sapphirerapids", "emeraldrapids", "graniterapids", "znver4", "znver5"}


def lower(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """The same computation, in the form that Relay's stock schedules run fastest and exactly."""
    has_vnni = target.mcpu in _VNNI_CPUS or "+avx512vnni" in target.mattr
    saturates = str(target.attrs["mtriple"]).startswith("x86") and not has_vnni
    return rewrite(mod, partial(_rule, saturates=saturates))


def _rule(call: relay.Call, typed: relay.Call, saturates: bool) -> relay.Expr | None:
    op = op_name(call)
    if op == "qnn.quantize":
        return _round_to_even(call)
    if op not in ("qnn.conv2d", "qnn.dense") or not _has_symmetric_weights(call):
        return None
    if op == "qnn.dense":
        return _in_16_bits(call, relay.nn.dense) if saturates else None
    if call.attrs.groups != 1:  # Only a plain convolution has an 8-bit kernel.
        return _in_16_bits(call, relay.nn.conv2d)
    return _with_halved_weights(call) if saturates and call.attrs.data_layout == "NCHW" else None


def _has_symmetric_weights(call: relay.Call) -> bool:
    _, weights, zero_point, weight_zero_point = map(value_of, call.args[:4])
    if weights is None or zero_point is None or weight_zero_point is None:
        return False
    return weights.dtype == np.int8 and not zero_point.ndim and not weight_zero_point.any()


def _round_to_even(call: relay.Call) -> relay.Expr | None:
    """Relay rounds halves away from zero, unlike every other backend, and slowly."""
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
    data, weights, zero_point = (relay.cast(operand, "int16") for operand in call.args[:3])
    return layer(data - zero_point, weights, **attributes(call))


def _with_halved_weights(call: relay.Call) -> relay.Expr:
    """Without VNNI, x86 adds pairs of products in 16 bits, which only 7-bit weights cannot fill.

    So each channel is read twice, once for each half of its weight.
    """
    data, weights = call.args[0], call.args[1].data.numpy()
    half = weights >> 1
    halves = relay.const(np.concatenate([half, weights - half], axis=1))
    twice = relay.concatenate([data, data], axis=1)
    return relay.Call(call.op, [twice, halves, *call.args[2:]], call.attrs)
