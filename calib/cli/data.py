"""The options that say how to read data, and the loader that they describe."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import calib
from calib.cli import options, values
from calib.errors import OptionError

if TYPE_CHECKING:
    from calib.data import DataLoader, Preprocess
    from calib.graph import Model

KINDS = "A .npy or .npz file, a folder of images, or random[:SEED]."

_RANDOM = re.compile(r"random(?::(?P<seed>\d+))?")
_IMAGE_OPTIONS = ("resize", "crop", "mean", "std", "layout")

_reading_options = options.together(
    click.option(
        "--input",
        "inputs",
        multiple=True,
        type=values.field,
        metavar="KEY",
        help="The array of a .npz file that feeds the model; repeat for each input.  "
        "[default: by input name]",
    ),
    click.option(
        "--resize",
        type=values.image_size,
        metavar="SIZE",
        help="Images: the shorter side, HEIGHTxWIDTH or none.  [default: 256]",
    ),
    click.option(
        "--crop",
        type=values.image_size,
        metavar="SIZE",
        help="Images: the central square, HEIGHTxWIDTH or none.  [default: 224]",
    ),
    click.option(
        "--mean",
        type=values.numbers,
        metavar="R,G,B",
        help="Images: subtracted from pixels in 0..1. One value reads greyscale.  "
        "[default: ImageNet's]",
    ),
    click.option(
        "--std",
        type=values.numbers,
        metavar="R,G,B",
        help="Images: what the result is divided by.  [default: ImageNet's]",
    ),
    click.option(
        "--layout",
        type=click.Choice(["NCHW", "NHWC"]),
        help="Images: where the channels go.  [default: NCHW]",
    ),
)


@dataclass(frozen=True)
class Reader:
    """How every `--data` of one command is read."""

    inputs: tuple[str | int, ...]
    image_options: dict[str, Any]

    def check_applies(self, *sources: str | None) -> None:
        """Refuse image options that would be ignored. A missing path has an error of its own."""
        if self.image_options and all(
            Path(source).is_file() or _random(source) for source in filter(None, sources)
        ):
            raise OptionError(
                f"{options.flags(self.image_options)}: only for a folder of images. "
                "Arrays are fed to the model as they are."
            )

    def open(
        self,
        source: str,
        model: Model,
        *,
        limit: int | None,
        batch_size: int | None = None,
        labels: str | int | None = None,
    ) -> DataLoader:
        """A loader of at most `limit` samples."""
        batching = options.given(batch_size=batch_size)
        data: Any = source
        if random := _random(source):
            count = options.given(samples=limit)
            seed = int(random["seed"] or 0)
            data = calib.random_loader(model.inputs, seed=seed, **count, **batching)
        elif Path(source).is_dir():
            label_list = None
            if labels is not None and not str(labels).lower().endswith(".npy"):
                label_list, labels = str(labels), None
            preprocess = self._preprocess()
            data = calib.image_folder(source, labels=label_list, preprocess=preprocess, **batching)
        return calib.as_loader(
            data, labels=labels, inputs=self.inputs or None, limit=limit, **batching
        )

    def _preprocess(self) -> Preprocess:
        steps: dict[str, Any] = {
            name: None if value == () else value for name, value in self.image_options.items()
        }
        return calib.Preprocess(**steps)


def _random(source: str) -> re.Match[str] | None:
    """A file or folder that happens to be called `random` is still read."""
    return None if Path(source).exists() else _RANDOM.fullmatch(source)


def reading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options for reading data, gathered into its argument `reader`."""

    @_reading_options
    @functools.wraps(command)
    def with_reader(inputs: tuple[str | int, ...], **others: Any) -> None:
        image = {name: value for name in _IMAGE_OPTIONS if (value := others.pop(name)) is not None}
        command(reader=Reader(inputs, image), **others)

    return with_reader
