"""Top-k accuracy, agreement and SQNR. Each takes one batch at a time and keeps only sums."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from calib.errors import DataError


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


class Agreement(TopK):
    """The share of samples for which two sets of scores pick the same class."""

    def update(self, scores: np.ndarray, reference: np.ndarray) -> None:
        super().update(scores, reference.argmax(axis=1))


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
