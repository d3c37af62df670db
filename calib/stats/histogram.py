"""A histogram that needs no range in advance, and merges exactly in any order."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

# A bin is the floats that share their sign, their exponent and 8 bits of mantissa, so it is at
# most 0.4% as wide as the values in it are large.
_DROPPED_BITS = 15
_BINS = 1 << (32 - _DROPPED_BITS)
_SIGN = _BINS // 2
_SORT_BELOW = 4096  # For fewer values, sorting beats clearing every bin.
_COUNT_ABOVE = 2**15  # For more values, a histogram is much smaller than their keys.
_MOST_PARTS = 8


@dataclass(frozen=True, eq=False)
class Histogram:
    """Counts of float32 values by their leading bits. Only bins that were hit are held."""

    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint32))
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @classmethod
    def of(cls, values: np.ndarray, weight: float = 1.0) -> "Histogram":
        """Count finite float32 values, each `weight` times."""
        tally = Tally()
        tally.add(count(values, weight))
        return tally.histogram()

    def __add__(self, other: "Histogram") -> "Histogram":
        keys = np.concatenate([self.keys, other.keys])
        if not keys.size:
            return self
        order = np.argsort(keys, kind="stable")  # Linear, since both halves are sorted.
        keys = keys[order]
        starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
        counts = np.add.reduceat(np.concatenate([self.counts, other.counts])[order], starts)
        return Histogram(keys[starts], counts)

    def rectified(self, ceiling: float) -> "Histogram":
        """The counts after a Clip from zero to `ceiling`."""
        [top] = _keys(np.array([ceiling], np.float32))
        tally = Tally()
        keys = np.where(self.keys >= _SIGN, np.uint32(0), np.minimum(self.keys, top))
        tally.add(Counts(keys, self.counts))
        return tally.histogram()

    def bins(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The lower edges, upper edges and counts, from the lowest value to the highest."""
        held = self.counts > 0
        keys, counts = self.keys[held], self.counts[held]
        magnitude = keys % np.uint32(_SIGN)
        inner, outer = (
            ((magnitude << np.uint32(_DROPPED_BITS)) | np.uint32(low_bits))
            .view(np.float32)
            .astype(np.float64)
            for low_bits in (0, (1 << _DROPPED_BITS) - 1)
        )
        outer[magnitude == 0] = 0.0
        negative = keys >= _SIGN
        lower, upper = np.where(negative, -outer, inner), np.where(negative, -inner, outer)
        order = np.argsort(lower, kind="stable")
        return lower[order], upper[order], counts[order]


class Counts(NamedTuple):
    """Keys of bins, in any order and perhaps repeated, and how much each of them counts."""

    keys: np.ndarray
    weights: np.ndarray | float


def count(values: np.ndarray, weight: float) -> Counts:
    """The bins of finite float32 values, in a form that is never much larger than a histogram."""
    # Fractions that are added one at a time may fail to cancel.
    if values.size <= _COUNT_ABOVE and float(weight).is_integer():
        return Counts(_keys(values).ravel(), float(weight))
    dense = np.bincount(_keys(values, np.intp).ravel())
    keys = np.flatnonzero(dense != 0)
    return Counts(keys.astype(np.uint32), dense[keys] * float(weight))


class Tally:
    """Adds up many small `Counts`. A few wait, to share the cost of scanning every bin."""

    def __init__(self) -> None:
        self._parts = [Counts(np.zeros(0, np.uint32), np.zeros(0))]

    def add(self, counts: Counts) -> None:
        # A copy, since the C library never takes back what the thread that made them has freed.
        self._parts.append(counts._replace(keys=counts.keys.copy()))
        if len(self._parts) > _MOST_PARTS:
            self.histogram()

    def histogram(self) -> Histogram:
        """All that was added so far."""
        if sum(part.keys.size for part in self._parts) < _SORT_BELOW:
            every = np.concatenate([part.keys for part in self._parts])
            weights = [np.full(part.keys.shape, part.weights) for part in self._parts]
            keys, places = np.unique(every, return_inverse=True)
            counts = np.bincount(places, np.concatenate(weights)).astype(np.float64)
            keys, counts = keys[counts != 0], counts[counts != 0]
        else:
            dense = np.zeros(_BINS)
            for part in self._parts:
                np.add.at(dense, part.keys.astype(np.intp), part.weights)
            hit = np.flatnonzero(dense != 0)
            keys, counts = hit.astype(np.uint32), dense[hit]
        self._parts = [Counts(keys, counts)]
        return Histogram(keys, counts)


def _keys(values: np.ndarray, dtype: type = np.uint32) -> np.ndarray:
    return np.right_shift(values.view(np.uint32), _DROPPED_BITS, dtype=dtype)
