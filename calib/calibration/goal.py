"""What a user asks of the formats, and what `calibrate` found."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

from calib.errors import OptionError
from calib.formats.format import layer_format
from calib.graph import Model
from calib.graph.rules import as_layer
from calib.plan.decisions import Choice
from calib.plan.noise import Noise
from calib.plan.plan import Formats
from calib.refine import DepthwiseScales, Refinement

AUTO = "auto"
DEFAULT_FLOOR_DB = 18.0


@dataclass(frozen=True)
class Goal:
    """Formats by pattern, of which later ones win, and the SQNR that free layers must reach."""

    formats: tuple[tuple[str, str], ...] = ()
    min_sqnr_db: float | None = None
    # The layers whose input has a range that the user fixed. Only a floor that is given moves them.
    pinned: tuple[str, ...] = ()
    # The model gives logits for a vocabulary, so its free layers start from dynamic scales.
    language: bool = False

    @property
    def floor_db(self) -> float:
        return DEFAULT_FLOOR_DB if self.min_sqnr_db is None else self.min_sqnr_db

    @property
    def keeps_tokens(self) -> bool:
        """Whether the next token's probabilities are judged too, as they are without a floor."""
        return self.language and self.min_sqnr_db is None

    @property
    def purpose(self) -> str:
        return "to keep the next tokens" if self.keeps_tokens else purpose(self.floor_db)


def purpose(floor_db: float) -> str:
    return f"for an SQNR of {floor_db:g} dB"


def as_goal(
    formats: Formats | None, min_sqnr_db: float | None, passes: Sequence[object]
) -> Goal | None:
    """`None` stands for the textbook method, which measures nothing and chooses nothing."""
    if formats is None and min_sqnr_db is None and not passes:
        return None
    named = {"*": formats} if isinstance(formats, str) else {} if formats is None else formats
    if not isinstance(named, Mapping):
        raise OptionError(f"formats is a name or a dict from layers to names, not {formats!r}")
    named = {key: x if x == AUTO else layer_format(x, [AUTO]).name for key, x in named.items()}
    for pattern in named:
        if not isinstance(pattern, str):
            raise OptionError(f"a key of formats is a layer's name or a glob, not {pattern!r}")
    floor = DEFAULT_FLOOR_DB if min_sqnr_db is None else min_sqnr_db
    if isinstance(floor, bool) or not isinstance(floor, Real) or not math.isfinite(floor):
        raise OptionError(f"min_sqnr_db must be a finite number of decibels, not {floor!r}")
    return Goal(
        () if named == {"*": AUTO} else tuple(named.items()),
        None if min_sqnr_db is None else float(floor),
    )


def passes_for(goal: Goal | None, passes: Sequence[Refinement], model: Model) -> list[Refinement]:
    """A scale for each channel of a depthwise input belongs to `w8a8`, whatever the refinement."""
    layers = map(as_layer, model.onnx.graph)
    if goal is None or any(isinstance(each, DepthwiseScales) for each in passes):
        return list(passes)
    return [DepthwiseScales()] * any(x and x.is_depthwise for x in layers) + list(passes)


@dataclass(frozen=True)
class Mix:
    """The formats that a search settled on for one backend and scheme."""

    choices: Mapping[str, Choice]
    # Of the plan that was measured. Without one, the choices hold for every target.
    signature: str | None = None
    sqnr_db: float | None = None
    shares: Mapping[str, float] = field(default_factory=dict)


def mix_key(backend: str, scheme: str) -> str:
    return f"{backend} {scheme}"


@dataclass(frozen=True)
class Findings:
    """What running the quantized model showed."""

    # The first is the one that `Calibration.sqnr_db` speaks of.
    mixes: Mapping[str, Mix] = field(default_factory=dict)
    samples: int = 0  # That the first was measured on.
    optimistic: bool = False  # They were too few to set any aside.
    noise: Noise = field(default_factory=dict)  # Measured only if some plan missed the floor.
    excess: float = 1.0  # How many times its predicted noise a mix turned out to have, at most.
