"""Giving each 8-bit layer to our kernel, with the elementwise operators behind it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relay

from calib.backends.relay.expressions import (
    calls,
    op_name,
    readers,
    rewrite_typed,
    shape_of,
    single_value,
    value_of,
)
from calib.backends.relay.kernels import call_kernel
from calib.backends.relay.kernels.epilogue import OPERATORS
from calib.backends.relay.kernels.layer import Layer, Step

ELEMENTWISE = {*OPERATORS, "clip", "copy", "nn.relu"}
_RESHAPES = ("copy", "reshape")
_RESCALING = ("add", "cast", "multiply", "subtract")
_ARITHMETIC_TYPES = ("float32", "int32")
_BYTES = ("int8", "uint8")
_MOST_FUSED = 64


def has_kernel(typed: relay.Call) -> bool:
    """Whether this is a QNN layer with 8-bit inputs and constant, symmetric weights."""
    if op_name(typed) not in ("qnn.conv2d", "qnn.dense"):
        return False
    data, weights, data_zero, weight_zero = typed.args[:4]
    types = [each.checked_type.dtype for each in (data, weights, typed)]
    if types[0] not in _BYTES or types[1:] != ["int8", "int32"] or 0 in shape_of(typed):
        return False
    if op_name(typed) == "qnn.conv2d":
        layout = str(typed.attrs.data_layout)
        if layout not in ("NCHW", "NHWC") or typed.attrs.out_layout not in ("", layout):
            return False
        channels = shape_of(typed)[layout.index("C")]
        if typed.attrs.kernel_layout != "OIHW" or shape_of(weights)[0] != channels:
            return False
    is_known = isinstance(weights, relay.Constant) and single_value(data_zero) is not None
    return is_known and single_value(weight_zero) == 0


def fuse_layers(mod: tvm.IRModule, instruction_set: str) -> tvm.IRModule:
    """Replace the layers that `has_kernel` accepts. They must have their channels last."""
    mod = relay.transform.InferType()(mod)
    reading, order = readers(mod), {call: index for index, call in enumerate(calls(mod))}
    groups: dict[relay.Call, list[relay.Call]] = {}
    for layer in list(filter(has_kernel, order)):
        group = _group(layer, reading, order)
        groups[group[-1]] = group
        for member in group:  # No later layer may take it too.
            del order[member]

    def rule(call: relay.Call, typed: relay.Call) -> relay.Expr | None:
        return _Fused(groups[typed]).call(call, instruction_set) if typed in groups else None

    return rewrite_typed(mod, rule)


def _group(
    layer: relay.Call, reading: Mapping[relay.Expr, set[relay.Expr]], free: Mapping[relay.Call, int]
) -> list[relay.Call]:
    """The layer and the most of what follows it, such that only the last is read elsewhere."""
    group, size, waiting = [layer], 1, set(reading[layer])
    while group[size - 1].checked_type.dtype not in _BYTES and len(group) < _MOST_FUSED:
        call = min(waiting, key=lambda each: free.get(each, -1))
        if call not in free or not _fits(call, layer):
            break
        group.append(call)
        waiting.remove(call)
        size = size if waiting else len(group)
        waiting |= reading[call]
    return group[:size]


def _fits(call: relay.Call, layer: relay.Call) -> bool:
    """Whether the epilogue has this operator, and can find its operands by pixel and channel."""
    op = op_name(call)
    if op not in (*ELEMENTWISE, *_RESHAPES) or not _is_like(call, layer):
        return False
    types = _ARITHMETIC_TYPES + (_BYTES if op == "cast" else ())
    if any(each.checked_type.dtype not in types for each in (call, *call.args)):
        return False
    return all(_is_like(each, layer) or _is_by_channel(each) for each in call.args)


def _is_like(typed: relay.Expr, layer: relay.Call) -> bool:
    shape, wanted = shape_of(typed), shape_of(layer)
    return shape[-1:] == wanted[-1:] and math.prod(shape) == math.prod(wanted)


def _is_by_channel(typed: relay.Expr) -> bool:
    is_constant = isinstance(typed, relay.Constant)
    return is_constant and math.prod(shape_of(typed)[:-1]) == 1 and typed.data.dtype not in _BYTES


class _Fused:
    """The steps and the operands of one group's kernel."""

    def __init__(self, group: list[relay.Call]) -> None:
        self._group, self._layer = group, group[0]
        self._weights = self._layer.args[1].data.numpy()
        is_signed = self._layer.args[0].checked_type.dtype == "int8"
        self._zero = int(single_value(self._layer.args[2]) or 0) + 128 * is_signed
        self._steps: list[Step] = []
        self._done: dict[relay.Expr, int] = {}
        self._constants: list[np.ndarray] = []
        self._tensors: list[relay.Expr] = []

    def call(self, last: relay.Call, instruction_set: str) -> relay.Call:
        """`last` is the group's last call, with its operands already rewritten."""
        self._value(last, self._group[-1])
        layer = replace(
            self._geometry(),
            instruction_set=instruction_set,
            epilogue=tuple(self._steps),
            result_shape=tuple(shape_of(self._group[-1])),
        )
        weights = self._weights.reshape(layer.channels, -1, *layer.window)
        return call_kernel(layer, self._image, weights, np.stack(self._constants), self._tensors)

    def _geometry(self) -> Layer:
        shape, options = shape_of(self._layer.args[0]), self._layer.attrs
        if op_name(self._layer) == "qnn.dense":
            return Layer((1, 1, math.prod(shape[:-1]), shape[-1]), len(self._weights))
        pads = tuple(map(int, options.padding))
        return Layer(
            tuple(shape),
            len(self._weights),
            window=self._weights.shape[2:],
            strides=tuple(map(int, options.strides)),
            dilations=tuple(map(int, options.dilation)),
            pads=pads * (4 // len(pads)),
            groups=int(options.groups),
            padding_value=self._zero if any(pads) else 0,
        )

    def _value(self, expr: relay.Expr, typed: relay.Expr) -> int:
        """The number of the step that gives this."""
        if typed not in self._done:
            self._done[typed] = self._compute(expr, typed)
        return self._done[typed]

    def _compute(self, expr: relay.Expr, typed: relay.Expr) -> int:
        op, dtype = op_name(typed), str(typed.checked_type.dtype)
        if typed.same_as(self._layer):
            # The kernel sums inputs as they are stored, so their zero-point comes off here.
            self._image = expr.args[0]
            totals = self._weights.reshape(len(self._weights), -1).sum(axis=1, dtype=np.int64)
            offsets = self._constant(-self._zero * totals, dtype)
            return self._step("add", dtype, self._step("sums", dtype), offsets)
        if _is_by_channel(typed):
            return self._constant(value_of(typed), dtype)
        if typed not in self._group and not self._widens_bytes(typed):
            self._tensors.append(expr)
            return self._step("tensor", dtype, len(self._tensors) - 1)
        reads = list(map(self._value, expr.args, typed.args))
        if op in _RESHAPES:
            return reads[0]
        if op == "nn.relu":
            return self._step("maximum", dtype, *reads, self._constant(0, dtype))
        if op == "clip":
            limits = np.iinfo(dtype) if dtype == "int32" else np.finfo(dtype)
            low, high = np.clip([expr.attrs.a_min, expr.attrs.a_max], limits.min, limits.max)
            raised = self._step("maximum", dtype, *reads, self._constant(low, dtype))
            return self._step("minimum", dtype, raised, self._constant(high, dtype))
        return self._step(op, dtype, *reads)

    def _widens_bytes(self, typed: relay.Expr) -> bool:
        """Whether this only dequantizes, as a skip connection does. That is cheaper to repeat."""
        if op_name(typed) not in _RESCALING or not _fits(typed, self._layer):
            return False
        source, *others = typed.args
        if not all(map(_is_by_channel, others)) or not _is_like(source, self._layer):
            return False
        return source.checked_type.dtype in _BYTES or (
            typed.checked_type.dtype not in _BYTES and self._widens_bytes(source)
        )

    def _constant(self, values: Any, dtype: str) -> int:
        row = np.broadcast_to(np.ravel(values), len(self._weights)).astype(dtype)
        self._constants.append(row.view(np.int32))
        return self._step("constant", dtype, len(self._constants) - 1)

    def _step(self, *step: Any) -> int:
        self._steps.append(step)
        return len(self._steps) - 1
