"""From a task's view of a sample, and the model's input, to the record that a report keeps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calib.comparison.gallery import pictures
from calib.comparison.gallery.records import Answer, Sample
from calib.comparison.gallery.views import Box, Change, View
from calib.data import Batch
from calib.data.batch import holds_samples
from calib.data.preprocess import Preprocess
from calib.signature import TensorSpec

_MOST_BOXES = 50
_MOST_CHARACTERS = 2000


@dataclass(frozen=True)
class Inputs:
    """Turns what a model was fed back into what a person can look at."""

    specs: Sequence[TensorSpec] = ()
    preprocess: Preprocess | None = None
    tokenizer: Any = None

    def of(self, batch: Batch, index: int) -> dict[str, np.ndarray]:
        held = zip(self.specs, batch.inputs, holds_samples(batch, self.specs), strict=True)
        return {spec.name: array[index] for spec, array, has_rows in held if has_rows}

    def picture(self, sample: dict[str, np.ndarray]) -> np.ndarray | None:
        found = (pictures.restored(array, self.preprocess) for array in sample.values())
        return next((each for each in found if each is not None), None)

    def text(self, sample: dict[str, np.ndarray]) -> str | None:
        if self.tokenizer is None or "input_ids" not in sample:
            return None
        return _cut(self.tokenizer.decode(sample["input_ids"].tolist(), skip_special_tokens=True))


def kept(number: int, change: Change, picture: np.ndarray | None, text: str | None) -> Sample:
    before, after, truth = change.before, change.after, change.truth
    masks = [x.mask for x in (before, after, truth) if x is not None and x.mask is not None]
    classes = pictures.commonest_classes(masks)
    changed = None
    if before.mask is not None and after.mask is not None:
        changed = pictures.change_overlay(before.mask, after.mask)
    if picture is None and (masks or before.boxes is not None):  # They need a canvas.
        picture = np.full((*(masks[0].shape if masks else (300, 300)), 3), 235, np.uint8)
    return Sample(
        number,
        change.summary,
        _answer(before, classes),
        _answer(after, classes),
        truth and _answer(truth, classes),
        picture=None if picture is None else pictures.as_jpeg(picture),
        text=text,
        changed_pixels=changed,
        mask_classes=[change.class_names.get(x, f"class {x}") for x in classes],
    )


def _answer(view: View, mask_classes: Sequence[int]) -> Answer:
    classes: dict[str, float | None] = {}
    for name, share in view.ranking:  # Two classes may have one name, as ImageNet's cranes do.
        classes[f"{name} (another)" if name in classes else str(name)] = _finite(share)
    return Answer(
        classes,
        None if view.boxes is None else _surest(view.boxes),
        None if view.mask is None else pictures.mask_overlay(view.mask, mask_classes),
        None if view.text is None else _cut(view.text),
        None if view.tokens is None else list(view.tokens),
    )


def _surest(boxes: Sequence[Box]) -> list[Box]:
    """A ruined detector finds hundreds, some of them outside the picture."""
    found = []
    for box in sorted(boxes, key=lambda box: -(box.score or 0))[:_MOST_BOXES]:
        corners = np.nan_to_num(np.array([box.left, box.top, box.right, box.bottom], float))
        left, top, right, bottom = corners.clip(0, 1).round(4).tolist()
        found.append(Box(left, top, right, bottom, str(box.label), _finite(box.score)))
    return found


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and np.isfinite(value) else None


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "…"
