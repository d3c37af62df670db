"""Cancelling the mean error that rounded weights add to each output channel."""

import numpy as np

from calib.graph.editing import name_of
from calib.graph.rules import Layer
from calib.refine import matrices
from calib.refine.adjustments import Rounding
from calib.refine.base import Refinement
from calib.refine.constants import bias_slot
from calib.refine.workspace import Workspace


class BiasCorrection(Refinement):
    """Shift each bias so that the rounded layer's mean output is the float layer's."""

    def refine(self, workspace: Workspace) -> None:
        for layer in workspace.layers:
            name, mean_patch = name_of(layer.node), workspace.survey(layer).mean_patch
            for format, roundings in workspace.roundings_of(layer):
                if name not in roundings and bias_slot(layer):
                    encoding = layer.encoding(format)
                    nearest = encoding.restore(encoding.round(layer.weights))
                    roundings[name] = Rounding(None, bias_shift(layer, nearest, mean_patch))


def bias_shift(layer: Layer, rounded: np.ndarray, mean_patch: np.ndarray) -> np.ndarray:
    """What to add to the bias, given the values of the rounded weights."""
    lost = layer.weights - rounded
    return (
        matrices.as_matrices(layer, lost) @ mean_patch.astype(np.float32).swapaxes(1, 2)
    ).ravel()
