"""The section of a report's page that shows the worst samples, float beside quantized."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from calib.comparison.gallery import differences
from calib.comparison.gallery.records import Gallery, Sample, Side
from calib.comparison.tasks.views import Box
from calib.pages import style
from calib.pages.blocks import (
    Bar,
    Card,
    Cards,
    Key,
    Outline,
    Panel,
    Paragraph,
    Picture,
    Section,
    Span,
)

_TITLE = "The samples that suffered most"


def sections(gallery: Gallery | None) -> Iterator[Section]:
    if gallery is None:
        return
    if not gallery.samples:
        yield Section(_TITLE, [Paragraph(f"There are none to show: {gallery.reason}.")])
        return
    introduction = f"Where {gallery.row} strays furthest from the float model, the worst first."
    first = gallery.samples[0].reference
    if first.boxes is not None:
        introduction += " A dashed red box is one that the other model did not find."
    elif first.classes:
        introduction += " A top class that changed is red."
    elif first.tokens is not None:
        introduction += " Marked: the next token, at the first places where the two disagree."
    elif first.text is not None:
        introduction += " Marked: where the two differ."
    yield Section(_TITLE, [Paragraph(introduction), Cards(list(map(_card, gallery.samples)))])


def _card(sample: Sample) -> Card:
    before, after, truth = sample.reference, sample.quantized, sample.truth
    panels = [_panel("Float", before, after, sample), _panel("Quantized", after, before, sample)]
    detail = sample.summary
    if sample.changed_pixels and sample.picture:
        changed = Picture(sample.picture, "The pixels that changed class", sample.changed_pixels)
        panels.append(Panel("Changed", changed))
    if truth and truth.classes:
        detail = " · ".join(filter(None, [detail, f"label: {', '.join(truth.classes)}"]))
    elif truth and truth.tokens is None:
        panels.append(_panel("Label", truth, truth, sample))
    panels = [panel for panel in panels if panel.picture or panel.bars or panel.lines]
    thumbnail = None
    if sample.picture and not any(panel.picture for panel in panels):
        thumbnail = Picture(sample.picture, "The model's input")
    keys = [Key(*pair, "■") for pair in zip(sample.mask_classes, style.COLOURS, strict=False)]
    return Card(f"Sample {sample.number}", detail, sample.text or "", panels, thumbnail, keys)


def _panel(title: str, answer: Side, other: Side, sample: Sample) -> Panel:
    if answer.boxes is not None and sample.picture:
        outlines = _outlines(answer.boxes, other.boxes or [])
        return Panel(title, Picture(sample.picture, f"{title} boxes", outlines=outlines))
    if answer.mask is not None and sample.picture:
        return Panel(title, Picture(sample.picture, f"{title} mask", answer.mask))
    if answer.tokens is not None:
        truth = (sample.truth and sample.truth.tokens) or []
        lines = differences.marked_tokens(answer.tokens, other.tokens or [], truth)
        return Panel(title, lines=lines)
    if answer.text is not None:
        words = differences.marked_words(answer.text, other.text or "")
        return Panel(title, lines=[words or [Span("(no words)")]])
    differs = list(answer.classes)[:1] != list(sample.reference.classes)[:1]
    ranked = enumerate(answer.classes.items())
    return Panel(title, bars=[Bar(*pair, marked=differs and not rank) for rank, pair in ranked])


def _outlines(boxes: Sequence[Box], others: Sequence[Box]) -> list[Outline]:
    outlines = []
    for box, marked in zip(boxes, differences.unmatched(boxes, others), strict=True):
        label = box.label if box.score is None else f"{box.label} {box.score:.0%}"
        outlines.append(Outline(box.left, box.top, box.right, box.bottom, label, marked))
    return sorted(outlines, key=lambda each: each.marked)  # What differs is drawn on top.
