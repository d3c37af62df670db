"""What was measured of one model, and the targets that it is held to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import isnan, nan
from typing import NamedTuple

from benchmarks.calibration_cost import MOST_GROWTH

RUNTIMES = {"tvm": "TVM", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
FLOATS = {"onnxruntime": "FP32 on ONNX Runtime", "openvino": "FP32 on OpenVINO"}
CALIBRATE, BEST, TENSORRT, MEMORY = "calibrate", "best", "tensorrt", "memory"
COLUMNS = ("Row", "SQNR, dB", "Top-1", "Agreement", "INT8", "Seconds", "fps", "Note")

_LEAST_DB, _LEAD_DB, _BEST_LEAD_DB, _MOST_MISJUDGED_DB = 17, 3, 6, 2


@dataclass
class Row:
    """The figures of one model on one runtime. What was not measured is NaN."""

    sqnr_db: float = nan
    top1: float = nan
    agreement: float = nan
    share: float = nan
    seconds: float = nan
    fps: float = nan
    note: str = "not run"
    failed: bool = False

    def cells(self) -> list[str]:
        figures = (self.sqnr_db, self.top1, self.agreement, self.share, self.seconds, self.fps)
        styles = (".1f", ".1%", ".1%", ".1%", ".1f", ".1f")
        pairs = zip(figures, styles, strict=True)
        return [*("-" if isnan(x) else format(x, style) for x, style in pairs), self.note]


class Verdict(NamedTuple):
    figures: str
    met: bool | None  # None if a figure that it needs was not measured.

    def __str__(self) -> str:
        if self.met is None:
            return f"{self.figures}: not run" if self.figures else "not run"
        return f"{self.figures}: {'met' if self.met else 'MISSED'}"


@dataclass
class Scorecard:
    """Rows of the peers are named `nncf...` and `ort-...`, and calib's for their backends."""

    rows: dict[str, Row] = field(default_factory=dict)
    own_sqnr_db: float = nan  # What the calibration says of itself.
    searched: bool = False  # Whether some backend's first check fell short.
    memory_growth: float = nan

    def verdicts(self) -> dict[str, Verdict]:
        """By the title of the target's column."""
        accuracy = {f"SQNR, {title}": self._accuracy(name) for name, title in RUNTIMES.items()}
        return accuracy | {
            "SQNR, TensorRT (simulated)": self._tensorrt(),
            "`sqnr_db` less the SQNR": self._own_figure(),
            '`"best"` over the peers': self._best(),
            "Speed, TVM": self._tvm_speed(),
            "Speed, ONNX Runtime": self._speed("onnxruntime", "ort-"),
            "Speed, OpenVINO": self._speed("openvino", "nncf"),
            "Time to calibrate": self._time(),
            "Memory": self._memory(),
        }

    def _accuracy(self, runtime: str) -> Verdict:
        sqnr = self._row(runtime).sqnr_db
        lead = sqnr - self._better_peer("sqnr_db")
        return _judge(("{:.1f} dB", sqnr, _LEAST_DB), ("{:+.1f} on the peers", lead, _LEAD_DB))

    def _tensorrt(self) -> Verdict:
        row = self._row(TENSORRT)
        return _judge(("{:.1f} dB", row.sqnr_db, _LEAST_DB), ("{:.0%} INT8", row.share, 0.5))

    def _own_figure(self) -> Verdict:
        error = self.own_sqnr_db - self._row("onnxruntime").sqnr_db
        return _within("{:+.1f} dB", error, _MOST_MISJUDGED_DB)

    def _best(self) -> Verdict:
        lead = self._row(BEST).sqnr_db - self._better_peer("sqnr_db")
        return _judge(("{:+.1f} dB", lead, _BEST_LEAD_DB))

    def _tvm_speed(self) -> Verdict:
        return _judge(("{:.2f} x the peers", self._row("tvm").fps / self._better_peer("fps"), 1))

    def _speed(self, runtime: str, peer: str) -> Verdict:
        fps = self._row(runtime).fps
        return _judge(
            ("{:.2f} x FP32", fps / self._row(FLOATS[runtime]).fps, 1),
            ("{:.2f} x its INT8", fps / self._highest(peer, "fps"), 0.9),
        )

    def _time(self) -> Verdict:
        ratio = self._row(CALIBRATE).seconds / self._row("nncf").seconds
        if self.searched:
            return _within("{:.2f} x NNCF, with a search", ratio, 3)
        return _within("{:.2f} x NNCF", ratio, 1)

    def _memory(self) -> Verdict:
        return _within("{:+.1%}", self.memory_growth, MOST_GROWTH)

    def _row(self, name: str) -> Row:
        return self.rows.get(name, Row())

    def _better_peer(self, figure: str) -> float:
        """Unknown unless both peers have a figure, since the missing one may be the better."""
        both = [self._highest(peer, figure) for peer in ("nncf", "ort-")]
        return nan if any(map(isnan, both)) else max(both)

    def _highest(self, peer: str, figure: str) -> float:
        found = (getattr(row, figure) for name, row in self.rows.items() if name.startswith(peer))
        return max((each for each in found if not isnan(each)), default=nan)


def _judge(*conditions: tuple[str, float, float]) -> Verdict:
    """From how each figure is shown, the figure, and the least that it may be."""
    known = [each for each in conditions if not isnan(each[1])]
    text = ", ".join(style.format(figure) for style, figure, _ in known)
    if any(figure < least for _, figure, least in known):
        return Verdict(text, False)
    return Verdict(text, True if len(known) == len(conditions) else None)


def _within(style: str, figure: float, limit: float) -> Verdict:
    if isnan(figure):
        return Verdict("", None)
    return Verdict(style.format(figure), abs(figure) <= limit)


def table_line(cells: Iterable[object]) -> str:
    return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |"


def table_head(titles: Iterable[str]) -> str:
    columns = ["Model", *titles]
    return f"{table_line(columns)}\n{'|---' * len(columns)}|"
