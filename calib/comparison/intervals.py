"""95% confidence intervals, each as `[low, high]`."""

import math
from collections.abc import Callable, Sequence

import numpy as np

_QUANTILE = 0.975
_RESAMPLES = 1000
_Z = 1.959963984540054  # The normal distribution's.


def of_share(hits: int, samples: int) -> list[float]:
    """Wilson's score interval, which holds up with few samples and near 0 and 1."""
    centre = (hits + _Z**2 / 2) / (samples + _Z**2)
    reach = _Z * math.sqrt(hits * (samples - hits) / samples + _Z**2 / 4) / (samples + _Z**2)
    return [centre - reach if hits else 0.0, centre + reach if hits < samples else 1.0]


def of_paired_drop(lost: int, gained: int, samples: int) -> list[float]:
    """Bonett and Price's interval. Only samples that one model alone gets right tell them apart."""
    down, up = (lost + 1) / (samples + 2), (gained + 1) / (samples + 2)
    reach = _Z * math.sqrt((down + up - (down - up) ** 2) / (samples + 2))
    return [max(down - up - reach, -1.0), min(down - up + reach, 1.0)]


def of_mean_share(total: float, squares: float, samples: int) -> list[float]:
    """The normal interval for a mean of values from 0 to 1, given their sum and that of squares."""
    if samples < 2:
        return [0.0, 1.0]
    mean = total / samples
    reach = _Z * math.sqrt(max(squares / samples - mean**2, 0.0) / (samples - 1))
    return [max(mean - reach, 0.0), min(mean + reach, 1.0)]


def of_speed(fps: float, rounds: Sequence[Sequence[float]]) -> list[float] | None:
    """Student's interval, from the logarithms of the rounds' median times.

    The runs of a round share the machine's mood, so only rounds count as independent.
    """
    from scipy.special import stdtrit

    if len(rounds) < 2:
        return None
    error = np.log(np.median(rounds, axis=1)).std(ddof=1) / math.sqrt(len(rounds))
    factor = math.exp(stdtrit(len(rounds) - 1, _QUANTILE) * error)
    return [fps / factor, fps * factor]


def of_statistic(statistic: Callable[[np.ndarray], float], terms: np.ndarray) -> list[float] | None:
    """The bootstrap interval of a function of sums, such as a difference of two error rates.

    `terms` has a row for each sample, and `statistic` gets the sums of its columns. With both
    models' terms in one row, the interval is paired. One sample gives none.
    """
    samples = len(terms)
    if samples < 2:
        return None
    draws = np.random.default_rng(0)
    values = [
        statistic(np.bincount(draws.integers(samples, size=samples), minlength=samples) @ terms)
        for _ in range(_RESAMPLES)
    ]
    finite = [value for value in values if math.isfinite(value)]
    return np.quantile(finite, [1 - _QUANTILE, _QUANTILE]).tolist() if finite else None
