"""The covariance of a layer's input, which says how weight errors affect its output."""

import numpy as np
from scipy.linalg import blas

from calib.graph.rules import Layer
from calib.refine import matrices
from calib.refine.constants import bias_slot

# Where the data happened not to vary, the covariance says that a weight's error does no harm, and
# rounding would pile errors up there. Adding to the diagonal makes every error cost something:
# a fixed share of the mean variance, and a further share that grows when there are few patches.
_DAMPING, _DAMPING_WHEN_SCARCE = 0.01, 0.05


class Covariance:
    """The covariance of a layer's input patches. It is centred only if the layer has a bias."""

    def __init__(self, layer: Layer, mean_patch: np.ndarray) -> None:
        self.has_bias = bias_slot(layer) is not None
        # Summing about a guess of the mean keeps float32 precise enough.
        self._centre = mean_patch.astype(np.float32) * self.has_bias
        groups, _, terms = mean_patch.shape
        self._products = np.zeros((groups, terms, terms), np.float32)
        self._sum, self._rows = np.zeros(mean_patch.shape), 0

    def add(self, layer: Layer, x: np.ndarray, most: int, random: np.random.Generator) -> None:
        if not x.size:
            return
        rows = matrices.patches(layer, x, most, random) - self._centre
        self._sum += rows.sum(axis=1, keepdims=True)
        self._rows += rows.shape[1]
        if len(rows) > 1:
            self._products += rows.swapaxes(1, 2) @ rows
        else:  # In place, and only the lower triangle.
            blas.ssyrk(1.0, rows[0].T, beta=1.0, c=self._products[0].T, overwrite_c=True)

    def amplify(self, by_term: np.ndarray) -> None:
        """Update in place, as if each term of the data had been multiplied by its factor."""
        self._centre *= by_term
        self._sum *= by_term
        self._products *= by_term * by_term.swapaxes(1, 2)

    @property
    def mean_patch(self) -> np.ndarray:
        return self._centre + self._sum / max(self._rows, 1)

    def factorise(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The terms by rising variance, and the unit-diagonal Cholesky factor in that order."""
        if not np.isfinite(self._products).all():
            return None
        products = np.tril(self._products)
        products += np.tril(products, -1).swapaxes(1, 2)
        if self.has_bias:  # Correct for the error in the guessed mean.
            missed = (self._sum / max(self._rows, 1) ** 0.5).astype(np.float32)
            products -= missed * missed.swapaxes(1, 2)
        power = products.diagonal(axis1=1, axis2=2)
        order = np.argsort(power.sum(axis=0), kind="stable")
        level = power.mean(axis=1)[:, None, None]
        products = products.take(order, axis=1).take(order, axis=2)
        products /= np.where(level > 0, level, 1)
        diagonal, scarcity = np.arange(len(order)), len(order) / max(self._rows, 1)
        products[:, diagonal, diagonal] += _DAMPING + _DAMPING_WHEN_SCARCE * scarcity
        try:
            factor = np.linalg.cholesky(products)
        except np.linalg.LinAlgError:
            return None
        factor /= factor[:, None, diagonal, diagonal]
        return order, factor
