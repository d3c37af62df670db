"""Regression: outputs that are amounts, from one price to a whole depth map."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calib.comparison import intervals
from calib.comparison.labels import ENOUGH_SAMPLES
from calib.comparison.tasks.base import Criterion, Result, Task
from calib.comparison.tasks.steps import FloatRun, Step
from calib.comparison.tasks.views import Answer, View
from calib.errors import DataError

_AGAINST_FLOAT = Criterion(
    "relative_rms_error", "relative RMS error", 0.1, ceiling=0.2, needs_centred_sqnr=True
)
# Not as a share of the float model's error, which would fail a model for being nearly perfect.
_AGAINST_LABELS = Criterion(
    "rms_error", "rise in RMS error / labels' spread", 0.05, ceiling=0.2, needs_centred_sqnr=True
)
# Of the labels' standard deviation. Always answering their mean gives 1, and shuffled labels 1.41.
_UNRELATED = 1.25
_VALUES_SHOWN = 6


@dataclass(frozen=True)
class Regression(Task):
    """The RMS error as a share of the float output's RMS; with labels, the RMS error."""

    name = "regression"

    output: str | None = None  # By default the one that fits the labels best, or else the worst.

    def is_evident(self, run: FloatRun) -> bool:
        """Labels that are not all 0 or 1, and that an output comes closer to than their mean."""
        if not run.labelled or not (fits := self._fits(run)):
            return False
        best = min(fits.values(), key=lambda fit: fit.error)
        return best.has_amounts and best.error < best.spread

    def fit(self, run: FloatRun) -> _Examiner:
        if not (outputs := self._candidates(run)):
            which = "an output" if self.output is None else f"the output {self.output!r}"
            raise run.misfit(self.name, f"{which} of numbers, with the batch on axis 0")
        if not run.labelled:
            return _Examiner(outputs, None)
        if not (fits := self._fits(run)):
            raise run.misfit(self.name, "labels with a number for each value of an output")
        position, best = min(fits.items(), key=lambda item: item[1].error)
        if run.samples >= ENOUGH_SAMPLES and best.error > _UNRELATED * best.spread:
            raise DataError(
                f"the labels do not fit the float model: its output {outputs[position]!r} has an"
                f" RMS error of {best.error:.4g}, and always answering their mean would have"
                f" {best.spread:.4g}. Check their unit and scale, and their pairing with the"
                f" samples. {run.shapes}"
            )
        return _Examiner({position: outputs[position]}, best.spread)

    def _candidates(self, run: FloatRun) -> dict[int, str]:
        """Whole numbers beside floats are more likely counts or classes than amounts."""
        samples, outputs = run.first.batch.samples, run.first.reference
        numeric = {
            position: name
            for position, (name, x) in enumerate(zip(run.names, outputs, strict=True))
            if self.output in (None, name)
            and x.dtype.kind in "fiu"
            and (samples == 1 or x.shape[:1] == (samples,))
        }
        return {
            at: name for at, name in numeric.items() if outputs[at].dtype.kind == "f"
        } or numeric

    def _fits(self, run: FloatRun) -> dict[int, _Fit]:
        """For each output that has as many values as the labels."""
        fits = {position: _Fit() for position in self._candidates(run)}
        for step in run:
            labels = step.batch.labels
            if labels is None or labels.dtype.kind not in "fiu":
                return {}
            fits = {at: fit for at, fit in fits.items() if _match(step.reference[at], labels)}
            if not fits:
                break
            for position, fit in fits.items():
                fit.add(step.blanked(position)[1], labels)
        return {position: fit for position, fit in fits.items() if fit.values}


@dataclass
class _Fit:
    """How close the float model comes to the labels."""

    values: int = 0
    squared_error: float = 0.0
    mean: float = 0.0
    squared_deviations: float = 0.0
    has_amounts: bool = False

    def add(self, output: np.ndarray, labels: np.ndarray) -> None:
        known = np.isfinite(labels.ravel()) & np.isfinite(output.ravel())
        if not (truth := labels.ravel()[known].astype(np.float64)).size:
            return
        self.squared_error += float(np.square(output.ravel()[known] - truth).sum())
        self.has_amounts |= output.dtype.kind == "f" and not np.isin(truth, (0, 1)).all()
        # Chan's merging of two variances, which loses no precision to a large mean.
        shift, before = float(truth.mean()) - self.mean, self.values
        self.values += truth.size
        self.mean += shift * truth.size / self.values
        self.squared_deviations += truth.size * float(truth.var() + shift**2 * before / self.values)

    @property
    def error(self) -> float:
        return math.sqrt(self.squared_error / self.values)

    @property
    def spread(self) -> float:
        """The labels' standard deviation, or their size if they are all the same."""
        return math.sqrt(self.squared_deviations / self.values) or abs(self.mean) or 1.0


