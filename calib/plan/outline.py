"""All that planning needs to know of a model on one backend, as plain data without the weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calib.calibrators import Range
from calib.formats import Encoding, Format
from calib.graph.editing import bodies, constant, name_of, operator, sole_reader
from calib.graph.operators import Role, Trait, has, role
from calib.graph.patterns import Attention, as_attention
from calib.graph.recurrent import RECURRENT, Recurrence, as_any_layer
from calib.graph.rules import Layer, as_layer, clamp_bounds
from calib.plan.placement import ATTENTION, Kernel, Placement
from calib.plan.tables import TableStep, table_steps


class Clamp(NamedTuple):
    """A Relu or Clip that is a node's only consumer, and so can be fused into it."""

    name: str
    output: str
    bounds: Range


class Option(NamedTuple):
    """One way to run a layer."""

    kernel: Kernel
    weights: Encoding | None


@dataclass(frozen=True)
class Step:
    """A node. `operands` are its data, without the weights, shapes and axes that some take."""

    name: str
    operator: str
    operands: tuple[str, ...]
    reads: tuple[str, ...]  # All its inputs that are not constants.
    output: str
    clamp: Clamp | None
    keeps_values: bool  # It only moves or selects values, so it needs no scale of its own.
    bridge: Kernel | None  # Its kernel, if it can stay in integers between layers.
    float_reason: str | None  # The reason to report if it stays float; `None` to report nothing.


@dataclass(frozen=True)
class WeightedStep:
    """What planning needs to know of a layer, besides its `Step`."""

    options: Mapping[str, Option]  # By the format's name.
    obstacle: str  # Why it has no other options.
    bias: np.ndarray | None = field(compare=False)
    bias_add: str | None
    is_depthwise: bool


class AttentionSteps(NamedTuple):
    scores: str
    mixing: str
    scaling: str | None  # The node that multiplies the scores.
    factor: float  # What it multiplies them by.


@dataclass(frozen=True)
class Outline:
    steps: Mapping[str, Step]  # In the order in which they run.
    layers: Mapping[str, WeightedStep]
    attentions: tuple[AttentionSteps, ...]
    ranges: Mapping[str, Range]  # For the tensors that may be quantized.
    extremes: Mapping[str, Range]  # The unclipped ranges of layers' inputs.
    read_once: frozenset[str]  # The tensors with a single consumer.
    placement: Placement
    tables: Mapping[str, TableStep]
    rounds_tables: bool  # Whether tables are quantized by default. Plain INT8 leaves them float.


def outline_of(
    graph: ir.Graph,
    ranges: Mapping[str, Range],
    extremes: Mapping[str, Range],
    placement: Placement,
    rounds_tables: bool = False,
) -> Outline:
    values = (*graph.inputs, *(value for node in graph for value in node.outputs))
    attentions = filter(None, map(as_attention, graph)) if placement.kernel(ATTENTION) else ()
    return Outline(
        steps={name_of(node): _step(node, ranges, placement) for node in graph},
        layers={name_of(x.node): _weighted(x, placement) for x in map(as_any_layer, graph) if x},
        attentions=tuple(map(_attention, attentions)),
        ranges=dict(ranges),
        extremes=dict(extremes),
        read_once=frozenset(name_of(value) for value in values if sole_reader(value)),
        placement=placement,
        tables=table_steps(graph),
        rounds_tables=rounds_tables,
    )


def _step(node: ir.Node, ranges: Mapping[str, Range], placement: Placement) -> Step:
    joins = has(node, Trait.JOINS) or (operator(node) == "MatMul" and not as_layer(node))
    operands = tuple(name_of(x) for x in (node.inputs if joins else node.inputs[:1]) if x)
    keeps_values = role(node) in (Role.MOVE, Role.SELECT)
    has_more_results = any(extra.uses() or extra.is_graph_output() for extra in node.outputs[1:])
    is_weightless = role(node) is not Role.LAYER and operator(node) not in (ATTENTION, *RECURRENT)
    bridge = placement.kernel(operator(node)) if is_weightless else None
    return Step(
        name=name_of(node),
        operator=operator(node),
        operands=operands,
        reads=tuple(name_of(x) for x in node.inputs if x and x.const_value is None),
        output=node.outputs[0].name or "",
        clamp=None if keeps_values else _clamp(node),
        keeps_values=keeps_values,
        bridge=bridge if operands and not has_more_results else None,
        float_reason=_float_reason(node, ranges, bridge),
    )


def _attention(found: Attention[ir.Value]) -> AttentionSteps:
    values = (found.scores.product, found.result, found.scores.scaled)
    scores, mixing, last = (name_of(node) for x in values if (node := x.producer()))
    return AttentionSteps(scores, mixing, None if last == scores else last, found.scores.factor)


def _clamp(node: ir.Node) -> Clamp | None:
    reader = sole_reader(node.outputs[0])
    if reader is None or (bounds := clamp_bounds(reader)) is None:
        return None
    return Clamp(name_of(reader), name_of(reader.outputs[0]), bounds)


def _float_reason(node: ir.Node, ranges: Mapping[str, Range], bridge: Kernel | None) -> str | None:
    if bodies(node):
        return "control flow is not quantized"
    computes_floats = any(x.name in ranges or x.dtype == ir.DataType.FLOAT for x in node.outputs)
    if not computes_floats or role(node) is Role.MOVE:
        return None
    if role(node) is Role.LAYER or operator(node) in RECURRENT:
        return "it has no constant weight matrix"
    if role(node) is Role.CLAMP or bridge:
        return "it does not stand between integer layers"
    return f"there is no integer rule for {operator(node)}"


def _weighted(layer: Layer, placement: Placement) -> WeightedStep:
    @cache
    def encoding(format: Format | None) -> Encoding | None:
        if format and format.block_size:  # Block scales are too many to keep in a plan.
            return Encoding(format, None, 0, 1 - layer.channel_axis)
        return Encoding.of_weights(format, weights, layer.channel_axis) if format else None

    weights = layer.weights
    rows, flaw = placement.kernels_for(layer), _flaw(layer, weights)
    options = {name: Option(x, encoding(x.weight_format)) for name, x in rows.items() if not flaw}
    kind = layer.node.op_type
    if layer.spatial_axes and placement.kernel(kind):
        kind = f"{layer.spatial_axes}-D {kind}"
    obstacle = flaw if rows and flaw else f"the backend has no integer {kind}"
    add = layer.bias_add
    bias_add = add.name if add else None
    return WeightedStep(options, obstacle, constant(layer.bias), bias_add, layer.is_depthwise)


def _flaw(layer: Layer, weights: np.ndarray) -> str | None:
    """Why no kernel can take the layer, if that is so."""
    if isinstance(layer, Recurrence):
        return layer.flaw
    bias = constant(layer.bias)
    if weights.dtype != np.float32:
        return f"it computes in {weights.dtype}"
    if layer.node.attributes.get_int("transA", 0):
        return "its input is transposed"
    if layer.bias is not None and (bias is None or bias.ndim != 1):
        return "its bias is not one constant for each channel"
    if not np.isfinite(weights).all() or not (bias is None or np.isfinite(bias).all()):
        return "its weights or bias are not finite"
    return None
