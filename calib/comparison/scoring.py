"""Scoring a model's outputs against the labels and the FP32 reference, a batch at a time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from calib.comparison.own_metric import Metric, OwnMetric
from calib.comparison.records import bounded
from calib.comparison.tasks import Examiner, Step
from calib.errors import BackendError
from calib.metrics import CentredSqnr, Changes, Sqnr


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
    metrics: dict[str, float] = field(default_factory=dict)
    drop: float | None = None
    drop_interval: list[float] | None = None
    estimated_drop: float | None = None
    estimated_drop_interval: list[float] | None = None


class Scorer:
    """Gathers the scores of one row. Only a user's metric makes it keep any outputs."""

    def __init__(
        self, measured: Mapping[int, str], examiner: Examiner | None, metric: Metric | None
    ) -> None:
        """`measured` has the names of the outputs that get an SQNR, by their position."""
        self._likenesses = [_Likeness(position, name) for position, name in measured.items()]
        self._tally = examiner.tally() if examiner else None
        self._metric = OwnMetric(metric) if metric is not None else None

    def update(self, step: Step) -> np.ndarray | None:
        """Add a batch. With a task, the harm to each of its samples comes back."""
        if len(step.outputs) != len(step.reference):
            raise BackendError(
                f"it gave {len(step.outputs)} outputs, and the model has {len(step.reference)}"
            )
        if self._metric:
            self._metric.update(step)
        for likeness in self._likenesses:
            # No range was made for padded tokens, so what comes out for them does not count.
            likeness.update(*step.blanked(likeness.position), step.batch.samples)
        return self._tally.update(step) if self._tally else None

    def scores(self) -> Scores:
        numeric = [each for each in self._likenesses if each.plain.values or each.reshaped]
        sqnr_db = {x.name: None if x.reshaped else bounded(x.plain.value) for x in numeric}
        centred = {each.name: bounded(each.centred.value) for each in numeric}
        # The numbers of classes are no signal, so they count only where there is nothing else.
        floats = [sqnr_db[x.name] for x in numeric if not x.changes.seen] or [*sqnr_db.values()]
        known = [value for value in floats if value is not None]
        return Scores(
            sqnr_db=min(known) if known and len(known) == len(floats) else None,
            output_sqnr_db=sqnr_db,
            output_centred_sqnr_db={name: x for name, x in centred.items() if x is not None},
            output_changes={
                each.name: [each.changes.changed, each.changes.at_stake]
                for each in self._likenesses
                if each.changes.seen and not each.reshaped
            },
            **self._figures(),
        )

    def _figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"metrics": {}}
        if self._tally:
            figures = dict(vars(self._tally.result()))
            figures |= figures.pop("details")
        if self._metric:  # It sees all samples at once, so there is no spread to go by.
            own = self._metric.figures()
            others = {name: x for name, x in figures["metrics"].items() if name not in own}
            figures |= {"metrics": own | others, "accuracy": next(iter(own.values()))}
            figures |= dict.fromkeys(["accuracy_interval", "drop", "drop_interval"])
        return figures


class _Likeness:
    """How close one output is to the reference's."""

    def __init__(self, position: int, name: str) -> None:
        self.position, self.name = position, name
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
