"""One calibration for the several graphs of a model, and its file: a zip of theirs."""

from __future__ import annotations

import json
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import NoReturn

from calib.calibration import file
from calib.calibration.result import Calibration
from calib.calibrators import Calibrator
from calib.errors import CalibrationError, OptionError
from calib.files import PathLike, atomic_write, note_inputs, parse_json, separate_inputs
from calib.files.archives import open_archive, read_member
from calib.files.reading import LimitError
from calib.graph import ModelSource

_LISTING = "graphs.json"


@dataclass(frozen=True, eq=False, kw_only=True)
class JointCalibration(Calibration):
    """The calibration of an encoder and its decoder. `graphs` has the `Calibration` of each."""

    graphs: Mapping[str, Calibration] = field(repr=False)

    @classmethod
    def of(cls, graphs: Mapping[str, Calibration]) -> JointCalibration:
        *_, last = graphs.values()
        return cls(**{each.name: getattr(last, each.name) for each in fields(last)}, graphs=graphs)

    @property
    def sqnr_db(self) -> float | None:
        """The SQNR of the worst graph."""
        measured = (each.sqnr_db for each in self.graphs.values() if each.sqnr_db is not None)
        return min(measured, default=None)

    def with_calibrator(self, calibrator: Calibrator | str) -> Calibration:
        return self.of({name: x.with_calibrator(calibrator) for name, x in self.graphs.items()})

    def model_for(self, source: ModelSource) -> NoReturn:
        raise self.choose_one("this")

    def choose_one(self, what: str) -> OptionError:
        return OptionError(
            f"{what} is for one graph at a time, and the calibration has several. Choose one: "
            + " or ".join(f"calibration.graphs[{name!r}]" for name in self.graphs)
            + "; in plan, inspect and scales, --graph NAME"
        )

    def save(self, path: PathLike) -> None:
        listing = {"format": file.FORMAT, "version": file.VERSION, "graphs": list(self.graphs)}
        with atomic_write(path, file.FORMAT) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_LISTING), json.dumps(listing))
            for name, calibration in self.graphs.items():
                with tempfile.TemporaryDirectory(prefix="calib-") as folder:
                    calibration.save(part := Path(folder, "graph.calib"))
                    archive.writestr(zipfile.ZipInfo(f"{name}.calib"), part.read_bytes())

    def __str__(self) -> str:
        return "\n".join(f"{name}: {each}" for name, each in self.graphs.items())


def read(path: PathLike) -> JointCalibration | None:
    """Read a joint calibration. Any other file gives `None`, and is left to `file.read`."""
    try:
        with open_archive(path) as archive:
            if _LISTING not in archive.namelist():
                return None
    except (OSError, ValueError, RuntimeError, zipfile.BadZipFile):
        return None
    note_inputs([path], replaceable_by=file.FORMAT)
    try:
        with open_archive(path) as archive:
            names = parse_json(read_member(archive, _LISTING))["graphs"]
            return JointCalibration.of({name: _graph(archive, name, path) for name in names})
    except LimitError as error:
        raise CalibrationError(f"cannot read the calibration {path}: {error}") from error
    except file._DAMAGE as error:
        raise CalibrationError(f"{path} is cut off or damaged") from error


def _graph(archive: zipfile.ZipFile, name: str, path: PathLike) -> Calibration:
    with tempfile.TemporaryDirectory(prefix="calib-") as folder, separate_inputs():
        part = Path(folder, "graph.calib")
        part.write_bytes(read_member(archive, f"{name}.calib"))
        try:
            return Calibration(**file.read(part))
        except CalibrationError as error:
            raise CalibrationError(str(error).replace(str(part), str(path))) from error
