"""The samples that a report keeps. They hold users' data, so they exist only on request."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from calib.comparison.tasks.views import Box


@dataclass(frozen=True)
class Side:
    """An `Answer` in a form that JSON can hold."""

    classes: dict[str, float | None] = field(default_factory=dict)
    boxes: list[Box] | None = None
    mask: str | None = None  # A PNG in base64, to lay over the picture.
    text: str | None = None
    tokens: list[str] | None = None


@dataclass(frozen=True)
class Sample:
    number: int  # From 1, in the order of evaluation.
    summary: str
    reference: Side
    quantized: Side
    truth: Side | None = None
    picture: str | None = None  # The model's input, as a JPEG in base64.
    text: str | None = None  # The model's input, decoded.
    changed_pixels: str | None = None  # Like a mask.
    mask_classes: list[str] = field(default_factory=list)  # In the order of their colours.


@dataclass(frozen=True)
class Gallery:
    """The samples on which one row lost most, the worst first."""

    row: str | None = None
    samples: list[Sample] = field(default_factory=list)
    reason: str | None = None  # Why there are none.


def restore(saved: dict[str, Any] | None) -> Gallery | None:
    if saved is None:
        return None
    return Gallery(saved["row"], [_sample(each) for each in saved["samples"]], saved["reason"])


def _sample(saved: dict[str, Any]) -> Sample:
    sides: dict[str, Any] = {
        x: _side(saved[x]) for x in ("reference", "quantized", "truth") if saved[x]
    }
    return Sample(**saved | sides)


def _side(saved: dict[str, Any]) -> Side:
    boxes: Any = saved["boxes"] and [Box(*each) for each in saved["boxes"]]
    return Side(**saved | {"boxes": boxes})
