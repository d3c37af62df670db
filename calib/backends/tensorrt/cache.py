"""TensorRT's calibration cache: a header, then `name: scale` with the float32's bits in hex."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calib.errors import CalibrationError, OptionError
from calib.files import PathLike

ALGORITHMS = ("EntropyCalibration2", "MinMaxCalibration")

_HEADER = re.compile(r"TRT-(\d+)-(\w+)")
# Names may hold colons and spaces, so the value is what follows the last colon.
_ENTRY = re.compile(r"(.+):[ \t]*([0-9a-fA-F]{1,8})")


@dataclass(frozen=True)
class Cache:
    """A cache's content. TensorRT writes a scale of 0 or infinity where it found none."""

    scales: dict[str, float]
    version: str  # As in the header: "8601" for 8.6.1, "101601" for 10.16.1.
    algorithm: str


def read_cache(path: PathLike) -> Cache:
    """Read a calibration cache."""
    try:
        return parse_cache(Path(path).read_bytes(), str(path))
    except OSError as error:
        raise CalibrationError(f"cannot read the cache {path}: {error.strerror}") from error


def parse_cache(data: bytes, name: str) -> Cache:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CalibrationError(f"{name} is not a TensorRT cache: it is not UTF-8 text") from error
    numbered = enumerate(re.split(r"\r\n?|\n", text), start=1)
    lines = [(number, line.rstrip()) for number, line in numbered if line.strip()]
    header = _HEADER.fullmatch(lines[0][1].lstrip()) if lines else None
    if header is None:
        raise CalibrationError(
            f"{name} is not a TensorRT cache: it does not start with a line such as "
            "TRT-100300-EntropyCalibration2"
        )
    scales: dict[str, float] = {}
    for number, line in lines[1:]:
        where = f"{name}, line {number}"
        tensor, scale = _parse_entry(line, where)
        if scales.setdefault(tensor, scale) != scale:
            raise CalibrationError(f"{where}: {tensor!r} already has another scale")
    return Cache(scales, header[1], header[2])


def format_cache(
    scales: Mapping[str, float], version: str, algorithm: str = ALGORITHMS[0]
) -> bytes:
    """The cache that a TensorRT of this version, such as "10.16.1", takes for its own."""
    if algorithm not in ALGORITHMS:
        raise OptionError(f"unknown algorithm {algorithm!r}; choose from {', '.join(ALGORITHMS)}")
    lines = [f"TRT-{_version_digits(version)}-{algorithm}"]
    for tensor, scale in scales.items():
        if "\n" in tensor or "\r" in tensor:
            raise CalibrationError(f"a cache cannot hold the name {tensor!r}: it has a line break")
        lines.append(f"{tensor}: {int(np.float32(scale).view(np.uint32)):x}")
    return "".join(f"{line}\n" for line in lines).encode()


def _parse_entry(line: str, where: str) -> tuple[str, float]:
    entry = _ENTRY.fullmatch(line)
    if entry is None:
        raise CalibrationError(f"{where}: {line!r} is not a name, a colon and a scale in hex")
    bits = int(entry[2], 16)
    # With fewer than eight digits a scale is below 1e-28, which only a lost ending explains.
    if bits and len(entry[2]) < 8:
        raise CalibrationError(f"{where}: the scale {entry[2]!r} is cut off, or is not in hex")
    scale = float(np.uint32(bits).view(np.float32))
    if not scale >= 0:
        raise CalibrationError(f"{where}: {entry[2]!r} is {scale}, which is no scale")
    return entry[1], scale


def _version_digits(version: str) -> int:
    numbers = re.fullmatch(r"(\d+)\.(\d+)(?:\.(\d+))?(?:\..*)?", version)
    if numbers is None:
        raise OptionError(f"a TensorRT version looks like 10.3.0, not {version!r}")
    major, minor, patch = (int(number or 0) for number in numbers.groups())
    return major * (10000 if major >= 10 else 1000) + minor * 100 + patch
