"""The accuracy benchmark's rows, and the targets that they are held to."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from calib.metrics import Sqnr

HEADER = (
    "| Model | Quantizer | SQNR, dB | Top-1 | Drop, 95% interval | INT8 | Seconds | GB | fps |\n"
    + "|---" * 9
    + "|"
)


@dataclass
class Row:
    """What was measured of one quantized model. What was not is NaN, and so meets no target."""

    failure: str | None = None
    sqnr: float = np.nan
    top1: float = np.nan
    drop: float = np.nan  # In points.
    margin: float = np.nan  # Half of the drop's paired 95% interval.
    share: float = np.nan
    seconds: float = np.nan
    gigabytes: float = np.nan
    fps: float = np.nan

    def score(self, logits: np.ndarray, reference: np.ndarray, labels: np.ndarray) -> None:
        sqnr = Sqnr()
        sqnr.update(logits, reference)
        hits, float_hits = (100.0 * (x.argmax(axis=1) == labels) for x in (logits, reference))
        lost = float_hits - hits
        self.sqnr, self.top1 = sqnr.value, hits.mean()
        self.drop, self.margin = lost.mean(), 1.96 * lost.std(ddof=1) / np.sqrt(len(lost))

    def __str__(self) -> str:
        if self.failure:
            return f"failed: {self.failure}" + " |" * 6
        interval = f"{self.drop - self.margin:+.2f} to {self.drop + self.margin:+.2f}"
        cells = (
            f"{self.sqnr:.1f}",
            f"{self.top1:.2f}",
            f"{self.drop:+.2f} ({interval})",
            f"{self.share:.1%}",
            f"{self.seconds:.1f}",
            f"{self.gigabytes:.1f}",
            f"{self.fps:.1f}",
        )
        return " | ".join("-" if "nan" in cell or cell == "inf" else cell for cell in cells)


def targets(rows: dict[str, Row], peers: list[str]) -> Iterator[tuple[str, bool]]:
    """Each target with its figures, and whether it is met."""
    ran = [rows[name] for name in peers if not rows[name].failure]
    sqnr = max((row.sqnr for row in ran), default=np.nan)
    fps = max((row.fps for row in ran if row.drop <= 2), default=np.nan)
    fast, best, nncf = rows["fast"], rows["best"], rows["nncf"]
    for name, row, lead in (("fast", fast, 0), ("best", best, 3)):
        gain = row.sqnr - sqnr
        yield f"{name}: {gain:+.1f} dB on the best peer (target {lead})", gain >= lead
        yield f"{name}: {row.share:.1%} in INT8 (target 90%)", row.share >= 0.9
        ratio = row.fps / fps
        yield f"{name}: {ratio:.2f} x the fastest peer within 2 points (target 0.9)", ratio >= 0.9
    yield f"fast: {fast.seconds:.1f} s (NNCF {nncf.seconds:.1f})", fast.seconds <= nncf.seconds
    yield f"best: {best.seconds:.0f} s (target 600)", best.seconds <= 600
    yield f"best: {best.gigabytes:.1f} GB (target 6)", best.gigabytes <= 6
    yield (
        f"best: a top-1 drop not told from zero (at most {best.drop + best.margin:+.2f} points)",
        best.drop <= best.margin,
    )
    gain = rows["best, TVM"].sqnr - sqnr
    yield f"best, TVM: {gain:+.1f} dB on the best peer (target 3)", gain >= 3
