"""Layers, each with as many of the operators after it as its kernel can do in registers."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, tirx

from calib.backends.tvm.expressions import operator_of, static_shape
from calib.backends.tvm.passes.dataflow import Dataflow
from calib.backends.tvm.passes.layers import LayerGroup, start_layer
from calib.graph.patterns import find_gelu

_UNCLAMPED = (-math.inf, math.inf)


def find_layers(flow: Dataflow) -> dict[relax.Var, LayerGroup]:
    """Each layer, by the last value that it computes."""
    layers: dict[relax.Var, LayerGroup] = {}
    for variable, call in flow.values.items():
        if (step := _STEPS.get(operator_of(call))) is None:
            if layer := start_layer(flow, call):
                layers[variable] = _named(layer, variable)
            continue
        for x, layer in _layers_before(flow, layers, call):
            is_open = layer.layer.output_grid is None and static_shape(variable) == layer.shape
            if is_open and (longer := step(flow, layer, call, x)):
                del layers[x]
                layers[variable] = _named(longer, variable)
                break
    return layers


def _named(layer: LayerGroup, variable: relax.Var) -> LayerGroup:
    """A layer goes by the first of its variables whose name TVM has not made up."""
    return replace(layer, name=variable.name) if re.fullmatch(r"([gl]v\d*)?", layer.name) else layer


def _layers_before(
    flow: Dataflow, layers: dict[relax.Var, LayerGroup], call: relax.Call
) -> list[tuple[relax.Var, LayerGroup]]:
    """The layers whose results only this call reads, with the variable that each gives."""
    is_commutative = operator_of(call) in ("add", "maximum", "minimum", "multiply")
    operands = list(call.args)[: 2 if is_commutative else 1]
    found = [(x, layers[x]) for x in operands if x in layers and flow.has_one_reader(x)]
    # The kernel's GELU is only exact enough for a result that is rounded.
    if operator_of(call) == "quantize" and not found:
        return _layers_before_gelu(flow, layers, operands[0])
    return found


def _layers_before_gelu(
    flow: Dataflow, layers: dict[relax.Var, LayerGroup], value: relax.Expr
) -> list[tuple[relax.Var, LayerGroup]]:
    """Smoothing may have put a factor for each channel after the GELU."""
    readings = [(value, relax.const(1.0, "float32"))]
    if factors := flow.operands(value, "Mul"):
        readings += [(factors[0], factors[1]), (factors[1], factors[0])]
    for result, factor in readings:
        x, reads = find_gelu(flow, result) or (None, 0)
        is_private = flow.has_one_reader(value) and flow.has_one_reader(result)
        if x in layers and is_private and flow.readers[x] == reads:
            gains = _by_channel(flow, layers[x], factor)
            if gains is not None and layers[x].layer.clamp == _UNCLAMPED:
                return [(x, _with(layers[x], gelu_gains=gains))]
    return []


def _add(flow: Dataflow, group: LayerGroup, call: relax.Call, x: relax.Var) -> LayerGroup | None:
    """A bias, or a residual."""
    term, layer, is_sum = _other(call, x), group.layer, operator_of(call) == "add"
    if layer.clamp != _UNCLAMPED:
        return None
    if flow.is_constant(term):
        bias = _by_channel(flow, group, term)
        return None if bias is None else _with(group, bias=layer.bias + (bias if is_sum else -bias))
    if layer.has_residual or not is_sum or static_shape(term) != group.shape:
        return None
    residual, encoding = flow.unrounded(term, "uint8")
    group = replace(group, inputs=(*group.inputs, residual))
    return _with(group, has_residual=True, residual_grid=encoding)


def _scale(flow: Dataflow, group: LayerGroup, call: relax.Call, x: relax.Var) -> LayerGroup | None:
    """A factor for each channel, as a batch normalisation has."""
    factors, layer = _by_channel(flow, group, _other(call, x)), group.layer
    if factors is None or layer.has_residual or layer.clamp != _UNCLAMPED:
        return None
    if not (np.isfinite(factors).all() and factors.all()):
        return None
    gains = factors if operator_of(call) == "multiply" else 1 / factors
    if layer.weight_scales is not None:
        return _with(group, weight_scales=layer.weight_scales * gains, bias=layer.bias * gains)
    return _with(group, weights=layer.weights * gains[:, None, None, None], bias=layer.bias * gains)


def _clamp(flow: Dataflow, group: LayerGroup, call: relax.Call, x: relax.Var) -> LayerGroup | None:
    operator = operator_of(call)
    bounds: list[Any] = [0.0, math.inf]
    if operator == "clip":
        literals = (tirx.FloatImm, tirx.IntImm)
        bounds = [each.value if isinstance(each, literals) else None for each in call.args[1:]]
    elif operator != "nn.relu":
        bound = flow.number(_other(call, x))
        bounds = [bound, math.inf] if operator == "maximum" else [-math.inf, bound]
    if None in bounds or not bounds[0] <= bounds[1]:
        return None
    return _with(group, clamp=tuple(np.clip(group.layer.clamp, *bounds).tolist()))


def _round(flow: Dataflow, group: LayerGroup, call: relax.Call, x: relax.Var) -> LayerGroup | None:
    encoding = flow.encoding(call)
    is_byte = encoding is not None and encoding.format.dtype == "uint8"
    return _with(group, output_grid=encoding) if is_byte else None


# Each takes the layer that gives `x`, and gives it with the call fused in, or else `None`.
_STEPS: dict[str | None, Callable[..., LayerGroup | None]] = {
    **dict.fromkeys(("add", "subtract"), _add),
    **dict.fromkeys(("divide", "multiply"), _scale),
    **dict.fromkeys(("clip", "maximum", "minimum", "nn.relu"), _clamp),
    "quantize": _round,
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
