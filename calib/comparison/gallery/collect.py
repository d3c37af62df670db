"""Keeping each row's worst few samples as the batches pass, so that memory stays flat."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from calib.comparison.gallery.keep import Inputs, kept
from calib.comparison.gallery.records import Gallery, Sample
from calib.comparison.records import Row, row_name
from calib.comparison.samples import Samples
from calib.comparison.tasks.base import Examiner
from calib.comparison.tasks.steps import Step
from calib.comparison.tasks.views import Answer, View
from calib.errors import CalibWarning
from calib.metrics import Sqnr

# Takes a batch, the harm that its task sees in each sample, and the task, if there is one.
Watcher = Callable[[Step, np.ndarray | None, Examiner | None], None]


class Collector:
    """Holds up to `most` samples for each row. Without a task, they are ranked by their SQNR."""

    def __init__(self, most: int, *, model: Any, samples: Samples) -> None:
        self._most = most
        card = getattr(model, "card", None)
        self._inputs = Inputs(model.inputs, samples.preprocess, card)
        self._worst: dict[str, list[tuple[float, Sample]]] = {}
        self._failure: str | None = None

    def watcher(self, row: str) -> Watcher:
        return partial(self._watch, self._worst.setdefault(row, []))

    def gallery(self, rows: Sequence[Row]) -> Gallery:
        """Of the row that did worst."""
        watched = [row for row in rows if row.ran and row_name(row) in self._worst]
        if self._failure is not None or not watched:
            return Gallery(reason=self._failure or "no quantized row ran")
        name = row_name(min(watched, key=_merit))
        samples = [sample for _, sample in self._worst[name]]
        return Gallery(name, samples, None if samples else f"{name} harmed no sample")

    def _watch(
        self,
        worst: list[tuple[float, Sample]],
        step: Step,
        harms: np.ndarray | None,
        examiner: Examiner | None,
    ) -> None:
        if self._failure is not None:
            return
        try:
            if harms is None:
                harms = 10 ** (
                    -np.array([_sqnr_db(step, x) for x in range(step.batch.samples)]) / 20
                )
            for index in np.argsort(-harms, kind="stable").tolist():
                if harms[index] > (worst[-1][0] if len(worst) == self._most else 0):
                    worst.append((harms[index], self._sample(step, index, examiner)))
                    worst.sort(key=lambda each: -each[0])
                    del worst[self._most :]
        except Exception as error:  # The rows may take hours, and are sound without this.
            self._failure = str(error) or type(error).__name__
            message = f"the samples cannot be shown: {self._failure}"
            warnings.warn(message, CalibWarning, stacklevel=2)

    def _sample(self, step: Step, index: int, examiner: Examiner | None) -> Sample:
        view = View(Answer(), Answer()) if examiner is None else examiner.view(step, index)
        if not view.summary and math.isfinite(sqnr_db := _sqnr_db(step, index)):
            view = replace(view, summary=f"SQNR {sqnr_db:.1f} dB")
        shown = self._inputs.picture(step.batch, index), self._inputs.text(step.batch, index)
        return kept(step.start + index + 1, view, *shown)


def _sqnr_db(step: Step, index: int) -> float:
    """Of the sample's worst output. An output with no row for each sample counts for them all."""
    figures = []
    for output, wanted in map(step.blanked, range(len(step.names))):
        if output.shape == wanted.shape and wanted.dtype.kind == "f":
            rows = slice(index, index + 1) if wanted.shape[:1] == (step.batch.samples,) else ...
            (sqnr := Sqnr()).update(output[rows], wanted[rows])
            figures.append(sqnr.value)
    return min((db for db in figures if db is not None), default=math.inf)


def _merit(row: Row) -> tuple[bool, float, float]:
    """A row that missed the gate comes first, then the larger drop, then the lower SQNR."""
    return (
        row.passed is not False,
        -(row.drop or 0),
        math.inf if row.sqnr_db is None else row.sqnr_db,
    )
