"""Finding the output that classifies, from what the float model gave."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from calib.comparison.labels import LabelFit
from calib.data import Batch
from calib.errors import DataError
from calib.metrics import answers, class_indices, class_scores

# A winner this far ahead of the next logit is 98% sure. A model whose winners lead by more on
# average is overconfident, or its scores are on another scale, so they are scaled down to this.
_LONGEST_LEAD = 4.0
_FINITE = 1e30


@dataclass(frozen=True)
class Classifier:
    """An output that has a row of scores for each sample, or the number of its class."""

    position: int
    name: str
    temperature: float = 1.0
    decisive: bool = False  # Whether one score stands out, which it does not in an embedding.
    proven: bool = False  # Whether labels show that it classifies.

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        logits = _logits(scores) / self.temperature
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)


def find_classifier(
    results: Iterable[Batch], names: Sequence[str], use_labels: bool
) -> Classifier | None:
    """`results` hold the float model's outputs. Labels that fit none of them are refused."""
    candidates = [_Candidate(position, name) for position, name in enumerate(names)]
    for batch in results:
        labels = batch.labels if use_labels else None
        outputs, samples = batch.inputs, batch.samples
        candidates = [x for x in candidates if x.add(outputs[x.position], labels, samples)]
    if use_labels:
        return _best_for_labels(candidates)
    scored = [each.classifier() for each in candidates if each.width]
    first = next((each for each in scored if each.position == 0), None)
    return next((each for each in scored if each.decisive), first)


def true_classes(labels: np.ndarray, output: np.ndarray, samples: int) -> np.ndarray:
    """The class that the labels give each sample."""
    if output.dtype.kind == "f":
        return class_indices(labels, output.reshape(samples, -1))
    return labels.reshape(samples)


@dataclass
class _Candidate:
    """One output's sums so far."""

    position: int
    name: str
    width: int | None = None  # How many scores a sample has; 0 for the number of a class.
    samples: int = 0
    leads: float = 0.0  # Of each winner over the next score.
    spreads: float = 0.0
    fit: LabelFit = field(default_factory=LabelFit)
    misfit: DataError | None = None

    def add(self, output: np.ndarray, labels: np.ndarray | None, samples: int) -> bool:
        """Whether the output can still be a classifier's."""
        if (scores := class_scores(output, samples)) is not None:
            logits = _logits(scores)
            self.leads += float(np.diff(np.partition(logits, -2, axis=1)[:, -2:]).sum())
            self.spreads += float(logits.std(axis=1).sum())
        elif not (_is_one_number_each(output, samples) and _is_one_number_each(labels, samples)):
            return False
        width = 0 if scores is None else scores.shape[1]
        if self.width not in (None, width):
            return False
        self.width, self.samples = width, self.samples + samples
        if labels is not None and self.misfit is None:
            try:
                self.fit.add(answers(output, samples), true_classes(labels, output, samples))
            except DataError as error:
                self.misfit = error
        return True

    def classifier(self) -> Classifier:
        # Of n random normal numbers, the largest leads by about their spread over sqrt(2 ln n).
        lead_by_chance = self.spreads / math.sqrt(2 * math.log(self.width or 2))
        return Classifier(
            self.position,
            self.name,
            temperature=max(self.leads / self.samples / _LONGEST_LEAD, 1.0),
            decisive=self.leads > 2 * lead_by_chance,
            proven=bool(self.fit.pairs) and self.fit.beats_guessing(self.width),
        )


def _best_for_labels(candidates: Sequence[_Candidate]) -> Classifier | None:
    if not candidates:
        return None
    best = max(candidates, key=lambda x: (x.misfit is None, x.fit.hits, bool(x.width)))
    if best.misfit is not None:
        raise best.misfit
    best.fit.refuse_if_near_chance(best.name, best.width)
    return best.classifier()


def _is_one_number_each(values: np.ndarray | None, samples: int) -> bool:
    return values is not None and values.dtype.kind in "biu" and values.size == samples


def _logits(scores: np.ndarray) -> np.ndarray:
    """Scores are taken for logits, unless they are probabilities."""
    wide = scores.astype(np.float64).clip(-_FINITE, _FINITE)
    if wide.min() >= 0 and np.allclose(wide.sum(axis=1), 1, atol=0.01):
        return np.log(np.maximum(wide, 1 / _FINITE))
    return wide
