"""Lay out weights and per-channel values at compile time, in the order the kernels read them."""

import numpy as np

from calib.backends.tvm.kernels.instructions import Dot


def pad_to_multiple(values: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    widths = [(0, 0)] * values.ndim
    widths[axis] = (0, -values.shape[axis] % multiple)
    return np.pad(values, widths) if any(widths[axis]) else values


def pack_panels(matrices: np.ndarray, dot: Dot) -> np.ndarray:
    """[matrix, output, input] to [matrix, panel, step, output in the panel, input in the step].

    A panel holds the weights of one register tile. Zeros fill the last panel and the last step.
    """
    padded = pad_to_multiple(pad_to_multiple(matrices, 1, dot.width), 2, dot.depth)
    count, outputs, inputs = padded.shape
    split = padded.reshape(count, outputs // dot.width, dot.width, inputs // dot.depth, dot.depth)
    return split.swapaxes(2, 3).astype(dot.stored_type, order="C")


def overlapping(values: np.ndarray, axis: int, size: int) -> np.ndarray:
    """Whole runs of `size` along an axis that is no shorter. The last overlaps the one before."""
    length = values.shape[axis]
    if length % size == 0:
        return values
    starts = np.minimum(np.arange(0, length, size), length - size)
    return values.take(np.add.outer(starts, np.arange(size)).ravel(), axis)
