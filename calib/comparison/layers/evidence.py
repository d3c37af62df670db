"""Gathering what a report shows of the layers."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence

from calib.calibration.planning import plan_for
from calib.comparison.bench import Bench
from calib.comparison.layers.measure import measure
from calib.comparison.layers.records import Evidence
from calib.comparison.records import Row
from calib.errors import CalibWarning
from calib.graph import Model
from calib.interface.base import Backend


def gather(
    bench: Bench, rows: Sequence[Row], backends: Sequence[Backend], target: str | None, enough: int
) -> Evidence:
    """Look into the INT8 row that did worst. A failure costs the evidence and nothing else."""
    quantized = [row for row in rows if row.precision == "int8" and row.ran]
    if not isinstance(bench.model, Model):
        return Evidence(reason=f"{bench.model.name} has no ONNX graph")
    if not quantized:
        return Evidence(reason="no INT8 row ran")
    row = min(quantized, key=_merit)
    backend = next(each for each in backends if each.label == row.backend)
    samples = bench.samples.in_smallest_batches()
    try:
        plan = plan_for(bench.calibration, bench.model, backend, row.scheme, target)
        found, tensors = measure(bench.model, bench.calibration, samples, plan, row.backend, enough)
    except Exception as error:  # The rows may have taken hours, and are sound without this.
        reason = str(error) or type(error).__name__
        warnings.warn(f"the layers could not be measured: {reason}", CalibWarning, stacklevel=3)
        return Evidence(reason=reason)
    return Evidence(found.backend, found.scheme, found.samples, found.layers, tensors)


def _merit(row: Row) -> tuple[bool, float]:
    return row.passed is not False, math.inf if row.sqnr_db is None else row.sqnr_db
