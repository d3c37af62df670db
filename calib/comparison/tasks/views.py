"""What a model says of one sample, as plain data that a page can show."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class Box(NamedTuple):
    """The corners are fractions of the width and height of the model's input."""

    left: float
    top: float
    right: float
    bottom: float
    label: str
    score: float | None = None  # The truth has none.


@dataclass(frozen=True)
class Answer:
    """A task fills in one of these."""

    classes: list[tuple[str, float | None]] | None = None  # With their probability, best first.
    boxes: list[Box] | None = None
    mask: np.ndarray | None = None  # [height, width] classes over the input; negative for none.
    text: str | None = None
    tokens: list[str] | None = None  # The next token at each position.


@dataclass(frozen=True)
class View:
    """The float model's answer beside a row's."""

    reference: Answer
    quantized: Answer
    truth: Answer | None = None
    prompt: str | None = None  # The sample itself, if it is a text.
    summary: str = ""  # What it lost, such as "IoU 0.62".
    class_names: Mapping[int, str] = field(default_factory=dict)  # Of the masks.
