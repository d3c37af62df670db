"""What `inspect` found, as plain records, a table and JSON."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from calib.comparison.records import EXACT_SQNR_DB
from calib.files import PathLike, write_json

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
                f"{self.model} for {self.backend}, {self.scheme}; samples: {self.samples}",
                "SQNR of the model's output with one layer in INT8, and of that layer's own result",
                "",
                *table(self.layers),
            ]
        )

    def save(self, path: PathLike) -> None:
        """Write the result as JSON. A failure leaves an earlier file intact."""
        write_json(path, "calib-sensitivity", 1, vars(self))


def table(layers: Sequence[LayerSensitivity]) -> list[str]:
    """The worst layer first. Names go last, since they can be of any length."""
    ranked = sorted(
        layers, key=lambda x: math.inf if x.output_sqnr_db is None else x.output_sqnr_db
    )
    rows = [_TITLES, *map(_cells, ranked)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([*map(str.rjust, figures, widths), operator.ljust(widths[-2]), name])
        for *figures, operator, name in rows
    ]


def decibels(value: float | None) -> str:
    return "-" if value is None else "exact" if value == EXACT_SQNR_DB else f"{value:.1f}"


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    return "<0.01%" if 0 < share < 0.0001 else f"{share:.2%}"


def _cells(layer: LayerSensitivity) -> tuple[str, ...]:
    return (
        decibels(layer.output_sqnr_db),
        decibels(layer.sqnr_db),
        percent(layer.clipped_share),
        percent(layer.compute_share),
        layer.operator,
        layer.name + (f" (float: {layer.float_reason})" if layer.float_reason else ""),
    )
