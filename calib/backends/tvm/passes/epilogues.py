"""Layers, each with as many of the operators after it as its kernel can do in registers."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from tvm import relax

from calib.backends.tvm.expressions import dtype_of, known_shape, operator_of
from calib.backends.tvm.kernels.dense import Dense
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.backends.tvm.passes.dynamic import find_row_rounding
from calib.backends.tvm.passes.layers import LayerGroup, start_layer
from calib.backends.tvm.passes.tensors import row_major
from calib.graph.patterns import find_gelu, find_hard_swish, find_silu, find_tanh_gelu

_ACTIVATIONS = {
    "gelu": find_gelu,
    "hard_swish": find_hard_swish,
    "silu": find_silu,
    "tanh_gelu": find_tanh_gelu,
}
_INTEGERS = ("uint8", "int16")  # What a kernel can read as a residual, and write.


def find_layers(flow: Dataflow) -> dict[relax.Var, LayerGroup]:
    """Each layer, by the last value that it computes."""
    layers: dict[relax.Var, LayerGroup] = {}
    for variable, call in flow.values.items():
        if layer := start_layer(flow, call):
            layers[variable] = _named(layer, variable)
            continue
        for x, longer in chain(_activated(flow, layers, variable), _stepped(flow, layers, call)):
            is_open = layers[x].layer.output_grid is None
            if is_open and known_shape(variable) == longer.shape and longer.has_kernel:
                del layers[x]
                layers[variable] = _named(longer, variable)
                break
    return layers


def _named(layer: LayerGroup, variable: relax.Var) -> LayerGroup:
    """The layer named after this variable, unless it has a name that TVM did not make up."""
    return replace(layer, name=variable.name) if re.fullmatch(r"([gl]v\d*)?", layer.name) else layer


def _activated(
    flow: Dataflow, layers: dict[relax.Var, LayerGroup], result: relax.Var
) -> Iterator[tuple[relax.Var, LayerGroup]]:
    """The layer of which `result` is an activation: its variable, and the two fused."""
    for name, find in _ACTIVATIONS.items():
        x, reads = find(flow, result) or (None, 0)
        if x in layers and flow.readers[x] == reads and layers[x].layer.ends_in_sum:
            yield x, _with(layers[x], activation=name)


def _stepped(
    flow: Dataflow, layers: dict[relax.Var, LayerGroup], call: relax.Expr
) -> Iterator[tuple[relax.Var, LayerGroup]]:
    """Each layer that only this call reads and can be fused with: its variable, and the result."""
    if (step := _STEPS.get(operator_of(call))) is None:
        return
    is_commutative = operator_of(call) in ("add", "maximum", "minimum", "multiply")
    for x in list(call.args)[: 2 if is_commutative else 1]:
        is_private = x in layers and flow.has_one_reader(x)
        if is_private and (longer := step(flow, layers[x], call, x)):
            yield x, longer


def _add(flow: Dataflow, group: LayerGroup, call: relax.Call, x: relax.Var) -> LayerGroup | None:
    """Fuse an addition or subtraction, as a bias or a residual."""
    term, layer, is_sum = _other(call, x), group.layer, operator_of(call) == "add"
    if not layer.ends_in_sum:
        return None
    if flow.is_constant(term):
        bias = _by_channel(flow, group, term)
        return None if bias is None else _with(group, bias=layer.bias + (bias if is_sum else -bias))
    if layer.has_residual or not is_sum or known_shape(term) != group.shape:
        return None
    residual, encoding = flow.unrounded(term, *_INTEGERS)
    group = replace(group, inputs=(*group.inputs, residual))
    return _with(group, has_residual=True, residual_grid=encoding)


def _scale(flow: Dataflow, group: LayerGroup, call: relax.Call, x: relax.Var) -> LayerGroup | None:
    """Fuse a multiplication or division: per-channel factors, dynamic scales or a gate."""
    other, layer, is_product = _other(call, x), group.layer, operator_of(call) == "multiply"
    if is_product and not flow.is_constant(other):
        return (
            _round_rows(flow, group, other)
            or _scale_at_run_time(group, other)
            or _gate(group, other)
        )
    factors = _by_channel(flow, group, other)
    if factors is None or not (np.isfinite(factors).all() and factors.all()):
        return None
    gains = factors if is_product else 1 / factors
    ends = [bound * gains for bound in layer.clamp]
    group = _with(group, clamp=(np.minimum(*ends), np.maximum(*ends)))
    if layer.has_residual or layer.activation:
        return _with(group, gains=gains if layer.gains is None else gains * layer.gains)
    if layer.weight_scales is not None:
        return _with(group, weight_scales=layer.weight_scales * gains, bias=layer.bias * gains)
    return _with(group, weights=layer.weights * gains[:, None, None, None], bias=layer.bias * gains)


def _round_rows(flow: Dataflow, group: LayerGroup, peaks: relax.Expr) -> LayerGroup | None:
    """Move dynamic quantization into the kernel, if `peaks` are what the input was divided by."""
    layer = group.layer
    is_dense = isinstance(layer, Dense) and layer.least_peak is None
    found = is_dense and _is_bare(group) and find_row_rounding(flow, group.inputs[0], peaks)
    if not found or found.encoding != layer.input_grid:
        return None
    return _with(replace(group, inputs=(found.source,)), least_peak=found.least_peak)


def _gate(group: LayerGroup, gate: relax.Expr) -> LayerGroup | None:
    """Fuse an elementwise product with another tensor, as in a gated feed-forward block."""
    layer = group.layer
    fits = (known_shape(gate), dtype_of(gate)) == (group.shape, "float32")
    if not (fits and isinstance(layer, Dense) and layer.ends_in_sum) or layer.has_residual:
        return None
    return _with(replace(group, inputs=(*group.inputs, gate)), has_residual=True, is_gated=True)


def _regroup_rows(
    flow: Dataflow, group: LayerGroup, call: relax.Call, x: relax.Var
) -> LayerGroup | None:
    """Fuse the reshape that splits samples from tokens again after a Gemm, before its residual."""
    shape = known_shape(call)
    is_simple = isinstance(group.layer, Dense) and len(group.inputs) == 1
    if not is_simple or not shape or shape[-1] != group.shape[-1]:
        return None
    return replace(group, shape=shape, order=row_major(len(shape)))


def _is_bare(group: LayerGroup) -> bool:
    return len(group.inputs) == 1 and group.layer.ends_in_sum and not group.layer.bias.any()


def _scale_at_run_time(group: LayerGroup, factors: relax.Expr) -> LayerGroup | None:
    """Fuse a factor for each row or sample, which undoes the input's dynamic scale."""
    shape = known_shape(factors)
    if not _is_bare(group) or shape is None or len(shape) != len(group.shape):
        return None
    given, whole = ([each[axis] for axis in group.order] for each in (shape, group.shape))
    # Each factor must serve one run of pixels, and all of their channels.
    if given not in (whole[:axes] + [1] * (len(whole) - axes) for axes in range(len(whole))):
        return None
    return _with(replace(group, inputs=(*group.inputs, factors)), factors=math.prod(shape))


