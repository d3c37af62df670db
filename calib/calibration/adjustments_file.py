"""The part of the calibration file that holds what refinement changed."""

import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from calib.files.archives import read_array
from calib.formats import Format
from calib.formats.format import BLOCK_SIZES, INT8_WEIGHTS, PAIRED_WEIGHTS
from calib.refine.absorption import Absorption
from calib.refine.adjustments import Adjustments, Multiplier, Rescaling, Rounding, Scaling
from calib.refine.centring import Centring

_ROUNDINGS = {"roundings": INT8_WEIGHTS, "paired_roundings": PAIRED_WEIGHTS} | {
    f"{sign}block_{size}_roundings": Format("int4", block_size=size, positive_scales=bool(sign))
    for size in BLOCK_SIZES
    for sign in ("", "positive_")
}


def describe(adjustments: Adjustments) -> dict[str, Any]:
    """The manifest entries that describe the adjustments."""
    entries: dict[str, Any] = {
        "rescalings": [_describe(each) for each in adjustments.rescalings],
        "clips": list(adjustments.clip_gains),
    }
    for kind, format in _ROUNDINGS.items():
        if (by_node := adjustments.rounded(format)) or not format.block_size:
            entries[kind] = [{"node": k, "arrays": list(_packed(v))} for k, v in by_node.items()]
    return entries


def arrays(adjustments: Adjustments) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays that the adjustments add to the archive, each with its path there."""
    for index, rescaling in enumerate(adjustments.rescalings):
        yield f"rescalings/{index}/factors", rescaling.factors
    for index, gains in enumerate(adjustments.clip_gains.values()):
        yield f"clips/{index}/gains", gains
    for kind, format in _ROUNDINGS.items():
        for index, rounding in enumerate(adjustments.rounded(format).values()):
            for name, values in _packed(rounding).items():
                yield f"{kind}/{index}/{name}", values


def read(archive: zipfile.ZipFile, manifest: dict[str, Any]) -> Adjustments:
    rescalings: list[Rescaling] = []
    for index, entry in enumerate(manifest["rescalings"]):
        factors = read_array(archive, f"rescalings/{index}/factors.npy")
        if "absorbed" in entry:
            rescalings.append(Absorption(entry["absorbed"], factors))
        elif "centred" in entry:
            rescalings.append(Centring(tuple(entry["centred"]), entry["output"], factors))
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
        entry["node"]: _unpacked(
            {name: read_array(archive, f"{folder}/{index}/{name}.npy") for name in entry["arrays"]}
        )
        for index, entry in enumerate(entries)
    }


def _describe(rescaling: Rescaling) -> dict[str, Any]:
    if isinstance(rescaling, Absorption):
        return {"absorbed": rescaling.node}
    if isinstance(rescaling, Centring):
        return {"centred": rescaling.layers, "output": rescaling.output}
    if isinstance(rescaling, Scaling):
        return {"node": rescaling.node, "input": rescaling.input}
    return {"layers": rescaling.layers, "input": rescaling.input, "output": rescaling.output}


def _packed(rounding: Rounding) -> dict[str, np.ndarray]:
    """A rounding's arrays, with 4-bit weights packed two to a byte, low half first."""
    arrays = {name: values for name, values in vars(rounding).items() if values is not None}
    if rounding.scales is not None:
        integers = arrays.pop("integers")
        low = integers.reshape(-1).view(np.uint8) & 15
        nibbles = low[::2].copy()
        nibbles[: len(low) // 2] |= low[1::2] << 4
        arrays |= {"nibbles": nibbles, "shape": np.array(integers.shape, np.int64)}
    return arrays


def _unpacked(arrays: Mapping[str, np.ndarray]) -> Rounding:
    fields = dict(arrays)
    if "nibbles" in fields:
        nibbles, shape = fields.pop("nibbles").view(np.int8), fields.pop("shape")
        # Shifting a signed byte to the right carries its sign along.
        integers = np.stack([nibbles << 4 >> 4, nibbles >> 4], axis=1).reshape(-1)
        fields["integers"] = integers[: shape.prod()].reshape(shape)
    return Rounding(**fields)
