"""Measures of a model's outputs. Each takes one batch at a time and keeps only sums."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from calib.errors import DataError

_MASKED = -1e4  # Scores at or below this have been masked out by the model.
_FLOAT32_NOISE = 1e-13  # A variance below this share of a value's power may be rounding alone.
_FEWEST_REPEATS = 3  # Two or three values may well lie close together by chance.


def class_scores(output: np.ndarray, samples: int) -> np.ndarray | None:
    """The output as [samples, classes], or `None` if it is not one row of scores per sample."""
    if output.dtype.kind != "f" or output.ndim == 0:
        return None
    if output.shape[0] == samples and output.ndim > 1:
        sample_shape = output.shape[1:]
    elif samples == 1 and output.ndim == 1:
        sample_shape = output.shape
    else:
        return None
    if min(sample_shape) == 0 or sum(size > 1 for size in sample_shape) != 1:
        return None
    return output.reshape(samples, -1)


def answers(output: np.ndarray, samples: int) -> np.ndarray:
    """The class of each sample, from its row of scores or from its number."""
    rows = output.reshape(samples, -1)
    return rows.argmax(axis=1) if output.dtype.kind == "f" else rows[:, 0].astype(np.int64)


def class_indices(labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """One class index per row of `scores`, from labels that are indices or one-hot rows."""
    samples, classes = scores.shape
    advice = "for other kinds of label, pass a metric"
    if labels.dtype.kind not in "biuf":
        raise DataError(f"the labels are of type {labels.dtype}, not class indices; {advice}")
    if labels.shape == scores.shape and _is_one_hot(labels):
        return labels.argmax(axis=1)
    if labels.size != samples:
        raise DataError(
            f"labels of shape {list(labels.shape)} do not fit scores of shape {[samples, classes]}:"
            f" each sample needs one class index or a one-hot row; {advice}"
        )
    indices = labels.reshape(samples).astype(np.float64)
    unknown = indices[(indices != np.floor(indices)) | (indices < 0) | (indices >= classes)]
    if unknown.size:
        if (unknown == classes).all() and indices.min() > 0:
            advice = f"if the labels count from 1, subtract 1; {advice}"
        raise DataError(
            f"the label {unknown[0]:.10g} is not a class of this model, whose {classes} classes"
            f" are numbered 0 to {classes - 1}; {advice}"
        )
    return indices.astype(np.int64)


def _is_one_hot(labels: np.ndarray) -> bool:
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())


@dataclass
class TopK:
    """The share of samples whose class is among the `k` highest scores.

    Quantized scores often tie. The lower index then wins, as in `argmax`, so a tie is no free hit.
    """

    k: int = 1
    hits: int = 0
    samples: int = 0

    def update(self, scores: np.ndarray, classes: np.ndarray) -> None:
        wanted = classes[:, None]
        own = np.take_along_axis(scores, wanted, axis=1)
        ahead = (scores > own) | ((scores == own) & (np.arange(scores.shape[1]) < wanted))
        hit = (ahead.sum(axis=1) < self.k) & ~np.isnan(scores).any(axis=1)
        self.hits += int(hit.sum())
        self.samples += len(scores)

    @property
    def value(self) -> float | None:
        return self.hits / self.samples if self.samples else None


@dataclass
class Agreement:
    """The share of samples for which two outputs pick the same class."""

    hits: int = 0
    samples: int = 0

    def update(self, output: np.ndarray, reference: np.ndarray) -> None:
        self.hits += int((answers(output, len(output)) == answers(reference, len(output))).sum())
        self.samples += len(output)

    @property
    def value(self) -> float | None:
        return self.hits / self.samples if self.samples else None


@dataclass
class Sqnr:
    """The reference's power over the error's power, in decibels; infinite if there is no error.

    Places where the reference is not finite, such as masked logits, are left out.
    """

    signal: float = 0.0
    noise: float = 0.0
    values: int = 0

    def update(self, output: np.ndarray, reference: np.ndarray) -> None:
        if output.shape != reference.shape:
            raise ValueError(f"cannot compare shape {output.shape} with {reference.shape}")
        finite = np.isfinite(reference)
        wanted = reference[finite].astype(np.float64)
        self.signal += float(np.square(wanted).sum())
        self.noise += float(np.square(output[finite] - wanted).sum())
        self.values += wanted.size

    @property
    def value(self) -> float | None:
        if not self.values:
            return None
        if self.noise == 0:
            return math.inf
        if self.signal == 0 or not math.isfinite(self.noise):
            return -math.inf
        return 10 * (math.log10(self.signal) - math.log10(self.noise))


class CentredSqnr:
    """SQNR with only what varies from sample to sample as the signal.

    A large constant in an output, such as a bias, makes its plain SQNR high even if the rest is
    noise. Here an output that ignores the input has 0 dB at best.
    """

    def __init__(self) -> None:
        self._plain = Sqnr()
        # For each place in a sample, by its first axis and the rest: sequences differ in length.
        self._means, self._counts = np.zeros((0, 0)), np.zeros((0, 0), np.int32)
        self._squared_deviations = 0.0

    def update(self, output: np.ndarray, reference: np.ndarray) -> None:
        """Both have the samples along axis 0."""
        if not reference.size:
            return
        shape = len(reference), math.prod(reference.shape[1:2]), -1
        for got, wanted in zip(output.reshape(shape), reference.reshape(shape), strict=True):
            counted = np.isfinite(wanted) & ~((wanted <= _MASKED) & (got == wanted))
            self._plain.update(got[counted], wanted[counted])
            self._add_deviations(wanted, counted)

    @property
    def value(self) -> float | None:
        """`None` if the reference does not vary, or has too few samples to tell."""
        repeats = self._plain.values - int(np.count_nonzero(self._counts))
        if repeats < _FEWEST_REPEATS:
            return None
        signal = self._squared_deviations / repeats * self._plain.values
        if signal <= _FLOAT32_NOISE * self._plain.signal:
            return None
        return Sqnr(signal, self._plain.noise, self._plain.values).value

    def _add_deviations(self, sample: np.ndarray, counted: np.ndarray) -> None:
        """Welford's method, which loses no precision to a large mean."""
        growth = [(0, more) for more in np.maximum(np.subtract(sample.shape, self._means.shape), 0)]
        if np.any(growth):
            self._means, self._counts = np.pad(self._means, growth), np.pad(self._counts, growth)
        corner = tuple(map(slice, sample.shape))
        means, counts = self._means[corner], self._counts[corner]
        counts += counted
        step = np.where(counted, sample - means, 0.0)
        means += step / np.maximum(counts, 1)
        self._squared_deviations += float((step * step * (1 - 1 / np.maximum(counts, 1))).sum())


@dataclass
class Changes:
    """How many of an output's values differ from the reference's: for classes, masks and words."""

    changed: int = 0
    seen: Counter[object] = field(default_factory=Counter)

    def update(self, output: np.ndarray, reference: np.ndarray) -> None:
        self.changed += int(np.count_nonzero(output != reference))
        values, counts = np.unique(reference, return_counts=True)
        self.seen.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))

    @property
    def at_stake(self) -> int:
        """How many would differ if the commonest value stood everywhere.

        A mask that is nearly all background has few. It is at least 10 where there are as many
        values, so that a single change does not look like a large share.
        """
        values = self.seen.total()
        return max(values - max(self.seen.values(), default=0), min(values, 10))
