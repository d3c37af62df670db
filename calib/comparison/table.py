"""A report as plain text: the setup, one table, notes and the gate's verdict."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from calib.comparison.figures import DASH, decibels, measure, number, significant, some, title, work
from calib.comparison.gate import ESTIMATE, Gate
from calib.comparison.records import Row, Setup, row_name
from calib.comparison.tasks.lookup import TASK_NAMES
from calib.formats.format import W8A8
from calib.text import aligned, counted, printable


class Column(NamedTuple):
    above: str
    title: str
    cell: Callable[[Row], str]
    left: bool = False
    interval: Callable[[Row], str] = lambda row: ""  # Only a page has room for it.


def render(setup: Setup, gate: Gate, rows: Sequence[Row], passed: bool | None) -> str:
    blocks = [
        [f"{heading:<10}{text}" for heading, text in facts(setup).items()],
        _table(list(columns(setup, gate, rows)), rows),
        [line for note in notes(gate, rows) for line in note.replace("\n", "\n    ").split("\n")],
        [": ".join(verdict(setup, gate, rows, passed))],
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in blocks if lines)


def facts(setup: Setup) -> dict[str, str]:
    reference = f"against {setup.reference} FP32"
    if setup.reference_accuracy is not None:
        reference += f" ({title(setup.metric or '')} {setup.reference_accuracy:.4f})"
    figures = "drop, agreement" if setup.task in (None, "classification") else "drop"
    return {
        "Model": f"{setup.model}, calibrated with {setup.method}",
        **({"Task": _task(setup)} if setup.task_choice else {}),
        "Accuracy": f"{counted(setup.samples, 'sample')}; {figures} and SQNR {reference}",
        "Timing": f"{counted(setup.threads, 'thread')}, batch size {setup.batch_size},"
        f" {counted(setup.repetitions, 'round')} of {counted(setup.iterations, 'iteration')}"
        f" after {setup.warmup} of warm-up; speed-up over the same backend's FP32",
        "Timed at": ", ".join(f"{name} {shape}" for name, shape in setup.shapes.items()),
        **({"Host": setup.host} if setup.host else {}),
        "CPU": setup.cpu,
        "Versions": ", ".join(f"{name} {version}" for name, version in setup.versions.items()),
    }


def _task(setup: Setup) -> str:
    if setup.task is None:
        return f"not evident; choose with task= or --task: {', '.join(sorted(TASK_NAMES))}"
    evident = ", evident from the model and its data" if setup.task_choice == "evident" else ""
    return setup.task + evident


def columns(setup: Setup, gate: Gate, rows: Sequence[Row]) -> Iterator[Column]:
    yield Column("", "backend", lambda row: row.backend, left=True)
    yield Column("", "type", lambda row: row.precision, left=True)
    yield Column("", "scheme", lambda row: row.scheme or DASH, left=True)
    yield from _accuracy_columns(setup, gate, rows)
    yield Column("SQNR", "dB", lambda row: decibels(row.sqnr_db))
    yield Column("batch", "ms", lambda row: significant(row.latency_ms))
    yield Column("batch", "p95", lambda row: significant(row.latency_p95_ms))
    if setup.batch_size > 1:  # Otherwise these would repeat the last two.
        yield Column("sample", "ms", lambda row: significant(row.sample_latency_ms))
        yield Column("sample", "p95", lambda row: significant(row.sample_latency_p95_ms))
    yield Column(
        "",
        "fps",
        lambda row: significant(row.fps),
        interval=lambda row: _span(row.fps_interval, significant),
    )
    yield Column("speed", "-up", lambda row: number(row.speedup, ".2f", "x"))
    yield Column("size", "MB", lambda row: significant(row.size_bytes and row.size_bytes / 1e6))
    yield Column("", "gate", _outcome, left=True)


def _accuracy_columns(setup: Setup, gate: Gate, rows: Sequence[Row]) -> Iterator[Column]:
    if setup.task_choice == "not evident" and gate.measure is None:
        return
    classifies = setup.task in (None, "classification")
    names = dict.fromkeys(name for row in rows for name in row.metrics)
    if classifies:  # These figures are fields of the row, as they are in all stored reports.
        names = {x: None for x in names if x not in (setup.metric, "top1", "top5", "agreement")}
        yield Column(
            "",
            setup.metric or "top-1",
            lambda row: number(row.accuracy, ".4f"),
            interval=lambda row: _span(row.accuracy_interval, "{:.3f}".format),
        )
    if any(row.top5 is not None for row in rows):
        yield Column("", "top-5", lambda row: number(row.top5, ".4f"))
    yield from map(_metric_column, names)
    yield Column(
        "est." if gate.measure == ESTIMATE else "",
        "drop",
        lambda row: number(gate.drop_of(row)[0], ".4f"),
        interval=lambda row: _span(gate.drop_of(row)[1], "{:.3f}".format),
    )
    if classifies:
        yield Column("agree-", "ment", lambda row: number(row.agreement, ".4f"))


def _metric_column(name: str) -> Column:
    above, _, below = title(name).rpartition(" ")
    return Column(above, below, lambda row: measure(row.metrics.get(name)))


def _table(shown: Sequence[Column], rows: Sequence[Row]) -> list[str]:
    cells = [[column.above for column in shown], [column.title for column in shown]]
    cells += [[column.cell(row) for column in shown] for row in rows]
    left = {position for position, column in enumerate(shown) if column.left}
    return aligned(cells, left, rule_after=2)


def notes(gate: Gate, rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        name = row_name(row)
        if row.integer_share is not None and row.integer_share < 1:
            percent = math.floor(1000 * row.integer_share) / 10  # Never rounded up to 100.
            yield f"{name} does {percent:g}% of its weight multiply-adds in integers"
        if row.shares:
            yield f"{name} {work(row.shares)}"
        for format, layers in _finer_layers(row).items():
            yield f"{name} has in {format}: {some(layers)}"
        if row.passed and gate.exceeds_max_drop(row):
            yield (
                f"{name} passes although its drop is over {gate.max_drop:g}: that is within"
                f" sampling error{'' if gate.loss else ', and its outputs look sound'}."
                " More samples would settle it"
            )
        if row.reason is not None:
            what = "misses the gate" if row.ran and row.passed is False else row.status
            yield f"{name} {what}: {row.reason.strip()}"


def _finer_layers(row: Row) -> dict[str, list[str]]:
    by_format: dict[str, list[str]] = {}
    for layer, format in row.formats.items():
        if format != W8A8.name:
            by_format.setdefault(format, []).append(layer)
    return by_format


def verdict(setup: Setup, gate: Gate, rows: Sequence[Row], passed: bool | None) -> tuple[str, str]:
    """The outcome, and the rule or the reason behind it."""
    rule = gate.rule(setup.metric, rows)
    if passed is False:
        culprits = (row_name(row) for row in rows if row.passed is False)
        return f"Gate FAILED for {', '.join(culprits)}", rule
    if not gate.applies:
        return (
            "There was no gate",
            "the model is not a classifier. Give a metric or a minimum SQNR.",
        )
    if not any(row.passed for row in rows):
        return "There was no gate", "no row is quantized."
    return "Gate PASSED", rule


def _outcome(row: Row) -> str:
    if not row.ran:
        return "not run"
    word = {True: "pass", False: "FAIL", None: DASH}[row.passed]
    return f"{word} (simulated)" if row.status == "simulated" else word


def _span(interval: Sequence[float] | None, style: Callable[[float], str]) -> str:
    return " to ".join(map(style, interval or ()))
