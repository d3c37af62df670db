"""Rounding weights so that their errors cancel in the layer's output.

The output's error is `e' C e`, for weight errors `e` and the covariance `C` of the input patches.
With `C = L L'`, rounding the terms from last to first lets each absorb what it can of the errors
before it. This is the method of GPTQ, in a form that needs no inverse.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from calib import progress
from calib.formats.pairs import LARGEST_PAIR, paired_terms
from calib.graph.editing import name_of
from calib.graph.rules import Layer
from calib.refine import matrices, rangeless
from calib.refine.adjustments import Rounding
from calib.refine.base import Refinement
from calib.refine.bias import bias_shift
from calib.refine.constants import bias_slot
from calib.refine.covariance import Covariance
from calib.refine.workspace import Workspace

_BYTES_AT_ONCE = 2**30  # Of covariances. A model that needs more takes several runs of the data.
_MOST_TERMS = 8192  # Beyond this, a factorisation takes too much time and memory.
_ROWS = 32768  # Patches for each layer, from all the data.
_BLOCK = 64

_Sharing = tuple[list[Layer], Covariance]  # Layers that read the same patches.


class CompensatedRounding(Refinement):
    """Round each weight so as to undo the errors of those before it, then correct the bias."""

    def refine(self, workspace: Workspace) -> None:
        random = np.random.default_rng(0)
        for covariances in _within_memory(workspace, filter(self._takes, _layers(workspace))):
            rows = -(-_ROWS // workspace.batches)
            inputs = [name_of(layers[0].input) for layers, _ in covariances]
            for tensors in workspace.run(inputs, "Measuring covariances"):
                for (layers, covariance), name in zip(covariances, inputs, strict=True):
                    covariance.add(layers[0], tensors[name], rows, random)
            with progress.task("Rounding weights", len(covariances)) as task:
                while covariances:
                    layers, covariance = covariances.pop()
                    _round_layers(workspace, layers, covariance, covariance.mean_patch)
                    task.advance()

    def _takes(self, layer: Layer) -> bool:
        return True


class StemRounding(CompensatedRounding):
    """Compensated rounding for only the first convolutions, on images or sound, which is cheap.

    Neighbouring pixels are alike, so there the errors of the nearest weights add up the most.
    """

    def _takes(self, layer: Layer) -> bool:
        return matrices.is_stem(layer)


class QuickRounding(Refinement):
    """Compensated rounding for first convolutions and small layers, with no extra run of data."""

    def refine(self, workspace: Workspace) -> None:
        for layer in workspace.layers:
            survey = workspace.survey(layer)
            if survey.covariance:
                _round_layers(workspace, [layer], survey.covariance, survey.mean_patch)


def _layers(workspace: Workspace) -> list[Layer]:
    """All layers that will have 8-bit weights, with or without a calibrated input range."""
    others = (layer for layers in rangeless.readers(workspace).values() for layer in layers)
    whole = [x for x in others if not any(y.block_size for y in workspace.weight_formats(x))]
    return workspace.layers + whole


def _within_memory(workspace: Workspace, wanted: Iterable[Layer]) -> Iterator[list[_Sharing]]:
    sharing: dict[object, list[Layer]] = {}
    for layer in wanted:
        key = layer.node if layer.spatial_axes else (layer.input, not bias_slot(layer))
        sharing.setdefault(key, []).append(layer)
    held: list[_Sharing] = []
    size = 0
    for layers in sharing.values():
        mean_patch = np.zeros((1, 1, matrices.input_channels(layers[0])))
        if workspace.is_surveyed(layers[0]):
            mean_patch = workspace.survey(layers[0]).mean_patch
        groups, _, terms = mean_patch.shape
        if terms > _MOST_TERMS:
            continue
        if held and size + 4 * groups * terms**2 > _BYTES_AT_ONCE:
            yield held
            held, size = [], 0
        held.append((layers, Covariance(layers[0], mean_patch)))
        size += 4 * groups * terms**2
    if held:
        yield held


def _round_layers(
    workspace: Workspace, layers: list[Layer], covariance: Covariance, mean_patch: np.ndarray
) -> None:
    factorised = covariance.factorise()
    if factorised is None:
        return
    order, factor = factorised
    places = np.argsort(order)
    for layer in layers:
        for format, roundings in workspace.roundings_of(layer):
            encoding = layer.encoding(format)
            steps = matrices.as_matrices(layer, encoding.in_steps(layer.weights))
            steps = steps.swapaxes(1, 2).take(order, axis=1)
            sides = paired_terms(layer.weights, layer.channel_axis)
            pairs = zip(*(places[side] for side in sides), strict=True) if format.paired else None
            rounded = compensate(steps, factor, pairs).take(places, axis=1)
            integers, shift = matrices.from_matrices(layer, rounded.swapaxes(1, 2)), None
            if covariance.has_bias:
                shift = bias_shift(layer, encoding.restore(integers), mean_patch)
            roundings[name_of(layer.node)] = Rounding(integers, shift)


def compensate(
    steps: np.ndarray, factor: np.ndarray, pairs: Iterable[tuple[int, int]] | None = None
) -> np.ndarray:
    """Round weights of [groups, terms, outputs], in units of their scales, to int8.

    The two terms of each of `pairs` sum to no more than a CPU without VNNI can take.
    """
    integers, errors = np.empty(steps.shape, np.int8), np.empty_like(steps)
    nearest = np.rint(steps)
    # Other tools derive the scale from the weights at 127, so those must not move. Pair-limited
    # weights are never handed to other tools.
    largest = (np.abs(nearest) == 127) & (pairs is None)
    rounded_before = defaultdict(list)
    for pair in pairs or ():
        rounded_before[min(pair)].append(max(pair))
    for end in range(steps.shape[1], 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        wanted = steps[:, start:end] + factor[:, end:, start:end].swapaxes(1, 2) @ errors[:, end:]
        for term in reversed(range(start, end)):
            carried = factor[:, None, term + 1 : end, term] @ errors[:, term + 1 : end]
            chosen = np.rint(wanted[:, term - start] + carried[:, 0]).clip(-127, 127)
            np.copyto(chosen, nearest[:, term], where=largest[:, term])
            for neighbour in rounded_before[term]:
                taken = integers[:, neighbour].astype(np.float32)
                chosen = chosen.clip(-LARGEST_PAIR - taken, LARGEST_PAIR - taken)
            integers[:, term], errors[:, term] = chosen, steps[:, term] - chosen
    return integers
