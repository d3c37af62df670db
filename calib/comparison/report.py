"""The result of a comparison, and its JSON file."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from typing import Any, TypeVar

from calib.comparison.gate import Gate
from calib.comparison.records import Row, Setup
from calib.comparison.table import render
from calib.errors import CalibError
from calib.files import PathLike, read_json, write_json

FORMAT = "calib-report"
FORMAT_VERSION = 1

_Record = TypeVar("_Record", Row, Setup, Gate)


@dataclass(frozen=True)
class Report:
    """What `compare` found. Print it for the table."""

    setup: Setup
    gate: Gate
    rows: list[Row]

    @property
    def passed(self) -> bool:
        """Whether every backend's rows ran, and every quantized one met the gate."""
        return all(row.passed is not False for row in self.rows)

    @property
    def exit_status(self) -> int:
        """3 if a backend asked for by name could not run, else 1 if the gate failed, else 0."""
        if any(row.requested and not row.ran for row in self.rows):
            return 3
        return 0 if self.passed else 1

    def __str__(self) -> str:
        return render(self.setup, self.gate, self.rows, self.passed)

    def save(self, path: PathLike) -> None:
        """Write the report as JSON. A failure leaves an earlier file intact."""
        write_json(path, FORMAT, FORMAT_VERSION, {"passed": self.passed, **asdict(self)})

    @classmethod
    def load(cls, path: PathLike) -> Report:
        """Read what `save` wrote."""
        saved = read_json(path, FORMAT, FORMAT_VERSION, "report")
        try:
            rows = [_restore(Row, row) for row in saved["rows"]]
            return cls(_restore(Setup, saved["setup"]), _restore(Gate, saved["gate"]), rows)
        except (KeyError, TypeError) as error:
            raise CalibError(f"{path} is a damaged report: {error!r}") from error


def _restore(kind: type[_Record], saved: dict[str, Any]) -> _Record:
    """Unknown fields are skipped, so adding one needs no new format version."""
    return kind(**{field.name: saved[field.name] for field in fields(kind) if field.name in saved})
