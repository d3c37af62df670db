"""Sweep a window down an image, with the input rows under it in a ring that stays in cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tvm import tirx

from calib.backends.tvm.kernels.layer import Layer
from calib.backends.tvm.kernels.program import Expr, Program, as_expr, ceil_div
from calib.backends.tvm.kernels.tiling import Tiling
from calib.backends.tvm.sizes import Size, usual

RING_BYTES = 24 * 1024  # Most of a first-level cache.
_MIN_TASKS = 16


class Place(NamedTuple):
    """One row of a strip, in the output or in the input. It may lie in the input's padding."""

    sample: Expr
    y: Expr
    x: Expr
    slab: Expr


class Sweep:
    """A task is a band of rows, by a strip of columns, by a slab of channels."""

    def __init__(self, program: Program, layer: Layer, most_pixels: int, longest: int) -> None:
        """A strip is about `longest` outputs wide, in register tiles of up to `most_pixels`."""
        self._program, self._layer = program, layer
        self.pixels, self._tiles = choose_strip(layer.output_shape[2], most_pixels, longest)
        self._strips = Tiling(layer.output_shape[2], self.pixels * self._tiles, 1)
        self.width = self._strips.rows
        self.window = (layer.weights.shape[2] - 1) * layer.dilations[0] + 1

    def emit(
        self,
        slabs: int,
        bands: tuple[int, ...],
        row: tuple[int, str],
        fill: Callable[[Place, Expr], None],
        multiply: Callable[[Place], None],
    ) -> None:
        """`fill` puts an input row at an offset in the ring, and `multiply` writes an output row.

        `row` is an input row's size and type. Of the heights in `bands`, the first that makes
        enough tasks is taken, or else the last.
        """
        program, layer, (self._row_size, dtype) = self._program, self._layer, row
        (batch, height, _, _), (down, across) = layer.output_shape, layer.strides
        others = batch * self._strips.tiles * slabs
        enough = (x for x in bands if usual(others) * ceil_div(usual(height), x) >= _MIN_TASKS)
        count = ceil_div(height, next(enough, bands[-1]))
        with program.threads(others * count) as share:
            self.ring = program.scratch("ring", self.window * self._row_size, dtype)
            with share as task:
                rest, slab = _divmod(program, task, slabs)
                rest, strip = _divmod(program, rest, self._strips.tiles)
                sample, band = _divmod(program, rest, count)
                left = self._strips.first_pixel(program, strip)
                length = program.let(ceil_div(as_expr(height), as_expr(count)))
                top = program.let(band * length)
                with program.loop("y", tirx.min(length, height - top)) as y:
                    kept = program.let(tirx.Select(y > 0, max(self.window - down, 0), 0))
                    with program.loop("row", self.window - kept) as new:
                        at = program.let((top + y) * down + kept + new)
                        corner = at - layer.pads[0], left * across - layer.pads[1]
                        fill(Place(sample, *corner, slab), self._slot(at))
                    multiply(Place(sample, top + y, left, slab))

    def start(self, place: Place, row: Expr) -> Expr:
        """Where the ring holds the inputs under one row of the filter."""
        return self._slot(place.y * self._layer.strides[0] + row * self._layer.dilations[0])

    @contextmanager
    def tiles(self, place: Place) -> Iterator[tuple[Expr, list[Expr]]]:
        """Loop over a row's register tiles, giving each one's number and its pixels.

        Both run backwards. A dynamic width may be less than a strip's, and then the last pixel's
        own sum must replace those from past the end.
        """
        _, height, width, _ = self._layer.output_shape
        with self._program.loop("tile", self._tiles) as turn:
            tile = self._tiles - 1 - turn
            xs = (self._strips.pixel(place.x, tile * self.pixels + x) for x in range(self.pixels))
            yield tile, [(place.sample * height + place.y) * width + x for x in xs][::-1]

    def _slot(self, row: Expr) -> Expr:
        return self._program.let(tirx.truncmod(row, self.window) * self._row_size)


def choose_strip(width: Size, most_pixels: int, longest: int) -> tuple[int, int]:
    """The pixels of a register tile, and the tiles of a strip."""
    if not isinstance(width, int):
        return most_pixels, ceil_div(min(longest, usual(width)), most_pixels)

    def cost(strip: tuple[int, int]) -> float:
        pixels, tiles = strip
        return ceil_div(width, pixels * tiles) * (tiles * (pixels + 1) + 1)

    most = min(width, longest + 2)
    heights = range(1, most_pixels + 1)
    return min(((p, tiles) for p in heights for tiles in range(1, most // p + 1)), key=cost)


def _divmod(program: Program, value: Expr, count: Size) -> tuple[Expr, Expr]:
    divisor = as_expr(count)
    return program.let(tirx.truncdiv(value, divisor)), program.let(tirx.truncmod(value, divisor))
