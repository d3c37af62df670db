"""What was found of the layers, as plain records, a table and JSON."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from calib.comparison.figures import decibels, percent
from calib.files import PathLike, write_json
from calib.text import aligned, printable

_TITLES = ("output dB", "own dB", "clipped", "compute", "operator", "layer")


@dataclass(frozen=True)
class LayerSensitivity:
    """One layer. Its errors are `None` if the backend cannot run it in INT8."""

    name: str
    operator: str
    sqnr_db: float | None  # Of its own result, with its input and weights rounded.
    output_sqnr_db: float | None  # Of the model's worst output, with this layer alone in INT8.
    clipped_share: float | None  # Of its input's values, those beyond the grid.
    compute_share: float  # Of the model's multiply-adds with weights.
    float_reason: str | None  # Why it stays float, if it does.


@dataclass(frozen=True)
class Sensitivity:
    """What `inspect` found. `layers` are in the model's order; printed, the worst comes first."""

    model: str
    backend: str
    scheme: str
    samples: int
    layers: list[LayerSensitivity]

    def __str__(self) -> str:
        return "\n".join(
            [
                printable(
                    f"{self.model} for {self.backend}, {self.scheme}; samples: {self.samples}"
                ),
                "SQNR of the model's output with one layer in INT8, and of that layer's own result",
                "",
                *table(self.layers),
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


def noise(layer: LayerSensitivity) -> float:
    """The power of the error that the layer causes at the output, over the output's own."""
    return 0.0 if layer.output_sqnr_db is None else 10 ** (-layer.output_sqnr_db / 10)


def table(layers: Sequence[LayerSensitivity]) -> list[str]:
    """The worst layer first. Names go last, since they can be of any length."""
    return aligned([_TITLES, *map(_cells, worst_first(layers))], left={4, 5})


def _cells(layer: LayerSensitivity) -> tuple[str, ...]:
    return (
        decibels(layer.output_sqnr_db),
        decibels(layer.sqnr_db),
        percent(layer.clipped_share),
        percent(layer.compute_share),
        layer.operator,
        layer.name + (f" (float: {layer.float_reason})" if layer.float_reason else ""),
    )
