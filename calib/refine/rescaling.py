"""Passes that even out the channels of an activation, and leave the float outputs as they were."""

from collections.abc import Iterator

import onnx_ir as ir

from calib.graph.editing import name_of
from calib.graph.rules import Layer, arrives_in_float, as_layer
from calib.refine.base import Refinement
from calib.refine.gains import choose_gains
from calib.refine.streams import Stream, find_stream
from calib.refine.workspace import Workspace

# The share of the error that may be left: for a change of constants, and for one more node to run.
_WORTH_FOLDING = 0.9
_WORTH_A_MUL = 0.6


class Equalization(Refinement):
    """Even out channels between layers, in the weights on both sides of them."""

    def refine(self, workspace: Workspace) -> None:
        for stream in _streams(workspace):
            if stream.writers:
                _fold(workspace, stream)


class Smoothing(Refinement):
    """Tame the outlying channels that a transformer's layers read, each at its own strength.

    Gains go into the normalisation before the layers where they can, and otherwise into a Mul.
    """

    def refine(self, workspace: Workspace) -> None:
        folded: set[ir.Value] = set()
        for stream in _streams(workspace):
            folded.update(stream.tensors)
            if not stream.writers:
                _fold(workspace, stream)
        dense: dict[ir.Value, list[Layer]] = {}
        for layer in workspace.layers:
            if not layer.spatial_axes and layer.input not in folded:
                dense.setdefault(layer.input, []).append(layer)
        for value, layers in dense.items():
            # A Mul after a layer or a pooling would part operators that run in 8 bits together.
            if arrives_in_float(value) and name_of(value) not in workspace.overridden:
                gains = choose_gains([(layer, workspace.survey(layer)) for layer in layers])
                if gains.error < _WORTH_A_MUL:
                    workspace.amplify_input(layers, gains.values)


def _streams(workspace: Workspace) -> Iterator[Stream]:
    """Each is found only once the one before is dealt with, since they share weights."""
    surveyed = [layer.node for layer in workspace.layers]
    known, seen = set(surveyed), set[ir.Value]()
    for layer in filter(None, map(as_layer, surveyed)):
        if layer.input in seen or (stream := find_stream(layer)) is None:
            continue
        seen.update(stream.tensors)
        is_free = not any(name_of(value) in workspace.overridden for value in stream.tensors)
        if is_free and all(reader.node in known for reader in stream.readers):
            yield stream


def _fold(workspace: Workspace, stream: Stream) -> None:
    readers = [(layer, workspace.survey(layer)) for layer in stream.readers]
    gains = choose_gains(readers)
    if gains.error < _WORTH_FOLDING:
        workspace.amplify_stream(stream, gains.values)
