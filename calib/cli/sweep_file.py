"""A sweep's TOML file, as arguments for `calib.sweep`. Data is read as `calib compare` reads it."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click

import calib
from calib.cli import options, values
from calib.cli.compare import evaluation_options
from calib.cli.data import Reader, reading_options
from calib.errors import OptionError, nearest
from calib.files.toml import read_toml

Table = dict[str, Any]

# What each key may hold, or hold a list of.
_AXES: dict[str, tuple[type, ...]] = {
    "calibrators": (str,),
    "samples": (int, str),
    "seeds": (int,),
    "refinements": (str, list),
    "schemes": (str,),
    "backends": (str, dict),
    "exclude": (str,),
}
_SCALARS: dict[str, tuple[type, ...]] = {
    "target": (str,),
    "metric": (str,),
    "use_labels": (bool,),
    "timed": (bool,),
    "threads": (int,),
    "batch_size": (int,),
    "timeout": (float, int),
}
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_SIZES = ("resize", "crop", "letterbox")


@click.command(add_help_option=False)
@click.option("--calibration-data", required=True, type=values.data)
@click.option("--calibration-limit", type=options.COUNT)
@click.option("--calibration-batch-size", type=options.COUNT)
@evaluation_options
@reading_options
@click.pass_obj
def _data_keys(found: Table, **given: Any) -> None:
    """The keys that say where a model's data is, with the checks of the options of those names."""
    found.update(given)


# A `seed` would be mistaken for `seeds`.
_DATA_KEYS = {
    option.opts[0][2:].replace("-", "_"): option
    for option in _data_keys.params
    if option.name != "seed"
}


def read_sweep(path: Path) -> Table:
    table = read_toml(path, "sweep file")
    try:
        return _arguments(table, path.parent)
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from error


def _arguments(table: Table, folder: Path) -> Table:
    table = _known(table, ["models", *_AXES, *_SCALARS, *_DATA_KEYS])
    arguments: Table = {}
    for key, value in table.items():
        if key in _AXES:
            items = value if isinstance(value, list) else [value]
            arguments[key] = [_item(key, _checked(key, item, _AXES[key])) for item in items]
        elif key in _SCALARS:
            arguments[key] = _item(key, _checked(key, value, _SCALARS[key]))

    entries = table.get("models")
    if not entries:
        raise OptionError('there are no models; add models = ["model.onnx"]')
    shared = {key: value for key, value in table.items() if key in _DATA_KEYS}
    arguments["models"] = {}
    for entry in entries if isinstance(entries, list) else [entries]:
        own = _model_keys(entry)
        path = _located(folder, own.pop("path"))
        name = own.pop("name", path.name)
        if name in arguments["models"]:
            raise OptionError(f"two models are called {name!r}; give one a name")
        given, model = _data_options(shared | own, folder), calib.load_model(path)
        arguments["models"][name] = (model, *_loaders(model, **given))
    return arguments


def _known(table: Table, keys: Iterable[str]) -> Table:
    """A key may be spelled as its option is, with hyphens."""
    spelled = {key.replace("-", "_"): value for key, value in table.items()}
    if len(spelled) < len(table):
        raise OptionError("a key is given twice, once with hyphens")
    for key in spelled.keys() - set(keys):
        if key in _AXES | _SCALARS:
            raise OptionError(f"{key} is for the whole sweep, so it goes above any [[models]]")
        raise OptionError(f"unknown key {key!r}; the nearest are {nearest(key, keys)}")
    return spelled


def _checked(key: str, value: Any, kinds: tuple[type, ...]) -> Any:
    if type(value) not in kinds:
        raise OptionError(f"{key} takes {_KINDS[kinds[0]]}, not {value!r}")
    return value


def _item(key: str, value: Any) -> Any:
    match key, value:
        case "samples", "all":
            return None
        case "refinements", str():
            return [part.strip() for part in value.split(",")]
        case "backends", dict():
            name = _checked("a backend's name", value.pop("name", None), (str,))
            return calib.backend(name, **value)
        case "metric", _:
            try:
                return values.function(value)
            except click.BadParameter as error:
                raise OptionError(f"metric: {error.message}") from error
    return value


def _model_keys(entry: Any) -> Table:
    own = entry if isinstance(entry, dict) else {"path": entry}
    own = _known(own, ["path", "name", *_DATA_KEYS])
    if "path" not in own:
        raise OptionError("a model has no path")
    for key in own.keys() & {"path", "name"}:
        _checked(f"a model's {key}", own[key], (str,))
    return own


def _data_options(keys: Table, folder: Path) -> Table:
    found: Table = {}
    try:
        with _data_keys.make_context("sweep", list(_words(keys)), obj=found) as context:
            _data_keys.invoke(context)
            for key in ("calibration_data", "data", "labels"):
                found[key] = _beside(folder, found[key], is_data=key != "labels")
            found["reader"].check_applies(found["calibration_data"], found["data"])
    except click.BadParameter as error:
        key = next(key for key, option in _DATA_KEYS.items() if option is error.param)
        raise OptionError(f"{key}: {error.message or 'it is missing'}") from error
    return found


def _words(keys: Table) -> Iterator[str]:
    for key, value in keys.items():
        option, items = _DATA_KEYS[key], value if isinstance(value, list) else [value]
        if getattr(option, "is_flag", False):
            yield from option.opts if _checked(key, value, (bool,)) else option.secondary_opts
        elif option.multiple:
            yield from (f"{option.opts[0]}={item}" for item in items)
        else:
            yield f"{option.opts[0]}={('x' if key in _SIZES else ',').join(map(str, items))}"


def _located(folder: Path, written: str) -> Path:
    """The file may have been written on Windows, or on macOS, which stores accents apart."""
    spellings = [written, written.replace("\\", "/")]
    spellings += [unicodedata.normalize(form, spellings[1]) for form in ("NFC", "NFD")]
    paths = [folder / os.path.expanduser(each) for each in spellings]  # noqa: PTH111 (never raises)
    return next(filter(os.path.exists, paths), paths[0])


def _beside(folder: Path, value: Any, is_data: bool) -> Any:
    """A path is relative to the file. Labels may also be a key, and data may be `random`."""
    if not isinstance(value, str):
        return value
    path = _located(folder, value)
    is_path = os.path.lexists(path) or (is_data and value.partition(":")[0] != "random")
    return str(path.absolute()) if is_path else value


def _loaders(
    model: calib.Model,
    reader: Reader,
    calibration_data: str,
    calibration_limit: int | None,
    calibration_batch_size: int | None,
    data: str,
    labels: str | int | None,
    limit: int | None,
) -> tuple[calib.DataLoader, calib.DataLoader]:
    size = calibration_batch_size
    pool = reader.open(calibration_data, model, limit=calibration_limit, batch_size=size)
    return pool, reader.open(data, model, limit=limit, labels=labels)
