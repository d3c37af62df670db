"""Weights that give the same sums on every CPU.

Without VNNI, x86 multiplies uint8 inputs by int8 weights two at a time, and adds the two products
in 16 bits, where they saturate. No input can make them do so if the two weights sum to at most 128
in size. Few pairs are that large, so a slightly wider scale is enough, and the runtime uses the
same kernels as before.
"""

import math

import numpy as np

from calib.graph.rules import Layer
from calib.plan.placement import Placement
from calib.plan.schemes import weight_scales

LARGEST_PAIR = 32767 // 255
_SMALL_DENSE_LAYER = 256 * 256  # weights


def has_pairs(layer: Layer) -> bool:
    """All layers do but depthwise convolutions, whose kernels add in 32 bits."""
    is_depthwise = layer.node.attributes.get_int("group", 1) == layer.channels > 1
    return not (is_depthwise and layer.weights.shape[1] == 1)


def limits_pairs(layer: Layer, placement: Placement) -> bool:
    return placement.paired_weights and has_pairs(layer) and not is_unsigned(layer, placement)


def is_unsigned(layer: Layer, placement: Placement) -> bool:
    """Whether the layer gets uint8 weights, which lose no accuracy but take a slower kernel.

    Where pairs could be limited instead, that is left to layers that take little of the time:
    small dense ones, and those with odd channels, such as a stem, which miss the fast kernel.
    """
    is_dense = layer.weights.ndim == 2
    is_minor = layer.weights.size <= _SMALL_DENSE_LAYER if is_dense else layer.weights.shape[1] % 2
    is_chosen = bool(is_minor) or not placement.paired_weights
    return placement.unsigned_weights and has_pairs(layer) and is_chosen


def layer_scales(layer: Layer, paired: bool) -> np.ndarray:
    """One scale for each output channel. If `paired`, no two neighbours then round to too much."""
    scales = weight_scales(layer.weights, layer.channel_axis)
    if not paired:
        return scales
    first, second = _neighbours(layer.weights.T if layer.channel_axis else layer.weights)
    largest = np.abs(first + second).max(axis=1, initial=0)
    # Rounding adds at most 1 to a pair, so one that is below the limit cannot end above it.
    return np.maximum(scales, largest / np.float32(LARGEST_PAIR - 0.01))


def paired_terms(layer: Layer) -> tuple[np.ndarray, np.ndarray]:
    """The two places of each pair, among one output channel's weights laid flat."""
    shape = layer.weights.shape[:1] if layer.channel_axis else layer.weights.shape[1:]
    first, second = _neighbours(np.arange(math.prod(shape)).reshape(1, *shape))
    return first[0], second[0]


def _neighbours(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The two sides of each pair in an array of [outputs, inputs, *window], as [outputs, pairs]."""
    inputs, window = weights.shape[1], math.prod(weights.shape[2:])
    # Kernels read all the input channels at one place of the window, then go to the next place.
    rows = np.moveaxis(weights, 1, -1).reshape(len(weights), -1)
    if inputs % 2 and window > 1:
        # Some kernels pad an odd channel and others do not, so any two neighbours may be a pair.
        return rows[:, :-1], rows[:, 1:]
    return rows[:, :-1:2], rows[:, 1::2]
