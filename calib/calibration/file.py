"""The calibration file: a zip of one JSON manifest and plain arrays. See docs/saving.md."""

from __future__ import annotations

import json
import zipfile
import zlib
from array import array
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from calib import __version__
from calib.calibration import adjustments_file
from calib.calibration.goal import Findings, Goal, Mix
from calib.errors import CalibrationError
from calib.files import PathLike, atomic_write, note_inputs, parse_json
from calib.files.archives import open_archive, read_array, read_member
from calib.files.reading import LimitError
from calib.graph.torch_export import ExportedInput
from calib.plan.decisions import Choice
from calib.signature import ShapeRange, TensorSpec
from calib.stats import Histogram, TensorStatistics

if TYPE_CHECKING:
    from calib.calibration.result import Calibration

FORMAT = "calib.calibration"
VERSION = 2
_MANIFEST = "calibration.json"
_NEW_IN_VERSION_2: dict[str, Any] = {
    "node_outputs": {},
    "exported_inputs": [],
}
# What a damaged file raises. zipfile may take a flipped bit for a password or an unknown
# compression, which is a RuntimeError.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError),
    *(AttributeError, LookupError, TypeError, ValueError),
)


def write(calibration: Calibration, path: PathLike) -> None:
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": __version__,
        "method": calibration.method,
        "samples": calibration.samples,
        "refinements": calibration.refinements,
        **adjustments_file.describe(calibration.adjustments),
        "fingerprint": calibration.fingerprint,
        "inputs": [
            _describe_spec(spec) | {"seen": calibration.shapes[spec.name]._asdict()}
            for spec in calibration.inputs
        ],
        "exported_inputs": [
            _describe_spec(spec) | {"example": shape} for spec, shape in calibration.exported_inputs
        ],
        "node_outputs": dict(calibration.node_outputs),
        "overridden": calibration.overridden,
        "excluded": calibration.excluded,
        "exclusion_reasons": dict(calibration.exclusion_reasons),
        "float_only": calibration.float_only,
        "ranges": dict(calibration.ranges),
        "extremes": dict(calibration.extremes),
        "graph": calibration.graph,
        "goal": calibration.goal and asdict(calibration.goal),
        "findings": asdict(calibration.findings),
        "statistics": [
            {"tensor": name, "size": tensor.size, "has_infinity": tensor.has_infinity}
            for name, tensor in calibration.statistics.items()
        ],
    }
    with atomic_write(path, FORMAT) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        with archive.open(_member(_MANIFEST), "w") as member:
            member.write(json.dumps(manifest, indent=1, allow_nan=False).encode())
        for index, tensor in enumerate(calibration.statistics.values()):
            batches = [tensor.batch_lows, tensor.batch_highs, tensor.batch_weights]
            _write_array(archive, f"statistics/{index}/batches", np.array(batches, np.float32))
            _write_array(archive, f"statistics/{index}/keys", tensor.histogram.keys)
            _write_array(archive, f"statistics/{index}/counts", tensor.histogram.counts)
        for name, values in adjustments_file.arrays(calibration.adjustments):
            _write_array(archive, name, values)


def read(path: PathLike) -> dict[str, Any]:
    """The fields of the `Calibration` in a file."""
    try:
        with Path(path).open("rb") as file:
            began_well = b"PK\x03\x04".startswith(file.read(4))
    except OSError as error:
        raise CalibrationError(f"cannot read the calibration {path}: {error.strerror}") from error
    note_inputs([path], replaceable_by=FORMAT)
    try:
        with open_archive(path) as archive:
            return _fields(archive, _manifest(archive, path))
    except LimitError as error:
        raise CalibrationError(f"cannot read the calibration {path}: {error}") from error
    except _DAMAGE as error:
        problem = "is cut off or damaged" if began_well else "is not a calibration file"
        raise CalibrationError(f"{path} {problem}") from error


