"""Narrowing ranges to the values that matter further on."""

from calib.graph.editing import name_of, operator, sole_reader
from calib.graph.rules import clamp_bounds
from calib.refine.base import Refinement
from calib.refine.workspace import Workspace


class DownstreamRanges(Refinement):
    """Leave out of a range the values that cause no error later when they are clipped.

    In `Relu(a + b)`, any `a` below minus the greatest `b` gives the same zero.
    """

    def refine(self, workspace: Workspace) -> None:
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
