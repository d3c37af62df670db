"""The classes that a row picks, beside those of the reference and the labels."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from calib.comparison import intervals
from calib.comparison.classifier import Classifier, true_classes
from calib.comparison.tasks.base import Result
from calib.comparison.tasks.steps import Step
from calib.metrics import Agreement, TopK, answers


class Answers:
    """Gathers the figures of one row's classifying output."""

    def __init__(
        self, classifier: Classifier, labelled: bool, read: Callable[[Step], Step] | None
    ) -> None:
        self._classifier, self._labelled, self._read = classifier, labelled, read
        self._agreement, self._top5 = Agreement(), TopK(5)
        self._has_scores = False
        self._right = 0
        self._lost = self._gained = 0  # Samples that only the reference, or only this, gets right.
        self._cost = self._squared_cost = 0.0

    def update(self, step: Step) -> np.ndarray:
        """The harm is the probability that moved to other classes, plus 1 for a changed answer."""
        step = self._read(step) if self._read else step
        output, wanted = step.alike(self._classifier.position)
        labels, samples = step.batch.labels, step.batch.samples
        output, wanted = output.reshape(samples, -1), wanted.reshape(samples, -1)
        self._agreement.update(output, wanted)
        harms = (answers(output, samples) != answers(wanted, samples)).astype(float)
        if wanted.dtype.kind == "f":
            chances = self._classifier.probabilities(wanted)
            self._add_cost(output, chances)
            harms += np.abs(self._classifier.probabilities(output) - chances).sum(axis=1) / 2
        if self._labelled and labels is not None:
            self._add_hits(output, wanted, true_classes(labels, wanted, samples))
        return harms

    def result(self) -> Result:
        samples, agreed = self._agreement.samples, self._agreement.hits
        metrics = {"agreement": agreed / samples}
        details: dict[str, object] = {**metrics, "top5": self._top5.value}
        if self._has_scores:
            interval = intervals.of_mean_share(self._cost, self._squared_cost, samples)
            details |= {"estimated_drop": self._cost / samples, "estimated_drop_interval": interval}
        if not self._labelled:
            interval = intervals.of_share(samples - agreed, samples)
            return Result(metrics, 1 - agreed / samples, interval, details=details)
        accuracy = self._right / samples
        top5 = {} if self._top5.value is None else {"top5": self._top5.value}
        return Result(
            {"top1": accuracy, **top5, **metrics},
            (self._right + self._lost - self._gained) / samples - accuracy,
            intervals.of_paired_drop(self._lost, self._gained, samples),
            accuracy,
            details | {"accuracy_interval": intervals.of_share(self._right, samples)},
        )

    def _add_cost(self, output: np.ndarray, chances: np.ndarray) -> None:
        """How much less likely the reference finds the picked class than its own choice.

        That is the accuracy that the change costs on average: next to nothing for a close call.
        """
        costs = chances.max(axis=1) - chances[np.arange(len(output)), output.argmax(axis=1)]
        self._has_scores = True
        self._cost += float(costs.sum())
        self._squared_cost += float(np.square(costs).sum())

    def _add_hits(self, output: np.ndarray, wanted: np.ndarray, classes: np.ndarray) -> None:
        right, was_right = (answers(each, len(each)) == classes for each in (output, wanted))
        self._right += int(right.sum())
        self._lost += int((was_right & ~right).sum())
        self._gained += int((right & ~was_right).sum())
        if output.shape[1] > self._top5.k:
            self._top5.update(output, classes)
