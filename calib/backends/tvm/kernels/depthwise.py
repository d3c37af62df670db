"""Convolution in which each channel has its own filter, a vector of channels at a time.

A dot-product instruction sums neighbouring bytes, but here each channel must keep its own sum. So
each input row is woven once into words, which hold one channel of neighbouring pixels.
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
    Expr,
    Program,
    cast,
    ceil_div,
    load,
    pick,
    splat,
    vector_type,
    zeros,
)
from calib.backends.tvm.kernels.sweep import RING_BYTES, Place, Sweep

_MAX_PIXELS = 8  # Of a register tile.


def is_depthwise(layer: Layer) -> bool:
    return layer.groups == layer.input_shape[3] == layer.weights.shape[0] > 1


def build_depthwise(layer: Layer, dot: Dot, side: int) -> Kernel:
    """A task has about `side` outputs each way, or more under a large window."""
    return _Depthwise(layer, dot, side).build()


class _Depthwise:
    """A slab is some vectors of channels. The last overlaps the one before."""

    def __init__(self, layer: Layer, dot: Dot, side: int) -> None:
        self.layer, self.dot, self.program = layer, dot, Program()
        channels, columns = layer.output_shape[3], layer.weights.shape[3]
        across, stride = layer.dilations[1], layer.strides[1]
        self.size = dot.lanes * dot.depth  # Of a vector of words.
        self.words = ceil_div(columns, dot.depth)  # In one row of a filter.
        self.reach = dot.depth * across  # Columns from one word of a filter to the next.
        # Columns from one woven word to the next.
        self.spacing = stride if self.words == 1 else math.gcd(stride, self.reach)

        self.sweep = Sweep(self.program, layer, _MAX_PIXELS, max(side, 2 * columns * across))
        self.band = max(side, 2 * self.sweep.window)
        last_word = (self.sweep.width - 1) * stride + (self.words - 1) * self.reach
        self.line = last_word // self.spacing + 1  # Words in a row of the ring, for each channel.
        self.used = min(channels, dot.lanes)
        fitting = RING_BYTES // (self.sweep.window * self.line * dot.lanes * 4)
        self.vectors = _choose_slab(channels, self.used, fitting)
        self.slab = self.vectors * self.used
        self.slabs = ceil_div(channels, self.slab)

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
        row = (self.vectors * self.line * self.size, self.dot.input_type)
        self.sweep.emit(self.slabs, (self.band, self.band // 2), row, self._weave, self._multiply)
        return self.program.finish()

    def _channel(self, place: Place) -> Expr:
        return self.program.let(tirx.min(place.slab * self.slab, self.image.channels - self.slab))

    def _weave(self, place: Place, start: Expr) -> None:
        program, layer, image = self.program, self.layer, self.image
        taps, across = min(self.dot.depth, layer.weights.shape[3]), layer.dilations[1]
        channel = self._channel(place)

        def copy(overhangs: bool) -> None:
            with program.loop("vector", self.vectors) as vector:
                values = []
                for column in range(0, taps * across, across):
                    at = source + column * image.channels + vector * self.used
                    value, inside = image.load(at, self.used), image.contains(place.y, x + column)
                    padding = image.zeros(self.used)
                    values.append(tirx.if_then_else(inside, value, padding) if overhangs else value)
                at = start + (word * self.vectors + vector) * self.size
                program.store(self.sweep.ring, at, self._words(values))

        with program.loop("word", self.line) as word:
            x = program.let(place.x + word * self.spacing)
            source = program.let(image.offset(place.sample, place.y, x) + channel)
            below = source + image.offset(0, layer.strides[0], 0)
            program.prefetch(image.values, below + self.slab - 1)
            with program.when(image.contains(place.y, x, 1, (taps - 1) * across + 1)):
                copy(overhangs=False)
            with program.otherwise():
                copy(overhangs=True)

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

    def _multiply(self, place: Place) -> None:
        program, dot, size, sweep = self.program, self.dot, self.size, self.sweep
        rows, stride = self.layer.weights.shape[2], self.layer.strides[1]
        with sweep.tiles(place) as (tile, pixels), program.loop("vector", self.vectors) as vector:
            channel = program.let(self._channel(place) + vector * self.used)
            (first,) = self.epilogue.offsets(channel, 1) or [zeros(dot.sum_type, dot.lanes)]
            sums = [program.variable("sum", first) for _ in pixels]
            skipped = tile * (sweep.pixels * stride // self.spacing) * self.vectors + vector
            with program.loop("row", rows) as row:
                start = program.let(sweep.start(place, row) + skipped * size)
                for word in range(self.words):
                    tap = ((place.slab * self.vectors + vector) * rows + row) * self.words + word
                    stored = load(self.weights, tap * size, size)
                    weights = program.let(cast(dot.weight_type, stored))
                    for pixel, total in enumerate(sums):
                        column = (pixel * stride + word * self.reach) // self.spacing
                        values = load(sweep.ring, start + column * self.vectors * size, size)
                        program.assign(total, dot.step(load(total, 0), values, weights))
            totals = [[load(total, 0)] for total in reversed(sums)]
            self.epilogue.write_tile(pixels, channel, totals, self.used)


def _choose_slab(channels: int, lanes: int, fitting: int) -> int:
    """The vectors of a slab. Narrow ones read only part of each cache line."""
    counts = range(1, min(channels // lanes, max(fitting, 1)) + 1)
    return min(counts, key=lambda count: ceil_div(channels, count * lanes) * (count + 1))
