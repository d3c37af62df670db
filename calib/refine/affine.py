"""Moving a constant factor or offset for each channel into the layer whose result it changes.

A LayerScale is one, and a frozen BatchNorm is two. Left as nodes, they run in float, and keep the
layer apart from its activation and from the next layer.
"""

import onnx_ir as ir

from calib.graph.editing import name_of
from calib.graph.rules import Layer
from calib.refine.absorption import Absorption, find_absorber
from calib.refine.base import Refinement
from calib.refine.workspace import Workspace


class AffineFolding(Refinement):
    """Fold a LayerScale or a frozen BatchNorm into the weights and bias of the layer before it."""

    def refine(self, workspace: Workspace) -> None:
        for node in list(workspace.graph):
            if (found := find_absorber(node)) and _is_free(workspace, node, found.layer):
                workspace.absorb(Absorption(name_of(node), found.operand))


def _is_free(workspace: Workspace, node: ir.Node, layer: Layer) -> bool:
    """Whether the user said nothing of the two nodes, nor of the tensor between them."""
    is_overridden = any(value and value.name in workspace.overridden for value in node.inputs)
    return not is_overridden and workspace.excluded.isdisjoint([node.name, layer.node.name])
