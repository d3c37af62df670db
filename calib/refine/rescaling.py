"""Passes that even out the channels of an activation, and leave the float outputs as they were."""

from collections.abc import Iterator

import onnx_ir as ir

from calib.graph.editing import name_of
from calib.graph.operators import Role, Trait, has, role
from calib.graph.rules import Layer, arrives_in_float
from calib.refine.base import Refinement
from calib.refine.gains import choose_gains
from calib.refine.streams import Stream, find_gate, find_stream
from calib.refine.workspace import Workspace

# Factors are applied if they leave less than this share of the error: the first if they fold into
# constants, the second if they need a new Mul node.
WORTH_FOLDING = 0.9
WORTH_A_MUL = 0.6
# Feature maps exceed their sampled range more than normalised tensors do. A range can grow with the
# rest of the calibration data, but not past a Clip, so factors through one leave this room.
_HEADROOM = 2.0


class Equalization(Refinement):
    """Even out channels between layers, in the weights on both sides of them."""

    def refine(self, workspace: Workspace) -> None:
        for stream in _streams(workspace):
            if stream.writers:
                fold(workspace, stream)


class Smoothing(Refinement):
    """Scale down outlier channels that float operators feed to layers, as SmoothQuant does.

    Each input gets its own strength. The factors are folded into the norm before it if possible,
    and otherwise become a Mul.
    """

    def refine(self, workspace: Workspace) -> None:
        folded: set[ir.Value] = set()
        for stream in _streams(workspace):
            folded.update(stream.tensors)
            if not stream.writers:
                fold(workspace, stream)
        sharing: dict[tuple[ir.Value, int], list[ir.Node]] = {}
        for layer in workspace.layers:
            is_free = layer.input not in folded and name_of(layer.input) not in workspace.overridden
            if is_free and _bears_a_mul(layer):
                sharing.setdefault((layer.input, layer.spatial_axes), []).append(layer.node)
        for nodes in sharing.values():
            layers = [workspace.layer(node) for node in nodes]
            surveyed = [(layer, workspace.survey(layer)) for layer in layers]
            gains = choose_gains(surveyed, _HEADROOM if layers[0].spatial_axes else 1)
            if gains.error < (WORTH_FOLDING if find_gate(layers) else WORTH_A_MUL):
                workspace.amplify_input(layers, gains.values)


def free_stream(workspace: Workspace, layer: Layer) -> Stream | None:
    """The layer's input stream, if all its readers have statistics and no range is overridden."""
    stream = find_stream(layer)
    if stream is None or any(name_of(value) in workspace.overridden for value in stream.tensors):
        return None
    return stream if all(map(workspace.is_surveyed, stream.readers)) else None


def fold(workspace: Workspace, stream: Stream) -> None:
    """Rescale a stream, if there are factors that suit all its readers."""
    gains = choose_gains(
        [(layer, workspace.survey(layer)) for layer in stream.readers],
        _HEADROOM if stream.has_clip else 1,
    )
    if gains.error < WORTH_FOLDING:
        workspace.amplify_stream(stream, gains.values)


def _streams(workspace: Workspace) -> Iterator[Stream]:
    """Yield the streams lazily: rescaling one changes weights that the next one shares."""
    seen = set[ir.Value]()
    for layer in map(workspace.layer, [layer.node for layer in workspace.layers]):
        if layer.input not in seen and (stream := free_stream(workspace, layer)):
            seen.update(stream.tensors)
            yield stream


def _bears_a_mul(layer: Layer) -> bool:
    """Whether a Mul may precede the layer without splitting a chain of 8-bit operators."""
    value, node = layer.input, layer.input.producer()
    if node is None:
        return not layer.spatial_axes
    while node and node.inputs and node.inputs[0] and _only_gathers(node):
        value, node = node.inputs[0], node.inputs[0].producer()
    return arrives_in_float(value)


def _only_gathers(node: ir.Node) -> bool:
    """Whether the node only pools or moves values, and so is integer only if its input is."""
    return has(node, Trait.POOLS) or role(node) is Role.MOVE or node.op_type == "ReduceMean"
