"""Keeping each row's worst few samples as the batches pass, so that memory stays flat."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any, Protocol

import numpy as np

from calib.comparison.gallery.keep import Inputs, kept
from calib.comparison.gallery.records import Gallery, Sample
from calib.comparison.gallery.views import Change
from calib.comparison.records import Row, row_name
from calib.data import Batch
from calib.errors import CalibWarning
from calib.metrics import Sqnr

Arrays = list[np.ndarray]
Watcher = Callable[[Batch, Arrays, Arrays], None]


class Describer(Protocol):
    """The part of a task that speaks of single samples."""

    def harms(self, batch: Batch, outputs: Arrays, reference: Arrays) -> Any:
        """For each sample, 0 if it is unchanged, and more the worse. `None` ranks by SQNR."""

    def change(self, batch: Batch, outputs: Arrays, reference: Arrays, index: int) -> Change: ...


class Collector:
    """Set `task` before the rows are scored; without one, samples are ranked by their SQNR."""

    def __init__(self, most: int, *, model: Any, data: Any, tokenizer: Any = None) -> None:
        self.task: Describer | None = None
        self._most = most
        self._inputs = Inputs(model.inputs, getattr(data, "preprocess", None), tokenizer)
        self._worst: defaultdict[str, list[tuple[float, Sample]]] = defaultdict(list)
        self._failure: str | None = None

    def watcher(self, row: str) -> Watcher:
        """To be called with each batch, the row's outputs and the float model's."""
        numbers = count(1)

        def watch(batch: Batch, outputs: Arrays, reference: Arrays) -> None:
            if self._failure is not None:
                return
            try:
                for index, (harm, change) in enumerate(self._changes(batch, outputs, reference)):
                    self.offer(row, next(numbers), harm, change, self._inputs.of(batch, index))
            except Exception as error:  # The rows may take hours, and are sound without this.
                self._failure = str(error) or type(error).__name__
                message = f"the samples cannot be shown: {self._failure}"
                warnings.warn(message, CalibWarning, stacklevel=2)

        return watch

    def offer(
        self,
        row: str,
        number: int,
        harm: float,
        change: Callable[[], Change],
        inputs: dict[str, np.ndarray] | None = None,
    ) -> None:
        """`change` is called, and the picture made, only for a sample among the worst so far."""
        worst = self._worst[row]
        if not harm > (worst[-1][0] if len(worst) == self._most else 0):
            return
        picture, text = self._inputs.picture(inputs or {}), self._inputs.text(inputs or {})
        worst.append((harm, kept(number, change(), picture, text)))
        worst.sort(key=lambda each: -each[0])
        del worst[self._most :]

    def gallery(self, rows: Sequence[Row]) -> Gallery:
        """Of the row with the lowest SQNR, among those that missed the gate if any did."""
        watched = [row for row in rows if row.ran and row_name(row) in self._worst]
        if self._failure is not None or not watched:
            return Gallery(reason=self._failure or "no quantized row ran")
        name = row_name(min(watched, key=merit))
        samples = [sample for _, sample in self._worst[name]]
        return Gallery(name, samples, None if samples else f"{name} changed no sample")

    def _changes(
        self, batch: Batch, outputs: Arrays, reference: Arrays
    ) -> list[tuple[float, Callable[[], Change]]]:
        if self.task and (harms := self.task.harms(batch, outputs, reference)) is not None:
            describe = partial(self.task.change, batch, outputs, reference)
            return [(float(harm), partial(describe, index)) for index, harm in enumerate(harms)]
        figures = [_sqnr_db(batch, outputs, reference, index) for index in range(batch.samples)]
        return [(10 ** (-db / 20), partial(Change, f"SQNR {db:.1f} dB")) for db in figures]


def merit(row: Row) -> tuple[bool, float]:
    return row.passed is not False, math.inf if row.sqnr_db is None else row.sqnr_db


def _sqnr_db(batch: Batch, outputs: Arrays, reference: Arrays, index: int) -> float:
    """Of the sample's worst output. An output with no row for each sample counts for them all."""
    figures = []
    for output, wanted in zip(outputs, reference, strict=True):
        if output.shape == wanted.shape and wanted.dtype.kind in "biuf":
            rows = slice(index, index + 1) if wanted.shape[:1] == (batch.samples,) else ...
            (sqnr := Sqnr()).update(output[rows], wanted[rows])
            figures.append(sqnr.value)
    return min((db for db in figures if db is not None), default=math.inf)
