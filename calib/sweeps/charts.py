"""Charts of one model's trials: a line for each setting, with the spread over its seeds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle
from statistics import mean
from typing import TYPE_CHECKING, NamedTuple

from calib.pages import style
from calib.pages.blocks import Chart, Key
from calib.sweeps.summary import (
    Record,
    grouped,
    ran,
    task_figures,
    value_of,
    values_of,
    varied_axes,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SPREAD = "Points are means over the seeds; whiskers span them all."


class _Series(NamedTuple):
    """The trials that differ only in their samples and seeds."""

    name: str
    trials: list[Record]
    colour: str
    marker: str

    @property
    def hollow(self) -> bool:
        return any(trial["status"] == "simulated" for trial in self.trials)

    @property
    def key(self) -> Key:
        name = self.name + (", simulated" if self.hollow else "")
        return Key(name, self.colour, style.MARKERS[self.marker][self.hollow])

    def by_samples(self, figure: str) -> dict[int, list[float]]:
        found: dict[int, list[float]] = {}
        for trial in sorted(self.trials, key=lambda each: each["samples"]):
            if (value := value_of(trial, figure)) is not None:
                found.setdefault(trial["samples"], []).append(value)
        return found


def charts(records: Sequence[Record]) -> Iterator[Chart]:
    trials = list(filter(ran, records))
    axes = [axis for axis in varied_axes(records) if axis != "samples"] or ["calibrator"]
    looks = zip(cycle(style.COLOURS), cycle(style.MARKERS))
    series = [
        _Series(", ".join(name), group, *next(looks))
        for name, group in grouped(trials, axes).items()
    ]
    names = {"sqnr_db": "SQNR in dB", "agreement": "agreement with FP32"}
    if values_of(trials, "accuracy"):
        names = {"sqnr_db": "SQNR in dB", "accuracy": [*values_of(trials, "metric"), "accuracy"][0]}
    elif own := task_figures(trials):
        names = dict([("sqnr_db", "SQNR in dB"), next(iter(own.items()))])
    names = {figure: name for figure, name in names.items() if values_of(trials, figure)}
    for figure, name in names.items():
        keys = [each.key for each in series if each.by_samples(figure)]
        fp32 = values_of(trials, "reference_accuracy")[:1] if figure == "accuracy" else []
        keys += [Key("FP32", style.GREY, "- -")] * len(fp32)
        draw = partial(_against_samples, series=series, measure=figure, name=name, fp32=fp32)
        yield Chart(f"Against samples: {name}", _SPREAD, draw, style.HALF, keys)
    if timed := [each for each in series if each.by_samples("fps")]:
        caption = f"One point for each count of samples. {_SPREAD}"
        for figure, name in names.items():
            draw = partial(_against_speed, series=timed, measure=figure, name=name)
            yield Chart(f"Against speed: {name}", caption, draw, style.HALF, [x.key for x in timed])


def _against_samples(
    figure: Figure, series: Sequence[_Series], measure: str, name: str, fp32: Sequence[float]
) -> None:
    axes = figure.subplots()
    counts = sorted({count for each in series for count in each.by_samples(measure)})
    for accuracy in fp32:
        axes.axhline(accuracy, color=style.GREY, linestyle="--", linewidth=1)
    step = min(0.08, 0.6 / len(series))  # Side by side, so that no whisker hides another.
    for number, each in enumerate(series):
        shift = step * (number - (len(series) - 1) / 2)
        seeds = {counts.index(n) + shift: values for n, values in each.by_samples(measure).items()}
        axes.plot(list(seeds), list(map(mean, seeds.values())), color=each.colour, linewidth=1.3)
        for x, values in seeds.items():
            at = x, mean(values)
            style.point(
                axes, at, each.colour, each.marker, hollow=each.hollow, upright=_spread(values)
            )
    axes.set_xticks(range(len(counts)), list(map(str, counts)))
    axes.set(xlim=(-0.5, len(counts) - 0.5), xlabel="calibration samples", ylabel=style.label(name))


def _against_speed(figure: Figure, series: Sequence[_Series], measure: str, name: str) -> None:
    axes = figure.subplots()
    for each in series:
        speeds = each.by_samples("fps")
        for count, values in each.by_samples(measure).items():
            if fps := speeds.get(count):
                at = mean(fps), mean(values)
                style.point(
                    axes, at, each.colour, each.marker, across=_spread(fps), upright=_spread(values)
                )
    axes.set(
        xlim=(0, 1.05 * axes.get_xlim()[1]), xlabel="samples a second", ylabel=style.label(name)
    )


def _spread(values: Sequence[float]) -> list[float] | None:
    return [min(values), max(values)] if len(values) > 1 else None
