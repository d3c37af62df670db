"""Reading whole files, within limits that ordinary ones never reach."""

import json
import os
from pathlib import Path
from typing import Any

from calib.errors import CalibError
from calib.files.inputs import note_inputs
from calib.files.paths import PathLike

MIB = 2**20
MAX_DEPTH = 32

# What editors and spreadsheets save. Among all encodings, a short file would be guessed wrongly.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1251", "cp932", "gb18030", "cp949"),
)


def read_bytes(
    path: PathLike,
    noun: str,
    max_mib: int,
    error: type[CalibError] = CalibError,
    *,
    replaceable_by: str | None = None,
) -> bytes:
    """The content of a file or a pipe, which is noted as an input. `noun` names it in errors."""
    content = bytearray()
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            # A pipe or a device states no size, so it is counted as it comes.
            while size <= max_mib * MIB and (chunk := file.read(MIB)):
                content += chunk
                size = max(size, len(content))
    except OSError as cause:
        raise error(f"cannot read the {noun} {path}: {cause.strerror or cause}") from cause
    if size > max_mib * MIB:
        raise error(f"{path} is too large for a {noun}: the limit is {max_mib:,} MiB")
    note_inputs([path], replaceable_by=replaceable_by)
    return bytes(content)


def read_text(path: PathLike, noun: str, max_mib: int, error: type[CalibError] = CalibError) -> str:
    """Likewise as text, without a byte order mark. Line ends stay as they are."""
    import chardet

    content = read_bytes(path, noun, max_mib, error)
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    try:
        return content.decode(found["encoding"] or "binary")
    except (LookupError, UnicodeDecodeError) as cause:
        raise error(f"the {noun} {path} is not text; save it as UTF-8") from cause


def parse_json(content: bytes) -> Any:
    """Like `json.loads`, but absurd nesting is a `ValueError` too."""
    try:
        value = json.loads(content)
    except RecursionError:
        raise too_deep() from None
    check_depth(value)
    return value


def check_depth(value: Any) -> None:
    """Raise a `ValueError` for lists and dicts that nest so deep that code might not follow."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [each for each in level if isinstance(each, list | dict)]
        if not containers:
            return
        level = [v for each in containers for v in (each.values() if type(each) is dict else each)]
    raise too_deep()


def too_deep() -> ValueError:
    return ValueError(f"it nests more than {MAX_DEPTH} levels deep")
