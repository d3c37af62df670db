"""A dense layer with 8-bit or 4-bit weights, for any number of rows, from one copy of them.

Threads split the panels of outputs. With fewer rows than a register tile the layer is bound by
memory, so weights are used as they arrive. With more, each panel is unpacked once for them all.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from tvm import tirx

from calib.backends.tvm.cpu import Cpu
from calib.backends.tvm.kernels.epilogue import Epilogue
from calib.backends.tvm.kernels.image import element_type
from calib.backends.tvm.kernels.instructions import (
    FLOAT_DOTS,
    INTEGER_DOTS,
    SMALL_INPUT_DOT,
    VECTORS,
    W4A8_DOTS,
    W8A16_DOTS,
    Dot,
)
from calib.backends.tvm.kernels.layer import Kernel, Layer
from calib.backends.tvm.kernels.panels import Sums, used_lanes
from calib.backends.tvm.kernels.products import Products
from calib.backends.tvm.kernels.program import Expr, Program, as_expr, cast, ceil_div, load, splat
from calib.backends.tvm.kernels.rows import Rows
from calib.backends.tvm.kernels.small_inputs import SmallProducts, SmallRows, centre_for
from calib.backends.tvm.kernels.tiling import on_change
from calib.backends.tvm.kernels.words import Blocks

_CHUNK_ROWS = 64  # This many rows stay in the L2 cache, and pay for unpacking a panel.
_TASK_WORDS = 4 * 1024  # A task with fewer weights would be dominated by scheduling overhead.
_MOST_SPANS = 128
_STREAMS = 3  # A core fetches much more from several places in memory at once than from one.
_STREAMED_REST = 2  # Up to this many leftover rows are cheaper to stream than one more tile.


@dataclass(frozen=True)
class Dense(Layer):
    """A 1x1 layer on one row of pixels, whose weights are integers."""

    blocks: Blocks | None = None  # For 4-bit weights, in addition to `weight_scales`.
    # If set, the input is float32. The kernel divides each row by its largest magnitude, or by this
    # if it is more, rounds it to `input_grid`, and multiplies the row's sums by the same number.
    least_peak: float | None = None


def build_dense(layer: Dense, cpu: Cpu) -> Kernel:
    return _Writer(layer, _dot_for(layer, cpu)).build()


def _dot_for(layer: Dense, cpu: Cpu) -> Dot:
    bytewise = W4A8_DOTS if layer.blocks else {**INTEGER_DOTS, "avx2": SMALL_INPUT_DOT}
    dots = {"uint8": bytewise, "int16": W8A16_DOTS, "float32": FLOAT_DOTS}
    dot = dots[element_type(layer.input_grid)][cpu.name]
    if dot is SMALL_INPUT_DOT and layer.input_grid:
        return replace(dot, input_offset=centre_for(layer.input_grid))
    return dot


class _Writer:
    def __init__(self, layer: Dense, dot: Dot) -> None:
        self.layer, self.dot, grid = layer, dot, layer.input_grid
        self.program = program = Program()
        levels = layer.weights[:, :, 0, 0]
        self.outputs, depth = levels.shape
        self.panels = ceil_div(self.outputs, dot.width)
        dtype = element_type(grid if layer.least_peak is None else None)
        x = program.parameter("x", layer.input_shape, dtype)
        is_small = dot.input_type == SMALL_INPUT_DOT.input_type
        rows, products = (SmallRows, SmallProducts) if is_small else (Rows, Products)
        self.rows = rows(program, x, depth, dot, grid, layer.least_peak)
        self.products = products(program, levels, layer.blocks, dot, grid.zero_point if grid else 0)
        scales = np.asarray(layer.weight_scales, np.float64) * (grid.scale if grid else 1)
        self.epilogue = Epilogue(
            program, replace(layer, input_grid=None, weight_scales=scales), dot
        )

    def build(self) -> Kernel:
        program, dot, words = self.program, self.dot, self.products.words
        longest = ceil_div(_CHUNK_ROWS, dot.max_rows) * dot.max_rows
        bundles = ceil_div(self.panels, _STREAMS)
        least = ceil_div(_TASK_WORDS, _STREAMS * words.count * dot.width)
        span = max(least, ceil_div(bundles, _MOST_SPANS))
        spans = ceil_div(bundles, span)
        total = math.prod(self.layer.input_shape[:3])
        chunks = ceil_div(total, longest)
        # All chunks but the last are whole tiles, and as equal as that allows.
        length = program.let(
            ceil_div(as_expr(total), tirx.max(as_expr(chunks), 1) * dot.max_rows) * dot.max_rows
        )
        with program.threads(chunks * spans) as share:
            self.rows.declare_scratch(longest, words.length)
            self.products.declare_scratch()
            latest = program.variable("latest", tirx.const(-1, "int32"))
            with share as task:
                first = program.let(task // spans * length)
                count = program.let(tirx.min(length, as_expr(total) - first))
                with on_change(program, latest, first), program.loop("row", count) as row:
                    self.rows.copy(first + row, row)
                start = program.let(task % spans * span)
                with program.loop("bundle", tirx.min(span, bundles - start)) as offset:
                    self._multiply(program.let(start + offset), bundles, first, count)
        return program.finish()

    def _multiply(self, bundle: Expr, bundles: int, first: Expr, count: Expr) -> None:
        """A chunk of rows times `_STREAMS` panels."""
        program, height = self.program, self.dot.max_rows
        tiles = tirx.truncdiv(count + height - 1 - _STREAMED_REST, height)
        tiles = program.let(tirx.Select(count < height, 0, tiles))
        start = bundle * _STREAMS
        with (
            program.when(tiles > 0),
            program.loop("i", tirx.min(_STREAMS, self.panels - start)) as i,
        ):
            self._multiply_tiles(program.let(start + i), first, count, tiles)
        # With no tiles, each stream is a distant panel, and the next bundle continues each stream.
        numbers = (tirx.Select(tiles > 0, start + i, bundle + i * bundles) for i in range(_STREAMS))
        panels = [program.let(tirx.min(number, self.panels - 1)) for number in numbers]
        with program.loop("row", count - tiles * height) as rest:
            row = program.let(tiles * height + rest)
            sums = self.products.streamed(self.rows, row, [cast("int64", each) for each in panels])
            for i, panel in enumerate(panels):
                self._write([sums[i * VECTORS : (i + 1) * VECTORS]], panel, first, row)

    def _multiply_tiles(self, panel: Expr, first: Expr, count: Expr, tiles: Expr) -> None:
        program, products, height = self.program, self.products, self.dot.max_rows
        products.unpack(panel)
        with program.loop("tile", tiles) as tile:
            fetch = products.fetcher(panel + 1, tile, tiles)
            # The last tile overlaps the one before, instead of running past the end.
            top = program.let(tirx.min(tile * height, count - height))
            places = [top + row for row in range(height)]
            self._write(products.tile(self.rows, places, panel, fetch), panel, first, top)

    def _write(self, sums: Sums, panel: Expr, first: Expr, top: Expr) -> None:
        if self.rows.measures:
            peaks = (
                splat(load(self.rows.peaks, top + i), self.dot.lanes) for i in range(len(sums))
            )
            sums = [[each * peak for each in row] for row, peak in zip(sums, peaks, strict=True)]
        pixels = [first + top + row for row in range(len(sums))]
        for lanes in used_lanes(self.program, panel, self.outputs, self.dot.width):
            self.epilogue.write_tile(pixels, panel * self.dot.width, sums, lanes)
