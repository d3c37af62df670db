"""Serving many input shapes from a few builds, by padding inputs with zeros and cropping outputs.

That is right for independent samples and masked tokens, and wrong for much else. So each new shape
is first tried on the float graph, with zeros and with noise as padding.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from calib.backends.base import Program
from calib.errors import ModelError
from calib.signature import Shape

if TYPE_CHECKING:
    from calib.graph.session import Session

Shapes = tuple[Shape, ...]  # One for each input.

_FINE_FROM = 64  # Below it, buckets double. Above, there is one half way too.
_TOLERANCE = 1e-4  # Of an output's largest value. Sums in another order differ by less.


@dataclass(frozen=True)
class Bucket:
    """Larger input shapes, and the part of each output that belongs to the true inputs."""

    shapes: Shapes
    crops: tuple[tuple[slice, ...], ...]

    def pad(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(map(_with_zeros, inputs, self.shapes))

    def crop(self, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.array(x[crop]) for x, crop in zip(outputs, self.crops, strict=True)]


class Buckets:
    """Finds the bucket of each set of shapes, once."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._found: dict[Shapes, Bucket | None] = {}
        self._resources = ExitStack()

    def find(self, inputs: Sequence[np.ndarray], built: Iterable[Shapes]) -> Bucket | None:
        """A bucket that gives the same outputs, or `None` if the exact shapes must be built."""
        shapes = tuple(array.shape for array in inputs)
        if shapes not in self._found:
            self._found[shapes] = self._first_harmless(inputs, [*self._candidates(shapes, built)])
        return self._found[shapes]

    def close(self) -> None:
        self._resources.close()

    def _candidates(self, shapes: Shapes, built: Iterable[Shapes]) -> Iterator[Shapes]:
        """A build that is not too large, then all free axes rounded up, then only the first."""
        if any(0 in shape for shape in shapes):
            return
        widest = self._rounded(shapes, axes=math.inf)
        near = [each for each in built if _within(shapes, each) and _within(each, widest)]
        near.sort(key=lambda each: sum(map(math.prod, each)))
        larger = dict.fromkeys([*near[:1], widest, self._rounded(shapes, axes=1)])
        yield from (each for each in larger if each != shapes)

    def _rounded(self, shapes: Shapes, axes: float) -> Shapes:
        def rounded(shape: Shape, declared: Sequence[int | str] | None) -> Shape:
            return tuple(
                bucket_size(size)
                if declared and isinstance(declared[i], str) and i < axes
                else size
                for i, size in enumerate(shape)
            )

        return tuple(map(rounded, shapes, (spec.shape for spec in self._program.inputs)))

    def _first_harmless(self, inputs: Sequence[np.ndarray], larger: list[Shapes]) -> Bucket | None:
        if not larger or self._float_graph is None:
            return None
        for shapes in larger:
            with suppress(ModelError):  # A model may have no positions for so many tokens.
                if bucket := _try_padding(self._float_graph, inputs, shapes):
                    return bucket
        return None

    @cached_property
    def _float_graph(self) -> Session | None:
        # Imported late: most runners only ever see their usual shapes.
        from calib.graph.editing import name_of
        from calib.graph.session import Session
        from calib.graph.storage import read_onnx
        from calib.plan.qdq import remove_rounding

        with suppress(ModelError):
            if self._program.graph.suffix == ".onnx":
                model = read_onnx(self._program.graph)
                remove_rounding(model)  # It would turn the last bit of a float into a whole step.
                outputs = [name_of(value) for value in model.graph.outputs]
                return self._resources.enter_context(Session(model, outputs, optimise=False))
        return None


def bucket_size(size: int) -> int:
    """The next of 1, 2, 4 ... 64, 96, 128, 192, 256, 384 ..."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if _FINE_FROM < size <= power * 3 // 4 else power


def _try_padding(run: Session, inputs: Sequence[np.ndarray], shapes: Shapes) -> Bucket | None:
    wanted = run(inputs)
    bucket = None
    for fill in (_with_zeros, _with_noise):
        outputs = run(list(map(fill, inputs, shapes)))
        if not _within(_shapes_of(wanted), _shapes_of(outputs)):
            return None
        bucket = Bucket(shapes, tuple(map(_crop, _shapes_of(wanted), _shapes_of(outputs))))
        if not all(map(_alike, wanted, bucket.crop(outputs))):
            return None
    return bucket


def _shapes_of(arrays: Sequence[np.ndarray]) -> Shapes:
    return tuple(np.shape(array) for array in arrays)


def _within(inner: Shapes, outer: Shapes) -> bool:
    return all(
        len(small) == len(large) and all(a <= b for a, b in zip(small, large, strict=True))
        for small, large in zip(inner, outer, strict=True)
    )


def _crop(exact: Shape, padded: Shape) -> tuple[slice, ...]:
    # An axis that did not grow is left whole, since its size may depend on the data.
    return tuple(slice(a if a < b else None) for a, b in zip(exact, padded, strict=True))


def _with_zeros(array: np.ndarray, shape: Shape) -> np.ndarray:
    return _surround(array, np.zeros(shape, array.dtype))


def _with_noise(array: np.ndarray, shape: Shape) -> np.ndarray:
    """Padding that would be noticed. What may be a mask gets zeros, and ids stay valid."""
    if np.isin(array, (0, 1)).all():
        return _with_zeros(array, shape)
    if array.dtype.kind != "f":
        return _surround(array, np.full(shape, array.max()))
    noise = np.random.default_rng(0).uniform(-4, 4, shape) * np.abs(array).max()
    return _surround(array, noise.astype(array.dtype))


def _surround(array: np.ndarray, padding: np.ndarray) -> np.ndarray:
    padding[tuple(map(slice, array.shape))] = array
    return padding


def _alike(wanted: np.ndarray, got: np.ndarray) -> bool:
    if wanted.dtype.kind != "f":
        return np.array_equal(wanted, got)
    error, size = (np.abs(each).max(initial=0) for each in (wanted - got, wanted))
    return bool(np.isfinite(size) and error <= _TOLERANCE * size)
