"""A model's inputs and outputs, in the types that data, graphs and backends all share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorSpec:
    """A model's input or output. A dynamic axis is its name, and an unknown rank is `None`."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str, ...] | None

    def admits(self, shape: Shape) -> bool:
        """Whether an array of this shape fits."""
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            isinstance(wanted, str) or wanted == given
            for wanted, given in zip(self.shape, shape, strict=True)
        )

    def __str__(self) -> str:
        dims = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{self.dtype}[{dims}]"


class ShapeRange(NamedTuple):
    """The smallest shape of one input, the one to optimise for, and the largest."""

    min: Shape
    opt: Shape
    max: Shape


def range_around(usual: Shape, others: Iterable[Shape]) -> ShapeRange:
    """The range with this opt shape that also covers the other shapes of the same rank."""
    axes = list(zip(usual, *(shape for shape in others if len(shape) == len(usual)), strict=True))
    return ShapeRange(tuple(map(min, axes)), usual, tuple(map(max, axes)))
