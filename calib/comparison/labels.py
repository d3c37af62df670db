"""Whether labels fit the float model. If it is near chance on them, INT8 has nothing to lose."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from calib.comparison import intervals
from calib.errors import DataError
from calib.text import counted

_NEAR = 0.02  # With many samples, a sliver above chance would count as classifying.
ENOUGH_SAMPLES = 20  # Fewer samples may all be hard ones, or views of one.
_ADVICE = "Check the preprocessing, the classes' order, and the pairing of labels and samples."


@dataclass
class LabelFit:
    """How often the float model gave each answer for each label.

    `classes` is how many the model has; where that is not known, those that occur count.
    """

    pairs: Counter[tuple[int, int]] = field(default_factory=Counter)

    def add(self, answers: np.ndarray, labels: np.ndarray) -> None:
        self.pairs.update(zip(answers.tolist(), labels.tolist(), strict=True))

    @property
    def hits(self) -> int:
        return self._hits_with_offset(0)

    def beats_guessing(self, classes: int | None) -> bool:
        """Also guessing that knows the common labels, as a model with one answer for all may."""
        answers, labels = self._totals(0), self._totals(1)
        samples = self.pairs.total()
        informed = sum(count * labels[x] for x, count in answers.items()) / samples**2
        return self._is_above(max(informed, self._chance(classes)), self.hits)

    def refuse_if_near_chance(self, output: str, classes: int | None) -> None:
        """Few samples are let through unless they show a cause. They exempt no output."""
        chance, samples = self._chance(classes), self.pairs.total()
        _, at_best = intervals.of_share(self.hits, samples)
        if self._is_above(chance, self.hits) or at_best >= (1 + chance) / 2:
            return
        cause = self._likely_cause(chance)
        if cause is None and samples < ENOUGH_SAMPLES:
            return
        raise DataError(
            f"the labels do not fit the float model: its output {output!r} gets {self.hits} of"
            f" {counted(samples, 'sample')} right, and chance would get {chance:.1%}."
            f" {cause or _ADVICE} If the output is not meant to pick these classes, pass"
            " a metric, or use_labels=False (--no-labels)"
        )

    def _likely_cause(self, chance: float) -> str | None:
        samples = self.pairs.total()
        offset = max((-1, 1), key=self._hits_with_offset)
        shifted = self._hits_with_offset(offset)
        if self._is_above(chance + (1 - chance) / 4, shifted):
            cause = "count from 1" if offset < 0 else "lack a background class that the model has"
            remedy = "subtracted" if offset < 0 else "added"
            return f"With 1 {remedy} it gets {shifted}, so the labels probably {cause}."
        usual = {label: 0 for _, label in self.pairs}
        for (_, label), count in self.pairs.items():
            usual[label] = max(usual[label], count)
        # Each label's first sample agrees with itself, and so tells nothing.
        repeats, varied = samples - len(usual), len(self._totals(0)) > 1
        if varied and sum(usual.values()) - len(usual) > 0.75 * repeats > 0:
            return "Each label gets one answer, so the classes are probably in another order."
        return None

    def _hits_with_offset(self, offset: int) -> int:
        return sum(n for (answer, label), n in self.pairs.items() if answer == label + offset)

    def _totals(self, side: int) -> Counter[int]:
        totals: Counter[int] = Counter()
        for pair, count in self.pairs.items():
            totals[pair[side]] += count
        return totals

    def _chance(self, classes: int | None) -> float:
        return 1 / (classes or max(len(self._totals(0) | self._totals(1)), 2))

    def _is_above(self, share: float, hits: int) -> bool:
        return intervals.of_share(hits, self.pairs.total())[0] > share + _NEAR
