"""The arithmetic that turns a transposed convolution into a plain one.

Output pixels that are a stride apart use the same taps. So one plain convolution computes every
phase of the stride as channels of its own, with no inserted zeros, and a copy interleaves them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Slide(NamedTuple):
    """How a window moves along one axis."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0  # Padding, or what a transposed convolution crops.
    after: int = 0  # Likewise. A transposed convolution's `output_padding` is taken off it.

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


class Phased(NamedTuple):
    """One axis of a transposed convolution, as a plain one."""

    slide: Slide
    phases: int
    skipped: int  # How many of the interleaved outputs are dropped at the start,
    excess: int  # and at the end.


def by_phase(transposed: Slide) -> Phased:
    size, stride, dilation, before, after = transposed
    plain = Slide(size, 1, dilation) if stride == 1 else Slide(-(-transposed.span // stride))
    unwanted = min(before // stride, plain.span - 1)  # Positions that would be cropped whole.
    reach = transposed.span - after - stride  # How far the output extends past the last stride.
    plain = plain._replace(before=plain.span - 1 - unwanted, after=max(-(-reach // stride), 0))
    return Phased(plain, stride, before - unwanted * stride, plain.after * stride - reach)


def taps_by_phase(weights: np.ndarray, groups: int, window: Sequence[Slide]) -> np.ndarray:
    """The plain convolution's weights, whose outputs are ordered by group, phase and channel.

    Those that are given are [outputs, inputs of a group, *window].
    """
    taps = weights.reshape(groups, 1, -1, *weights.shape[1:])  # The second axis is for phases.
    for axis, slide in enumerate(window, start=4):
        size = by_phase(slide).slide.size
        given = np.moveaxis(taps, axis, -1)
        spread = np.zeros((*given.shape[:-1], size * slide.stride), taps.dtype)
        spread[..., : slide.span : slide.dilation if slide.stride > 1 else 1] = given
        phases = np.moveaxis(spread.reshape(*given.shape[:-1], size, slide.stride), -1, 2)
        taps = np.moveaxis(phases.reshape(groups, -1, *phases.shape[3:])[..., ::-1], -1, axis)
    return taps.reshape(-1, *taps.shape[3:])


def for_each_phase(by_channel: np.ndarray, groups: int, window: Sequence[Slide]) -> np.ndarray:
    """One number for each output of `taps_by_phase`, given one for each channel."""
    phases = math.prod(slide.stride for slide in window)
    return np.tile(by_channel.reshape(groups, -1), phases).ravel()
