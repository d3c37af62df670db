"""Exact integer Winograd convolution, which trades 8-bit products for far fewer 16-bit ones."""

from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx

from calib.backends.tvm.kernels.epilogue import Epilogue
from calib.backends.tvm.kernels.image import Image
from calib.backends.tvm.kernels.instructions import Dot
from calib.backends.tvm.kernels.layer import Kernel, Layer
from calib.backends.tvm.kernels.packing import overlapping
from calib.backends.tvm.kernels.panels import Lookahead, PlainPanels, TileRows
from calib.backends.tvm.kernels.program import (
    Buffer,
    Expr,
    Program,
    ceil_div,
    join,
    load,
    splat,
    times,
    vector_type,
)
from calib.backends.tvm.kernels.tiling import Tiling, on_change
from calib.backends.tvm.kernels.windows import Windows
from calib.backends.tvm.kernels.work import counting
from calib.backends.tvm.sizes import usual
from calib.backends.winograd import F2, F4, Transform

_CHUNK_BYTES = 128 * 1024
_MIN_PATCHES = 25
_POINTS_AHEAD = 2

# Costs, in 16-bit products.
_TRANSFORM_COST = 10  # Transforming one input or output.
_WEIGHT_COST = 6  # Fetching one weight from memory.


def transform_costs(layer: Layer, dot: Dot) -> Iterator[tuple[Transform, float]]:
    """Each transform that the layer's shape allows, and its cost in 16-bit products."""
    batch, height, width, _ = map(usual, layer.output_shape)
    outputs, inputs, *size = layer.weights.shape
    outputs //= layer.groups
    form = (size, layer.strides, layer.dilations)
    if form != ([3, 3], (1, 1), (1, 1)) or min(inputs, outputs) < 16:
        return
    outputs = ceil_div(outputs, dot.width) * dot.width
    for transform in (F2, F4):
        patches = batch * ceil_div(height, transform.size) * ceil_div(width, transform.size)
        point = inputs * outputs + _TRANSFORM_COST * (inputs + outputs)
        matrix = patches * point + _WEIGHT_COST * inputs * outputs
        yield transform, layer.groups * transform.points**2 * matrix


def build_winograd(layer: Layer, dot: Dot, transform: Transform) -> Kernel | None:
    """`None` if the weights are so large that a sum could overflow."""
    if not transform.is_exact(layer.weights):
        return None
    products = layer.weights.shape[1] * (transform.points / transform.size) ** 2
    return counting(_Winograd(layer, dot, transform).build(), {"int16": products})


