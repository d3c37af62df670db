"""The top of a report's page: the verdict, the headline figures and the table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from calib.comparison import table
from calib.comparison.gate import Gate
from calib.comparison.layers.records import decibels
from calib.comparison.records import Row, Setup, row_name
from calib.pages.blocks import Cell, Notes, Section, Table, Tone
from calib.text import counted


def verdict(setup: Setup, gate: Gate, rows: Sequence[Row], passed: bool) -> Cell:
    outcome, rule = table.verdict(setup, gate, rows, passed)
    if passed and not any(row.passed for row in rows):
        return Cell(outcome, rule[0].upper() + rule[1:], "doubtful")
    detail = f"The rule: {rule.replace('<=', '≤').replace('>=', '≥')}."
    if unsettled := [row_name(row) for row in rows if _is_unsettled(row, gate)]:
        detail += (
            f" With {counted(setup.samples, 'sample')}, the limit lies inside the 95% interval of"
            f" the drop for {', '.join(unsettled)}, so other samples could decide otherwise."
        )
    return Cell(outcome, detail, "good" if passed else "bad")


def headlines(gate: Gate, rows: Sequence[Row]) -> Iterator[Cell]:
    """The figures of the fastest INT8 row that the gate lets through."""
    usable = [row for row in rows if row.precision == "int8" and row.passed is not False]
    best = max(usable, key=lambda row: row.fps or 0, default=None)
    if best is None or best.fps is None:
        return
    which = "the fastest INT8 row that passes" if best.passed else "the fastest INT8 row"
    yield Cell(f"{table.significant(best.fps)} fps", f"{best.backend}, {which}")
    if best.speedup is not None:
        yield Cell(f"{best.speedup:.2f}x", "its speed over the same backend's FP32")
    if best.drop is not None:
        yield Cell(
            f"{best.drop:.4f}", f"its drop in {gate.measure}; the limit is {gate.max_drop:g}"
        )
    if best.sqnr_db is not None:
        yield Cell(decibels(best.sqnr_db), "its SQNR in dB, for the worst output")


def section(setup: Setup, rows: Sequence[Row]) -> Section:
    columns = list(table.columns(setup, rows))
    cells = [[_cell(column, row) for column in columns] for row in rows]
    titles = [f"{each.above} {each.title}".strip().replace("- ", "") for each in columns]
    titles = [title.replace(" -", "-") for title in titles]  # The terminal breaks them in two.
    left = {position for position, column in enumerate(columns) if column.left}
    notes = list(table.notes(rows))
    if any(row.accuracy_interval or row.drop_interval or row.fps_interval for row in rows):
        notes.insert(0, "Ranges are 95% intervals. A dash means that nothing was measured.")
    return Section("Results", [Table(titles, cells, left), Notes(notes)])


def _cell(column: table.Column, row: Row) -> Cell:
    text = column.cell(row)
    if column.title != "gate":
        return Cell(text, column.interval(row), "plain" if row.ran else "muted")
    tones: dict[bool | None, Tone] = {True: "good", False: "bad", None: "muted"}
    status = "" if row.status == "measured" else row.status
    return Cell(text.removesuffix(f" ({status})"), status, tones[row.passed])


def _is_unsettled(row: Row, gate: Gate) -> bool:
    if row.passed is None or row.drop_interval is None:
        return False
    low, high = row.drop_interval
    return low < gate.max_drop < high
