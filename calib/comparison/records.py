"""The parts of a report. What was not measured is `None`, never 0."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

# JSON has no infinity, so this SQNR, beyond the reach of any rounding error, stands for "exact".
EXACT_SQNR_DB = 300.0


def bounded(sqnr_db: float | None) -> float | None:
    """An SQNR, which may be infinite, as a record holds it."""
    return None if sqnr_db is None else min(max(sqnr_db, -EXACT_SQNR_DB), EXACT_SQNR_DB)


@dataclass(frozen=True)
class Row:
    """One backend at one precision."""

    backend: str
    precision: str
    scheme: str | None = None
    status: Literal["measured", "simulated", "unavailable", "failed"] = "measured"
    reason: str | None = None  # Why the row did not run, or why it missed the gate.
    passed: bool | None = None  # None where the gate does not apply.
    requested: bool = False  # Whether the backend was asked for by name.

    accuracy: float | None = None  # The task's figure against the labels, or the user's metric.
    accuracy_interval: list[float] | None = None  # Like the other intervals, 95%: [low, high].
    top5: float | None = None
    drop: float | None = None  # What the task loses; more is worse.
    drop_interval: list[float] | None = None
    agreement: float | None = None
    sqnr_db: float | None = None  # That of the worst float output.
    output_sqnr_db: dict[str, float | None] = field(default_factory=dict)

    latency_ms: float | None = None  # The median, for one batch.
    latency_p95_ms: float | None = None
    sample_latency_ms: float | None = None
    sample_latency_p95_ms: float | None = None
    fps: float | None = None
    fps_interval: list[float] | None = None
    speedup: float | None = None  # Over the same backend in FP32.
    shapes: dict[str, list[int]] = field(default_factory=dict)  # Of the timed inputs.

    size_bytes: int | None = None
    integer_share: float | None = None
    float_ops: dict[str, str] = field(default_factory=dict)
    shares: dict[str, float] = field(default_factory=dict)  # Of the work, by format.
    formats: dict[str, str] = field(default_factory=dict)  # By layer.

    metrics: dict[str, float] = field(default_factory=dict)  # The task's figures, or a metric's.

    # The accuracy that is lost if the reference's probabilities are right. It needs no labels.
    estimated_drop: float | None = None
    estimated_drop_interval: list[float] | None = None
    # With only what varies between samples as the signal, for the outputs that do vary.
    output_centred_sqnr_db: dict[str, float] = field(default_factory=dict)
    # For outputs that are not floats: the values that changed, and those that were at stake.
    output_changes: dict[str, list[int]] = field(default_factory=dict)

    @property
    def ran(self) -> bool:
        """Whether the row was measured or simulated."""
        return self.status in ("measured", "simulated")


def row_name(row: Row) -> str:
    return f"{row.backend} {row.precision}"


@dataclass(frozen=True)
class Setup:
    """What was compared, how, and on which machine."""

    model: str
    method: str
    samples: int
    metric: str | None  # What `Row.accuracy` holds.
    reference_accuracy: float | None
    threads: int
    batch_size: int
    shapes: dict[str, list[int]]
    warmup: int
    iterations: int
    repetitions: int
    cpu: str
    versions: dict[str, str]
    reference: str = "ONNX Runtime"  # What ran the FP32 model that rows are scored against.
    host: str | None = None  # Where every row ran.
    calibration_samples: int | None = None
    refinements: list[str] = field(default_factory=list)
    task: str | None = None
    task_choice: Literal["given", "evident", "not evident"] | None = None
