"""Charts of what each row keeps of the accuracy, and how fast it is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from calib.comparison.figures import title
from calib.comparison.gate import Gate
from calib.comparison.records import EXACT_SQNR_DB, Row, Setup, row_name
from calib.pages import style
from calib.pages.blocks import Chart, Charts, Key, Section

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARKERS = {"int8": "o", "fp32": "s", "fp16": "^"}
_LIMIT = Key("the gate's limit", style.RED, "- -")


class _Mark(NamedTuple):
    row: Row
    colour: str
    marker: str

    @property
    def hollow(self) -> bool:
        return self.row.status == "simulated"

    @property
    def key(self) -> Key:
        name = row_name(self.row) + (", simulated" if self.hollow else "")
        return Key(name, self.colour, style.MARKERS[self.marker][self.hollow])


def sections(setup: Setup, gate: Gate, rows: Sequence[Row]) -> Iterator[Section]:
    backends = list(dict.fromkeys(row.backend for row in rows))
    colours = {name: style.COLOURS[i % len(style.COLOURS)] for i, name in enumerate(backends)}
    marks = [_Mark(row, colours[row.backend], _MARKERS.get(row.precision, "D")) for row in rows]
    charts = [*_against_speed(setup, gate, marks), *_drops(gate, marks)]
    if charts:
        yield Section("Accuracy and speed", [Charts(charts, across=2)])


def _against_speed(setup: Setup, gate: Gate, marks: Sequence[_Mark]) -> Iterator[Chart]:
    shown = [mark for mark in marks if _quality(mark.row, gate)[0] is not None]
    if not shown:
        return
    name, limit = "SQNR in dB", gate.min_sqnr_db
    caption = "Up and to the right is better. Whiskers are 95% intervals, where there are any."
    if gate.measure == "agreement":
        name, limit = "agreement with FP32", 1 - gate.max_drop
    elif gate.loss:
        name, limit = title(gate.measure or ""), None
        caption = "Whiskers are 95% intervals, where there are any."
    elif gate.measure and setup.metric and setup.reference_accuracy is not None:
        name, limit = setup.metric, setup.reference_accuracy - gate.max_drop
    else:
        caption += " Rows with no error at all have no SQNR to draw."
    keys = [mark.key for mark in shown] + ([] if limit is None else [_LIMIT])
    draw = partial(_draw_against_speed, marks=shown, gate=gate, name=name, limit=limit)
    yield Chart(f"Accuracy against speed: {name}", caption, draw, style.HALF, keys)


def _quality(row: Row, gate: Gate) -> tuple[float | None, list[float] | None]:
    """The best measure of accuracy that the data allowed, and its interval."""
    if gate.loss:
        return row.metrics.get(gate.measure or ""), None
    if gate.measure == "accuracy":
        return row.accuracy, row.accuracy_interval
    if gate.measure == "agreement":
        return row.agreement, [1 - end for end in row.drop_interval or ()]
    return None if row.sqnr_db == EXACT_SQNR_DB else row.sqnr_db, None


def _draw_against_speed(
    figure: Figure, marks: Sequence[_Mark], gate: Gate, name: str, limit: float | None
) -> None:
    """Rows without a speed get a strip of their own, since any place on the axis would be one."""
    timed = [mark for mark in marks if mark.row.fps is not None]
    untimed = [mark for mark in marks if mark.row.fps is None]
    groups = [group for group in (timed, untimed) if group]
    ratios = [6, 1][: len(groups)]
    [panels] = figure.subplots(1, len(groups), sharey=True, squeeze=False, width_ratios=ratios)
    panels[0].set_ylabel(style.label(name))
    for axes, group in zip(panels, groups, strict=True):
        for place, mark in enumerate(group):
            value, interval = _quality(mark.row, gate)
            assert value is not None
            style.point(
                axes,
                (mark.row.fps or place, value),
                mark.colour,
                mark.marker,
                hollow=mark.hollow,
                across=mark.row.fps_interval,
                upright=interval,
            )
        if limit is not None:
            axes.axhline(limit, color=style.RED, linestyle="--", linewidth=1)
        axes.margins(y=0.1)
        if group is timed:
            # A wild interval from few rounds must not squeeze the points into a corner.
            fastest = max(mark.row.fps or 0 for mark in group)
            reach = min(1.05 * axes.get_xlim()[1], 2 * fastest)
            axes.set(xlim=(0, reach), xlabel="samples a second")
        else:
            axes.set(xlim=(-1, len(group)), xticks=[], xlabel="not timed", facecolor="#f4f6f9")
            axes.spines[["left", "bottom"]].set_visible(False)
            axes.tick_params(left=False)


def _drops(gate: Gate, marks: Sequence[_Mark]) -> Iterator[Chart]:
    judged = [mark for mark in marks if mark.row.passed is not None]
    shown = [mark for mark in judged if gate.drop_of(mark.row)[0] is not None]
    if not shown:
        return
    caption = "Left of the limit is within it."
    if gate.measure == "accuracy" and any(mark.row.drop_interval for mark in shown):
        caption += (
            " These intervals are paired: each row saw the same samples as FP32, so only those"
            " that one of the two gets right and the other wrong count."
        )
    inches = style.HALF[0], max(style.HALF[1], 0.3 * len(shown))
    draw = partial(_draw_drops, marks=shown, gate=gate)
    yield Chart(
        f"Drop: {gate.loss}" if gate.loss else f"Drop in {gate.measure} from FP32",
        caption,
        draw,
        inches,
        [_LIMIT],
    )


def _draw_drops(figure: Figure, marks: Sequence[_Mark], gate: Gate) -> None:
    axes = figure.subplots()
    axes.axvline(0, color=style.GREY, linewidth=0.8)
    axes.axvline(gate.max_drop, color=style.RED, linestyle="--", linewidth=1)
    for place, mark in enumerate(marks):
        drop, interval = gate.drop_of(mark.row)
        at = drop or 0.0, place
        style.point(axes, at, mark.colour, mark.marker, hollow=mark.hollow, across=interval)
    names = [style.label(row_name(x.row)) + ("\nsimulated" if x.hollow else "") for x in marks]
    axes.set_yticks(range(len(marks)), names)
    axes.set(ylim=(len(marks) - 0.3, -0.7), xlabel="drop")
    axes.locator_params(axis="x", nbins=6)
    axes.margins(x=0.1)
