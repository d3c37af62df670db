"""How charts look."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from calib.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

INK, GREY, FAINT, RED = "#1c2430", "#667085", "#e6e9ee", "#c4302b"
ALERT = "#ff1f4b"  # Bright enough to stand out on a photograph.
# After Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e08a00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#5d4a9c")
# Matplotlib's markers, each with the characters that show it filled and hollow.
MARKERS = {"o": "●○", "s": "■□", "^": "▲△", "D": "◆◇", "v": "▼▽"}

# Figure sizes, in inches, that give the same size of text at one, two and three across.
WIDE, HALF, THIRD = (11.0, 3.9), (5.4, 3.4), (3.5, 2.0)

SETTINGS: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "text.color": INK,
    "figure.facecolor": "none",
    "axes.facecolor": "none",
    "axes.edgecolor": "#b8bfca",
    "axes.labelcolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": FAINT,
    "xtick.color": "#b8bfca",
    "ytick.color": "#b8bfca",
    "xtick.labelcolor": GREY,
    "ytick.labelcolor": GREY,
}

_LONGEST_LABEL = 24


def label(name: str) -> str:
    """A name that fits on an axis. Its middle goes, since names tend to differ at their ends."""
    text, kept = printable(name), _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[: kept - 1]}…{text[-kept:]}"


def point(
    axes: Axes,
    at: tuple[float, float],
    colour: str,
    marker: str,
    *,
    hollow: bool = False,
    across: Sequence[float] | None = None,
    upright: Sequence[float] | None = None,
) -> None:
    """A marker, with whiskers for the intervals that are known."""
    x, y = at
    whisker: dict[str, Any] = {"color": colour, "linewidth": 1.2, "alpha": 0.7, "markersize": 5}
    if across:
        axes.plot(across, [y, y], marker="|", **whisker)
    if upright:
        axes.plot([x, x], upright, marker="_", **whisker)
    face = "white" if hollow else colour
    axes.plot(x, y, marker, color=colour, markerfacecolor=face, markersize=6.5, zorder=3)
