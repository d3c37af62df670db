"""A sweep's records as plain text, with the seeds of each setting on one line."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import mean, stdev
from typing import Any, NamedTuple

from calib.text import aligned, printable

Record = dict[str, Any]

AXES = ("model", "calibrator", "samples", "seed", "refine", "formats", "scheme", "backend")
_FIGURES = {
    "accuracy": ("accuracy", ".4f"),
    "drop": ("drop", ".4f"),
    "sqnr_db": ("SQNR dB", ".1f"),
    "fps": ("fps", ".1f"),
}


def ran(record: Record) -> bool:
    return record["status"] in ("measured", "simulated")


class Summary(NamedTuple):
    fixed: dict[str, str]  # The settings that all trials share.
    rows: list[list[str]]  # The titles come first.
    left: set[int]  # The columns of words.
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
    figures = [name for name in _FIGURES if values_of(records, name)]
    rows = [[*varied, *(_FIGURES[name][0] for name in figures), "ran"]]
    for setting, group in groups.items():
        rows.append([*setting, *(_figure(group, name) for name in figures), _tally(group)])
    left = {column for column, axis in enumerate(varied) if axis != "samples"}
    shared = (axis for axis in AXES if axis in records[0] and axis not in (*varied, "seed"))
    fixed = {axis: _word(records[0][axis]) for axis in shared}
    notes = list(_notes(records, repeated=len(groups) < len(records)))
    return Summary(fixed, rows, left | {len(rows[0]) - 1}, notes)


def varied_axes(records: Sequence[Record]) -> list[str]:
    """Those that differ between the records, the seed aside."""
    axes = (axis for axis in AXES if axis != "seed")
    return [axis for axis in axes if len({each.get(axis) for each in records}) > 1]


def grouped(records: Sequence[Record], axes: Sequence[str]) -> dict[tuple[str, ...], list[Record]]:
    groups: dict[tuple[str, ...], list[Record]] = {}
    for record in records:
        groups.setdefault(tuple(_word(record.get(axis)) for axis in axes), []).append(record)
    return groups


def values_of(records: Sequence[Record], name: str) -> list[Any]:
    return [value for record in records if (value := record.get(name)) is not None]


def _word(setting: object) -> str:
    return "-" if setting is None else str(setting)


def _figure(group: Sequence[Record], name: str) -> str:
    values, style = values_of(group, name), _FIGURES[name][1]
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
    timed_on = {record.get("cpu") for record in records if record.get("fps") is not None}
    if len(timed_on) > 1:
        yield "Trials were timed on different kinds of CPU; the records say which."
    if misses := [each["reason"] for each in records if _missed_gate(each)]:
        yield f"{len(misses)} missed the gate, the first because {misses[0]}"
    others = (each for each in records if not _missed_gate(each))
    reasons = Counter((each["status"], each["reason"]) for each in others if each["reason"])
    for (status, reason), count in reasons.items():
        yield f"{count} {status}: {' '.join(reason.split())}"
