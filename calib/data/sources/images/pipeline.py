"""Batches of images, decoded in parallel and ahead of their use."""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from calib.cpus import usable_cpus
from calib.data.prefetch import prefetched
from calib.data.preprocess import Preprocess
from calib.data.sources.base import Annotated, Source
from calib.data.sources.images.collection import Images
from calib.data.sources.images.decoder import Decoder, Seed
from calib.data.sources.samples import stack
from calib.data.sources.sampling import SampledSource, indexed_source, spread
from calib.data.targets import label_array
from calib.errors import CalibWarning, DataError

_IMAGES_PER_TASK = {"cpu": 4, "gpu": 32}
_MOST_WORKERS = {"cpu": 16, "gpu": 2}


class Pipeline:
    """Passes over a set of images.

    Attributes:
        skipped: For each corrupt image that was left out so far, its name and its fault.
    """

    def __init__(
        self,
        images: Images,
        preprocess: Preprocess,
        batch_size: int,
        *,
        training: bool = False,
        seed: int = 0,
        skip_corrupt: bool = False,
        route: str = "auto",
        workers: int | None = None,
    ) -> None:
        self.decoder = Decoder(images, preprocess, route)
        self._preprocess = preprocess
        self.skipped: dict[str, str] = {}
        self._images, self._batch_size, self._workers = images, batch_size, workers
        self._training, self._seed, self._skip_corrupt = training, seed, skip_corrupt
        self._passes = itertools.count()

    def source(self) -> Source:
        count, labels = self._images.count, self._images.labels
        if self._training or self._skip_corrupt:
            return replace(self._irregular_source(np.arange(count)), preprocess=self._preprocess)
        read = partial(self._batches, labels=None)
        source = indexed_source(read, count, labels, self._batch_size, seed=self._seed)
        return replace(source, files=self._images.files, preprocess=self._preprocess)

    def _irregular_source(self, rows: np.ndarray) -> Source:
        """Where images move or drop out, their labels have to travel in the batches."""
        labels = self._images.labels

        def sample(count: int, _: object) -> Source:
            kept = spread(len(rows), None if labels is None else labels[rows], count, self._seed)
            return self._irregular_source(rows[kept])

        return SampledSource(
            partial(self._batches, rows, labels),
            self._batch_size,
            num_samples=None if self._skip_corrupt else len(rows),
            shuffled=True,
            sample=sample,
            why_empty="Every image is corrupt.",
        )

    def _batches(self, rows: np.ndarray, labels: np.ndarray | None) -> Iterator[Any]:
        seed = (self._seed, next(self._passes)) if self._training else None
        if seed is not None:
            rows = np.random.default_rng(seed).permutation(rows)
        samples = self._samples(rows.tolist(), seed)
        while group := list(itertools.islice(samples, self._batch_size)):
            kept, arrays = zip(*group, strict=True)
            names = [self._images.name(row) for row in kept]
            batch = stack(arrays, names, "Crop or letterbox them, or use batch_size=1.")
            if self._images.annotate:
                yield Annotated(batch, label_array([self._label(row, seed) for row in kept]))
            else:
                yield batch if labels is None else (batch, labels[list(kept)])

    def _label(self, row: int, seed: Seed) -> Any:
        assert self._images.annotate
        try:
            return self._images.annotate(row, self.decoder.framing(row, seed))
        except DataError as error:
            raise DataError(f"For the image {self._images.name(row)}, {error}") from None

    def _samples(self, rows: list[int], seed: Seed) -> Iterator[tuple[int, np.ndarray]]:
        # Threads are enough: Pillow and NumPy release the GIL while they work.
        route = self.decoder.route.name
        size = _IMAGES_PER_TASK[route]
        workers = self._workers or min(usable_cpus(), _MOST_WORKERS[route])
        results = prefetched(
            partial(self.decoder.decode, seed=seed),
            (rows[start : start + size] for start in range(0, len(rows), size)),
            workers=workers,
            ahead=2 * workers + self._batch_size // size,
        )
        with closing(results):
            for row, result in zip(rows, itertools.chain.from_iterable(results), strict=True):
                if isinstance(result, DataError):
                    self._skip(row, result)
                else:
                    yield row, result

    def _skip(self, row: int, fault: DataError) -> None:
        if not self._skip_corrupt:
            raise DataError(f"{fault} To leave such images out, use skip_corrupt (--skip-corrupt).")
        if (name := self._images.name(row)) not in self.skipped:
            self.skipped[name] = str(fault)
            warnings.warn(
                f"{fault} Skipped {len(self.skipped)} so far.", CalibWarning, stacklevel=2
            )
