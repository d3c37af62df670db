"""A row in the making: exported, built, scored, then timed. A failure costs this row alone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from calib.backends.export import Export
from calib.comparison import intervals
from calib.comparison.records import EXACT_SQNR_DB, Row, row_name
from calib.comparison.samples import Samples
from calib.comparison.scoring import Scores
from calib.comparison.timing import Timing
from calib.errors import BackendError, BackendUnavailableError, ModelError
from calib.interface.base import Backend, Program, Runner


@dataclass
class Entry:
    """A row, and what is needed to fill it. Eager torch has a runner but no backend."""

    row: Row
    backend: Backend | None = None
    program: Program | None = None
    runner: Runner | None = None

    @property
    def name(self) -> str:
        return row_name(self.row)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block fails because of the backend, the row keeps the reason and no figures."""
        try:
            yield
        except (BackendError, ModelError) as error:
            if self.runner is not None:
                self.runner.close()
            self.program = self.runner = None
            self.row = Row(
                self.row.backend,
                self.row.precision,
                self.row.scheme,
                status="unavailable" if isinstance(error, BackendUnavailableError) else "failed",
                reason=str(error),
                requested=self.row.requested,
            )

    def simulate_on(self, stand_in: Backend, because: str) -> None:
        self.backend = stand_in
        reason = f"its graph ran on {stand_in.name}, for accuracy only, because {because}"
        self.row = replace(self.row, status="simulated", reason=reason)

    def add_export(self, export: Export) -> None:
        self.program = export.program
        self.row = replace(self.row, scheme=export.scheme, size_bytes=export.size_bytes)
        if self.row.precision == "int8":
            float_ops = dict(export.float_ops)
            self.row = replace(self.row, float_ops=float_ops, integer_share=export.integer_share)
            if plan := export.plan:
                self.row = replace(self.row, shares=plan.shares, formats=plan.formats)

    def add_scores(self, scores: Scores, reference: Scores) -> None:
        self.row = replace(self.row, **vars(scores))
        if scores.drop is None and scores.accuracy is not None and reference.accuracy is not None:
            self.row = replace(self.row, drop=reference.accuracy - scores.accuracy)
        # It is the reference, or computes the very same.
        if set(scores.output_sqnr_db.values()) == {EXACT_SQNR_DB}:
            self.row = replace(self.row, drop_interval=None, estimated_drop_interval=None)

    def add_timing(self, timing: Timing, samples: Samples, baseline: Timing | None) -> None:
        """`baseline` is the timing of the same backend in FP32."""
        median, p95 = timing.median_ms, timing.p95_ms
        fps = 1000 * samples.batch_size / median
        self.row = replace(
            self.row,
            latency_ms=median,
            latency_p95_ms=p95,
            sample_latency_ms=median / samples.batch_size,
            sample_latency_p95_ms=p95 / samples.batch_size,
            fps=fps,
            fps_interval=intervals.of_speed(fps, timing.rounds),
            speedup=None if baseline is None or baseline.error else baseline.median_ms / median,
            shapes=samples.timed_shapes,
        )
