"""The calibration file: a zip of one JSON manifest and plain arrays. See docs/formats.md."""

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
from calib.calibration import roundings_file
from calib.calibration.goal import Findings, Goal, Mix
from calib.errors import CalibrationError
from calib.files import PathLike, atomic_write, note_inputs, parse_json
from calib.files.archives import open_archive, read_array, read_member
from calib.files.reading import LimitError
from calib.formats import Format
from calib.formats.format import BLOCK_SIZES, INT8_WEIGHTS, PAIRED_WEIGHTS
from calib.graph.torch_export import ExportedInput
from calib.plan.decisions import Choice
from calib.refine.absorption import Absorption
from calib.refine.adjustments import Adjustments, Multiplier, Rescaling, Rounding, Scaling
from calib.signature import ShapeRange, TensorSpec
from calib.stats import Histogram, TensorStatistics

if TYPE_CHECKING:
    from calib.calibration.result import Calibration

FORMAT = "calib.calibration"
VERSION = 2
_MANIFEST = "calibration.json"
_ROUNDINGS = {"roundings": INT8_WEIGHTS, "paired_roundings": PAIRED_WEIGHTS} | {
    f"{sign}block_{size}_roundings": Format("int4", block_size=size, positive_scales=bool(sign))
    for size in BLOCK_SIZES
    for sign in ("", "positive_")
}
_NEW_IN_VERSION_2: dict[str, Any] = {
    "paired_roundings": [],
    "node_outputs": {},
    "exported_inputs": [],
}
# To zipfile, one wrong bit can mean a password or an unknown compression: a RuntimeError.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError),
    *(AttributeError, LookupError, TypeError, ValueError),
)


def write(calibration: Calibration, path: PathLike) -> None:
    adjustments = calibration.adjustments
    roundings = {kind: adjustments.rounded(format) for kind, format in _ROUNDINGS.items()}
    roundings = {kind: x for kind, x in roundings.items() if x or not _ROUNDINGS[kind].block_size}
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": __version__,
        "method": calibration.method,
        "samples": calibration.samples,
        "refinements": calibration.refinements,
        "rescalings": [_describe(each) for each in adjustments.rescalings],
        "clips": list(adjustments.clip_gains),
        **{
            kind: [
                {"node": node, "arrays": list(roundings_file.packed(each))}
                for node, each in by_node.items()
            ]
            for kind, by_node in roundings.items()
        },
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
        for index, rescaling in enumerate(adjustments.rescalings):
            _write_array(archive, f"rescalings/{index}/factors", rescaling.factors)
        for index, gains in enumerate(adjustments.clip_gains.values()):
            _write_array(archive, f"clips/{index}/gains", gains)
        for kind, by_node in roundings.items():
            for index, rounding in enumerate(by_node.values()):
                for name, values in roundings_file.packed(rounding).items():
                    _write_array(archive, f"{kind}/{index}/{name}", values)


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
        "adjustments": _adjustments(archive, manifest),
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


def _describe(rescaling: Rescaling) -> dict[str, Any]:
    if isinstance(rescaling, Absorption):
        return {"absorbed": rescaling.node}
    if isinstance(rescaling, Scaling):
        return {"node": rescaling.node, "input": rescaling.input}
    return {"layers": rescaling.layers, "input": rescaling.input, "output": rescaling.output}


def _adjustments(archive: zipfile.ZipFile, manifest: dict[str, Any]) -> Adjustments:
    rescalings: list[Rescaling] = []
    for index, entry in enumerate(manifest["rescalings"]):
        factors = read_array(archive, f"rescalings/{index}/factors.npy")
        if "absorbed" in entry:
            rescalings.append(Absorption(entry["absorbed"], factors))
        elif "node" in entry:
            rescalings.append(Scaling(entry["node"], entry["input"], factors))
        else:
            layers, operand = tuple(entry["layers"]), entry.get("input", 0)
            rescalings.append(Multiplier(layers, entry["output"], factors, operand))
    roundings = {
        format: _roundings(archive, kind, manifest[kind])
        for kind, format in _ROUNDINGS.items()
        if manifest.get(kind)
    }
    clip_gains = {
        name: read_array(archive, f"clips/{index}/gains.npy")
        for index, name in enumerate(manifest.get("clips", ()))
    }
    return Adjustments(tuple(rescalings), roundings, clip_gains)


def _roundings(
    archive: zipfile.ZipFile, folder: str, entries: list[dict[str, Any]]
) -> dict[str, Rounding]:
    return {
        entry["node"]: roundings_file.unpacked(
            {name: read_array(archive, f"{folder}/{index}/{name}.npy") for name in entry["arrays"]}
        )
        for index, entry in enumerate(entries)
    }


def _member(name: str, compress: bool = True) -> zipfile.ZipInfo:
    """With no timestamp, so that equal calibrations are equal files."""
    info = zipfile.ZipInfo(name)
    info.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    return info


def _write_array(archive: zipfile.ZipFile, name: str, values: np.ndarray) -> None:
    compress = values.dtype.itemsize > 1  # Weights would take seconds, and hardly shrink.
    with archive.open(_member(f"{name}.npy", compress), "w", force_zip64=True) as member:
        np.lib.format.write_array(member, values, allow_pickle=False)
