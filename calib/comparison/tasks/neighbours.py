"""How many of each vector's nearest neighbours survive quantization."""

from __future__ import annotations

import numpy as np

_NEIGHBOURS = 10
_POOL = 1000  # Neighbours are sought among this many samples at a time, so memory stays flat.
_TIE = 1e-6  # Copies of one sample are equally good neighbours.


class Recall:
    """The share of the quantized vectors' nearest neighbours that are also the float vectors'."""

    def __init__(self) -> None:
        self._pool: list[np.ndarray] = []
        self._total, self._pools = 0.0, 0

    def update(self, got: np.ndarray, wanted: np.ndarray) -> None:
        """Both hold a unit vector for each sample."""
        for pair in np.stack([got, wanted], axis=1).astype(np.float32):
            self._pool.append(pair)
            if len(self._pool) == _POOL:
                self._total, self._pools = self._total + self._of_pool(), self._pools + 1
                self._pool = []

    def value(self) -> float | None:
        """A smaller pool is easier, so it counts only if there is no full one."""
        if self._pools:
            return self._total / self._pools
        return self._of_pool() if len(self._pool) > _NEIGHBOURS + 1 else None

    def _of_pool(self) -> float:
        got, wanted = (_similarities(x) for x in np.stack(self._pool, axis=1))
        found = np.argpartition(got, -_NEIGHBOURS, axis=1)[:, -_NEIGHBOURS:]
        farthest = np.partition(wanted, -_NEIGHBOURS, axis=1)[:, [-_NEIGHBOURS]]
        return float((np.take_along_axis(wanted, found, axis=1) >= farthest - _TIE).mean())


def _similarities(vectors: np.ndarray) -> np.ndarray:
    similarities = vectors @ vectors.T
    np.fill_diagonal(similarities, -np.inf)
    return similarities
