"""A sweep as a page: the summary table, each model's charts, and where the trials ran."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import mean

from calib.pages.blocks import Cell, Charts, Facts, Notes, Page, Section, Table
from calib.sweeps.charts import charts
from calib.sweeps.summary import Record, grouped, ran, tabulate, values_of, varied_axes
from calib.text import counted


def describe(records: Sequence[Record]) -> Page:
    if not records:
        return Page("Sweep", "no models", Cell("No trials", tone="doubtful"), [])
    fixed, (titles, *rows), left, notes = tabulate(records)
    cells = [[Cell(text.replace(" +-", " ± ")) for text in row] for row in rows]
    sections = [Section("Results", [Table(titles, cells, left), Notes(notes)])]
    models = grouped(records, ["model"])
    for (model,), trials in models.items():
        if drawn := list(charts(trials)):
            sections.append(Section(model if len(models) > 1 else "Charts", [Charts(drawn, 2)]))
    sections.append(Section("Setup", [Facts(dict(_facts(records, fixed))), _hosts(records)]))
    return Page("Sweep", ", ".join(model for (model,) in models), _verdict(records), sections)


def _verdict(records: Sequence[Record]) -> Cell:
    done = sum(map(ran, records))
    text = f"{done} of {counted(len(records), 'trial')} ran"
    return Cell(text, _closest(records), "good" if done == len(records) else "bad")


def _closest(records: Sequence[Record]) -> str:
    """A sentence that names the best setting by SQNR, which needs fewer samples than accuracy."""
    axes = varied_axes(records)
    groups = grouped(records, axes)
    means = {
        setting: mean(values)
        for setting, group in groups.items()
        if (values := values_of(group, "sqnr_db"))
    }
    if len(means) < 2 or "model" in axes:
        return ""
    best = max(means, key=means.__getitem__)
    words = ", ".join(f"{axis} {value}" for axis, value in zip(axes, best, strict=True))
    if "simulated" in values_of(groups[best], "status"):
        words += " (simulated)"
    return f"The highest mean SQNR is {means[best]:.1f} dB, with {words}."


def _facts(records: Sequence[Record], fixed: dict[str, str]) -> Iterator[tuple[str, str]]:
    yield from ((axis.capitalize(), value) for axis, value in fixed.items())
    if floors := dict.fromkeys(f"{floor} dB" for floor in values_of(records, "min_sqnr_db")):
        yield "Floor", ", ".join(floors)
    for name in ("seed", "evaluation_samples", "task", "metric", "threads", "batch_size"):
        if values := dict.fromkeys(map(str, values_of(records, name))):
            yield name.replace("_", " ").capitalize(), ", ".join(values)


def _hosts(records: Sequence[Record]) -> Table:
    machines = Counter(
        (
            record.get("host") or "-",
            record.get("cpu") or "-",
            ", ".join(
                f"{name} {version}" for name, version in (record.get("versions") or {}).items()
            ),
        )
        for record in records
    )
    rows = [[*map(Cell, machine), Cell(str(trials))] for machine, trials in machines.items()]
    return Table(["host", "CPU", "versions", "trials"], rows, left={0, 1, 2})
