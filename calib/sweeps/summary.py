"""A sweep's records as plain text, with the seeds of each setting on one line."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import mean, stdev
from typing import Any

from calib.text import aligned, printable

Record = dict[str, Any]

AXES = ("model", "calibrator", "samples", "seed", "refine", "scheme", "backend")
_FIGURES = {
    "accuracy": ("accuracy", ".4f"),
    "drop": ("drop", ".4f"),
    "sqnr_db": ("SQNR dB", ".1f"),
    "fps": ("fps", ".1f"),
}


def ran(record: Record) -> bool:
    return record["status"] in ("measured", "simulated")


def summarise(records: Sequence[Record]) -> str:
    if not records:
        return "No trials."
    axes = [axis for axis in AXES if axis != "seed"]
    varied = [axis for axis in axes if len({record[axis] for record in records}) > 1]
    groups: dict[tuple[str, ...], list[Record]] = {}
    for record in records:
        groups.setdefault(tuple(_word(record[axis]) for axis in varied), []).append(record)
    figures = [name for name in _FIGURES if any(each.get(name) is not None for each in records)]
    rows = [[*varied, *(_FIGURES[name][0] for name in figures), "ran"]]
    for setting, group in groups.items():
        rows.append([*setting, *(_figure(group, name) for name in figures), _tally(group)])
    left = {column for column, axis in enumerate(varied) if axis != "samples"}
    fixed = [f"{axis} {_word(records[0][axis])}" for axis in axes if axis not in varied]
    lines = [printable(", ".join(fixed)), ""] if fixed else []
    lines += aligned(rows, left | {len(rows[0]) - 1})
    if notes := list(_notes(records, repeated=len(groups) < len(records))):
        lines += ["", *map(printable, notes)]
    return "\n".join(lines)


def _word(setting: object) -> str:
    return "-" if setting is None else str(setting)


def _figure(group: Sequence[Record], name: str) -> str:
    values, style = [x for each in group if (x := each.get(name)) is not None], _FIGURES[name][1]
    if len(values) < 2:
        return format(values[0], style) if values else "-"
    return f"{mean(values):{style}} +-{stdev(values):{style}}"


def _tally(group: Sequence[Record]) -> str:
    simulated = any(record["status"] == "simulated" for record in group)
    return f"{sum(map(ran, group))}/{len(group)}{' (simulated)' if simulated else ''}"


def _notes(records: Sequence[Record], repeated: bool) -> Iterator[str]:
    if repeated:
        yield "Figures are means over the seeds, with their standard deviations."
    timed_on = {record.get("cpu") for record in records if record.get("fps") is not None}
    if len(timed_on) > 1:
        yield "Trials were timed on different kinds of CPU; the records say which."
    reasons = Counter((each["status"], each["reason"]) for each in records if each["reason"])
    for (status, reason), count in reasons.items():
        yield f"{count} {status}: {' '.join(reason.split())}"
