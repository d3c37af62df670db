"""Cancelling the mean error that rounded weights add to each output channel."""

import numpy as np

from calib.graph.editing import name_of
from calib.graph.rules import Layer
from calib.plan.schemes import round_weights, weight_scales
from calib.refine import matrices
from calib.refine.adjustments import Rounding, bias_slot
from calib.refine.base import Refinement
from calib.refine.workspace import Workspace


class BiasCorrection(Refinement):
    """Shift each bias so that the rounded layer's mean output is the float layer's."""

    def refine(self, workspace: Workspace) -> None:
        for layer in workspace.layers:
            name = name_of(layer.node)
            if name not in workspace.roundings and bias_slot(layer):
                shift = bias_shift(layer, None, workspace.survey(layer).mean_patch)
                workspace.roundings[name] = Rounding(bias_shift=shift)


def bias_shift(layer: Layer, integers: np.ndarray | None, mean_patch: np.ndarray) -> np.ndarray:
    """What to add to the bias, given the int8 weights or else the nearest ones."""
    scales = weight_scales(layer.weights, layer.channel_axis)
    if integers is None:
        integers = round_weights(layer.weights, scales, layer.channel_axis)
    lost = layer.weights - integers * matrices.along_outputs(layer, scales)
    return (
        matrices.as_matrices(layer, lost) @ mean_patch.astype(np.float32).swapaxes(1, 2)
    ).ravel()
