"""Boxes and masks that belong to an image file, and follow its pixels into the model's input."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from calib.data import pixels
from calib.data.boxes import Objects, in_pixels
from calib.data.geometry import Box, Plan, Size
from calib.errors import DataError

if TYPE_CHECKING:
    from PIL.Image import Image

UNLABELLED = -1  # In a mask: the padding around a letterboxed image, for one.
IGNORED = 255  # By custom, the pixels that annotators left out.
_RATIO_TOLERANCE = 0.02
_FAULT = "unreadable label"


class Turn(NamedTuple):
    """A rotation or mirroring, as up to three steps in this order."""

    swap: bool = False  # Of rows and columns.
    flip_x: bool = False
    flip_y: bool = False

    def undone(self) -> "Turn":
        return Turn(True, self.flip_y, self.flip_x) if self.swap else self


_TURNS = {
    None: Turn(),
    "FLIP_LEFT_RIGHT": Turn(flip_x=True),
    "ROTATE_180": Turn(flip_x=True, flip_y=True),
    "FLIP_TOP_BOTTOM": Turn(flip_y=True),
    "TRANSPOSE": Turn(swap=True),
    "ROTATE_270": Turn(swap=True, flip_x=True),
    "TRANSVERSE": Turn(True, True, True),
    "ROTATE_90": Turn(swap=True, flip_y=True),
}


@dataclass(frozen=True)
class Framing:
    """How one stored image became a sample.

    Attributes:
        stored: Its size in the file.
        exif: What turns it upright.
        upright: Whether the sample was turned so.
        plan: How it was then cropped and resized.
    """

    stored: Size
    exif: Turn
    upright: bool
    plan: Plan

    @staticmethod
    def of(image: "Image", upright: bool, plan: Callable[[Size], Plan]) -> "Framing":
        if image.format == "TIFF":
            image.load()  # Pillow turns a TIFF as it loads.
        stored, exif = (image.height, image.width), _TURNS[pixels.turn(image)]
        return Framing(stored, exif, upright, plan(_turned(stored, upright and exif.swap)))

    def objects(self, objects: Objects, drawn_on: Size | None, origin: object) -> Objects:
        """From boxes in shares of the image. What a crop cuts off is dropped."""
        turn, corners = self._turn_from(drawn_on, origin), objects.boxes.reshape(-1, 2, 2)
        corners = corners[..., ::-1] if turn.swap else corners
        corners = np.where([turn.flip_x, turn.flip_y], 1 - corners, corners)
        boxes = in_pixels(np.sort(corners, axis=1).reshape(-1, 4), self._size)
        region = self.plan.region or Box(0, 0, *self._size)
        window = self.plan.window or Box(0, 0, *self.plan.size)
        scale = self.plan.size[1] / region.width, self.plan.size[0] / region.height
        boxes = (boxes - [region.left, region.top] * 2) * (scale * 2)
        boxes = (boxes - [window.left, window.top] * 2).clip(0, [window.width, window.height] * 2)
        return replace(objects, boxes=boxes).with_area()

    def mask(self, classes: np.ndarray, origin: object) -> np.ndarray:
        """Each pixel of the sample takes the class of the mask's nearest."""
        turn = self._turn_from((classes.shape[0], classes.shape[1]), origin)
        classes = classes.T if turn.swap else classes
        classes = classes[:: -1 if turn.flip_y else 1, :: -1 if turn.flip_x else 1]
        region = self.plan.region or Box(0, 0, *self._size)
        window = self.plan.window or Box(0, 0, *self.plan.size)
        # Where each row's and column's centre lies in the region, from 0 to 1.
        down = (np.arange(window.height) + window.top + 0.5) / self.plan.size[0]
        across = (np.arange(window.width) + window.left + 0.5) / self.plan.size[1]
        rows = (region.top + down * region.height) * classes.shape[0] / self._size[0]
        columns = (region.left + across * region.width) * classes.shape[1] / self._size[1]
        nearest = classes.take(rows.astype(int), 0, mode="clip")
        nearest = nearest.take(columns.astype(int), 1, mode="clip").astype(np.int16)
        nearest[(down < 0) | (down > 1)] = nearest[:, (across < 0) | (across > 1)] = UNLABELLED
        return nearest

    @property
    def shown(self) -> Size:
        """The image's size in a viewer."""
        return _turned(self.stored, self.exif.swap)

    @property
    def _size(self) -> Size:
        return _turned(self.stored, self.upright and self.exif.swap)

    def _turn_from(self, drawn_on: Size | None, origin: object) -> Turn:
        """Labels are drawn on the image as viewers show it, unless their size says otherwise."""
        shown = self.shown
        if drawn_on is None or (drawn_on != self.stored and _is_scaled(drawn_on, shown)):
            is_upright = True
        elif _is_scaled(drawn_on, self.stored):
            is_upright = shown == self.stored
        else:
            raise DataError(
                f"{origin} is for an image of {drawn_on[1]} x {drawn_on[0]} pixels, but this one "
                f"has {shown[1]} x {shown[0]}."
            )
        if is_upright == self.upright:
            return Turn()
        return self.exif if self.upright else self.exif.undone()


Label = Objects | np.ndarray | dict[str, str]  # The last says why there is none.
Annotate = Callable[[int, Framing], Label]


@dataclass(frozen=True)
class Annotations:
    """The annotated images, and how to read the label of the one at a position."""

    files: list[Path]
    read: Annotate | None  # None where there are several kinds to choose from.


def with_offset(annotate: Annotate, offset: int) -> Annotate:
    """Adds to every class. A pixel whose class falls below 0 is unlabelled, as ADE20K's 0 is."""

    def read(row: int, framing: Framing) -> Label:
        label = annotate(row, framing)
        if isinstance(label, dict):
            return label
        if isinstance(label, Objects):
            return replace(label, classes=label.classes + offset, categories=None)
        return np.where((label < 0) | (label == IGNORED), label, label + offset)

    return read


def with_faults_deferred(annotate: Annotate, files: list[Path]) -> Annotate:
    """For labels that nobody asked for. They must not stop a calibration, which needs none."""

    def read(row: int, framing: Framing) -> Label:
        try:
            return annotate(row, framing)
        except DataError as error:
            return {_FAULT: f"For the image {files[row]}, {error}"}

    return read


def refuse_faulty(labels: np.ndarray | None) -> None:
    """Raise a deferred fault, now that the labels are needed."""
    for label in () if labels is None else labels:
        if isinstance(label, dict) and _FAULT in label:
            raise DataError(f"{label[_FAULT]} To do without, pass use_labels=False (--no-labels).")


def _turned(size: Size, swap: bool) -> Size:
    return (size[1], size[0]) if swap else size


def _is_scaled(size: Size, other: Size) -> bool:
    """Whether one is the other, enlarged or shrunk and rounded to whole pixels."""
    tolerance = _RATIO_TOLERANCE + 1 / min(*size, *other)
    return abs(size[0] * other[1] / (size[1] * other[0]) - 1) <= tolerance
