"""Scoring a row's classes for each pixel, and showing them."""

from collections.abc import Iterator, Sequence

import numpy as np

from calib.comparison import intervals
from calib.comparison.tasks.base import Criterion, Result
from calib.comparison.tasks.images import class_names
from calib.comparison.tasks.segmentation.maps import ClassMap
from calib.comparison.tasks.segmentation.masks import Masks
from calib.comparison.tasks.steps import FloatRun, Step
from calib.comparison.tasks.views import Answer, View
from calib.errors import BackendError

# Images are dealt into this many groups, which the bootstrap draws. So memory stays flat.
_GROUPS = 200
_SLIVER = 0.01
_AGAINST_FLOAT = Criterion("iou_vs_float", "1 - IoU against FP32's masks", 0.15, ceiling=0.35)


class MaskExaminer:
    """`masks` is `None` without labels, and then the float model's classes are the truth.

    Attributes:
        float_counts: The float model's, as `count` gives them, for each group of images.
    """

    def __init__(self, run: FloatRun, found: ClassMap, masks: Masks | None) -> None:
        self._map, self._masks, self._names = found, masks, class_names(run)
        self.outputs: Sequence[str] = [run.names[found.position]]
        self.labelled = masks is not None
        self._classes = max(found.classes, masks.classes if masks else 0)
        self.float_counts = np.zeros((min(run.samples, _GROUPS), 3, self._classes))
        for step in run:
            self.count(step, self.float_counts)
        self.criterion = _AGAINST_FLOAT
        if self.labelled:
            ceiling = max(mean_iou(self.float_counts.sum(axis=0)) / 4, 0.01)
            self.criterion = Criterion("miou", "FP32 mIoU - INT8 mIoU", 0.01, ceiling)

    def tally(self) -> "_Tally":
        return _Tally(self)

    def count(self, step: Step, groups: np.ndarray) -> None:
        """Add to each image's group its pixels of each class: right, true and predicted."""
        for sample, planes in enumerate(self._planes(step)):
            truth = self.truth(step, sample)
            counts = self._counts(truth, self._map.read(planes, (truth.shape[0], truth.shape[1])))
            groups[(step.start + sample) % len(groups)] += counts

    def truth(self, step: Step, sample: int) -> np.ndarray:
        if self._masks is None or step.batch.labels is None:
            return self._map.read(self._map.planes(step.reference)[sample])
        return self._masks.read(step.batch.labels[sample])

    def harms(self, step: Step) -> np.ndarray:
        return np.array([1 - self._likeness(*pair) for pair in self._pairs(step)])

    def view(self, step: Step, sample: int) -> View:
        before, after = list(self._pairs(step))[sample]
        return View(
            Answer(mask=before),
            Answer(mask=after),
            Answer(mask=self.truth(step, sample)) if self.labelled else None,
            summary=f"IoU {self._likeness(before, after):.2f}",
            class_names=self._names,
        )

    def _planes(self, step: Step) -> np.ndarray:
        got, wanted = (x[self._map.position].shape for x in (step.outputs, step.reference))
        if got != wanted:
            raise BackendError(f"its output {self.outputs[0]!r} is {list(got)}, not {list(wanted)}")
        return self._map.planes(step.outputs)

    def _pairs(self, step: Step) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for before, after in zip(self._map.planes(step.reference), self._planes(step), strict=True):
            yield self._map.read(before), self._map.read(after)

    def _likeness(self, before: np.ndarray, after: np.ndarray) -> float:
        counts = self._counts(before, after)
        return mean_iou(counts[:, without_slivers(counts[1] + counts[2])]) if counts.any() else 1.0

    def _counts(self, truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        truth, predicted = truth[truth >= 0], predicted[truth >= 0]
        known = predicted[(predicted >= 0) & (predicted < self._classes)]
        pixels = (truth[truth == predicted], truth, known)
        return np.array([np.bincount(each, minlength=self._classes) for each in pixels])


def mean_iou(counts: np.ndarray) -> float:
    """Over the classes that are true or predicted anywhere, as mmsegmentation has it."""
    right, true, predicted = counts
    union = true + predicted - right
    return float((right[union > 0] / union[union > 0]).mean()) if union.any() else np.nan


def without_slivers(pixels: np.ndarray) -> np.ndarray:
    """Which classes count. A few stray pixels come and go with any noise, and weigh too much.

    The largest class is often the background, so the second largest is the measure.
    """
    return (pixels > 0) & (pixels >= _SLIVER * np.sort(pixels)[-2])


class _Tally:
    def __init__(self, examiner: MaskExaminer) -> None:
        self._examiner = examiner
        self._counts = np.zeros_like(examiner.float_counts)

    def update(self, step: Step) -> np.ndarray:
        self._examiner.count(step, self._counts)
        return self._examiner.harms(step)

    def result(self) -> Result:
        both = np.stack([self._examiner.float_counts, self._counts], axis=1)
        right, true, _ = self._counts.sum(axis=0)
        if not self._examiner.labelled:
            both = both[..., without_slivers(true)]

        def drop(sums: np.ndarray) -> float:
            before, after = sums.reshape(2, 3, -1)
            return mean_iou(before) - mean_iou(after)

        terms = both.reshape(len(both), -1)
        loss = drop(terms.sum(axis=0))
        interval = intervals.of_statistic(drop, terms) or [-1.0, 1.0]  # One image bounds nothing.
        iou, share = mean_iou(both[:, 1].sum(axis=0)), float(right.sum() / true.sum())
        if self._examiner.labelled:
            return Result({"miou": iou, "pixel_accuracy": share}, loss, interval, accuracy=iou)
        return Result({"iou_vs_float": iou, "pixel_agreement": share}, loss, interval)
