"""Drift: how a layer's input changes once the layers before it are quantized.

The layer's weights can undo a part of the drift: they are first fitted, by least squares, to give
the float model's output from the drifted input. Only then are they rounded.
"""

import numpy as np
from scipy import linalg
from scipy.linalg import blas

from calib.refine.tokens import hushing

# Few rows make terms seem to vary together that do not. So each term's variance is raised by a
# fixed share of itself, and by a further share that grows as rows get scarce.
_DAMPING, _DAMPING_WHEN_SCARCE = 0.01, 0.6
# A term with little variance here may have more on other data, so this share of the median is
# added.
_FLOOR = 0.3


class Moments:
    """Running sums for the covariance of a layer's input, with itself and with its drift."""

    def __init__(self, terms: int) -> None:
        self._products = np.zeros((terms, terms), np.float32, order="F")  # The lower triangle.
        self._with_drift = np.zeros((terms, terms), np.float32, order="F")
        self._sums, self._weight = np.zeros((2, terms)), 0.0
        self._centre: np.ndarray | None = None
        self.rows = 0

    def add(self, exact: np.ndarray, drifted: np.ndarray) -> None:
        factors = hushing(exact)
        if self._centre is None:  # Summing about a guess of the mean keeps float32 precise enough.
            self._centre = np.average(drifted, axis=0, weights=factors[:, 0] ** 2)
        rows, drift = (drifted - self._centre) * factors, (exact - drifted) * factors
        blas.ssyrk(1.0, rows.T, beta=1.0, c=self._products, lower=True, overwrite_c=True)
        if drift.any():
            blas.sgemm(1.0, rows.T, drift.T, 1.0, self._with_drift, trans_b=True, overwrite_c=True)
        self._sums += [factors[:, 0] @ rows, factors[:, 0] @ drift]
        self._weight += float(np.square(factors).sum())
        self.rows += len(rows)

    @property
    def is_usable(self) -> bool:
        sums = (self._products, self._with_drift)
        return self.rows > 0 and all(np.isfinite(each).all() for each in sums)

    @property
    def mean(self) -> np.ndarray:
        return (self._centre + self._sums[0] / self._weight).astype(np.float32)

    @property
    def mean_drift(self) -> np.ndarray:
        return (self._sums[1] / self._weight).astype(np.float32)

    def covariance(self, has_bias: bool, floor: float = 0.0) -> np.ndarray:
        """The damped covariance, which is centred only if the layer has a bias.

        `floor` adds that multiple of the median variance to the diagonal.
        """
        matrix = np.tril(self._products)
        matrix += np.tril(matrix, -1).T
        missed = (self._sums[0] / self._weight**0.5).astype(np.float32)
        matrix -= np.outer(missed, missed)
        matrix /= self._weight
        variance, mean = np.maximum(matrix.diagonal(), 0), self.mean
        usual = np.median(variance[variance > 0]) if variance.any() else np.mean(mean**2) or 1.0
        share = _DAMPING + _DAMPING_WHEN_SCARCE * len(matrix) / self.rows
        added = share * (variance + _FLOOR * usual) + floor * usual
        if not has_bias:
            matrix += np.outer(mean, mean)
            added += 1e-4 * mean**2  # Or float32 would lose the variance beside the mean.
        matrix[np.diag_indices_from(matrix)] += added
        return matrix

    def correction(
        self, weights: np.ndarray, has_bias: bool, order: np.ndarray, factor: np.ndarray
    ) -> np.ndarray:
        """The least-squares change to weights of [terms, outputs] that undoes the drift.

        `factor` is the Cholesky factor of the covariance, in `order`.
        """
        missed = (self._sums[0] / self._weight).astype(np.float32)
        mean = -missed if has_bias else self.mean - missed
        pull = self._with_drift @ weights / np.float32(self._weight)
        pull += np.outer(mean, self.mean_drift @ weights)
        pull[order] = linalg.cho_solve((factor, True), pull[order], check_finite=False)
        return pull
