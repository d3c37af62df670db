"""The section of a report's page that says why each bad layer is bad, and what mends it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from calib.comparison.figures import SHOWN, decibels
from calib.comparison.layers.records import (
    BAD_SQNR_DB,
    TRIALS,
    LayerSensitivity,
    already,
    worst_first,
)
from calib.pages import style
from calib.pages.blocks import Block, Cell, Chart, Charts, Folded, Paragraph, Section, Table
from calib.text import counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BLUE = style.COLOURS[0]
_INTRODUCTION = (
    f"These layers, each alone in w8a8, leave less than {BAD_SQNR_DB:g} dB at the output. Four"
    " changes were tried on each to find the cause. A remedy is an argument of calibrate."
)
# For each cause: what is counted across, what is measured upwards, and what the dashes mark.
_AXES = {
    "channels": ("channels", "peak", "one step"),
    "tokens": ("tokens", "peak", "one step"),
    "weights": ("weights", "size, in steps", "one step"),
    "magnified": ("results", "size", "the typical error"),
    "clipping": ("inputs", "value", "the range"),
    "range": ("inputs", "value", "the range"),
    "rounding": ("inputs", "value", "the range"),
}
_DECADES_BELOW_THE_MARK = 2


def sections(layers: Sequence[LayerSensitivity]) -> Iterator[Section]:
    numbers = {layer.name: number for number, layer in enumerate(layers, 1)}
    if not (bad := [layer for layer in worst_first(layers) if layer.cause]):
        return
    titles, left = ["#", "layer", "output dB", "cause", "remedy"], {0, 1, 3, 4}
    lines = [_line(layer, numbers[layer.name]) for layer in bad]
    blocks: list[Block] = [Paragraph(_INTRODUCTION), Table(titles, lines[:SHOWN], left)]
    rest = Folded(
        f"The other {counted(len(bad) - SHOWN, 'layer')}", Table(titles, lines[SHOWN:], left)
    )
    charts = Charts([_chart(x, numbers[x.name]) for x in bad if x.cause in _AXES], across=2)
    yield Section("Causes and remedies", [*blocks, *([rest] if lines[SHOWN:] else []), charts])


def _line(layer: LayerSensitivity, number: int) -> list[Cell]:
    return [
        Cell(str(number), tone="muted"),
        Cell(layer.name),
        Cell(decibels(layer.output_sqnr_db)),
        Cell(layer.explanation or ""),
        Cell(layer.remedy or "", already(layer)),
    ]


def _chart(layer: LayerSensitivity, number: int) -> Chart:
    counted_across, _, mark = _AXES[str(layer.cause)]
    caption = (
        f"{layer.name}. Left: its {counted_across}, from the largest down; the dashes mark {mark}."
        f" Right: the SQNR at the model's output with each change. Remedy: {layer.remedy}"
    )
    draw = partial(_draw, layer=layer)
    return Chart(f"#{number}: {layer.explanation}", caption, draw, (style.HALF[0], style.THIRD[1]))


def _draw(figure: Figure, layer: LayerSensitivity) -> None:
    sizes, trials = figure.subplots(1, 2, width_ratios=(3, 2))
    _draw_profile(sizes, layer)
    _draw_trials(trials, layer)


def _draw_profile(axes: Axes, layer: LayerSensitivity) -> None:
    across, upwards, _ = _AXES[str(layer.cause)]
    values, marks, floor = np.array(layer.profile), layer.profile_marks, 0.0
    if len(marks) == 1 and marks[0] > 0:  # Sizes, which span decades.
        floor = max(min(values.min(), marks[0]) / 3, marks[0] / 10**_DECADES_BELOW_THE_MARK)
        values = np.maximum(values, floor)
        axes.set(yscale="log", ylim=(floor, 2 * max(values.max(), marks[0])))
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
        axes.minorticks_off()
    edges = np.linspace(0, 100, len(values) + 1)
    axes.stairs(values, edges, baseline=floor, fill=True, color=_BLUE, alpha=0.8)
    for mark in marks:
        axes.axhline(mark, color=style.RED, linestyle="--", linewidth=1)
    axes.set(xlabel=f"{across}, %", ylabel=upwards, xlim=(-2, 100))


def _draw_trials(axes: Axes, layer: LayerSensitivity) -> None:
    tried = {TRIALS.get(name, name): db for name, db in layer.trials_sqnr_db.items()}
    figures = {"w8a8": layer.output_sqnr_db or 0.0, **tried}
    lengths = np.clip(list(figures.values()), 0, 2 * BAD_SQNR_DB)  # An exact one has no length.
    bars = axes.barh(list(figures), lengths, 0.6, color=[style.GREY, *[_BLUE] * len(tried)])
    axes.bar_label(bars, [decibels(db) for db in figures.values()], padding=3)
    axes.set(xlabel="output dB", xlim=(0, 1.4 * max(lengths.max(), BAD_SQNR_DB)))
    axes.invert_yaxis()
    axes.grid(False)
