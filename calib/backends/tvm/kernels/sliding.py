"""Convolution that reads its windows where they lie in a few padded rows.

With few outputs to a group, as in a first layer, gathering each window would cost as much as
multiplying it.
"""

import numpy as np
from tvm import tirx

from calib.backends.tvm.kernels.epilogue import Epilogue
from calib.backends.tvm.kernels.image import Image
from calib.backends.tvm.kernels.instructions import Dot
from calib.backends.tvm.kernels.layer import Kernel, Layer
from calib.backends.tvm.kernels.packing import overlapping, pack_panels, pad_to_multiple
from calib.backends.tvm.kernels.panels import Tile
from calib.backends.tvm.kernels.program import Expr, Program, as_expr, cast, ceil_div, load
from calib.backends.tvm.kernels.sweep import RING_BYTES, Place, Sweep

_SLAB_CHANNELS = 64  # A cache line of inputs.
_STRIPS = 14, 128  # The least and the most outputs to aim for.
_BANDS = (16, 8, 4, 2)


def run_length(layer: Layer) -> int:
    """How many of a window's inputs lie side by side."""
    _, inputs, _, columns = layer.weights.shape
    return inputs * columns if layer.groups == layer.dilations[1] == 1 else inputs


def build_sliding(layer: Layer, dot: Dot) -> Kernel:
    return _Sliding(layer, dot).build()


class _Sliding:
    """A slab is some whole groups."""

    def __init__(self, layer: Layer, dot: Dot) -> None:
        self.layer, self.dot, self.program = layer, dot, Program()
        _, self.inputs, rows, columns = layer.weights.shape
        self.outputs = layer.output_shape[3] // layer.groups
        self.used, self.count = min(self.outputs, dot.width), ceil_div(self.outputs, dot.width)
        most = max(_SLAB_CHANNELS // self.inputs, 1)
        self.groups = max(n for n in range(1, most + 1) if layer.groups % n == 0)
        self.slab = self.groups * self.inputs

        column_bytes = rows * layer.strides[1] * self.slab * np.dtype(dot.input_type).itemsize
        longest = int(np.clip(RING_BYTES // column_bytes, *_STRIPS))
        self.sweep = Sweep(self.program, layer, dot.max_rows, longest)
        reach = (columns - 1) * layer.dilations[1] + 1
        self.line = (self.sweep.width - 1) * layer.strides[1] + reach  # Pixels in the ring's rows.

        # [group, output, run, input of the run], each run being whole steps.
        shape = (layer.groups, self.outputs, -1, run_length(layer))
        runs = pad_to_multiple(layer.weights.transpose(0, 2, 3, 1).reshape(shape), 3, dot.depth)
        self.runs, self.steps = runs.shape[2] // rows, runs.shape[3] // dot.depth
        matrices = overlapping(runs.reshape(layer.groups, self.outputs, -1), 1, self.used)
        self.image = Image(self.program, layer, dot.input_type, dot.lanes)
        self.weights = self.program.constant("weights", pack_panels(matrices, dot))
        self.epilogue = Epilogue(self.program, layer, dot)

    def build(self) -> Kernel:
        # The last step of a run may read past it, into integers that meet zero weights.
        size = ceil_div(self.line * self.slab + self.dot.depth, 64) * 64
        slabs, row = self.layer.groups // self.groups, (size, self.dot.input_type)
        self.sweep.emit(slabs, _BANDS, row, self._fill, self._multiply)
        return self.program.finish()

    def _fill(self, place: Place, start: Expr) -> None:
        program, image, ring, slab = self.program, self.image, self.sweep.ring, self.slab
        width = tirx.Select(image.contains(place.y, 0), as_expr(self.layer.input_shape[2]), 0)
        before = program.let(tirx.min(tirx.max(-place.x, 0), self.line))
        inside = program.let(tirx.max(tirx.min(width - place.x, self.line) - before, 0))
        with program.loop("x", self.line - inside) as x:
            column = program.let(tirx.Select(x < before, x, x + inside))
            image.fill(ring, start + column * slab, slab)
        source = image.offset(place.sample, place.y, place.x + before) + place.slab * slab
        source, target = program.let(source), program.let(start + before * slab)
        if slab == image.channels:
            image.copy_many(ring, target, source, inside * slab)
            return
        with program.loop("x", inside) as x:
            at = source + x * image.channels
            program.prefetch(image.values, at + image.offset(0, self.layer.strides[0], 0))
            image.copy(ring, target + x * slab, at, slab)

    def _multiply(self, place: Place) -> None:
        program, layer, dot, sweep = self.program, self.layer, self.dot, self.sweep
        rows, spacing = layer.weights.shape[2], layer.strides[1] * self.slab
        with (
            program.loop("group", self.groups) as member,
            program.loop("panel", self.count) as panel,
            sweep.tiles(place) as (number, pixels),
        ):
            group = place.slab * self.groups + member
            first = tirx.min(panel * self.used, self.outputs - self.used)
            channel = program.let(group * self.outputs + first)
            tile = Tile(program, dot, sweep.pixels, self.epilogue.offsets(channel, dot.vectors))
            with program.loop("row", rows) as row, program.loop("run", self.runs) as run:
                corner = number * sweep.pixels * spacing + member * self.inputs
                start = sweep.start(place, row) + corner + run * layer.dilations[1] * self.slab
                taken = (((group * self.count + panel) * rows + row) * self.runs + run) * self.steps
                self._add_run(tile, cast("int64", start), cast("int64", taken), spacing)
            self.epilogue.write_tile(pixels, channel, tile.sums[::-1], self.used)

    def _add_run(self, tile: Tile, start: Expr, taken: Expr, spacing: int) -> None:
        """Add the inputs from `start` on, times the weights that follow `taken` steps."""
        program, dot, ring = self.program, self.dot, self.sweep.ring
        start, taken = program.let(start), program.let(taken)
        with program.loop("step", tirx.const(self.steps, "int64")) as step:
            places = (start + x * spacing + step * dot.depth for x in range(self.sweep.pixels))
            values = [load(ring, at, dot.depth) for at in places]
            tile.add_products(values, self.weights, (taken + step) * (dot.width * dot.depth))
