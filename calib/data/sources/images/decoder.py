"""Turn stored images into samples, on the fastest route that works."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from threading import Lock

import numpy as np

from calib.data.annotations import Framing
from calib.data.preprocess import Preprocess
from calib.data.sources.images import gpu
from calib.data.sources.images.collection import DECODING_FAULTS, Images, open_image
from calib.errors import CalibWarning, DataError, OptionError

Seed = tuple[int, ...] | None  # Of the random crops; without one, crops are central.

_SNIFFED = 8


@dataclass(frozen=True)
class Route:
    """Where images are decoded (`gpu`, `cpu` or `fallback`), and why there."""

    name: str
    reason: str

    def __str__(self) -> str:
        place = (
            "by the fallback loader" if self.name == "fallback" else f"on the {self.name.upper()}"
        )
        return f"Images are decoded {place}: {self.reason}."


class Decoder:
    """Decodes groups of images, from any thread. `route` changes if the GPU fails on the way."""

    def __init__(self, images: Images, preprocess: Preprocess, route: str) -> None:
        self._images, self._preprocess = images, preprocess
        self._rerouting = Lock()
        self.route = self._choose(route)

    def decode(self, rows: Sequence[int], seed: Seed) -> list[np.ndarray | DataError]:
        """For each image its sample, or what is wrong with it."""
        done = self._on_gpu(rows, seed) if self.route.name == "gpu" else {}
        return [done[row] if row in done else self._on_cpu(row, seed) for row in rows]

    def framing(self, row: int, seed: Seed) -> Framing:
        """How an image that was decoded with this seed was turned, cropped and resized."""
        image, steps = open_image(self._images.fetch(row)), self._preprocess
        return Framing.of(image, steps.upright, lambda size: steps.plan(size, _random(seed, row)))

    def why_unreadable(self) -> str | None:
        """The first fault, if not one of a few images from all over the set can be decoded."""
        faults = []
        for row in self._sniffed_rows():
            if not isinstance(result := self._on_cpu(row, None), DataError):
                return None
            faults.append(str(result))
        return faults[0]

    def _choose(self, wanted: str) -> Route:
        if wanted == "cpu":
            return Route("cpu", "that was asked for")
        if not any(self._job(row, None) for row in self._sniffed_rows()):
            obstacle: str | None = "they are not plain JPEGs, which is all that the GPU reads"
        else:
            obstacle = gpu.why_not(self._preprocess)
        if obstacle is None:
            return Route("gpu", "torchvision's nvJPEG works here")
        if wanted == "gpu":
            raise OptionError(f"Cannot decode the images on the GPU: {obstacle}.")
        return Route("cpu", obstacle)

    def _sniffed_rows(self) -> range:
        return range(0, self._images.count, max(self._images.count // _SNIFFED, 1))

    def _on_cpu(self, row: int, seed: Seed) -> np.ndarray | DataError:
        try:
            return self._preprocess.sample(open_image(self._images.fetch(row)), _random(seed, row))
        except DECODING_FAULTS as error:
            cause = str(getattr(error, "strerror", None) or error).rstrip(".")
            return DataError(f"Cannot read the image {self._images.name(row)}: {cause}.")

    def _on_gpu(self, rows: Sequence[int], seed: Seed) -> dict[int, np.ndarray]:
        jobs = {row: job for row in rows if (job := self._job(row, seed))}
        try:
            samples = gpu.decode(list(jobs.values()), self._preprocess) if jobs else []
        except RuntimeError as error:
            # If the CPU fails too, an image is at fault and the GPU is not.
            if not any(isinstance(self._on_cpu(row, seed), DataError) for row in jobs):
                self._leave_gpu(error)
            return {}
        return dict(zip(jobs, samples, strict=True))

    def _leave_gpu(self, error: RuntimeError) -> None:
        with self._rerouting:
            if self.route.name == "gpu":
                self.route = Route("cpu", f"the GPU failed: {error}")
                warnings.warn(str(self.route), CalibWarning, stacklevel=2)

    def _job(self, row: int, seed: Seed) -> gpu.Job | None:
        with suppress(*DECODING_FAULTS):  # The CPU will name the fault.
            return gpu.job(self._images.fetch(row), self._preprocess, _random(seed, row))
        return None


def _random(seed: Seed, row: int) -> np.random.Generator | None:
    """Each image has its own, so that crops depend on neither the route nor the workers."""
    return None if seed is None else np.random.default_rng([*seed, row])
