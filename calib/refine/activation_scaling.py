"""Gains for the layers that have no fixed input range: 4-bit ones, and a language model's.

A weight's error is multiplied by its input, so the weights of loud channels need finer steps.
Making those channels quieter and their weights larger gives them that, as AWQ does, and also leaves
more steps for the other channels where each token is rounded to 8 bits. It is paid for by the other
weights of the same block.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np

from calib.formats import LayerFormat
from calib.graph.editing import name_of
from calib.graph.rules import Layer
from calib.refine import rangeless, tokens
from calib.refine.base import Refinement
from calib.refine.streams import find_stream
from calib.refine.workspace import Workspace

_SURVEYED_ROWS = 2048
_KEPT_ROWS, _KEPT_OUTPUTS = 64, 256  # Enough to tell how large a usual scale would be.
_STRENGTHS, _TILTS = (0.15, 0.3, 0.45, 0.6, 0.75), (0.0, 0.5, 1.0)
_QUIETEST = 0.5  # Of the median channel's power, which is added to that of each.
_LARGEST_GAIN = 64.0
# The share of the error that may be left: for a change of constants, and for one more node to run.
_WORTH_FOLDING, _WORTH_A_MUL = 0.97, 0.6


class ActivationScaling(Refinement):
    """Give the weights of loud channels finer steps, in the normalisation or layer before them."""

    def refine(self, workspace: Workspace) -> None:
        readers = rangeless.readers(workspace)
        surveys = _survey(workspace, readers) if readers else {}
        for name, survey in surveys.items():
            layers = [workspace.layer(layer.node) for layer in readers[name]]
            formats = [workspace.rangeless[name_of(layer.node)] for layer in layers]
            gains, error = _choose_gains(survey, layers, formats)
            stream = find_stream(layers[0])
            if (
                stream
                and not stream.has_clip
                and {x.node for x in stream.readers} == {x.node for x in layers}
                and workspace.overridden.isdisjoint(map(name_of, stream.tensors))
            ):
                if error < _WORTH_FOLDING:
                    workspace.amplify_stream(stream, gains)
            elif error < _WORTH_A_MUL and name not in workspace.overridden:
                workspace.amplify_input(layers, gains)


class _Survey:
    """The mean and power of each channel, and a few of the rows."""

    def __init__(self, channels: int) -> None:
        self._sums, self._weight = np.zeros((2, channels)), 0.0
        self.rows = np.zeros((0, channels), np.float32)

    def add(self, rows: np.ndarray) -> None:
        factors = tokens.hushing(rows)
        hushed = rows * factors
        self._sums += [factors[:, 0] @ hushed, np.einsum("rc,rc->c", hushed, hushed)]
        self._weight += float(np.square(factors).sum())
        if len(self.rows) < _KEPT_ROWS:
            self.rows = np.concatenate([self.rows, hushed[:: -(-4 * len(rows) // _KEPT_ROWS)]])

    @property
    def power(self) -> np.ndarray:
        return self._sums[1] / self._weight

    @property
    def variance(self) -> np.ndarray:
        return np.maximum(self.power - (self._sums[0] / self._weight) ** 2, 0)

    @property
    def is_usable(self) -> bool:
        return bool(self._weight and np.isfinite(self._sums).all() and self.variance.any())


def _survey(workspace: Workspace, readers: dict[str, list[Layer]]) -> dict[str, _Survey]:
    surveys = {name: _Survey(x.shape[1 - x.channel_axis]) for name, (x, *_) in readers.items()}
    share = rangeless.share_with(workspace, _SURVEYED_ROWS)
    for tensors in workspace.run_share(list(readers), "Surveying channels", share):
        with np.errstate(all="ignore"):
            for name in [name for name, values in tensors.items() if values.size]:
                surveys[name].add(tokens.as_rows(tensors.pop(name)))
    return {name: survey for name, survey in surveys.items() if survey.is_usable}


def _choose_gains(
    survey: _Survey, layers: Sequence[Layer], formats: Sequence[LayerFormat]
) -> tuple[np.ndarray, float]:
    """The best of several recipes, and the share of the predicted error that it leaves."""
    models = [_ErrorModel(survey, *each) for each in zip(layers, formats, strict=True)]
    best, least = np.ones(len(survey.power), np.float32), 1.0
    present = np.array([model.error(best) for model in models])
    if not present.all():
        return best, least
    size = _floored(np.mean([x.weight_power / x.weight_power.mean() for x in models], axis=0))
    levels = [_floored(survey.variance), _floored(survey.power)]
    for level, strength, tilt in product(levels, _STRENGTHS, _TILTS):
        gains = np.sqrt(level**-strength * size ** (tilt * (1 - strength)))
        gains = (gains / np.median(gains)).clip(1 / _LARGEST_GAIN, _LARGEST_GAIN).astype(np.float32)
        if (error := float(np.mean([x.error(gains) for x in models] / present))) < least:
            best, least = gains, error
    return best, least


def _floored(power: np.ndarray) -> np.ndarray:
    return power + _QUIETEST * np.median(power[power > 0])


class _ErrorModel:
    """The power that rounding adds to one output, if errors are uniform and independent."""

    def __init__(self, survey: _Survey, layer: Layer, format: LayerFormat) -> None:
        assert format.weights
        self._format, self._rounds_input = format.weights, format.input is not None
        weights = layer.weights if layer.channel_axis else layer.weights.T
        self._sizes = np.abs(weights[:, :: -(-layer.channels // _KEPT_OUTPUTS)], order="C")
        self.weight_power = np.square(self._sizes).mean(axis=1, dtype=np.float64)
        self._rows, size = np.abs(survey.rows), self._format.block_size or len(weights)
        self._starts = np.arange(0, len(weights), size)
        # Compensated rounding cancels what the inputs' means make of the errors.
        self._signal = _floored(survey.variance if self._format.block_size else survey.power)

    def error(self, gains: np.ndarray) -> float:
        scaled, squares = self._sizes / gains[:, None], np.square(gains, dtype=np.float64)
        peaks = np.array([block.max(axis=0) for block in np.split(scaled, self._starts[1:])])
        steps = np.square(peaks).mean(axis=1) / self._format.levels[0] ** 2
        error = steps @ np.add.reduceat(self._signal * squares, self._starts)
        if self._rounds_input:
            step = np.square((self._rows * gains).max(axis=1) / 127).mean()
            error += step * (self.weight_power / squares).sum()
        return float(error) / 12
