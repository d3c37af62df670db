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
    squares: np.ndarray
    values: int  # In each channel.
    patch_sum: np.ndarray
    patches: int

    @classmethod
    def of(cls, layer: Layer, x: np.ndarray) -> "Survey":
        channels = matrices.input_channels(layer)
        if matrices.spatial_axes(layer):
            maps = x.reshape(len(x), channels, -1)
        else:
            maps = x.reshape(-1, channels, 1)
        low, high = maps.min(axis=0).min(axis=1), maps.max(axis=0).max(axis=1)
        squares = np.einsum("ncp,ncp->c", maps, maps).astype(np.float64)
        return cls(low, high, squares, x.size // channels, *matrices.patch_sum(layer, x))

    def __add__(self, other: "Survey") -> "Survey":
        return Survey(
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.squares + other.squares,
            self.values + other.values,
            self.patch_sum + other.patch_sum,
            self.patches + other.patches,
        )

    def amplified(self, layer: Layer, gains: np.ndarray) -> "Survey":
        """The survey of the same data with each channel multiplied by its gain."""
        patch_sum = self.patch_sum * matrices.by_term(layer, gains)
        low, high, squares = self.low * gains, self.high * gains, self.squares * gains**2
        return Survey(low, high, squares, self.values, patch_sum, self.patches)

    @property
    def peak(self) -> np.ndarray:
        return np.maximum(-self.low, self.high)

    @property
    def power(self) -> np.ndarray:
        return self.squares / self.values

    @property
    def mean_patch(self) -> np.ndarray:
        return self.patch_sum / self.patches
