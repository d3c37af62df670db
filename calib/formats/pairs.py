"""Weights that give the same sums on every CPU.

Without VNNI, x86 multiplies uint8 inputs by int8 weights two at a time, and adds the two products
in 16 bits, where they saturate. No input can make them do so if the two weights sum to at most 128
in size. Few pairs are that large, so a slightly wider scale is enough, and the runtime uses the
same kernels as before.
"""

import math

import numpy as np

LARGEST_PAIR = 32767 // 255
_AT_ONCE = 1024  # Output channels per slice, so that no large matrix is copied whole.


def smallest_paired_scales(weights: np.ndarray, axis: int) -> np.ndarray:
    """For each output, the smallest scale at which no pair's sum exceeds `LARGEST_PAIR`."""
    rows = weights.swapaxes(0, axis)
    parts = (_neighbours(rows[at : at + _AT_ONCE]) for at in range(0, len(rows), _AT_ONCE))
    largest = np.concatenate([np.abs(a + b).max(axis=1, initial=0) for a, b in parts])
    # Rounding adds at most 1 to a pair, so one that is below the limit cannot end above it.
    return largest / np.float32(LARGEST_PAIR - 0.01)


def paired_terms(weights: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices of each pair's first and second weight, in one output's flattened weights."""
    shape = weights.shape[:1] if axis else weights.shape[1:]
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
