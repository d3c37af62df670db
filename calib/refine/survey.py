"""What each layer's input looks like, channel by channel."""

from dataclasses import dataclass

import numpy as np

from calib.graph.rules import Layer
from calib.refine import matrices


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

    @classmethod
    def of(cls, layer: Layer, x: np.ndarray, turn: int) -> "Survey":
        """The survey of one batch. An odd sample goes to each half in `turn`."""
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
        )

    def amplified(self, layer: Layer, gains: np.ndarray) -> "Survey":
        """The survey of the same data with each channel multiplied by its gain."""
        patch_sum = self.patch_sum * matrices.by_term(layer, gains)
        extremes = self.low * gains, self.high * gains, self.half_peaks * gains
        return Survey(*extremes, self.squares * gains**2, self.values, patch_sum, self.patches)

    @property
    def power(self) -> np.ndarray:
        return self.squares / self.values

    @property
    def mean_patch(self) -> np.ndarray:
        return self.patch_sum / self.patches
