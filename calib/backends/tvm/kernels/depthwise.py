"""Convolution in which each channel has its own filter, a vector of channels at a time.

A dot-product instruction sums neighbouring bytes, but here each channel must keep its own sum. So a
band of image rows is interleaved, which puts one column of each channel's window side by side.
"""

from tvm import tirx

from calib.backends.tvm.kernels.epilogue import Epilogue
from calib.backends.tvm.kernels.image import Image
from calib.backends.tvm.kernels.instructions import Dot
from calib.backends.tvm.kernels.layer import Kernel, Layer
from calib.backends.tvm.kernels.packing import pad_to_multiple
from calib.backends.tvm.kernels.panels import used_lanes
from calib.backends.tvm.kernels.program import (
    Buffer,
    Expr,
    Program,
    cast,
    ceil_div,
    load,
    pick,
    zeros,
)
from calib.backends.tvm.kernels.tiling import Tiling

_MAX_PIXELS = 7


def is_depthwise(layer: Layer) -> bool:
    return layer.groups == layer.input_shape[3] == layer.weights.shape[0] > 1


def build_depthwise(layer: Layer, dot: Dot) -> Kernel:
    return _Depthwise(layer, dot).build()


class _Depthwise:
    """A task is one row of the output, for one vector of channels."""

    def __init__(self, layer: Layer, dot: Dot) -> None:
        self.layer, self.dot = layer, dot
        self.rows, self.columns = layer.weights.shape[2:]
        self.bands = ceil_div(self.rows, dot.depth)
        self.size = dot.lanes * dot.depth  # Of one column of a band.
        self.line = layer.pads[1] + layer.input_shape[2] + layer.pads[3]
        padded = pad_to_multiple(pad_to_multiple(layer.weights[:, 0], 0, dot.lanes), 1, dot.depth)
        split = padded.reshape(-1, dot.lanes, self.bands, dot.depth, self.columns)

        self.program = Program()
        self.image = Image(self.program, layer, dot.input_type, dot.lanes)
        # [vector, band, column, lane, row of the band]
        packed = split.transpose(0, 2, 4, 1, 3).astype(dot.stored_type)
        self.weights = self.program.constant("weights", packed)
        self.epilogue = Epilogue(self.program, layer, dot)

    def build(self) -> Kernel:
        program, lanes = self.program, self.dot.lanes
        batch, height, _, channels = self.layer.output_shape
        vectors, length = ceil_div(channels, lanes), self.bands * self.line * self.size
        with program.threads(batch * height * vectors) as share:
            # With a dynamic width, a tile may be wider than the row, and read past its end.
            overhang = _MAX_PIXELS * self.layer.strides[1] * self.size
            bands = program.scratch("bands", length + overhang, self.dot.input_type)
            with program.loop("column", self.bands * self.line) as column:
                self.image.fill(
                    bands, column * self.size, self.size
                )  # Padding is never overwritten.
            with share as task:
                row, vector = program.let(task // vectors), program.let(task % vectors)
                for used in used_lanes(program, vector, channels, lanes):
                    for band in range(self.bands):
                        self._interleave(bands, band, row, vector * lanes, used)
                    self._multiply(bands, row, vector, used)
        return program.finish()

    def _interleave(self, bands: Buffer, band: int, row: Expr, channel: Expr, used: int) -> None:
        program, layer, image, dot = self.program, self.layer, self.image, self.dot
        _, height, width, channels = layer.input_shape
        sample, top = row // layer.output_shape[1], row % layer.output_shape[1] * layer.strides[0]
        taps = range(band * dot.depth, min((band + 1) * dot.depth, self.rows))
        ys = [program.let(top + tap * layer.dilations[0] - layer.pads[0]) for tap in taps]
        inside = [tirx.all(y >= 0, y < height) for y in ys]
        nearest = (tirx.min(tirx.max(y, 0), height - 1) for y in ys)
        starts = [program.let(image.offset(sample, y, 0) + channel) for y in nearest]
        # Lanes that are repeated to fill the vector are multiplied by zero weights.
        order = [
            min(tap, len(taps) - 1) * used + min(lane, used - 1)
            for lane in range(dot.lanes)
            for tap in range(dot.depth)
        ]

        def copy(overhangs: bool) -> None:
            zero = program.let(image.zeros(used))
            with program.loop("x", width) as x:
                values = [image.load(start + x * channels, used) for start in starts]
                if overhangs:
                    values = [tirx.Select(*pair, zero) for pair in zip(inside, values, strict=True)]
                column = band * self.line + layer.pads[1] + x
                woven = cast(dot.input_type, pick(values, order))
                program.store(bands, column * self.size, woven)

        with program.when(tirx.all(inside[0], inside[-1])):
            copy(overhangs=False)
        with program.otherwise():
            copy(overhangs=True)

    def _multiply(self, bands: Buffer, row: Expr, vector: Expr, used: int) -> None:
        program, layer, dot, size = self.program, self.layer, self.dot, self.size
        width = layer.output_shape[2]
        tiling = Tiling.choose(width, _MAX_PIXELS, chunk_pixels=1)
        with program.loop("tile", tiling.tiles) as tile:
            first = tiling.first_pixel(program, tile)
            zero = zeros(dot.sum_type, dot.lanes)
            sums = [program.variable("sum", zero) for _ in range(tiling.rows)]
            with program.loop("band", self.bands) as band:
                start = program.let((band * self.line + first * layer.strides[1]) * size)
                for x in range(self.columns):
                    tap = (vector * self.bands + band) * self.columns + x
                    stored = load(self.weights, tap * size, size)
                    weights = program.let(cast(dot.weight_type, stored))
                    for pixel, total in enumerate(sums):
                        column = pixel * layer.strides[1] + x * layer.dilations[1]
                        values = load(bands, start + column * size, size)
                        program.assign(total, dot.step(load(total, 0), values, weights))
            # Backwards, so that the last pixel's own sum replaces those from past the end.
            for pixel, total in reversed(list(enumerate(sums))):
                at = row * width + tiling.pixel(first, pixel)
                self.epilogue.write(at, vector * dot.lanes, [load(total, 0)], used)
