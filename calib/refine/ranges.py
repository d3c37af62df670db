"""Ranges chosen by what clipping does further on, which a tensor's own histogram cannot tell."""

import math

import onnx_ir as ir

from calib.calibrators import AverageMax, Range
from calib.graph import patterns
from calib.graph.editing import name_of, operator, sole_reader
from calib.graph.operators import Role, role
from calib.graph.rules import arrives_in_float, as_layer, clamp_bounds
from calib.refine.base import Refinement
from calib.refine.workspace import Workspace

# Beyond these inputs an activation is flat, or within 0.003 of it: far less than a step of 8 bits.
_PATTERNS = (
    (patterns.find_silu, (-8.0, math.inf)),
    (patterns.find_hard_swish, (-3.0, math.inf)),
    (patterns.find_gelu, (-3.5, math.inf)),
    (patterns.find_hard_sigmoid, (-3.0, 3.0)),
)
_OPERATORS = {"Gelu": (-3.5, math.inf), "Mish": (-8.0, math.inf)}
# These are clipped only when used as gates. As scores, their extremes may decide a ranking.
_GATES = {"Sigmoid": (-8.0, 8.0), "Tanh": (-4.0, 4.0)}


class DownstreamRanges(Refinement):
    """Clip values that later operators ignore, and stop clipping outliers that every batch has."""

    def refine(self, workspace: Workspace) -> None:
        _drop_what_a_clamp_hides(workspace)
        _drop_what_an_activation_flattens(workspace)
        _keep_recurring_extremes(workspace)


def _drop_what_a_clamp_hides(workspace: Workspace) -> None:
    """In `Relu(a + b)`, any `a` below minus the greatest `b` gives the same zero."""
    ranges = workspace.ranges
    for node in workspace.graph:
        clamp = sole_reader(node.outputs[0]) if operator(node) == "Add" else None
        bounds = clamp and clamp_bounds(clamp)
        addends = [value for value in node.inputs if value and value.name in ranges]
        if not bounds or len(addends) != 2:
            continue
        for value, other in (addends, addends[::-1]):
            name = name_of(value)
            if sole_reader(value) is node and name not in workspace.overridden:
                (low, high), (least, most) = ranges[name], ranges[name_of(other)]
                low = min(max(low, bounds[0] - most), high)
                ranges[name] = (low, max(min(high, bounds[1] - least), low))


def _drop_what_an_activation_flattens(workspace: Workspace) -> None:
    """Narrow an activation function's input range to where the function is not flat.

    Some runtimes quantize that input, and would waste up to half of the levels on it.
    """
    ranges = workspace.ranges
    for node in workspace.graph:
        if found := _activation_ending_at(node):
            (x, reads), (least, most) = found
            is_free = x.name in ranges and x.name not in workspace.overridden
            if is_free and len(x.uses()) == reads and not x.is_graph_output():
                low, high = ranges[name_of(x)]
                ranges[name_of(x)] = (min(max(low, least), most), max(min(high, most), least))


def _activation_ending_at(node: ir.Node) -> tuple[tuple[ir.Value, int], Range] | None:
    """For an activation function: (its input, its uses of that), and where it is not flat."""
    if not node.inputs or (x := node.inputs[0]) is None:
        return None
    result, kind = node.outputs[0], operator(node)
    for find, span in _PATTERNS:
        if found := find(patterns.OnnxView(), result):
            return found, span
    if kind in _GATES and _is_gate(result):
        return (x, 1), _GATES[kind]
    return ((x, 1), _OPERATORS[kind]) if kind in _OPERATORS else None


def _is_gate(value: ir.Value) -> bool:
    """Whether the value is used only to multiply other tensors inside the model."""
    return not value.is_graph_output() and all(
        _is_gate(node.outputs[0])
        if role(node) is Role.MOVE
        else operator(node) == "Mul" and not node.outputs[0].is_graph_output()
        for node in value.consumers()
    )


def _keep_recurring_extremes(workspace: Workspace) -> None:
    """Widen the input ranges of dense layers to the extremes of an average batch.

    A transformer's outliers lie in a few tokens that all others attend to. Clipping them shifts
    every token, which costs far more than the histogram suggests.
    """
    ranges = workspace.ranges
    for layer in filter(None, map(as_layer, workspace.graph)):
        value, name = layer.input, name_of(layer.input)
        is_inner = value.producer() is not None and arrives_in_float(value)
        is_free = name in ranges and name not in workspace.overridden
        if is_inner and is_free and not layer.spatial_axes:
            (low, high), (least, most) = (
                ranges[name],
                AverageMax().range(workspace.statistics[name]),
            )
            ranges[name] = (min(low, least), max(high, most))
