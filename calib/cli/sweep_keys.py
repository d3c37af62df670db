"""The keys of a sweep file: what each may hold, and the value that the API takes for it."""

from collections.abc import Iterable
from typing import Any

import click

import calib
from calib.cli import values
from calib.cli.data import CHOICES
from calib.errors import OptionError, check_count, nearest

Table = dict[str, Any]
Kinds = dict[str, tuple[type, ...]]

# Each of these holds one value or a list of them, of which the sweep tries every one.
_AXES: Kinds = {
    **dict.fromkeys(["calibrators", "schemes", "exclude"], (str,)),
    "samples": (int, str),
    "seeds": (int,),
    "refinements": (str, list),
    **dict.fromkeys(["formats", "backends"], (str, dict)),
}
SWEEP_KEYS: Kinds = {
    **_AXES,
    **dict.fromkeys(["target", "metric"], (str,)),
    "task": (str, dict),
    **dict.fromkeys(["use_labels", "timed"], (bool,)),
    **dict.fromkeys(["threads", "batch_size"], (int,)),
    **dict.fromkeys(["min_sqnr_db", "timeout"], (float, int)),
}
_COUNTS = ("calibration_limit", "calibration_batch_size", "limit", "workers")
_SIZES = ("resize", "crop", "letterbox")
# Where a model's data is and how to read it, named as the options of `calib compare` are.
DATA_KEYS: Kinds = {
    **dict.fromkeys(["calibration_data", "data", "preset", *CHOICES], (str,)),
    **dict.fromkeys(["labels", "input"], (str, int)),
    **dict.fromkeys([*_COUNTS, "fill", "label_offset"], (int,)),
    **dict.fromkeys(_SIZES, (int, str, list)),
    **dict.fromkeys(["mean", "std"], (float, int, str)),
    **dict.fromkeys(["upright", "skip_corrupt"], (bool,)),
}
MODEL_KEYS: Kinds = {"path": (str,), "name": (str,), **DATA_KEYS}
_LISTS = (*_AXES, "input", "mean", "std")
_KIND_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


def read_keys(table: Table, kinds: Kinds, others: Iterable[str] = ()) -> Table:
    """The checked values by key, which may be spelled with hyphens. `others` stay as they are."""
    spelled = {key.replace("-", "_"): value for key, value in table.items()}
    if len(spelled) < len(table):
        raise OptionError("a key is given twice, once with hyphens")
    known = [*kinds, *others]
    for key in spelled.keys() - known:
        if key in SWEEP_KEYS:
            raise OptionError(f"{key} is for the whole sweep, so it goes above any [[models]]")
        raise OptionError(f"unknown key {key!r}; the nearest are {nearest(key, known)}")
    return {k: _read(k, value, kinds[k]) if k in kinds else value for k, value in spelled.items()}


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _read(key: str, value: Any, kinds: tuple[type, ...]) -> Any:
    try:
        if key not in _LISTS:
            return _for_api(key, _checked(key, value, kinds))
        items = [_for_api(key, _checked(key, item, kinds)) for item in listed(value)]
    except click.BadParameter as error:
        raise OptionError(f"{key}: {error.message}") from error
    return sum(items, ()) if key in ("mean", "std") else items


def _checked(key: str, value: Any, kinds: tuple[type, ...]) -> Any:
    if type(value) not in kinds:
        raise OptionError(f"{key} takes {_KIND_NAMES[kinds[0]]}, not {value!r}")
    return value


def _for_api(key: str, value: Any) -> Any:
    """Text is read as the option of that name reads it."""
    match key, value:
        case ("samples", "all") | ("skip_corrupt", False):
            return None
        case "refinements", str():
            return [part.strip() for part in value.split(",")]
        case "formats", str():
            return values.joined_formats(value)
        case "backends", dict():
            name = _checked("a backend's name", value.pop("name", None), (str,))
            return calib.backend(name, **value)
        case "task", str():
            return calib.task(value)
        case "task", dict():
            name = _checked("a task's name", value.pop("name", None), (str,))
            return calib.task(name, **{x: values.task_option(x, y) for x, y in value.items()})
        case "metric", _:
            return values.function(value)
        case "calibration_data" | "data", _:
            return values.data(value)
        case "labels" | "input", str():
            return values.field(value)
        case "mean" | "std", _:
            return values.numbers(value) if isinstance(value, str) else (float(value),)
        case _, str() if key in _SIZES:
            return values.image_size(value)
        case _, [side] if key in _SIZES:
            return side
        case _, [height, width] if key in _SIZES:
            return height, width
        case _ if key in CHOICES:
            return CHOICES[key](value)
        case _ if key in _COUNTS:
            check_count(key, value)
    return value
