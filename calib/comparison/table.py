"""A report as plain text: the setup, one table, notes and the gate's verdict."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len

from calib.comparison.gate import Gate
from calib.comparison.records import EXACT_SQNR_DB, Row, Setup

_DASH = "-"


class _Column(NamedTuple):
    above: str
    title: str
    cell: Callable[[Row], str]
    left: bool = False


def render(setup: Setup, gate: Gate, rows: Sequence[Row], passed: bool) -> str:
    blocks = [
        _header(setup),
        _table(list(_columns(setup, rows)), rows),
        list(_notes(rows)),
        [_verdict(setup, gate, rows, passed)],
    ]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def _header(setup: Setup) -> list[str]:
    reference = f"against {setup.reference} FP32"
    if setup.reference_accuracy is not None:
        reference += f" ({setup.metric} {setup.reference_accuracy:.4f})"
    lines = {
        "Model": f"{setup.model}, calibrated with {setup.method}",
        "Accuracy": f"{_count(setup.samples, 'sample')}; drop, agreement and SQNR {reference}",
        "Timing": f"{_count(setup.threads, 'thread')}, batch size {setup.batch_size},"
        f" {_count(setup.repetitions, 'round')} of {_count(setup.iterations, 'iteration')}"
        f" after {setup.warmup} of warm-up; speed-up over the same backend's FP32",
        "Timed at": ", ".join(f"{name} {shape}" for name, shape in setup.shapes.items()),
        "CPU": setup.cpu,
        "Versions": ", ".join(f"{name} {version}" for name, version in setup.versions.items()),
    }
    return [f"{title:<10}{text}" for title, text in lines.items()]


def _columns(setup: Setup, rows: Sequence[Row]) -> Iterator[_Column]:
    yield _Column("", "backend", lambda row: row.backend, left=True)
    yield _Column("", "type", lambda row: row.precision, left=True)
    yield _Column("", "scheme", lambda row: row.scheme or _DASH, left=True)
    yield _Column("", setup.metric or "top-1", lambda row: _number(row.accuracy, ".4f"))
    if any(row.top5 is not None for row in rows):
        yield _Column("", "top-5", lambda row: _number(row.top5, ".4f"))
    yield _Column("", "drop", lambda row: _number(row.drop, ".4f"))
    yield _Column("agree-", "ment", lambda row: _number(row.agreement, ".4f"))
    yield _Column("SQNR", "dB", _sqnr)
    yield _Column("batch", "ms", lambda row: _measure(row.latency_ms))
    yield _Column("batch", "p95", lambda row: _measure(row.latency_p95_ms))
    if setup.batch_size > 1:  # Otherwise these would repeat the last two.
        yield _Column("sample", "ms", lambda row: _measure(row.sample_latency_ms))
        yield _Column("sample", "p95", lambda row: _measure(row.sample_latency_p95_ms))
    yield _Column("", "fps", lambda row: _measure(row.fps))
    yield _Column("speed", "-up", lambda row: _number(row.speedup, ".2f", "x"))
    yield _Column("size", "MB", lambda row: _measure(row.size_bytes and row.size_bytes / 1e6))
    yield _Column("", "gate", _outcome, left=True)


def _table(columns: Sequence[_Column], rows: Sequence[Row]) -> list[str]:
    padded = []
    for column in columns:
        cells = [column.above, column.title, *map(column.cell, rows)]
        width = max(map(cell_len, cells))
        cells.insert(2, "-" * width)
        padded.append([_pad(cell, width, column.left) for cell in cells])
    return ["  ".join(line).rstrip() for line in zip(*padded, strict=True)]


def _pad(text: str, width: int, left: bool) -> str:
    space = " " * (width - cell_len(text))
    return text + space if left else space + text


def _notes(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        name = f"{row.backend} {row.precision}"
        if row.integer_share is not None and row.integer_share < 1:
            percent = math.floor(1000 * row.integer_share) / 10  # Never rounded up to 100.
            yield f"{name} does {percent:g}% of its weight multiply-adds in integers"
        if row.reason is not None:
            what = "misses the gate" if row.ran and row.passed is False else row.status
            yield f"{name} {what}: " + row.reason.strip().replace("\n", "\n    ")


def _verdict(setup: Setup, gate: Gate, rows: Sequence[Row], passed: bool) -> str:
    limits = []
    if gate.measure == "accuracy":
        limits.append(f"FP32 {setup.metric} - INT8 {setup.metric} <= {gate.max_drop:g}")
    if gate.measure == "agreement":
        limits.append(f"1 - agreement with FP32 <= {gate.max_drop:g} (there are no labels)")
    if gate.min_sqnr_db is not None:
        limits.append(f"SQNR >= {gate.min_sqnr_db:g} dB")
    rule = " and ".join(limits) or "every row runs"
    if not passed:
        culprits = (f"{row.backend} {row.precision}" for row in rows if row.passed is False)
        return f"Gate FAILED for {', '.join(culprits)}: {rule}"
    if not gate.applies:
        return "There was no gate: the model is not a classifier. Give a metric or a minimum SQNR."
    if not any(row.passed for row in rows):
        return "There was no gate: no row is quantized."
    return f"Gate PASSED: {rule}"


def _outcome(row: Row) -> str:
    if not row.ran:
        return "not run"
    verdict = {True: "pass", False: "FAIL", None: _DASH}[row.passed]
    return f"{verdict} (simulated)" if row.status == "simulated" else verdict


def _sqnr(row: Row) -> str:
    return "exact" if row.sqnr_db == EXACT_SQNR_DB else _number(row.sqnr_db, ".1f")


def _number(value: float | None, style: str, unit: str = "") -> str:
    return _DASH if value is None else format(value, style) + unit


def _measure(value: float | None) -> str:
    """Three significant digits or more, and no exponent: nothing measured ever reads as 0."""
    decimals = max(0, 2 - math.floor(math.log10(value))) if value else 0
    return _number(value, f".{decimals}f")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
