"""The result of a comparison, and its JSON file."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar

from calib.comparison.gallery.records import Gallery
from calib.comparison.gallery.records import restore as restore_gallery
from calib.comparison.gate import Gate
from calib.comparison.layers.records import Distribution, Evidence, LayerSensitivity
from calib.comparison.page import describe
from calib.comparison.records import Row, Setup
from calib.comparison.table import render
from calib.errors import CalibError
from calib.files import PathLike, read_json, write_json
from calib.pages.blocks import Page
from calib.pages.readable import Readable

FORMAT = "calib-report"
FORMAT_VERSION = 1

_Record = TypeVar("_Record", Row, Setup, Gate, Evidence, LayerSensitivity, Distribution)


@dataclass(frozen=True)
class Report(Readable):
    """What `compare` found. Print it for the table."""

    setup: Setup
    gate: Gate
    rows: list[Row]
    evidence: Evidence | None = field(default=None, repr=False)  # See `layer_samples`.
    gallery: Gallery | None = field(default=None, repr=False)  # See `show_samples`.

    @property
    def passed(self) -> bool | None:
        """Whether all rows ran and each quantized one met the gate; `None` if none is quantized."""
        verdicts = [row.passed for row in self.rows if row.passed is not None]
        return None if self.gate.applies and not verdicts else all(verdicts)

    @property
    def exit_status(self) -> int:
        """3 if a backend asked for by name could not run, else 1 if the gate failed, else 0."""
        if any(row.requested and not row.ran for row in self.rows):
            return 3
        return 1 if self.passed is False else 0

    def __str__(self) -> str:
        return render(self.setup, self.gate, self.rows, self.passed)

    def to_json(self, path: PathLike) -> None:
        """Write the report as JSON. A failure leaves an earlier file intact."""
        write_json(path, FORMAT, FORMAT_VERSION, {"passed": self.passed, **asdict(self)})

    @classmethod
    def load(cls, path: PathLike) -> Report:
        """Read the JSON that `save` wrote."""
        saved = read_json(path, FORMAT, FORMAT_VERSION, "report")
        try:
            rows = [_restore(Row, row) for row in saved["rows"]]
            setup, gate = _restore(Setup, saved["setup"]), _restore(Gate, saved["gate"])
            evidence = _restore_evidence(saved.get("evidence"))
            return cls(setup, gate, rows, evidence, restore_gallery(saved.get("gallery")))
        except (KeyError, TypeError) as error:
            raise CalibError(f"{path} is a damaged report: {error!r}") from error

    def _page(self) -> Page:
        return describe(self.setup, self.gate, self.rows, self.passed, self.evidence, self.gallery)


def _restore_evidence(saved: dict[str, Any] | None) -> Evidence | None:
    if saved is None:
        return None
    layers = [_restore(LayerSensitivity, each) for each in saved["layers"]]
    tensors = [_restore(Distribution, each) for each in saved["tensors"]]
    return _restore(Evidence, saved | {"layers": layers, "tensors": tensors})


def _restore(kind: type[_Record], saved: dict[str, Any]) -> _Record:
    """Unknown fields are skipped, so adding one needs no new format version."""
    return kind(**{each.name: saved[each.name] for each in fields(kind) if each.name in saved})
