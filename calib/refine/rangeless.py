"""The layers whose inputs need no calibrated range, and how much of the data they need."""

import numpy as np

from calib.graph.editing import name_of
from calib.graph.rules import Layer, as_layer
from calib.refine import matrices
from calib.refine.workspace import Workspace

_COUNTED_BATCHES = 8


def readers(workspace: Workspace) -> dict[str, list[Layer]]:
    """Those layers by their input, in the order in which they run."""
    found: dict[str, list[Layer]] = {}
    for node in workspace.graph:
        layer = as_layer(node) if node.name in workspace.rangeless else None
        if layer and not layer.input.is_initializer() and matrices.is_product(layer):
            found.setdefault(name_of(layer.input), []).append(layer)
    return found


def share_with(workspace: Workspace, rows: int) -> float:
    """The share of the batches that gives the first of them about so many tokens or samples."""
    first = next(
        filter(None, map(as_layer, (x for x in workspace.graph if x.name in workspace.rangeless)))
    )
    name, share = name_of(first.input), min(_COUNTED_BATCHES / workspace.batches, 1)
    runs = workspace.run_share([name], "Counting tokens", share)
    counted = sum(int(np.prod(tensors[name].shape[:-1])) for tensors in runs)
    return min(rows * share / max(counted, 1), 1)
