"""TensorRT's calibration cache: a header, then `name: scale` with the float32's bits in hex."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from calib.errors import CalibrationError, OptionError
from calib.files import PathLike, read_text

ALGORITHMS = ("EntropyCalibration2", "MinMaxCalibration")

_MAX_MIB = 64  # A million tensors.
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
    return parse_cache(read_text(path, "TensorRT cache", _MAX_MIB, CalibrationError), str(path))


def parse_cache(text: str, name: str) -> Cache:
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


def check_version(version: str) -> tuple[int, ...]:
    """The major, minor and patch numbers."""
    numbers = re.fullmatch(r"(\d+)\.(\d+)(?:\.(\d+))?(?:\..*)?", str(version))
    if numbers is None or not isinstance(version, str):
        raise OptionError(f"a TensorRT version is text that looks like 10.3.0, not {version!r}")
    return tuple(int(number or 0) for number in numbers.groups())


def _parse_entry(line: str, where: str) -> tuple[str, float]:
    entry = _ENTRY.fullmatch(line)
    if entry is None:
        raise CalibrationError(f"{where}: {line[:200]!r} is not a name, a colon and a scale in hex")
    bits = int(entry[2], 16)
    # With fewer than eight digits a scale is below 1e-28, which only a lost ending explains.
    if bits and len(entry[2]) < 8:
        raise CalibrationError(f"{where}: the scale {entry[2]!r} is cut off, or is not in hex")
    scale = float(np.uint32(bits).view(np.float32))
    if not scale >= 0:
        raise CalibrationError(f"{where}: {entry[2]!r} is {scale}, which is no scale")
    return entry[1], scale


def _version_digits(version: str) -> int:
    major, minor, patch = check_version(version)
    return major * (10000 if major >= 10 else 1000) + minor * 100 + patch
