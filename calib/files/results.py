"""Results as JSON, under the name and version of their format."""

import json
from dataclasses import asdict
from typing import Any

from calib.errors import CalibError
from calib.files.paths import PathLike
from calib.files.reading import LimitError, parse_json, read_bytes
from calib.files.writing import atomic_write

MAX_MIB = 256


def write_json(path: PathLike, kind: str, version: int, content: dict[str, Any]) -> None:
    """Write a result, which may hold dataclasses."""
    head = {"format": kind, "format_version": version}
    text = json.dumps(head | content, indent=2, allow_nan=False, default=asdict)
    with atomic_write(path, kind) as scratch:
        scratch.write_text(text + "\n", encoding="utf-8")


def read_json(path: PathLike, kind: str, version: int, noun: str) -> dict[str, Any]:
    """Read what `write_json` wrote, in this version of the format or an earlier one."""
    try:
        saved = parse_json(read_bytes(path, noun, MAX_MIB, replaceable_by=kind))
    except LimitError as error:
        raise CalibError(f"{path} is not a {noun}: {error}") from error
    except ValueError as error:
        raise CalibError(f"{path} is not a {noun}, or is cut off: {error}") from error
    if not isinstance(saved, dict) or saved.get("format") != kind:
        raise CalibError(f"{path} is not a {noun} that calib wrote")
    if not isinstance(found := saved.get("format_version"), int):
        problem = "" if found is None else f" that is a whole number, but {found!r}"
        raise CalibError(f"{path} is a damaged {noun}: it has no format_version{problem}")
    if found > version:
        raise CalibError(f"{path} is in a newer format than this calib reads; upgrade it")
    return saved
