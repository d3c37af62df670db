"""Per-channel scaling, as in AWQ, for the inputs of 4-bit layers and of language models."""

from collections.abc import Mapping

import numpy as np

from calib.graph.editing import name_of
from calib.graph.outputs import token_layers
from calib.graph.rules import Layer
from calib.refine import matrices, rangeless, tokens
from calib.refine.base import Refinement
from calib.refine.gains import Gains
from calib.refine.rescaling import WORTH_A_MUL
from calib.refine.streams import find_stream
from calib.refine.token_gains import TokenSurvey, choose_token_gains
from calib.refine.workspace import Workspace

_SURVEYED_ROWS = 2048
_WORTH_FOLDING = 0.97  # Fold factors if they leave under this share of the error. Nothing can clip.


class ActivationScaling(Refinement):
    """Scale outlier channels down, in the norm or layer before, and their weights up.

    The input of a language model's output layer is also centred, if its mean dominates it.
    """

    def refine(self, workspace: Workspace) -> None:
        if not (readers := rangeless.readers(workspace)):
            return
        last = token_layers(workspace.graph)
        for name, survey in _survey(workspace, readers).items():
            if name in workspace.overridden:
                continue
            layers = [workspace.layer(layer.node) for layer in readers[name]]
            formats = [(layer, workspace.rangeless[name_of(layer.node)]) for layer in layers]
            gains, centred = choose_token_gains(survey, formats), None
            if all(layer.node in last for layer in layers):
                centred = choose_token_gains(survey, formats, centred=True)
            if centred and centred.error < WORTH_A_MUL * gains.error:
                mean = survey.mean * _amplify(workspace, layers, centred)
                workspace.centre_input(layers, mean.astype(np.float32))
            else:
                _amplify(workspace, layers, gains)


def _survey(workspace: Workspace, readers: Mapping[str, list[Layer]]) -> dict[str, TokenSurvey]:
    surveys = {name: TokenSurvey(matrices.input_channels(x[0])) for name, x in readers.items()}
    batches = rangeless.batches_with(workspace, next(iter(readers)), _SURVEYED_ROWS)
    for tensors in workspace.run_batches(list(readers), "Surveying channels", batches):
        with np.errstate(all="ignore"):
            for name in [name for name, values in tensors.items() if values.size]:
                surveys[name].add(tokens.as_rows(tensors.pop(name)))
    return {name: survey for name, survey in surveys.items() if survey.is_usable}


def _shares_input(workspace: Workspace, reader: Layer, layer: Layer) -> bool:
    """Whether `reader` is one of the layers that the factors were chosen for."""
    return reader.input is layer.input and reader.node.name in workspace.rangeless


def _amplify(workspace: Workspace, layers: list[Layer], gains: Gains) -> np.ndarray | float:
    """Apply per-channel factors if they are worth it. Returns what was applied, or 1."""
    stream = find_stream(layers[0])
    if (
        stream
        and not stream.has_clip
        and all(_shares_input(workspace, reader, layers[0]) for reader in stream.readers)
        and workspace.overridden.isdisjoint(map(name_of, stream.tensors))
    ):
        if gains.error < _WORTH_FOLDING:
            workspace.amplify_stream(stream, gains.values)
            return gains.values
    elif gains.error < WORTH_A_MUL:
        workspace.amplify_input(layers, gains.values)
        return gains.values
    return 1.0
