"""Any convolution as a matrix product, on windows that each thread gathers a chunk at a time."""

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.epilogue import Epilogue
from calib.backends.tvm.kernels.image import Image, element_type
from calib.backends.tvm.kernels.layer import Kernel, Layer
from calib.backends.tvm.kernels.packing import overlapping
from calib.backends.tvm.kernels.panels import Lookahead, Panels, TileRows
from calib.backends.tvm.kernels.program import Buffer, Expr, Program, ceil_div
from calib.backends.tvm.kernels.tiling import Tiling, on_change
from calib.backends.tvm.kernels.windows import Windows
from calib.backends.tvm.sizes import usual

_CHUNK_BYTES = 128 * 1024  # Gathered windows stay in the second-level cache.
_MIN_PIXELS, _MAX_PIXELS = 56, 100  # Pixels per chunk. Fewer reuse weights too little.
_TASK_WEIGHT_BYTES = 32 * 1024
_CACHED_WEIGHT_BYTES = 256 * 1024  # Larger weights are prefetched.
_MIN_TASKS = 16
_CACHE_WAY_BYTES = 4096  # Rows this far apart share one set of the first-level cache.


def weight_matrices(layer: Layer, width: int) -> np.ndarray:
    """[group, output, input] in the order of a gathered window, for panels of this width.

    The last panel overlaps the one before, so that one piece of code serves them all.
    """
    matrices = layer.weights.transpose(0, 2, 3, 1).reshape(layer.groups, -1, layer.weights[0].size)
    return overlapping(matrices, 1, min(width, matrices.shape[1]))


def build_direct(layer: Layer, panels: Panels) -> Kernel:
    return _Direct(layer, panels).build()


class _Direct:
    """A task is a chunk of pixels, by a span of one group's panels."""

    def __init__(self, layer: Layer, panels: Panels) -> None:
        self.layer, self.panels, dot = layer, panels, panels.dot
        item_bytes = np.dtype(dot.input_type).itemsize
        self.length, self.in_place = panels.length, _reads_in_place(layer, panels)
        if not self.in_place and self.length * item_bytes % 1024 == 0:
            self.length += 64 // item_bytes  # Or a tile's rows would compete for one cache set.
        batch, height, width, channels = layer.output_shape
        self.outputs = channels // layer.groups
        self.count = ceil_div(self.outputs, dot.width)
        fitting = _CHUNK_BYTES // (self.length * item_bytes)
        self.tiling = Tiling.choose(
            batch * height * width, dot.max_rows, min(max(fitting, _MIN_PIXELS), _MAX_PIXELS)
        )
        self.span = _panels_per_task(self.count, panels.panel_bytes, usual(self.tiling.chunks))

        self.program = Program()
        self.image = Image(self.program, layer, dot.input_type, dot.lanes)
        panels.declare(self.program)
        self.epilogue = Epilogue(self.program, layer, dot)

    def build(self) -> Kernel:
        program, tiling, groups = self.program, self.tiling, self.layer.groups
        spans = self.count // self.span
        with program.threads(tiling.chunks * groups * spans) as share:
            size, dtype = tiling.chunk_pixels * self.length, self.panels.dot.input_type
            inputs = self.image.values if self.in_place else program.scratch("windows", size, dtype)
            self.panels.declare_scratch(tiling.chunk_tiles)
            latest = program.variable("latest", tirx.const(-1, "int32"))
            with share as task:
                part = task // spans
                chunk, group = part // groups, part % groups
                with on_change(program, latest, part):
                    if not self.in_place:
                        self._gather(inputs, chunk, group)
                    with tiling.tiles_of(program, chunk) as (tile, pixel):
                        self.panels.inspect(inputs, self._rows(tile, pixel))
                with (
                    tiling.tiles_of(program, chunk) as (tile, pixel),
                    program.loop("i", self.span) as i,
                ):
                    panel = program.let(task % spans * self.span + i)
                    self._multiply(inputs, tile, pixel, group, panel)
        return program.finish()

    def _gather(self, target: Buffer, chunk: Expr, group: Expr) -> None:
        layer, (_, inputs, rows, columns) = self.layer, self.layer.weights.shape
        positions, size = layer.output_shape[1:3], (rows, columns)
        windows = Windows(positions, size, layer.strides, layer.dilations, layer.pads[:2], inputs)
        with self.tiling.pixels_of(self.program, chunk) as (i, pixel):
            if is_pointwise(layer):
                self.image.copy(target, i * self.length, pixel * inputs, inputs)
            else:
                windows.gather(self.program, self.image, pixel, group, target, i * self.length)

    def _pixels(self, first: Expr) -> list[Expr]:
        return [self.tiling.pixel(first, row) for row in range(self.tiling.rows)]

    def _rows(self, tile: Expr, pixel: Expr) -> TileRows:
        gathered = [tile * self.tiling.rows + row for row in range(self.tiling.rows)]
        places = self._pixels(pixel) if self.in_place else gathered
        return TileRows([place * self.length for place in places], number=tile)

    def _multiply(self, inputs: Buffer, tile: Expr, pixel: Expr, group: Expr, panel: Expr) -> None:
        panels, outputs = self.panels, self.outputs
        used = min(outputs, panels.dot.width)
        channel = self.program.let(group * outputs + tirx.min(panel * used, outputs - used))
        first = self.epilogue.offsets(channel, panels.dot.vectors)
        is_large = self.count * panels.panel_bytes > _CACHED_WEIGHT_BYTES
        ahead = Lookahead(self.span if is_large else 0, tile, self.tiling.chunk_tiles)
        rows = self._rows(tile, pixel)._replace(first=first)
        sums = panels.multiply(inputs, rows, group * self.count + panel, ahead)
        self.epilogue.write_tile(self._pixels(pixel), channel, sums, used)


def is_pointwise(layer: Layer) -> bool:
    form = (layer.weights.shape[2:], layer.strides, layer.pads, layer.groups)
    return form == ((1, 1), (1, 1), (0, 0, 0, 0), 1)


def _reads_in_place(layer: Layer, panels: Panels) -> bool:
    """Whether each window is one pixel of the input as it lies in memory."""
    return (
        is_pointwise(layer)
        and panels.length == layer.input_shape[3]
        and panels.dot.input_type == element_type(layer.input_grid)
        and panels.length * np.dtype(panels.dot.input_type).itemsize % _CACHE_WAY_BYTES != 0
    )


def _panels_per_task(count: int, panel_bytes: int, chunks: int) -> int:
    """Take short panels several at a time, so that outputs are written in whole cache lines."""
    most = min(_TASK_WEIGHT_BYTES // panel_bytes, count * chunks // _MIN_TASKS)
    return max(span for span in range(1, max(most, 1) + 1) if count % span == 0)
