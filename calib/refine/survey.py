"""Surveys: per-channel statistics of each layer's input, from a run on a few samples."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calib.graph.editing import name_of
from calib.graph.rules import Layer
from calib.refine import matrices
from calib.refine.covariance import Covariance

# A covariance takes time quadratic in the terms, so only small layers get one here. Neighbouring
# pixels are correlated, so it helps more for a layer with a window, and most for the first one.
_MOST_TERMS, _MOST_WINDOW_TERMS, _MOST_STEM_TERMS = 256, 640, 4096
_ROWS_FOR_EACH_TERM, _FEWEST_ROWS = 16, 512


@dataclass(eq=False)
class Survey:
    """Extremes and power for each input channel, and the mean of each term."""

    low: np.ndarray
    high: np.ndarray
    half_peaks: np.ndarray  # The greatest magnitudes, in each of two halves of the samples.
    squares: np.ndarray
    values: int  # In each channel.
    patch_sum: np.ndarray
    patches: int
    covariance: Covariance | None = None

    @classmethod
    def of(cls, layer: Layer, x: np.ndarray, turn: int) -> "Survey":
        """The survey of one batch. `turn` alternates which half gets an odd sample."""
        channels = matrices.input_channels(layer)
        if layer.spatial_axes:
            maps = x.reshape(len(x), channels, -1)
        else:
            maps = x.reshape(len(np.atleast_2d(x)), -1, channels).swapaxes(1, 2)
        lows, highs = maps.min(axis=2), maps.max(axis=2)
        halves = np.array_split(np.maximum(-lows, highs), 2)[:: -1 if turn % 2 else 1]
        peaks = np.array([half.max(axis=0, initial=0) for half in halves])
        extremes = lows.min(axis=0), highs.max(axis=0), peaks
        squares = np.einsum("ncp,ncp->c", maps, maps).astype(np.float64)
        return cls(*extremes, squares, x.size // channels, *matrices.patch_sum(layer, x))

    def __add__(self, other: "Survey") -> "Survey":
        return Survey(
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            np.maximum(self.half_peaks, other.half_peaks),
            self.squares + other.squares,
            self.values + other.values,
            self.patch_sum + other.patch_sum,
            self.patches + other.patches,
            self.covariance,
        )

    def amplify(self, layer: Layer, gains: np.ndarray) -> None:
        """Update in place, as if each channel of the data had been multiplied by its factor."""
        by_term = matrices.by_term(layer, gains)
        self.low, self.high = self.low * gains, self.high * gains
        self.half_peaks, self.squares = self.half_peaks * gains, self.squares * gains**2
        self.patch_sum = self.patch_sum * by_term
        if self.covariance:
            self.covariance.amplify(by_term)

    @property
    def power(self) -> np.ndarray:
        return self.squares / self.values

    @property
    def mean_patch(self) -> np.ndarray:
        return self.patch_sum / self.patches


def survey_layers(
    layers: Sequence[Layer], runs: Iterable[Mapping[str, np.ndarray]], samples: int
) -> dict[ir.Node, Survey]:
    """The survey of each layer whose input is finite, from runs of about so many samples."""
    surveys: dict[ir.Node, Survey] = {}
    random, turn = np.random.default_rng(0), 0
    for tensors in runs:
        for layer in layers:
            if not (x := tensors[name_of(layer.input)]).size:
                continue
            with np.errstate(all="ignore"):
                survey = Survey.of(layer, x, turn)
                terms = survey.patch_sum.shape[2]
                if layer.node in surveys:
                    survey = surveys[layer.node] + survey
                elif terms <= _most_terms(layer):
                    survey.covariance = Covariance(layer, survey.mean_patch)
                if survey.covariance:
                    rows = max(_ROWS_FOR_EACH_TERM * terms, _FEWEST_ROWS)
                    # Each channel has few terms, so a few maps will do.
                    some = x[::4] if matrices.keeps_channels_apart(layer) else x
                    survey.covariance.add(layer, some, -(-rows * len(x) // samples), random)
            surveys[layer.node] = survey
        turn += 1
        del tensors  # So that the next run can reuse their memory. `enumerate` would hold them.
    return {node: each for node, each in surveys.items() if np.isfinite(each.squares).all()}


def _most_terms(layer: Layer) -> int:
    if matrices.is_stem(layer):
        return _MOST_STEM_TERMS
    return _MOST_WINDOW_TERMS if matrices.window_size(layer) > 1 else _MOST_TERMS
