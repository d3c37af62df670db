"""From an outline, and the formats that were chosen, to all that a writer needs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from calib.formats import Encoding, Format
from calib.formats.format import FLOAT, W8A8, W8A8_DYNAMIC
from calib.graph.recurrent import RECURRENT
from calib.plan.outline import AttentionSteps, Option, Outline
from calib.plan.placement import Kernel
from calib.plan.sites import Site, SiteFinder, folded_clamp, result_of
from calib.plan.tables import PlannedTable, decide_tables

_LARGEST_BIAS = 2.0**30  # The other half of int32 is left for the sum of products.


class Choice(NamedTuple):
    """The format of one node, and why."""

    format: str
    reason: str
    asked: bool = False  # Whether the user named it, in which case no search may change it.


def default_choice(outline: Outline, name: str) -> Choice:
    """`w8a8`, or dynamic for a recurrent layer, whose state needs run-time scales anyway."""
    format = W8A8_DYNAMIC if outline.steps[name].operator in RECURRENT else W8A8
    return Choice(format.name, "the backend has a kernel for it")


@dataclass(frozen=True)
class PlannedLayer:
    """How one layer runs.

    Attributes:
        name: The node's name.
        operator: Its operator in ONNX.
        format: The name of its format, such as `"w8a8"` or `"float"`.
        reason: Why it has that format.
        input: The `Encoding` of its input, or `None` if that is float. Likewise `weights`, `bias`.
    """

    name: str
    operator: str
    format: str
    reason: str
    kernel: Kernel | None = field(default=None, repr=False)
    input: Encoding | None = field(default=None, repr=False)
    weights: Encoding | None = field(default=None, repr=False)
    bias: Encoding | None = field(default=None, repr=False)


class Decisions(NamedTuple):
    layers: dict[str, PlannedLayer]
    sites: list[Site]
    attentions: list[AttentionSteps]
    float_ops: dict[str, str]
    tables: Mapping[str, PlannedTable] = MappingProxyType({})


def decide(outline: Outline, scheme: str, choices: Mapping[str, Choice]) -> Decisions:
    """Decide how every node runs. A layer gets its choice or default, or float if it cannot."""
    reasons = {name: each.reason for name, each in choices.items() if each.format == FLOAT.name}
    wanted = {name: choices.get(name) or default_choice(outline, name) for name in outline.layers}
    options: dict[str, Option] = {}
    for name in (name for name in outline.layers if name not in reasons):
        format = wanted[name].format
        if obstacle := obstacle_to(outline, name, format, reasons):
            reasons[name] = obstacle
        else:
            options[name] = outline.layers[name].options[format]
    found = SiteFinder(outline, scheme, {name: x.kernel for name, x in options.items()}, reasons)
    layers = {
        name: _integer_layer(outline, name, options[name], wanted[name], found)
        if name in options
        else PlannedLayer(name, outline.steps[name].operator, FLOAT.name, reasons[name])
        for name in outline.layers
    }
    offered = outline.placement.tables
    tables = decide_tables(outline.tables, offered, outline.rounds_tables, layers, choices)
    float_ops = _float_ops(outline, found, reasons)
    float_ops = {k: v for k, v in float_ops.items() if k not in tables or not tables[k].weights}
    return Decisions(layers, found.sites, found.attentions, float_ops, tables)


def obstacle_to(
    outline: Outline, name: str, format: str, kept_float: Mapping[str, str]
) -> str | None:
    """Why a layer cannot have a format, if it cannot."""
    layer, step = outline.layers[name], outline.steps[name]
    if format == FLOAT.name:
        return None
    if format not in layer.options:
        return f"the backend has no {format} kernel for it" if layer.options else layer.obstacle
    kernel = layer.options[format].kernel
    rounded = list(step.operands) if kernel.format.input else []
    if kernel.rounds_output:
        rounded.append(result_of(step, kept_float))
    for tensor in rounded:
        if tensor not in outline.ranges:
            return f"tensor {tensor!r} has no finite calibrated range"
    return None


def _integer_layer(
    outline: Outline, name: str, option: Option, choice: Choice, found: SiteFinder
) -> PlannedLayer:
    (kernel, weights), step, bias = option, outline.steps[name], outline.layers[name].bias
    x = found.encoding(step.operands[0], kernel.format.input) if kernel.format.input else None
    layer = PlannedLayer(name, step.operator, choice.format, choice.reason, kernel, x, weights)
    if kernel.bias != "int32" or bias is None or weights is None or not x or x.format.dynamic:
        return layer
    # A channel whose bias would overflow int32 gets a wider scale.
    needed = np.abs(bias.astype(np.float64)) / (x.scale * _LARGEST_BIAS)
    scales = np.maximum(weights.scale, needed).astype(np.float32)
    scales = scales if weights.format.per_channel else scales.max()
    steps = scales * np.float32(x.scale)
    stored = Format("int32", weights.format.per_channel)
    bias_encoding = Encoding(stored, steps, 0, 0 if stored.per_channel else None)
    return replace(layer, weights=replace(weights, scale=scales), bias=bias_encoding)


def _float_ops(outline: Outline, found: SiteFinder, reasons: Mapping[str, str]) -> dict[str, str]:
    integer = {*found.kernels, *(each.scaling for each in found.attentions if each.scaling)}
    clamps = [folded_clamp(outline.steps[name], reasons) for name in integer]
    integer.update(clamp.name for clamp in clamps if clamp)
    integer.update(
        x.bias_add for name, x in outline.layers.items() if name in integer and x.bias_add
    )
    explained = ((name, reasons.get(name) or x.float_reason) for name, x in outline.steps.items())
    return {name: reason for name, reason in explained if reason and name not in integer}
