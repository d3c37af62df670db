"""Scoring a model's outputs against the labels and the FP32 reference, a batch at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calib.comparison.answers import Answers
from calib.comparison.classifier import Classifier
from calib.comparison.records import bounded
from calib.data import Batch
from calib.errors import BackendError, OptionError
from calib.metrics import CentredSqnr, Changes, Sqnr
from calib.stats.padding import Padding

Metric = Callable[[list[Any], Any], float]


@dataclass(frozen=True, kw_only=True)
class Scores:
    """The accuracy figures of one row, under the names that `Row` has for them."""

    sqnr_db: float | None
    output_sqnr_db: dict[str, float | None]
    output_centred_sqnr_db: dict[str, float]
    output_changes: dict[str, list[int]]
    accuracy: float | None = None
    accuracy_interval: list[float] | None = None
    top5: float | None = None
    agreement: float | None = None
    drop_interval: list[float] | None = None
    estimated_drop: float | None = None
    estimated_drop_interval: list[float] | None = None


class Scorer:
    """Gathers the scores of one row. Only a user's metric makes it keep any outputs."""

    def __init__(
        self,
        output_names: Sequence[str],
        classifier: Classifier | None,
        metric: Metric | None,
        padding: Padding | None = None,
    ) -> None:
        self._padding = padding or Padding()
        self._likenesses = [_Likeness(name) for name in output_names]
        self._answers = Answers(classifier) if classifier else None
        self._metric = metric
        self._outputs: list[list[np.ndarray]] = []
        self._labels: list[np.ndarray] = []

    def update(self, batch: Batch, outputs: list[np.ndarray], reference: list[np.ndarray]) -> None:
        if len(outputs) != len(reference):
            raise BackendError(
                f"it gave {len(outputs)} outputs, and the model has {len(reference)}"
            )
        if self._metric is not None:
            self._outputs.append(outputs)
            if batch.labels is not None:
                self._labels.append(batch.labels)
        outputs, reference = self._judged(batch, outputs), self._judged(batch, reference)
        for likeness, output, wanted in zip(self._likenesses, outputs, reference, strict=True):
            likeness.update(output, wanted, batch.samples)
        if self._answers:
            labels = batch.labels if self._metric is None else None
            self._answers.update(outputs, reference, labels, batch.samples)

    def _judged(self, batch: Batch, outputs: list[np.ndarray]) -> list[np.ndarray]:
        """No range was made for padded tokens, so what comes out for them does not count."""
        named = zip(self._likenesses, outputs, strict=True)
        return [self._padding.blank(batch, each.name, output) for each, output in named]

    def scores(self) -> Scores:
        numeric = [each for each in self._likenesses if each.plain.values or each.reshaped]
        sqnr_db = {x.name: None if x.reshaped else bounded(x.plain.value) for x in numeric}
        centred = {each.name: bounded(each.centred.value) for each in numeric}
        # The numbers of classes are no signal, so they count only where there is nothing else.
        floats = [sqnr_db[x.name] for x in numeric if not x.changes.seen] or [*sqnr_db.values()]
        known = [value for value in floats if value is not None]
        figures = self._answers.figures() if self._answers else {}
        if self._metric is not None:  # It is one number, with no spread to go by.
            figures |= {"accuracy": self._apply(self._metric), "drop_interval": None}
        return Scores(
            sqnr_db=min(known) if known and len(known) == len(floats) else None,
            output_sqnr_db=sqnr_db,
            output_centred_sqnr_db={name: x for name, x in centred.items() if x is not None},
            output_changes={
                each.name: [each.changes.changed, each.changes.at_stake]
                for each in self._likenesses
                if each.changes.seen and not each.reshaped
            },
            **figures,
        )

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


class _Likeness:
    """How close one output is to the reference's."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.plain, self.centred, self.changes = Sqnr(), CentredSqnr(), Changes()
        self.reshaped = False  # As a detector's is when it finds other boxes.

    def update(self, output: np.ndarray, wanted: np.ndarray, samples: int) -> None:
        if output.shape != wanted.shape:
            self.reshaped = True
            return
        if wanted.dtype.kind != "f":
            self.changes.update(output, wanted)
        if wanted.dtype.kind not in "biuf":
            return
        if (~np.isfinite(output) & (output != wanted)).any():
            raise BackendError(f"its output {self.name!r} has NaN or infinity where FP32 has none")
        self.plain.update(output, wanted)
        if wanted.shape[:1] != (samples,):  # The output is of the batch as a whole.
            output, wanted = output[None], wanted[None]
        self.centred.update(output, wanted)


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
