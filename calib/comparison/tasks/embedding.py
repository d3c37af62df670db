"""Embedding: a vector for each sample, of which only the direction counts."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from calib.comparison import intervals
from calib.comparison.tasks.base import Criterion, Result, Task
from calib.comparison.tasks.neighbours import Recall
from calib.comparison.tasks.steps import FloatRun, Step
from calib.comparison.tasks.views import Answer, View
from calib.errors import OptionError

_NAMED_SO = re.compile(r"embed|hidden_state|pooler|pooled", re.IGNORECASE)
_POOLINGS = ("mean", "first", "last")
# A cosine of 0.98 is an SQNR of 14 dB, close to what an output without a task must have.
_CRITERION = Criterion("cosine", "1 - cosine", 0.02, ceiling=0.05, needs_centred_sqnr=True)


@dataclass(frozen=True)
class Embedding(Task):
    """The cosine with the float vector, and the recall of its 10 nearest neighbours."""

    name = "embedding"

    output: str | None = None  # By default, the worst of those that hold vectors counts.
    pooling: str = "mean"  # How the vectors of a sample's tokens become one.

    def __post_init__(self) -> None:
        if self.pooling not in _POOLINGS:
            raise OptionError(f"pooling is one of {', '.join(_POOLINGS)}, not {self.pooling!r}")

    def is_evident(self, run: FloatRun) -> bool:
        is_named_so = all(map(_NAMED_SO.search, run.names))
        return is_named_so and not run.labelled and bool(self._candidates(run))

    def fit(self, run: FloatRun) -> _Examiner:
        if not (found := self._candidates(run)):
            which = "an output" if self.output is None else f"the output {self.output!r}"
            raise run.misfit(
                self.name, f"{which} of floats, [batch, width] or [batch, tokens, width]"
            )
        named_so = {at: name for at, name in found.items() if _NAMED_SO.search(name)}
        return _Examiner(named_so or found, self.pooling)

    def _candidates(self, run: FloatRun) -> dict[int, str]:
        step = run.first
        return {
            position: name
            for position, name in enumerate(run.names)
            if self.output in (None, name)
            and _as_tokens(step.reference[position], step.batch.samples) is not None
        }


@dataclass(frozen=True)
class _Examiner:
    positions: dict[int, str]
    pooling: str
    criterion: Criterion = _CRITERION

    @property
    def outputs(self) -> list[str]:
        return list(self.positions.values())

    def tally(self) -> _Tally:
        return _Tally(self)

    def view(self, step: Step, sample: int) -> View:
        distance = max(_distances(*pair)[sample] for pair in self.vectors(step))
        return View(Answer(), Answer(), summary=f"cosine {1 - distance:.4f}")

    def vectors(self, step: Step) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each output, the row's and the float model's unit vectors, [samples, width]."""
        pairs = []
        for position in self.positions:
            got, wanted = (_as_tokens(x, step.batch.samples) for x in step.alike(position))
            assert got is not None and wanted is not None
            real = np.isfinite(wanted).all(axis=2)
            pairs.append((self._pooled(got, real), self._pooled(wanted, real)))
        return pairs

    def _pooled(self, tokens: np.ndarray, real: np.ndarray) -> np.ndarray:
        if self.pooling != "mean":
            ranks = real.cumsum(axis=1)
            real = real & (ranks == (1 if self.pooling == "first" else ranks[:, -1:]))
        sums = np.where(real[..., None], tokens, 0).sum(axis=1, dtype=np.float64)
        lengths = np.linalg.norm(sums, axis=1, keepdims=True)
        return sums / np.where(lengths > 0, lengths, 1)


class _Tally:
    def __init__(self, examiner: _Examiner) -> None:
        self._examiner = examiner
        self._recalls = [Recall() for _ in examiner.positions]
        self._distances: list[list[float]] = []  # For each sample, those of each output.

    def update(self, step: Step) -> np.ndarray:
        pairs = self._examiner.vectors(step)
        for recall, pair in zip(self._recalls, pairs, strict=True):
            recall.update(*pair)
        distances = np.stack([_distances(*pair) for pair in pairs], axis=1)
        self._distances += distances.tolist()
        return distances.max(axis=1)

    def result(self) -> Result:
        terms = np.array(self._distances) / len(self._distances)
        drop = float(terms.sum(axis=0).max())
        metrics = {"cosine": 1 - drop}
        if recalls := [value for each in self._recalls if (value := each.value()) is not None]:
            metrics["recall_at_10"] = min(recalls)
        return Result(metrics, drop, intervals.of_statistic(np.max, terms))


def _distances(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """1 minus the cosine. Equal vectors have exactly 0, even those of length 0."""
    distances = np.maximum(1 - (got * wanted).sum(axis=1), 0)
    return np.where((got == wanted).all(axis=1), 0.0, distances)


def _as_tokens(output: np.ndarray, samples: int) -> np.ndarray | None:
    """The output as [samples, tokens, width], or `None` if it holds no vectors."""
    if samples == 1 and output.ndim == 1:
        output = output[None]
    while output.ndim > 2 and output.shape[-1] == 1:  # As global pooling leaves them.
        output = output[..., 0]
    if output.dtype.kind != "f" or output.ndim not in (2, 3) or len(output) != samples:
        return None
    return output.reshape(samples, -1, output.shape[-1]) if output.shape[-1] > 1 else None
