"""Rounding weights so that their errors cancel in the layer's output.

The output's error is `e' C e`, for weight errors `e` and the covariance `C` of the input patches.
With `C = L L'`, rounding the terms from last to first lets each absorb what it can of the errors
before it. This is the method of GPTQ, in a form that needs no inverse.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from scipy.linalg import blas

from calib import progress
from calib.formats.pairs import LARGEST_PAIR, paired_terms
from calib.graph.editing import name_of
from calib.graph.rules import Layer
from calib.refine import matrices
from calib.refine.adjustments import Rounding, bias_slot
from calib.refine.base import Refinement
from calib.refine.bias import bias_shift
from calib.refine.workspace import Workspace

_BYTES_AT_ONCE = 2**30  # Of covariances. A model that needs more takes several runs of the data.
_MOST_TERMS = 8192  # Beyond this, a factorisation takes too much time and memory.
_ROWS = 32768  # Patches for each layer, from all the data.
# Where the data happened not to vary, the covariance says that a weight's error does no harm, and
# the method would pile errors up there. Adding to the diagonal makes every error cost something:
# a fixed share of the mean variance, and a further share that grows when there are few patches.
_DAMPING, _DAMPING_WHEN_SCARCE = 0.01, 0.05
_BLOCK = 64
_STEM_CHANNELS = 4  # As many as a colour image with transparency has.


class CompensatedRounding(Refinement):
    """Round each weight so as to undo the errors of those before it, then correct the bias."""

    def refine(self, workspace: Workspace) -> None:
        random = np.random.default_rng(0)
        for covariances in _within_memory(workspace, filter(self._takes, workspace.layers)):
            rows = -(-_ROWS // workspace.batches)
            inputs = [name_of(each.layers[0].input) for each in covariances]
            for tensors in workspace.run(inputs, "Measuring covariances"):
                for covariance, name in zip(covariances, inputs, strict=True):
                    covariance.add(tensors[name], rows, random)
            with progress.task("Rounding weights", len(covariances)) as task:
                while covariances:
                    _round_layers(workspace, covariances.pop())
                    task.advance()

    def _takes(self, layer: Layer) -> bool:
        return True


class StemRounding(CompensatedRounding):
    """The same for the convolutions that read an image or a sound itself, which costs little.

    Neighbouring pixels are alike, so there the errors of the nearest weights add up the most.
    """

    def _takes(self, layer: Layer) -> bool:
        return matrices.window_size(layer) > 1 and matrices.input_channels(layer) <= _STEM_CHANNELS


class _Covariance:
    """Of the patches that some layers all read. Without a bias to take it, the mean counts too."""

    def __init__(self, layers: list[Layer], mean_patch: np.ndarray) -> None:
        self.layers, self.has_bias = layers, bias_slot(layers[0]) is not None
        # Summing about a guess of the mean keeps float32 precise enough.
        self._centre = mean_patch.astype(np.float32) * self.has_bias
        groups, _, terms = mean_patch.shape
        self._products = np.zeros((groups, terms, terms), np.float32)
        self._sum, self._rows = np.zeros(mean_patch.shape), 0

    def add(self, x: np.ndarray, most: int, random: np.random.Generator) -> None:
        if not x.size:
            return
        rows = matrices.patches(self.layers[0], x, most, random) - self._centre
        self._sum += rows.sum(axis=1, keepdims=True)
        self._rows += rows.shape[1]
        if len(rows) > 1:
            self._products += rows.swapaxes(1, 2) @ rows
        else:  # In place, and only the lower triangle.
            blas.ssyrk(1.0, rows[0].T, beta=1.0, c=self._products[0].T, overwrite_c=True)

    @property
    def mean_patch(self) -> np.ndarray:
        return self._centre + self._sum / max(self._rows, 1)

    def factorise(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The terms from quietest to loudest, and `L` in that order with a diagonal of ones."""
        if not np.isfinite(self._products).all():
            return None
        products = np.tril(self._products)
        products += np.tril(products, -1).swapaxes(1, 2)
        power = products.diagonal(axis1=1, axis2=2)
        order = np.argsort(power.sum(axis=0), kind="stable")
        level = power.mean(axis=1)[:, None, None]
        products = products.take(order, axis=1).take(order, axis=2)
        products /= np.where(level > 0, level, 1)
        diagonal, scarcity = np.arange(len(order)), len(order) / max(self._rows, 1)
        products[:, diagonal, diagonal] += _DAMPING + _DAMPING_WHEN_SCARCE * scarcity
        try:
            factor = np.linalg.cholesky(products)
        except np.linalg.LinAlgError:
            return None
        factor /= factor[:, None, diagonal, diagonal]
        return order, factor


def _within_memory(workspace: Workspace, wanted: Iterable[Layer]) -> Iterator[list[_Covariance]]:
    sharing: dict[object, list[Layer]] = {}
    for layer in wanted:
        key = layer.node if layer.spatial_axes else (layer.input, not bias_slot(layer))
        sharing.setdefault(key, []).append(layer)
    held: list[_Covariance] = []
    size = 0
    for layers in sharing.values():
        mean_patch = workspace.survey(layers[0]).mean_patch
        groups, _, terms = mean_patch.shape
        if terms > _MOST_TERMS:
            continue
        if held and size + 4 * groups * terms**2 > _BYTES_AT_ONCE:
            yield held
            held, size = [], 0
        held.append(_Covariance(layers, mean_patch))
        size += 4 * groups * terms**2
    if held:
        yield held


def _round_layers(workspace: Workspace, covariance: _Covariance) -> None:
    factorised = covariance.factorise()
    if factorised is None:
        return
    order, factor = factorised
    places = np.argsort(order)
    for layer in covariance.layers:
        for format, roundings in workspace.roundings_of(layer):
            encoding = layer.encoding(format)
            steps = matrices.as_matrices(layer, encoding.in_steps(layer.weights))
            steps = steps.swapaxes(1, 2).take(order, axis=1)
            sides = paired_terms(layer.weights, layer.channel_axis)
            pairs = zip(*(places[side] for side in sides), strict=True) if format.paired else None
            rounded = compensate(steps, factor, pairs).take(places, axis=1)
            integers, shift = matrices.from_matrices(layer, rounded.swapaxes(1, 2)), None
            if covariance.has_bias:
                shift = bias_shift(layer, encoding.restore(integers), covariance.mean_patch)
            roundings[name_of(layer.node)] = Rounding(integers, shift)


def compensate(
    steps: np.ndarray, factor: np.ndarray, pairs: Iterable[tuple[int, int]] | None = None
) -> np.ndarray:
    """Round weights of [groups, terms, outputs], in units of their scales, to int8.

    The two terms of each of `pairs` sum to no more than a CPU without VNNI can take.
    """
    integers, errors = np.empty(steps.shape, np.int8), np.empty_like(steps)
    nearest = np.rint(steps)
    # Other tools find the scale from these, so they stay. None is given the paired weights.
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
