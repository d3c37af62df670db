"""TensorRT's INT8 calibrator, for 8.6 and 10: it serves our scales, or streams batches."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from calib import progress
from calib.backends.tensorrt.cache import format_cache
from calib.backends.tensorrt.callbacks import Callbacks
from calib.backends.tensorrt.device import Buffer, Stream
from calib.backends.tensorrt.feed import Batches
from calib.backends.tensorrt.library import Library
from calib.backends.tensorrt.profiles import make_profile, network_inputs
from calib.data.conform import conform_inputs
from calib.errors import BackendError, DataError, ModelError
from calib.files import atomic_write
from calib.signature import ShapeRange, TensorSpec

# For each algorithm, TensorRT's class and its name in the header of a cache.
ALGORITHMS = {
    "entropy": ("IInt8EntropyCalibrator2", "EntropyCalibration2"),
    "minmax": ("IInt8MinMaxCalibrator", "MinMaxCalibration"),
}
AnyCalibrator = TypeVar("AnyCalibrator", bound="Int8Calibrator")


class Int8Calibrator:
    """What both modes share. Build inside `with calibrator:`, to see what its callbacks raise."""

    def __init__(self, library: Library, inputs: Sequence[TensorSpec]) -> None:
        super().__init__()  # Without TensorRT's own initialiser, it crashes.
        self.callbacks = Callbacks()
        self._library = library
        self._inputs = {spec.name: spec for spec in inputs}
        self._build = ExitStack()

    def attach(self, builder: Any, network: Any, config: Any) -> None:
        """Check the network's inputs, and set all that the config needs to use this calibrator."""
        self._check_names([network.get_input(index).name for index in range(network.num_inputs)])
        config.set_flag(self._library.trt.BuilderFlag.INT8)
        config.int8_calibrator = self

    def __enter__(self: AnyCalibrator) -> AnyCalibrator:
        self._build.enter_context(self.callbacks.watching())
        return self

    def __exit__(self, *exception: Any) -> None:
        self._build.__exit__(*exception)

    def get_batch_size(self) -> int:
        return 1  # The real size is part of the shapes.

    def _check_names(self, names: Sequence[str]) -> None:
        if unknown := [name for name in names if name not in self._inputs]:
            raise ModelError(
                f"the network takes {unknown}, "
                f"but the calibrator was made for a model that takes {list(self._inputs)}"
            )


class _Serving(Int8Calibrator):
    def __init__(self, library: Library, inputs: Sequence[TensorSpec], cache: bytes) -> None:
        super().__init__(library, inputs)
        self._cache = cache

    def read_calibration_cache(self) -> bytes:
        return self._cache

    def get_batch(self, names: Sequence[str]) -> None:
        self.callbacks.call(self._refuse)

    def write_calibration_cache(self, cache: memoryview) -> None:
        """Ignore the cache that TensorRT offers, which is the one that it was given."""

    def _refuse(self) -> None:
        raise self._library.error("use the scales: it passed over their cache and asked for data")


class _Streaming(Int8Calibrator):
    def __init__(
        self, library: Library, inputs: Sequence[TensorSpec], batches: Batches, path: Path | None
    ) -> None:
        fed = [
            TensorSpec(spec.name, _fed_type(library, spec.dtype), array.shape)
            for spec, array in zip(inputs, next(iter(batches)), strict=True)
        ]
        super().__init__(library, fed)
        self._batches, self._path = batches, path
        self._pass: Generator[dict[str, int], None, None] | None = None

    def attach(self, builder: Any, network: Any, config: Any) -> None:
        super().attach(builder, network, config)
        inputs = network_inputs(self._library, network)
        shapes = {}
        for spec in inputs:
            fed = self._inputs[spec.name]
            shape = tuple(map(int, fed.shape or ()))
            if not spec.admits(shape) or _fed_type(self._library, spec.dtype) != fed.dtype:
                raise DataError(
                    f"The network's input {spec.name!r} is {spec}, but the batches are {fed}."
                )
            shapes[spec.name] = ShapeRange(shape, shape, shape)
        profile = make_profile(builder, inputs, shapes)
        if profile is not None and not config.set_calibration_profile(profile):
            raise self._library.error("use the calibration profile")

    def __enter__(self) -> _Streaming:
        super().__enter__()
        self._build.callback(self._rewind)
        return self

    def read_calibration_cache(self) -> None:
        """Offer no cache, since nothing shows that an earlier one fits this model and data."""

    def get_batch(self, names: Sequence[str]) -> list[int] | None:
        addresses = self.callbacks.call(self._next, names)
        if addresses is None:
            self._rewind()
        return addresses

    def write_calibration_cache(self, cache: memoryview) -> None:
        self.callbacks.call(self._write, cache)

    def _next(self, names: Sequence[str]) -> list[int] | None:
        self._check_names(names)
        self._pass = self._pass or self._upload()
        addresses = next(self._pass, None)
        return None if addresses is None else [addresses[name] for name in names]

    def _upload(self) -> Generator[dict[str, int], None, None]:
        """Put each batch on the device in turn, and give the address of each input."""
        specs = list(self._inputs.values())
        with ExitStack() as resources:
            stream = resources.enter_context(closing(Stream()))
            buffers = {s.name: resources.enter_context(closing(Buffer(s.dtype))) for s in specs}
            task = resources.enter_context(progress.task("Calibrating in TensorRT"))
            for batch in self._batches:
                arrays = conform_inputs(batch, specs)  # TensorRT sees only addresses.
                for buffer, array in zip(buffers.values(), arrays, strict=True):
                    buffer.fill(array)
                    buffer.upload(stream)
                stream.wait()
                yield {name: buffer.address for name, buffer in buffers.items()}
                task.advance()

    def _rewind(self) -> None:
        if self._pass is not None:
            self._pass.close()
        self._pass = None

    def _write(self, cache: memoryview) -> None:
        if self._pass is not None:
            raise BackendError("TensorRT stopped calibrating before the data ended")
        if self._path is not None:
            with atomic_write(self._path, "cache") as scratch:
                scratch.write_bytes(cache)


def serving(
    library: Library, algorithm: str, inputs: Sequence[TensorSpec], scales: Mapping[str, float]
) -> Int8Calibrator:
    """A calibrator that hands these scales to TensorRT, under the header that it expects."""
    subclass = _subclass(_Serving, library, algorithm)
    _, header = ALGORITHMS[algorithm]
    return subclass(library, inputs, format_cache(scales, library.version, header))


def streaming(
    library: Library,
    algorithm: str,
    inputs: Sequence[TensorSpec],
    batches: Batches,
    cache_path: Path | None,
) -> Int8Calibrator:
    """A calibrator that lets TensorRT find scales from batches, which can be drawn many times."""
    return _subclass(_Streaming, library, algorithm)(library, inputs, batches, cache_path)


def _fed_type(library: Library, dtype: np.dtype) -> np.dtype:
    if dtype.kind == "f":
        return np.dtype(np.float32)  # Whatever the network's own type is.
    return np.dtype(np.int32) if dtype == np.int64 and not library.has_int64 else dtype


@cache
def _subclass(mode: type, library: Library, algorithm: str) -> type:
    """Create the calibrator class on demand, as TensorRT 11 and RTX have no base class for it."""
    library.require_calibrators()
    base = getattr(library.trt, ALGORITHMS[algorithm][0])
    return type(base)("Int8Calibrator", (mode, base), {"__module__": __name__})