class _Winograd:
    """The direct kernel's loops, with a patch for a pixel and one matrix for each of its points."""

    def __init__(self, layer: Layer, dot: Dot, transform: Transform) -> None:
        self.layer, self.transform = layer, transform
        self.dot = dot = replace(dot, sum_type="uint32")  # Sums may wrap.
        batch, height, width, _ = layer.output_shape
        self.outputs, inputs = len(layer.weights) // layer.groups, layer.weights.shape[1]
        self.used = min(self.outputs, dot.width)
        size, points = transform.size, transform.points
        down, across = ceil_div(height, size), ceil_div(width, size)
        self.patches = Windows(
            (down, across),
            (points, points),
            (size, size),
            (1, 1),
            layer.pads[:2],
            inputs,
        )
        # [group, panel, point] in that order, so that the weights are read from start to end.
        groups = layer.weights.reshape(layer.groups, self.outputs, inputs, 3, 3)
        weights = overlapping(groups, 1, self.used).reshape(-1, inputs, 3, 3)
        matrices = transform.weight_matrices(weights).reshape(points**2, -1, self.used, inputs)
        self.panels = PlainPanels(matrices.swapaxes(0, 1).reshape(-1, self.used, inputs), dot)
        self.lanes = 2 * dot.lanes  # Of 16-bit inputs.
        self.length = ceil_div(inputs, self.lanes) * self.lanes
        fitting = _CHUNK_BYTES // (points**2 * self.length * 2)
        self.tiling = Tiling.choose(batch * down * across, dot.max_rows, max(fitting, _MIN_PATCHES))
        # The extra cache line keeps the points of one patch out of each other's cache sets.
        self.stride = self.tiling.chunk_pixels * self.length + 32

        self.program = Program()
        self.image = Image(self.program, layer, dot.input_type, dot.lanes)
        self.panels.declare(self.program)
        self.epilogue = Epilogue(self.program, layer, dot)

    def build(self) -> Kernel:
        program, tiling, dot, length = self.program, self.tiling, self.dot, self.length
        area, groups = self.transform.points**2, self.layer.groups
        count = ceil_div(self.outputs, dot.width)
        with program.threads(tiling.chunks * groups * count) as share:
            patch = program.scratch("patch", area * length + self.lanes, "int16")
            # [point, patch, channel]
            inputs = program.scratch("inputs", area * self.stride, "int16")
            # [patch, point, channel]
            products = program.scratch("products", tiling.chunk_pixels * area * dot.width, "uint32")
            latest = program.variable("latest", tirx.const(-1, "int32"))
            with share as task:
                part, panel = task // count, task % count
                chunk, group = part // groups, part % groups
                with on_change(program, latest, part), tiling.pixels_of(program, chunk) as (i, at):
                    self.patches.gather(program, self.image, at, group, patch, 0)
                    self._transform_inputs(patch, inputs, i * length)
                self._multiply(inputs, chunk, group * count + panel, products)
                first = tirx.min(panel * self.used, self.outputs - self.used)
                channel = program.let(group * self.outputs + first)
                with tiling.pixels_of(program, chunk) as (i, at):
                    self._write_outputs(products, i * area * dot.width, at, channel)
        return program.finish()

    def _transform_inputs(self, patch: Buffer, inputs: Buffer, start: Expr) -> None:
        program, points, lanes = self.program, self.transform.points, self.lanes
        channels, stride = self.patches.channels, self.stride
        with program.loop("vector", self.length // lanes) as vector:
            columns = []
            for x in range(points):
                taps = [(y * points + x) * channels + vector * lanes for y in range(points)]
                line = self.transform.inputs(
                    [program.let(load(patch, at, lanes)) for at in taps], times
                )
                columns.append([program.let(value) for value in line])
            for y, row in enumerate(zip(*columns, strict=True)):
                for x, value in enumerate(self.transform.inputs(list(row), times)):
                    program.store(inputs, start + (y * points + x) * stride + vector * lanes, value)

    def _multiply(self, inputs: Buffer, chunk: Expr, panel: Expr, products: Buffer) -> None:
        program, dot, tiling = self.program, self.dot, self.tiling
        area = self.transform.points**2
        with program.loop("point", area) as point, tiling.tiles_of(program, chunk) as (tile, _):
            rows = [tile * tiling.rows + row for row in range(tiling.rows)]
            starts = [point * self.stride + row * self.length for row in rows]
            ahead = Lookahead(_POINTS_AHEAD, tile, tiling.chunk_tiles)
            sums = self.panels.multiply(inputs, TileRows(starts), panel * area + point, ahead)
            for row, vectors in zip(rows, sums, strict=True):
                for i, vector in enumerate(vectors):
                    start = (row * area + point) * dot.width + i * dot.lanes
                    program.store(products, start, vector)

    def _write_outputs(self, products: Buffer, start: Expr, patch: Expr, channel: Expr) -> None:
        program, transform, lanes = self.program, self.transform, self.dot.width
        _, height, width, _ = self.layer.output_shape
        sample, row, column = self.patches.locate(patch)
        top, left = program.let(row * transform.size), program.let(column * transform.size)

        def at(y: Expr, x: Expr) -> Expr:
            return start + (y * transform.points + x) * lanes

        with program.loop("x", transform.points) as x:
            line = [program.let(load(products, at(y, x), lanes)) for y in range(transform.points)]
            for y, value in enumerate(transform.outputs(line, times)):
                program.store(products, at(y, x), value)
        with program.loop("y", tirx.min(transform.size, height - top)) as y:
            line = [program.let(load(products, at(y, x), lanes)) for x in range(transform.points)]
            sums = [
                program.let(self._remove_gain(value)) for value in transform.outputs(line, times)
            ]
            offsets = join(self.epilogue.offsets(channel, self.dot.vectors), lanes)
            pixel = (sample * height + top + y) * width + left
            # A pixel beyond the edge is written first, to the place of the row's last one.
            pixels = [pixel + tirx.min(x, width - 1 - left) for x in range(transform.size)]
            rows = [[value + offsets] for value in sums]
            self.epilogue.write_tile(pixels[::-1], channel, rows[::-1], self.used)

    def _remove_gain(self, value: Expr) -> Expr:
        lanes = self.dot.width
        signed = tirx.reinterpret(vector_type("int32", lanes), times(value, self.transform.inverse))
        return signed >> splat(tirx.const(self.transform.shift, "int32"), lanes)
