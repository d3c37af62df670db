"""Which nodes run in 8 bits, and which tensors are rounded to get there.

Layers with an integer kernel always do. A bridge, such as a pooling or an Add, does only if its
inputs come in 8 bits and its result is wanted in 8 bits. So the residual stream of a transformer
and the tail of a detector stay float, with no rule about either.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from calib.graph.attention import Attention, as_attention
from calib.graph.editing import constant, name_of, operator, sole_reader
from calib.graph.rules import Layer, Role, as_layer, clamp_bounds, role
from calib.plan.pairs import layer_scales, limits_pairs
from calib.plan.placement import Placement
from calib.plan.schemes import QParams


@dataclass
class Sites:
    """The outcome of placement on one graph."""

    layers: list[Layer] = field(default_factory=list)
    bridges: list[ir.Node] = field(default_factory=list)
    attentions: list[Attention] = field(default_factory=list)
    grids: dict[ir.Value, QParams] = field(default_factory=dict)  # The rounded tensors.
    # Those of them that exist only in 8 bits, so that float readers see them rounded too.
    stored: set[ir.Value] = field(default_factory=set)
    # Each layer's, from its weights as they were before refinement rounded them.
    weight_scales: dict[ir.Node, np.ndarray] = field(default_factory=dict)
    float_ops: dict[str, str] = field(default_factory=dict)

    @property
    def readers(self) -> set[ir.Node]:
        """The nodes that take their inputs in 8 bits."""
        products = (node for each in self.attentions for node in (each.scores, each.mixing))
        return {*(layer.node for layer in self.layers), *self.bridges, *products}


def find_sites(
    graph: ir.Graph,
    qparams: Mapping[str, QParams],
    placement: Placement,
    kept_float: Mapping[str, str],
) -> Sites:
    """Place Q/DQ pairs. Only tensors in `qparams` are rounded, and no node in `kept_float`."""
    return _Finder(graph, qparams, placement, kept_float).find()


class _Finder:
    def __init__(
        self,
        graph: ir.Graph,
        qparams: Mapping[str, QParams],
        placement: Placement,
        kept_float: Mapping[str, str],
    ) -> None:
        self.graph, self.qparams, self.placement = graph, qparams, placement
        self.reasons = dict(kept_float)
        self.sites = Sites()
        self.rounded: dict[ir.Value, None] = {}  # A set that keeps its order.
        self.shares_grid_of: dict[ir.Value, ir.Value] = {}
        self.implied: set[ir.Value] = set()  # Rounded by the backend, with no pair written.
        self.position = {node: index for index, node in enumerate(graph)}

    def find(self) -> Sites:
        self._choose_layers()
        self._choose_bridges()
        if self.placement.attention:
            self._choose_attentions()
        for layer in self.sites.layers:
            self._store_result(layer.node)
        for node in self.sites.bridges:
            self._store_result(node)
        self.sites.grids = {v: self._grid(v) for v in self.rounded if v not in self.implied}
        self._explain_float_nodes()
        return self.sites

    def _choose_layers(self) -> None:
        for node in self.graph:
            layer = as_layer(node)
            if layer is None or node.name in self.reasons:
                continue
            if reason := self._why_float(layer):
                self.reasons[name_of(node)] = reason
            else:
                self.sites.layers.append(layer)
                paired = limits_pairs(layer, self.placement)
                self.sites.weight_scales[node] = layer_scales(layer, paired)
                self.rounded[layer.input] = None

    def _why_float(self, layer: Layer) -> str | None:
        node, bias = layer.node, constant(layer.bias)
        if node.op_type not in self.placement.layers:
            return f"the backend has no integer {node.op_type}"
        if layer.weights.ndim - 2 > self.placement.spatial_axes:
            return f"the backend has no integer {layer.weights.ndim - 2}-D {node.op_type}"
        if layer.weights.dtype != np.float32:
            return f"it computes in {layer.weights.dtype}"
        if node.attributes.get_int("transA", 0):
            return "its input is transposed"
        if layer.bias is not None and (bias is None or bias.ndim != 1):
            return "its bias is not one constant for each channel"
        if not np.isfinite(layer.weights).all() or not (bias is None or np.isfinite(bias).all()):
            return "its weights or bias are not finite"
        needed = [layer.input]
        if node.op_type in self.placement.always_requantized:
            needed.append(self._result(node))
        for value in needed:
            if value.name not in self.qparams:
                return f"tensor {value.name!r} has no finite calibrated range"
        return None

    def _choose_bridges(self) -> None:
        outputs = {layer.output for layer in self.sites.layers}
        available = {*self.rounded, *(self._result(layer.node) for layer in self.sites.layers)}
        candidates = []
        for node in self.graph:
            if self._can_bridge(node) and available.issuperset(_float_inputs(node)):
                candidates.append(node)
                available.add(self._result(node))
        for node in reversed(candidates):
            if self._result(node) not in self.rounded:
                continue
            self.sites.bridges.append(node)
            inputs = _float_inputs(node)
            if node.op_type == "Add" and self.placement.fuses_residual:
                fusable = [v for v in inputs if v in outputs and sole_reader(v) is node]
                if fusable:
                    inputs.remove(max(fusable, key=self._position))
            self.rounded.update(dict.fromkeys(inputs))
            if role(node) in (Role.MOVE, Role.SELECT):
                self._share_grid(inputs[0], node)

    def _choose_attentions(self) -> None:
        for attention in filter(None, map(as_attention, self.graph)):
            products = (attention.scores, attention.mixing)
            inputs = [value for node in products for value in node.inputs if value is not None]
            allowed = all(node.name not in self.reasons for node in products)
            if allowed and all(value.name in self.qparams for value in inputs):
                self.sites.attentions.append(attention)
                self.rounded.update(dict.fromkeys(inputs))

    def _can_bridge(self, node: ir.Node) -> bool:
        inputs = _float_inputs(node)
        return (
            operator(node) in self.placement.bridges
            and node.name not in self.reasons
            and bool(inputs)
            and not any(extra.uses() or extra.is_graph_output() for extra in node.outputs[1:])
            and all(value.name in self.qparams for value in (*inputs, self._result(node)))
        )

    def _share_grid(self, source: ir.Value, node: ir.Node) -> None:
        """Rounding early on the later grid loses nothing, unless others read the source too."""
        if sole_reader(source) is node:
            self.shares_grid_of[source] = node.outputs[0]
            if self.placement.propagates_grids:
                self.implied.add(source)
        else:
            self.shares_grid_of[self._owner(node.outputs[0])] = source

    def _store_result(self, node: ir.Node) -> None:
        if node.op_type not in self.placement.always_requantized:
            return
        result, output = self._result(node), node.outputs[0]
        self.rounded[result] = None
        self.sites.stored.add(result)
        clamp = self._clamp(node)
        if clamp is not None and not _implies(self._grid(result), clamp):
            # The kernel rounds first, onto the clamp's grid, and the clamp runs after it.
            self.rounded[output] = None
            self.shares_grid_of[output] = result
            self.sites.stored.add(output)

    def _explain_float_nodes(self) -> None:
        integer = self.sites.readers
        integer.update(each.scaling for each in self.sites.attentions if each.scaling)
        integer.update(filter(None, [self._clamp(node) for node in integer]))
        integer.update(filter(None, [layer.bias_add for layer in self.sites.layers]))
        for node in self.graph:
            if node in integer:
                continue
            if reason := self.reasons.get(name_of(node)) or self._general_reason(node):
                self.sites.float_ops[name_of(node)] = reason

    def _general_reason(self, node: ir.Node) -> str | None:
        if any(each.type == ir.AttributeType.GRAPH for each in node.attributes.values()):
            return "control flow is not quantized"
        computes_floats = any(
            value.name in self.qparams or value.dtype == ir.DataType.FLOAT for value in node.outputs
        )
        if not computes_floats or role(node) is Role.MOVE:
            return None
        if role(node) is Role.LAYER:
            return "it has no constant weight matrix"
        if role(node) is Role.CLAMP or operator(node) in self.placement.bridges:
            return "it does not stand between integer layers"
        return f"there is no integer rule for {operator(node)}"

    def _clamp(self, node: ir.Node) -> ir.Node | None:
        """The Relu or Clip that folds into this node."""
        if role(node) in (Role.MOVE, Role.SELECT):
            return None
        reader = sole_reader(node.outputs[0])
        folds = reader is not None and clamp_bounds(reader) and reader.name not in self.reasons
        return reader if folds else None

    def _result(self, node: ir.Node) -> ir.Value:
        return (self._clamp(node) or node).outputs[0]

    def _owner(self, value: ir.Value) -> ir.Value:
        while value in self.shares_grid_of:
            value = self.shares_grid_of[value]
        return value

    def _grid(self, value: ir.Value) -> QParams:
        return self.qparams[name_of(self._owner(value))]

    def _position(self, value: ir.Value) -> int:
        producer = value.producer()
        return -1 if producer is None else self.position[producer]


def _float_inputs(node: ir.Node) -> list[ir.Value]:
    """A bridge's operands, without the shapes and axes that some also take."""
    operands = node.inputs if node.op_type in ("Add", "Concat") else node.inputs[:1]
    return [value for value in operands if value is not None]


def _implies(grid: QParams, clamp: ir.Node) -> bool:
    """Whether rounding onto the grid already does all that the clamp does."""
    bounds = clamp_bounds(clamp)
    assert bounds is not None
    low, high = grid.limits
    return bounds[0] <= low and high <= bounds[1] + grid.scale / 2
