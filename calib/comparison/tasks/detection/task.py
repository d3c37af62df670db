"""The options of the task, and fitting it to a model and its labels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from calib.comparison.tasks.base import Task
from calib.comparison.tasks.detection.examiner import BoxExaminer, Reader
from calib.comparison.tasks.detection.heads import Decoded, Head
from calib.comparison.tasks.detection.numbering import find_numbering
from calib.comparison.tasks.detection.recognition import find_head, is_telling
from calib.comparison.tasks.images import check_labels, class_names, input_image
from calib.comparison.tasks.steps import FloatRun
from calib.data.boxes import Objects
from calib.errors import BackendError, DataError, OptionError, how_to_install

_CONFIDENCES = (0.5, 0.25)
_LEAST_MAP_50 = 0.05  # Any working detector has far more, on labels that belong to the images.
_HEADS = (
    "DETR's logits and boxes, YOLO's raw output, rows of [left, top, right, bottom, score, class],"
    " or separate boxes, scores and classes. For any other head, pass"
    " task=calib.task('detection', decoder=...)"
)
_DECODER = (
    "a decoder that returns (boxes, scores, classes) for each image of a batch, with boxes as"
    " left, top, right and bottom in the input's pixels"
)


@dataclass(frozen=True)
class Detection(Task):
    """Boxes are judged by COCO's mAP: against the labels, or the float model's confident boxes.

    Attributes:
        decoder: For a head that calib does not know. It takes a batch's outputs, and returns
            `(boxes, scores, classes)` for each image, with corners in the input's pixels.
        confidence: The score from which a box is confident: 0.5, or 0.25 if none reaches that.
        nms_iou: In a raw output, the IoU above which a weaker box is suppressed.
    """

    name: ClassVar[str] = "detection"

    decoder: Callable[[list[np.ndarray]], Any] | None = None
    confidence: float | None = None
    nms_iou: float = 0.7

    def __post_init__(self) -> None:
        if self.decoder is not None and not callable(self.decoder):
            raise OptionError(f"`decoder` must be a function, not {self.decoder!r}")
        for name in ("confidence", "nms_iou"):
            value = getattr(self, name)
            is_share = isinstance(value, Real) and 0 < float(value) <= 1
            if not is_share and (value is not None or name == "nms_iou"):
                raise OptionError(f"`{name}` must be above 0 and at most 1, not {value!r}")

    def is_evident(self, run: FloatRun) -> bool:
        if input_image(run.first.batch) is None or (head := self._head(run)) is None:
            return False
        try:
            return is_telling(head, run) and self._reader(run, head) is not None
        except BackendError:
            return False

    def fit(self, run: FloatRun) -> BoxExaminer:
        if find_spec("pycocotools") is None:
            raise OptionError(
                f"the task detection needs pycocotools; {how_to_install('detection')}"
            )
        if (head := self._head(run)) is None:
            raise run.misfit(self.name, _HEADS)
        try:
            reader = self._reader(run, head)
        except BackendError as error:
            raise run.misfit(
                self.name, f"{_DECODER if self.decoder else _HEADS} ({error})"
            ) from error
        if run.labelled:
            return self._with_labels(run, reader or Reader(head, _CONFIDENCES[-1]))
        if reader is None:
            raise run.misfit(
                self.name,
                "labels, or images in which the float model finds something, but no box scores"
                f" {self.confidence or _CONFIDENCES[-1]:g}. Check the preprocessing, or lower"
                " `confidence`",
            )
        return BoxExaminer(run, reader, None, class_names(run))

    def _head(self, run: FloatRun) -> Head | None:
        if self.decoder is not None:
            return Decoded(self.decoder, range(len(run.names)))
        return find_head(run, self.nms_iou)

    def _reader(self, run: FloatRun, head: Head) -> Reader | None:
        """With the first confidence that some box reaches."""
        for confidence in (self.confidence,) if self.confidence else _CONFIDENCES:
            reader = Reader(head, confidence)
            if any(len(found) for step in run for found in reader.confident(step)):
                return reader
        return None

    def _with_labels(self, run: FloatRun, reader: Reader) -> BoxExaminer:
        check_labels(run)
        categories: dict[int, str] = {}

        def images() -> Iterator[tuple[Objects, Objects]]:
            for step in run:
                for truth, found in zip(reader.labels(step), reader.confident(step), strict=True):
                    categories.update(truth.categories or {})
                    yield truth, found

        try:
            numbering = find_numbering(images())
        except DataError as error:
            needs = f"labels of boxes, or use_labels=False (--no-labels). {str(error).rstrip('.')}"
            raise run.misfit(self.name, needs) from None
        names = {numbering[i]: name for i, name in categories.items()} | dict(class_names(run))
        examiner = BoxExaminer(run, reader, numbering, names)
        if np.isnan(map_50 := examiner.float_precisions[0, 0]):
            raise run.misfit(self.name, "labels with at least one box that is not a crowd")
        if map_50 < _LEAST_MAP_50:
            raise run.misfit(
                self.name,
                f"labels that fit the float model, but its mAP at an IoU of 0.5 is {map_50:.3f}."
                " Check the preprocessing, the order of the classes, and that a transform which"
                " resizes an image also moves its boxes; or pass use_labels=False (--no-labels)",
            )
        return examiner
