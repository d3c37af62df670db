"""The accuracy gate: what a quantized row must keep of the FP32 reference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from calib.comparison import intervals
from calib.comparison.records import Row

ESTIMATE = "estimated accuracy"
# A drop of exactly `max_drop` passes, even when it comes from a metric computed in float32.
_ROUNDING = float(np.finfo(np.float32).eps)
# Samples may be much alike, as frames of a film are, and then little of a sound output varies. So
# one with a high SQNR need only follow its input: one that ignores it has 0 dB centred, at best.
_HIGH_SQNR_DB, _FOLLOWS_INPUT_DB = 30.0, 1.0


@dataclass(frozen=True)
class Gate:
    """The limits in force, as `Limits.gate` chose them for one model and its data."""

    # What `max_drop` bounds, if anything: "accuracy", `ESTIMATE`, or with `loss` a task's figure.
    # Stored reports may also have "agreement".
    measure: str | None
    max_drop: float
    min_sqnr_db: float | None
    min_centred_sqnr_db: float | None = None
    max_changed: float | None = None  # The share, for outputs that are not floats.
    exempt: list[str] = field(default_factory=list)  # Outputs that the accuracy alone judges.
    allows_for_chance: bool = False  # Whether a drop within its sampling error may pass.
    loss: str | None = None  # The drop in words, for any task but classification.
    ceiling: float | None = None  # For those tasks, the drop that sampling error cannot excuse.
    centred: list[str] = field(default_factory=list)  # Exempt, but not from the centred SQNR.

    @property
    def bounded(self) -> str:
        """What `max_drop` bounds, in a few words."""
        return self.loss or f"drop in {self.measure}"

    @property
    def applies(self) -> bool:
        """False only in stored reports, from when a model could go without a gate."""
        return self.measure is not None or self.min_sqnr_db is not None

    def judge(self, row: Row) -> Row:
        """The row with its verdict. One that did not run, or that nothing checked, never passes."""
        if not row.ran:
            return replace(row, passed=False)
        if row.precision == "fp32" or not self.applies:
            return row
        checked = [name for name in _outputs(row) if name not in self.exempt]
        misses = [*self._drop_misses(row), *self._output_misses(row, checked)]
        misses += [
            f"its output {name!r} {miss}"
            for name in self.centred
            if (miss := self._centred_miss(row, name))
        ]
        if self.measure != "accuracy" and not self.loss and not checked:
            misses.append("its outputs have no values to compare on these samples")
        return replace(row, passed=not misses, reason="; ".join(misses) or row.reason)

    def drop_of(self, row: Row) -> tuple[float | None, list[float] | None]:
        """The row's figure that `max_drop` bounds, and its interval."""
        if self.measure == ESTIMATE:
            return row.estimated_drop, row.estimated_drop_interval
        return (row.drop, row.drop_interval) if self.measure else (None, None)

    def exceeds_max_drop(self, row: Row) -> bool:
        drop, _ = self.drop_of(row)
        if drop is None:
            return False
        size = 1.0
        if row.accuracy is not None and not self.loss:
            size = max(abs(row.accuracy), abs(row.accuracy + drop))
        return drop > self.max_drop + _ROUNDING * size

    def rule(self, metric: str | None, rows: Sequence[Row]) -> str:
        """The limits that these rows were held to, in words."""
        drops = {
            "accuracy": f"FP32 {metric} - INT8 {metric}",
            "agreement": "1 - agreement with FP32",
            ESTIMATE: "estimated drop in top-1",
        }
        limits = []
        chance = " within sampling error" if self.allows_for_chance else ""
        if self.loss:
            limits.append(f"{self.loss} <= {self.max_drop:g}{chance}")
        elif self.measure is not None:
            labels = "" if self.measure == "accuracy" else " (there are no labels)"
            limits.append(f"{drops[self.measure]} <= {self.max_drop:g}{chance}{labels}")
        if self.centred and self.min_centred_sqnr_db is not None:
            limits.append(f"centred SQNR >= {self.min_centred_sqnr_db:g} dB")
        checked = {name for row in rows for name in _outputs(row)} - set(self.exempt)
        if self.min_sqnr_db is not None and (checked or not self.exempt):
            centred = self.min_centred_sqnr_db
            limits.append(
                f"{'the other outputs have ' if self.exempt else ''}SQNR >= {self.min_sqnr_db:g} dB"
                + ("" if centred is None else f" ({centred:g} dB centred)")
            )
        if self.max_changed is not None and any(checked & set(x.output_changes) for x in rows):
            limits.append(f"outputs that are not floats change by <= {self.max_changed:.0%}")
        return " and ".join(limits) or "every row runs"

    def _drop_misses(self, row: Row) -> Iterator[str]:
        drop, interval = self.drop_of(row)
        if self.measure is not None and drop is None:
            yield f"its {self.measure} could not be measured"
        elif self.exceeds_max_drop(row) and not self._is_chance(row, interval):
            what = f"{self.loss} is" if self.loss else f"its {self.measure} drops by"
            yield f"{what} {drop:.6g}, more than {self.max_drop:g}"

    def _is_chance(self, row: Row, interval: list[float] | None) -> bool:
        """Whether the drop is within sampling error of the limit, with no other sign of harm.

        On few samples any drop is within that error, so it must also be under the task's ceiling,
        or a classifier's outputs must themselves look sound.
        """
        if not self.allows_for_chance or interval is None:
            return False
        if self.ceiling is not None:
            return interval[0] <= self.max_drop and (row.drop or 0.0) <= self.ceiling
        lowest = [each[0] for each in (interval, row.estimated_drop_interval) if each]
        return max(lowest) <= self.max_drop and not any(self._output_misses(row, self.exempt))

    def _output_misses(self, row: Row, names: Sequence[str]) -> Iterator[str]:
        for name in names:
            # Whole numbers may be amounts, such as pixels, or stand for classes. Either may pass.
            miss = self._sqnr_miss(row, name)
            if miss and self.max_changed is not None and name in row.output_changes:
                miss = _changes_miss(row.output_changes[name], self.max_changed)
            if miss:
                yield f"its output {name!r} {miss}"

    def _sqnr_miss(self, row: Row, name: str) -> str | None:
        if self.min_sqnr_db is None:
            return None
        if (sqnr_db := row.output_sqnr_db.get(name)) is None:
            return "has no SQNR, as when its shape differs from FP32's; give a task or a metric"
        if sqnr_db < self.min_sqnr_db:
            return f"has an SQNR of {sqnr_db:.2f} dB, less than {self.min_sqnr_db:g}"
        return self._centred_miss(row, name)

    def _centred_miss(self, row: Row, name: str) -> str | None:
        sqnr_db, centred = row.output_sqnr_db.get(name), row.output_centred_sqnr_db.get(name)
        least = self.min_centred_sqnr_db
        if least is not None and (sqnr_db or 0.0) >= _HIGH_SQNR_DB:
            least = min(least, _FOLLOWS_INPUT_DB)
        if centred is not None and least is not None and centred < least:
            miss = f"what varies between samples has {centred:.2f} dB, less than {least:g}"
            is_hidden = (sqnr_db or 0.0) >= (self.min_sqnr_db or 0.0)
            return f"{'owes its SQNR to a constant' if is_hidden else 'is noisy'}: {miss}"
        return None


def _changes_miss(counts: Sequence[int], limit: float) -> str | None:
    changed, at_stake = counts
    if intervals.of_share(min(changed, at_stake), at_stake)[0] <= limit:
        return None
    return f"has {changed} changed values, more than {limit:.0%} of the {at_stake} at stake"


def _outputs(row: Row) -> list[str]:
    return list(row.output_sqnr_db | dict.fromkeys(row.output_changes))
