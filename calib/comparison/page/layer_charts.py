"""Drawing the layers' errors and their inputs. Layers go by number, so that hundreds fit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from calib.comparison.layers.records import Distribution, LayerSensitivity, is_finer
from calib.comparison.records import EXACT_SQNR_DB
from calib.pages import style

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BLUE = style.COLOURS[0]
_NUMBERED = 3  # The tallest bars.
_LEAST_PLACES = 12  # So that a lone bar is not as wide as the page.


def draw_errors(
    figure: Figure, layers: Sequence[LayerSensitivity], shares: Sequence[float | None]
) -> None:
    from matplotlib.ticker import MaxNLocator

    bars, dots = figure.subplots(2, sharex=True)
    numbers, heights = np.arange(1, len(layers) + 1), 100 * np.nan_to_num(np.array(shares, float))
    bars.bar(numbers, heights, width=0.7, color=_BLUE)
    for place in np.argsort(-heights)[:_NUMBERED]:
        if heights[place]:
            bars.annotate(
                f"#{place + 1}",
                (place + 1, heights[place]),
                (0, 3),
                textcoords="offset points",
                ha="center",
            )
    bars.set(ylabel="output noise, %", ylim=(0, 1.18 * heights.max() or 1))

    size = 5.5 if len(layers) <= 60 else 3.5
    own = _drawable([layer.sqnr_db for layer in layers])
    output = _drawable([layer.output_sqnr_db for layer in layers])
    dots.plot(numbers, own, "^", color=style.GREY, markersize=size - 1, alpha=0.6)
    kept = np.array([is_finer(layer) for layer in layers])
    for chosen, face in ((~kept, _BLUE), (kept, "white")):
        dots.plot(
            numbers[chosen], output[chosen], "o", color=_BLUE, markerfacecolor=face, markersize=size
        )
    spare = max(_LEAST_PLACES - len(layers), 0) / 2 + max(0.7, len(layers) / 100)
    ticks = MaxNLocator(20, steps=[1, 2, 5, 10], integer=True).tick_values(0, len(layers))
    dots.set_xticks(sorted({1, *(int(tick) for tick in ticks if 1 <= tick <= len(layers))}))
    dots.set(
        xlim=(1 - spare, len(layers) + spare),
        ylabel="SQNR, dB",
        xlabel="layer, in the model's order",
    )
    dots.margins(y=0.15)


def draw_histogram(figure: Figure, values: Distribution) -> None:
    axes = figure.subplots()
    edges = np.linspace(values.span[0], values.span[1], len(values.counts) + 1)
    low, high = values.limits
    floor = 0.5  # Just under one value, so that a single outlier shows.
    counts = np.array([max(count, 1) if count else floor for count in values.counts])
    axes.stairs(counts, edges, baseline=floor, fill=True, color=_BLUE, alpha=0.8)
    for limit, end in ((low, edges[0]), (high, edges[-1])):
        axes.axvline(limit, color=style.RED, linestyle="--", linewidth=1)
        axes.axvspan(limit, end, color=style.RED, alpha=0.1, linewidth=0)
    margin = 0.03 * (edges[-1] - edges[0])
    axes.set(yscale="log", ylim=(floor, 3 * counts.max()), ylabel="values")
    axes.set_xlim(edges[0] - margin, edges[-1] + margin)
    axes.yaxis.set_major_formatter(lambda count, _: _abbreviated(count))
    axes.locator_params(axis="x", nbins=6)
    axes.minorticks_off()


def _drawable(ratios: Sequence[float | None]) -> np.ndarray:
    """NaN, which is not drawn, for what is unknown or exact."""
    values = np.array(ratios, float)
    return np.where(np.abs(values) < EXACT_SQNR_DB, values, np.nan)


def _abbreviated(count: float) -> str:
    for size, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= size:
            return f"{count / size:g}{unit}"
    return f"{count:g}"
