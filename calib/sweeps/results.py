"""What a sweep found, and its files."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calib.errors import CalibError, how_to_install
from calib.files import PathLike, atomic_write, read_json, write_json
from calib.pages.blocks import Page
from calib.pages.readable import Readable
from calib.sweeps.page import describe
from calib.sweeps.summary import AXES, Record, ran, summarise
from calib.text import spreadsheet_text

FORMAT = "calib-sweep"
FORMAT_VERSION = 1

_REQUIRED = {*AXES, "status", "reason"} - {"formats"}  # Stored trials may predate that axis.
_FIELD_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys((*AXES, "status", "reason", "host", "cpu", "task"), (str,)),
    **dict.fromkeys(("samples", "seed", "accuracy", "drop", "sqnr_db", "fps"), (int, float)),
    **dict.fromkeys(("versions", "metrics"), (dict,)),
}


@dataclass(frozen=True, repr=False)
class SweepResults(Readable):
    """One record for each trial: its settings, its figures, and where it ran. Print for a table."""

    records: list[Record]

    @property
    def exit_status(self) -> int:
        """3 if a trial could not run, else 0."""
        return 0 if all(map(ran, self.records)) else 3

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[Record]:
        return iter(self.records)

    def __repr__(self) -> str:
        return summarise(self.records)

    def to_dataframe(self) -> Any:
        """The records as a `pandas.DataFrame`."""
        try:
            import pandas
        except ImportError:
            raise CalibError(f"a DataFrame needs pandas; {how_to_install('pandas')}") from None
        return pandas.DataFrame.from_records(self.records)

    def save(self, path: PathLike) -> None:
        """Write CSV, HTML or Markdown if the suffix says so, else JSON, which `load` reads."""
        (self.to_csv if Path(path).suffix.lower() == ".csv" else super().save)(path)

    def to_json(self, path: PathLike) -> None:
        """Write the JSON that `load` reads, whatever the suffix."""
        write_json(path, FORMAT, FORMAT_VERSION, {"trials": self.records})

    def to_csv(self, path: PathLike) -> None:
        """Write a row for each trial, whatever the suffix."""
        columns = list(dict.fromkeys(name for record in self.records for name in record))
        with (
            atomic_write(path) as scratch,
            scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(columns)
            writer.writerows([_cell(record.get(name)) for name in columns] for record in self)

    @classmethod
    def load(cls, path: PathLike) -> SweepResults:
        """Read the JSON that `save` wrote, or all the trials in a sweep's store."""
        if Path(path).is_dir():
            files = sorted(Path(path).glob(f"{'[0-9a-f]' * 32}.json"))
            return cls([record for file in files for record in cls.load(file)])
        records = read_json(path, FORMAT, FORMAT_VERSION, "sweep result").get("trials")
        if not isinstance(records, list):
            raise CalibError(f"{path} is a damaged sweep result: it has no list of trials")
        for record in records:
            _check_record(record, path)
        return cls(records)

    def _page(self) -> Page:
        return describe(self.records)


def _check_record(record: object, path: PathLike) -> None:
    """Refuse a record that would break the table or the page."""
    if not isinstance(record, dict) or not record.keys() >= _REQUIRED:
        raise CalibError(f"{path} is a damaged sweep result: a trial lacks its settings or status")
    for name, kind in _FIELD_TYPES.items():
        if (value := record.get(name)) is not None and not isinstance(value, kind):
            raise CalibError(f"{path} is a damaged sweep result: a trial's {name} is {value!r}")
    if not all(isinstance(x, int | float) for x in (record.get("metrics") or {}).values()):
        raise CalibError(f"{path} is a damaged sweep result: a trial's metrics are not all numbers")


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return spreadsheet_text(value) if isinstance(value, str) else value
