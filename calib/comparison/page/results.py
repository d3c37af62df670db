"""The top of a report's page: the verdict, the headline figures and the table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from calib.comparison import table
from calib.comparison.figures import decibels, significant
from calib.comparison.gate import Gate
from calib.comparison.records import Row, Setup, row_name
from calib.pages.blocks import Cell, Notes, Section, Table, Tone
from calib.text import counted


def verdict(setup: Setup, gate: Gate, rows: Sequence[Row], passed: bool | None) -> Cell:
    outcome, rule = table.verdict(setup, gate, rows, passed)
    if passed is not False and not any(row.passed for row in rows):
        return Cell(outcome, rule[0].upper() + rule[1:], "doubtful")
    detail = f"The rule: {rule.replace('<=', '≤').replace('>=', '≥')}."
    if unsettled := [row_name(row) for row in rows if _is_unsettled(row, gate)]:
        detail += (
            f" With {counted(setup.samples, 'sample')}, the limit lies inside the 95% interval of"
            f" the drop for {', '.join(unsettled)}, so other samples could decide otherwise."
        )
    return Cell(outcome, detail, "good" if passed else "bad")


def headlines(gate: Gate, rows: Sequence[Row]) -> Iterator[Cell]:
    """The figures of the fastest INT8 row that passes, or else of the fastest that does not."""
    timed = [row for row in rows if row.precision == "int8" and row.fps]
    if not timed:
        return
    best = max(timed, key=lambda row: (row.passed is not False, row.fps))
    outcomes = {True: " that passes", False: ", which misses the gate", None: ""}
    which = f"the fastest INT8 row{outcomes[best.passed]}"
    yield Cell(f"{significant(best.fps)} fps", f"{best.backend}: {which}")
    if best.speedup is not None:
        yield Cell(f"{best.speedup:.2f}x", "its speed over the same backend's FP32")
    if (drop := gate.drop_of(best)[0]) is not None:
        yield Cell(f"{drop:.4f}", f"its {gate.bounded}; the limit is {gate.max_drop:g}")
    if best.sqnr_db is not None:
        yield Cell(decibels(best.sqnr_db), "its SQNR in dB, for the worst output")


def section(setup: Setup, gate: Gate, rows: Sequence[Row]) -> Section:
    backend, precision, *figures, outcome = table.columns(setup, gate, rows)
    columns = [backend, precision, outcome, *figures]  # A narrow window must not hide the gate.
    cells = [[(_outcome if x is outcome else _figure)(x, row) for x in columns] for row in rows]
    titles = [_title(column) for column in columns]
    left = {position for position, column in enumerate(columns) if column.left}
    notes = list(table.notes(gate, rows))
    if any(row.status == "simulated" for row in rows):
        notes.insert(0, "A simulated row ran on a stand-in for its backend, for accuracy only.")
    if any(row.accuracy_interval or row.drop_interval or row.fps_interval for row in rows):
        notes.insert(0, "Ranges are 95% intervals. A dash means that nothing was measured.")
    return Section("Results", [Table(titles, cells, left), Notes(notes)])


def _title(column: table.Column) -> str:
    """In one piece, where the terminal has it on two lines."""
    if column.above.endswith("-") or column.title.startswith("-"):
        return column.above.removesuffix("-") + column.title
    return f"{column.above} {column.title}".strip()


def _figure(column: table.Column, row: Row) -> Cell:
    return Cell(column.cell(row), column.interval(row), "plain" if row.ran else "muted")


def _outcome(column: table.Column, row: Row) -> Cell:
    tones: dict[bool | None, Tone] = {True: "good", False: "bad", None: "muted"}
    status = "" if row.status == "measured" else row.status
    return Cell(column.cell(row).removesuffix(f" ({status})"), status, tones[row.passed])


def _is_unsettled(row: Row, gate: Gate) -> bool:
    _, interval = gate.drop_of(row)
    if row.passed is None or interval is None:
        return False
    return interval[0] < gate.max_drop < interval[1]
