"""Serving many input shapes from a few builds, by padding inputs with zeros and cropping outputs.

That is right for independent samples and masked tokens, and wrong for much else. So each new shape
is first tried on the float graph.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from calib.backends.zeros import may_be_mask, with_zeros
from calib.errors import ModelError
from calib.interface.base import Program
from calib.signature import Shape

if TYPE_CHECKING:
    from calib.backends.padding import PaddingCheck

Shapes = tuple[Shape, ...]  # One for each input.

_FINE_FROM = 64  # Below it, buckets double. Above, there is one half way too.


@dataclass(frozen=True)
class Bucket:
    """Larger input shapes, and the part of each output that belongs to the true inputs."""

    shapes: Shapes
    crops: tuple[tuple[slice, ...], ...]

    def pad(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(map(with_zeros, inputs, self.shapes))

    def crop(self, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.array(x[crop]) for x, crop in zip(outputs, self.crops, strict=True)]


class Buckets:
    """Finds the bucket of each set of shapes, once for each kind of values."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._found: dict[tuple[Shapes, tuple[str, ...]], Bucket | None] = {}
        self._resources = ExitStack()

    def find(self, inputs: Sequence[np.ndarray], built: Iterable[Shapes]) -> Bucket | None:
        """A bucket that gives the same outputs, or `None` if the exact shapes must be built."""
        shapes = tuple(array.shape for array in inputs)
        key = shapes, tuple(map(_kind, inputs))
        if key not in self._found:
            self._found[key] = self._first_harmless(inputs, [*self._candidates(shapes, built)])
        return self._found[key]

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
        if not larger or self._check is None:
            return None
        for shapes in larger:
            with suppress(ModelError):  # A model may have no positions for so many tokens.
                if crops := self._check.crops(inputs, shapes):
                    return Bucket(shapes, crops)
        return None

    @cached_property
    def _check(self) -> PaddingCheck | None:
        # Imported late: most runners only ever see their usual shapes.
        from calib.backends.padding import PaddingCheck, is_steered_by_values
        from calib.graph.storage import read_onnx
        from calib.plan.qdq import remove_rounding

        with suppress(ModelError):
            if self._program.graph.suffix == ".onnx":
                model = read_onnx(self._program.graph)
                remove_rounding(model)  # It would turn the last bit of a float into a whole step.
                if not is_steered_by_values(model.graph):
                    return self._resources.enter_context(closing(PaddingCheck(model)))
        return None


def bucket_size(size: int) -> int:
    """The next of 1, 2, 4 ... 64, 96, 128, 192, 256, 384 ..."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if _FINE_FROM < size <= power * 3 // 4 else power


def _kind(array: np.ndarray) -> str:
    """What holds for zeros and ones need not hold for other values, nor if a row begins with 0."""
    if not may_be_mask(array):
        return "values"
    rows = np.atleast_1d(array)
    if rows[..., :1].all():
        return "mask"
    return "mask with a late start" if rows.any(axis=-1).all() else "mask with an empty row"


def _within(inner: Shapes, outer: Shapes) -> bool:
    return all(
        len(small) == len(large) and all(a <= b for a, b in zip(small, large, strict=True))
        for small, large in zip(inner, outer, strict=True)
    )
