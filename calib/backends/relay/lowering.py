"""Lowering QNN's operators ourselves, where Relay's own way is inexact or slow."""

from typing import Any

import numpy as np
import tvm
from tvm import relay

from calib.backends.relay.expressions import (
    attributes,
    calls,
    op_name,
    rewrite,
    shape_of,
    single_value,
    value_of,
)
from calib.backends.relay.fusion import fuse_layers, has_kernel
from calib.backends.relay.layout import put_channels_last
from calib.backends.relay.library import instruction_set, is_x86
from calib.backends.relay.rounding import fold_into_rounding, spell_out_rescaling

_LAYERS: dict[str | None, Any] = {"qnn.conv2d": relay.nn.conv2d, "qnn.dense": relay.nn.dense}


def lower(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """The same computation, with our kernels for the 8-bit layers on x86."""
    mod = fold_into_rounding(mod)
    if not is_x86(target):
        return mod
    mod = rewrite(rewrite(mod, _as_qnn), _x86_layer)
    if not any(map(has_kernel, calls(mod))):
        return mod
    mod = put_channels_last(rewrite(mod, spell_out_rescaling))
    return fuse_layers(mod, instruction_set(target))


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


def _x86_layer(call: relay.Call, typed: relay.Call) -> relay.Expr | None:
    """Widen the 8-bit layers that we have no kernel for, since Relay's may overflow."""
    if op_name(call) not in _LAYERS or has_kernel(typed):
        return None
    zero_points = list(map(single_value, call.args[2:4]))
    if None in zero_points:
        return None
    data, weights = (
        relay.cast(operand, "int16") - relay.const(zero_point, "int16")
        for operand, zero_point in zip(call.args[:2], zero_points, strict=True)
    )
    return _LAYERS[op_name(call)](data, weights, **attributes(call))


def _as_qnn(call: relay.Call, typed: relay.Call) -> relay.Call | None:
    """Rewrite a layer of `relay.quantize` as QNN's, which ends in the same kernel."""
    op = op_name(call)
    if op not in ("nn.conv2d", "nn.dense") or typed.checked_type.dtype != "int32":
        return None
    data, weights = map(_as_int8, call.args, typed.args)
    if data is None or weights is None or getattr(call.attrs, "kernel_layout", "OIHW") != "OIHW":
        return None
    channels, _, *window = shape_of(typed.args[1])
    zero, one = relay.const(0), relay.const(1.0)
    if op == "nn.dense":
        return relay.qnn.op.dense(data, weights, zero, zero, one, one, channels)
    options = attributes(call) | {
        "channels": call.attrs.channels or channels,
        "kernel_size": window,
    }
    return relay.qnn.op.conv2d(data, weights, zero, zero, one, one, **options)


def _as_int8(operand: relay.Expr, typed: relay.Expr) -> relay.Expr | None:
    """The operand as int8, if it is that or was only widened to suit Relay's own kernels."""
    dtype, array = typed.checked_type.dtype, value_of(operand)
    if dtype != "int16":
        return operand if dtype == "int8" else None
    if array is not None:
        return (
            relay.const(array.astype(np.int8)) if np.all(array.astype(np.int8) == array) else None
        )
    source = typed
    while op_name(source) in ("annotation.stop_fusion", "cast"):
        source = source.args[0]
    fits = op_name(source) == "clip" and -128 <= source.attrs.a_min <= source.attrs.a_max <= 127
    return relay.cast(operand, "int8") if fits else None


def _in_halves(data: relay.Expr, weights: np.ndarray) -> tuple[relay.Expr, np.ndarray]:
    """Duplicate each input channel and split its weights in two, so that 16-bit sums are safe.

    Without VNNI, pairs of products are added in 16 bits, which full 8-bit weights overflow.
    """
    half = weights >> 1
    return relay.concatenate([data, data], axis=1), np.concatenate([half, weights - half], axis=1)
