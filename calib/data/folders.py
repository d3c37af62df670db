"""The loader for images on disk."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from calib.data.adapt import open_stream
from calib.data.preprocess import Preprocess
from calib.data.sources.base import DEFAULT_BATCH_SIZE
from calib.data.sources.images.decoder import Route
from calib.data.sources.images.pipeline import Pipeline
from calib.data.sources.paths import open_images
from calib.data.sources.sampling import limited
from calib.data.sources.survey import UnreadableError, survey
from calib.data.stream import BatchedStreamLoader, Stream
from calib.errors import OptionError, check_count

_ROUTES = ("auto", "gpu", "cpu", "fallback")


class ImageLoader(BatchedStreamLoader):
    """A loader that says how it gets its images."""

    def __init__(self, stream: Stream, origin: Pipeline | Route) -> None:
        if stream.batch_size is None:
            stream = replace(stream, regroup_to=DEFAULT_BATCH_SIZE)
        super().__init__(stream, stream.batch_size or DEFAULT_BATCH_SIZE)
        self._origin = origin

    @classmethod
    def of(cls, pipeline: Pipeline, limit: int | None) -> "ImageLoader":
        return cls(Stream(limited(pipeline.source(), limit), limit=limit), pipeline)

    @property
    def route(self) -> Route:
        """Where the images are decoded, and why."""
        return self._origin if isinstance(self._origin, Route) else self._origin.decoder.route

    @property
    def skipped(self) -> dict[str, str]:
        """The corrupt images that were left out so far, each with its fault."""
        return {} if isinstance(self._origin, Route) else dict(self._origin.skipped)


def image_folder(
    path: str | os.PathLike[str],
    *,
    labels: str | os.PathLike[str] | None = None,
    label_offset: int | None = None,
    batch_size: int | None = None,
    preprocess: Preprocess | str | None = None,
    limit: int | None = None,
    seed: int = 0,
    training: bool = False,
    skip_corrupt: bool = False,
    route: Literal["auto", "gpu", "cpu", "fallback"] = "auto",
    workers: int | None = None,
    fallback: Callable[..., Any] | None = None,
    fallback_kwargs: Mapping[str, Any] | None = None,
) -> ImageLoader:
    """The images in a folder, in TFRecords or in an idx file.

    Args:
        path: A folder, a file, or a pattern of shards such as `records/validation-*`.
        labels: A label list, a class list, a `.npy` file, a COCO file, or a folder of YOLO files
            or of masks. By default, the data's own labels.
        label_offset: Added to every label: by default -1 for ImageNet's TFRecords, and else 0.
        batch_size: 8 by default.
        preprocess: The steps, or the name of a preset. By default ImageNet's; idx images are
            only scaled to 0..1.
        limit: How many images to sample, spread over the classes.
        seed: Decides the sample, and the order and the crops in training mode.
        training: Whether to shuffle and crop at random, anew on each pass.
        skip_corrupt: Whether to leave out unreadable images, with a warning, instead of failing.
        route: Where to decode; `auto` takes the first of the others that works.
        workers: The threads that decode; by default one for each CPU, up to 16.
        fallback: Makes a loader, if calib cannot read the images itself.
        fallback_kwargs: The arguments of `fallback`, which gets no others.
    """
    for name, count in (("batch_size", batch_size), ("limit", limit), ("workers", workers)):
        check_count(name, count, optional=True)
    check_count("seed", seed, least=0)
    _check_route(route, fallback, fallback_kwargs)
    steps = _steps(preprocess)
    obstacle: str | None = "that was asked for"
    if route != "fallback":
        may_fall_back = fallback is not None and route == "auto"
        try:
            found = survey(Path(path))
        except UnreadableError as error:
            if not may_fall_back:
                raise
            obstacle = str(error)
        else:
            images = open_images(found, None if labels is None else Path(labels), label_offset)
            pipeline = Pipeline(
                images,
                steps or images.preprocess,
                batch_size or DEFAULT_BATCH_SIZE,
                training=training,
                seed=seed,
                skip_corrupt=skip_corrupt,
                route=route,
                workers=workers,
            )
            obstacle = pipeline.decoder.why_unreadable() if may_fall_back else None
            if obstacle is None:
                return ImageLoader.of(pipeline, limit)
    assert fallback is not None
    stream = open_stream(fallback(**fallback_kwargs or {}), batch_size=batch_size, limit=limit)
    return ImageLoader(stream, Route("fallback", str(obstacle).rstrip(".")))


def _steps(preprocess: Any) -> Preprocess | None:
    if isinstance(preprocess, str):
        return Preprocess.preset(preprocess)
    if preprocess is None or isinstance(preprocess, Preprocess):
        return preprocess
    raise OptionError(
        f"`preprocess` must be a Preprocess or the name of a preset, not {preprocess!r}. "
        "For other transforms, pass a torch dataset in place of the folder."
    )


def _check_route(route: str, fallback: Any, fallback_kwargs: Any) -> None:
    if route not in _ROUTES:
        raise OptionError(f"`route` must be one of {', '.join(_ROUTES)}, not {route!r}.")
    if fallback is None and (route == "fallback" or fallback_kwargs):
        raise OptionError("There is no `fallback` to call.")
    if fallback is not None and not callable(fallback):
        raise OptionError("`fallback` must be a class or a function that makes a loader.")
