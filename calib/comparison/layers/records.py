"""What was found of the layers, as plain records, a table and JSON."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from calib.comparison.figures import DASH, decibels, percent, work
from calib.files import PathLike, write_json
from calib.formats.format import NAMED_FORMATS, W8A8
from calib.text import aligned, printable

_TITLES = ("output dB", "own dB", "clipped", "compute", "format", "operator", "layer")

# Sixteen such layers would use up all the noise that the usual floor of 18 dB allows.
BAD_SQNR_DB = 30.0

Cause = Literal["channels", "tokens", "weights", "magnified", "clipping", "range", "rounding"]

# What is tried on a bad layer.
UNCLIPPED, BY_CHANNEL, BY_TOKEN, FLOAT_INPUT = "unclipped", "by_channel", "by_token", "float_input"
TRIALS = {
    UNCLIPPED: "no clipping",
    BY_CHANNEL: "a scale per channel",
    BY_TOKEN: "a scale per token",
    FLOAT_INPUT: "a float input",
}


@dataclass(frozen=True)
class LayerSensitivity:
    """One layer. Its errors are those in w8a8, or `None` if the backend has no kernel for that.

    A layer that the plan has in 4 bits or in fp8 is measured in that format.
    """

    name: str
    operator: str
    sqnr_db: float | None  # Of its own result, with its input and weights rounded.
    output_sqnr_db: float | None  # Of the model's worst output, with this layer alone in INT8.
    clipped_share: float | None  # Of its input's values, those beyond the grid.
    compute_share: float  # Of the model's multiply-adds with weights.
    float_reason: str | None  # Why it stays float, if it does.
    format: str | None = None  # The one that the plan gives it.

    # Only a bad layer has the rest.
    cause: Cause | None = None
    explanation: str | None = None  # The cause, in words.
    remedy: str | None = None  # An argument of `calibrate`.
    # What `output_sqnr_db` became in each of the trials.
    trials_sqnr_db: dict[str, float] = field(default_factory=dict, hash=False)
    # The sizes that show the cause, from the largest down, and the levels to hold them against.
    profile: list[float] = field(default_factory=list, hash=False, repr=False)
    profile_marks: list[float] = field(default_factory=list, hash=False, repr=False)


@dataclass(frozen=True)
class Sensitivity:
    """What `inspect` found. `layers` are in the model's order; printed, the worst comes first."""

    model: str
    backend: str
    scheme: str
    samples: int
    layers: list[LayerSensitivity]
    shares: dict[str, float] = field(default_factory=dict)  # Of the work, by format.

    def __str__(self) -> str:
        return "\n".join(
            [
                printable(
                    f"{self.model} for {self.backend}, {self.scheme}; samples: {self.samples}"
                    + (f"; {work(self.shares)}" if self.shares else "")
                ),
                f"SQNR of the model's output with one layer in {measured_formats(self.layers)},"
                " and of that layer's own result",
                "",
                *table(self.layers),
                *map(printable, _advice(self.layers)),
            ]
        )

    def save(self, path: PathLike) -> None:
        """Write the result as JSON. A failure leaves an earlier file intact."""
        write_json(path, "calib-sensitivity", 1, vars(self))


@dataclass(frozen=True)
class Distribution:
    """The values that entered a layer, in the rescaled model that the grids are made for."""

    tensor: str
    layer: str
    span: list[float]  # The bins divide it evenly.
    counts: list[float]
    limits: list[float]  # The ends of the grid. Values beyond them are clipped.


@dataclass(frozen=True)
class Evidence:
    """What a report knows of one INT8 row's layers, or the `reason` why it knows nothing."""

    backend: str | None = None
    scheme: str | None = None
    samples: int = 0
    layers: list[LayerSensitivity] = field(default_factory=list)
    tensors: list[Distribution] = field(default_factory=list)  # The worst layers' inputs.
    reason: str | None = None


def worst_first(layers: Sequence[LayerSensitivity]) -> list[LayerSensitivity]:
    return sorted(layers, key=lambda x: math.inf if x.output_sqnr_db is None else x.output_sqnr_db)


def is_bad(layer: LayerSensitivity) -> bool:
    return layer.output_sqnr_db is not None and layer.output_sqnr_db < BAD_SQNR_DB


def is_coarser(format: str | None) -> bool:
    """Whether a format loses more than w8a8, so that a layer is measured in it instead."""
    return format in NAMED_FORMATS and NAMED_FORMATS[format].on_request


def measured_formats(layers: Sequence[LayerSensitivity]) -> str:
    names = (x.format if x.format and is_coarser(x.format) else W8A8.name for x in layers)
    return " or ".join(dict.fromkeys(names)) or W8A8.name


def is_finer(layer: LayerSensitivity) -> bool:
    """Whether the plan spares the layer the error that was measured."""
    is_measured = layer.format in (None, W8A8.name) or is_coarser(layer.format)
    return layer.float_reason is not None or not is_measured


def already(layer: LayerSensitivity) -> str:
    """Says so if the plan has seen to a bad layer."""
    return f"the plan already has it in {layer.format}" if is_finer(layer) else ""


def describe_trials(layer: LayerSensitivity) -> str:
    tried = (f"{decibels(db)} with {TRIALS.get(x, x)}" for x, db in layer.trials_sqnr_db.items())
    return ", ".join([f"{decibels(layer.output_sqnr_db)} dB in w8a8", *tried])


def noise(layer: LayerSensitivity) -> float:
    """The power of the error that the layer causes at the output, over the output's own."""
    return 0.0 if layer.output_sqnr_db is None else 10 ** (-layer.output_sqnr_db / 10)


def table(layers: Sequence[LayerSensitivity]) -> list[str]:
    """The worst layer first. Names go last, since they can be of any length."""
    return aligned([_TITLES, *map(_cells, worst_first(layers))], left={4, 5, 6})


def _advice(layers: Sequence[LayerSensitivity]) -> Iterator[str]:
    for layer in worst_first(layers):
        if layer.cause:
            yield from ("", f"{layer.name}: {layer.explanation}")
            yield f"    measured: {describe_trials(layer)}"
            yield f"    remedy: {layer.remedy}" + (f" ({x})" if (x := already(layer)) else "")


def _cells(layer: LayerSensitivity) -> tuple[str, ...]:
    return (
        decibels(layer.output_sqnr_db),
        decibels(layer.sqnr_db),
        percent(layer.clipped_share),
        percent(layer.compute_share),
        layer.format or DASH,
        layer.operator,
        layer.name + (f" (float: {layer.float_reason})" if layer.float_reason else ""),
    )
