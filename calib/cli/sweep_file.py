"""A sweep's TOML file, as arguments for `calib.sweep`. Data is read as `calib compare` reads it."""

import os
import unicodedata
from pathlib import Path
from typing import Any

import calib
from calib.cli.data import IMAGE_OPTIONS, Reader
from calib.cli.sweep_keys import DATA_KEYS, MODEL_KEYS, SWEEP_KEYS, Table, listed, read_keys
from calib.errors import OptionError
from calib.files.toml import read_toml


def read_sweep(path: Path) -> Table:
    table = read_toml(path, "sweep file")
    try:
        return _arguments(table, path.parent)
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from error


def _arguments(table: Table, folder: Path) -> Table:
    keys = read_keys(table, SWEEP_KEYS | DATA_KEYS, others=["models"])
    if not keys.get("models"):
        raise OptionError('there are no models; add models = ["model.onnx"]')
    models = {}
    for entry in listed(keys["models"]):
        own = read_keys(entry if isinstance(entry, dict) else {"path": entry}, MODEL_KEYS)
        if "path" not in own:
            raise OptionError("a model has no path")
        path = _located(folder, own["path"])
        name = own.get("name", path.name)
        if name in models:
            raise OptionError(f"two models are called {name!r}; give one a name")
        models[name] = _with_data(path, keys | own, folder)
    return {key: keys[key] for key in SWEEP_KEYS if key in keys} | {"models": models}


def _with_data(
    path: Path, keys: Table, folder: Path
) -> tuple[calib.Model, calib.DataLoader, calib.DataLoader]:
    """The model, the pool that calibrates it, and the data that it is evaluated on."""
    pool, data = (_source(folder, keys, key) for key in ("calibration_data", "data"))
    image_options = {key: keys[key] for key in IMAGE_OPTIONS if keys.get(key) is not None}
    reader = Reader(tuple(keys.get("input", ())), image_options)
    reader.check_applies(pool, data, spell=", ".join)
    model, labels = calib.load_model(path), _labels(folder, keys.get("labels"))
    limit, size = keys.get("calibration_limit"), keys.get("calibration_batch_size")
    return (
        model,
        reader.open(pool, model, limit=limit, batch_size=size),
        reader.open(data, model, limit=keys.get("limit"), labels=labels),
    )


def _source(folder: Path, keys: Table, key: str) -> str:
    """A path, which is relative to the file, or `random`."""
    if key not in keys:
        raise OptionError(f"{key}: it is missing")
    path = _located(folder, keys[key])
    is_random = keys[key].partition(":")[0] == "random" and not os.path.lexists(path)
    return keys[key] if is_random else str(path.absolute())


def _labels(folder: Path, labels: Any) -> str | int | None:
    """A path, if there is such a file, and otherwise a key or a position in the data."""
    if isinstance(labels, str) and os.path.lexists(path := _located(folder, labels)):
        return str(path.absolute())
    return labels


def _located(folder: Path, written: str) -> Path:
    """The file may have been written on Windows, or on macOS, which stores accents apart."""
    spellings = [written, written.replace("\\", "/")]
    spellings += [unicodedata.normalize(form, spellings[1]) for form in ("NFC", "NFD")]
    paths = [folder / os.path.expanduser(each) for each in spellings]  # noqa: PTH111 (never raises)
    return next(filter(os.path.exists, paths), paths[0])
