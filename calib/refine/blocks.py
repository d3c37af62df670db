"""Compensated rounding of one matrix whose weights have a scale for each block.

As in rounding.py, terms are rounded from the highest variance to the lowest, and each compensates
for the errors before it. Blocks stay together in that order, so each block's scale can be chosen
for its already compensated weights.
"""

import numpy as np

from calib.formats import Format
from calib.formats.blocks import in_half_precision

# The scale search maps a block's largest weight to each of these levels. Beyond -8 or 7 it is
# clipped, which gives the other weights smaller steps.
_REACHES: tuple[float, ...] = (-9.5, -9.0, -8.6, -8.3, -8.0, -7.7, -7.4, -7.0, 7.0, 7.4)
# The same without negative scales, as multiples of the last level.
_POSITIVE_REACHES: tuple[float, ...] = (0.9, 0.95, 1.0, 1.05, 1.1, 1.2)
_SMALLEST_SCALE = 2.0**-60


def rounding_order(power: np.ndarray, size: int) -> list[np.ndarray]:
    """The indices of each block's terms. Blocks, and the terms in each, go by rising power."""
    blocks = np.split(np.arange(len(power)), range(size, len(power), size))
    blocks.sort(key=lambda terms: power[terms].mean())
    return [terms[np.argsort(power[terms], kind="stable")] for terms in blocks]


def round_blocks(
    weights: np.ndarray, blocks: list[np.ndarray], factor: np.ndarray, format: Format
) -> tuple[np.ndarray, np.ndarray]:
    """Quantize weights of [terms, outputs], and return the integers and scales.

    `factor` is the Cholesky factor of the input's covariance, in the order of `blocks`.
    """
    assert format.block_size
    diagonal, (least, most) = factor.diagonal(), format.levels
    integers = np.empty(weights.shape, np.int8)
    scales = np.empty((len(blocks), weights.shape[1]), np.float32)
    errors, end = np.empty(weights.shape, np.float32), len(weights)
    for terms in reversed(blocks):
        start = end - len(terms)
        carries = np.ascontiguousarray((factor[start:, start:end] / diagonal[start:end]).T)
        exact = weights[terms]
        wanted = exact + carries[:, len(terms) :] @ errors[end:]
        scale = search_scales(wanted, diagonal[start:end] ** 2, format)
        own, inverse = errors[start:end], 1 / scale
        for term in reversed(range(len(terms))):
            steps = wanted[term]
            steps += carries[term, term + 1 : len(terms)] @ own[term + 1 :]
            steps *= inverse
            np.maximum(np.minimum(np.rint(steps, out=steps), most, out=steps), least, out=steps)
            np.subtract(exact[term], steps * scale, out=own[term])
        integers[terms], scales[terms[0] // format.block_size] = wanted, scale
        end = start
    return integers, scales


def search_scales(block: np.ndarray, importance: np.ndarray, format: Format) -> np.ndarray:
    """For each output, the scale with the least error, given what an error costs in each term."""
    (least, most), low, high = format.levels, block.min(axis=0), block.max(axis=0)
    if format.positive_scales:
        peak, reaches = np.maximum(low / least, high / most), _POSITIVE_REACHES
    else:
        peak, reaches = np.where(-low >= high, low, high), _REACHES
    # A block of zeros takes any scale, and one of the usual size fits in 16 bits like the others.
    peak[np.abs(peak) < _SMALLEST_SCALE] = max(np.abs(peak).max(), _SMALLEST_SCALE)
    relative, importance = block / peak, importance / importance.max()
    best, explained = np.full_like(peak, 1 / reaches[0]), np.zeros_like(peak)
    levels, products = np.empty_like(relative), np.empty_like(relative)
    for reach in reaches:
        np.rint(np.multiply(relative, reach, out=levels), out=levels).clip(least, most, out=levels)
        # Least squares gives the best scale for these levels, and the power that they then explain.
        along = importance @ np.multiply(levels, relative, out=products)
        scale = along / np.maximum(importance @ np.square(levels, out=products), 1e-30)
        np.copyto(best, scale, where=scale * along > explained)
        np.maximum(explained, scale * along, out=explained)
    return in_half_precision(best * peak)
