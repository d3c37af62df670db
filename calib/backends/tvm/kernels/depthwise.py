"""Convolution in which each channel has its own filter, a vector of channels at a time.

A dot-product instruction sums neighbouring bytes, but here each channel must keep its own sum. So
each input row is woven once into words, which hold one channel of neighbouring pixels. The rows
under the window are kept in a ring that fits the first-level cache.
"""

import math

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.epilogue import Epilogue
from calib.backends.tvm.kernels.image import Image
from calib.backends.tvm.kernels.instructions import Dot
from calib.backends.tvm.kernels.layer import Kernel, Layer
from calib.backends.tvm.kernels.packing import overlapping, pad_to_multiple
from calib.backends.tvm.kernels.program import (
    Buffer,
    Expr,
    Program,
    as_expr,
    cast,
    ceil_div,
    load,
    pick,
    splat,
    vector_type,
    zeros,
)
from calib.backends.tvm.kernels.tiling import Tiling
from calib.backends.tvm.sizes import usual

_MAX_PIXELS = 8  # Of a register tile.
_RING_BYTES = 24 * 1024
_MIN_TASKS = 16


def is_depthwise(layer: Layer) -> bool:
    return layer.groups == layer.input_shape[3] == layer.weights.shape[0] > 1


def build_depthwise(layer: Layer, dot: Dot, side: int) -> Kernel:
    """A task has about `side` outputs each way, or more under a large window."""
    return _Depthwise(layer, dot, side).build()


