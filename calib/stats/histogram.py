"""A histogram that needs no range in advance, and merges exactly in any order."""

from dataclasses import dataclass, field

import numpy as np

# A bin is the floats that share their sign, their exponent and 8 bits of mantissa, so it is at
# most 0.4% as wide as the values in it are large.
_DROPPED_BITS = 15
_BINS = 1 << (32 - _DROPPED_BITS)
_SIGN = _BINS // 2
_SORT_BELOW = 4096  # For fewer values, sorting beats clearing every bin.


@dataclass(frozen=True, eq=False)
class Histogram:
    """Counts of float32 values by their leading bits. Only bins that were hit are held."""

    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint32))
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @classmethod
    def of(cls, values: np.ndarray, weight: float = 1.0) -> "Histogram":
        """Count finite float32 values, each `weight` times."""
        bits = values.view(np.uint32)
        leading = np.right_shift(bits, _DROPPED_BITS, dtype=np.intp).ravel()
        if leading.size < _SORT_BELOW:
            keys, counts = np.unique(leading, return_counts=True)
        else:
            dense = np.bincount(leading)
            keys = np.flatnonzero(dense != 0)
            counts = dense[keys]
        return cls(keys.astype(np.uint32), counts * float(weight))

    def __add__(self, other: "Histogram") -> "Histogram":
        keys = np.concatenate([self.keys, other.keys])
        if not keys.size:
            return self
        order = np.argsort(keys, kind="stable")  # Linear, since both halves are sorted.
        keys = keys[order]
        starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
        counts = np.add.reduceat(np.concatenate([self.counts, other.counts])[order], starts)
        return Histogram(keys[starts], counts)

    def rectified(self) -> "Histogram":
        """The counts after a Relu."""
        negative = self.keys >= _SIGN
        zeros = Histogram(np.zeros(1, np.uint32), self.counts[negative].sum(keepdims=True))
        return Histogram(self.keys[~negative], self.counts[~negative]) + zeros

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
