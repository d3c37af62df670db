"""A layer's input, and how its pixels are copied into a thread's scratch memory."""

from collections.abc import Iterator

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.layer import Layer
from calib.backends.tvm.kernels.program import (
    Buffer,
    Expr,
    Program,
    as_expr,
    cast,
    ceil_div,
    load,
    splat,
)
from calib.formats import Encoding


def element_type(grid: Encoding | None) -> str:
    return "float32" if grid is None else grid.format.dtype


class Image:
    """The NHWC input, extended on every side by the value that stands for zero."""

    def __init__(self, program: Program, layer: Layer, dtype: str, lanes: int) -> None:
        """Values are converted to `dtype`; `lanes` is the vector size in 32-bit words."""
        self._program = program
        self._dtype = dtype
        self._lanes = lanes * 4 // np.dtype(dtype).itemsize
        _, self._height, self._width, self.channels = layer.input_shape
        self.element_type = element_type(layer.input_grid)
        self.values = program.parameter("x", layer.input_shape, self.element_type)
        zero = layer.input_grid.zero_point if layer.input_grid else 0
        self._padding = program.constant("padding", np.full(self._lanes, zero, dtype))

    def offset(self, sample: Expr, y: Expr, x: Expr) -> Expr:
        return ((sample * self._height + y) * self._width + x) * self.channels

    def contains(self, y: Expr, x: Expr, height: int = 1, width: int = 1) -> Expr:
        """Whether a window with this top left corner needs no padding."""
        bottom, right = as_expr(self._height - height), as_expr(self._width - width)
        return tirx.all(y >= 0, y <= bottom, x >= 0, x <= right)

    def load(self, offset: Expr, lanes: int) -> Expr:
        return load(self.values, offset, lanes)

    def zeros(self, lanes: int) -> Expr:
        """What padding would give to `load`."""
        return splat(cast(self.element_type, load(self._padding, 0)), lanes)

    def copy(self, target: Buffer, start: Expr, offset: Expr, count: int) -> None:
        for at, lanes in self._vectors(count):
            values = cast(self._dtype, self.load(offset + at, lanes))
            self._program.store(target, start + at, values)

    def copy_many(self, target: Buffer, start: Expr, offset: Expr, count: Expr) -> None:
        """As `copy`, for a count that is known only at run time."""
        program, lanes = self._program, self._lanes
        with program.when(count >= lanes), program.loop("vector", ceil_div(count, lanes)) as vector:
            at = program.let(tirx.min(vector * lanes, count - lanes))
            program.store(target, start + at, cast(self._dtype, self.load(offset + at, lanes)))
        with program.otherwise(), program.loop("value", tirx.truncmod(count, lanes)) as at:
            program.store(target, start + at, cast(self._dtype, self.load(offset + at, 1)))

    def fill(self, target: Buffer, start: Expr, count: int) -> None:
        zero = self._program.let(load(self._padding, 0))
        for at, lanes in self._vectors(count):
            self._program.store(target, start + at, splat(zero, lanes))

    def _vectors(self, count: int) -> Iterator[tuple[Expr, int]]:
        """Cover `count` values with whole vectors, of which the last may overlap the others."""
        if not count:
            return
        lanes = min(self._lanes, 1 << (count.bit_length() - 1))
        with self._program.loop("vector", count // lanes) as vector:
            yield vector * lanes, lanes
        if count % lanes:
            yield count - lanes, lanes