class _Depthwise:
    """A task is a band of rows, by a strip of columns, by a slab of channels."""

    def __init__(self, layer: Layer, dot: Dot, side: int) -> None:
        self.layer, self.dot = layer, dot
        batch, height, width, channels = layer.output_shape
        rows, columns = layer.weights.shape[2:]
        (down, across), stride = layer.dilations, layer.strides[1]
        self.size = dot.lanes * dot.depth  # Of a vector of words.
        self.words = ceil_div(columns, dot.depth)  # In one row of a filter.
        self.reach = dot.depth * across  # Columns from one word of a filter to the next.
        # Columns from one woven word to the next.
        self.spacing = stride if self.words == 1 else math.gcd(stride, self.reach)
        self.window = (rows - 1) * down + 1

        self.pixels, tiles = _choose_strip(width, max(side, 2 * columns * across))
        self.strips = Tiling(width, self.pixels * tiles, 1)
        last_word = (self.strips.rows - 1) * stride + (self.words - 1) * self.reach
        self.line = last_word // self.spacing + 1  # Words in a row of the ring, for each channel.
        self.used = min(channels, dot.lanes)
        self.vectors = _choose_slab(channels, self.used, self.window * self.line * dot.lanes * 4)
        self.slab = self.vectors * self.used
        self.slabs = ceil_div(channels, self.slab)
        others = usual(batch * self.strips.tiles) * self.slabs
        self.band = max(side, 2 * self.window)
        if others * ceil_div(usual(height), self.band) < _MIN_TASKS:
            self.band //= 2

        self.program = Program()
        self.image = Image(self.program, layer, dot.input_type, dot.lanes)
        self.weights = self.program.constant("weights", self._packed())
        self.epilogue = Epilogue(self.program, layer, dot)

    def _packed(self) -> np.ndarray:
        """[vector, row, word, lane, column of the word]"""
        dot, filters = self.dot, overlapping(self.layer.weights[:, 0], 0, self.slab)
        padded = pad_to_multiple(pad_to_multiple(filters, 0, dot.lanes), 2, dot.depth)
        split = padded.reshape(self.slabs * self.vectors, dot.lanes, -1, dot.depth)
        return split.swapaxes(1, 2).astype(dot.stored_type)

    def build(self) -> Kernel:
        program, layer, strips = self.program, self.layer, self.strips
        batch, height, _, channels = layer.output_shape
        bands, stride = ceil_div(height, self.band), layer.strides[0]
        with program.threads(batch * bands * strips.tiles * self.slabs) as share:
            size = self.window * self.vectors * self.line * self.size
            ring = program.scratch("ring", size, self.dot.input_type)
            with share as task:
                rest, slab = _divmod(program, task, self.slabs)
                rest, strip = _divmod(program, rest, strips.tiles)
                sample, band = _divmod(program, rest, bands)
                left = strips.first_pixel(program, strip)
                channel = program.let(tirx.min(slab * self.slab, channels - self.slab))
                length = program.let(ceil_div(as_expr(height), as_expr(bands)))
                top = program.let(band * length)
                with program.loop("y", tirx.min(length, height - top)) as y:
                    kept = program.let(tirx.Select(y > 0, max(self.window - stride, 0), 0))
                    with program.loop("row", self.window - kept) as row:
                        at = program.let((top + y) * stride + kept + row)
                        self._weave(ring, sample, at, left, channel)
                    self._multiply(ring, sample, top + y, left, slab, channel)
        return program.finish()

    def _start(self, row: Expr) -> Expr:
        """Where the ring holds this row of the padded input."""
        slot = tirx.truncmod(row, self.window)
        return self.program.let(slot * (self.vectors * self.line * self.size))

    def _weave(self, ring: Buffer, sample: Expr, row: Expr, left: Expr, channel: Expr) -> None:
        program, layer, image = self.program, self.layer, self.image
        y, start, across = row - layer.pads[0], self._start(row), layer.dilations[1]
        taps = min(self.dot.depth, layer.weights.shape[3])

        def copy(word: Expr, x: Expr, overhangs: bool) -> None:
            source, zero = program.let(image.offset(sample, y, x) + channel), image.zeros(self.used)
            with program.loop("vector", self.vectors) as vector:
                values = []
                for column in range(0, taps * across, across):
                    at = source + column * image.channels + vector * self.used
                    value = image.load(at, self.used)
                    inside = image.contains(y, x + column)
                    values.append(tirx.if_then_else(inside, value, zero) if overhangs else value)
                at = start + (word * self.vectors + vector) * self.size
                program.store(ring, at, self._words(values))

        with program.loop("word", self.line) as word:
            x = program.let(left * layer.strides[1] + word * self.spacing - layer.pads[1])
            below = image.offset(sample, y + layer.strides[0], x) + channel
            program.prefetch(image.values, below + self.slab - 1)
            with program.when(image.contains(y, x, 1, (taps - 1) * across + 1)):
                copy(word, x, overhangs=False)
            with program.otherwise():
                copy(word, x, overhangs=True)

    def _words(self, pixels: list[Expr]) -> Expr:
        """Each channel of these pixels, side by side. What fills the vector meets zero weights."""
        dot = self.dot
        order = [min(lane, self.used - 1) for lane in range(dot.lanes)]
        pixels = [pick([self.program.let(each)], order) for each in pixels]
        if dot.depth == 1:
            return cast(dot.input_type, pixels[0])
        bits = 32 // dot.depth
        unsigned = (cast("uint32", cast(f"uint{bits}", each)) for each in pixels)
        word, *others = (
            x << splat(tirx.const(bits * i, "uint32"), dot.lanes) for i, x in enumerate(unsigned)
        )
        for other in others:
            word = word | other
        return tirx.reinterpret(vector_type(dot.input_type, self.size), word)

    def _multiply(
        self, ring: Buffer, sample: Expr, y: Expr, left: Expr, slab: Expr, channel: Expr
    ) -> None:
        program, layer, dot, size = self.program, self.layer, self.dot, self.size
        _, height, width, _ = layer.output_shape
        rows, stride = layer.weights.shape[2], layer.strides[1]
        with (
            program.loop("tile", self.strips.rows // self.pixels) as turn,
            program.loop("vector", self.vectors) as vector,
        ):
            # Backwards, so that the last pixel's own sum replaces those from past the end.
            tile = self.strips.rows // self.pixels - 1 - turn
            at = program.let(channel + vector * self.used)
            (first,) = self.epilogue.offsets(at, 1) or [zeros(dot.sum_type, dot.lanes)]
            sums = [program.variable("sum", first) for _ in range(self.pixels)]
            with program.loop("row", rows) as row:
                start = self._start(y * layer.strides[0] + row * layer.dilations[0])
                skipped = tile * (self.pixels * stride // self.spacing)
                start = program.let(start + (skipped * self.vectors + vector) * size)
                for word in range(self.words):
                    tap = ((slab * self.vectors + vector) * rows + row) * self.words + word
                    weights = program.let(
                        cast(dot.weight_type, load(self.weights, tap * size, size))
                    )
                    for pixel, total in enumerate(sums):
                        column = (pixel * stride + word * self.reach) // self.spacing
                        values = load(ring, start + column * self.vectors * size, size)
                        program.assign(total, dot.step(load(total, 0), values, weights))
            xs = (self.strips.pixel(left, tile * self.pixels + x) for x in range(self.pixels))
            pixels = [(sample * height + y) * width + x for x in xs]
            totals = [[load(total, 0)] for total in sums]
            self.epilogue.write_tile(pixels[::-1], at, totals[::-1], self.used)


def _choose_strip(width: Expr, longest: int) -> tuple[int, int]:
    """The pixels of a register tile, and the tiles of a strip."""
    if not isinstance(width, int):
        return _MAX_PIXELS - 1, longest // (_MAX_PIXELS - 1)

    def cost(strip: tuple[int, int]) -> float:
        pixels, tiles = strip
        return ceil_div(width, pixels * tiles) * (tiles * (pixels + 1) + 1)

    most = min(width, longest + 2)
    return min(
        ((p, t) for p in range(1, _MAX_PIXELS + 1) for t in range(1, most // p + 1)), key=cost
    )


def _choose_slab(channels: int, lanes: int, vector_bytes: int) -> int:
    """The vectors of a slab. Narrow ones read only part of each cache line."""
    most = min(channels // lanes, max(_RING_BYTES // vector_bytes, 1))
    return min(
        range(1, most + 1), key=lambda count: ceil_div(channels, count * lanes) * (count + 1)
    )


def _divmod(program: Program, value: Expr, count: Expr) -> tuple[Expr, Expr]:
    count = as_expr(count)
    return program.let(tirx.truncdiv(value, count)), program.let(tirx.truncmod(value, count))
