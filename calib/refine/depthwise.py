"""Per-channel scales for a depthwise convolution's input, on runtimes that have only one.

Each channel is scaled up until it nearly fills the tensor's range, and the weights that read it are
divided by as much. They have per-channel scales, so their integers do not change.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from calib.graph.editing import name_of
from calib.graph.rules import Layer
from calib.refine import matrices
from calib.refine.base import Refinement
from calib.refine.gains import Gains
from calib.refine.rescaling import WORTH_A_MUL, WORTH_FOLDING, fold, free_stream
from calib.refine.survey import Survey
from calib.refine.workspace import Workspace

# A channel may be larger on new data, and clipping costs far more than rounding. So each keeps
# fixed headroom, and as much more as adds this multiple of the average channel's noise. That gives
# the most room to small channels, whose extremes are the least certain.
_HEADROOM, _NOISE_FOR_ROOM = 1.4, 2.0
_LARGEST_GAIN = 1024.0
# The ratios of negative to positive range to try. All channels share one zero-point.
_BALANCES = 2.0 ** np.arange(-6, 6.5, 0.5)


class DepthwiseScales(Refinement):
    """Give each channel that a depthwise convolution reads most of the 8-bit range.

    The factors are folded into the layer before if possible, and otherwise become a Mul.
    """

    def refine(self, workspace: Workspace) -> None:
        sharing: dict[ir.Value, list[ir.Node]] = {}
        for layer in filter(matrices.keeps_channels_apart, workspace.layers):
            if name_of(layer.input) not in workspace.overridden:
                sharing.setdefault(layer.input, []).append(layer.node)
        for nodes in sharing.values():
            _scale_channels(workspace, nodes)


def _scale_channels(workspace: Workspace, nodes: Sequence[ir.Node]) -> None:
    stream = free_stream(workspace, workspace.layer(nodes[0]))
    if stream and len(stream.readers) > len(nodes):
        # Other layers read these channels too, so the factors must suit their weights.
        fold(workspace, stream)
        stream = None
    layers = [workspace.layer(node) for node in nodes]
    gains = _filling_gains(layers, workspace.survey(layers[0]))
    if stream and gains.error < WORTH_FOLDING:
        workspace.amplify_stream(stream, gains.values)
    elif gains.error < WORTH_A_MUL:
        workspace.amplify_input(layers, gains.values)


def _filling_gains(layers: Sequence[Layer], survey: Survey) -> Gains:
    below, above = np.maximum([-survey.low, survey.high], 0).astype(np.float64)
    peak = np.maximum(below, above)
    importance = sum(
        np.square(layer.weights, dtype=np.float64).reshape(len(above), -1).sum(axis=1)
        for layer in layers
    )

    def noise(gains: np.ndarray) -> np.ndarray:
        """The noise in the layers' output, under the asymmetric and the symmetric scheme."""
        ends = (below * gains).max(), (above * gains).max()
        return np.square([sum(ends), 2 * max(ends)]) * (importance / gains**2).sum()

    best = Gains(np.ones(len(above), np.float32), 1.0)
    present = noise(best.values)
    for balance in _BALANCES if present.all() else ():
        squares = np.maximum(above, below / balance) ** 2
        typical = np.mean(importance * squares)
        if not typical:
            break
        room = _NOISE_FOR_ROOM * typical / np.maximum(importance, typical / squares.max() * 1e-6)
        wanted = (squares + room) ** -0.5
        # No value grows past the largest, so the range stays within the bound of any Clip.
        wanted *= peak.max() / (wanted * peak).max()
        gains = np.clip(wanted / _HEADROOM, 1, _LARGEST_GAIN)
        if (error := float(np.sqrt(np.prod(noise(gains) / present)))) < best.error:
            best = Gains(gains.astype(np.float32), error)
    return best
