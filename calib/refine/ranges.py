"""Ranges chosen by what clipping does further on, which a tensor's own histogram cannot tell."""

from calib.calibrators import AverageMax
from calib.graph.editing import name_of, operator, sole_reader
from calib.graph.rules import arrives_in_float, as_layer, clamp_bounds
from calib.refine.base import Refinement
from calib.refine.workspace import Workspace


class DownstreamRanges(Refinement):
    """Clip what no later value depends on, and stop clipping what every batch depends on."""

    def refine(self, workspace: Workspace) -> None:
        _drop_what_a_clamp_hides(workspace)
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


def _keep_recurring_extremes(workspace: Workspace) -> None:
    """A transformer's extremes lie in a few tokens that all others attend to.

    Clipping those shifts every token alike, and costs far more than its share of the values says.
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
