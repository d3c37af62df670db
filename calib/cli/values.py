"""Read the option values that click has no type for."""

import json
import pkgutil
import re
from collections.abc import Callable, Iterable

import click

Sizes = tuple[int, ...]


def sizes(text: str) -> Sizes:
    """`1x3x224x224`."""
    if not re.fullmatch(r"\d+(x\d+)*", text):
        raise click.BadParameter(f"expected whole numbers joined by x, as in 3x224, not {text!r}")
    return tuple(map(int, text.split("x")))


def image_size(text: str) -> int | Sizes:
    """`224`, `480x640`, or `none`, which gives the empty tuple."""
    found = () if text.lower() == "none" else sizes(text)
    if len(found) > 2:
        raise click.BadParameter(f"expected a side, HEIGHTxWIDTH or none, not {text!r}")
    return found[0] if len(found) == 1 else found


def numbers(text: str) -> tuple[float, ...]:
    """`0.485,0.456,0.406`."""
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise click.BadParameter(f"expected numbers joined by commas, not {text!r}") from None


def data(text: str) -> str:
    """Anything but the nothing that an unset shell variable gives, which would read as `.`."""
    if not text:
        raise click.BadParameter("it is empty")
    return text


def field(text: str) -> str | int:
    """A position if it is a number, and otherwise a key."""
    return int(text) if text.isdecimal() else text


def named_shape(text: str) -> tuple[str, Sizes | tuple[Sizes, ...]]:
    """`NAME=1x3x8` or `NAME=1x3x8,4x3x8,16x3x8`. The name may itself hold `=`."""
    name, _, spelled = text.rpartition("=")
    shapes = spelled.split(",")
    if not name or len(shapes) not in (1, 3):
        raise click.BadParameter(f"expected NAME=SHAPE or NAME=MIN,OPT,MAX, not {text!r}")
    return name, sizes(spelled) if len(shapes) == 1 else tuple(map(sizes, shapes))


def function(text: str) -> Callable[..., float]:
    """`package.module:function`, imported."""
    try:
        found = pkgutil.resolve_name(text)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise click.BadParameter(
            f"cannot import {text!r}: {error}. Its folder must be on PYTHONPATH."
        ) from error
    if not callable(found):
        raise click.BadParameter(f"expected MODULE:FUNCTION, but {text!r} is not a function")
    return found


def task_option(name: str, value: object) -> object:
    """A decoder is imported. Other values stay as they are."""
    return function(value) if name.startswith("decode") and isinstance(value, str) else value


def named_task_option(text: str) -> tuple[str, object]:
    """`NAME=VALUE`, where the value is JSON, such as a number, or else plain text."""
    name, equals, spelled = text.partition("=")
    if not name or not equals:
        raise click.BadParameter(f"expected NAME=VALUE, not {text!r}")
    name = name.replace("-", "_")
    try:
        return name, json.loads(spelled)
    except ValueError:
        return name, task_option(name, spelled)


def layer_formats(texts: Iterable[str]) -> dict[str, str]:
    """Each `[LAYERS=]FORMAT`, in the order in which they apply."""
    formats: dict[str, str] = {}
    for text in texts:
        pattern, _, name = text.rpartition("=")
        formats.pop(pattern or "*", None)  # A pattern that is given again must come last.
        formats[pattern or "*"] = name
    return formats


def joined_formats(text: str) -> str | dict[str, str]:
    """One value of a sweep's axis: a format's name, or `LAYERS=FORMAT` joined by commas."""
    return layer_formats(part.strip() for part in text.split(",")) if "=" in text else text
