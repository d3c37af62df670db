"""The layouts in which detectors give their boxes, and how to read each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from calib.comparison.tasks.detection.overlap import suppress
from calib.data.boxes import Objects, from_centres, in_pixels
from calib.data.geometry import Size
from calib.data.tensors import to_array

MOST_BOXES = 300  # For an image, as YOLO and RT-DETR keep.


class Head(Protocol):
    @property
    def positions(self) -> Sequence[int]:
        """Of the outputs that it reads."""

    def decode(self, outputs: list[np.ndarray], size: Size, least: float) -> Iterator[Objects]:
        """Each image's boxes that score `least` or more, for an input of this size."""


class Columns(NamedTuple):
    """A part of an output whose last axis describes one box."""

    position: int
    columns: slice | int = slice(None)
    transposed: bool = False

    def of(self, outputs: list[np.ndarray]) -> np.ndarray:
        output = outputs[self.position]
        return (output.swapaxes(1, 2) if self.transposed else output)[..., self.columns]


@dataclass(frozen=True)
class Coordinates:
    """What the four numbers of a box mean."""

    centred: bool  # The centre, width and height, and not two corners.
    relative: bool  # Shares of the input's size, and not pixels.
    y_first: bool = False

    def corners(self, boxes: np.ndarray, size: Size) -> np.ndarray:
        boxes = np.nan_to_num(boxes[:, [1, 0, 3, 2]] if self.y_first else boxes).astype(np.float64)
        boxes = from_centres(boxes) if self.centred else boxes
        return in_pixels(boxes, size) if self.relative else boxes


@dataclass(frozen=True)
class Candidates:
    """A fixed number of boxes, each with a score for every class: DETR, YOLO and SSD.

    Attributes:
        background: The column that stands for no object.
        objectness: YOLOv5's further score, by which those of the classes are multiplied.
        suppress_above: The IoU at which the weaker of two boxes of a class is a duplicate.
    """

    boxes: Columns
    scores: Columns
    coordinates: Coordinates
    activation: Literal["softmax", "sigmoid"] | None = None
    background: int | None = None
    objectness: Columns | None = None
    suppress_above: float | None = None

    @property
    def positions(self) -> Sequence[int]:
        return sorted({self.boxes.position, self.scores.position})

    def decode(self, outputs: list[np.ndarray], size: Size, least: float) -> Iterator[Objects]:
        for boxes, scores in zip(self.boxes.of(outputs), self._scores(outputs), strict=True):
            if self.activation == "sigmoid":  # Such heads let one box stand for several classes.
                rows, classes = np.nonzero(scores >= least)
            else:
                rows = np.flatnonzero(scores.max(axis=1) >= least)
                classes = scores[rows].argmax(axis=1)
            corners = self.coordinates.corners(boxes[rows], size)
            found = Objects(corners, classes, scores[rows, classes])
            found = found.only(np.argsort(-scores[rows, classes], kind="stable"))
            if self.suppress_above is not None:
                found = suppress(found, self.suppress_above, MOST_BOXES)
            yield found.only(slice(MOST_BOXES))

    def _scores(self, outputs: list[np.ndarray]) -> np.ndarray:
        from scipy.special import expit, softmax

        scores = self.scores.of(outputs).astype(np.float32)
        if self.activation is not None:
            scores = softmax(scores, axis=-1) if self.activation == "softmax" else expit(scores)
        if self.background is not None:
            scores[..., self.background] = 0
        return scores if self.objectness is None else scores * self.objectness.of(outputs)


@dataclass(frozen=True)
class Finished:
    """Boxes that the model has already chosen, each with one score and one class.

    Attributes:
        classes: `None` for a model of one class.
        count: The output that says how many of an image's boxes are not padding.
    """

    boxes: Columns
    scores: Columns
    classes: Columns | None
    coordinates: Coordinates
    count: int | None = None

    @property
    def positions(self) -> Sequence[int]:
        parts = (self.boxes, self.scores, self.classes)
        counts = [] if self.count is None else [self.count]
        return sorted({*(part.position for part in parts if part), *counts})

    def decode(self, outputs: list[np.ndarray], size: Size, least: float) -> Iterator[Objects]:
        boxes = self.boxes.of(outputs)
        boxes = boxes[None] if boxes.ndim == 2 else boxes  # One image may have no batch axis.
        scores = self.scores.of(outputs).reshape(boxes.shape[:2])
        classes = self.classes.of(outputs) if self.classes else np.zeros(scores.shape)
        classes = np.rint(classes).astype(np.int64).reshape(scores.shape)
        for image in range(len(boxes)):
            kept = (scores[image] >= least) & (classes[image] >= 0)
            if self.count is not None:
                kept &= np.arange(len(kept)) < outputs[self.count].ravel()[image]
            corners = self.coordinates.corners(boxes[image][kept], size)
            yield Objects(corners, classes[image][kept], scores[image][kept])


@dataclass(frozen=True)
class Decoded:
    """Any other head, read by the user's function."""

    decoder: Callable[[list[np.ndarray]], Any]
    positions: Sequence[int]

    def decode(self, outputs: list[np.ndarray], size: Size, least: float) -> Iterator[Objects]:
        for found in self.decoder(list(outputs)):
            if isinstance(found, Mapping):
                found = found["boxes"], found["scores"], found["labels"]
            boxes, scores, classes = (to_array(x, "The decoder's result") for x in found)
            boxes, scores = boxes.reshape(len(scores), 4).astype(np.float64), scores.ravel()
            classes = classes.reshape(scores.shape).astype(np.int64)
            yield Objects(np.nan_to_num(boxes), classes, scores).only(scores >= least)
