"""Reading an output as a class for each pixel."""

import math
import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from calib.comparison.tasks.images import input_image, input_size, is_channels_last
from calib.comparison.tasks.steps import FloatRun
from calib.data.geometry import Size

_MOST_CLASSES = 4096
_TELLING_NAME = re.compile(r"seg|mask", re.IGNORECASE)


@dataclass(frozen=True)
class ClassMap:
    """An output with a score for each class, one score for the foreground, or the classes.

    Attributes:
        classes: How many there are; for an output of classes, as far as the float model shows.
        threshold: Above which the one score means the foreground.
    """

    position: int
    kind: Literal["scores", "foreground", "classes"]
    channels_last: bool
    classes: int
    threshold: float = 0.0

    def planes(self, outputs: list[np.ndarray]) -> np.ndarray:
        return _planes(outputs[self.position], self.channels_last)

    def read(self, planes: np.ndarray, size: Size | None = None) -> np.ndarray:
        """One image's classes, at its own size or at `size`."""
        size = size or (planes.shape[1], planes.shape[2])
        if self.kind == "classes":
            rows, columns = (_centres(*pair).astype(int) for pair in _sides(planes[0], size))
            return np.rint(planes[0][np.ix_(rows, columns)]).astype(np.int64)
        if self.kind == "foreground":
            return (_bilinear(planes[0], size) > self.threshold).astype(np.int64)
        if planes.shape[1:] == size:
            return planes.argmax(axis=0)
        # A class at a time: all 150 of ADE20K's, at 512 pixels, would take 157 MB.
        best, classes = np.full(size, -np.inf, np.float32), np.zeros(size, np.int64)
        for index in _contenders(planes):
            scores = _bilinear(planes[index], size)
            classes[scores > best] = index
            np.maximum(best, scores, out=best)
        return classes


def find_map(run: FloatRun, output: str | None, threshold: float | None) -> ClassMap | None:
    """The output of this name, or else the first with the shape of an image."""
    first = run.first
    for position, (name, values) in enumerate(zip(run.names, first.reference, strict=True)):
        is_image = values.ndim in (3, 4) and len(values) == first.batch.samples and values.size
        if output not in (None, name) or not is_image or values.dtype.kind not in "biuf":
            continue
        last = values.ndim == 4 and _has_channels_last(run, values)
        _, channels, *size = _planes(values, last).shape
        if min(size) < 2:
            continue
        if channels > 1:
            return ClassMap(position, "scores", last, channels)
        low, high, whole = math.inf, -math.inf, True
        for step in run:
            values = step.reference[position].astype(np.float64)
            low, high = min(low, values.min()), max(high, values.max())
            whole = whole and bool((values == np.rint(values)).all())
        if whole and threshold is None and low >= -1 and high < _MOST_CLASSES:
            return ClassMap(position, "classes", last, max(int(high) + 1, 2))
        usual = 0.5 if low >= 0 and high <= 1 else 0.0  # Probabilities, or logits.
        return ClassMap(position, "foreground", last, 2, usual if threshold is None else threshold)
    return None


def looks_like_segments(run: FloatRun, found: ClassMap) -> bool:
    """Whether it is surely no picture, depth map, heat map or map of features."""
    planes = found.planes(run.first.reference)[0]
    height, width = input_size(run.first.batch)
    if not _has_shape(planes.shape[1:], (height, width)) or planes.shape[1] > height:
        return False
    name = run.names[found.position]
    architecture = run.card.architecture.__name__ if run.card else ""
    if _TELLING_NAME.search(name) or architecture.endswith("ForSemanticSegmentation"):
        return True
    if found.kind == "foreground" or 8 * planes.shape[1] < height:
        return False
    if found.kind == "classes":  # Pictures come as bytes or floats.
        return planes.dtype.kind == "b" or (planes.dtype.kind == "i" and planes.itemsize >= 4)
    if planes.min() >= 0:
        return bool(np.allclose(planes.sum(axis=0), 1, atol=0.01))
    if name == "logits":
        return True
    # Up to four channels may be colours or a flow. In logits, one class stands out over a region.
    classes, ranked = planes.argmax(axis=0), np.sort(planes, axis=0)
    in_regions = (classes[:, 1:] == classes[:, :-1]).mean() > 0.9
    return len(planes) > 4 and bool(in_regions and np.median(ranked[-1] - ranked[-2]) > 1)


def _has_channels_last(run: FloatRun, values: np.ndarray) -> bool:
    """The axes that have the input's proportions are the image's. In doubt, as in the input."""
    size = input_size(run.first.batch)
    first, last = _has_shape(values.shape[2:], size), _has_shape(values.shape[1:3], size)
    images = input_image(run.first.batch)
    return last if first != last else images is not None and is_channels_last(images)


def _has_shape(size: tuple[int, ...], image: Size) -> bool:
    """Whether the size is the image's, scaled and rounded."""
    return abs(size[0] * image[1] - size[1] * image[0]) < max(image)


def _planes(values: np.ndarray, channels_last: bool) -> np.ndarray:
    """`[images, channels, height, width]`."""
    if values.ndim == 3:
        return values[:, None]
    return values.transpose(0, 3, 1, 2) if channels_last else values


def _sides(plane: np.ndarray, size: Size) -> list[tuple[int, int]]:
    return list(zip(plane.shape, size, strict=True))


def _centres(old: int, new: int) -> np.ndarray:
    return (np.arange(new) + 0.5) * old / new


def _bilinear(plane: np.ndarray, size: Size) -> np.ndarray:
    """As torch's `interpolate` without `align_corners`, which is how models are evaluated."""
    plane = plane.astype(np.float32)
    for old, new in _sides(plane, size):
        places = (_centres(old, new) - 0.5).clip(0, old - 1)
        below = places.astype(int)
        share = (places - below).astype(np.float32)[:, None]
        plane = (plane[below] * (1 - share) + plane[(below + 1).clip(0, old - 1)] * share).T
    return plane


def _contenders(planes: np.ndarray) -> list[int]:
    """The classes that can win anywhere between four neighbouring pixels; most cannot."""
    corners = planes[:, :-1, :-1], planes[:, 1:, :-1], planes[:, :-1, 1:], planes[:, 1:, 1:]
    to_beat = np.minimum.reduce(corners).max(axis=0)
    return np.flatnonzero((np.maximum.reduce(corners) >= to_beat).any(axis=(1, 2))).tolist()
