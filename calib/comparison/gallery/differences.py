"""What two answers do not share: words, tokens and boxes."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher

from calib.comparison.tasks.views import Box
from calib.pages.blocks import Span

_SAME_BOX_IOU = 0.5
_PUNCTUATION = ".,;:!?\"'"
_MOST_PLACES = 5
_CONTEXT_TOKENS = 6


def marked_words(text: str, other: str) -> list[Span]:
    """`text`, with the words marked that `other` does not have there."""
    words, others = text.split(), other.split()
    matcher = SequenceMatcher(None, _plain(words), _plain(others), autojunk=False)
    spans: list[Span] = []
    for kind, start, end, _, _ in matcher.get_opcodes():
        if start < end:
            spans += [Span(" "), Span(" ".join(words[start:end]), marked=kind != "equal")]
    return spans[1:]


def marked_tokens(
    tokens: Sequence[str], others: Sequence[str], truth: Sequence[str]
) -> list[list[Span]]:
    """A line for each of the first places where the predictions differ, after its real context."""
    places = [
        at for at, (one, other) in enumerate(zip(tokens, others, strict=False)) if one != other
    ]
    lines = []
    for at in places[:_MOST_PLACES]:
        context = "".join(truth[max(at - _CONTEXT_TOKENS, 0) : at]).replace("\n", "↵")
        token = tokens[at].replace("\n", "↵")
        gap = " " if token.startswith(" ") else ""
        lines.append([Span(f"…{context}{gap}"), Span(token.strip() or "␣", marked=True)])
    return lines


def unmatched(boxes: Sequence[Box], others: Sequence[Box]) -> list[bool]:
    """For each box, whether `others` has none of its class in that place. Each serves once."""
    free, lacking = list(others), []
    for box in boxes:
        best = max(free, key=lambda other: _overlap(box, other), default=None)
        if best is not None and _overlap(box, best) >= _SAME_BOX_IOU:
            free.remove(best)
            lacking.append(False)
        else:
            lacking.append(True)
    return lacking


def _plain(words: Sequence[str]) -> list[str]:
    """Case and punctuation are no word errors."""
    return [word.strip(_PUNCTUATION).casefold() for word in words]


def _overlap(one: Box, other: Box) -> float:
    width = max(min(one.right, other.right) - max(one.left, other.left), 0)
    height = max(min(one.bottom, other.bottom) - max(one.top, other.top), 0)
    union = sum((x.right - x.left) * (x.bottom - x.top) for x in (one, other)) - width * height
    return width * height / union if one.label == other.label and union > 0 else 0.0