def _clamp(flow: Dataflow, group: LayerGroup, call: relax.Call, x: relax.Var) -> LayerGroup | None:
    operator = operator_of(call)
    low: Any = 0.0
    high: Any = math.inf
    if operator == "clip":
        low, high = map(flow.number, call.args[1:])
    elif operator != "nn.relu":
        bound = _by_channel(flow, group, _other(call, x))
        low, high = (bound, math.inf) if operator == "maximum" else (-math.inf, bound)
    if low is None or high is None or not np.all(low <= high):
        return None
    return _with(group, clamp=tuple(np.clip(bound, low, high) for bound in group.layer.clamp))


def _round(flow: Dataflow, group: LayerGroup, call: relax.Call, x: relax.Var) -> LayerGroup | None:
    encoding = flow.encoding(call)
    is_written = encoding is not None and encoding.format.dtype in _INTEGERS
    return _with(group, output_grid=encoding) if is_written else None


# Each takes the layer that gives `x`, and gives it with the call fused in, or else `None`.
_STEPS: dict[str | None, Callable[..., LayerGroup | None]] = {
    **dict.fromkeys(("add", "subtract"), _add),
    **dict.fromkeys(("divide", "multiply"), _scale),
    **dict.fromkeys(("clip", "maximum", "minimum", "nn.relu"), _clamp),
    "quantize": _round,
    "reshape": _regroup_rows,
}


def _with(group: LayerGroup, **changes: Any) -> LayerGroup:
    return replace(group, layer=replace(group.layer, **changes))


def _other(call: relax.Call, x: relax.Var) -> relax.Expr:
    return call.args[1] if x.same_as(call.args[0]) else call.args[0]


def _by_channel(flow: Dataflow, group: LayerGroup, value: relax.Expr) -> np.ndarray | None:
    """A constant that is broadcast against the layer's result, if it varies only by channel."""
    if not flow.is_constant(value) or value.ty.ndim > len(group.shape):
        return None
    array, channels = flow.array(value), group.layer.bias.size
    length = ((1,) * (len(group.shape) - array.ndim) + array.shape)[group.order[-1]]
    if array.size != length or length not in (1, channels):
        return None
    return np.broadcast_to(array.ravel(), channels)
