"""Pictures small enough to embed: a model's input as it was before normalising, and masks."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from calib.data.preprocess import PRESETS, Preprocess
from calib.pages import style

if TYPE_CHECKING:
    from PIL.Image import Image

_LONGEST_SIDE = 480
_SMALLEST_SIDE = 4
_MASK_OPACITY = 140
_RAW = Preprocess(mean=(0,) * 3, std=(1 / 255,) * 3)
_USUAL = (PRESETS["yolo"], _RAW, *PRESETS.values())


def restored(sample: np.ndarray, preprocess: Preprocess | None) -> np.ndarray | None:
    """8-bit pixels as `[height, width, 3]`, or `None` if this input is not shaped like an image."""
    if sample.ndim != 3 or sample.dtype.kind not in "fiu":
        return None
    values = sample.transpose(1, 2, 0) if sample.shape[0] in (1, 3) else sample
    if values.shape[2] not in (1, 3) or min(values.shape[:2]) < _SMALLEST_SIDE:
        return None
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    if sample.dtype in (np.uint8, np.int8):
        pixels = values - np.iinfo(sample.dtype).min
        pixels = pixels[..., ::-1] if preprocess and preprocess.channels == "BGR" else pixels
    elif steps := preprocess or next((x for x in _USUAL if _explains(x, values)), None):
        pixels = _undone(steps, values)
    else:
        pixels = 255 * (values - values.min()) / (np.ptp(values) or 1)
    return np.broadcast_to(pixels.round().clip(0, 255), (*values.shape[:2], 3)).astype(np.uint8)


def as_jpeg(pixels: np.ndarray) -> str:
    return _encoded(_shrunk(pixels, smooth=True), format="JPEG", quality=82)


def commonest_classes(masks: Sequence[np.ndarray]) -> list[int]:
    """As many as there are colours, but for class 0, which is most models' background."""
    shares: dict[int, float] = {}
    for mask in masks:
        for number, count in zip(*np.unique(mask[mask > 0], return_counts=True), strict=True):
            shares[int(number)] = shares.get(int(number), 0) + count / mask.size
    return sorted(shares, key=shares.__getitem__, reverse=True)[: len(style.COLOURS)]


def mask_overlay(mask: np.ndarray, classes: Sequence[int]) -> str:
    """Each of `classes` in its colour, and all others but the background in grey."""
    colours = zip(classes, style.COLOURS, strict=False)
    return _overlay([(mask > 0, style.GREY), *((mask == x, colour) for x, colour in colours)])


def change_overlay(before: np.ndarray, after: np.ndarray) -> str:
    return _overlay([(before != after, style.ALERT)], opacity=230)


def _undone(steps: Preprocess, values: np.ndarray) -> np.ndarray:
    ordered = values[..., ::-1] if steps.channels == "BGR" else values
    return 255 * (ordered * np.array(steps.std) + np.array(steps.mean))


def _explains(steps: Preprocess, values: np.ndarray) -> bool:
    """With the right mean and deviation, the values are whole numbers from 0 to 255 again."""
    pixels = _undone(steps, values)
    is_whole = np.abs(pixels - pixels.round()) < 0.02
    return bool(pixels.min() > -1 and pixels.max() < 256 and is_whole.mean() > 0.5)


def _overlay(areas: Sequence[tuple[np.ndarray, str]], opacity: int = _MASK_OPACITY) -> str:
    from PIL.ImageColor import getrgb

    pixels = np.zeros((*areas[0][0].shape, 4), np.uint8)
    for area, colour in areas:
        pixels[area] = (*getrgb(colour), opacity)
    return _encoded(_shrunk(pixels, smooth=False), format="PNG")


def _shrunk(pixels: np.ndarray, smooth: bool) -> Image:
    from PIL.Image import Resampling, fromarray

    image = fromarray(pixels)
    image.thumbnail((_LONGEST_SIDE,) * 2, Resampling.LANCZOS if smooth else Resampling.NEAREST)
    return image


def _encoded(image: Image, **options: Any) -> str:
    image.save(file := io.BytesIO(), **options)
    return base64.b64encode(file.getvalue()).decode("ascii")
