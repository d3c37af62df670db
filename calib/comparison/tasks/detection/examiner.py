"""Scoring a row's boxes, and showing them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from calib.comparison.tasks.base import Criterion, Result
from calib.comparison.tasks.detection.heads import Head
from calib.comparison.tasks.detection.overlap import best_iou
from calib.comparison.tasks.detection.precision import Matches
from calib.comparison.tasks.images import input_size
from calib.comparison.tasks.steps import FloatRun, Step
from calib.comparison.tasks.views import Answer, Box, View
from calib.data.boxes import Objects, in_pixels, labelled_objects
from calib.errors import BackendError

_LEAST_SCORE = 0.001  # What COCO results are usually cut at.
_SAME_OBJECT = 0.5  # IoU.
_AGAINST_FLOAT = Criterion("map_vs_float", "1 - mAP against FP32's boxes", 0.2, ceiling=0.5)


@dataclass(frozen=True)
class Reader:
    """Reads the boxes of a step, as a list with an item for each image."""

    head: Head
    confidence: float

    def found(self, step: Step, outputs: list[np.ndarray], least: float) -> list[Objects]:
        try:
            images = list(self.head.decode(outputs, input_size(step.batch), least))
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise BackendError(f"its boxes cannot be read: {error!r}") from error
        if len(images) != step.batch.samples:
            raise BackendError(f"it has boxes for {len(images)} of {step.batch.samples} images")
        return images

    def confident(self, step: Step) -> list[Objects]:
        """The float model's."""
        return [x.with_area() for x in self.found(step, step.reference, self.confidence)]

    def plausible(self, step: Step, outputs: list[np.ndarray]) -> list[Objects]:
        """A box may cross the threshold by chance, so it is lost only below half of it."""
        return self.found(step, outputs, self.confidence / 2)

    def labels(self, step: Step) -> list[Objects]:
        assert step.batch.labels is not None
        return [labelled_objects(label, input_size(step.batch)) for label in step.batch.labels]

    def sure(self, found: Objects) -> Objects:
        assert found.scores is not None
        return found.only(found.scores >= self.confidence).with_area()


class BoxExaminer:
    """`numbering` gives the model's class for each label's, and is `None` without labels."""

    def __init__(
        self,
        run: FloatRun,
        reader: Reader,
        numbering: Mapping[int, int] | None,
        names: Mapping[int, str],
    ) -> None:
        self.reader, self._numbering, self._names = reader, numbering, names
        self.outputs: Sequence[str] = [run.names[at] for at in reader.head.positions]
        self.labelled = numbering is not None
        self.criterion = _AGAINST_FLOAT
        self.float_precisions = np.ones((1, 1))
        if self.labelled:
            tally = self.tally()
            for step in run:
                tally.update(step)
            self.float_precisions = tally.matches.mean_precisions()
            ceiling = max(float(self.float_precisions[0].mean()) / 3, 0.01)
            self.criterion = Criterion("map", "FP32 mAP - INT8 mAP", 0.01, ceiling)

    def tally(self) -> "_Tally":
        return _Tally(self)

    def truth(self, step: Step) -> list[Objects]:
        """The labels, with the model's numbers for the classes."""
        numbering = self._numbering or {}
        return [
            replace(x, classes=np.array([numbering[i] for i in x.classes.tolist()], np.int64))
            for x in self.reader.labels(step)
        ]

    def view(self, step: Step, sample: int) -> View:
        reader = self.reader
        before = reader.confident(step)[sample]
        plausible = reader.plausible(step, step.outputs)[sample]
        kept = int((best_iou(before, plausible) >= _SAME_OBJECT).sum())
        after = reader.sure(plausible)
        new = int((best_iou(after, before) < _SAME_OBJECT).sum())
        return View(
            self._answer(step, before),
            self._answer(step, after),
            self._answer(step, self.truth(step)[sample]) if self.labelled else None,
            summary=f"{kept} of {len(before)} boxes kept, {new} new",
        )

    def _answer(self, step: Step, objects: Objects) -> Answer:
        shares = objects.boxes / in_pixels(np.ones(4), input_size(step.batch))
        names = [self._names.get(i, str(i)) for i in objects.classes.tolist()]
        scores = [None] * len(objects) if objects.scores is None else objects.scores.tolist()
        rows = zip(shares.clip(0, 1).tolist(), names, scores, strict=True)
        return Answer(boxes=[Box._make([*corners, name, score]) for corners, name, score in rows])


class _Tally:
    def __init__(self, examiner: BoxExaminer) -> None:
        self._examiner = examiner
        self.matches = Matches()
        self._images = 0

    def update(self, step: Step) -> np.ndarray:
        reader = self._examiner.reader
        before, after = (reader.plausible(step, x) for x in (step.reference, step.outputs))
        truth, found = [reader.sure(each) for each in before], [x.with_area() for x in after]
        if self._examiner.labelled:
            truth, found = (
                self._examiner.truth(step),
                reader.found(step, step.outputs, _LEAST_SCORE),
            )
        for image in zip(truth, found, strict=True):
            self.matches.add(*image)
        self._images += step.batch.samples
        # The harm is how far each model's confident boxes are from any box of the other.
        return np.array(
            [
                (1 - best_iou(reader.sure(old), new)).sum()
                + (best_iou(reader.sure(new), old) < _SAME_OBJECT).sum()
                for old, new in zip(before, after, strict=True)
            ]
        )

    def result(self) -> Result:
        precisions, labelled = self.matches.mean_precisions(), self._examiner.labelled
        drop, *resampled = self._examiner.float_precisions.mean(axis=1) - precisions.mean(axis=1)
        interval = [-1.0, 1.0]  # One image bounds nothing.
        if self._images > 1:
            interval = np.nanquantile(resampled, [0.025, 0.975]).tolist()
        mean, at_50 = float(precisions[0].mean()), float(precisions[0, 0])
        if labelled:
            return Result({"map": mean, "map50": at_50}, float(drop), interval, accuracy=mean)
        return Result({"map_vs_float": mean, "map50_vs_float": at_50}, float(drop), interval)
