"""Reading a TOML file that a person wrote."""

import re
import sys
from typing import Any

from calib.errors import CalibError
from calib.files.paths import PathLike
from calib.files.reading import MAX_DEPTH, LimitError, check_depth, read_text, too_deep

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_MIB = 1

# A key such as a.b.c nests too, and parsing one takes time and memory by the square of its parts.
_KEY_PART = r"""[\w-]+|"(\\.|[^"\\\n])*"|'[^'\n]*'"""
_DEEP_KEY = re.compile(rf"(\.[ \t]*({_KEY_PART})[ \t]*){{{MAX_DEPTH}}}")


def read_toml(path: PathLike, noun: str) -> dict[str, Any]:
    text = re.sub(r"\r\n?", "\n", read_text(path, noun, MAX_MIB))
    try:
        if _DEEP_KEY.search(text):
            raise too_deep()
        table = tomllib.loads(text)
        check_depth(table)
    except (LimitError, RecursionError) as error:
        raise CalibError(f"{path} is not a {noun}: {too_deep()}") from error
    except ValueError as error:
        raise CalibError(f"{path} is not valid TOML: {error}.{_about_line(text, error)}") from error
    return table


def _about_line(text: str, error: ValueError) -> str:
    """The line at fault, quoted so that characters such as a no-break space show."""
    if not (place := re.search(r"at line (\d+)", str(error))):
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    hint = " Put a path with backslashes in single quotes." if "\\" in line else ""
    return f" The line is {line[:100]!r}.{hint}"
