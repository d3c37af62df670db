"""How far a language model's logits are from the float model's.

Their SQNR says little of the text that comes out: most of the signal lies in the logits of tokens
that are never chosen. So the probabilities are compared too, by their Kullback-Leibler divergence.
"""

from dataclasses import dataclass, field

import numpy as np

from calib.metrics import Sqnr
from calib.stats.masks import MASKED

_VALUES_AT_ONCE = 2**18  # Logits are processed in chunks of this size, which fit the CPU cache.


@dataclass
class NextTokens:
    """Running totals over tokens.

    A token whose logits are all masked is padding, and is skipped.
    """

    plain: Sqnr = field(default_factory=Sqnr)
    centred: Sqnr = field(default_factory=Sqnr)
    tokens: int = 0
    _divergence: float = 0.0

    @property
    def divergence(self) -> float:
        """The mean KL divergence per token, in nats. Perplexity grows by about that fraction."""
        return max(self._divergence, 0) / max(self.tokens, 1)

    def add(self, got: np.ndarray, wanted: np.ndarray) -> None:
        got, wanted = (x.reshape(-1, x.shape[-1]) for x in (got, wanted))
        real = np.flatnonzero(wanted.max(axis=1) > MASKED)
        step = max(_VALUES_AT_ONCE // wanted.shape[1], 1)
        for start in range(0, len(real), step):
            rows = real[start : start + step]
            some, exact = (x[rows].astype(np.float32, copy=False) for x in (got, wanted))
            if not (allowed := exact.min(axis=0) > MASKED).all():
                some, exact = some[:, allowed], exact[:, allowed]
            with np.errstate(all="ignore"):
                self._add_rows(some - exact, exact)

    def _add_rows(self, error: np.ndarray, exact: np.ndarray) -> None:
        _count(self.plain, error, exact)
        error, exact = (x - x.mean(axis=1, keepdims=True) for x in (error, exact))
        _count(self.centred, error, exact)
        (chances, total), (_, disturbed_total) = _softmax(exact), _softmax(exact + error)
        each = disturbed_total - total - np.einsum("tv,tv->t", chances, error)
        self._divergence += float(np.nan_to_num(each, nan=np.inf).sum())
        self.tokens += len(exact)


def _count(ratio: Sqnr, error: np.ndarray, exact: np.ndarray) -> None:
    ratio.signal += float(np.vdot(exact, exact))
    ratio.noise += float(np.vdot(error, error))
    ratio.values += exact.size


def _softmax(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's softmax and log-sum-exp."""
    top = logits.max(axis=1, keepdims=True)
    powers = np.exp(logits - top)
    total = powers.sum(axis=1, keepdims=True)
    return powers / total, (top + np.log(total, dtype=np.float64))[:, 0]
