"""The accuracy gate: what a quantized row must keep of the FP32 reference."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from calib.comparison.records import Row

# A drop of exactly `max_drop` passes, even when it comes from a metric computed in float32.
_ROUNDING = float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class Gate:
    """The limits in force. `measure` is what `max_drop` bounds, if anything can be."""

    measure: str | None  # "accuracy" or "agreement".
    max_drop: float
    min_sqnr_db: float | None

    @property
    def applies(self) -> bool:
        return self.measure is not None or self.min_sqnr_db is not None

    def judge(self, row: Row) -> Row:
        """The row with its verdict. One that did not run never passes."""
        if not row.ran:
            return replace(row, passed=False)
        if row.precision == "fp32" or not self.applies:
            return row
        misses = [miss for miss in (self._drop_miss(row), self._sqnr_miss(row)) if miss]
        return replace(row, passed=not misses, reason="; ".join(misses) or row.reason)

    def _drop_miss(self, row: Row) -> str | None:
        if self.measure is None:
            return None
        if row.drop is None:
            return f"its {self.measure} could not be measured"
        size = 1.0 if row.accuracy is None else max(abs(row.accuracy), abs(row.accuracy + row.drop))
        if row.drop <= self.max_drop + _ROUNDING * size:
            return None
        return f"its {self.measure} drops by {row.drop:.6g}, more than {self.max_drop:g}"

    def _sqnr_miss(self, row: Row) -> str | None:
        if self.min_sqnr_db is None:
            return None
        if row.sqnr_db is None:
            return "it has no SQNR, since its outputs cannot be compared with the reference's"
        if row.sqnr_db >= self.min_sqnr_db:
            return None
        return f"its SQNR is {row.sqnr_db:.2f} dB, less than {self.min_sqnr_db:g}"
