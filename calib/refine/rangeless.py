"""The layers whose inputs need no calibrated range, and how much of the data they need."""

import math

from calib.graph.editing import name_of
from calib.graph.rules import Layer, as_layer
from calib.refine import matrices
from calib.refine.workspace import Workspace

_COUNTED_BATCHES = 8


def readers(workspace: Workspace) -> dict[str, list[Layer]]:
    """The quantized layers that need no input range, by input name, in running order."""
    found: dict[str, list[Layer]] = {}
    for node in workspace.graph:
        format = workspace.rangeless.get(name_of(node))
        layer = as_layer(node) if format and format.weights else None
        if layer and not layer.input.is_initializer() and matrices.is_product(layer):
            found.setdefault(name_of(layer.input), []).append(layer)
    return found


def batches_with(workspace: Workspace, tensor: str, rows: int) -> set[int]:
    """The indices of enough batches to give the tensor about `rows` tokens or samples."""
    some = workspace.sampler.spread(_COUNTED_BATCHES / workspace.batches)
    runs = workspace.run_batches([tensor], "Counting tokens", some)
    counted = sum(math.prod(tensors[tensor].shape[:-1]) for tensors in runs)
    return workspace.sampler.spread(rows / max(counted, 1) * len(some) / workspace.batches)
