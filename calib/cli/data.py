"""The options that say how to read data, and the loader that they describe."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import calib
from calib import progress
from calib.cli import options, values
from calib.errors import OptionError

if TYPE_CHECKING:
    from calib.data import DataLoader, Preprocess
    from calib.data.sources.survey import Found
    from calib.graph import Model

KINDS = (
    "A .npy or .npz file, a folder of images or NumPy files, TFRecords, an idx file, "
    "Paddle's val.bin, or random[:SEED]. For a Hugging Face model, a file with a text on each "
    "line, or a folder of audio clips."
)

_RANDOM = re.compile(r"random(?::(?P<seed>\d+))?")
_STEPS = (
    *("resize", "crop", "letterbox", "fill", "interpolation", "upright"),
    *("mean", "std", "channels", "layout", "dtype"),
)
_DECODING = ("skip_corrupt", "route", "workers")
IMAGE_OPTIONS = ("preset", "label_offset", *_STEPS, *_DECODING)
CHOICES = {
    "interpolation": click.Choice(["nearest", "bilinear", "bicubic", "lanczos"]),
    "layout": click.Choice(["NCHW", "NHWC"]),
    "channels": click.Choice(["RGB", "BGR"]),
    "dtype": click.Choice(["float32", "float16", "uint8", "int8"]),
    "route": click.Choice(["auto", "gpu", "cpu"]),
}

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
        "--seed",
        type=click.IntRange(min=0),
        default=0,
        metavar="N",
        help="Decides which files a limit samples.  [default: 0]",
    ),
    click.option(
        "--preset",
        metavar="NAME",
        help="Images: imagenet, imagenet-v2, inception, inception-timm, inception-torchvision, "
        "clip, caffe, yolo or mnist. The options below change it.  [default: imagenet]",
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
        "--letterbox",
        type=values.image_size,
        metavar="SIZE",
        help="Images: fit into this square or HEIGHTxWIDTH, in place of resizing and cropping.",
    ),
    click.option(
        "--fill",
        type=click.IntRange(0, 255),
        help="Images: the grey level around a letterbox.  [default: 114]",
    ),
    click.option(
        "--interpolation",
        type=CHOICES["interpolation"],
        help="Images: how to resize.  [default: bilinear]",
    ),
    click.option(
        "--upright/--no-upright",
        default=None,
        help="Images: turn them as their EXIF orientation says.  [default: upright]",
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
        type=CHOICES["layout"],
        help="Images: where the channels go.  [default: NCHW]",
    ),
    click.option(
        "--channels",
        type=CHOICES["channels"],
        help="Images: the order of the colours.  [default: RGB]",
    ),
    click.option(
        "--dtype",
        type=CHOICES["dtype"],
        help="Images: the type of the samples. Integers are not normalised.  [default: float32]",
    ),
    click.option(
        "--label-offset",
        type=int,
        metavar="N",
        help="Images: added to every label.  [default: -1 for ImageNet's TFRecords, else 0]",
    ),
    click.option(
        "--skip-corrupt",
        is_flag=True,
        default=None,
        help="Images: leave out and count those that cannot be read.",
    ),
    click.option(
        "--route",
        type=CHOICES["route"],
        help="Images: where to decode them.  [default: auto]",
    ),
    click.option(
        "--workers",
        type=options.COUNT,
        help="Images: the threads that decode them.  [default: one for each CPU]",
    ),
)


@dataclass(frozen=True)
class Reader:
    """How every `--data` of one command is read."""

    inputs: tuple[str | int, ...]
    image_options: dict[str, Any]
    seed: int = 0
    _surveys: dict[str, Found] = field(default_factory=dict)

    def check_applies(
        self, *sources: str | None, spell: Callable[[dict[str, Any]], str] = options.flags
    ) -> None:
        """Refuse image options that would be ignored. `spell` names them as the user did."""
        if self.image_options and all(
            _random(source) or not self._survey(source).kind.holds_images
            for source in filter(None, sources)
        ):
            raise OptionError(
                f"{spell(self.image_options)}: only for a folder of images, TFRecords "
                "or an idx file. Arrays are fed to the model as they are."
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
        if random := _random(source):
            count = options.given(samples=limit)
            seed = int(random["seed"] or self.seed)
            data: Any = calib.random_loader(model.inputs, seed=seed, **count, **batching)
        elif (found := self._survey(source)).is_one_numpy_file:
            data = source
        else:
            from calib.data.adapt import is_label_file

            is_key = isinstance(labels, int) or not (
                found.kind.holds_images or is_label_file(labels, source)
            )
            label_file = None if labels is None or is_key else Path(str(labels))
            data = self._open_files(found, label_file, batch_size)
            labels = labels if is_key else None
        return calib.as_loader(
            data, labels=labels, inputs=self.inputs or None, limit=limit, **batching
        )

    def _survey(self, source: str) -> Found:
        from calib.data.sources.survey import survey

        if source not in self._surveys:
            self._surveys[source] = survey(Path(source))
        return self._surveys[source]

    def _open_files(self, found: Found, labels: Path | None, batch_size: int | None) -> DataLoader:
        from calib.data.folders import ImageLoader
        from calib.data.sources.base import DEFAULT_BATCH_SIZE, Request
        from calib.data.sources.images.pipeline import Pipeline
        from calib.data.sources.paths import open_found, open_images
        from calib.data.stream import BatchedStreamLoader, Stream

        size = batch_size or DEFAULT_BATCH_SIZE
        if not found.kind.holds_images:
            source = open_found(found, Request(size, label_list=labels), self.seed)
            return BatchedStreamLoader(Stream(source), size)
        images = open_images(found, labels, self.image_options.get("label_offset"))
        steps = self._preprocess(images.preprocess)
        pipeline = Pipeline(images, steps, size, seed=self.seed, **self._given(_DECODING))
        with progress.task(str(pipeline.decoder.route)):
            return ImageLoader.of(pipeline, limit=None)

    def _preprocess(self, default: Preprocess) -> Preprocess:
        preset = self.image_options.get("preset")
        base = default if preset is None else calib.Preprocess.preset(preset)
        return base.changed(**self._given(_STEPS))

    def _given(self, names: tuple[str, ...]) -> dict[str, Any]:
        """The size `none` is the empty tuple here, and None in the API."""
        given = {name: value for name, value in self.image_options.items() if name in names}
        return {name: None if value == () else value for name, value in given.items()}


def _random(source: str) -> re.Match[str] | None:
    """A file or folder that happens to be called `random` is still read."""
    return None if Path(source).exists() else _RANDOM.fullmatch(source)


def reading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options for reading data, gathered into its argument `reader`."""

    @_reading_options
    @functools.wraps(command)
    def with_reader(inputs: tuple[str | int, ...], seed: int, **others: Any) -> None:
        image = {name: value for name in IMAGE_OPTIONS if (value := others.pop(name)) is not None}
        command(reader=Reader(inputs, image, seed), **others)

    return with_reader
