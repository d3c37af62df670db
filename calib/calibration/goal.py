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
    """The formats that the user named, by pattern, and the SQNR target. Later patterns win."""

    formats: tuple[tuple[str, str], ...] = ()
    min_sqnr_db: float | None = None
    # Layers whose input range the user fixed. They stay `w8a8` unless `min_sqnr_db` is given.
    pinned: tuple[str, ...] = ()
    # Whether the model predicts tokens, in which case layers default to dynamic scales.
    language: bool = False

    @property
    def floor_db(self) -> float:
        return DEFAULT_FLOOR_DB if self.min_sqnr_db is None else self.min_sqnr_db

    @property
    def keeps_tokens(self) -> bool:
        """Whether next-token probabilities are judged too: yes, unless the user set an SQNR."""
        return self.language and self.min_sqnr_db is None

    @property
    def purpose(self) -> str:
        return "to keep the next tokens" if self.keeps_tokens else purpose(self.floor_db)


def purpose(floor_db: float) -> str:
    return f"for an SQNR of {floor_db:g} dB"


def as_goal(
    formats: Formats | None, min_sqnr_db: float | None, passes: Sequence[object]
) -> Goal | None:
    """Validate the options. `None` means plain INT8, where nothing is measured or chosen."""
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
    """The passes to run, with `DepthwiseScales` added if the model has depthwise layers.

    Per-channel scales for depthwise inputs count as part of `w8a8`, whatever `refine` says.
    """
    layers = map(as_layer, model.onnx.graph)
    if goal is None or any(isinstance(each, DepthwiseScales) for each in passes):
        return list(passes)
    return [DepthwiseScales()] * any(x and x.is_depthwise for x in layers) + list(passes)


@dataclass(frozen=True)
class Mix:
    """The formats that a search settled on for one backend and scheme."""

    choices: Mapping[str, Choice]
    # The signature of the plan that was measured. If `None`, the choices hold for every target.
    signature: str | None = None
    sqnr_db: float | None = None
    shares: Mapping[str, float] = field(default_factory=dict)


def mix_key(backend: str, scheme: str) -> str:
    return f"{backend} {scheme}"


@dataclass(frozen=True)
class Findings:
    """What running the quantized model showed."""

    # By `mix_key`. `Calibration.sqnr_db` reports the first.
    mixes: Mapping[str, Mix] = field(default_factory=dict)
    samples: int = 0  # How many the first mix was measured on.
    optimistic: bool = False  # Whether there were too few samples to hold any out.
    noise: Noise = field(default_factory=dict)  # Measured only if some plan missed the target.
    excess: float = 1.0  # The largest ratio of measured to predicted noise.
