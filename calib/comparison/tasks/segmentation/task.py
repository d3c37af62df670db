"""The options of the task, and fitting it to a model and its labels."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import ClassVar

from calib.comparison.tasks.base import Task
from calib.comparison.tasks.images import check_labels, input_image
from calib.comparison.tasks.segmentation.examiner import MaskExaminer
from calib.comparison.tasks.segmentation.maps import ClassMap, find_map, looks_like_segments
from calib.comparison.tasks.segmentation.masks import Masks, find_masks
from calib.comparison.tasks.steps import FloatRun
from calib.data.annotations import IGNORED
from calib.errors import OptionError

_LEAST_KAPPA = 0.05  # How far a model must get from guessing (0) towards always right (1).
_OR_WITHOUT = "or pass use_labels=False (--no-labels)"
_OFFSET = "If 0 marks unlabelled pixels, as in ADE20K, pass label_offset=-1 (--label-offset -1)"


@dataclass(frozen=True)
class Segmentation(Task):
    """A class for each pixel is judged by mean IoU: against masks, or the float model's classes.

    Attributes:
        output: The output that segments. By default the first with the shape of an image.
        ignore_index: The class of a mask's pixels that do not count.
        threshold: Above which an output of one channel means the foreground. By default 0.5 for
            probabilities, and 0 for logits.
    """

    name: ClassVar[str] = "segmentation"

    output: str | None = None
    ignore_index: int = IGNORED
    threshold: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.ignore_index, Integral):
            raise OptionError(f"`ignore_index` must be a whole number, not {self.ignore_index!r}")
        if not isinstance(self.threshold, Real | None):
            raise OptionError(f"`threshold` must be a number, not {self.threshold!r}")

    def is_evident(self, run: FloatRun) -> bool:
        if input_image(run.first.batch) is None:
            return False
        if (found := find_map(run, self.output, self.threshold)) is None:
            return False
        masks = find_masks(run, found, self.ignore_index) if run.labelled else None
        if masks is not None and _are_telling(masks, found):
            return True
        return looks_like_segments(run, found) and _has_two_classes(run, found)

    def fit(self, run: FloatRun) -> MaskExaminer:
        if (found := find_map(run, self.output, self.threshold)) is None:
            named = f" called {self.output!r}" if self.output else ""
            raise run.misfit(
                self.name,
                f"an output{named} of [images, classes, height, width] scores, or of one score or"
                " class for each pixel",
            )
        if not run.labelled:
            if not _has_two_classes(run, found):
                raise run.misfit(
                    self.name,
                    "labels, or images in which the float model finds something, but it gives all"
                    " pixels one class. Check the preprocessing",
                )
            return MaskExaminer(run, found, None)
        if (masks := find_masks(run, found, self.ignore_index)) is None:
            check_labels(run)
            needs = f"labels that are masks, with a class for each pixel; {_OR_WITHOUT}"
            raise run.misfit(self.name, needs)
        if masks.classes > found.classes and found.kind != "classes":
            raise run.misfit(
                self.name,
                f"masks of the model's classes, from 0 to {found.classes - 1}, but they go up to"
                f" {masks.classes - 1}. {_OFFSET}; for another such value, set `ignore_index`",
            )
        examiner = MaskExaminer(run, found, masks)
        self._refuse_guessing(run, examiner)
        return examiner

    def _refuse_guessing(self, run: FloatRun, examiner: MaskExaminer) -> None:
        right, true, predicted = examiner.float_counts.sum(axis=0)
        if not true.any():
            raise run.misfit(self.name, "masks in which some pixels are labelled")
        accuracy, chance = right.sum() / true.sum(), true @ predicted / true.sum() ** 2
        # Where the masks have one class, guessing cannot be told from knowing.
        needed = 0.5 if (true > 0).sum() == 1 else chance + _LEAST_KAPPA * (1 - chance)
        if accuracy < needed:
            raise run.misfit(
                self.name,
                f"masks that fit the float model, but it gets {accuracy:.1%} of the pixels right,"
                f" and guessing would get {chance:.1%}. {_OFFSET}. If not, check the preprocessing"
                f" and the order of the classes, {_OR_WITHOUT}",
            )


def _are_telling(masks: Masks, found: ClassMap) -> bool:
    """Depths and grey pictures are whole numbers too, but have more levels than a mask would."""
    fits = masks.classes <= found.classes + (found.kind == "scores")  # Or counts from 1.
    return (
        fits
        and masks.levels <= found.classes + 2
        and (found.kind != "classes" or masks.levels < 64)
    )


def _has_two_classes(run: FloatRun, found: ClassMap) -> bool:
    seen: set[int] = set()
    for step in run:
        for classes in map(found.read, found.planes(step.reference)):
            seen |= {int(classes.min()), int(classes.max())}
            if len(seen) > 1:
                return True
    return False
