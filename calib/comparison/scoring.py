"""Scoring a model's outputs against the labels and the FP32 reference, a batch at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calib.comparison import intervals
from calib.comparison.records import bounded
from calib.data import Batch
from calib.errors import BackendError, OptionError
from calib.metrics import Agreement, Sqnr, TopK, class_indices

Metric = Callable[[list[Any], Any], float]


@dataclass(frozen=True)
class Scores:
    """The accuracy figures of one row."""

    accuracy: float | None
    top5: float | None
    agreement: float | None
    output_sqnr_db: dict[str, float | None]
    accuracy_interval: list[float] | None
    drop_interval: list[float] | None

    @property
    def sqnr_db(self) -> float | None:
        """That of the worst output, which is unknown if that of any output is."""
        known = [value for value in self.output_sqnr_db.values() if value is not None]
        return min(known) if known and len(known) == len(self.output_sqnr_db) else None


class Scorer:
    """Gathers the scores of one row. Only a user's metric makes it keep any outputs."""

    def __init__(self, output_names: Sequence[str], classifier: bool, metric: Metric | None):
        self._names = output_names
        self._classifier = classifier
        self._metric = metric
        self._top1, self._top5, self._agreement = TopK(1), TopK(5), Agreement()
        self._lost = self._gained = 0  # Samples that only the reference, or only this, gets right.
        self._sqnr = {name: Sqnr() for name in output_names}
        self._reshaped: set[str] = set()  # Such as a detector's, which found other boxes.
        self._outputs: list[list[np.ndarray]] = []
        self._labels: list[np.ndarray] = []

    def update(self, batch: Batch, outputs: list[np.ndarray], reference: list[np.ndarray]) -> None:
        if len(outputs) != len(reference):
            raise BackendError(
                f"it gave {len(outputs)} outputs, and the model has {len(reference)}"
            )
        for name, output, wanted in zip(self._names, outputs, reference, strict=True):
            self._compare(name, output, wanted)
        if self._classifier:
            self._classify(batch, outputs[0], reference[0])
        if self._metric is not None:
            self._outputs.append(outputs)
            if batch.labels is not None:
                self._labels.append(batch.labels)

    def scores(self) -> Scores:
        sqnr_db = {
            name: None if name in self._reshaped else bounded(sqnr.value)
            for name, sqnr in self._sqnr.items()
            if sqnr.values or name in self._reshaped
        }
        accuracy = self._top1.value if self._metric is None else self._apply(self._metric)
        return Scores(
            accuracy, self._top5.value, self._agreement.value, sqnr_db, *self._intervals()
        )

    def _intervals(self) -> tuple[list[float] | None, list[float] | None]:
        """For the accuracy and the drop. A user's metric is one number, with no spread to go by."""
        if samples := self._top1.samples:
            drop = intervals.of_paired_drop(self._lost, self._gained, samples)
            return intervals.of_share(self._top1.hits, samples), drop
        if self._metric is None and (samples := self._agreement.samples):
            return None, intervals.of_share(samples - self._agreement.hits, samples)
        return None, None

    def _compare(self, name: str, output: np.ndarray, wanted: np.ndarray) -> None:
        if output.shape != wanted.shape:
            self._reshaped.add(name)
        elif wanted.dtype.kind in "biuf":
            if (np.isfinite(wanted) & ~np.isfinite(output)).any():
                raise BackendError(f"its output {name!r} has NaN or infinity where FP32 has none")
            self._sqnr[name].update(output, wanted)

    def _classify(self, batch: Batch, output: np.ndarray, wanted: np.ndarray) -> None:
        if output.shape != wanted.shape:
            raise BackendError(
                f"its output {self._names[0]!r} has shape {list(output.shape)},"
                f" and FP32's has {list(wanted.shape)}"
            )
        scores = output.reshape(batch.samples, -1)
        self._agreement.update(scores, wanted.reshape(scores.shape))
        if batch.labels is not None and self._metric is None:
            classes = class_indices(batch.labels, scores)
            self._top1.update(scores, classes)
            right = scores.argmax(axis=1) == classes
            was_right = wanted.reshape(scores.shape).argmax(axis=1) == classes
            self._lost += int((was_right & ~right).sum())
            self._gained += int((right & ~was_right).sum())
            if scores.shape[1] > self._top5.k:
                self._top5.update(scores, classes)

    def _apply(self, metric: Metric) -> float:
        outputs = [_join(batches) for batches in zip(*self._outputs, strict=True)]
        result = metric(outputs, _join(self._labels) if self._labels else None)
        try:
            value = float(result)
        except (TypeError, ValueError):
            kind = type(result).__name__
            raise OptionError(f"the metric must return one number, not a {kind}") from None
        if not math.isfinite(value):
            raise BackendError(f"the metric gave {value} for its outputs")
        return value


def metric_name(metric: Metric | None) -> str:
    if metric is None:
        return "top-1"
    name = getattr(metric, "__name__", "")
    return name if name.isidentifier() else "metric"


def _join(batches: Sequence[np.ndarray]) -> np.ndarray | list[np.ndarray]:
    """One array of all samples, or the list of batches where their shapes do not allow that."""
    if len({batch.shape[1:] for batch in batches}) > 1:
        return list(batches)
    return np.concatenate([np.atleast_1d(batch) for batch in batches])
