"""From a task's view of a sample, and the model's input, to the record that a report keeps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calib.comparison.gallery import pictures
from calib.comparison.gallery.records import Sample, Side
from calib.comparison.tasks.views import Answer, Box, View
from calib.data import Batch
from calib.data.preprocess import Preprocess
from calib.huggingface.card import Card
from calib.signature import TensorSpec

_MOST_BOXES = 50
_MOST_CHARACTERS = 2000
_BLANK_SIZE, _BLANK_GREY = (300, 300), 235


@dataclass(frozen=True)
class Inputs:
    """Turns what a model was fed back into what a person can look at."""

    specs: Sequence[TensorSpec]
    preprocess: Preprocess | None = None
    card: Card | None = None

    def picture(self, batch: Batch, index: int) -> np.ndarray | None:
        found = (pictures.restored(x[index], self.preprocess) for x in self._rows(batch).values())
        return next((each for each in found if each is not None), None)

    def text(self, batch: Batch, index: int) -> str | None:
        ids = self._rows(batch).get("input_ids")
        if ids is None or self.card is None or self.card.processor is None:
            return None
        return str(self.card.tokenizer.decode(ids[index].tolist(), skip_special_tokens=True))

    def _rows(self, batch: Batch) -> dict[str, np.ndarray]:
        named = zip(self.specs, batch.inputs, strict=False)
        return {spec.name: x for spec, x in named if x.ndim and len(x) >= batch.samples}


def kept(number: int, view: View, picture: np.ndarray | None, text: str | None) -> Sample:
    before, after, truth = view.reference, view.quantized, view.truth
    masks = [x.mask for x in (before, after, truth) if x is not None and x.mask is not None]
    classes = pictures.commonest_classes(masks)
    changed = None
    if before.mask is not None and after.mask is not None:
        changed = pictures.change_overlay(before.mask, after.mask)
    if picture is None and (masks or before.boxes is not None):  # They need a canvas.
        picture = np.full((*(masks[0].shape if masks else _BLANK_SIZE), 3), _BLANK_GREY, np.uint8)
    return Sample(
        number,
        view.summary,
        _side(before, classes),
        _side(after, classes),
        None if truth is None else _side(truth, classes),
        picture=None if picture is None else pictures.as_jpeg(picture),
        text=_cut(view.prompt or text),
        changed_pixels=changed,
        mask_classes=[view.class_names.get(x, f"class {x}") for x in classes],
    )


def _side(answer: Answer, mask_classes: Sequence[int]) -> Side:
    classes: dict[str, float | None] = {}
    for name, share in answer.classes or ():  # Two may have one name, as ImageNet's cranes do.
        classes[f"{name} (another)" if name in classes else str(name)] = _finite(share)
    return Side(
        classes,
        None if answer.boxes is None else _surest(answer.boxes),
        None if answer.mask is None else pictures.mask_overlay(answer.mask, mask_classes),
        _cut(answer.text),
        answer.tokens,
    )


def _surest(boxes: Sequence[Box]) -> list[Box]:
    """A ruined detector finds hundreds, some of them outside the picture."""
    found = []
    for box in sorted(boxes, key=lambda box: -(box.score or 0))[:_MOST_BOXES]:
        left, top, right, bottom = (
            np.nan_to_num(np.array(box[:4], float)).clip(0, 1).round(4).tolist()
        )
        found.append(Box(left, top, right, bottom, str(box.label), _finite(box.score)))
    return found


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and np.isfinite(value) else None


def _cut(text: str | None) -> str | None:
    return f"{text[:_MOST_CHARACTERS]}…" if text and len(text) > _MOST_CHARACTERS else text
