"""A command's model, which may be Hugging Face's, and the data that goes with it."""

from itertools import islice
from pathlib import Path
from typing import Any

import click

import calib
from calib.cli import options
from calib.cli.data import Reader
from calib.errors import OptionError

graph = click.option(
    "--graph",
    metavar="NAME",
    help="Of a model with several graphs: encoder_model or decoder_model.",
)


def is_pretrained(path: Path) -> bool:
    return calib.huggingface.sources.is_named(str(path))


def open_model(path: Path) -> Any:
    return calib.huggingface.load(str(path)) if is_pretrained(path) else calib.load_model(path)


def open_calibration(path: Path, graph: str | None = None) -> Any:
    calibration = calib.Calibration.load(path)
    if graph is None:
        return calibration
    graphs = getattr(calibration, "graphs", {calibration.graph or "model": calibration})
    if graph not in graphs:
        raise OptionError(f"--graph: {path} has {' and '.join(graphs)}, and no {graph!r}")
    return graphs[graph]


def check_data(model_path: Path, reader: Reader, *sources: str | None) -> None:
    """Refuse, before the model is loaded, what would be ignored or cannot be read."""
    if not is_pretrained(model_path):
        reader.check_applies(*sources)
    elif reader.image_options:
        raise OptionError(f"{options.flags(reader.image_options)}: not for texts or clips")
    elif missing := [each for each in sources if each and not Path(each).exists()]:
        raise OptionError(f"there is no file or folder {missing[0]}")


def open_data(reader: Reader, source: str, model: Any, *, limit: int | None, **given: Any) -> Any:
    """A loader, or the texts or clips of a Hugging Face model."""
    if not isinstance(model, calib.huggingface.Pretrained):
        return reader.open(source, model, limit=limit, **given)
    if Path(source).suffix in (".npy", ".npz"):
        return reader.open(source, next(iter(model.graphs.values())), limit=limit, **given)
    is_evaluated, labels = "labels" in given, given.pop("labels", None)
    if idle := options.given(**given, inputs=reader.inputs):
        raise OptionError(f"{options.flags(idle)}: not for texts or clips")
    parts, card = calib.huggingface, model.card
    if not is_evaluated:
        return parts.feeds.drawn(card, source, limit)
    labelled = parts.truth.with_truth(card, source, labels)
    samples = list(islice(parts.samples.items_of(card, labelled), limit))
    for _ in parts.samples.read_samples(card, samples, None):
        pass  # A bad sample should not cost a calibration. Decoded clips are too large to keep.
    return samples
