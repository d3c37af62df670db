"""Weights in blocks: each run of them along the axis that is summed over has its own scale."""

import ml_dtypes
import numpy as np


def block_extremes(weights: np.ndarray, axis: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest weight of each block. The last block may be short."""
    rows = np.moveaxis(weights, axis, 0)
    blocks = [rows[start : start + size] for start in range(0, len(rows), size)]
    lows, highs = [x.min(axis=0) for x in blocks], [x.max(axis=0) for x in blocks]
    return np.stack(lows, axis), np.stack(highs, axis)


def spread(scales: np.ndarray, axis: int, size: int, length: int) -> np.ndarray:
    """Repeat each block's scale for each of its weights, `length` in all along the axis."""
    return scales.take(np.arange(length) // size, axis)


def in_half_precision(scales: np.ndarray) -> np.ndarray:
    """The nearest float32 scales that fit in 16 bits, so that kernels may read half the bytes.

    bfloat16 holds them all, and float16 those of any usual size.
    """
    return scales.astype(ml_dtypes.bfloat16).astype(np.float32)


def smallest_exact(scales: np.ndarray) -> np.ndarray:
    """The scales as float16 if that changes none of them, and else as they are."""
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16)
    return halves if np.array_equal(halves, scales) else scales
