"""Recognising models, weights and data by their content, so that no save replaces them.

A calibration that is loaded in a new process does not know the files that it was made from, so they
cannot be protected by name.
"""

import mmap
import os
import re
from contextlib import suppress
from pathlib import Path

MODEL = "an ONNX model"

_SIGNATURES = {
    MODEL: rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]",  # Its version, then another field.
    "an array": rb"\x93NUMPY",
    "arrays": rb"PK\x03\x04.{26}[^\x00-\x1f]+\.npy",
    "an image": rb"\x89PNG\r\n|\xff\xd8\xff",
}
_HEAD_BYTES = 256
# Text, zip files and shared libraries are no weights, which spares a search of the models nearby.
_NEVER_WEIGHTS = rb"[\t\n\r -~]*\Z|PK\x03\x04|\x7fELF"


def source_in(path: Path) -> str | None:
    """What a file holds, if that is something that calibrations are made from."""
    head = _head(path)
    return next((what for what, start in _SIGNATURES.items() if re.match(start, head, re.S)), None)


def models_that_read(weights: Path) -> list[Path]:
    """The ONNX models in the same folder that keep their external data in this file."""
    if re.match(_NEVER_WEIGHTS, _head(weights)) or source_in(weights) == MODEL:
        return []
    nearby = sorted(weights.parent.glob("*.[oO][nN][nN][xX]*"))
    return [each for each in nearby if source_in(each) == MODEL and refers_to(each, weights.name)]


def refers_to(model: Path, weights: str) -> bool:
    with (
        suppress(OSError, ValueError),  # It is missing, or empty.
        model.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return any(content.find(_entry(start + weights)) >= 0 for start in ("", "./"))
    return False


def redirected(model: Path, weights: str, other: str) -> bytes:
    """The model's bytes with its external data renamed. Both names must have the same length."""
    return model.read_bytes().replace(_entry(weights), _entry(other))


def _entry(location: str) -> bytes:
    """How protobuf stores a tensor's location: the key, then the name after its length."""
    name = os.fsencode(location)
    high, low = divmod(len(name), 128)
    return b"\x0a\x08location\x12" + bytes([128 + low, high] if high else [low]) + name


def _head(path: Path) -> bytes:
    with suppress(OSError):
        if path.is_file():  # Reading from a pipe would wait, and take what it read.
            with path.open("rb") as file:
                return file.read(_HEAD_BYTES)
    return b""
