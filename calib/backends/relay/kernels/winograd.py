"""Exact integer Winograd for 3x3 layers: a matrix product for each point of a transformed patch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tvm import tir

from calib.backends.relay.kernels.epilogue import Epilogue
from calib.backends.relay.kernels.instructions import BYTE_DOTS, WORD_DOTS
from calib.backends.relay.kernels.layer import Layer
from calib.backends.relay.kernels.products import Tile, pack_panels
from calib.backends.relay.kernels.program import (
    Buffer,
    Expr,
    Program,
    block_start,
    cast,
    ceil_div,
    like,
    load,
    times,
    zeros,
)
from calib.backends.relay.kernels.tiling import Tiling
from calib.backends.relay.kernels.windows import gather, locate
from calib.backends.winograd import F2, F4, Line, Transform

TRANSFORMS = {"winograd-2": F2, "winograd-4": F4}
_LANES = 16  # Of the input transform.
_POINTS_AHEAD = 2  # Of the weights being fetched.

# Costs, in 16-bit products.
_TRANSFORM_COST = 16  # Transforming one input or output.
_WEIGHT_COST = 6  # Fetching one weight from memory.


def choose(layer: Layer, weights: np.ndarray) -> str | None:
    """The cheapest transform that is exact for these weights, if one beats the direct kernel."""
    outputs, inputs = weights.shape[:2]
    form = (layer.window, layer.strides, layer.dilations, layer.groups)
    if form != ((3, 3), (1, 1), (1, 1), 1) or min(inputs, outputs) < _LANES:
        return None

    def cost(name: str) -> float:
        transform = TRANSFORMS[name]
        point = 1 + _TRANSFORM_COST / inputs + _TRANSFORM_COST / outputs
        return transform.points**2 * (_patches(layer, transform).pixels * point + _WEIGHT_COST)

    depths = [dots[layer.instruction_set].depth for dots in (WORD_DOTS, BYTE_DOTS)]
    direct = 9 * layer.pixels * depths[0] / depths[1]
    cheaper = (name for name in sorted(TRANSFORMS, key=cost) if cost(name) < direct)
    return next((name for name in cheaper if TRANSFORMS[name].is_exact(weights)), None)


def _patches(layer: Layer, transform: Transform) -> Layer:
    """The layer whose windows are the patches. Those at the ends may overhang."""
    top, left, bottom, right = layer.pads
    down, across = (-size % transform.size for size in layer.output_shape[1:3])
    pads = (top, left, bottom + down, right + across)
    return replace(layer, window=(transform.points,) * 2, strides=(transform.size,) * 2, pads=pads)


def pack(layer: Layer, weights: np.ndarray) -> list[np.ndarray]:
    padded = np.pad(weights, [(0, 0), (0, -layer.group_inputs % _LANES), (0, 0), (0, 0)])
    matrices = TRANSFORMS[layer.method].weight_matrices(padded)
    # [panel, point], so that the weights are read from start to end.
    return [pack_panels(matrices, WORD_DOTS[layer.instruction_set]).swapaxes(0, 1)]


def write(
    program: Program, layer: Layer, image: Buffer, packed: Sequence[Buffer], end: Epilogue
) -> None:
    dot, patches = WORD_DOTS[layer.instruction_set], _patches(layer, TRANSFORMS[layer.method])
    [weights] = packed
    panels, area, steps = map(int, weights.shape[:3])
    length = steps * dot.depth
    tiling = Tiling(patches.pixels, dot, 2 * area * length)
    # The extra cache line keeps the points of one patch out of each other's cache sets.
    stride = tiling.chunk_rows * length + 32
    with program.threads(tiling.chunks * panels) as share:
        # A tap's last vector runs on into the next tap, whose values meet weights of zero.
        patch = program.scratch("int16", area * length + _LANES)
        program.store(patch, area * layer.group_inputs, zeros("int16", _LANES))
        inputs = program.scratch("int16", area * stride)  # [point, patch, channel]
        sums = program.scratch("uint32", tiling.chunk_rows * area * dot.width)  # [patch, point]
        transformed = program.variable(tir.const(-1))
        with share as task:
            chunk, panel = task // panels, task % panels
            with program.on_change(transformed, chunk), tiling.rows_of(program, chunk) as row:
                gather(program, patches, image, tiling.row(chunk, row), 0, patch, 0)
                _transform_inputs(program, layer, patch, inputs, row * length, stride)
            with program.loop(area, "point") as point, tiling.tiles_of(program, chunk) as number:
                first = number * tiling.rows
                starts = [point * stride + (first + row) * length for row in range(tiling.rows)]
                tile = Tile(program, dot, inputs, starts)
                tile.multiply(
                    weights, panel * area + point, _POINTS_AHEAD, number, tiling.chunk_tiles
                )
                tile.store(sums, (first * area + point) * dot.width, area * dot.width)
            with tiling.rows_of(program, chunk) as row:
                place = locate(patches, tiling.row(chunk, row))
                channel = block_start(panel, dot.width, layer.channels)
                _write_patch(program, layer, sums, row * area * dot.width, place, channel, end)


def _transform_inputs(
    program: Program, layer: Layer, patch: Buffer, to: Buffer, start: Expr, stride: int
) -> None:
    """Transform a patch down and then across, into a row of each point's matrix."""
    transform, channels = TRANSFORMS[layer.method], layer.group_inputs
    side = transform.points
    with program.loop(ceil_div(channels, _LANES), "vector") as vector:
        half_done = program.scratch("int16", side * side * _LANES)
        with program.loop(side, "x") as x:
            line = _line(
                program, patch, x * channels + vector * _LANES, side * channels, side, _LANES
            )
            for y, value in enumerate(transform.inputs(line, times)):
                program.store(half_done, (y * side + x) * _LANES, value)
        with program.loop(side, "y") as y:
            line = _line(program, half_done, y * side * _LANES, _LANES, side, _LANES)
            for x, value in enumerate(transform.inputs(line, times)):
                program.store(to, start + (y * side + x) * stride + vector * _LANES, value)


def _line(program: Program, buffer: Buffer, first: Expr, step: int, count: int, lanes: int) -> Line:
    return [program.named(load(buffer, first + index * step, lanes)) for index in range(count)]


def _write_patch(
    program: Program,
    layer: Layer,
    sums: Buffer,
    start: Expr,
    place: tuple[Expr, Expr, Expr],
    channel: Expr,
    end: Epilogue,
) -> None:
    """Transform one patch's sums in place, down and then across, and finish its pixels."""
    transform, lanes = TRANSFORMS[layer.method], WORD_DOTS[layer.instruction_set].width
    _, height, width, channels = layer.output_shape
    sample, top, left = place[0], place[1] * transform.size, place[2] * transform.size

    def transform_line(first: Expr, step: int) -> None:
        line = _line(program, sums, first, step, transform.points, lanes)
        for i, value in enumerate(transform.outputs(line, times)):
            program.store(sums, first + i * step, value)

    with program.loop(transform.points, "x") as x:
        transform_line(start + x * lanes, transform.points * lanes)
    with program.loop(tir.min(transform.size, height - top), "y") as y:
        row = start + y * transform.points * lanes
        transform_line(row, lanes)
        with program.loop(tir.min(transform.size, width - left), "x") as x:
            gained = load(sums, row + x * lanes, min(lanes, channels))
            shifted = cast("int32", times(gained, transform.inverse))
            pixel = (sample * height + top + y) * width + left + x
            end.write(program, pixel, channel, shifted >> like(shifted, transform.shift))
