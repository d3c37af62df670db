"""Choosing gains: the per-channel factors that even out an activation, as in SmoothQuant.

One scale serves a whole activation, so its small channels get few levels. Scaling them up shrinks
the weights that read them, which get few levels instead. The gains balance the two errors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from calib.graph.rules import Layer
from calib.refine import matrices
from calib.refine.survey import Survey

_STRENGTHS = (0.25, 0.5, 0.65, 0.8)
_FLOORS = (0.5, 0.9)  # No channel counts as smaller than this quantile of them.
_LARGEST_GAIN = 64.0
# A channel that was small in calibration may be large on other data, and then be clipped. So gains
# found on half of the samples may take the other half only this far out of range.
_LARGEST_OVERSHOOT = 1.3
# Correcting biases removes a part of the weights' error.
_WEIGHT_ERROR_SHARE = 0.5


@dataclass(frozen=True, eq=False)
class Gains:
    values: np.ndarray  # For each channel.
    error: float  # The predicted error of the layers, as a share of what it is now.


def choose_gains(readers: Sequence[tuple[Layer, Survey]], headroom: float = 1) -> Gains:
    """The gains with the least predicted error, for layers that read the same channels.

    They are divided by `headroom`.
    """
    peaks = np.array([survey.half_peaks for _, survey in readers], np.float64)
    models = [_ErrorModel(layer, survey) for layer, survey in readers]
    best = Gains(np.ones(peaks.shape[2], np.float32), 1.0)
    present = np.array([model.error(best.values) for model in models])
    if not present.all() or not peaks.any(axis=2).all():
        return best
    halves = (peaks / peaks.max(axis=(1, 2), keepdims=True)).max(axis=0)
    weight = np.max([model.weight_peak / model.weight_peak.max() for model in models], axis=0)
    for floor in _FLOORS:
        loudness = np.array([_loudness(peak, floor) for peak in (*halves, halves.max(axis=0))])
        for strength, by_weight in product(_STRENGTHS, (False, True)):
            tilt = np.maximum(weight, 1e-6) ** (1 - strength) if by_weight else 1.0
            *by_half, gains = _gains(loudness, strength, tilt)
            if _overshoot(by_half, halves) <= _LARGEST_OVERSHOOT:
                gains = np.maximum(gains / headroom, 1)
                error = float(np.mean([model.error(gains) for model in models] / present))
                if error < best.error:
                    best = Gains(gains, error)
    return best


def _loudness(peak: np.ndarray, floor: float) -> np.ndarray:
    return np.maximum(peak, np.quantile(peak[peak > 0], floor)) / peak.max()


def _gains(loudness: np.ndarray, strength: float, tilt: np.ndarray | float) -> np.ndarray:
    """The gains for one setting of `strength` and `tilt`, for each row of `loudness`."""
    wanted = tilt * loudness**-strength
    # The largest channel sets the range, which stays as it is.
    wanted /= (wanted * loudness).max(axis=1, keepdims=True)
    return np.clip(wanted, 1, _LARGEST_GAIN).astype(np.float32)


def _overshoot(by_half: Sequence[np.ndarray], halves: np.ndarray) -> float:
    """How far gains from one half of the samples take the other out of range, on average."""
    amplified = [(halves * gains).max(axis=1) for gains in by_half]
    return math.sqrt(amplified[0][1] / amplified[0][0] * amplified[1][0] / amplified[1][1])


class _ErrorModel:
    """The power that rounding adds to a layer's output, if errors are uniform and independent."""

    def __init__(self, layer: Layer, survey: Survey) -> None:
        self._survey, self._window = survey, matrices.window_size(layer)
        weights = matrices.as_matrices(layer, layer.weights)
        weights = weights.reshape(*weights.shape[:2], -1, self._window)
        self._peaks = np.abs(weights).max(axis=3)  # [groups, outputs, channels]
        self._importance = np.einsum("gocw,gocw->gc", weights, weights).ravel().astype(np.float64)
        self.weight_peak = self._peaks.max(axis=1).ravel()
        mean = survey.mean_patch.reshape(-1, self._window).mean(axis=1)
        self._variance = np.maximum(survey.power - mean**2, 0)

    def error(self, gains: np.ndarray) -> float:
        survey, groups = self._survey, len(self._peaks)
        span = float(max((survey.high * gains).max(), 0) - min((survey.low * gains).min(), 0))
        input_noise = np.minimum((span / 255 / gains.astype(np.float64)) ** 2 / 12, survey.power)
        steps = (self._peaks / gains.reshape(groups, 1, -1)).max(axis=2).astype(np.float64) / 127
        signal = (self._variance * gains**2).reshape(groups, -1).sum(axis=1) * self._window
        weight_noise = (steps**2 / 12).sum(axis=1) @ signal
        return float(input_noise @ self._importance + _WEIGHT_ERROR_SHARE * weight_noise)
