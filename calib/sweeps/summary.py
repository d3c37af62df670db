"""A sweep's records as plain text, with the seeds of each setting on one line."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import mean, stdev
from typing import Any, NamedTuple

from calib.comparison.figures import title
from calib.text import aligned, printable

Record = dict[str, Any]

AXES = ("model", "calibrator", "samples", "seed", "refine", "formats", "scheme", "backend")
_OF_CLASSIFIERS = ("top1", "top5", "agreement")
_FIGURES = {
    "drop": ("drop", ".4f"),
    "sqnr_db": ("SQNR dB", ".1f"),
    "fps": ("fps", ".1f"),
}


def ran(record: Record) -> bool:
    return record["status"] in ("measured", "simulated")


class Summary(NamedTuple):
    fixed: dict[str, str]  # The settings that all trials share.
    rows: list[list[str]]  # The titles come first.
    left: set[int]  # The left-aligned columns.
    notes: list[str]


def summarise(records: Sequence[Record]) -> str:
    if not records:
        return "No trials."
    fixed, rows, left, notes = tabulate(records)
    shared = ", ".join(f"{axis} {value}" for axis, value in fixed.items())
    blocks = [[shared] if shared else [], aligned(rows, left), notes]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in blocks if lines)


def tabulate(records: Sequence[Record]) -> Summary:
    varied = varied_axes(records)
    groups = grouped(records, varied)
    figures = {name: x for name, x in _figures(records).items() if values_of(records, name)}
    rows = [[*varied, *(heading for heading, _ in figures.values()), "ran"]]
    for setting, group in groups.items():
        cells = (_figure(values_of(group, name), style) for name, (_, style) in figures.items())
        rows.append([*setting, *cells, _tally(group)])
    left = {column for column, axis in enumerate(varied) if axis != "samples"}
    shared = (axis for axis in AXES if axis in records[0] and axis not in (*varied, "seed"))
    fixed = {axis: _word(records[0][axis]) for axis in shared}
    notes = list(_notes(records, repeated=len(groups) < len(records)))
    return Summary(fixed, rows, left | {len(rows[0]) - 1}, notes)


def varied_axes(records: Sequence[Record]) -> list[str]:
    """The settings that differ between the records, apart from the seed."""
    axes = (axis for axis in AXES if axis != "seed")
    return [axis for axis in axes if len({each.get(axis) for each in records}) > 1]


def grouped(records: Sequence[Record], axes: Sequence[str]) -> dict[tuple[str, ...], list[Record]]:
    groups: dict[tuple[str, ...], list[Record]] = {}
    for record in records:
        groups.setdefault(tuple(_word(record.get(axis)) for axis in axes), []).append(record)
    return groups


def values_of(records: Sequence[Record], name: str) -> list[Any]:
    return [value for record in records if (value := value_of(record, name)) is not None]


def value_of(record: Record, name: str) -> Any:
    """A field of the record or, as `metrics.cosine`, one of its task's figures."""
    field, _, figure = name.partition(".")
    return (record.get(field) or {}).get(figure) if figure else record.get(field)


def task_figures(records: Sequence[Record]) -> dict[str, str]:
    """The titles of the figures that `accuracy` does not already tell, by `value_of`'s names."""
    return {
        f"metrics.{name}": title(name)
        for record in records
        for name in record.get("metrics") or ()
        if not (_classifies(record) and name in (record.get("metric"), *_OF_CLASSIFIERS))
    }


def _classifies(record: Record) -> bool:
    return record.get("task") in (None, "classification")


def _figures(records: Sequence[Record]) -> dict[str, tuple[str, str]]:
    """Each column's title and style."""
    own = {name: (heading, "#.4g") for name, heading in task_figures(records).items()}
    accuracy = {"accuracy": ("accuracy", ".4f")} if any(map(_classifies, records)) else {}
    return accuracy | own | _FIGURES


def _word(setting: object) -> str:
    return "-" if setting is None else str(setting)


def _figure(values: Sequence[float], style: str) -> str:
    if len(values) < 2:
        return format(values[0], style) if values else "-"
    return f"{mean(values):{style}} +-{stdev(values):{style}}"


def _tally(group: Sequence[Record]) -> str:
    simulated = any(record["status"] == "simulated" for record in group)
    missed = sum(map(_missed_gate, group))
    tally = f"{sum(map(ran, group))}/{len(group)}{' (simulated)' if simulated else ''}"
    return f"{tally}, {missed} missed the gate" if missed else tally


def _missed_gate(record: Record) -> bool:
    return ran(record) and record.get("passed") is False


def _notes(records: Sequence[Record], repeated: bool) -> Iterator[str]:
    if repeated:
        yield "Figures are means over the seeds, with their standard deviations."
    if tasks := [x for x in dict.fromkeys(values_of(records, "task")) if x != "classification"]:
        yield f"The figures and the gate are those of the task {' or '.join(tasks)}."
    timed_on = {record.get("cpu") for record in records if record.get("fps") is not None}
    if len(timed_on) > 1:
        yield "Trials were timed on different kinds of CPU; the records say which."
    if misses := [each["reason"] for each in records if _missed_gate(each)]:
        yield f"{len(misses)} missed the gate, the first because {misses[0]}"
    others = (each for each in records if not _missed_gate(each))
    reasons = Counter((each["status"], each["reason"]) for each in others if each["reason"])
    for (status, reason), count in reasons.items():
        yield f"{count} {status}: {' '.join(reason.split())}"
