"""Choosing per-channel factors (gains) for an input that has no calibrated range, as in AWQ.

A weight's error is multiplied by its input, so the weights of outlier channels need more precision.
Scaling those channels down and their weights up gives them that, and leaves more levels for the
other channels if tokens are quantized too. The other weights that share their scale lose precision.
The gains balance these errors.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np

from calib.formats import LayerFormat
from calib.graph.rules import Layer
from calib.refine import tokens
from calib.refine.gains import Gains

_KEPT_ROWS, _KEPT_OUTPUTS = 64, 256  # A sample this large is enough to estimate a typical scale.
_STRENGTHS, _TILTS = (0.15, 0.3, 0.45, 0.6, 0.75), (0.0, 0.5, 1.0)
_QUIETEST = 0.5  # This share of the median channel's power is added to every channel's.
_LARGEST_GAIN = 64.0


class TokenSurvey:
    """The mean and power of each channel, and a few of the rows."""

    def __init__(self, channels: int) -> None:
        self._sums, self._weight = np.zeros((2, channels)), 0.0
        self._kept = np.zeros((0, channels), np.float32)
        self._kept_factors = np.zeros((0, 1), np.float32)

    def add(self, rows: np.ndarray) -> None:
        factors = tokens.hushing(rows)
        hushed = rows * factors
        self._sums += [factors[:, 0] @ hushed, np.einsum("rc,rc->c", hushed, hushed, dtype=float)]
        self._weight += float(np.square(factors).sum())
        if len(self._kept) < _KEPT_ROWS:
            some = slice(None, None, -(-4 * len(rows) // _KEPT_ROWS))
            self._kept = np.concatenate([self._kept, rows[some]])
            self._kept_factors = np.concatenate([self._kept_factors, factors[some]])

    @property
    def is_usable(self) -> bool:
        return bool(self._weight and np.isfinite(self._sums).all() and self.power(True).any())

    @property
    def mean(self) -> np.ndarray:
        return self._sums[0] / self._weight

    def power(self, centred: bool) -> np.ndarray:
        return np.maximum(self._sums[1] / self._weight - centred * self.mean**2, 0)

    def sizes(self, centred: bool) -> np.ndarray:
        """The magnitudes in the rows that were kept."""
        return np.abs(self._kept - centred * self.mean.astype(np.float32)) * self._kept_factors


def choose_token_gains(
    survey: TokenSurvey, readers: Sequence[tuple[Layer, LayerFormat]], centred: bool = False
) -> Gains:
    """The gains with the least predicted error, for the input as it is or `centred`."""
    models = [_ErrorModel(survey, layer, format) for layer, format in readers]
    best = Gains(np.ones(len(survey.mean), np.float32), 1.0)
    present = np.array([model.error(best.values, False) for model in models])
    if not present.all():
        return best
    size = _floored(np.mean([x.weight_power / x.weight_power.mean() for x in models], axis=0))
    levels = [_floored(survey.power(each)) for each in {True, centred}]
    for level, strength, tilt in product(levels, _STRENGTHS, _TILTS):
        gains = np.sqrt(level**-strength * size ** (tilt * (1 - strength)))
        gains = (gains / np.median(gains)).clip(1 / _LARGEST_GAIN, _LARGEST_GAIN).astype(np.float32)
        error = float(np.mean([model.error(gains, centred) for model in models] / present))
        if error < best.error:
            best = Gains(gains, error)
    return best


def _floored(power: np.ndarray) -> np.ndarray:
    return power + _QUIETEST * np.median(power[power > 0])


class _ErrorModel:
    """The power that rounding adds to one output, if errors are uniform and independent."""

    def __init__(self, survey: TokenSurvey, layer: Layer, format: LayerFormat) -> None:
        assert format.weights
        self._format, self._rounds_input = format.weights, format.input is not None
        weights = layer.weights if layer.channel_axis else layer.weights.T
        self._sizes = np.abs(weights[:, :: -(-layer.channels // _KEPT_OUTPUTS)], order="C")
        self.weight_power = np.square(self._sizes).mean(axis=1, dtype=np.float64)
        self._starts = np.arange(0, len(weights), self._format.block_size or len(weights))
        # Compensated rounding cancels the error that comes from the inputs' means.
        cancels = self._format.block_size is not None
        self._signal = {x: _floored(survey.power(x or cancels)) for x in (False, True)}
        self._rows = {x: survey.sizes(x) for x in (False, True)}

    def error(self, gains: np.ndarray, centred: bool) -> float:
        scaled, squares = self._sizes / gains[:, None], np.square(gains, dtype=np.float64)
        peaks = np.array([block.max(axis=0) for block in np.split(scaled, self._starts[1:])])
        steps = np.square(peaks).mean(axis=1) / self._format.levels[0] ** 2
        error = steps @ np.add.reduceat(self._signal[centred] * squares, self._starts)
        if self._rounds_input:
            step = np.square((self._rows[centred] * gains).max(axis=1) / 127).mean()
            error += step * (self.weight_power / squares).sum()
        return float(error) / 12
