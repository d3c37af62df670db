"""Clipping where quantization loses the least information."""

from functools import cache

import numpy as np
from scipy.special import xlogy

from calib.calibrators.base import Calibrator, Range
from calib.stats import TensorStatistics

_BINS = 2048
_LEVELS = 128
# Candidate thresholds, as numbers of bins to keep, widest first. Smaller steps would be finer than
# the statistics' own bins.
_CANDIDATES = np.arange(_BINS, _LEVELS - 1, -4)


class Entropy(Calibrator):
    """The threshold on magnitudes with the least Kullback-Leibler divergence."""

    def range(self, statistics: TensorStatistics) -> Range:
        low, high = statistics.low, statistics.high
        largest = max(-low, high)
        counts = _magnitude_counts(statistics, largest)
        if low == high or not counts.any():
            return low, high
        divergences = _divergences(counts)
        # Of equally good thresholds the widest clips least.
        kept = _CANDIDATES[np.argmax(divergences <= divergences.min() + 1e-9)]
        threshold = largest * kept / _BINS
        low, high = np.clip([low, high], -threshold, threshold)
        return float(low), float(high)


def _magnitude_counts(statistics: TensorStatistics, largest: float) -> np.ndarray:
    """Even bins of magnitudes. Zero is left out: it is exact at any scale."""
    lower, upper, counts = statistics.bins()
    edges = np.linspace(0, largest, _BINS + 1)
    total = np.zeros(_BINS)
    above, below = upper > 0, np.flatnonzero(lower < 0)[::-1]  # Each from zero outwards.
    for inner, outer, side in ((lower, upper, above), (-upper, -lower, below)):
        if (held := counts[side]).size:
            reached = np.cumsum(held)
            knots = np.column_stack([inner[side], outer[side]]).ravel()
            heights = np.column_stack([reached - held, reached]).ravel()
            total += np.diff(np.interp(edges, knots, heights))
    return total


@cache
def _level_edges() -> np.ndarray:
    """For each candidate, the bins at which each level starts and the last one ends."""
    return -(-_CANDIDATES[:, None] * np.arange(_LEVELS + 1) // _LEVELS)


def _divergences(counts: np.ndarray) -> np.ndarray:
    """KL(P || Q) for every candidate, from running sums.

    P is the kept bins, with all that is clipped added to the last. Q is the kept bins without it,
    merged into levels, and each level spread evenly over the bins that P occupies.
    """

    def running(values: np.ndarray) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(values)])

    p = counts / counts.sum()
    edges = _level_edges()
    last = edges[:, -1] - 1
    q_levels = np.diff(running(p)[edges])
    inside = q_levels.sum(axis=1)
    clipped = np.cumsum(p[::-1])[::-1][last] - p[last]
    occupied = np.diff(running(p > 0)[edges])
    occupied[:, -1] += (p[last] == 0) & (clipped > 0)
    p_levels = q_levels.copy()
    p_levels[:, -1] += clipped

    p_log_p = running(xlogy(p, p))[last] + xlogy(p[last] + clipped, p[last] + clipped)
    q_bins = q_levels / (np.maximum(occupied, 1) * np.maximum(inside, 1e-300)[:, None])
    divergences = p_log_p - xlogy(p_levels, q_bins).sum(axis=1)
    # Clipping nearly everything into one bin makes P equal Q, but is no answer.
    return np.where(clipped < 0.5, divergences, np.inf)
