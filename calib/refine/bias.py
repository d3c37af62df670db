"""Cancelling the mean error that rounded weights add to each output channel."""

import numpy as np

from calib.graph.editing import name_of
from calib.graph.rules import Layer
from calib.plan.pairs import layer_scales
from calib.plan.schemes import round_weights
from calib.refine import matrices
from calib.refine.adjustments import Rounding, bias_slot
from calib.refine.base import Refinement
from calib.refine.workspace import Workspace


class BiasCorrection(Refinement):
    """Shift each bias so that the rounded layer's mean output is the float layer's."""

    def refine(self, workspace: Workspace) -> None:
        for layer in workspace.layers:
            name, mean_patch = name_of(layer.node), workspace.survey(layer).mean_patch
            for roundings, paired in workspace.roundings_of(layer):
                if name not in roundings and bias_slot(layer):
                    scales = layer_scales(layer, paired)
                    nearest = round_weights(layer.weights, scales, layer.channel_axis)
                    roundings[name] = Rounding(None, bias_shift(layer, nearest, scales, mean_patch))


def bias_shift(
    layer: Layer, integers: np.ndarray, scales: np.ndarray, mean_patch: np.ndarray
) -> np.ndarray:
    """What to add to the bias, given the int8 weights and their scales."""
    lost = layer.weights - integers * matrices.along_outputs(layer, scales)
    return (
        matrices.as_matrices(layer, lost) @ mean_patch.astype(np.float32).swapaxes(1, 2)
    ).ravel()
