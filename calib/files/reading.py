"""Reading whole files, within limits that ordinary ones never reach."""

import json
import os
from pathlib import Path
from typing import Any, BinaryIO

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


class LimitError(ValueError):
    """Content is beyond a limit. The text says which, and the caller adds the file's name."""


def read_bytes(
    path: PathLike,
    noun: str,
    max_mib: int,
    error: type[CalibError] = CalibError,
    *,
    replaceable_by: str | None = None,
) -> bytes:
    """The content of a file or a pipe, which is noted as an input. `noun` names it in errors."""
    try:
        with Path(path).open("rb") as file:
            content = _at_most(file, max_mib * MIB)
    except (OSError, ValueError) as cause:  # The latter is for a name that no file can have.
        reason = getattr(cause, "strerror", None) or cause
        raise error(f"cannot read the {noun} {path}: {reason}") from cause
    except MemoryError:
        raise error(f"cannot read the {noun} {path}: it does not fit in memory") from None
    if content is None:
        raise error(f"{path} is too large for a {noun}: the limit is {max_mib:,} MiB")
    note_inputs([path], replaceable_by=replaceable_by)
    return content


def read_text(path: PathLike, noun: str, max_mib: int, error: type[CalibError] = CalibError) -> str:
    """Like `read_bytes`, decoded as text without a byte order mark. Line ends are kept."""
    import chardet

    content = read_bytes(path, noun, max_mib, error)
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    try:
        return content.decode(found["encoding"] or "binary")
    except (LookupError, UnicodeDecodeError) as cause:
        raise error(f"the {noun} {path} is not text; save it as UTF-8") from cause


def parse_json(content: bytes) -> Any:
    """Like `json.loads`, but NaN is a `ValueError`, and absurd nesting a `LimitError`."""
    try:
        value = json.loads(content, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep() from None
    except MemoryError:
        raise LimitError("it does not fit in memory") from None
    check_depth(value)
    return value


def check_depth(value: Any) -> None:
    """Raise a `LimitError` for lists and dicts that nest so deep that code might not follow."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [each for each in level if isinstance(each, list | dict)]
        if not containers:
            return
        level = [v for each in containers for v in (each.values() if type(each) is dict else each)]
    raise too_deep()


def too_deep() -> LimitError:
    return LimitError(f"it nests more than {MAX_DEPTH} levels deep")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number that JSON has")


def _at_most(file: BinaryIO, limit: int) -> bytes | None:
    stated = os.fstat(file.fileno()).st_size
    if stated > limit:
        return None
    chunks, size = [file.read(stated)], stated
    # A pipe or a device states no size, so it is counted as it comes.
    while size <= limit and (chunk := file.read(MIB)):
        chunks.append(chunk)
        size += len(chunk)
    return b"".join(chunks) if size <= limit else None