@dataclass(frozen=True)
class _Examiner:
    positions: dict[int, str]
    spread: float | None  # Of the labels, if there are any.

    @property
    def criterion(self) -> Criterion:
        return _AGAINST_FLOAT if self.spread is None else _AGAINST_LABELS

    @property
    def outputs(self) -> list[str]:
        return list(self.positions.values())

    def tally(self) -> _Tally:
        return _Tally(list(self.positions), self.spread)

    def view(self, step: Step, sample: int) -> View:
        got, wanted = _rows(step.alike(next(iter(self.positions))), step)
        shown = np.sort(np.argsort(-np.abs(_errors(got, wanted)[sample]))[:_VALUES_SHOWN])

        def answer(rows: np.ndarray) -> Answer:
            return Answer(text=", ".join(f"{value:.4g}" for value in rows[sample, shown]))

        labels = None if self.spread is None else step.batch.labels
        truth = None if labels is None else answer(*_rows([labels], step))
        error = np.sqrt(np.square(_errors(got, wanted)[sample]).mean())
        return View(answer(wanted), answer(got), truth, summary=f"RMS error {error:.3g}")


class _Tally:
    def __init__(self, positions: Sequence[int], spread: float | None) -> None:
        self._positions, self._spread = positions, spread
        # For each sample, sums of squares: each output's noise and signal; and against the labels,
        # the row's error and the float model's, with the count of values.
        self._against_float: list[list[float]] = []
        self._against_labels: list[list[float]] = []

    def update(self, step: Step) -> np.ndarray:
        sums = []
        for position in self._positions:
            got, wanted = _rows(step.alike(position), step)
            sums += [_power(_errors(got, wanted)), _power(_errors(wanted, 0.0))]
        self._against_float += np.stack(sums, axis=1).tolist()
        if self._spread is not None and step.batch.labels is not None:
            [truth] = _rows([step.batch.labels], step)
            known = (np.isfinite(truth) & np.isfinite(wanted)).sum(axis=1)
            errors = [_power(_errors(each, truth)) for each in (got, wanted)]
            self._against_labels += np.stack([*errors, known], axis=1).tolist()
        return np.sqrt(np.sum(sums[::2], axis=0))

    def result(self) -> Result:
        terms = np.array(self._against_float)
        relative = _relative_error(terms.sum(axis=0))
        metrics = {"relative_rms_error": relative}
        if self._spread is None:
            return Result(metrics, relative, intervals.of_statistic(_relative_error, terms))
        terms = np.array(self._against_labels)
        sums = terms.sum(axis=0)
        error = math.sqrt(sums[0] / sums[2])
        interval = intervals.of_statistic(self._rise, terms)
        return Result({"rms_error": error, **metrics}, self._rise(sums), interval, error)

    def _rise(self, sums: np.ndarray) -> float:
        error, float_error = np.sqrt(sums[:2] / max(sums[2], 1))
        return float((error - float_error) / self._spread)


def _relative_error(sums: np.ndarray) -> float:
    """Of the worst output. Any noise on an output that is all zeros counts as 1."""
    noise, signal = sums[::2], sums[1::2]
    return math.sqrt((noise / np.where(signal > 0, signal, np.where(noise > 0, noise, 1))).max())


def _match(output: np.ndarray, labels: np.ndarray) -> bool:
    return output.squeeze().shape == labels.squeeze().shape


def _rows(arrays: Sequence[np.ndarray], step: Step) -> list[np.ndarray]:
    return [each.reshape(step.batch.samples, -1).astype(np.float64) for each in arrays]


def _errors(got: np.ndarray, wanted: np.ndarray | float) -> np.ndarray:
    """0 at padded tokens, and at labels that are NaN because they are missing."""
    known = np.isfinite(got) & np.isfinite(wanted)
    return np.subtract(got, wanted, out=np.zeros_like(got), where=known)


def _power(rows: np.ndarray) -> np.ndarray:
    return np.square(rows).sum(axis=1)
