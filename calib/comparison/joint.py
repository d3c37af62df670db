"""One report for the several graphs of a model."""

from collections.abc import Mapping
from dataclasses import replace

from calib.comparison.report import Report


def joined(reports: Mapping[str, Report], model: str) -> Report:
    """Each row is named after its graph, and keeps the verdict that it got there."""
    first, *_ = reports.values()
    rows, shapes = [], {}
    for graph, report in reports.items():
        rows += [replace(row, backend=f"{graph} {row.backend}") for row in report.rows]
        shapes |= {f"{graph} {name}": shape for name, shape in report.setup.shapes.items()}
    return Report(replace(first.setup, model=model, shapes=shapes), first.gate, rows)
