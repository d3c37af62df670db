"""The speed benchmark's figures, the targets that they are held to, and the table of both."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Setting(NamedTuple):
    batch: int
    threads: int
    least_ratio: float  # Of TVM's speed to the fastest peer's.


HEADLINE = "usual"
SETTINGS = {
    HEADLINE: Setting(batch=1, threads=2, least_ratio=1.2),
    "batch-8": Setting(batch=8, threads=2, least_ratio=1.1),
    "one-thread": Setting(batch=1, threads=1, least_ratio=1.1),
}
_LEAST_MEAN_RATIO = 1.4
_LEAST_MOBILE_SHARE = 0.6
_MOBILE = ("efficientnet-lite0", "efficientnet-b0", "mobilenetv3", "shufflenet")
_NOT_TUNED_ON = ("densenet121", "dinov2-small")  # They show whether the rules are general.
RESNETS, COMPILED_BEFORE = ("resnet18", "resnet50"), "resnet50"

OURS, OUR_FLOAT, FLOAT, RELAY = "TVM INT8", "TVM FP32", "ONNX Runtime FP32", "Relay INT8"
ATTENTION, SAME_SCALES = "TVM INT8, attention too", "ONNX Runtime on calib's scales"
ONNXRUNTIME, OPENVINO = "ONNX Runtime INT8", "OpenVINO INT8"  # How the peers' names begin.


@dataclass
class Figures:
    """One model's. All but `fps` and `failures` are for the headline setting."""

    fps: dict[str, dict[str, float]] = field(default_factory=dict)  # By setting and contestant.
    failures: list[str] = field(default_factory=list)
    peer_failed: set[str] = field(default_factory=set)  # The settings whose best peer is unknown.
    sqnr_db: dict[str, float] = field(default_factory=dict)
    integer_share: float | None = None
    roofline_share: float | None = None
    compile_seconds: float | None = None
    cached_seconds: float | None = None
    earlier_compile_seconds: float | None = None

    def ratio(self, setting: str, row: str = OURS, *over: str) -> float | None:
        """Over the fastest contestant whose name so begins; by default, over the fastest peer."""
        fps = self.fps.get(setting, {})
        others = [x for name, x in fps.items() if name.startswith(over or (ONNXRUNTIME, OPENVINO))]
        is_known = row in fps and others and setting not in self.peer_failed
        return fps[row] / max(others) if is_known else None


class Verdict(NamedTuple):
    figure: float | None
    form: str = ".2f"
    least: float | None = None
    most: float | None = None

    @property
    def is_missed(self) -> bool:
        if self.figure is None:
            return False
        is_high_enough = self.least is None or self.figure >= self.least
        return not (is_high_enough and (self.most is None or self.figure <= self.most))

    def __str__(self) -> str:
        text = "-" if self.figure is None else format(self.figure, self.form)
        return f"**{text}**" if self.is_missed else text


def verdicts(name: str, figures: Figures) -> dict[str, Verdict]:
    """One model's row, by the titles of the columns."""
    usual, batched, alone = (
        Verdict(figures.ratio(setting), least=each.least_ratio)
        for setting, each in SETTINGS.items()
    )
    sqnr, seconds, earlier = (
        figures.sqnr_db,
        figures.compile_seconds,
        figures.earlier_compile_seconds,
    )
    return {
        "fps": Verdict(figures.fps.get(HEADLINE, {}).get(OURS), ".1f"),
        "x best peer": usual,
        "At batch 8": batched,
        "On one thread": alone,
        "Of the roofline": Verdict(
            figures.roofline_share, ".0%", _LEAST_MOBILE_SHARE if name in _MOBILE else None
        ),
        "Integer work": Verdict(figures.integer_share, ".0%", 0.9),
        "Compile, s": Verdict(seconds, ".1f", most=60),
        "x earlier compile": Verdict(seconds / earlier if seconds and earlier else None, most=0.5),
        "From the cache, s": Verdict(figures.cached_seconds, ".1f", most=2),
        "Relay x ORT INT8": Verdict(figures.ratio(HEADLINE, RELAY, ONNXRUNTIME), least=1),
        "x ORT FP32": Verdict(
            figures.ratio(HEADLINE, OURS, FLOAT), least=2 if name in RESNETS else 1
        ),
        "FP32 x ORT FP32": Verdict(figures.ratio(HEADLINE, OUR_FLOAT, FLOAT), least=0.8),
        "dB above ORT": Verdict(
            sqnr[OURS] - sqnr[SAME_SCALES] if {OURS, SAME_SCALES} <= sqnr.keys() else None,
            "+.1f",
            -0.5,
        ),
    }


def mean_ratio(models: Mapping[str, Figures]) -> Verdict:
    """It is unknown if any model's ratio is, or a failure would raise it."""
    ratios = [ratio for each in models.values() if (ratio := each.ratio(HEADLINE))]
    mean = statistics.geometric_mean(ratios) if len(ratios) == len(models) else None
    return Verdict(mean, least=_LEAST_MEAN_RATIO)


def are_met(models: Mapping[str, Figures]) -> bool:
    """Whether nothing failed, and no figure that was measured misses its target."""
    cells = [cell for name, each in models.items() for cell in verdicts(name, each).values()]
    has_failed = any(each.failures for each in models.values())
    return not has_failed and not any(cell.is_missed for cell in [*cells, mean_ratio(models)])


def table(models: Mapping[str, Figures]) -> str:
    """In Markdown, without the columns that were not measured."""
    rows = {name: verdicts(name, each) for name, each in models.items()}
    titles = list(verdicts("", Figures()))
    shown = [x for x in titles if any(row[x].figure is not None for row in rows.values())]
    lines = [["Model", *shown], ["---"] * (1 + len(shown))]
    for name, row in rows.items():
        label = f"{name}, not tuned on" if name in _NOT_TUNED_ON else name
        lines.append([label, *(str(row[title]) for title in shown)])
    notes = [f"Geometric mean of {len(models)} over the best peer: {mean_ratio(models)}."]
    notes += ["Bold marks a missed target."]
    if absent := [title for title in titles if title not in shown]:
        notes.append(f"Not measured: {'; '.join(absent)}.")
    failures = [f"\nFAILED {name}, {x}" for name, each in models.items() for x in each.failures]
    body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"{body}\n{' '.join(notes)}{''.join(failures)}"