def _manifest(archive: zipfile.ZipFile, path: PathLike) -> dict[str, Any]:
    has_manifest = _MANIFEST in archive.namelist()
    manifest = parse_json(read_member(archive, _MANIFEST)) if has_manifest else None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise CalibrationError(f"{path} is not a calibration file")
    if manifest["version"] > VERSION:
        raise CalibrationError(
            f"{path} has a newer format (version {manifest['version']}) than this calib reads "
            f"({VERSION}); upgrade calib"
        )
    return _NEW_IN_VERSION_2 | manifest if manifest["version"] == 1 else manifest


def _fields(archive: zipfile.ZipFile, manifest: dict[str, Any]) -> dict[str, Any]:
    inputs = manifest["inputs"]
    return {
        "method": manifest["method"],
        "samples": manifest["samples"],
        "refinements": tuple(manifest["refinements"]),
        "adjustments": adjustments_file.read(archive, manifest),
        "fingerprint": manifest["fingerprint"],
        "inputs": tuple(map(_spec, inputs)),
        "shapes": {
            each["name"]: ShapeRange(**{key: tuple(dims) for key, dims in each["seen"].items()})
            for each in inputs
        },
        "exported_inputs": tuple(
            ExportedInput(_spec(each), tuple(each["example"]))
            for each in manifest["exported_inputs"]
        ),
        "node_outputs": dict(manifest["node_outputs"]),
        "overridden": tuple(manifest["overridden"]),
        "excluded": tuple(manifest["excluded"]),
        "exclusion_reasons": dict(manifest.get("exclusion_reasons", {})),
        "float_only": tuple(manifest["float_only"]),
        "ranges": {name: (low, high) for name, (low, high) in manifest["ranges"].items()},
        "extremes": {
            name: (low, high) for name, (low, high) in manifest.get("extremes", {}).items()
        },
        "graph": manifest.get("graph", ""),
        "goal": _goal(manifest.get("goal")),
        "findings": _findings(**manifest.get("findings", {"mixes": {}})),
        "statistics": {
            entry["tensor"]: _statistics(archive, f"statistics/{index}", entry)
            for index, entry in enumerate(manifest["statistics"])
        },
    }


def _goal(entry: dict[str, Any] | None) -> Goal | None:
    if entry is None:
        return None
    formats = tuple((pattern, format) for pattern, format in entry["formats"])
    return Goal(formats, entry["min_sqnr_db"], tuple(entry["pinned"]), entry.get("language", False))


def _findings(mixes: dict[str, Any], **figures: Any) -> Findings:
    def mix(choices: dict[str, Any], **measured: Any) -> Mix:
        return Mix({name: Choice(*each) for name, each in choices.items()}, **measured)

    return Findings({key: mix(**entry) for key, entry in mixes.items()}, **figures)


def _describe_spec(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "dtype": spec.dtype.name, "shape": spec.shape}


def _spec(entry: dict[str, Any]) -> TensorSpec:
    shape = None if entry["shape"] is None else tuple(entry["shape"])
    return TensorSpec(entry["name"], np.dtype(entry["dtype"]), shape)


def _statistics(archive: zipfile.ZipFile, folder: str, entry: dict[str, Any]) -> TensorStatistics:
    batches, keys, counts = (
        read_array(archive, f"{folder}/{name}.npy") for name in ("batches", "keys", "counts")
    )
    lows, highs, weights = (array("f", row) for row in batches)
    histogram = Histogram(keys, counts)
    return TensorStatistics(lows, highs, weights, histogram, entry["size"], entry["has_infinity"])


def _member(name: str, compress: bool = True) -> zipfile.ZipInfo:
    """An archive entry with no timestamp, so that equal calibrations give identical files."""
    info = zipfile.ZipInfo(name)
    info.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    return info


def _write_array(archive: zipfile.ZipFile, name: str, values: np.ndarray) -> None:
    compress = values.dtype.itemsize > 1  # 8-bit weights would take seconds, and hardly shrink.
    with archive.open(_member(f"{name}.npy", compress), "w", force_zip64=True) as member:
        np.lib.format.write_array(member, values, allow_pickle=False)
