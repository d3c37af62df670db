"""What `tune` found."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from calib.calibration import Calibration
from calib.comparison.figures import decibels, measure, percent, title
from calib.comparison.gate import ESTIMATE, Gate
from calib.comparison.layers.records import LayerSensitivity, Sensitivity
from calib.comparison.records import Row
from calib.files import PathLike, write_json
from calib.plan.plan import Plan
from calib.text import aligned, printable


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """A calibration tuned to a budget, and the evidence. Check `passed` before using it."""

    calibration: Calibration  # Its plan for this backend is `plan`.
    plan: Plan = field(repr=False)
    layers: list[LayerSensitivity]  # The layers that the search moved to higher precision.
    gate: Gate
    before: Row  # The calibration as it came, on the searched half.
    searched: Row  # `calibration` on the searched half.
    held_out: Row | None  # `calibration` on the other half; `None` if the search found nothing.
    searched_samples: int
    held_out_samples: int
    trials: int
    sensitivity: Sensitivity = field(repr=False)
    task: str | None = None  # The one that was given, or is evident.

    @property
    def passed(self) -> bool:
        """Whether the budget holds on the samples that the search never saw."""
        return self.held_out is not None and bool(self.held_out.passed)

    def __str__(self) -> str:
        blocks = [list(self._scores()), list(self._choice()), [self._verdict()]]
        return "\n\n".join("\n".join(map(printable, lines)) for lines in blocks if lines)

    def save(self, path: PathLike) -> None:
        """Write the evidence as JSON. The calibration has a `save` of its own."""
        evidence = {k: value for k, value in vars(self).items() if k not in ("calibration", "plan")}
        write_json(
            path,
            "calib-tuning",
            1,
            {"passed": self.passed, "formats": self.plan.formats, **evidence},
        )

    def _scores(self) -> Iterator[str]:
        row = self.before
        simulated = ", simulated" if row.status == "simulated" else ""
        yield f"{self.sensitivity.model} on {row.backend}{simulated}, {row.scheme}"
        if self.task:
            yield f"Task      {self.task}"
        yield f"Budget    {self.gate.rule('accuracy', [row])}"
        yield (
            f"Samples   {self.searched_samples} to search on, {self.held_out_samples} held out; "
            f"trials: {self.trials}"
        )
        yield f"Before    {self._figures(row)}"
        if self.layers:
            yield f"After     {self._figures(self.searched)}"
        if self.held_out is not None:
            yield f"Held out  {self._figures(self.held_out)}"

    def _choice(self) -> Iterator[str]:
        if self.layers:
            yield "Moved, since they cause the most output noise for the time that they save:"
            moved = [self.plan.layers[layer.name] for layer in self.layers]
            rows = [(layer.name, layer.format, layer.reason) for layer in moved]
            yield from aligned([("layer", "format", "why"), *rows], (0, 1, 2), 1)
        elif self.held_out is not None:
            yield "The search moved no layer."

    def _verdict(self) -> str:
        if self.held_out is None:
            return "Budget NOT MET: every trial missed it, and only float is left."
        if self.passed:
            return "Budget MET on the held-out samples."
        return (
            f"Budget NOT MET on the held-out samples: {self.held_out.reason}. It held on those "
            "searched; give more data, or search with a tighter budget."
        )

    def _figures(self, row: Row) -> str:
        drop, _ = self.gate.drop_of(row)
        noun = "estimated drop" if self.gate.measure == ESTIMATE else "drop"
        figures = [] if drop is None else [f"{noun} {drop:.4f}"]
        if self.gate.loss:
            figures += [f"{title(name)} {measure(value)}" for name, value in row.metrics.items()]
        figures.append(f"SQNR {decibels(row.sqnr_db)} dB")
        if row.integer_share is not None:
            figures.append(f"{percent(row.integer_share)} of the weight multiply-adds in INT8")
        return ", ".join(figures)
