"""The classes that a row picks, beside those of the reference and the labels."""

from __future__ import annotations

from typing import Any

import numpy as np

from calib.comparison import intervals
from calib.comparison.classifier import Classifier, true_classes
from calib.errors import BackendError
from calib.metrics import Agreement, TopK, answers


class Answers:
    """Gathers the figures of one row's classifying output."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        self._agreement, self._top5 = Agreement(), TopK(5)
        self._labelled = self._has_scores = False
        self._right = 0
        self._lost = self._gained = 0  # Samples that only the reference, or only this, gets right.
        self._cost = self._squared_cost = 0.0

    def update(
        self,
        outputs: list[np.ndarray],
        reference: list[np.ndarray],
        labels: np.ndarray | None,
        samples: int,
    ) -> None:
        output, wanted = outputs[self._classifier.position], reference[self._classifier.position]
        if output.shape != wanted.shape:
            raise BackendError(
                f"its output {self._classifier.name!r} has shape {list(output.shape)},"
                f" and FP32's has {list(wanted.shape)}"
            )
        output, wanted = output.reshape(samples, -1), wanted.reshape(samples, -1)
        self._agreement.update(output, wanted)
        if wanted.dtype.kind == "f":
            self._add_cost(output, wanted)
        if labels is not None:
            self._add_hits(output, wanted, true_classes(labels, wanted, samples))

    def figures(self) -> dict[str, Any]:
        """By the names that `Scores` has for them."""
        samples, agreed = self._agreement.samples, self._agreement.hits
        found: dict[str, Any] = {"agreement": self._agreement.value, "top5": self._top5.value}
        if self._has_scores:
            interval = intervals.of_mean_share(self._cost, self._squared_cost, samples)
            found |= {"estimated_drop": self._cost / samples, "estimated_drop_interval": interval}
        if not self._labelled:
            return found | {"drop_interval": intervals.of_share(samples - agreed, samples)}
        return found | {
            "accuracy": self._right / samples,
            "accuracy_interval": intervals.of_share(self._right, samples),
            "drop_interval": intervals.of_paired_drop(self._lost, self._gained, samples),
        }

    def _add_cost(self, output: np.ndarray, wanted: np.ndarray) -> None:
        """How much less likely the reference finds the picked class than its own choice.

        That is the accuracy that the change costs on average: next to nothing for a close call.
        """
        chances = self._classifier.probabilities(wanted)
        costs = chances.max(axis=1) - chances[np.arange(len(output)), output.argmax(axis=1)]
        self._has_scores = True
        self._cost += float(costs.sum())
        self._squared_cost += float(np.square(costs).sum())

    def _add_hits(self, output: np.ndarray, wanted: np.ndarray, classes: np.ndarray) -> None:
        right, was_right = (answers(each, len(each)) == classes for each in (output, wanted))
        self._labelled = True
        self._right += int(right.sum())
        self._lost += int((was_right & ~right).sum())
        self._gained += int((right & ~was_right).sum())
        if output.shape[1] > self._top5.k:
            self._top5.update(output, classes)
