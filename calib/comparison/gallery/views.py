"""How a task describes one sample to the page: plain data, with nothing drawn yet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Box:
    """A detection. Its corners are shares, from 0 to 1, of the model input's width and height."""

    left: float
    top: float
    right: float
    bottom: float
    label: str
    score: float | None = None


@dataclass(frozen=True)
class View:
    """What one model, or the label, says of one sample. A task fills in the field that suits it."""

    ranking: Sequence[tuple[str, float | None]] = ()  # The top classes, with their probabilities.
    boxes: Sequence[Box] | None = None
    mask: np.ndarray | None = None  # Classes, [height, width] at any size; negative if unlabelled.
    text: str | None = None
    tokens: Sequence[str] | None = None  # In place of `text`, where positions must line up.


@dataclass(frozen=True)
class Change:
    """One sample, as the float model and a quantized one saw it."""

    summary: str  # What it lost, such as "IoU 0.62".
    before: View = field(default_factory=View)
    after: View = field(default_factory=View)
    truth: View | None = None
    class_names: Mapping[int, str] = field(default_factory=dict)  # For the masks.
